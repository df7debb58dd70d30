"""Activation functions, from comparisons, Clip, Exp, Log, Erf, Sigmoid and Tanh."""

import math

import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.composites import EXPANSIONS
from bridge.hub.values import dtype_of, is_float
from bridge.passes.decompose.decomposer import DECOMPOSITIONS, Decomposer, in_float32

DECOMPOSITIONS["SiLU"] = EXPANSIONS["SiLU"]


@DECOMPOSITIONS.register("LeakyRelu")
def _leaky_relu(b: Decomposer, x: ir.Value, *, alpha: float = 0.01) -> ir.Value:
    if 0 < alpha <= 1:
        return b.op("Max", x, b.op("Mul", x, alpha))
    return b.op("Where", b.op("Less", x, 0), b.op("Mul", x, alpha), x)


@DECOMPOSITIONS.register("PRelu")
def _prelu(b: Decomposer, x: ir.Value, slope: ir.Value) -> ir.Value:
    return b.op("Where", b.op("Less", x, 0), b.op("Mul", x, slope), x)


@DECOMPOSITIONS.register("ThresholdedRelu")
def _thresholded_relu(b: Decomposer, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    return b.op("Where", b.op("Greater", x, alpha), x, 0)


@DECOMPOSITIONS.register("Shrink")
def _shrink(b: Decomposer, x: ir.Value, *, bias: float = 0.0, lambd: float = 0.5) -> ir.Value:
    if not is_float(dtype_of(x)):
        if bias % 1 or dtype_of(x).kind == "u":
            raise UnsupportedError("it shrinks integers by a fraction, or unsigned ones; cast them to float")
        lambd = math.floor(lambd)
    upper = b.op("Where", b.op("Greater", x, lambd), b.offset(x, -bias), 0)
    return b.op("Where", b.op("Less", x, -lambd), b.offset(x, bias), upper)


@DECOMPOSITIONS.register("Elu")
@in_float32
def _elu(b: Decomposer, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    return b.op("Where", b.op("Less", x, 0), b.scaled(exp_minus_one(b, x), alpha), x)


@DECOMPOSITIONS.register("Selu")
@in_float32
def _selu(
    b: Decomposer, x: ir.Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> ir.Value:
    return b.op("Mul", b.op("Elu", x, alpha=alpha), gamma)


@DECOMPOSITIONS.register("Celu")
@in_float32
def _celu(b: Decomposer, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    return b.op("Where", b.op("Less", x, 0), b.scaled(exp_minus_one(b, b.scaled(x, 1 / alpha)), alpha), x)


@DECOMPOSITIONS.register("HardSigmoid")
def _hard_sigmoid(b: Decomposer, x: ir.Value, *, alpha: float = 0.2, beta: float = 0.5) -> ir.Value:
    return b.op("Clip", b.offset(b.scaled(x, alpha), beta), 0, 1)


@DECOMPOSITIONS.register("HardSwish")
def _hard_swish(b: Decomposer, x: ir.Value) -> ir.Value:
    return b.op("Mul", x, b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@DECOMPOSITIONS.register("Gelu")
@in_float32
def _gelu(b: Decomposer, x: ir.Value, *, approximate: str = "none") -> ir.Value:
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        curve = b.op("Tanh", b.op("Mul", x, b.offset(b.scaled(b.op("Mul", x, x), 0.044715 * slope), slope)))
    else:
        curve = b.op("Erf", b.scaled(x, math.sqrt(0.5)))
    return b.op("Mul", b.scaled(x, 0.5), b.offset(curve, 1))


@DECOMPOSITIONS.register("Softplus")
@in_float32
def _softplus(b: Decomposer, x: ir.Value) -> ir.Value:
    return b.op("Add", b.op("Relu", x), log_one_plus(b, b.op("Exp", b.op("Neg", b.op("Abs", x)))))


@DECOMPOSITIONS.register("Softsign")
def _softsign(b: Decomposer, x: ir.Value) -> ir.Value:
    return b.op("Div", x, b.offset(b.op("Abs", x), 1))


@DECOMPOSITIONS.register("Mish")
@in_float32
def _mish(b: Decomposer, x: ir.Value) -> ir.Value:
    return b.op("Mul", x, b.op("Tanh", b.op("Softplus", x)))


def exp_minus_one(b: Decomposer, x: ir.Value) -> ir.Value:
    """As tanh(x/2) * (exp(x) + 1), which keeps its digits near 0."""
    return b.op("Mul", b.op("Tanh", b.scaled(x, 0.5)), b.offset(b.op("Exp", x), 1))


def log_one_plus(b: Decomposer, x: ir.Value) -> ir.Value:
    """Near 0, where 1 + x has lost the digits of x, it is the start of the series."""
    series = b.op("Mul", x, b.offset(b.op("Mul", x, b.offset(b.scaled(x, 1 / 3), -0.5)), 1))
    return b.op("Where", b.op("Less", b.op("Abs", x), 2**-6), series, b.op("Log", b.offset(x, 1)))
