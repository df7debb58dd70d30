"""How far one tensor is from another, and how far it may be."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge.checking.report import UNMEASURED, Difference
from bridge.hub.model import Port
from bridge.hub.values import is_float

# Of a tensor's largest value. The 8-bit floats get one unit in the last place.
_TIGHT = 1e-4
_COARSE = {"float16": 1e-2, "bfloat16": 4e-2, "float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}
# A value that was never rounded lies up to 3/4 of a step from one that was rounded twice.
_WHOLE_STEP = 0.8
_CARRIER_NOISE = 0.01  # of a step, for integers that travel as scaled floats
# The upper edge of each bin of errors: in steps, or as a share of the tensor's largest value.
_STEP_BINS = {"0": 0.5, "1": 1.5, "2": 2.5, "3-4": 4.5, "5-8": 8.5, "9-16": 16.5, "17-32": 32.5, "more": math.inf}
_SHARE_BINS = {"0": 0.0} | {f"1e-{power}": 0.1**power for power in range(7, 0, -1)} | {"more": math.inf}
_FEW = 3  # so many elements may be off in any tensor that may have some off


@dataclass(frozen=True)
class Tolerance:
    relative: float = _TIGHT  # for floats
    atol: float | None = None  # the user's limit, `atol + rtol * |wanted|`, replaces ours
    rtol: float | None = None

    @property
    def is_given(self) -> bool:
        return self.atol is not None or self.rtol is not None


def precision_of(dtypes: Iterable[np.dtype]) -> float:
    """A model is as precise as its coarsest arithmetic. 8-bit floats only store."""
    return max([_TIGHT, *(_COARSE.get(dtype.name, 0) for dtype in dtypes if dtype.itemsize > 1)])


class _Unmeasurable(Exception):
    """Two tensors differ in a way that no figure tells."""


def measure(
    port: Port,
    got: Sequence[np.ndarray],
    wanted: Sequence[np.ndarray],
    tolerance: Tolerance,
    *,
    declared: bool = False,
    noise: float = 0.0,
) -> Difference:
    """With `declared`, the tensor may be as far off as its port says."""
    is_integer, operator = not is_float(port.dtype), port.origin.kind if port.origin else "output"
    try:
        ours, theirs, errors = _errors(port, got, wanted)
    except _Unmeasurable as problem:
        return Difference(port.name, operator, is_integer, UNMEASURED, UNMEASURED, 0.0, 0.0, False, str(problem))
    if is_integer:  # undeclared, as a program that reads the result rounds it
        errors = errors * (errors > _CARRIER_NOISE) if declared else np.floor(errors + 0.5)
    worst, scale = float(errors.max(initial=0)), float(np.abs(theirs).max(initial=0))

    if tolerance.is_given and not declared:
        limits = (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(theirs)
        limit, passed = float(limits.max(initial=0)), bool((errors <= limits).all())
    else:
        limit = _limit(port, tolerance, scale, noise) + (port.steps + port.relative * scale if declared else 0)
        passed = worst <= limit
    bias = _bias(port, errors, scale) if passed and declared and is_integer else ""
    mean = float(errors.mean(dtype=np.float64)) if errors.size else 0.0
    difference = Difference(port.name, operator, is_integer, worst, mean, scale, limit, passed and not bias, bias)
    if port.origin is not None and difference.passed:  # one of many good layers
        return difference
    histogram = _histogram(errors, is_integer, scale)
    return replace(difference, cosine=_cosine(ours, theirs), top1=_top1(port, got, wanted), histogram=histogram)


def _errors(port: Port, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The finite values of both sides, over all samples, and the distances between them."""
    for a, b in zip(got, wanted, strict=True):
        if a.shape != b.shape:
            raise _Unmeasurable(f"has the shape {list(a.shape)}, not {list(b.shape)}")
    ours, theirs = (np.concatenate([port.typed(x).ravel() for x in side]) for side in (got, wanted))
    # float64 would lose the low bits of an int64.
    unequal = ours != theirs if {ours.dtype.str[1:], theirs.dtype.str[1:]} <= {"i8", "u8"} else None
    precise = np.result_type(np.float32, *(x.dtype if x.dtype.kind in "iuf" else np.float32 for x in (ours, theirs)))
    ours, theirs = ours.astype(precise, copy=False), theirs.astype(precise, copy=False)
    finite = np.isfinite(theirs)
    is_alike = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    if not finite.all():
        ours, theirs = ours[finite], theirs[finite]
    with np.errstate(over="ignore"):
        errors = np.abs(ours - theirs)
    if not (is_alike and np.isfinite(errors).all()):
        raise _Unmeasurable("has NaN or infinity in other places")
    return ours, theirs, errors if unequal is None else np.maximum(errors, unequal)


def _limit(port: Port, tolerance: Tolerance, scale: float, noise: float) -> float:
    if not is_float(port.dtype):
        return _CARRIER_NOISE if port.steps else 0.0
    return max(tolerance.relative, _COARSE.get(port.dtype.name, 0)) * scale + noise


def _bias(port: Port, errors: np.ndarray, scale: float) -> str:
    """Rounding moves some values by a step, and a wrong zero point moves them all."""
    off = int((errors > _WHOLE_STEP + port.relative * scale).sum())
    if off <= max(_FEW, math.ceil(port.share * errors.size)):
        return ""
    return f"has {off} of {errors.size} values off by a step, too many for rounding"


def _cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(all="ignore"):
        cosine = float(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs)))
    return min(cosine, 1.0) if math.isfinite(cosine) else float(np.array_equal(ours, theirs))


def _top1(port: Port, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> float | None:
    """Along the last axis that is longer than 1."""
    if any(x.size < 2 for x in wanted):
        return None
    picks = ([np.squeeze(port.typed(x)).astype(np.float64).argmax(-1).ravel() for x in side] for side in (got, wanted))
    return float(np.equal(*map(np.concatenate, picks)).mean())


def _histogram(errors: np.ndarray, is_integer: bool, scale: float) -> dict[str, int]:
    bins = _STEP_BINS if is_integer else _SHARE_BINS
    places = np.searchsorted(list(bins.values()), errors if is_integer else errors / (scale or 1))
    return dict(zip(bins, np.bincount(places, minlength=len(bins)).tolist(), strict=True))
