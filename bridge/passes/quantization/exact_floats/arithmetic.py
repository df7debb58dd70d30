"""The operators between the roundings: sums, products, shifts, tables, and those that only move or pick."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.ranges import Range
from bridge.hub.values import (
    FLOAT32,
    clip_limits,
    constant,
    data_of,
    dtype_of,
    inputs_of,
    is_static,
    limits_of,
    producer,
    scalar_of,
    shape_of,
    static_shape,
)
from bridge.passes.quantization.exact_floats.holding import (
    FLOAT64,
    HANDLERS,
    UINT8,
    WHOLE_IN_FLOAT64,
    Held,
    Holder,
    float_for,
)

_MANY_LOOKUPS = 1024  # from here on, onnxruntime's faster GatherElements is worth two Reshapes


def cannot_overflow(b: Holder) -> bool:
    """Whether the source rules out that the visited sum of quantized values overflows int32."""
    is_quantized = all(x in b.held or data_of(x) is not None for x in inputs_of(b.source))
    return is_quantized and b.semantics.overflow == "undefined" and dtype_of(b.result) == np.int32


@HANDLERS.register(*kinds.REARRANGING, "DepthToSpace", "Expand", "MaxPool", "ReduceMax", "ReduceMin", "Slice", "Tile")
def _move(b: Holder, x: ir.Value, *rest: ir.Value | None, **attributes: Any) -> Held | None:
    if x not in b.held or (b.source.op_type.startswith("Reduce") and None in shape_of(x)):
        return None  # of no elements, the maximum depends on the type
    held = b.of(x)
    if b.source.op_type == "MaxPool":  # it takes no wider integers
        held = b.bytes(x) if dtype_of(x).itemsize == 1 else Held(b.floats(x, float_for(held.range)), held.range)
    return replace(held, value=b.in_type(b.source, [held.value, *rest], dtype_of(held.value))[0])


@HANDLERS.register("Concat")
def _concat(b: Holder, *operands: ir.Value, axis: int) -> Held | None:
    if dtype_of(b.result).itemsize > 1 or (bounds := b.result_range()) is None:
        return None
    parts = [b.bytes(x) for x in operands]
    return Held(b.op("Concat", *(part.value for part in parts), axis=axis), bounds, parts[0].offset)


@HANDLERS.register("Pad")
def _pad(
    b: Holder, x: ir.Value, amounts: ir.Value, filler: ir.Value | None = None, axes: ir.Value | None = None, **mode: str
) -> Held | None:
    if dtype_of(x).itemsize > 1 or (bounds := b.result_range()) is None:
        return None
    held, padding = b.bytes(x), b.bytes(filler or constant(0, dtype_of(x)))
    return Held(b.in_type(b.source, [held.value, amounts, padding.value, axes], UINT8)[0], bounds, held.offset)


@HANDLERS.register("Clip")
def _clip(b: Holder, x: ir.Value, *given: ir.Value | None) -> Held | None:
    limits = clip_limits(b.source)
    if limits is None or limits[0] > limits[1] or dtype_of(x).itemsize > 4:
        return None
    return b.clamped(b.of(x), Range(*limits))


@HANDLERS.register("Cast")
def _cast(b: Holder, x: ir.Value, *, to: int, saturate: int = 1) -> Held | None:
    held = b.of(x)
    if b.ranges.fits(x, dtype_of(b.result)):
        return held if x in b.held else None
    if dtype_of(b.result).itemsize > 2:
        return None
    return b.wrapped(b.floats(x, float_for(held.range)), held.range)


def _operands(b: Holder, bounds: Range | None, *operands: ir.Value) -> list[ir.Value] | None:
    """The operands in a float type that also holds a result within `bounds`, if there is one."""
    if bounds is None:
        return None
    ranges = [bounds, *map(b.ranges.of, operands)]
    is_too_wide = max(each.span for each in ranges) >= WHOLE_IN_FLOAT64 // 2
    if is_too_wide or (dtype_of(b.result).itemsize > 4 and not bounds.within(Range.of_type(dtype_of(b.result)))):
        return None
    return [b.floats(x, float_for(*ranges)) for x in operands]


@HANDLERS.register("Abs", "Add", "Max", "Min", "Mul", "Neg", "Sign", "Sub")
def _elementwise(b: Holder, *operands: ir.Value) -> Held | None:
    kind, bounds = b.source.op_type, b.result_range()
    if bounds is None or (floats := _operands(b, bounds, *operands)) is None:
        return None
    value = b.op(kind, *floats)
    return b.wrapped(value, bounds) if kind == "Mul" else in_result_type(b, value, bounds)


@HANDLERS.register("Div")
def _divide(b: Holder, x: ir.Value, divisor: ir.Value) -> Held | None:
    """Toward zero. The half keeps a whole quotient whole in a runtime that multiplies by the reciprocal."""
    if not b.ranges.of(divisor).within(Range(1, 2**31)) or (bounds := b.result_range()) is None:
        return None
    value = b.floats(x, FLOAT64)
    size = b.op("Floor", b.op("Div", b.op("Add", b.op("Abs", value), 0.5), b.floats(divisor, FLOAT64)))
    return Held(b.op("Mul", size, b.op("Clip", value, -1, 1)), bounds)


@HANDLERS.register("ReduceSum")
def _reduce_sum(b: Holder, x: ir.Value, *axes: ir.Value | None, **attributes: int) -> Held | None:
    if (bounds := b.result_range()) is None or (floats := _operands(b, bounds, x)) is None:
        return None
    return in_result_type(b, b.in_type(b.source, [*floats, *axes], dtype_of(floats[0]))[0], bounds)


def in_result_type(b: Holder, value: ir.Value, bounds: Range) -> Held:
    """A sum near 2**31 is not wrapped without need: in a runtime that has only float32, it would change its sign."""
    return Held(value, bounds.clipped(Range.of_type(np.int32))) if cannot_overflow(b) else b.wrapped(value, bounds)


def _power_of_two(b: Holder, amount: ir.Value, sign: int, most: int) -> ir.Value:
    """`2**(sign * amount)`. A shift by less than 0, or by more than `most`, has no defined result."""
    powers = constant(2.0 ** (sign * np.arange(most + 1)))
    return b.op("Gather", powers, b.cast(b.op("Clip", b.floats(amount, FLOAT32), 0, most), np.int32))


@HANDLERS.register("ShiftRight")
def _shift_right(b: Holder, x: ir.Value, amount: ir.Value, *, mode: str) -> Held | None:
    bounds = b.ranges.of(x)
    if dtype_of(x) != np.int32 or x not in b.held or (mode == "logical" and bounds.low < 0):
        return None
    value = b.op("Mul", b.floats(x, FLOAT64), _power_of_two(b, amount, -1, 40))  # no bit is left after 32
    shifted = b.result_range() or Range(min(bounds.low, 0), max(bounds.high, 0))
    return Held(b.op("Floor", b.offset(value, 0.5 * (mode == "round"))), shifted)


@HANDLERS.register("ShiftLeft")
def _shift_left(b: Holder, x: ir.Value, amount: ir.Value) -> Held | None:
    if dtype_of(x) != np.int32 or x not in b.held:
        return None
    value, bits = b.op("Mul", b.floats(x, FLOAT64), _power_of_two(b, amount, 1, 32)), b.ranges.of(amount)
    if _normalizes(x, amount):
        return Held(value, Range(0, 2**31 - 1))
    bits = bits.clipped(Range(0, 32))
    return b.wrapped(value, b.ranges.of(x) * Range(2 ** int(bits.low), 2 ** int(bits.high)))


def _normalizes(x: ir.Value, amount: ir.Value) -> bool:
    """Whether `amount` is one less than the leading zeros of `x`, so that the shift stops at the sign."""
    if (node := producer(amount, "Add", "Sub")) is None or scalar_of(node.inputs[1]) != (node.op_type == "Sub") * 2 - 1:
        return False
    count = producer(node.inputs[0], "CountLeadingZeros")
    return count is not None and count.inputs[0] is x


@HANDLERS.register("CountLeadingZeros")
def _leading_zeros(b: Holder, x: ir.Value) -> Held | None:
    if dtype_of(x) != np.int32:
        return None
    value = b.floats(x, FLOAT64)
    above = b.op("Greater", 2.0 ** np.arange(32), b.op("Unsqueeze", value, [-1]))
    count = b.op("ReduceSum", b.cast(above, FLOAT32), [-1], keepdims=0)
    return Held(b.op("Where", b.op("Less", value, 0), np.float32(0), count), Range(0, 32))


def _look_up(b: Holder, entries: np.ndarray, index: ir.Value) -> ir.Value:
    if not is_static(index) or math.prod(static_shape(index)) < _MANY_LOOKUPS:
        return b.op("Gather", entries, index)
    return b.reshape(b.op("GatherElements", entries[None], b.reshape(index, [1, -1]), axis=1), shape_of(index))


@HANDLERS.register("Table")
def _table(b: Holder, x: ir.Value, table: ir.Value) -> Held | None:
    if (entries := data_of(table)) is None or (bounds := b.result_range()) is None:
        return None
    if dtype_of(x).itemsize == 1:
        if entries.itemsize > 1:
            return None
        lowest, index = limits_of(entries.dtype)[0], b.cast(b.bytes(x).value, np.int32)
        return Held(_look_up(b, (entries.astype(np.int32) - lowest).astype(UINT8), index), bounds, lowest)
    index, share = _table_places(b, x)
    bases = entries.astype(np.float32) * 128
    rises = np.diff(bases, append=bases[-1:])  # the last serves a runtime whose 16-bit floats round the top place up
    return Held(b.op("Add", _look_up(b, bases, index), b.op("Mul", _look_up(b, rises, index), share)), bounds)


def _table_places(b: Holder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """For int16 `x`, the entry at or below it, and how far it lies toward the next."""
    place = b.op("Mul", b.floats(x, FLOAT32, limits_of(dtype_of(x))[0]), 1 / 128)
    whole = b.op("Floor", place)
    return b.cast(whole, np.int32), b.op("Sub", place, whole)


@HANDLERS.register("Gather")
def _gather(b: Holder, x: ir.Value, indices: ir.Value, *, axis: int = 0) -> Held | None:
    """A table of int32 entries, as in LiteRT's softmax."""
    if data_of(x) is None or dtype_of(x) != np.int32 or len(shape_of(x)) > 1:
        return None
    bounds = b.ranges.of(x)
    return Held(b.op("Gather", b.floats(x, float_for(bounds)), indices, axis=axis), bounds)
