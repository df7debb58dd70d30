"""Resize in all its modes: on a regular grid where TOSA's RESIZE can hold it, else by gathering the neighbours."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.composites import EXPANSIONS
from bridge.hub.composites.resize import Grid, grid_composite, grids_of
from bridge.hub.resize_grid import ResizedAxis, resized_axes
from bridge.hub.values import constant, dtype_of, is_float, static_shape
from bridge.passes.decompose.decomposer import DECOMPOSITIONS, Decomposer

# The limits of TOSA's RESIZE.
_FINEST_UNIT = 2048
_WIDEST_STEP = 16
_LONGEST_SIDE = 16384


def _fits(x: ir.Value, grids: Sequence[Grid], lengths: Sequence[int]) -> bool:
    """Whether these are within the limits of TOSA's RESIZE."""
    dtype = dtype_of(x)
    if len(grids) != 2 or dtype.name not in ("float32", "float16", "bfloat16", "int8", "uint8", "int16"):
        return False
    return all(
        0 < grid.step < _WIDEST_STEP * grid.unit <= _WIDEST_STEP * _FINEST_UNIT
        and -grid.unit <= grid.offset < _WIDEST_STEP * grid.unit
        and -_WIDEST_STEP * grid.unit <= grid.border(length) < grid.unit
        and max(length, grid.size) < _LONGEST_SIDE
        for grid, length in zip(grids, lengths, strict=True)
    )


@DECOMPOSITIONS.register("GridResize")
def _grid_resize(b: Decomposer, x: ir.Value, *, mode: str, **fields: Sequence[int]) -> ir.Value | None:
    fits = _fits(x, grids_of(**fields), static_shape(x)[2:])
    return None if fits else EXPANSIONS["GridResize"](b, x, mode=mode, **fields)


def _grid_of(axis: ResizedAxis, rounding: str | None) -> Grid | None:
    """A grid that picks the same neighbours or, without a `rounding`, has the same positions."""
    scale = Fraction(axis.scale).limit_denominator(_LONGEST_SIDE) or Fraction(1)
    start, second = (axis.locate(Fraction(i), scale) for i in (0, 1))
    slope = second - start or Fraction(1)
    unit = math.lcm(start.denominator, slope.denominator, 2)
    if unit > 2 * _FINEST_UNIT:
        return None
    # A grid rounds ties upward. One unit less sends them down, and moves nothing else across a border.
    nudge = {"floor": -unit // 2, "ceil": unit // 2 - 1, "round_prefer_floor": -1}.get(rounding or "", 0)
    numbers = unit, int(slope * unit), int(start * unit) + nudge
    unit, step, offset = (number // math.gcd(*numbers) for number in numbers)
    grid = Grid(unit, step, offset, axis.size)
    if rounding is not None:
        return grid if np.array_equal(grid.nearest(axis.length), axis.nearest(rounding)) else None
    return grid if np.allclose(grid.positions() / unit, axis.positions(), 1e-6, 1e-6) else None


def _taps(
    axis: ResizedAxis, cubic: float | None, antialias: int, exclude_outside: int
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs that each output reads, and their weights. `cubic` is the coefficient, or None for linear."""
    squeeze = min(axis.scale, 1) if antialias else 1
    reach, positions = math.ceil((1 if cubic is None else 2) / squeeze), axis.positions()[:, None]
    indices = np.floor(positions) + np.arange(1 - reach, reach + 1)
    far = np.abs(indices - positions) * squeeze
    if cubic is None:
        weights = np.maximum(1 - far, 0)
    else:
        inner, outer = ((cubic + 2) * far - cubic - 3) * far**2 + 1, cubic * (((far - 5) * far + 8) * far - 4)
        weights = np.select([far <= 1, far < 2], [inner, outer])
    inside = np.clip(indices, 0, axis.length - 1)
    weights = weights * (inside == indices) if exclude_outside else weights
    totals = weights.sum(axis=1, keepdims=True)
    return inside.astype(np.int64), weights / np.where(totals == 0, 1, totals)


@DECOMPOSITIONS.register("Resize")
def _resize(
    b: Decomposer,
    x: ir.Value,
    *targets: ir.Value | None,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> ir.Value:
    dtype, crops = dtype_of(x), coordinate_transformation_mode == "tf_crop_and_resize"
    if mode != "nearest" and not is_float(dtype):
        raise UnsupportedError(f"ONNX does not say how {mode} resizing rounds integers; cast them to float")
    along = resized_axes(b.source)
    moved = [(index, axis) for index, axis in enumerate(along) if not axis.is_kept]
    if not moved:
        return x
    if mode != "cubic" and not crops and not (antialias and any(axis.scale < 1 for axis in along)):
        gridded = _on_grid(b, x, along, nearest_mode if mode == "nearest" else None)
        if gridded is not None:
            return gridded
    for index, axis in moved:
        if mode == "nearest":
            x = b.op("Gather", x, axis.nearest(nearest_mode), axis=index)
        else:
            indices, weights = _taps(axis, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
            spread = constant(weights.reshape(weights.shape + (1,) * (len(along) - index - 1)), np.float32)
            products = b.op("Mul", b.op("Gather", b.cast(x, np.float32), indices, axis=index), spread)
            x = b.op("ReduceSum", products, [index + 1], keepdims=0)
    for index, axis in moved if crops else ():
        outside = (axis.positions() < 0) | (axis.positions() > axis.length - 1)
        x = b.op("Where", b.along(constant(outside), index, len(along)), extrapolation_value, x)
    return b.cast(x, dtype)


def _on_grid(b: Decomposer, x: ir.Value, axes: list[ResizedAxis], rounding: str | None) -> ir.Value | None:
    """For an image with its channels first or last, or a signal as an image of one row."""
    flat = ResizedAxis(1, 1, 1, "asymmetric")
    axes = [*axes[:2], flat, axes[2]] if len(axes) == 3 else axes
    if len(axes) != 4 or not axes[0].is_kept or not (axes[1].is_kept or axes[3].is_kept):
        return None
    is_first = axes[1].is_kept
    spatial = axes[2:] if is_first else axes[1:3]
    grids = [grid for axis in spatial if (grid := _grid_of(axis, rounding))]
    if not _fits(x, grids, [axis.length for axis in spatial]):
        return None
    x = b.reshape(x, [axis.length for axis in axes])
    y = grid_composite(b, x if is_first else b.channels_first(x), grids, "nearest" if rounding else "linear")
    return b.reshape(y if is_first else b.channels_last(y), b.result_shape)
