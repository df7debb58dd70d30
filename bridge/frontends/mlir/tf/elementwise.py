"""Elementwise operators, activations, comparisons and changes of type."""

import functools

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS, Item
from bridge.frontends.tensorflow import arithmetic
from bridge.frontends.tensorflow.arithmetic import require_kind
from bridge.frontends.tensorflow.checks import require, require_floats
from bridge.hub.composites import bits
from bridge.hub.refusals import placeholder
from bridge.hub.values import constant, data_of, dtype_of, inputs_of, is_float, origin_of, producer, rank_of, shape_of

_ON_FLOATS = {
    **{name: name for name in "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor".split()},  # noqa: SIM905
    **{name: name for name in "Log Reciprocal Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Tan Tanh".split()},  # noqa: SIM905
    "Inv": "Reciprocal",
    "IsInf": "IsInf",
    "IsNan": "IsNaN",
    "Rint": "Round",
}
# The ONNX operator, and the kinds of element that it takes, as `require_kind` names them.
_UNARY = {
    "Abs": ("Abs", "if"),
    "Invert": ("BitwiseNot", "i"),
    "LogicalNot": ("Not", "b"),
    "Neg": ("Neg", "if"),
    "Relu": ("Relu", "if"),
    "Sign": ("Sign", "if"),
} | {name: (kind, "f") for name, kind in _ON_FLOATS.items()}
_BINARY = {
    "Add": ("Add", "if"),
    "AddV2": ("Add", "if"),
    "BitwiseOr": ("BitwiseOr", "i"),
    "BitwiseXor": ("BitwiseXor", "i"),
    "Div": ("Div", "if"),
    "Greater": ("Greater", "if"),
    "GreaterEqual": ("GreaterOrEqual", "if"),
    "Less": ("Less", "if"),
    "LessEqual": ("LessOrEqual", "if"),
    "LogicalAnd": ("And", "b"),
    "LogicalOr": ("Or", "b"),
    "Maximum": ("Max", "if"),
    "Minimum": ("Min", "if"),
    "Mul": ("Mul", "if"),
    "RealDiv": ("Div", "if"),
    "Sub": ("Sub", "if"),
    "TruncateDiv": ("Div", "i"),
}


def _unary(kind: str, kinds: str, b: Lowering, x: ir.Value) -> ir.Value:
    require_kind(kinds, x)
    return b.op(kind, x)


