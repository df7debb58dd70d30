"""Softmax and the normalizations that ncnn has as one layer."""

import math

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.hub.values import data_of, rank_of, static_shape
from bridge.ncnn.graph import MAX_RANK, Blob, Params, Weights


@LAYERS.register("Softmax")
def _softmax(b: Lowering, x: ir.Value, *, axis: int = -1) -> Blob:
    blob, place = b.along(x, axis, most_axes=3)  # on four, it was wrong before release 20250503
    return b.layer("Softmax", [blob], {0: place, 1: 1})  # without the 1, ncnn refuses the file as too old


def _affine(count: int, shape: tuple[int, ...], *operands: ir.Value | None) -> list[Weights] | None:
    """A norm's factors and biases for `count` items, if they are constants that vary only within `shape`."""
    arrays = [np.zeros(1) if operand is None else data_of(operand) for operand in operands]
    known = [array for array in arrays if array is not None and math.prod(array.shape[: -len(shape)]) == 1]
    if len(known) < len(arrays):
        return None
    return [Weights(np.tile(np.broadcast_to(a.reshape(a.shape[-len(shape) :]), shape).ravel(), count)) for a in known]


def _scaled_apart(b: Lowering, blob: Blob, factor: ir.Value, bias: ir.Value | None) -> ir.Value:
    scaled = b.op("Mul", b.value(blob, b.result_shape), factor)
    return scaled if bias is None else b.op("Add", scaled, bias)


@LAYERS.register("LayerNormalization", "RMSNormalization")
def _layer_norm(
    b: Lowering,
    x: ir.Value,
    factor: ir.Value,
    bias: ir.Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Blob | ir.Value:
    inner, stored = static_shape(x)[axis % rank_of(x) :], b.stored_shape(x)
    size, is_centred = math.prod(inner), b.source.op_type == "LayerNormalization"
    weights = _affine(1, inner, *((factor, bias) if is_centred else (factor,)))
    # On four axes, these layers were wrong before release 20260526.
    blob = b.blob(x, stored if stored[-1] == size and len(stored) < MAX_RANK else (math.prod(stored) // size, size))
    params: Params = {0: size, 1: epsilon, 2: int(weights is not None)}
    blob = b.layer("LayerNorm" if is_centred else "RMSNorm", [blob], params, weights=weights or ())
    return blob if weights else _scaled_apart(b, blob, factor, bias)


@LAYERS.register("InstanceNormalization", "GroupNormalization")
def _channel_norm(
    b: Lowering,
    x: ir.Value,
    factor: ir.Value,
    bias: ir.Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int = 0,
    stash_type: int = 1,
) -> Blob | ir.Value:
    batch, channels, *rest = static_shape(x)
    weights = _affine(batch, (channels,), factor, bias)
    is_plain = weights is not None and (weights[0].data == 1).all() and not weights[1].data.any()
    stored = [] if is_plain else weights or []
    blob = b.blob(x, (batch * channels, *(rest if len(rest) == 2 else (1, math.prod(rest)))))
    settings = [batch * channels, epsilon, bool(stored)]
    params: Params = dict(enumerate([batch * num_groups, *settings] if num_groups else settings))
    blob = b.layer("GroupNorm" if num_groups else "InstanceNorm", [blob], params, weights=stored)
    return blob if weights else _scaled_apart(b, blob, *(b.reshape(v, [-1] + [1] * len(rest)) for v in (factor, bias)))
