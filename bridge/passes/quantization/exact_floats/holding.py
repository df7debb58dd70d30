"""Integer tensors that are held exactly in another type."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Operand, Visitor, as_values
from bridge.hub.marks import mark_of
from bridge.hub.origin import Origin
from bridge.hub.ranges import Range, Ranges, result_range
from bridge.hub.registry import Registry
from bridge.hub.values import FLOAT32, constant, data_of, dtype_of, limits_of, rank_of, shape_of

# A handler returns a `Held`, or None to leave the node in integers.
HANDLERS = Registry("")

FLOAT64, UINT8 = np.dtype(np.float64), np.dtype(np.uint8)
WHOLE_IN_FLOAT32, WHOLE_IN_FLOAT64 = 2**24, 2**53  # each holds every integer up to here


@dataclass(frozen=True)
class Held:
    """`integer = value + offset`. The value has an integer type, or a float type and whole numbers."""

    value: ir.Value
    range: Range  # of the integer
    offset: int = 0


def float_for(*ranges: Range) -> np.dtype:
    """The narrowest float that holds all these integers."""
    return FLOAT32 if max(each.span for each in ranges) <= WHOLE_IN_FLOAT32 else FLOAT64


def is_replaced(x: ir.Value) -> bool:
    """Whether verification puts the source's tensor in the place of `x`, so that its readers must read `x` itself."""
    mark = mark_of(x)
    return mark is not None and mark.bound.is_approximate


class Holder(Visitor):
    """A builder that emits the exact float form of one integer node at a time, in front of that node."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph, Origin("interface", "input"))
        self.held: dict[ir.Value, Held] = {}
        self.ranges = Ranges()
        self._converted: dict[tuple[ir.Value, np.dtype, int], ir.Value] = {}

    def result_range(self) -> Range | None:
        """The range of the visited node's result, before it wraps around in its type."""
        return result_range(self.source, self.ranges.of)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """onnxruntime adds a scalar one element at a time where the last axis has size 1, unless the ranks agree."""
        x = operands[0]
        if kind in ("Add", "Div", "Mul") and isinstance(x, ir.Value) and shape_of(x)[-1:] == (1,):
            y = as_values(operands)[1]
            if y is not None and data_of(y) is not None and not rank_of(y):
                return super().op(kind, x, self.with_rank(y, rank_of(x)))
        return super().op(kind, *operands, **attributes)

    def of(self, x: ir.Value) -> Held:
        return self.held.get(x) or Held(x, self.ranges.of(x))

    def floats(self, x: ir.Value, dtype: np.dtype, less: int = 0) -> ir.Value:
        """`x - less` in a float type, which must hold that."""
        if (data := data_of(x)) is not None:
            return constant(data.astype(np.int64) - less, dtype, x.name)
        if (x, dtype, less) not in self._converted:
            held = self.of(x)
            stored = held.range - Range.point(held.offset)
            through = dtype if held.offset == less else max(dtype, float_for(stored, Range.point(held.offset - less)))
            value = held.value
            if dtype_of(value).itemsize == 2:  # OpenVINO fails to load some graphs that cast int16 straight to float
                value = self.cast(value, np.int32)
            moved = self.offset(self.cast(value, through), held.offset - less)
            self._converted[x, dtype, less] = self.cast(moved, dtype)
        return self._converted[x, dtype, less]

    def bytes(self, x: ir.Value) -> Held:
        """8-bit `x` as uint8, counted from its type's lowest number. No Cast wraps around, which OpenVINO's do not."""
        held, lowest = self.of(x), limits_of(dtype_of(x))[0]
        if (dtype_of(held.value), held.offset) == (UINT8, lowest):
            return held
        if data_of(x) is not None:
            return Held(self.floats(x, UINT8, lowest), held.range, lowest)
        return Held(self.cast(self.floats(x, FLOAT32, lowest), UINT8), held.range, lowest)

    def clamped(self, held: Held, limits: Range) -> Held:
        if held.range.within(limits):
            return held
        bounds = held.range.clipped(limits)
        if not (bounds.low <= held.range.high and held.range.low <= bounds.high) or bounds.span > WHOLE_IN_FLOAT32:
            held = Held(self.offset(self.cast(held.value, FLOAT64), held.offset), held.range)  # room for the limits
        value = self.op("Clip", held.value, bounds.low - held.offset, bounds.high - held.offset)
        return Held(value, bounds, held.offset)

    def wrapped(self, value: ir.Value, bounds: Range) -> Held:
        """Keeps the low bits of the whole floats `value`, as many as the result's type has."""
        limits = Range.of_type(dtype_of(self.result))
        if bounds.within(limits):
            return Held(value, bounds)
        count = limits.high - limits.low + 1
        value = self.cast(value, max(dtype_of(value), float_for(bounds + Range(-count, count))))
        turns = self.op("Floor", self.offset(self.op("Mul", value, 1 / count), -limits.low / count))
        return Held(self.op("Sub", value, self.op("Mul", turns, float(count))), limits)
