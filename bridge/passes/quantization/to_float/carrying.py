"""An integer tensor as float32, with what is known of its range and of its error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.builder import Builder
from bridge.hub.marks import mark_of, outranks, set_mark
from bridge.hub.origin import Origin
from bridge.hub.registry import Registry
from bridge.hub.values import FLOAT32, constant, data_of, dtype_of, limits_of

# A handler returns a Carried for an integer result and a value for any other, or None to leave the node.
HANDLERS = Registry("")

LARGEST_WHOLE = 2**24  # float32 holds every integer up to here
ROUNDING = 2.0**-23  # a bound on the relative error of one multiplication and one addition
WORST_ERROR = 2.0  # steps; a quantized operator that float32 gets more wrong is refused


@dataclass(frozen=True)
class Carried:
    """`integer = value * scale + offset`. Scale and offset cost no operator until something needs them applied."""

    value: ir.Value
    low: float  # these two and the error are in the integer's units
    high: float
    scale: float = 1.0  # positive
    offset: float = 0.0
    error: float = 0.0
    relative_part: float = 0.0  # of the error: it shrinks with the integer itself
    is_whole: bool = True  # `value` holds whole numbers; with an error, the nearest that float32 has
    is_quantized: bool = False  # it comes from a change of scale, so that a step of error is no wrong answer
    steps: float = 0.0  # how far a rounding may be off that no mark declares yet

    @property
    def span(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_exact(self) -> bool:
        return self.is_whole and not self.error

    def plus(self, amount: float) -> "Carried":
        moved = replace(self, offset=self.offset + amount, low=self.low + amount, high=self.high + amount)
        cancels = self.error and abs(moved.offset) >= LARGEST_WHOLE / 2  # a small integer may then be a rounded value
        return replace(moved, is_whole=False, relative_part=0.0) if cancels else moved

    def times(self, factor: float) -> "Carried":
        """By a positive number."""
        names = "low", "high", "scale", "offset", "error", "relative_part"
        fields = {name: getattr(self, name) * factor for name in names}
        return replace(self, is_whole=self.is_whole and float(factor).is_integer(), **fields)


def is_integer(value: ir.Value) -> bool:
    return dtype_of(value).kind in "iu"


def range_of(dtype: np.dtype) -> tuple[float, float]:
    """As floats, like every bound here: rounded to one, the largest int64 would lie outside its own type."""
    low, high = limits_of(dtype)
    return float(low), float(high)


def nearest(value: ir.Value, low: float, high: float) -> Carried:
    """Integers that were simply cast to float32."""
    span = max(-low, high)
    error = span * ROUNDING / 2 if span > LARGEST_WHOLE else 0.0
    return Carried(value, low, high, error=error, relative_part=error)


def computed(
    value: ir.Value,
    operands: Sequence[Carried],
    bounds: Sequence[float],
    *,
    scale: float = 1.0,
    offset: float = 0.0,
    error: float = 0.0,
    is_whole: bool = True,
) -> Carried:
    """The result of arithmetic. `error` is what the operands bring; that of float32 is added here."""
    low, high = min(bounds), max(bounds)
    held = max(abs(low - offset), abs(high - offset))
    is_whole = is_whole and all(each.is_exact for each in operands) and held / scale <= LARGEST_WHOLE
    error += 0 if is_whole else held * ROUNDING
    is_quantized, steps = any(each.is_quantized for each in operands), max(each.steps for each in operands)
    return Carried(value, low, high, scale, offset, error, is_whole=is_whole, is_quantized=is_quantized, steps=steps)


class Carrier(Builder):
    """Builds the float form of one node, in front of it."""

    def __init__(self, graph: ir.Graph, *, rounds: bool) -> None:
        super().__init__(graph, Origin("interface", "input"), next(iter(graph), None))
        self.rounds = rounds
        self.carried: dict[ir.Value, Carried] = {}

    def visit(self, node: ir.Node) -> None:
        self.stand_for(node)
        self.before = node

    @property
    def source(self) -> ir.Node:
        """The node that is being visited."""
        assert self.before is not None
        return self.before

    @property
    def result(self) -> ir.Value:
        return self.source.outputs[0]

    def of(self, x: ir.Value) -> Carried:
        if x in self.carried:
            return self.carried[x]
        if (data := data_of(x)) is None or not data.size:
            return nearest(self.cast(x, FLOAT32), *range_of(dtype_of(x)))
        return nearest(constant(data, FLOAT32, x.name), float(data.min()), float(data.max()))

    def linear(self, c: Carried, factor: npt.ArrayLike = 1.0, addend: npt.ArrayLike = 0.0) -> ir.Value:
        """`integer * factor + addend`."""
        factor = np.asarray(factor, np.float64)
        value, gain = c.value, np.asarray(factor * c.scale, np.float32)
        shift = np.asarray(factor * c.offset + addend, np.float32)
        if (gain != 1).any():
            value = self.op("Mul", value, _compact(gain))
        if (np.abs(shift) > 1e-9 * np.abs(factor)).any():  # below that, it is what is left of terms that cancel
            value = self.op("Add", value, _compact(shift))
        return value

    def in_units(self, c: Carried, scale: float = 1.0, offset: float = 0.0) -> Carried:
        """The same integers, carried with this scale and offset."""
        if (c.scale, c.offset) == (scale, offset):
            return c
        value = self.linear(c, 1 / scale, -offset / scale)
        is_whole = (c.scale / scale).is_integer() and ((c.offset - offset) / scale).is_integer()
        return computed(value, [c], (c.low, c.high), scale=scale, offset=offset, error=c.error, is_whole=is_whole)

    def centred(self, x: ir.Value, zero_point: float = 0) -> Carried:
        """`x - zero_point`, with no offset: zero is zero."""
        c = self.of(x).plus(-zero_point)
        return self.in_units(c, c.scale)

    def clip(self, c: Carried, low: float, high: float, *, always: bool = False) -> Carried:
        if low <= c.low and c.high <= high and not always:
            return c
        bounds = [(limit - c.offset) / c.scale for limit in (low, high)]
        c = replace(
            c,
            value=self.op("Clip", c.value, *(np.float32(bound) for bound in bounds)),
            low=min(max(c.low, low), high),
            high=min(max(c.high, low), high),
            is_whole=c.is_whole and all(bound.is_integer() or math.isinf(bound) for bound in bounds),
        )
        return replace(c, error=0.0) if c.is_whole and c.span + abs(c.offset) <= LARGEST_WHOLE else c

    def whole(self, x: ir.Value) -> Carried:
        """`x` as whole numbers; those beyond float32's reach are the nearest that it has."""
        c = self.of(x)
        if not c.is_whole:
            require_near(c)
            reader, self.before = self.before, x.producer() or next(iter(self.graph), None)  # all readers may use it
            self.assign(x, self.rounded(c))
            self.before = reader
        return self.carried.get(x, c)

    def exact(self, x: ir.Value) -> Carried:
        """As `whole`, but it refuses those beyond float32's reach."""
        c = self.whole(x)
        if c.error:
            raise too_large(c)
        return c

    def rounded(self, c: Carried) -> Carried:
        offset = float(round(c.offset))
        value = self.op("Round", self.linear(c, 1, -offset))
        steps = max(c.steps, math.floor(c.error + 0.5))
        return replace(c, value=value, scale=1.0, offset=offset, error=0.0, is_whole=True, steps=steps)

    def assign(self, x: ir.Value, c: Carried) -> None:
        """Also passes on the mark of `x`, if the float form is near enough to be compared with it."""
        mark = mark_of(x)
        is_comparable = c.is_exact or (c.steps and not c.error)
        if mark is not None and is_comparable and c.value.producer() is not None:
            zero_point, scale = mark.zero_point + c.offset / mark.scale, mark.scale / c.scale
            mark = mark.with_encoding(zero_point=zero_point, scale=scale)
            if c.steps and not mark.bound.is_approximate:
                mark = mark.with_bound(steps=c.steps, share=_share(mark.dtype, c.steps))
            if outranks(mark, mark_of(c.value)):
                set_mark(c.value, mark)
            c = replace(c, steps=0.0)
        self.carried[x] = c


def _compact(numbers: np.ndarray) -> np.ndarray:
    """One number, if all are the same."""
    return numbers.flat[0] if (numbers == numbers.flat[0]).all() else numbers


def _share(dtype: np.dtype, steps: float) -> float:
    """float32 flips about one 8-bit rounding in 100,000, but it may flip all that are exact ties."""
    return 0.1 if dtype.itemsize == 1 and steps <= 1 else 1.0


def require_near(c: Carried) -> None:
    """Plain integers must round to themselves; quantized ones may be a step or so off."""
    if c.error >= (WORST_ERROR if c.is_quantized else 0.5):
        raise too_large(c)


def too_large(c: Carried) -> UnsupportedError:
    return UnsupportedError(f"its integers may reach {c.span:,.0f}, or need more than the 24 bits that float32 keeps")
