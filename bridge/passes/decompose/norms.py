"""Softmax and the normalizations, from reductions and elementwise operators."""

from collections.abc import Sequence

import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.values import known_dims, rank_of, static_sizes
from bridge.passes.decompose.decomposer import DECOMPOSITIONS, Decomposer, in_float32


def _below_maximum(b: Decomposer, x: ir.Value, axis: int) -> ir.Value:
    return b.op("Sub", x, b.op("ReduceMax", x, [axis]))


@DECOMPOSITIONS.register("Softmax")
@in_float32
def _softmax(b: Decomposer, x: ir.Value, *, axis: int = -1) -> ir.Value:
    powers = b.op("Exp", _below_maximum(b, x, axis))
    return b.op("Div", powers, b.op("ReduceSum", powers, [axis]))


@DECOMPOSITIONS.register("LogSoftmax")
@in_float32
def _log_softmax(b: Decomposer, x: ir.Value, *, axis: int = -1) -> ir.Value:
    x = _below_maximum(b, x, axis)
    return b.op("Sub", x, b.op("Log", b.op("ReduceSum", b.op("Exp", x), [axis])))


def _inverse_root(b: Decomposer, x: ir.Value) -> ir.Value:
    return b.op("Reciprocal", b.op("Sqrt", x))


def _unit_power(b: Decomposer, x: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    return b.op("Mul", x, _inverse_root(b, b.offset(b.op("ReduceMean", b.op("Mul", x, x), list(axes)), epsilon)))


def _centred(b: Decomposer, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return b.op("Sub", x, b.op("ReduceMean", x, list(axes)))


def _standardized(b: Decomposer, x: ir.Value, axes: Sequence[int], epsilon: float) -> ir.Value:
    return _unit_power(b, _centred(b, x, axes), axes, epsilon)


def _by_channel(b: Decomposer, x: ir.Value, scale: ir.Value, bias: ir.Value) -> ir.Value:
    return b.op("Add", b.op("Mul", x, b.along(scale, 1, rank_of(x))), b.along(bias, 1, rank_of(x)))


@DECOMPOSITIONS.register("LayerNormalization")
@in_float32
def _layer_norm(
    b: Decomposer,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> ir.Value:
    scaled = b.op("Mul", _standardized(b, x, range(rank_of(x))[axis:], epsilon), scale)
    return scaled if bias is None else b.op("Add", scaled, bias)


@DECOMPOSITIONS.register("RMSNormalization")
@in_float32
def _rms_norm(
    b: Decomposer, x: ir.Value, scale: ir.Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> ir.Value:
    return b.op("Mul", _unit_power(b, x, range(rank_of(x))[axis:], epsilon), scale)


@DECOMPOSITIONS.register("InstanceNormalization")
@in_float32
def _instance_norm(b: Decomposer, x: ir.Value, scale: ir.Value, bias: ir.Value, *, epsilon: float = 1e-5) -> ir.Value:
    return _by_channel(b, _standardized(b, x, range(2, rank_of(x)), epsilon), scale, bias)


@DECOMPOSITIONS.register("GroupNormalization")
@in_float32
def _group_norm(
    b: Decomposer,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> ir.Value:
    groups = _standardized(b, b.reshape(x, [b.result_dims[0], num_groups, -1]), [2], epsilon)
    return _by_channel(b, b.reshape(groups, b.result_dims), scale, bias)


@DECOMPOSITIONS.register("BatchNormalization")
@in_float32
def _batch_norm(
    b: Decomposer,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> ir.Value:
    if training_mode:
        raise UnsupportedError("it is in training mode; export the model for inference")
    factor = b.op("Mul", scale, _inverse_root(b, b.offset(variance, epsilon)))
    return _by_channel(b, x, factor, b.op("Sub", bias, b.op("Mul", mean, factor)))


@DECOMPOSITIONS.register("MeanVarianceNormalization")
@in_float32
def _mean_variance_norm(b: Decomposer, x: ir.Value, *, axes: Sequence[int] = (0, 2, 3)) -> ir.Value:
    x = _centred(b, x, axes)
    return b.op("Div", x, b.offset(b.op("Sqrt", b.op("ReduceMean", b.op("Mul", x, x), list(axes))), 1e-9))


@DECOMPOSITIONS.register("LpNormalization")
@in_float32
def _lp_norm(b: Decomposer, x: ir.Value, *, axis: int = -1, p: int = 2) -> ir.Value:
    norm = b.op("ReduceL1" if p == 1 else "ReduceL2", x, [axis])
    return b.op("Div", x, b.op("Where", b.op("Equal", norm, 0), 1, norm))


@DECOMPOSITIONS.register("LRN")
@in_float32
def _local_response_norm(
    b: Decomposer, x: ir.Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> ir.Value:
    (channels,) = static_sizes(known_dims(x)[1:2])
    before, after = min((size - 1) // 2, channels - 1), min(size // 2, channels - 1)
    squares = b.op("Pad", b.op("Mul", x, x), [before, after], None, [1])
    total = b.fold("Add", [b.part(squares, 1, start, start + channels) for start in range(before + after + 1)])
    return b.op("Mul", x, b.op("Exp", b.scaled(b.op("Log", b.offset(b.scaled(total, alpha / size), bias)), -beta)))
