"""How far each value of a float tensor may be off. The limit follows the values around it.

A detector's output has four channels of boxes up to 640, and channels of scores up to 0.01:

    a box     1e-4 of its channel's 640         = 6e-2
    a score   1e-4 of its channel's 0.01        = 1e-6
    a value of 120 that the inputs move by 0.05 = 1e-2 of that movement, 5e-4
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_TIGHT = 1e-4
# The 8-bit floats get one unit in the last place.
_COARSE = {"float16": 1e-2, "bfloat16": 4e-2, "float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}
_OF_MOVEMENT = 1e-2
_FEW_ROUNDINGS = 1e-6  # of a float32; movement lowers no limit past it
_ONE_ROUNDING = 2.0**-23
_HALF_ROUNDING = 2.0**-11
_SMALLEST_NORMAL = 2.0**-126  # of a float32
_SMALLEST_MASK = 2**13  # BERT's is -10,000
_MASK_GAP = 4  # powers of two without a value, between the data and a mask constant
NOISE_MARGIN = 8
_NOISE_CAP = 1e-3  # of the tensor's largest value
_NOISE_OF_INPUTS = 1e-5  # of the largest input: what may be left where everything cancels
_LONG_VECTOR = 32
_FEWEST_IN_A_SLICE = 8  # fewer draws of noise may all be small by chance


@dataclass(frozen=True)
class Tolerance:
    """The settings from which the limits of one comparison follow."""

    relative: float = _TIGHT  # for floats
    atol: float | None = None  # the user's limit, `atol + rtol * |expected|`, replaces all others
    rtol: float | None = None
    compares_nan: bool = True  # else a value that is NaN in the reference is left out
    half_weights: bool = False  # the two models' weights differ by a rounding to half precision

    @property
    def is_given(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def relative_for(self, dtype: np.dtype) -> float:
        return max(self.relative, _COARSE.get(dtype.name, 0))


def precision_of(dtypes: Iterable[np.dtype]) -> float:
    """The relative limit for a model with these types: that of its coarsest arithmetic. 8-bit floats only store."""
    return max([_TIGHT, *(_COARSE.get(dtype.name, 0) for dtype in dtypes if dtype.itemsize > 1)])


def without_masks(magnitude: np.ndarray) -> np.ndarray:
    """`magnitude` with 0 for mask constants such as 1e9: huge values, with a wide gap to all the others."""
    if magnitude.max(initial=0) < _SMALLEST_MASK:
        return magnitude
    exponents = np.frexp(magnitude[magnitude > 0])[1]
    present = np.flatnonzero(np.bincount(exponents - exponents.min())) + exponents.min()
    after_a_gap = present[1:][np.diff(present) > _MASK_GAP]
    of_masks = after_a_gap[after_a_gap > math.log2(_SMALLEST_MASK)]
    if not of_masks.size:
        return magnitude
    return np.where(magnitude >= 2.0 ** (int(of_masks[0]) - 1), 0, magnitude)


def local_largest(magnitude: np.ndarray, fewest: int = 1) -> np.ndarray:
    """For each value, the largest of its channel, row or column: whichever is least, of those with `fewest` values."""
    found = np.asarray(magnitude.max(initial=0))
    for axis, size in enumerate(magnitude.shape):
        if size > 1 and magnitude.size >= fewest * size:
            others = tuple(other for other in range(magnitude.ndim) if other != axis)
            found = np.minimum(found, magnitude.max(others, keepdims=True))
    return found


def movements(tensors: Sequence[np.ndarray]) -> list[np.ndarray | None]:
    """For each sample of a tensor, how far its values move among the samples of that shape, if there are others."""
    found = {}
    for shape in {x.shape for x in tensors}:
        if len(alike := [x for x in tensors if x.shape == shape]) > 1 and alike[0].size:
            highest, lowest = np.array(alike[0], np.float32), np.array(alike[0], np.float32)
            with np.errstate(all="ignore"):
                for x in alike[1:]:
                    np.maximum(highest, x, out=highest, casting="unsafe")
                    np.minimum(lowest, x, out=lowest, casting="unsafe")
                found[shape] = np.nan_to_num(highest - lowest, nan=np.inf)
    return [found.get(x.shape) for x in tensors]


def float_limits(
    magnitude: np.ndarray, data: np.ndarray, relative: float, halving: float, movement: np.ndarray | None
) -> np.ndarray:
    """How far each value of a float tensor may be off, before any error bound or allowance for noise.

    `data` is `magnitude` without its masks. `halving` is the share of the scale that half-precision weights add.
    """
    scale = np.maximum(local_largest(data), magnitude)
    if data.size >= _LONG_VECTOR and not _has_slices(data):  # a wave is no more precise where it crosses zero
        scale = np.maximum(scale, _low_quantile(data, 4))
    limits = relative * scale
    moved = scale if movement is None else local_largest(movement)
    if movement is not None and relative == _TIGHT:
        limits = np.clip(_OF_MOVEMENT * moved, _FEW_ROUNDINGS * scale, limits)
    if halving:
        # A bias, which makes the rest of the scale, is rounded at most once. A channel that a ReLU has all but
        # emptied still has the errors of the others.
        limits += halving * np.minimum(scale, moved) + _HALF_ROUNDING * np.maximum(scale, data.max(initial=0) / 4)
    # Functions such as tanh are right to a rounding of 1, also where they give 0.
    largest = float(data.max(initial=0)) or 1.0
    return limits + max(_ONE_ROUNDING * min(largest, 1.0), _SMALLEST_NORMAL)


def local_noise(noise: np.ndarray) -> np.ndarray:
    """For each value, the most that noise moved it and the values around it."""
    if _has_slices(noise):
        return local_largest(noise, _FEWEST_IN_A_SLICE)
    if noise.size < _LONG_VECTOR:
        return noise
    # In a long vector, a few neighbours stand in for a slice.
    starts = np.arange(0, noise.size, _FEWEST_IN_A_SLICE)
    largest = np.maximum.reduceat(noise.ravel(), starts)
    return largest.repeat(_FEWEST_IN_A_SLICE)[: noise.size].reshape(noise.shape)


def noise_allowance(noise: np.ndarray | None, largest: float) -> np.ndarray:
    """What float noise adds to each limit, from how far it moved each value of the reference.

    Where `noise` is not known, it is a guess from the tensor's `largest` value.
    """
    if noise is None:
        return np.asarray(10 * _FEW_ROUNDINGS * largest + _ONE_ROUNDING)
    usual = _low_quantile(noise[noise > 0], 10)  # a value that one draw hardly moved gets at least this
    return NOISE_MARGIN * np.maximum(local_noise(noise), usual)


def _has_slices(array: np.ndarray) -> bool:
    """Whether a channel, row or column has enough values to tell the noise of each."""
    return array.size >= _FEWEST_IN_A_SLICE * min((size for size in array.shape if size > 1), default=1)


def _low_quantile(values: np.ndarray, parts: int) -> float:
    some = np.sort(values.ravel()[:: 1 + values.size // 2**16])
    return float(some[some.size // parts]) if some.size else 0.0


def noise_cap(largest: float, relative: float, largest_input: float) -> float:
    """The largest allowance for noise. Where noise exceeds it, the reference itself cannot tell what is right."""
    return max(_NOISE_CAP, 4 * relative) * largest + _NOISE_OF_INPUTS * max(largest_input, 1.0)
