"""Changes of scale and type with integer results: fixed-point multiplication, tables, and rounding casts."""

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder, Operand
from bridge.hub.composites.bits import floor_divide, power_of_two
from bridge.hub.composites.expansions import EXPANSIONS
from bridge.hub.values import constant, data_of, dtype_of, limits_of, shape_of


def rescale(
    b: Builder,
    x: ir.Value,
    multiplier: Operand,
    shift: Operand,
    to: np.dtype,
    *,
    input_zp: int = 0,
    output_zp: int = 0,
    rounding: str = "SINGLE_ROUND",
) -> ir.Value:
    """`(x - input_zp) * multiplier / 2**shift + output_zp`, rounded and saturated as TOSA's RESCALE does it.

    The multiplier (int32 or int16) and the shift (int8) broadcast to `x`. Unsigned data has an unsigned type.
    """
    attributes = {"to": to, "input_zp": input_zp, "output_zp": output_zp, "rounding": rounding}
    return b.composite("Rescale", [x, multiplier, shift], (np.dtype(to), shape_of(x)), **attributes)


def table(b: Builder, x: ir.Value, entries: ir.Value) -> ir.Value:
    """8-bit `x` picks one of 256 entries, lowest first; int16 `x` interpolates 513, with 7 more bits, as int32."""
    dtype = dtype_of(entries) if dtype_of(x).itemsize == 1 else np.dtype(np.int32)
    return b.composite("Table", [x, entries], (dtype, shape_of(x)))


def tabulated(entries: np.ndarray, dtype: np.dtype, low: int, high: int) -> np.ndarray:
    """What a Table gives for each input of type `dtype` from `low` to `high`, as int64."""
    results, first = entries.astype(np.int64), limits_of(dtype)[0]
    if dtype.itemsize > 1:
        results = (results[:-1, None] * 128 + np.diff(results)[:, None] * np.arange(128)).ravel()
    return results[low - first : high - first + 1]


def round_cast(b: Builder, x: ir.Value, to: np.dtype) -> ir.Value:
    """Float to integer, ties to even, saturating. ONNX's Cast truncates and wraps."""
    return b.composite("RoundCast", [x], (np.dtype(to), shape_of(x)), to=to)


def saturate(b: Builder, x: ir.Value, to: np.dtype) -> ir.Value:
    return b.cast(b.op("Clip", x, *limits_of(to)), to)


@EXPANSIONS.register("Rescale")
def _rescale(
    b: Builder,
    x: ir.Value,
    multiplier: ir.Value,
    shift: ir.Value,
    *,
    to: int,
    input_zp: int,
    output_zp: int,
    rounding: str,
) -> ir.Value:
    value = b.offset(b.cast(x, np.int64), -input_zp)
    divisor = power_of_two(b, shift)
    total = b.op("Add", b.op("Mul", value, b.cast(multiplier, np.int64)), b.op("Div", divisor, 2))
    if rounding == "DOUBLE_ROUND":
        nudge = b.op("Mul", b.cast(b.op("Greater", shift, 31), np.int64), 1 << 30)
        if (amounts := data_of(nudge)) is None or amounts.any():
            total = b.op("Add", total, b.op("Where", b.op("Less", value, 0), b.op("Neg", nudge), nudge))
    return saturate(b, b.offset(floor_divide(b, total, divisor), output_zp), ir.DataType(to).numpy())


@EXPANSIONS.register("Table")
def _table(b: Builder, x: ir.Value, entries: ir.Value) -> ir.Value:
    position = b.offset(b.cast(x, np.int32), -np.iinfo(dtype_of(x)).min)
    if dtype_of(x).itemsize == 1:
        return b.op("Gather", entries, position)
    entries, index = b.cast(entries, np.int32), b.op("Div", position, 128)
    base, following = b.op("Gather", entries, index), b.op("Gather", entries, b.op("Add", index, 1))
    rise = b.op("Mul", b.op("Sub", following, base), b.op("Mod", position, 128))
    return b.op("Add", b.op("Mul", base, 128), rise)


@EXPANSIONS.register("RoundCast")
def _round_cast(b: Builder, x: ir.Value, *, to: int) -> ir.Value:
    dtype = ir.DataType(to).numpy()
    limits, whole = np.iinfo(dtype), b.op("Round", b.cast(x, np.float32))
    if dtype.itemsize < 4:
        return saturate(b, whole, dtype)
    # float32 cannot hold the upper limit itself, only the power of two above it.
    below = np.nextafter(np.float32(limits.max), np.float32(0))
    inside = b.cast(b.op("Clip", whole, limits.min, below), dtype)
    return b.op("Where", b.op("Greater", whole, below), constant(limits.max, dtype), inside)
