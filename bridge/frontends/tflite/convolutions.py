"""Convolutions."""

import numpy as np
import onnx_ir as ir

from bridge.frontends.tensorflow.checks import known_sizes, length_of, require, require_rank
from bridge.frontends.tensorflow.windows import Window, cut_at_run_time
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.weights import Weights, channel_bias, linear
from bridge.hub.values import rank_of, shape_of, static_shape

# From the order of axes in the file's weights to ONNX's.
_TO_ONNX = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}
TRANSPOSED_TO_ONNX = {"TRANSPOSE_CONV": (3, 0, 1, 2), "CONV_3D_TRANSPOSE": (4, 3, 0, 1, 2)}


def _window(weights: Weights, padding: str, options: dict[str, int]) -> Window:
    kernel = static_shape(weights.value)[2:]
    strides = [options[f"stride_{axis}"] for axis in "dhw"[-len(kernel) :]]
    return Window(kernel, strides, [options.get(f"dilation_{axis}", 1) for axis in "dhw"[-len(kernel) :]], padding)


@OPERATORS.register(*_TO_ONNX)
def _conv(
    b: Lowering,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None = None,
    *,
    padding: str,
    activation: str,
    **strides: int,
) -> ir.Value:
    weights = Weights.of(b, 1, w, _TO_ONNX[b.operator.kind])
    require_rank(x, rank_of(w), "input")
    filters, depth, *_ = static_shape(weights.value)
    x, depthwise = b.channels_first(x), b.operator.kind == "DEPTHWISE_CONV_2D"
    channels = shape_of(x)[1] or b.tensor(0).stored_shape[-1]
    fits = filters and depth and channels and channels % depth == 0 and filters % (channels // depth) == 0
    require(fits and (depth == 1 or not depthwise), f"its weights do not fit an input of {channels} channels")
    attributes = _window(weights, padding, strides).attributes(x) | {"group": channels // depth}
    # In dynamic range, only the kernel for one scale and no groups quantizes its input symmetrically.
    varied = weights.affine is not None and np.ptp(weights.affine.scale) > 0
    y = linear(
        b,
        "Conv",
        (x, weights, channel_bias(b, bias, filters)),
        activation,
        asymmetric=bool(varied or depthwise or channels != depth),
        build=lambda *operands: b.op("Conv", *operands, **attributes),
    )
    return b.channels_last(y)


@OPERATORS.register(*TRANSPOSED_TO_ONNX)
def _transpose_conv(
    b: Lowering,
    shape: ir.Value,
    w: ir.Value,
    x: ir.Value,
    bias: ir.Value | None = None,
    *,
    padding: str,
    activation: str,
    **strides: int,
) -> ir.Value:
    weights = Weights.of(b, 1, w, TRANSPOSED_TO_ONNX[b.operator.kind], channels=1)
    require(length_of(shape, "output shape") == rank_of(w), f"its output shape should have {rank_of(w)} values")
    return transposed(b, (x, weights, bias), shape, _window(weights, padding, strides), activation, data_index=2)


def transposed(
    b: Lowering,
    operands: tuple[ir.Value, Weights, ir.Value | None],
    shape: ir.Value,
    window: Window,
    activation: str,
    data_index: int,
) -> ir.Value:
    """`shape` is the result's, channels last."""
    x, weights, bias = operands
    require_rank(x, rank_of(weights.value), "input")
    depth, filters, *_ = static_shape(weights.value)
    x = b.channels_first(x)
    require(shape_of(x)[1] in (None, depth), f"its input should have {depth} channels")
    sizes = [size for size in known_sizes(shape, "output shape")[1:-1] if size is not None]
    is_static = len(sizes) == len(window.kernel)
    attributes = window.transposed_attributes(x, sizes) if is_static else window.uncut_attributes
    y = linear(
        b,
        "ConvTranspose",
        (x, weights, channel_bias(b, bias, filters)),
        activation,
        asymmetric=True,
        build=lambda *operands: b.op("ConvTranspose", *operands, **attributes),
        data_index=data_index,
    )
    return b.channels_last(y if is_static else cut_at_run_time(b, y, window, b.op("Slice", shape, [1], [-1])))
