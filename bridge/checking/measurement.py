"""How far a tensor of the candidate is from the reference's: in one sample, and summed up over all."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bridge.checking.half_precision import LAYER_ERROR
from bridge.checking.report import UNMEASURED, Difference
from bridge.checking.tolerance import NOISE_MARGIN, Tolerance, float_limits, noise_allowance, noise_cap, without_masks
from bridge.hub.tensors import Port
from bridge.hub.values import is_float

# A value that was never rounded lies up to 3/4 of a step from one that was rounded twice.
_WHOLE_STEP = 0.8
_EMULATION_NOISE = 0.01  # of a step, for integers that travel as scaled floats
_AS_GOOD_AS_INFINITE = 1e38  # inside a model; ncnn's files cannot hold infinity
# The upper edge of each bin of errors: in steps, or as a share of the tensor's largest value.
_STEP_BINS = {"0": 0.5, "1": 1.5, "2": 2.5, "3-4": 4.5, "5-8": 8.5, "9-16": 16.5, "17-32": 32.5, "more": math.inf}
_SHARE_BINS = {"0": 0.0} | {f"1e-{power}": 0.1**power for power in range(7, 0, -1)} | {"more": math.inf}
_FAR = 4  # times the largest allowance
_FEW = 3  # so many elements may be off in any tensor that may have some off


@dataclass(frozen=True)
class Noise:
    """One draw of how far float noise moves each value of the reference; None where that cannot be found out."""

    draw: np.ndarray | None
    largest_input: float

    def joined(self, other: "Noise | None") -> "Noise":
        if other is None or other.draw is None or self.draw is None:
            return self
        return replace(self, draw=np.maximum(self.draw, other.draw))

    def may_change(self, measurement: "Measurement") -> bool:
        """Whether it is worth measuring again. A value that is far beyond all noise fails with it too."""
        if not measurement.beyond or self.draw is None:
            return bool(measurement.beyond)
        return measurement.error - measurement.limit <= _FAR * NOISE_MARGIN * self.draw.max(initial=0)


@dataclass(frozen=True)
class Measurement:
    """Of one tensor in one sample."""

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
        return is_float(self.port.dtype) and not self._is_users

    @property
    def _is_users(self) -> bool:
        return self.tolerance.is_given and self.is_output and not self.bounded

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
        port, is_integer = self.port, not is_float(self.port.dtype)
        # float64 would lose the low bits of an int64.
        unequal = actual != expected if {actual.dtype.str[1:], expected.dtype.str[1:]} <= {"i8", "u8"} else None
        types = (x.dtype if x.dtype.kind in "iuf" else np.float32 for x in (actual, expected))
        precise = np.result_type(np.float32, *types)
        actual, expected = actual.astype(precise, copy=False), expected.astype(precise, copy=False)
        is_alike, actual, expected = self._finite(actual, expected)
        errors = np.abs(actual - expected)
        if not (is_alike and np.isfinite(errors).all()):
            return Measurement(problem="has NaN or infinity in other places")
        if unequal is not None:
            errors = np.maximum(errors, unequal)
        if is_integer:  # without a bound, as a program that reads the result rounds it
            errors = errors * (errors > _EMULATION_NOISE) if self.bounded else np.floor(errors + 0.5)

        magnitude = np.abs(expected)
        data = magnitude if is_integer else without_masks(magnitude)
        scale, relative = float(data.max()), self.tolerance.relative_for(port.dtype)
        steps, declared = (port.bound.steps, port.bound.relative * scale) if self.bounded else (0.0, 0.0)
        halving = LAYER_ERROR if self.bounded and self.has_half_weights else 0.0
        if self._is_users:
            limits = (self.tolerance.atol or 0) + (self.tolerance.rtol or 0) * magnitude
        elif is_integer:
            limits = np.asarray(steps + declared + (_EMULATION_NOISE if steps else 0.0))
        elif not errors.any():  # it passes any limit
            limits = np.asarray(steps + declared + (relative + halving) * scale)
        else:
            limits = steps + declared + float_limits(magnitude, data, relative, halving, movement)
        if noise is not None:
            draw = noise.draw if noise.draw is not None and noise.draw.shape == errors.shape else None
            allowance = noise_allowance(draw, scale)
            cap = noise_cap(scale, relative + halving, noise.largest_input)
            # Where most values are past the cap, a single draw no longer bounds each of them.
            is_within_noise = bool((errors <= limits + allowance).all() or np.mean(allowance > cap) > 0.5)
            limits = limits + np.minimum(allowance, cap)
            if is_within_noise and (errors > limits).any():
                return Measurement(is_unstable=True)

        beyond = int(np.count_nonzero(errors > limits))
        shown = errors if data is magnitude else np.where((data == magnitude) | (errors > limits), errors, 0)
        place = np.unravel_index(np.argmax(errors / (limits + 1e-30) if beyond else shown), errors.shape)
        found = Measurement(
            count=errors.size,
            total=float(shown.sum(dtype=np.float64)),
            worst=float(shown.max()),
            scale=scale,
            error=float(shown[place]),
            limit=float(np.broadcast_to(limits, errors.shape)[place]),
            beyond=beyond,
            off_by_a_step=int(np.count_nonzero(errors > _WHOLE_STEP + declared)) if is_integer else 0,
        )
        if not (
            self.is_output or beyond or found.off_by_a_step > port.bound.share * found.count
        ):  # one of many good layers
            return found
        histogram = _histogram(shown, is_integer, scale)
        return replace(found, products=_products(actual, expected), rows=_rows(actual, expected), histogram=histogram)

    def _finite(self, actual: np.ndarray, expected: np.ndarray) -> tuple[bool, np.ndarray, np.ndarray]:
        """Whether the two agree where the reference is not finite, and both with 0 in those places."""
        special = ~np.isfinite(expected)
        if not special.any():
            return True, actual, expected
        found, due = actual[special], expected[special]
        agrees = (found == due) | (np.isnan(due) & (np.isnan(found) | (not self.tolerance.compares_nan)))
        if not self.is_output:
            agrees |= np.isnan(due) | (found * np.sign(due) >= _AS_GOOD_AS_INFINITE)
        return bool(agrees.all()), np.where(special, 0, actual), np.where(special, 0, expected)

    def summarize(self, measurements: Sequence[Measurement]) -> Difference:
        port, is_integer = self.port, not is_float(self.port.dtype)
        operator = port.origin.kind if port.origin else "output"
        if problem := next((each.problem for each in measurements if each.problem), ""):
            return Difference(port.name, operator, is_integer, UNMEASURED, UNMEASURED, 0.0, 0.0, False, problem)
        deciding = max(measurements, key=lambda m: (m.error / (m.limit + 1e-30) if m.beyond else 0, m.error))
        count, off = sum(each.count for each in measurements), sum(each.off_by_a_step for each in measurements)
        # Rounding moves some values by a step, and a wrong zero point moves them all.
        if self.bounded and deciding.passed and off > max(_FEW, math.ceil(port.bound.share * count)):
            problem = f"has {off} of {count} values off by a step, too many for rounding"
        agreeing, rows = (sum(column) for column in zip(*(each.rows for each in measurements), strict=True))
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
    """Along the last axis that is longer than 1."""
    if expected.size < 2:
        return 0, 0
    same = np.squeeze(actual).argmax(-1) == np.squeeze(expected).argmax(-1)
    return int(same.sum()), same.size


def _histogram(errors: np.ndarray, is_integer: bool, scale: float) -> dict[str, int]:
    bins, unit = (_STEP_BINS, 1.0) if is_integer else (_SHARE_BINS, scale or 1.0)
    within = [int(np.count_nonzero(errors <= edge * unit)) for edge in bins.values()]
    return dict(zip(bins, np.diff(within, prepend=0).tolist(), strict=True))
