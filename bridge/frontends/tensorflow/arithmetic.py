"""Elementwise operators that no one ONNX operator computes as TensorFlow does."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import require, require_alike, require_floats
from bridge.hub.builder import Builder
from bridge.hub.composites import bits
from bridge.hub.values import constant, dtype_of, is_float, rank_of, required_data

_HIGHEST_POWER = 64


def require_kind(kinds: str, *operands: ir.Value) -> None:
    """`kinds` has a letter for each that is allowed: bool, integer or float."""
    require_alike(*operands)
    dtype = dtype_of(operands[0])
    if ("f" if is_float(dtype) else "b" if dtype == np.bool_ else "i") not in kinds:
        raise UnsupportedError(f"bridge does not compute it in {dtype}; cast its operands first")


def add_n(b: Builder, first: ir.Value, *rest: ir.Value) -> ir.Value:
    require_kind("if", first, *rest)
    return functools.reduce(functools.partial(b.op, "Add"), rest, first)


def power(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Integers are multiplied out, since onnxruntime raises them to a power in floats."""
    require_kind("if", x, y)
    if is_float(dtype_of(x)):
        return b.op("Pow", x, y)
    exponent = required_data(y, "integer exponent")
    if exponent.ndim or not 0 < exponent <= _HIGHEST_POWER:
        raise UnsupportedError(f"an integer exponent must be a scalar from 1 to {_HIGHEST_POWER}; cast to floats first")
    return functools.reduce(functools.partial(b.op, "Mul"), [x] * int(exponent))


def select(b: Builder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    require_kind("b", condition)
    require_alike(x, y)
    return b.op("Where", condition, x, y)


def select_rows(b: Builder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """The older Select, where a list of conditions chooses along the first axis."""
    if rank_of(condition) == 1 and rank_of(x) > 1:
        condition = b.op("Unsqueeze", condition, list(range(1, rank_of(x))))
    return select(b, condition, x, y)


def floor_div(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    require_kind("if", x, y)
    quotient = b.op("Div", x, y)
    if is_float(dtype_of(x)):
        return b.op("Floor", quotient)
    # Div rounds toward 0, which is one too high where the two remainders differ.
    exact = b.op("Equal", b.op("Sub", x, b.op("Mul", quotient, y)), b.op("Mod", x, y))
    return b.op("Sub", quotient, b.cast(b.op("Not", exact), dtype_of(x)))


def truncate_mod(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    require_kind("if", x, y)
    return b.op("Mod", x, y, fmod=1) if is_float(dtype_of(x)) else b.op("Sub", x, b.op("Mul", b.op("Div", x, y), y))


def floor_mod(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    require_kind("if", x, y)
    if not is_float(dtype_of(x)):
        return b.op("Mod", x, y)
    rest = truncate_mod(b, x, y)
    return b.op("Where", b.op("Less", b.op("Mul", rest, b.op("Sign", y)), 0), b.op("Add", rest, y), rest)


def shift_amount(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """TensorFlow keeps it within the width of the type."""
    require_kind("i", x, y)
    return b.op("Clip", y, 0, 8 * dtype_of(x).itemsize - 1)


def shift_right(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return bits.shift_right(b, x, shift_amount(b, x, y), "floor" if dtype_of(x).kind == "i" else "logical")


def is_negative(b: Builder, x: ir.Value) -> ir.Value:
    """Also of -0, whose reciprocal is."""
    return b.op("Less", b.op("Add", x, b.op("Reciprocal", x)), 0)


def atan2(b: Builder, y: ir.Value, x: ir.Value) -> ir.Value:
    require_floats(y, x)
    slope = b.op("Where", b.op("Equal", y, 0), constant(0, dtype_of(y)), b.op("Div", y, x))
    turn = b.op("Where", is_negative(b, y), constant(-math.pi, dtype_of(y)), math.pi)
    angle = b.op("Atan", slope)
    return b.op("Where", is_negative(b, x), b.op("Add", angle, turn), angle)


def bucketize(b: Builder, x: ir.Value, *, boundaries: Sequence[float]) -> ir.Value:
    require(list(boundaries) == sorted(boundaries), "its boundaries should be sorted")
    x = b.op("Unsqueeze", x if is_float(dtype_of(x)) else b.cast(x, np.float32), [rank_of(x)])
    below = b.cast(b.op("Less", x, np.array(boundaries, dtype_of(x))), np.int32)
    return b.op("Sub", len(boundaries), b.op("ReduceSum", below, [rank_of(x) - 1], keepdims=0))
