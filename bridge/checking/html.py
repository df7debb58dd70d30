"""A report as one HTML page. It has no script, and loads nothing."""

import math
from collections.abc import Sequence
from html import escape

from bridge.checking.report import Comparison, Difference, Report

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #657084; --line: #d5dae3; --paper: #fff;
        --good: #1a7f4b; --bad: #c5283d; --isolated: #2563c9; --accumulated: #b06a00; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #9aa5b8; --line: #39414f; --paper: #151922;
        --good: #4cc38a; --bad: #ff7486; --isolated: #72a6ff; --accumulated: #f0b04a; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1::first-letter { text-transform: uppercase; }
h2 { font-size: 1.1rem; margin-top: 2.2rem; border-top: 1px solid var(--line); padding-top: 1rem; }
h3 { font-size: 1rem; margin: 1.5rem 0 .3rem; }
.good { color: var(--good); } .bad { color: var(--bad); }
.isolated { color: var(--isolated); } .accumulated, .partial { color: var(--accumulated); }
.faint, figcaption { color: var(--faint); }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100%; }
th, td { text-align: left; padding: .2rem .8rem .2rem 0; border-bottom: 1px solid var(--line); overflow-wrap: normal; }
.histograms { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem 2rem; }
figure { margin: 0; } summary { cursor: pointer; margin-top: 1rem; }
svg { width: 100%; font-size: 11px; } svg text { fill: var(--faint); } svg line { stroke: var(--line); }
svg circle, svg rect { fill: currentColor; } svg polyline { fill: none; stroke: currentColor; }
"""
_HEAD = f"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>"""
_DECADES = 8  # of the chart; smaller errors lie on its floor
_MOST_HISTOGRAMS = 12


def render(report: Report) -> str:
    tone = "bad" if report.differs else "good" if report.complete else "partial"
    parts = [
        _HEAD,
        f"<title>bridge: {escape(report.verdict)}</title>",
        f'<h1 class="{tone}">{escape(report.verdict)}</h1>',
    ]
    parts += [f'<p class="faint">Note: {escape(note)}</p>' for note in report.notes]
    parts += [f"<p>{escape(str(report.half_precision))}</p>"] if report.half_precision else []
    return "\n".join([*parts, *map(_section, report.legs), "</html>\n"])


def _section(comparison: Comparison) -> str:
    fault, tone = comparison.first_fault, "bad" if comparison.passed is False else ""
    parts = [
        f"<h2>{escape(comparison.reference)} vs {escape(comparison.candidate)}</h2>",
        f'<p class="{tone}">{escape(comparison.finding)}</p>',
    ]
    if comparison.outputs:
        parts += ["<h3>Outputs, end to end</h3>", _table(comparison.output_rows(), [False] * len(comparison.outputs))]
    if comparison.layers:
        legend = (
            '<span class="isolated">&#9679; isolated error</span>, '
            '<span class="bad">&#9679; beyond its limit</span>, '
            '<span class="accumulated">&#9473; accumulated error</span>. '
            "A fault shows in the dots; rounding that adds up, only in the line."
        )
        table = _table(comparison.layer_rows(), [not layer.passed for layer in comparison.layers])
        parts += ["<h3>Worst error by layer, as a share of its largest value</h3>"]
        parts += [f"<figure>{_chart(comparison.layers)}<figcaption>{legend}</figcaption></figure>"]
        parts += [
            f"<details{' open' * bool(fault)}><summary>All {len(comparison.layers)} layers</summary>{table}</details>"
        ]
    shown = [("first faulty layer", fault)] if fault else []
    shown += [("output", each) for each in sorted(comparison.outputs, key=lambda each: each.severity, reverse=True)]
    if figures := [_histogram(role, each) for role, each in shown[:_MOST_HISTOGRAMS] if each.histogram]:
        parts += ["<h3>How many values are how far off</h3>", f'<div class="histograms">{"".join(figures)}</div>']
    return "\n".join(parts)


def _table(rows: Sequence[Sequence[str]], is_bad: Sequence[bool]) -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in rows[0]) + "</tr>"]
    for row, bad in zip(rows[1:], is_bad, strict=True):
        lines.append(f'<tr class="{"bad" * bad}">' + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>")
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _chart(layers: Sequence[Difference]) -> str:
    left, width, top, decade = 46, 900, 12, 24
    floor = top + decade * (_DECADES + 1)

    def height(layer: Difference, size: float) -> float:
        share = size / (layer.scale or 1) if layer.is_integer else size
        return top + decade * min(max(-math.log10(share), 0), _DECADES) if share else floor

    places = [left + width * (index + 0.5) / len(layers) for index in range(len(layers))]
    parts = []
    labels = {0: "1"} | {row: f"1e-{row}" for row in range(2, _DECADES + 1, 2)} | {_DECADES + 1: "equal"}
    for row, label in labels.items():
        y = top + decade * row
        parts.append(f'<line x1="{left}" x2="{left + width}" y1="{y}" y2="{y}"/><text x="0" y="{y + 4}">{label}</text>')
    pairs = list(zip(places, layers, strict=True))
    points = " ".join(f"{x:.1f},{height(layer, layer.drift):.1f}" for x, layer in pairs if layer.drift is not None)
    parts.append(f'<polyline class="accumulated" stroke-width="1.5" points="{points}"/>')
    for x, layer in pairs:
        style = f'class="isolated" r="{3.5 if len(layers) < 120 else 2}"' if layer.passed else 'class="bad" r="6"'
        title = escape(f"{layer.operator} {layer.name!r}: {layer}")
        parts.append(
            f'<circle {style} cx="{x:.1f}" cy="{height(layer, layer.size):.1f}"><title>{title}</title></circle>'
        )
    parts.append(f'<text x="{left}" y="{floor + 22}">first layer</text>')
    parts.append(f'<text x="{left + width}" y="{floor + 22}" text-anchor="end">last layer</text>')
    return (
        f'<svg role="img" aria-label="error by layer" viewBox="0 0 {left + width} {floor + 28}">{"".join(parts)}</svg>'
    )


def _histogram(role: str, difference: Difference) -> str:
    slot = 320 / len(difference.histogram)  # the width that each bar has
    tallest = math.log1p(max(difference.histogram.values())) or 1
    parts = []
    for index, (label, count) in enumerate(difference.histogram.items()):
        x, height = slot * index, 90 * math.log1p(count) / tallest
        middle = f'x="{x + slot / 2:.1f}" text-anchor="middle"'
        parts.append(f'<rect x="{x + 3:.1f}" y="{106 - height:.1f}" width="{slot - 6:.1f}" height="{height:.1f}"/>')
        parts.append(f'<text {middle} y="{102 - height:.1f}">{count or ""}</text><text {middle} y="121">{label}</text>')
    unit = "in quantization steps" if difference.is_integer else "up to this share of its largest value"
    caption = escape(f"{role} {difference.name!r}, {unit}; the bars are logarithmic")
    tone = "isolated" if role == "output" else "bad"
    chart = f'<svg class="{tone}" role="img" aria-label="error histogram" viewBox="0 0 320 126">{"".join(parts)}</svg>'
    return f"<figure>{chart}<figcaption>{caption}</figcaption></figure>"
