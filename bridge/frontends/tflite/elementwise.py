"""Arithmetic, activations and comparisons."""

import math

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow import arithmetic
from bridge.frontends.tensorflow.checks import require, require_alike
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.operands import activated, one_scale, real, reals, require_plain, stored
from bridge.frontends.tflite.tensors import is_quantized
from bridge.hub.requantize import centred, times
from bridge.hub.values import dtype_of, rank_of, shape_of

# These have a quantized kernel, which `passes.integer` knows by the ONNX operator's name.
_CURVES = {
    "ABS": "Abs",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGISTIC": "Sigmoid",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}
# The ONNX operator, and the kinds of element that it takes, as `require_kind` names them.
_UNARY = {
    "CEIL": ("Ceil", "f"),
    "FLOOR": ("Floor", "f"),
    "LOGICAL_NOT": ("Not", "b"),
    "NEG": ("Neg", "if"),
    "ROUND": ("Round", "f"),
    "SIGN": ("Sign", "if"),
}
_BINARY = {"BITWISE_XOR": ("BitwiseXor", "i"), "LOGICAL_AND": ("And", "b"), "LOGICAL_OR": ("Or", "b")}
_COMPARISONS = {
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "NOT_EQUAL": "Equal",
}
_UNQUANTIZED = {"FLOOR_DIV": arithmetic.floor_div, "FLOOR_MOD": arithmetic.floor_mod, "POW": arithmetic.power}

OPERATORS.update({"ATAN2": arithmetic.atan2, "BUCKETIZE": arithmetic.bucketize})
OPERATORS.update({"SELECT": arithmetic.select_rows, "SELECT_V2": arithmetic.select})


def _curve_result(b: Lowering, y: ir.Value, kernel: str) -> ir.Value:
    """The 16-bit kernels interpolate in tables, and HardSwish's has only 16 bits inside: floats are far from them."""
    if is_quantized(b.result) and b.result_type == np.int16 and kernel not in ("Abs", "LeakyRelu"):
        if kernel in ("Sigmoid", "Tanh"):
            # Their input's multiplier keeps 14 bits, and their table is 2 quantization steps from the curve.
            return stored(b, y, kernel, steps=6)
        return stored(b, y, kernel, integer_only=True)
    return stored(b, y, kernel, steps=2 if kernel == "HardSwish" else 1)


@OPERATORS.register(*_CURVES)
def _curve(b: Lowering, x: ir.Value) -> ir.Value:
    kind = _CURVES[b.operator.kind]
    return _curve_result(b, b.op(kind, real(b, x, integers=kind == "Abs")), kind)


@OPERATORS.register("RSQRT")
def _rsqrt(b: Lowering, x: ir.Value) -> ir.Value:
    return _curve_result(b, b.op("Reciprocal", b.op("Sqrt", real(b, x))), "Rsqrt")


@OPERATORS.register("GELU")
def _gelu(b: Lowering, x: ir.Value, *, approximate: bool) -> ir.Value:
    return _curve_result(b, b.op("Gelu", real(b, x), approximate="tanh" if approximate else None), "Gelu")


@OPERATORS.register("LEAKY_RELU")
def _leaky_relu(b: Lowering, x: ir.Value, *, alpha: float) -> ir.Value:
    require(math.isfinite(alpha), "its slope should be a number")
    return _curve_result(b, b.op("LeakyRelu", real(b, x), alpha=alpha), "LeakyRelu")


@OPERATORS.register("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")
def _relu(b: Lowering, x: ir.Value) -> ir.Value:
    return stored(b, activated(b, real(b, x), b.operator.kind), "Clip")


@OPERATORS.register("PRELU")
def _prelu(b: Lowering, x: ir.Value, slope: ir.Value) -> ir.Value:
    x, slope = reals(b, x, slope)
    pairs = zip(shape_of(x)[::-1], shape_of(slope)[::-1], strict=False)
    grows = rank_of(slope) > rank_of(x) or any(size == 1 and other != 1 for size, other in pairs)
    require(not grows, "its slope is larger than its input")
    return stored(b, b.op("PRelu", x, slope), "PRelu")


@OPERATORS.register(*_UNARY)
def _unary(b: Lowering, x: ir.Value) -> ir.Value:
    kind, kinds = _UNARY[b.operator.kind]
    require_plain(b)
    arithmetic.require_kind(kinds, x)
    return b.op(kind, x)


@OPERATORS.register(*_BINARY)
def _binary(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    kind, kinds = _BINARY[b.operator.kind]
    arithmetic.require_kind(kinds, x, y)
    return b.op(kind, x, y)


@OPERATORS.register(*_UNQUANTIZED)
def _unquantized(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    require_plain(b)
    return _UNQUANTIZED[b.operator.kind](b, x, y)


@OPERATORS.register("ADD", "SUB")
def _add(b: Lowering, x: ir.Value, y: ir.Value, *, activation: str, pot_scale_int16: bool) -> ir.Value:
    kind = b.operator.kind.title()
    shifts_only = pot_scale_int16 and dtype_of(x) == np.int16
    return stored(b, b.op(kind, *reals(b, x, y, integers=True)), kind, activation, shifts_only=shifts_only)


@OPERATORS.register("MUL", "DIV")
def _mul(b: Lowering, x: ir.Value, y: ir.Value, *, activation: str) -> ir.Value:
    kind = b.operator.kind.title()
    return stored(b, b.op(kind, *reals(b, x, y, integers=True)), kind, activation)


@OPERATORS.register("ADD_N")
def _add_n(b: Lowering, first: ir.Value, *rest: ir.Value) -> ir.Value:
    require_plain(b)
    return arithmetic.add_n(b, first, *rest)


@OPERATORS.register("MAXIMUM", "MINIMUM")
def _extreme(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    """The larger or the smaller of the quantized values, whatever their scales."""
    arithmetic.require_kind("if", x, y)
    return b.op("Max" if b.operator.kind == "MAXIMUM" else "Min", x, y)


@OPERATORS.register("SQUARE")
def _square(b: Lowering, x: ir.Value) -> ir.Value:
    require_plain(b)
    return b.op("Mul", real(b, x, integers=True), x)


@OPERATORS.register("SQUARED_DIFFERENCE")
def _squared_difference(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    difference = b.op("Sub", *reals(b, x, y, integers=True))
    # The kernel rounds the difference to 7 more bits before it squares it, which a fine result can show.
    return stored(b, b.op("Mul", difference, difference), "SquaredDifference", steps=2)


@OPERATORS.register(*_COMPARISONS)
def _compare(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    """Quantized values are compared as whole 256ths of their real values, so that near ones can be equal."""
    require_alike(x, y)
    if is_quantized(b.tensor(0)) or is_quantized(b.tensor(1)):
        first, second = one_scale(b.tensor(0)), one_scale(b.tensor(1))
        x = times(b, centred(b, x, first.zero, 8), first.scale)
        y = times(b, centred(b, y, second.zero, 8), second.scale)
    kind = _COMPARISONS[b.operator.kind]
    arithmetic.require_kind("bif" if kind == "Equal" else "if", x, y)
    result = b.op(kind, x, y)
    return b.op("Not", result) if b.operator.kind == "NOT_EQUAL" else result


@OPERATORS.register("RIGHT_SHIFT")
def _right_shift(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    if dtype_of(x).itemsize > 4:
        raise UnsupportedError("LiteRT shifts no 64-bit integers either; cast its operands first")
    return arithmetic.shift_right(b, x, y)
