"""Reductions, searches and running sums."""

import functools

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS
from bridge.frontends.tensorflow import reductions
from bridge.frontends.tensorflow.arithmetic import require_kind
from bridge.frontends.tensorflow.checks import axis_of, given_axis, integer, listed_axes, require
from bridge.hub.values import dtype_of, is_float, rank_of, shape_of

_REDUCTIONS = {
    "tf.All": "ReduceMin",
    "tf.Any": "ReduceMax",
    "tf.Max": "ReduceMax",
    "tf.Mean": "ReduceMean",
    "tf.Min": "ReduceMin",
    "tf.Prod": "ReduceProd",
    "tf.Sum": "ReduceSum",
}


def _reduce(kind: str, b: Lowering, x: ir.Value, indices: ir.Value, *, keep_dims: bool = False) -> ir.Value:
    axes = listed_axes(indices, rank_of(x))
    require((dtype_of(x) == np.bool_) == (b.operation.name in ("tf.All", "tf.Any")), f"it takes no {dtype_of(x)}")
    if not axes:
        return x
    sizes = [shape_of(x)[axis] for axis in axes]
    if kind == "ReduceMean" and is_float(dtype_of(x)) and (0 in sizes or (None in sizes and b.context.has_selected)):
        return _mean_of_maybe_none(b, x, axes, keep_dims)
    if kind != "ReduceMean" or is_float(dtype_of(x)):
        return b.op(kind, x, axes, keepdims=keep_dims)
    return reductions.integer_mean(b, x, axes, keep_dims)


def _mean_of_maybe_none(b: Lowering, x: ir.Value, axes: list[int], keep_dims: bool) -> ir.Value:
    """TensorFlow's is NaN, and onnxruntime's 0."""
    count = b.op("ReduceProd", b.op("Gather", b.shape(x), axes), keepdims=0)
    return b.op("Where", b.op("Equal", count, 0), np.nan, b.op("ReduceMean", x, axes, keepdims=keep_dims))


OPERATORS.update({name: functools.partial(_reduce, kind) for name, kind in _REDUCTIONS.items()})
OPERATORS["tf.Cumsum"] = reductions.running_sum


@OPERATORS.register("tf.ArgMax", "tf.ArgMin")
def _search(b: Lowering, x: ir.Value, dimension: ir.Value) -> ir.Value:
    return reductions.search(b, b.operation.name.removeprefix("tf."), x, dimension, b.result_type)


@OPERATORS.register("tf.TopKV2")
def _top_k(b: Lowering, x: ir.Value, k: ir.Value, *, sorted: bool = True) -> list[ir.Value]:
    if not sorted:
        raise UnsupportedError("the order of its results is TensorFlow's own; export the model with sorted=True")
    count, axis = integer(k, "k"), axis_of(-1, rank_of(x))
    require(0 <= count <= (shape_of(x)[axis] or count), f"its input has no {count} largest values")
    values, indices = b.multiple("TopK", 2, x, [count], axis=axis)
    return [values, b.cast(indices, b.type_of_result(1))]


@OPERATORS.register("tf.Cumprod")
def _running_product(
    b: Lowering, x: ir.Value, axis: ir.Value, *, exclusive: bool = False, reverse: bool = False
) -> ir.Value:
    """Each round doubles how many factors a place holds."""
    require_kind("if", x)
    along, rank = given_axis(axis, x), rank_of(x)
    if (size := shape_of(x)[along]) is None:
        raise UnsupportedError("its axis needs a static size; fix the inputs with --input-shape")

    def delayed(value: ir.Value, distance: int) -> ir.Value:
        """Moved along by so many places, with ones where it leaves a gap."""
        pads = [0] * 2 * rank
        pads[along + rank if reverse else along] = distance
        start = distance if reverse else 0
        return b.op("Slice", b.op("Pad", value, pads, 1), [start], [start + size], [along])

    x = delayed(x, 1) if exclusive else x
    for power in range(max(size - 1, 0).bit_length()):
        x = b.op("Mul", x, delayed(x, 1 << power))
    return x
