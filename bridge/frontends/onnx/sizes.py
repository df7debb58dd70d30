"""The sizes of a result that follow from a partly known shape. ONNX's inference gives up on all of them together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from bridge.hub.inference import broadcast
from bridge.hub.shapes import Shape
from bridge.hub.sizes import entries_of
from bridge.hub.values import data_of, shape_of

Given = Mapping[str, Any]
Maybe = ir.Value | None


def sharpened(kind: str, inputs: Sequence[Maybe], attributes: Given, shape: Shape) -> Shape:
    if None not in shape or kind not in _INFERENCES or inputs[0] is None:
        return shape
    found = _INFERENCES[kind](attributes, shape_of(inputs[0]), *inputs[1:])
    if found is None or len(found) != len(shape):
        return shape
    return tuple(new if old is None and (new or 0) > 0 else old for old, new in zip(shape, found, strict=True))


def _reshape(given: Given, x: Shape, sizes: ir.Value) -> Shape | None:
    return entries_of(sizes)


def _expand(given: Given, x: Shape, sizes: ir.Value) -> Shape | None:
    return None if (wanted := entries_of(sizes)) is None else broadcast(x, wanted)


def _tile(given: Given, x: Shape, repeats: ir.Value) -> Shape | None:
    return tuple(size * count if size and count else None for size, count in zip(x, entries_of(repeats) or ()))  # noqa: B905


def _slice(given: Given, x: Shape, starts: ir.Value, ends: ir.Value, axes: Maybe = None, *_: Maybe) -> Shape | None:
    if (listed := data_of(axes)) is None:
        return None
    return tuple(None if axis in listed or axis - len(x) in listed else size for axis, size in enumerate(x))


def _pad(given: Given, x: Shape, pads: ir.Value, filler: Maybe = None, axes: Maybe = None) -> Shape | None:
    if axes is not None or (amounts := entries_of(pads)) is None:
        return None
    terms = ((size, *amounts[axis :: len(x)]) for axis, size in enumerate(x))
    return tuple(None if None in each else sum(filter(None, each)) for each in terms)


def _resize(given: Given, x: Shape, region: Maybe = None, scales: Maybe = None, sizes: Maybe = None) -> Shape | None:
    is_plain = "axes" not in given and given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return entries_of(sizes) if sizes is not None and is_plain else None


# Each takes the attributes, the shape of the first operand, and the other operands.
_INFERENCES: dict[str, Callable[..., Shape | None]] = {
    "Expand": _expand,
    "MeanVarianceNormalization": lambda given, x: x,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
}