def _binary(kind: str, kinds: str, b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    require_kind(kinds, x, y)
    return b.op(kind, x, y)


OPERATORS.update({f"tf.{name}": functools.partial(_unary, *row) for name, row in _UNARY.items()})
OPERATORS.update({f"tf.{name}": functools.partial(_binary, *row) for name, row in _BINARY.items()})
OPERATORS.update(
    {
        "tf.AddN": arithmetic.add_n,
        "tf.Atan2": arithmetic.atan2,
        "tf.Pow": arithmetic.power,
        "tf.SelectV2": arithmetic.select,
        "tf.Select": arithmetic.select_rows,
        "tf.FloorDiv": arithmetic.floor_div,
        "tf.Mod": arithmetic.truncate_mod,
        "tf.TruncateMod": arithmetic.truncate_mod,
        "tf.FloorMod": arithmetic.floor_mod,
        "tf.RightShift": arithmetic.shift_right,
    }
)


@OPERATORS.register("tf.Identity", "tf.CheckNumerics", "tf.PreventGradient", "tf.Snapshot", "tf.StopGradient")
@OPERATORS.register("tf.EnsureShape", "tf.PlaceholderWithDefault", "tensor.cast")
def _identity(b: Lowering, x: Item, *, shape: object = None) -> Item:
    return x


@OPERATORS.register("tf.IdentityN")
def _identities(b: Lowering, *operands: Item) -> list[Item]:
    return list(operands)


@OPERATORS.register("tf.Cast")
def _cast(b: Lowering, x: Item, *, Truncate: bool = False) -> Item:
    if not isinstance(x, ir.Value):  # it only restates the shape of a list's items
        return x
    to, start = b.result_type, dtype_of(x)
    if Truncate and is_float(start) and is_float(to) and not np.can_cast(start, to):
        raise UnsupportedError("ONNX rounds where Truncate cuts bits off; export the model with a plain tf.cast")
    return b.cast(x, to)


@OPERATORS.register("tf.Square")
def _square(b: Lowering, x: ir.Value) -> ir.Value:
    return _binary("Mul", "if", b, x, x)


@OPERATORS.register("tf.SquaredDifference")
def _squared_difference(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    return _square(b, _binary("Sub", "if", b, x, y))


@OPERATORS.register("tf.Rsqrt")
def _rsqrt(b: Lowering, x: ir.Value) -> ir.Value:
    return b.op("Reciprocal", _unary("Sqrt", "f", b, x))


@OPERATORS.register("tf.Round")
def _round(b: Lowering, x: ir.Value) -> ir.Value:
    return b.op("Round", x) if is_float(dtype_of(x)) else x


@OPERATORS.register("tf.Erfc")
def _erfc(b: Lowering, x: ir.Value) -> ir.Value:
    """`refine_erfc` gives it its tail, once its readers are known."""
    return b.op("Sub", 1, _unary("Erf", "f", b, x))


@OPERATORS.register("tf.Expm1")
def _expm1(b: Lowering, x: ir.Value) -> ir.Value:
    """`exp(x) - 1` would lose the digits of a small x, so that gets five terms of the series."""
    far = b.op("Sub", _unary("Exp", "f", b, x), 1)
    reach = 2.0**-8 if dtype_of(x) == np.float64 else 2.0**-3
    series = near = b.op("Clip", x, -reach, reach)
    for order in (5, 4, 3, 2):
        series = b.op("Mul", near, b.op("Add", b.op("Mul", series, 1 / order), 1))
    return b.op("Where", b.op("Less", b.op("Abs", x), reach), series, far)


@OPERATORS.register("tf.Log1p")
def _log1p(b: Lowering, x: ir.Value) -> ir.Value:
    """Adds back what `1 + x` rounds away. That matters only near 0, and would be NaN at -1 and at infinity."""
    require_floats(x)
    near = b.op("Clip", x, -0.5, 1)
    rounded = b.op("Add", near, 1)
    lost = b.op("Sub", near, b.op("Sub", rounded, 1))
    return b.op("Add", b.op("Log", b.op("Add", x, 1)), b.op("Div", lost, rounded))


@OPERATORS.register("tf.IsFinite")
def _is_finite(b: Lowering, x: ir.Value) -> ir.Value:
    return b.op("Less", _unary("Abs", "f", b, x), np.inf)


@OPERATORS.register("tf.Relu6")
def _relu6(b: Lowering, x: ir.Value) -> ir.Value:
    require_kind("if", x)
    return b.op("Clip", x, 0, 6)


@OPERATORS.register("tf.LeakyRelu")
def _leaky_relu(b: Lowering, x: ir.Value, *, alpha: float = 0.2) -> ir.Value:
    require_floats(x)
    return b.op("LeakyRelu", x, alpha=alpha)


@OPERATORS.register("tf.ClipByValue")
def _clip(b: Lowering, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    require_kind("if", x, low, high)
    bounds = [data for bound in (low, high) if (data := data_of(bound)) is not None and data.ndim == 0]
    if len(bounds) == 2 and bounds[0] <= bounds[1]:
        return b.op("Clip", x, low, high)
    return b.op("Max", b.op("Min", x, high), low)


@OPERATORS.register("tf.Softmax", "tf.LogSoftmax")
def _softmax(b: Lowering, x: ir.Value) -> ir.Value:
    require_floats(x)
    require(rank_of(x), "its input should have an axis")
    return b.op(b.operation.name.removeprefix("tf."), x, axis=rank_of(x) - 1)


@OPERATORS.register("tf.Equal", "tf.NotEqual")
def _equal(b: Lowering, x: ir.Value, y: ir.Value, *, incompatible_shape_error: bool = True) -> ir.Value:
    pairs = zip(shape_of(x)[::-1], shape_of(y)[::-1], strict=False)
    if not incompatible_shape_error and any(1 not in pair and len({*pair}) > 1 for pair in pairs):
        raise UnsupportedError("it allows shapes that do not broadcast; export the model with tf.equal for ==")
    equal = _binary("Equal", "bif", b, x, y)
    return equal if b.operation.name == "tf.Equal" else b.op("Not", equal)


@OPERATORS.register("tf.DivNoNan", "tf.MulNoNan")
def _zero_for_zero(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    result = _binary("Div" if b.operation.name == "tf.DivNoNan" else "Mul", "f", b, x, y)
    if (known := data_of(y)) is not None and known.all():
        return result
    return b.op("Where", b.op("Equal", y, 0), constant(0, dtype_of(x)), result)


@OPERATORS.register("tf.Bucketize")
def _bucketize(b: Lowering, x: ir.Value, *, boundaries: list) -> ir.Value:
    require_kind("if", x)
    require(all(isinstance(each, float) for each in boundaries), "its boundaries should be floats")
    return arithmetic.bucketize(b, x, boundaries=boundaries)


@OPERATORS.register("tf.Xlogy")
def _x_log_y(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    product = _binary("Mul", "f", b, x, _unary("Log", "f", b, y))
    return b.op("Where", b.op("Equal", x, 0), constant(0, dtype_of(x)), product)


@OPERATORS.register("tf.LeftShift")
def _shift_left(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    return bits.shift_left(b, x, arithmetic.shift_amount(b, x, y))


@OPERATORS.register("tf.Bitcast")
def _bitcast(b: Lowering, x: ir.Value) -> ir.Value:
    start, to = dtype_of(x), b.result_type
    reason = f"ONNX cannot read the bits of {start} as {to}; do that outside the model"
    if start.itemsize != to.itemsize:
        raise UnsupportedError(reason)
    if start == to or {start.kind, to.kind} <= {"i", "u"}:
        return b.cast(x, to)
    return placeholder(b, [x], [(to, shape_of(x))], reason)[0]  # its reader may need only the sign


@OPERATORS.register("tf.BitwiseAnd")
def _bitwise_and(b: Lowering, x: ir.Value, mask: ir.Value) -> ir.Value:
    """Keras's argmax and argmin mask a float's sign bit to find -0. That needs no Bitcast, unless the float is NaN."""
    require_kind("i", x, mask)
    refused, sign = producer(x, "Unsupported"), data_of(mask)
    if refused and origin_of(refused).kind == "tf.Bitcast" and sign is not None and sign.ndim == 0:
        number = inputs_of(refused)[0]
        if (dtype_of(number), sign.dtype, sign) == (np.float32, np.int32, -(2**31)):
            return b.op("Mul", b.cast(arithmetic.is_negative(b, number), np.int32), mask)
    return b.op("BitwiseAnd", x, mask)
