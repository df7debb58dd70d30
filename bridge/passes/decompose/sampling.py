"""GridSample, from a Gather for each neighbour."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.composites.scaling import round_cast
from bridge.hub.values import dtype_of, is_float, static_shape
from bridge.passes.decompose.decomposer import DECOMPOSITIONS, Decomposer, in_float32

Tap = tuple[ir.Value, ir.Value]  # along one axis: an index, and its weight


@DECOMPOSITIONS.register("GridSample")
@in_float32
def _grid_sample(
    b: Decomposer,
    x: ir.Value,
    grid: ir.Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> ir.Value:
    if mode not in ("linear", "nearest") or not is_float(dtype_of(x)):
        raise UnsupportedError("only linear and nearest sampling of floats is handled")
    batch, channels, *sizes = static_shape(x)
    rows, grid = b.reshape(b.channels_last(x), [batch, -1, channels]), b.reshape(grid, [batch, -1, len(sizes)])
    axes = []
    for column, size in enumerate(sizes[::-1]):  # the grid lists the last axis first
        span = size - align_corners
        places = b.offset(b.scaled(b.offset(b.part(grid, 2, column, column + 1), 1), span / 2), (align_corners - 1) / 2)
        if padding_mode == "reflection" and span:
            places = _reflected(b, places, (align_corners - 1) / 2, span)
        stride = math.prod(sizes[len(sizes) - column :])
        axes.append(_taps(b, places, size, stride, is_linear=mode == "linear", zeros=padding_mode == "zeros"))
    terms = []
    for taps in itertools.product(*axes):
        indices, weights = zip(*taps, strict=True)
        places = b.cast(b.fold("Add", indices), np.int64)
        with b.in_domain():
            picked = b.op("GatherND", rows, places, batch_dims=1)
        terms.append(b.op("Mul", picked, b.fold("Mul", weights)))
    return b.channels_first(b.reshape(b.fold("Add", terms), [batch, *b.result_shape[2:], channels]))


def _reflected(b: Decomposer, places: ir.Value, low: float, span: int) -> ir.Value:
    """Mirrored at `low` and `low + span`, as often as it takes."""
    periods = b.scaled(b.offset(places, -low), 1 / (2 * span))
    return b.offset(b.scaled(b.op("Abs", b.op("Sub", periods, b.op("Round", periods))), 2 * span), low)


def _taps(b: Decomposer, places: ir.Value, size: int, stride: int, *, is_linear: bool, zeros: bool) -> list[Tap]:
    places = b.op("Clip", places, -1, size) if zeros else b.op("Clip", places, 0, size - 1)
    first = b.op("Floor" if is_linear else "Round", places)
    taps = []
    for whole in (first, b.offset(first, 1)) if is_linear else (first,):
        inside = b.op("Clip", whole, 0, size - 1)
        weight = b.op("Sub", 1, b.op("Abs", b.op("Sub", places, whole))) if is_linear else np.float32(1)
        index = b.scaled(round_cast(b, inside, np.dtype(np.int32)), stride)
        taps.append((index, b.op("Where", b.op("Equal", inside, whole), weight, np.float32(0))))
    return taps
