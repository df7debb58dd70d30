"""Reductions, running sums and arg-max."""

import functools

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.backends.ncnn.movement import resized
from bridge.backends.ncnn.pooling import global_pool
from bridge.errors import UnsupportedError
from bridge.hub.builder import END
from bridge.hub.shapes import runs_of
from bridge.hub.symbols import product
from bridge.hub.values import (
    LARGEST_FLOAT32,
    axes_of,
    known_dims,
    rank_of,
    required_ints,
)
from bridge.ncnn.graph import Blob
from bridge.ncnn.layers import PoolingType, ReductionOp
from bridge.passes.open_sizes.counting import count_to

_CODES = {
    "ReduceMax": ReductionOp.MAX,
    "ReduceMean": ReductionOp.MEAN,
    "ReduceMin": ReductionOp.MIN,
    "ReduceProd": ReductionOp.PROD,
    "ReduceSum": ReductionOp.SUM,
}
_POOLS = {"ReduceMean": PoolingType.AVERAGE, "ReduceMax": PoolingType.MAX}


def _reduction(
    kind: str,
    b: Lowering,
    x: ir.Value,
    listed: ir.Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Blob | ir.Value:
    if (axes := axes_of(b.source)) is None:
        raise UnsupportedError("its axes must be constant; freeze them when exporting")
    return _reduce(kind, b, x, [axis for axis in axes if known_dims(x)[axis] != 1])


def _reduce(kind: str, b: Lowering, x: ir.Value, axes: list[int]) -> ir.Value:
    shape, stored = known_dims(x), b.stored_shape(x)
    if not axes:
        return x
    result = resized(shape, axes, [1] * len(axes))
    is_trailing = runs_of(shape, [axis in axes for axis in range(len(shape))])[1] in ([False, True], [True])
    if kind in _POOLS and is_trailing and len(stored) == 3 and stored[0] == product(result):
        return b.value(global_pool(b, _POOLS[kind], x, stored[0]), result)
    for option, places in b.shapes_for(x, axes):
        blob = b.layer(
            "Reduction",
            [b.blob(x, option)],
            resized(option, places, [1] * len(axes)),
            operation=_CODES[kind],
            reduce_all=False,
            axes=places,
            keepdims=True,
            fixbug0=True,
        )
        return b.value(blob, result)
    for axis in axes:  # no blob has all these axes as its own
        x = _reduce(kind, b, x, [axis])
    return x


LAYERS.update({kind: functools.partial(_reduction, kind) for kind in _CODES})


def _reversed(b: Lowering, x: ir.Value, axis: int) -> ir.Value:
    return b.op("Slice", x, [-1], [-END], [axis], [-1])


@LAYERS.register("CumSum")
def _running_sum(b: Lowering, x: ir.Value, along: ir.Value, *, exclusive: int = 0, reverse: int = 0) -> ir.Value:
    axis, shape = required_ints(along, "axis")[0] % rank_of(x), known_dims(x)
    x = _reversed(b, x, axis) if reverse else x
    if exclusive:
        x = b.op("Slice", b.op("Pad", x, [1, 0], None, [axis]), [0], [-1], [axis])
    blob, place = b.along(x, axis, most_axes=3)  # it took no more before release 20260526
    x = b.value(b.layer("CumulativeSum", [blob], axis=place), shape)
    return _reversed(b, x, axis) if reverse else x


@LAYERS.register("ArgMax")
def _arg_max(b: Lowering, x: ir.Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> ir.Value:
    """The least position, once those of all smaller elements are pushed past the end. Builds of ncnn omit ArgMax."""
    x, axis = b.cast(x, np.float32), axis % rank_of(x)
    length = known_dims(x)[axis]
    positions = b.reshape(count_to(b, length), resized((1,) * rank_of(x), [axis], [length]))
    x = b.op("Max", x, -LARGEST_FLOAT32)  # the maximum of nothing but -inf is the lowest finite float
    is_smaller = b.cast(b.op("Greater", b.op("ReduceMax", x, [axis]), x), np.float32)
    pushed = b.op("Add", b.op("Mul", is_smaller, -length if select_last_index else length), positions)
    return b.op("ReduceMax" if select_last_index else "ReduceMin", pushed, [axis])
