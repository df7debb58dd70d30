"""Operators that read along an axis."""

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import given_axis, require, require_rank
from bridge.hub.builder import Builder
from bridge.hub.values import constant, dtype_of


def integer_mean(b: Builder, x: ir.Value, axes: list[int], keep_dims: bool) -> ir.Value:
    total = b.op("ReduceSum", b.cast(x, np.int64), axes, keepdims=keep_dims)
    count = b.op("ReduceProd", b.op("Gather", b.shape(x), axes), keepdims=0)
    return b.cast(b.op("Div", total, count), dtype_of(x))


def search(b: Builder, kind: str, x: ir.Value, axis: ir.Value, dtype: np.dtype) -> ir.Value:
    """`kind` is ArgMax or ArgMin."""
    return b.cast(b.op(kind, x, axis=given_axis(axis, x), keepdims=0), dtype)


def running_sum(b: Builder, x: ir.Value, axis: ir.Value, *, exclusive: bool = False, reverse: bool = False) -> ir.Value:
    return b.op("CumSum", x, constant(given_axis(axis, x), np.int64), exclusive=exclusive, reverse=reverse)


def local_response_norm(b: Builder, x: ir.Value, radius: int, bias: float, alpha: float, beta: float) -> ir.Value:
    """Channels last. ONNX divides alpha by the size of the window, and TensorFlow does not."""
    require_rank(x, 4, "input")
    require(0 <= radius < 2**15, "its radius should be small and not negative")
    if min(alpha, beta) <= 0:
        raise UnsupportedError("onnxruntime needs a positive alpha and beta; express the layer with plain arithmetic")
    size = 2 * radius + 1
    return b.channels_last(b.op("LRN", b.channels_first(x), size=size, bias=bias, alpha=alpha * size, beta=beta))
