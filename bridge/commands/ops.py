"""Which operators each format supports, read from the tables that do the work."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from bridge import formats
from bridge.options import require_choice

_PREFACE = """# Operators

`bridge ops --markdown` writes this page. A listed operator may still be refused for one of its types or attributes;
`bridge inspect MODEL --to TARGET` tells for your model. A target's list is of the hub's operators: those of ONNX, and
the [composites](glossary.md#composites). The ONNX target takes them all. The standard ONNX operators are listed up to
opset 26; later ones are read as far as the installed onnx and onnxruntime [have them](onnx.md)."""


@dataclass(frozen=True)
class Support:
    lists: dict[str, dict[str, list[str]]]  # by format, and by what is done with them
    markdown: bool = False
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return self.lists

    def __str__(self) -> str:
        if self.markdown:
            return "\n\n".join([_PREFACE, *(f"## {title}\n\n{body}" for title, body in self._sections())])
        return "\n\n".join(f"{title}\n{textwrap.indent(body, '  ')}" for title, body in self._sections())

    def _sections(self) -> list[tuple[str, str]]:
        return [
            (f"{name}: {role} ({len(kinds)})", textwrap.fill(", ".join(kinds), 116, break_on_hyphens=False))
            for name, roles in self.lists.items()
            for role, kinds in roles.items()
        ]


def supported(name: str | None = None, *, markdown: bool = False) -> Support:
    from bridge.backends.ncnn import LAYERS
    from bridge.backends.tosa import LOWERINGS
    from bridge.passes.decompose import DECOMPOSITIONS
    from bridge.passes.quantization.to_float import HANDLERS

    lists = {source.name: {"read": sorted(source.frontend.operators())} for source in formats.SOURCES.values()}
    tosa = {kind.removesuffix("Last") for kind in LOWERINGS.handled()} - {"Unsupported"}  # channels-last forms
    for target, table, direct in (("ncnn", LAYERS, LAYERS.handled() | HANDLERS.keys()), ("tosa", LOWERINGS, tosa)):
        composed = DECOMPOSITIONS.keys() - direct - table.keys()
        lists.setdefault(target, {}).update(
            {"written": sorted(direct), "written as simpler operators": sorted(composed)}
        )
    if name is not None:
        require_choice("the format", name, list(lists))
        lists = {key: roles for key, roles in lists.items() if key == name or (key, name) == ("tosa", "mlir")}
    return Support(lists, markdown)
