"""How far a tensor of the candidate is from the reference's: in one sample, and summed up over all."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bridge.checking.half_precision import LAYER_ERROR
from bridge.checking.report import UNMEASURED, Difference
from bridge.checking.tolerance import (
    NOISE_MARGIN,
    Tolerance,
    float_limits,
    local_noise,
    noise_allowance,
    noise_cap,
    without_masks,
)
from bridge.hub.tensors import ErrorBound, Port
from bridge.hub.values import is_float

# A value that was never rounded lies up to 3/4 of a quantization step from one that was rounded twice.
_WHOLE_STEP = 0.8
_EMULATION_NOISE = 0.01  # of a quantization step, for integers that travel as scaled floats
_AS_GOOD_AS_INFINITE = 1e38  # inside a model; ncnn's files cannot hold infinity
# The upper edge of each bin of errors: in quantization steps, or as a share of the tensor's largest value.
_STEP_BINS = {"0": 0.5, "1": 1.5, "2": 2.5, "3-4": 4.5, "5-8": 8.5, "9-16": 16.5, "17-32": 32.5, "more": math.inf}
_SHARE_BINS = {"0": 0.0} | {f"1e-{power}": 0.1**power for power in range(7, 0, -1)} | {"more": math.inf}
_FAR = 4  # times the largest allowance
_FEW = 3  # so many elements may be off in any tensor that may have some off


@dataclass(frozen=True)
class Noise:
    """How far float noise moves each value of one tensor of the reference, in one sample."""

    draw: np.ndarray | None  # the most of all draws so far; None where it cannot be found out
    largest_input: float

    def with_draw(self, draw: np.ndarray | None) -> "Noise":
        if draw is None or self.draw is None:
            return replace(self, draw=draw)
        return replace(self, draw=np.maximum(self.draw, draw))

    def may_change(self, measurement: "Measurement") -> bool:
        """Whether it is worth measuring again. A value that is far beyond all noise fails with it too."""
        if not measurement.beyond or self.draw is None:
            return bool(measurement.beyond)
        return measurement.error - measurement.limit <= _FAR * NOISE_MARGIN * self.draw.max(initial=0)

    def added_to(
        self, limits: np.ndarray, errors: np.ndarray, scale: float, relative: float
    ) -> tuple[np.ndarray, bool]:
        """The limits with a capped allowance for this noise, and whether the sample is too noisy to judge."""
        draw = self.draw if self.draw is not None and self.draw.shape == errors.shape else None
        allowance = noise_allowance(draw, scale)
        cap = noise_cap(scale, relative, self.largest_input)
        capped = limits + np.minimum(allowance, cap)
        is_beyond = errors > capped
        if draw is None or not is_beyond.any():
            return capped, False
        # A value that noise hardly moves is judged, however noisy the rest of the sample is.
        is_quiet = _FAR * NOISE_MARGIN * local_noise(draw) <= cap
        if (is_beyond & is_quiet).any():
            return capped, False
        # Where most values are past the cap, a single draw no longer bounds each of them.
        is_mostly_noise = np.mean(allowance > cap) > 0.5
        return capped, bool(is_mostly_noise or (errors <= limits + allowance).all())


@dataclass(frozen=True)
class _Compared:
    """One sample of a tensor in both models, as finite floats."""

    actual: np.ndarray
    expected: np.ndarray
    errors: np.ndarray
    magnitude: np.ndarray  # of `expected`
    data: np.ndarray  # `magnitude`, with 0 for mask constants
    scale: float  # the largest of `data`


@dataclass(frozen=True)
class Measurement:
    """The errors of one tensor in one sample."""

    count: int = 0
    total: float = 0.0  # of the errors
    worst: float = 0.0
    scale: float = 0.0  # the largest magnitude in the reference, mask constants aside
    error: float = 0.0  # of the value that is furthest beyond its limit; if none is, the worst
    limit: float = 0.0  # of that value
    beyond: int = 0  # how many values are beyond their limits
    off_by_a_step: int = 0
    problem: str = ""  # where the two differ in a way that no figure tells
    is_unstable: bool = False  # float noise alone moves the reference as far as the two are apart, and past the cap
    products: tuple[float, float, float] | None = None  # actual . expected, and the square of each
    rows: tuple[int, int] = (0, 0)  # how many have their largest value in the same place, and of how many
    histogram: dict[str, int] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not (self.beyond or self.problem)


@dataclass(frozen=True)
class Gauge:
    """Measures one tensor. With `bounded`, it may be off by the error bound of its port."""

    port: Port
    tolerance: Tolerance
    is_output: bool
    bounded: bool
    has_half_weights: bool = False  # in the layers that lead to it; they add to its bound

    @property
    def is_approximate(self) -> bool:
        return self.port.bound.is_approximate or self.has_half_weights

    @property
    def takes_noise(self) -> bool:
        return not (self._is_integer or self._has_users_limit)

    @property
    def _is_integer(self) -> bool:
        return not is_float(self.port.dtype)

    @property
    def _has_users_limit(self) -> bool:
        return self.tolerance.is_given and self.is_output and not self.bounded

    @property
    def _bound(self) -> ErrorBound:
        return self.port.bound if self.bounded else ErrorBound()

    @property
    def _half_weights_error(self) -> float:
        """The share of a value's scale that half-precision weights add to its limit."""
        return LAYER_ERROR if self.bounded and self.has_half_weights else 0.0

    def measure(
        self, actual: np.ndarray, expected: np.ndarray, movement: np.ndarray | None = None, noise: Noise | None = None
    ) -> Measurement:
        if actual.shape != expected.shape:
            return Measurement(problem=f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
        if not expected.size:
            return Measurement()
        actual, expected = (np.atleast_1d(self.port.typed(x)) for x in (actual, expected))
        with np.errstate(all="ignore"):
            return self._measure(actual, expected, movement, noise)

    def _measure(
        self, actual: np.ndarray, expected: np.ndarray, movement: np.ndarray | None, noise: Noise | None
    ) -> Measurement:
        if (compared := self._subtract(actual, expected)) is None:
            return Measurement(problem="has NaN or infinity in other places")
        limits = self._limits(compared, movement)
        if noise is not None:
            relative = self.tolerance.relative_for(self.port.dtype) + self._half_weights_error
            limits, is_unstable = noise.added_to(limits, compared.errors, compared.scale, relative)
            if is_unstable:
                return Measurement(is_unstable=True)
        return self._figures(compared, limits)

    def _subtract(self, actual: np.ndarray, expected: np.ndarray) -> _Compared | None:
        """The error of each value; None if the two tensors are not finite in the same places."""
        are_64_bit_integers = {actual.dtype.str[1:], expected.dtype.str[1:]} <= {"i8", "u8"}
        unequal = actual != expected if are_64_bit_integers else None  # float64 would lose their low bits
        types = (x.dtype if x.dtype.kind in "iuf" else np.float32 for x in (actual, expected))
        precise = np.result_type(np.float32, *types)
        actual, expected = actual.astype(precise, copy=False), expected.astype(precise, copy=False)
        is_alike, actual, expected = self._finite(actual, expected)
        errors = np.abs(actual - expected)
        if not (is_alike and np.isfinite(errors).all()):
            return None
        if unequal is not None:
            errors = np.maximum(errors, unequal)
        if self._is_integer and self.bounded:
            errors = errors * (errors > _EMULATION_NOISE)
        elif self._is_integer:  # as a program that reads the result rounds it
            errors = np.floor(errors + 0.5)
        magnitude = np.abs(expected)
        data = magnitude if self._is_integer else without_masks(magnitude)
        return _Compared(actual, expected, errors, magnitude, data, scale=float(data.max()))

    def _limits(self, compared: _Compared, movement: np.ndarray | None) -> np.ndarray:
        """How far each value may be off, before any allowance for noise."""
        if self._has_users_limit:
            return (self.tolerance.atol or 0) + (self.tolerance.rtol or 0) * compared.magnitude
        bound = self._bound.steps + self._bound.relative * compared.scale
        if self._is_integer:
            return np.asarray(bound + (_EMULATION_NOISE if self._bound.steps else 0.0))
        relative = self.tolerance.relative_for(self.port.dtype)
        if not compared.errors.any():  # it passes any limit, so a rough one saves the time
            return np.asarray(bound + (relative + self._half_weights_error) * compared.scale)
        return bound + float_limits(compared.magnitude, compared.data, relative, self._half_weights_error, movement)

    def _figures(self, compared: _Compared, limits: np.ndarray) -> Measurement:
        errors, scale = compared.errors, compared.scale
        is_beyond = errors > limits
        beyond = int(np.count_nonzero(is_beyond))
        shown = errors
        if compared.data is not compared.magnitude:  # the error of a mask constant counts only if it fails
            shown = np.where((compared.data == compared.magnitude) | is_beyond, errors, 0)
        deciding = np.unravel_index(np.argmax(errors / (limits + 1e-30) if beyond else shown), errors.shape)
        off_by_a_step = 0
        if self._is_integer:
            off_by_a_step = int(np.count_nonzero(errors > _WHOLE_STEP + self._bound.relative * scale))
        found = Measurement(
            count=errors.size,
            total=float(shown.sum(dtype=np.float64)),
            worst=float(shown.max()),
            scale=scale,
            error=float(shown[deciding]),
            limit=float(np.broadcast_to(limits, errors.shape)[deciding]),
            beyond=beyond,
            off_by_a_step=off_by_a_step,
        )
        may_fail = beyond or off_by_a_step > self.port.bound.share * errors.size
        if not (self.is_output or may_fail):  # the report shows no more of a layer that passes
            return found
        return replace(
            found,
            products=_products(compared.actual, compared.expected),
            rows=_rows(compared.actual, compared.expected),
            histogram=_histogram(shown, self._is_integer, scale),
        )

    def _finite(self, actual: np.ndarray, expected: np.ndarray) -> tuple[bool, np.ndarray, np.ndarray]:
        """Whether the two agree where the reference is not finite, and both with 0 in those places."""
        special = ~np.isfinite(expected)
        if not special.any():
            return True, actual, expected
        actual_there, expected_there = actual[special], expected[special]
        agrees = actual_there == expected_there
        if self.is_output and self.tolerance.compares_nan:
            agrees |= np.isnan(expected_there) & np.isnan(actual_there)
        else:
            agrees |= np.isnan(expected_there)
        if not self.is_output:
            agrees |= actual_there * np.sign(expected_there) >= _AS_GOOD_AS_INFINITE
        return bool(agrees.all()), np.where(special, 0, actual), np.where(special, 0, expected)

    def summarize(self, measurements: Sequence[Measurement]) -> Difference:
        """The figures over all samples. The value that is furthest beyond its limit decides."""
        port, is_integer = self.port, self._is_integer
        operator = port.origin.kind if port.origin else "output"
        if problem := next((each.problem for each in measurements if each.problem), ""):
            return Difference(port.name, operator, is_integer, UNMEASURED, UNMEASURED, 0.0, 0.0, False, problem)
        deciding = max(measurements, key=lambda m: (m.error / (m.limit + 1e-30) if m.beyond else 0, m.error))
        count = sum(each.count for each in measurements)
        off = sum(each.off_by_a_step for each in measurements)
        # Rounding moves some values by a quantization step, and a wrong zero point moves them all.
        if self.bounded and deciding.passed and off > max(_FEW, math.ceil(port.bound.share * count)):
            problem = f"has {off} of {count} values off by a quantization step, too many for rounding"
        agreeing = sum(each.rows[0] for each in measurements)
        rows = sum(each.rows[1] for each in measurements)
        histogram: Counter[str] = Counter()
        for each in measurements:
            histogram.update(each.histogram)
        return Difference(
            port.name,
            operator,
            is_integer,
            worst=max(each.worst for each in measurements),
            mean=sum(each.total for each in measurements) / max(count, 1),
            scale=max(each.scale for each in measurements),
            limit=deciding.limit,
            passed=deciding.passed and not problem,
            problem=problem,
            error=deciding.error,
            cosine=_cosine([each.products for each in measurements if each.products], self.is_output),
            top1=agreeing / rows if rows else None,
            histogram=dict(histogram),
            left_out=sum(each.is_unstable for each in measurements),
        )


def _products(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float, float]:
    def dot(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.einsum("i,i", a.ravel(), b.ravel(), dtype=np.float64))

    return dot(actual, expected), dot(actual, actual), dot(expected, expected)


def _cosine(products: Sequence[tuple[float, float, float]], is_output: bool) -> float | None:
    if not products:
        return 1.0 if is_output else None
    both, actual, expected = (sum(column) for column in zip(*products, strict=True))
    norms = math.sqrt(actual) * math.sqrt(expected)
    return min(both / norms, 1.0) if 0 < norms < math.inf else float(actual == expected)


def _rows(actual: np.ndarray, expected: np.ndarray) -> tuple[int, int]:
    """How many rows have their largest value in the same place, and of how many. Axes of size 1 do not count."""
    if expected.size < 2:
        return 0, 0
    same = np.squeeze(actual).argmax(-1) == np.squeeze(expected).argmax(-1)
    return int(same.sum()), same.size


def _histogram(errors: np.ndarray, is_integer: bool, scale: float) -> dict[str, int]:
    bins, unit = (_STEP_BINS, 1.0) if is_integer else (_SHARE_BINS, scale or 1.0)
    within = [int(np.count_nonzero(errors <= edge * unit)) for edge in bins.values()]
    return dict(zip(bins, np.diff(within, prepend=0).tolist(), strict=True))
