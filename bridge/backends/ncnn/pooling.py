"""Pooling, always with explicit padding: ncnn's own modes keep other windows than ONNX's."""

import math

import onnx_ir as ir

from bridge.backends.ncnn.linear import Ints, pad_params, planes, spatial_suffix, window_params
from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.errors import UnsupportedError
from bridge.hub.values import rank_of, static_shape
from bridge.ncnn.graph import Blob
from bridge.ncnn.layers import PoolingPadMode, PoolingType


def global_pool(b: Lowering, kind: PoolingType, x: ir.Value, channels: int) -> Blob:
    shape = b.stored_shape(x)
    image = shape if len(shape) == 3 and shape[0] == channels else (channels, 1, math.prod(shape) // channels)
    return b.layer("Pooling", [b.blob(x, image)], (channels,), pooling_type=kind, global_pooling=True)


def _pool(
    b: Lowering,
    kind: PoolingType,
    x: ir.Value,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    counts_pads: bool,
) -> Blob:
    if any(dilation != 1 for dilation in dilations):
        raise UnsupportedError("ncnn's pooling has no dilation; use the ONNX or a TOSA target")
    spatial, shape = rank_of(x) - 2, planes(static_shape(x))
    strides, pads = strides or [1] * spatial, pads or [0] * 2 * spatial
    if tuple(kernel) == shape[1:] and not any(pads):
        return global_pool(b, kind, x, shape[0])
    before, after = pads[:spatial], pads[spatial:]
    axes = zip(b.result_shape[2:], strides, kernel, shape[1:], before, after, strict=True)
    # What ceil_mode adds for its last window is never counted.
    beyond = [max((count - 1) * stride + size - length - p - q, 0) for count, stride, size, length, p, q in axes]
    if counts_pads and any(beyond):
        padded = b.op("Pad", x, [0, 0, *before, 0, 0, *after])
        return _pool(b, kind, padded, kernel, strides, (), (), False)
    return b.layer(
        "Pooling" + spatial_suffix(x),
        [b.blob(x, shape)],
        planes(b.result_shape),
        pooling_type=kind,
        pad_mode=PoolingPadMode.VALID,
        avgpool_count_include_pad=counts_pads,
        **window_params("kernel", kernel),
        **window_params("stride", strides),
        **pad_params(before, [stated + more for stated, more in zip(after, beyond, strict=True)]),
    )


@LAYERS.register("MaxPool")
def _max_pool(
    b: Lowering,
    x: ir.Value,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Blob:
    return _pool(b, PoolingType.MAX, x, kernel_shape, strides, pads, dilations, False)


@LAYERS.register("AveragePool")
def _average_pool(
    b: Lowering,
    x: ir.Value,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Blob:
    return _pool(b, PoolingType.AVERAGE, x, kernel_shape, strides, pads, dilations, bool(count_include_pad))


@LAYERS.register("GlobalAveragePool")
def _global_average(b: Lowering, x: ir.Value) -> Blob:
    return global_pool(b, PoolingType.AVERAGE, x, planes(static_shape(x))[0])


@LAYERS.register("GlobalMaxPool")
def _global_maximum(b: Lowering, x: ir.Value) -> Blob:
    return global_pool(b, PoolingType.MAX, x, planes(static_shape(x))[0])
