"""Finds float32 arithmetic that rounds exactly as a fixed-point multiplication does, and proves it.

A RESCALE to 8 bits is a staircase of at most 255 stairs for each channel. The float form never falls as its input
rises, so the two are equal everywhere if they are equal on both sides of each stair's edge, and at the range's ends:

    x                          ... 1  2 ... 4  5 ... 8  9 ...
    RESCALE by 0.3                 0  1     1  2     2  3
    round(x / divisor / scale)     0  1     1  2     2  3

float32 misplaces an edge or two of most channels. Which ones depends on how the factor is split between the divisor
and the scale, so splits are tried until one misplaces none.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from bridge.hub.values import data_of

Array = np.ndarray
# What is added between the two divisions: nothing, 1, or the input's sign.
Nudge = Literal["none", "one", "sign"]

_TRIES = 1024
_BATCH = 1 << 16  # elements that are worth one call of NumPy
_NEAREST = 16  # inputs of a channel that `tune_affine` tries its candidates on
_NEAR = 2.0**-12  # to a tie, in quantization steps: float32 may round such a result wrongly


@dataclass(frozen=True)
class FixedPoint:
    """TOSA's `x * multiplier / 2**shift`, rounded once or twice. The arrays are int64, and the products fit in that."""

    multiplier: Array
    shift: Array
    rounds_twice: bool = False

    @classmethod
    def of(cls, rescale: ir.Node) -> "FixedPoint | None":
        """That of a Rescale node; None unless its numbers are constants that TOSA allows."""
        multiplier, shift = map(data_of, rescale.inputs[1:])
        if multiplier is None or shift is None or not multiplier.size:
            return None
        if multiplier.min() < 0 or shift.min() < 1 or shift.max() > 62:
            return None
        multiplier, shift = np.broadcast_arrays(multiplier.astype(np.int64), shift.astype(np.int64))
        if (multiplier == multiplier.flat[0]).all() and (shift == shift.flat[0]).all():
            multiplier, shift = np.asarray(multiplier.flat[0]), np.asarray(shift.flat[0])
        return cls(multiplier, shift, rescale.attributes.get_string("rounding") == "DOUBLE_ROUND")

    @property
    def ratio(self) -> Array:
        return np.asarray(self.multiplier * 0.5**self.shift)

    @property
    def away(self) -> Array:
        """What the first of two roundings adds to the product's magnitude."""
        return np.asarray((self.shift > 31) * self.rounds_twice * 2**30)

    def as_columns(self) -> "FixedPoint":
        return FixedPoint(self.multiplier.reshape(-1, 1), self.shift.reshape(-1, 1), self.rounds_twice)

    def apply(self, x: Array) -> Array:
        return (x * self.multiplier + (1 << self.shift - 1) + np.where(x < 0, -self.away, self.away)) >> self.shift

    def edges(self, results: Array) -> Array:
        """The least input that gives each of `results`, or more."""
        product = (2 * results - 1) * (1 << self.shift - 1) - np.where(results > 0, self.away, -self.away)
        return -(-product // np.maximum(self.multiplier, 1))


@dataclass(frozen=True)
class FloatScaling:
    """`round((x / divisor + nudge) / scale)` in float32, with ties to even."""

    divisor: Array
    nudge: Nudge
    scale: Array

    def apply(self, x: Array) -> Array:
        value = x.astype(np.float32, copy=False) / self.divisor
        if self.nudge != "none":
            value += np.float32(1) if self.nudge == "one" else np.sign(x).astype(np.float32)
        return np.rint(value / self.scale)


@dataclass(frozen=True)
class FloatSum:
    """`round((x * first + y * second + addend) / scale)` in float32, with ties to even."""

    first: Array
    second: Array
    addend: Array
    scale: Array

    def apply(self, x: Array, y: Array) -> Array:
        return np.rint((x * self.first + y * self.second + self.addend) / self.scale)


@dataclass(frozen=True)
class FloatAffine:
    """`floor(x * gain + addend)` in float32. With `second`, that is multiplied by it and rounded once more."""

    gain: Array
    addend: Array
    second: Array | None = None

    def misses(self, x: Array, expected: Array, limits: tuple[int, int]) -> Array:
        """How many results along the last axis are wrong, with or without a fused multiply-add."""
        fused = (x.astype(np.float64) * self.gain + self.addend).astype(np.float32)
        results = [np.floor(each) for each in (fused, x * self.gain + self.addend)]
        if self.second is not None:
            results = [np.rint(each * self.second) for each in results]
        first, second = (np.clip(each, *limits) != expected for each in results)
        return np.asarray((first | second).sum(-1))


def tune_affine(
    exact: FixedPoint, form: FloatAffine, lowest: Array, highest: Array, limits: tuple[int, int]
) -> tuple[FloatAffine, bool]:
    """Moves the last bits of `form` so that it misplaces the fewest edges of `exact`. Tells whether it misplaces none.

    It has too few choices to be proved as often as a `FloatScaling`. The arrays are as for `prove_scaling`.
    """
    points, expected = _deciding_points(exact, lowest, highest, limits)
    x = points.astype(np.float32)
    misses = form.misses(x, expected, limits)
    rows = np.flatnonzero(misses)
    x, expected, second = x[rows], expected[rows], None if form.second is None else form.second[rows]
    # The inputs that come nearest to a tie choose among the candidates, and all inputs then judge that choice.
    real = points[rows] * exact.ratio[rows] + np.sign(x) * (exact.away * 0.5**exact.shift)[rows]
    near = np.argsort(np.abs(real % 1 - 0.5), kind="stable")[:, :_NEAREST]
    ulps, shifts = (each.reshape(-1, 1, 1) for each in np.meshgrid(_outward(2), _outward(6)))
    gains = form.gain[rows] + (ulps * np.spacing(form.gain[rows])).astype(np.float32)
    addends = form.addend[rows] + (shifts * 2.0**-18 / (1 if second is None else second)).astype(np.float32)
    samples = np.take_along_axis(x, near, 1), np.take_along_axis(expected, near, 1)
    best = FloatAffine(gains, addends, second).misses(*samples, limits).argmin(0), np.arange(rows.size)
    left = FloatAffine(gains[best], addends[best], second).misses(x, expected, limits)
    is_better = left < misses[rows]
    gain, addend, better = form.gain.copy(), form.addend.copy(), rows[is_better]
    gain[better], addend[better] = gains[best][is_better], addends[best][is_better]
    return FloatAffine(gain, addend, form.second), not left.any()


def _outward(reach: int) -> list[int]:
    """0, -1, 1, -2, 2, and so on."""
    return sorted(range(-reach, reach + 1), key=abs)


def prove_scaling(exact: FixedPoint, lowest: Array, highest: Array, limits: tuple[int, int]) -> FloatScaling | None:
    """A float form that equals `exact` from `lowest` to `highest` once both are clamped to `limits`, if one is found.

    Every array has one row for each channel, and one column. The inputs lie within int32.
    """
    points, expected = _deciding_points(exact, lowest, highest, limits)
    nudges: tuple[Nudge, ...] = ("none", "one")
    if exact.away.any():
        nudges = ("sign",) if expected.min() < 0 else ("one",)
    found = (_search(exact, nudge, points.astype(np.float32), expected, limits) for nudge in nudges)
    return next((form for form in found if form is not None), None)


def _deciding_points(exact: FixedPoint, lowest: Array, highest: Array, limits: tuple[int, int]) -> tuple[Array, Array]:
    """For each channel, the ends of its range and the inputs on both sides of each edge; and the results there."""
    first, last = (np.clip(exact.apply(end), *limits) for end in (lowest, highest))
    stairs = np.minimum(first + 1 + np.arange((last - first).max()), last)
    edges = exact.edges(stairs)
    points = np.clip(np.concatenate([lowest, highest, edges - 1, edges], 1), lowest, highest)
    return points, np.clip(exact.apply(points), *limits).astype(np.float32)


def _search(
    exact: FixedPoint, nudge: Nudge, points: Array, expected: Array, limits: tuple[int, int]
) -> FloatScaling | None:
    multiplier = np.maximum(exact.multiplier, 1)
    ratio = multiplier * 0.5**exact.shift
    # The divisor sets what the nudge is worth: the first rounding, or else half the least distance from a tie.
    centre = np.where(exact.away > 0, exact.away, (multiplier & -multiplier) / 2) / multiplier
    divisors, scales = np.empty((2, len(points), 1), np.float32)
    pending, tried = np.arange(len(points)), 0
    while pending.size:
        if tried >= _TRIES or (tried >= 32 and pending.size > 8 + len(points) // 8):
            return None
        count = int(np.clip(_BATCH // (pending.size * points.shape[1]), 1, 2 * tried + 2))
        split, slope = _scattered(tried, count, 2)[..., None, None]
        divisor = (centre[pending] * (1 + split * 2.0**-8)).astype(np.float32)
        scale = ((1 + slope * 2.0**-23) / (divisor * ratio[pending])).astype(np.float32)
        actual = np.clip(FloatScaling(divisor, nudge, scale).apply(points[pending]), *limits)
        is_equal = (actual == expected[pending]).all(-1)
        best = is_equal.argmax(0), np.arange(pending.size)
        divisors[pending], scales[pending] = divisor[best], scale[best]
        pending, tried = pending[~is_equal.any(0)], tried + count
    return FloatScaling(divisors, nudge, scales)


def prove_sum(expected: Array, factors: tuple[float, float], addend: float, limits: tuple[int, int]) -> FloatSum | None:
    """A float form that gives `expected[x, y]` for all bytes x and y once it is clamped to `limits`, if one is found.

    `expected` is about `x * factors[0] + y * factors[1] + addend`.
    """
    x, y = np.indices(expected.shape, np.float32)
    real = x.astype(np.float64) * factors[0] + y.astype(np.float64) * factors[1] + addend
    split, *errors = _scattered(0, _TRIES, 4)[..., None]
    scale = (1.5 + split / 2).astype(np.float32)
    first, second = (scale * (factor * (1 + error * 2.0**-22)) for factor, error in zip(factors, errors, strict=False))
    # It turns about the middle of the table, where a changed factor would otherwise move every result.
    shift = scale * (addend + 128 * sum(factors) + errors[2] * 2.0**-15) - 128 * (first + second)
    numbers = [each.astype(np.float32) for each in (first, second, shift, scale)]
    # The results nearest to a tie weed out the candidates, and all results then prove one.
    near = tuple(index[:256] for index in np.nonzero(np.abs(real % 1 - 0.5) < _NEAR))
    is_likely = (np.clip(FloatSum(*numbers).apply(x[near], y[near]), *limits) == expected[near]).all(-1)
    for index in np.flatnonzero(is_likely)[:16]:
        form = FloatSum(*(each[index, 0] for each in numbers))
        if np.array_equal(np.clip(form.apply(x, y), *limits), expected):
            return form
    return None


def _scattered(start: int, count: int, dimensions: int) -> Array:
    """Points of a sequence that fills the cube from -1 to 1 evenly, one in each column. It is the same everywhere."""
    strides = np.sqrt([2, 3, 5, 7])[:dimensions, None]
    return (strides * np.arange(start, start + count) + 0.5) % 1 * 2 - 1
