"""The QLinear operators, of the standard and of onnxruntime's quantizer, in QDQ form."""

import dataclasses
import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.onnx.lowering import OPERATORS, Lowering
from bridge.frontends.onnx.windows import explicit_pads
from bridge.hub.quantized import affine_of
from bridge.hub.values import constant, data_of, dtype_of, rank_of, shape_of

Maybe = ir.Value | None


@OPERATORS.register("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(b: Lowering, *operands: Maybe, **attributes: int) -> list[ir.Value]:
    if all(x is None or data_of(x) is not None for x in operands):
        operands = tuple(_in_bytes(x) for x in operands)
    return b.checked("DequantizeLinear", 1, *operands, **attributes)


def _in_bytes(x: Maybe) -> Maybe:
    wider = x and {"int4": np.int8, "uint4": np.uint8}.get(dtype_of(x).name)
    return constant(data_of(x), wider, x.name) if x and wider else x


@OPERATORS.register("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(b: Lowering, x: ir.Value, *parameters: Maybe, **attributes: int) -> ir.Value:
    """Quantization-aware training leaves float weights in front of one."""
    (y,) = b.checked("QuantizeLinear", 1, x, *parameters, **attributes)
    if (real := data_of(x)) is None or (affine := affine_of(y.producer())) is None:
        return y
    scale, zero_point = affine.spread(real.ndim)
    with np.errstate(all="ignore"):
        return constant(np.clip(np.rint(real / scale) + zero_point, *affine.limits), affine.dtype, x.name)


def _real(b: Lowering, *codes_scale_zero: Maybe, axis: int = 0) -> ir.Value:
    return b.checked("DequantizeLinear", 1, *codes_scale_zero, axis=axis)[0]


def _layer(
    b: Lowering, kind: str, operands: list[Maybe], like: ir.Value, *output: Maybe, **attributes: Any
) -> ir.Value:
    """`output` is the result's scale and zero point. Integer kernels round a step away from this form."""
    b.origin = dataclasses.replace(b.origin, extras={"steps": 1})
    (y,), (scale, zero_point) = b.checked(kind, 1, *operands, **attributes), (*output, None, None)[:2]
    if scale is None:
        return y
    return b.checked("QuantizeLinear", 1, y, scale, zero_point or np.zeros((), dtype_of(like)))[0]


def _bias(b: Lowering, bias: Maybe, x_scale: Maybe, weight_scale: Maybe, alpha: float = 1.0) -> Maybe:
    return bias and _real(b, bias, b.op("Mul", b.op("Mul", x_scale, weight_scale), alpha), axis=-1)


@OPERATORS.register("QLinearConv")
def _conv(b: Lowering, x: ir.Value, *rest: Maybe, **window: Any) -> ir.Value:
    bias = _bias(b, (*rest, None)[7], rest[0], rest[3])
    operands = [_real(b, x, *rest[:2]), _real(b, *rest[2:5]), bias]
    return _layer(b, "Conv", operands, x, *rest[5:7], **explicit_pads(x, rest[2], window))


def _binary(kind: str, b: Lowering, x: ir.Value, *rest: Maybe) -> ir.Value:
    if rest[0] is not None and shape_of(rest[0]) not in ((), (1,)):
        raise UnsupportedError("its first operand has a scale for each row; quantize it with one scale")
    return _layer(b, kind, [_real(b, x, *rest[:2]), _real(b, *rest[2:5], axis=-1)], x, *rest[5:])


@OPERATORS.register("com.microsoft.QGemm")
def _gemm(b: Lowering, x: ir.Value, *rest: Maybe, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> ir.Value:
    bias = _bias(b, (*rest, None)[5], rest[0], rest[3], alpha)
    operands = [_real(b, x, *rest[:2]), _real(b, *rest[2:5], axis=1 - transB), bias]
    return _layer(b, "Gemm", operands, x, *rest[6:], alpha=alpha, transA=transA, transB=transB)


def _unary(kind: str, b: Lowering, x: ir.Value, *rest: Maybe, **attributes: Any) -> ir.Value:
    if attributes.pop("channels_last", 0):
        raise UnsupportedError("it is in onnxruntime's own channels-last layout; save the model before optimizing it")
    if attributes.pop("opset", 13) < 13 and attributes.get("axis", -1) not in (-1, rank_of(x) - 1):
        raise UnsupportedError("it flattens its axes as before opset 13; quantize the model at a later opset")
    real = _real(b, x, *rest[:2])
    return _layer(b, kind, [real], x, *rest[2:], **explicit_pads(x, None, attributes))


@OPERATORS.register("com.microsoft.QLinearConcat")
def _concat(b: Lowering, scale: ir.Value, zero_point: ir.Value, *parts: Maybe, axis: int) -> ir.Value:
    operands: list[Maybe] = [_real(b, *parts[start : start + 3]) for start in range(0, len(parts), 3)]
    return _layer(b, "Concat", operands, zero_point, scale, zero_point, axis=axis)


OPERATORS["QLinearMatMul"] = functools.partial(_binary, "MatMul")
OPERATORS.update({f"com.microsoft.QLinear{kind}": functools.partial(_binary, kind) for kind in ("Add", "Mul")})
OPERATORS.update(
    {
        f"com.microsoft.QLinear{kind}": functools.partial(_unary, kind)
        for kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    }
)
