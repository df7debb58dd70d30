"""Shifts and bit counts on signed integers. ONNX shifts only unsigned ones."""

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.expansions import EXPANSIONS
from bridge.hub.inference import Result, broadcast
from bridge.hub.values import constant, dtype_of, shape_of


def _like_first(x: ir.Value, y: ir.Value) -> Result:
    return dtype_of(x), broadcast(shape_of(x), shape_of(y))


def shift_left(b: Builder, x: ir.Value, amount: ir.Value) -> ir.Value:
    return b.composite("ShiftLeft", [x, amount], _like_first(x, amount))


def shift_right(b: Builder, x: ir.Value, amount: ir.Value, mode: str) -> ir.Value:
    """`mode` is "logical" (zeros come in), "floor" (the sign comes in) or "round" (to nearest, ties upward)."""
    return b.composite("ShiftRight", [x, amount], _like_first(x, amount), mode=mode)


def mul_shift(b: Builder, x: ir.Value, y: ir.Value, shift: int) -> ir.Value:
    """The 64-bit product of two int32 tensors, shifted right with ties upward."""
    return b.composite("MulShift", [x, y], _like_first(x, y), shift=shift)


def count_leading_zeros(b: Builder, x: ir.Value) -> ir.Value:
    return b.composite("CountLeadingZeros", [x], (dtype_of(x), shape_of(x)))


def power_of_two(b: Builder, exponent: ir.Value) -> ir.Value:
    """`2**exponent` as int64."""
    return b.cast(b.op("BitShift", np.uint64(1), b.cast(exponent, np.uint64), direction="LEFT"), np.int64)


def floor_divide(b: Builder, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """`x // divisor`. Div truncates toward zero, so the remainder is subtracted first."""
    return b.op("Div", b.op("Sub", x, b.op("Mod", x, divisor)), divisor)


def divide_to_nearest(b: Builder, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """`x / divisor` for a positive divisor, rounded with ties away from zero."""
    return b.op("Div", b.op("Add", x, b.op("Mul", b.op("Sign", x), b.op("Div", divisor, 2))), divisor)


def _shift_unsigned(b: Builder, x: ir.Value, amount: ir.Value, direction: str) -> ir.Value:
    unsigned = np.dtype(f"u{dtype_of(x).itemsize}")
    return b.cast(b.op("BitShift", b.cast(x, unsigned), b.cast(amount, unsigned), direction=direction), dtype_of(x))


@EXPANSIONS.register("ShiftLeft")
def _shift_left(b: Builder, x: ir.Value, amount: ir.Value) -> ir.Value:
    return _shift_unsigned(b, x, amount, "LEFT")


@EXPANSIONS.register("ShiftRight")
def _shift_right(b: Builder, x: ir.Value, amount: ir.Value, *, mode: str) -> ir.Value:
    if mode == "logical":
        return _shift_unsigned(b, x, amount, "RIGHT")
    if dtype_of(x) == np.int64:
        return _shift_int64(b, x, amount, rounds=mode == "round")
    as_int64, divisor = b.cast(x, np.int64), power_of_two(b, amount)
    if mode == "round":
        as_int64 = b.op("Add", as_int64, b.op("Div", divisor, 2))
    return b.cast(floor_divide(b, as_int64, divisor), dtype_of(x))


def _shift_int64(b: Builder, x: ir.Value, amount: ir.Value, *, rounds: bool) -> ir.Value:
    """There is no wider type to divide in, so a negative number is shifted with its bits flipped."""
    sign = b.op("Neg", b.cast(b.op("Less", x, 0), np.int64))
    result = b.op("BitwiseXor", _shift_unsigned(b, b.op("BitwiseXor", x, sign), amount, "RIGHT"), sign)
    if not rounds:
        return result
    last_bit_out = b.op("BitwiseAnd", _shift_unsigned(b, b.op("Add", x, x), amount, "RIGHT"), 1)
    return b.op("Add", result, last_bit_out)


@EXPANSIONS.register("MulShift")
def _mul_shift(b: Builder, x: ir.Value, y: ir.Value, *, shift: int) -> ir.Value:
    product = b.op("Mul", b.cast(x, np.int64), b.cast(y, np.int64))
    # In two divisions, since neither 2**63 nor the product plus its half need fit in int64.
    halves = floor_divide(b, product, constant(1 << (shift - 1), np.int64))
    return b.cast(floor_divide(b, b.op("Add", halves, 1), constant(2, np.int64)), np.int32)


@EXPANSIONS.register("CountLeadingZeros")
def leading_zeros(b: Builder, x: ir.Value) -> ir.Value:
    """Counts the powers of two above `x`; a negative number has none."""
    powers = constant(1 << np.arange(8 * dtype_of(x).itemsize - 1), dtype_of(x))
    above = b.op("Greater", powers, b.op("Unsqueeze", x, [-1]))
    below_sign = b.op("ReduceSum", b.cast(above, dtype_of(x)), [-1], keepdims=0)
    return b.op("Where", b.op("Less", x, 0), 0, b.op("Add", below_sign, 1))
