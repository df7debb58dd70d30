"""A Resize with open sizes: left to ncnn's Interp layer where that is right at every size, or else as Gathers."""

import functools

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.resize_grid import ResizedAxis
from bridge.hub.symbols import Size, maximum, minimum
from bridge.hub.values import (
    FLOAT32,
    attributes_of,
    data_of,
    dims_of,
    dtype_of,
    has_known_dims,
    input_at,
    inputs_of,
    is_static,
    rank_of,
)
from bridge.passes.open_sizes.counting import as_float, as_integers, count_to

_CENTRED = ("half_pixel", "pytorch_half_pixel")
_RULES = ("align_corners", "asymmetric", *_CENTRED)
_LONGEST_CHECKED = 2**21  # results of a nearest resize, whose positions float32 might round


def stated_scales(node: ir.Node) -> list[float] | None:
    """For each axis; None if the node is given sizes."""
    if (data := data_of(input_at(node, 2))) is None or not data.size:
        return None
    scales = np.ones(rank_of(node.outputs[0]))
    scales[list(attributes_of(node).get("axes") or range(len(scales)))] = data
    return scales.tolist()


def coordinate_mode(node: ir.Node) -> str:
    return node.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def whole_factor(old: Size, new: Size) -> int | None:
    factor = new // old
    return factor if isinstance(factor, int) and factor * old == new else None


def fits_interp(node: ir.Node) -> bool:
    """Whether Interp reads a signal or an image where the node does, at every size."""
    x, given, coordinates = inputs_of(node)[0], attributes_of(node), coordinate_mode(node)
    old, new, scales = dims_of(x), dims_of(node.outputs[0]), stated_scales(node)
    if len(old) not in (3, 4) or old[:2] != new[:2] or (scales and scales[:2] != [1, 1]) or given.get("antialias"):
        return False
    if given.get("mode", "nearest") != "nearest":
        # Interp takes its scale from the sizes, which were rounded unless the scale is whole.
        return coordinates == "align_corners" or (
            coordinates in _CENTRED and all(scale.is_integer() for scale in scales or ())
        )
    factors = scales[2:] if scales else list(map(whole_factor, old[2:], new[2:]))
    rounding = given.get("nearest_mode", "round_prefer_floor")
    return coordinates in ("asymmetric", *_CENTRED) and all(
        _repeats(factor, coordinates, rounding) for factor in factors
    )


@functools.cache
def _repeats(factor: float | None, coordinates: str, rounding: str) -> bool:
    """Whether both the node and Interp repeat each element `factor` times, for all their rounding."""
    if not factor or factor % 1 or factor > _LONGEST_CHECKED:
        return False
    length = _LONGEST_CHECKED // int(factor)
    expected = np.arange(length).repeat(int(factor))
    picked = (np.arange(len(expected), dtype=np.float32) * (np.float32(1) / np.float32(factor))).astype(np.int64)
    stated = ResizedAxis(length, len(expected), factor, coordinates).nearest(rounding)
    return np.array_equal(picked, expected) and np.array_equal(stated, expected)


def gathers(node: ir.Node) -> bool:
    """Whether `resize_by_gathering` takes the node."""
    x, y, given = inputs_of(node)[0], node.outputs[0], attributes_of(node)
    if (is_static(x) and is_static(y)) or not (has_known_dims(x) and has_known_dims(y)) or fits_interp(node):
        return False
    mode = given.get("mode", "nearest")
    is_plain = mode == "nearest" or (mode == "linear" and dtype_of(x) == FLOAT32 and not given.get("antialias"))
    return is_plain and coordinate_mode(node) in _RULES


def resize_by_gathering(b: Builder, node: ir.Node) -> ir.Value | None:
    """Computes at run time where each element of the result lies, in the steps of onnxruntime, which decide ties."""
    if not gathers(node):
        return None
    x, given, scales = inputs_of(node)[0], attributes_of(node), stated_scales(node)
    for axis, (old, new) in reversed(list(enumerate(zip(dims_of(x), dims_of(node.outputs[0]), strict=True)))):
        if old == new and (scales is None or scales[axis] == 1):
            continue
        scale = b.op("Div", as_float(new), as_float(old)) if scales is None else np.float32(scales[axis])
        places = _located(b, coordinate_mode(node), old, new, scale)
        places = b.op("Min", b.op("Relu", places), as_float(old - 1))
        if given.get("mode", "nearest") == "nearest":
            x = _take(b, x, _rounded(b, places, given.get("nearest_mode", "round_prefer_floor")), axis)
            continue
        below = b.op("Floor", places)
        share = b.reshape(b.op("Sub", places, below), [new, *[1] * (rank_of(x) - 1 - axis)])
        lower, upper = _take(b, x, below, axis), _take(b, x, b.op("Ceil", places), axis)
        x = b.op("Add", lower, b.op("Mul", b.op("Sub", upper, lower), share))
    return x


def _located(b: Builder, coordinates: str, old: Size, new: Size, scale: ir.Value | np.float32) -> ir.Value:
    counted = count_to(b, new)
    if coordinates == "asymmetric":
        return b.op("Div", counted, scale)
    if coordinates == "align_corners":
        return b.op("Div", b.op("Mul", counted, as_float(old - 1)), as_float(maximum(new - 1, 1)))
    places = b.op("Sub", b.op("Div", b.op("Add", counted, 0.5), scale), 0.5)
    return places if coordinates == "half_pixel" else b.op("Mul", places, as_float(minimum(new - 1, 1)))


def _rounded(b: Builder, places: ir.Value, rounding: str) -> ir.Value:
    if rounding in ("ceil", "floor"):
        return b.op(rounding.capitalize(), places)
    if rounding == "round_prefer_ceil":
        return b.op("Floor", b.op("Add", places, 0.5))
    return b.op("Ceil", b.op("Sub", places, 0.5))


def _take(b: Builder, x: ir.Value, places: ir.Value, axis: int) -> ir.Value:
    with b.in_domain():
        return b.op("Gather", x, as_integers(b, places, [0, dims_of(x)[axis]]), axis=axis)
