"""Reductions, searches, and the normalizations along the last axis."""

import math

import numpy as np
import onnx_ir as ir

from bridge.frontends.tensorflow import reductions
from bridge.frontends.tensorflow.checks import integer, listed_axes, require
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.operands import real, require_plain, stored
from bridge.hub.values import data_of, dtype_of, is_float, rank_of, shape_of

_EXTREMES = {"REDUCE_ALL": "ReduceMin", "REDUCE_ANY": "ReduceMax", "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin"}
_TOTALS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_PROD": "ReduceProd"}
_SMALLEST_NORM = 1e-6
_LEAST_EXPONENT = math.log(2 / 2**15)  # the int16 softmax's table has no entry below 2


def _axes(x: ir.Value, indices: ir.Value) -> list[int]:
    return listed_axes(indices, rank_of(x)) if rank_of(x) else []


def _last_axis(x: ir.Value) -> int:
    require(rank_of(x), "its input should have an axis")
    return rank_of(x) - 1


@OPERATORS.register(*_EXTREMES)
def _extreme(b: Lowering, x: ir.Value, indices: ir.Value, *, keep_dims: bool) -> ir.Value:
    axes = _axes(x, indices)
    return b.op(_EXTREMES[b.operator.kind], x, axes, keepdims=keep_dims) if axes else x


@OPERATORS.register(*_TOTALS)
def _total(b: Lowering, x: ir.Value, indices: ir.Value, *, keep_dims: bool) -> ir.Value:
    kind, axes = _TOTALS[b.operator.kind], _axes(x, indices)
    if kind == "ReduceProd":
        require_plain(b)
    x = real(b, x, integers=True)
    if not axes:
        return stored(b, x, "Requantize")
    if kind == "ReduceMean" and not is_float(dtype_of(x)):
        return reductions.integer_mean(b, x, axes, keep_dims)
    return stored(b, b.op(kind, x, axes, keepdims=keep_dims), kind)


@OPERATORS.register("ARG_MAX", "ARG_MIN")
def _search(b: Lowering, x: ir.Value, axis: ir.Value) -> ir.Value:
    kind = "ArgMax" if b.operator.kind == "ARG_MAX" else "ArgMin"
    return reductions.search(b, kind, x, axis, b.result_type)


@OPERATORS.register("TOPK_V2")
def _top_k(b: Lowering, x: ir.Value, k: ir.Value) -> list[ir.Value]:
    axis = _last_axis(x)
    require(len(b.operator.outputs) == 2 and dtype_of(k).kind == "i", "it takes an integer k, and has two results")
    if data_of(k) is not None:
        require(0 <= integer(k, "k") <= (shape_of(x)[axis] or math.inf), "its input has fewer than k values")
    wide = b.cast(x, np.int32) if dtype_of(x).itemsize < 4 and not is_float(dtype_of(x)) else x
    values, indices = b.multiple("TopK", 2, wide, b.reshape(b.cast(k, np.int64), [1]), axis=axis)
    index_type = np.int16 if b.operator.outputs[1].type.name == "int16" else np.int32
    return [b.cast(values, dtype_of(x)), b.cast(indices, index_type)]


@OPERATORS.register("CUMSUM")
def _running_sum(b: Lowering, x: ir.Value, axis: ir.Value, *, exclusive: bool, reverse: bool) -> ir.Value:
    require_plain(b)
    return reductions.running_sum(b, real(b, x, integers=True), axis, exclusive=exclusive, reverse=reverse)


@OPERATORS.register("SOFTMAX")
def _softmax(b: Lowering, x: ir.Value, *, beta: float) -> ir.Value:
    require(0 <= beta < math.inf, "its beta should not be negative")
    axis, is_coarse = _last_axis(x), dtype_of(x) == np.int16  # that kernel interpolates in two tables
    x = real(b, x) if beta == 1 else b.op("Mul", real(b, x), beta)
    if is_coarse:
        x = b.op("Max", b.op("Sub", x, b.op("ReduceMax", x, [axis])), _LEAST_EXPONENT)
    y = b.op("Softmax", x, axis=axis)
    # Each table is good to two steps, and each small term of the sum to 1.5.
    steps = 4 + math.ceil(1.5 * (shape_of(x)[axis] or 1)) if is_coarse else 1
    return stored(b, y, "Softmax", steps=steps, beta=beta, integer_only=is_coarse or b.result_type == np.int16)


@OPERATORS.register("LOG_SOFTMAX")
def _log_softmax(b: Lowering, x: ir.Value) -> ir.Value:
    return stored(b, b.op("LogSoftmax", real(b, x), axis=_last_axis(x)), "LogSoftmax")


@OPERATORS.register("L2_NORMALIZATION")
def _l2_normalization(b: Lowering, x: ir.Value, *, activation: str) -> ir.Value:
    require(activation == "NONE", "it takes no fused activation")
    x = real(b, x)
    norm = b.op("Max", b.op("ReduceL2", x, [_last_axis(x)]), _SMALLEST_NORM)
    return stored(b, b.op("Div", x, norm), "L2Normalization")


@OPERATORS.register("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(b: Lowering, x: ir.Value, *, radius: int, bias: float, alpha: float, beta: float) -> ir.Value:
    require_plain(b)
    return reductions.local_response_norm(b, real(b, x), radius, bias, alpha, beta)
