"""Slices that undo a Concat, or that together are a Split."""

import itertools
from collections import defaultdict

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import graphs, replace, rewrite
from bridge.hub.model import Hub
from bridge.hub.values import inputs_of, is_static, rank_of, slices_of, static_shape
from bridge.passes.fusions.algebra import maker


def join_slices(hub: Hub) -> None:
    """Drops the Slices that undo a Concat, and joins those that together are a Split."""
    rewrite(hub.graph, {"Slice": [_part_of_concat]})
    for graph in graphs(hub.graph):
        groups: dict[tuple[ir.Value, int], list[tuple[range, ir.Node]]] = defaultdict(list)
        for node in graph:
            if (cut := _cut(node)) is not None:
                groups[inputs_of(node)[0], cut[0]].append((cut[1], node))
        for (_, axis), cuts in groups.items():
            _as_split(axis, cuts)


def _cut(node: ir.Node) -> tuple[int, range] | None:
    """Of a Slice that takes one stretch of one axis."""
    if node.op_type != "Slice" or (kept := slices_of(node)) is None:
        return None
    sizes = static_shape(inputs_of(node)[0])
    cuts = [(axis, span) for axis, span in enumerate(kept) if span != range(sizes[axis])]
    return cuts[0] if len(cuts) == 1 and cuts[0][1].step == 1 and cuts[0][1] else None


def _part_of_concat(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drops a Slice that undoes a Concat.

    before  Concat(a[3], b[2])[3:5]
    after   b
    """
    if (concat := maker(node.inputs[0], "Concat")) is None or (cut := _cut(node)) is None:
        return None
    (axis, span), parts = cut, inputs_of(concat)
    if concat.attributes.get_int("axis", 0) % rank_of(node.outputs[0]) != axis or not all(map(is_static, parts)):
        return None
    edges = itertools.pairwise(itertools.accumulate((static_shape(part)[axis] for part in parts), initial=0))
    return next((part for part, edge in zip(parts, edges, strict=True) if range(*edge) == span), None)


def _as_split(axis: int, cuts: list[tuple[range, ir.Node]]) -> None:
    """Joins the Slices that cut one axis into pieces, with nothing left over.

    before  a = x[0:3];  b = x[3:5]
    after   a, b = Split(x, [3, 2])
    """
    spans, first = sorted({span for span, _ in cuts}, key=lambda span: span.start), cuts[0][1]
    x = inputs_of(first)[0]
    if [0, *(span.stop for span in spans)] == [*(span.start for span in spans), static_shape(x)[axis]]:
        results = Builder.at(first).multiple("Split", len(spans), x, [len(span) for span in spans], axis=axis)
        parts = dict(zip(spans, results, strict=True))
        for span, node in cuts:
            replace(node, [parts[span]])
