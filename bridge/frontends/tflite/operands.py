"""Dequantizes an operator's operands and quantizes its result, so that one lowering serves float models too."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import require, require_alike
from bridge.frontends.tflite.lowering import Lowering
from bridge.frontends.tflite.tensors import affine_of_tensor, is_quantized, quantized_limits
from bridge.hub.builder import Builder
from bridge.hub.quantized import Affine, dequantize, quantize
from bridge.hub.semantics import IntegerKernel
from bridge.hub.values import dtype_of, is_float
from bridge.tflite.graph import Tensor

_BOUNDS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}

# Past this gain float noise is worth whole steps, and the kernels overflow: no float operator can stand for them.
_STEEPEST = 2**12
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul")


def one_scale(tensor: Tensor) -> Affine:
    affine = affine_of_tensor(tensor)
    require(not affine.per_channel and affine.scale > 0, f"tensor {tensor.name!r} should have one positive scale")
    return affine


def reals(b: Lowering, *operands: ir.Value, integers: bool = False) -> list[ir.Value]:
    """The first operands, dequantized if they are quantized. With `integers`, plain ones may pass too."""
    require_alike(*operands)
    sources = [b.tensor(index) for index in range(len(operands))]
    if any(map(is_quantized, sources)):
        return [dequantize(b, x, one_scale(tensor)) for x, tensor in zip(operands, sources, strict=True)]
    dtype = dtype_of(operands[0])
    if not is_float(dtype) and not (integers and dtype.kind in "iu" and dtype.itemsize > 1):
        raise UnsupportedError(f"LiteRT does not compute it on {dtype} without a scale; cast its operands first")
    return list(operands)


def real(b: Lowering, x: ir.Value, *, integers: bool = False) -> ir.Value:
    return reals(b, x, integers=integers)[0]


def require_plain(b: Lowering) -> None:
    if any(map(is_quantized, b.operator.inputs)):
        raise UnsupportedError("bridge has no quantized form of it; export the model with this operator in float")


def stored(
    b: Lowering,
    y: ir.Value,
    kernel: str,
    activation: str = "NONE",
    *,
    steps: int = 1,
    integer_only: bool = False,
    **parameters: Any,
) -> ir.Value:
    """The result, quantized if the file has it so. `kernel` and `parameters` describe its `IntegerKernel`.

    The QDQ form may be off by `steps`. Only the main graph's tensors can have such an error bound.
    """
    if not is_quantized(b.result):
        return activated(b, y, activation)
    require(dtype_of(y) == np.float32, "a quantized result needs quantized operands")
    integer_only = b.depth > 1 or _gain(b, kernel) > _STEEPEST or integer_only
    b.state(kernel=IntegerKernel(kernel, b.result_type == np.uint8, integer_only, **parameters))
    b.allow(steps=steps)
    return clamped(b, quantize(b, y, one_scale(b.result)), activation)


def _gain(b: Lowering, kernel: str) -> float:
    """How many quantization steps the result moves for one of the operands."""
    scales = [float(t.quantization.scale.max()) for t in b.operator.inputs if t and t.quantization and is_quantized(t)]
    step = math.prod(scales) if kernel in _PRODUCTS else max(scales, default=0)
    return step / float(one_scale(b.result).scale)


def _bounds(activation: str) -> tuple[float, float]:
    if activation not in _BOUNDS:
        raise UnsupportedError(f"LiteRT's kernels ignore a fused {activation}; export it as an operator of its own")
    return _BOUNDS[activation]


def activated(b: Builder, y: ir.Value, activation: str) -> ir.Value:
    low, high = _bounds(activation)
    if activation == "NONE":
        return y
    if activation == "RELU":
        return b.op("Relu", y) if is_float(dtype_of(y)) else b.op("Max", y, 0)
    return b.op("Clip", y, low, high)


def clamped(b: Lowering, y: ir.Value, activation: str) -> ir.Value:
    """An activation on quantized values. Converters choose their range so that it mostly has nothing to do."""
    if not is_quantized(b.result):
        return activated(b, y, activation)
    affine, (lowest, highest) = affine_of_tensor(b.result), quantized_limits(b.result)
    low, high = lowest, highest
    if activation != "NONE":
        low, high = (one_scale(b.result).nearest(min(max(bound, -3e38), 3e38)) for bound in _bounds(activation))
    limits = max(low, lowest), min(high, highest)
    return y if limits == affine.limits else b.op("Clip", y, *limits)


def zero_of(b: Lowering) -> int:
    """The value that pads the result."""
    return affine_of_tensor(b.result).zero if is_quantized(b.result) else 0
