"""ResizeBilinear and ResizeNearestNeighbor, in their three modes: legacy, align_corners and half_pixel_centers."""

import math

import numpy as np
import onnx_ir as ir

from bridge.frontends.tensorflow.checks import integers, length_of, require, require_rank
from bridge.hub.builder import Builder
from bridge.hub.composites.resize import Grid, grid_resize
from bridge.hub.sizes import size_along
from bridge.hub.values import constant, data_of, dtype_of, shape_of
from bridge.limits import check_size


def resize_bilinear(b: Builder, x: ir.Value, size: ir.Value, align_corners: bool, half_pixel: bool) -> ir.Value:
    """`x` is a float image."""
    require_one_mode(align_corners, half_pixel)
    if axes := _static_axes(x, size):
        return grid_resize(b, x, [grid_of(old, new, align_corners, half_pixel) for old, new in axes], "linear")
    wanted = b.op("Concat", b.op("Slice", b.shape(x), [0], [2]), b.cast(size, np.int64), axis=0)
    coordinate_mode = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    known = data_of(size)
    result = dtype_of(x), (*shape_of(x)[:2], *((None, None) if known is None else known.tolist()))
    attributes = {"mode": "linear", "coordinate_transformation_mode": coordinate_mode}
    return b.node("Resize", [x, None, None, wanted], [result], attributes)[0]


def resize_nearest(b: Builder, x: ir.Value, size: ir.Value, align_corners: bool, half_pixel: bool) -> ir.Value:
    """TensorFlow finds each neighbour in float32, and where that rounds across a border, so must we."""
    axes = _static_axes(x, size)
    picks = []
    for axis in range(2):
        old = size_along(b, x, 2 + axis)
        new = b.cast(b.op("Gather", size, constant(axis, np.int64)), np.int64)
        picks.append(_neighbours(b, old, new, align_corners, half_pixel))
    if axes:
        grids = [grid_of(old, new, align_corners, half_pixel, floors=True) for old, new in axes]
        exact = (grid.nearest(old) for grid, (old, _) in zip(grids, axes, strict=True))
        if all(np.array_equal(np.asarray(data_of(pick)), wanted) for pick, wanted in zip(picks, exact, strict=True)):
            return grid_resize(b, x, grids, "nearest")
    return b.op("Gather", b.op("Gather", x, picks[0], axis=2), picks[1], axis=3)


def require_one_mode(align_corners: bool, half_pixel: bool) -> None:
    """Only LiteRT's nearest neighbour takes both."""
    require(not (align_corners and half_pixel), "it cannot have both align_corners and half_pixel_centers")


def _static_axes(x: ir.Value, size: ir.Value) -> list[tuple[int, int]]:
    """The old and the new length of both axes, or nothing if one of them is dynamic."""
    require_rank(x, 4, "input")
    require(0 not in shape_of(x)[2:], "its input should not be empty")
    require(length_of(size, "size") == 2, "its size should have 2 values")
    if data_of(size) is None:
        return []
    wanted = integers(size, "size")
    require(min(wanted) > 0 and max(wanted) < 2**24, "its size should be positive and below 2^24")
    check_size("of the resized image", [*shape_of(x)[:2], *wanted])
    axes = [(old, new) for old, new in zip(shape_of(x)[2:], wanted, strict=True) if old]
    return axes if len(axes) == 2 else []


def grid_of(old: int, new: int, align_corners: bool, half_pixel: bool, *, floors: bool = False) -> Grid:
    """A Grid picks the nearest neighbour. Half a pixel earlier, that is the one which the legacy mode `floors` to."""
    if align_corners:
        return Grid(new - 1, old - 1, 0, new) if new > 1 else Grid(1, 1, 0, 1)
    offset = old - new if half_pixel else -new if floors else 0
    return reduced_grid(2 * new, 2 * old, offset, new)


def reduced_grid(unit: int, step: int, offset: int, count: int) -> Grid:
    common = math.gcd(unit, step, offset)
    return Grid(unit // common, step // common, offset // common, count)


def _neighbours(b: Builder, old: ir.Value, new: ir.Value, align_corners: bool, half_pixel: bool) -> ir.Value:
    """The index that each output reads. It folds to a constant when the two lengths are."""
    places = b.cast(b.op("Range", constant(0, np.int64), new, 1), np.float32)
    source, target = b.cast(old, np.float32), b.cast(new, np.float32)
    if align_corners:  # a single pixel has no two corners
        corner = b.op("Min", b.op("Sub", target, 1), 1)
        source, target = b.op("Sub", source, corner), b.op("Sub", target, corner)
    places = b.op("Mul", b.offset(places, 0.5 * half_pixel), b.op("Div", source, target))
    whole = b.op("Floor", places)
    if align_corners:  # roundf
        whole = b.op("Add", whole, b.cast(b.op("GreaterOrEqual", b.op("Sub", places, whole), 0.5), np.float32))
    return b.op("Min", b.cast(whole, np.int64), b.op("Sub", old, 1))
