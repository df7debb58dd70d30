"""Finds the activation, and its scales and zero points, that a table of quantized values was made from.

Each activation is a curve with one parameter, mostly the input's scale. A search on ever finer grids finds the
parameter with the least squared error; a second one then looks near it for a parameter that gives every entry exactly.
The search only proposes: a fit counts if it is within a quantization step on all entries.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.floats import silu
from bridge.hub.values import limits_of

_SEARCHED_ENTRIES = 256
_FEWEST_ENTRIES = 4  # that are not saturated; fewer fit any curve
_ZOOMS = 7
_PROMISING = 1.0  # the root of the mean squared error, in quantization steps


@dataclass(frozen=True)
class Activation:
    name: str
    curve: Callable[[np.ndarray], np.ndarray]
    build: Callable[[Builder, ir.Value], ir.Value] | None = None  # the default is the operator `name`
    degree: float | None = None  # where `curve(s * x) = s**degree * curve(x)`, so that any input scale will do

    def at(self, x: np.ndarray, parameter: np.ndarray | float) -> np.ndarray:
        if self.name == "LeakyRelu":
            return np.where(x < 0, x * parameter, x)
        return self.curve(x * parameter if self.degree is None else x * np.ones_like(parameter))


@functools.cache
def _erf_samples() -> tuple[np.ndarray, np.ndarray]:
    places = np.linspace(-6, 6, 2**14 + 1)
    return places, np.array([math.erf(x) for x in places])


def _erf(x: np.ndarray) -> np.ndarray:
    return np.interp(x, *_erf_samples())


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _hard_sigmoid(x: np.ndarray) -> np.ndarray:
    return np.clip(x / 6 + 0.5, 0, 1)


def _tanh_gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


# Of two that give every entry exactly, the earlier one is taken.
_ACTIVATIONS = (
    Activation("Sigmoid", _sigmoid),
    Activation("Tanh", np.tanh),
    Activation("HardSwish", lambda x: x * _hard_sigmoid(x)),
    Activation("HardSigmoid", _hard_sigmoid, lambda b, x: b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    Activation("SiLU", lambda x: x * _sigmoid(x), silu),
    Activation("Gelu", lambda x: x / 2 * (1 + _erf(x / math.sqrt(2)))),
    Activation("Gelu", _tanh_gelu, lambda b, x: b.op("Gelu", x, approximate="tanh")),
    Activation("Exp", np.exp),
    Activation("Reciprocal", np.reciprocal, degree=-1),
    Activation("Rsqrt", lambda x: 1 / np.sqrt(x), lambda b, x: b.op("Reciprocal", b.op("Sqrt", x)), degree=-0.5),
    Activation("Sqrt", np.sqrt, degree=0.5),
    Activation("LeakyRelu", np.positive, degree=1),
    Activation("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
    Activation("Erf", _erf),
    Activation("Log", np.log),
)


@dataclass(frozen=True)
class Fit:
    """`entry = gain * activation(x - input_zero, parameter) + output_zero`, rounded and saturated."""

    activation: Activation
    parameter: float
    gain: float
    input_zero: int
    output_zero: int
    error: float = math.inf  # the largest, before rounding; below 0.5 every entry is exact

    def build(self, b: Builder, x: ir.Value) -> ir.Value:
        if self.activation.name == "LeakyRelu":
            return b.op("LeakyRelu", x, alpha=self.parameter)
        return b.op(self.activation.name, x) if self.activation.build is None else self.activation.build(b, x)


def fit_activation(x: np.ndarray, y: np.ndarray, input_zero: int | None, output_zero: int | None) -> Fit | None:
    """`y` is the table's result for `x`, which is every value of its type. The zero points are those to try first."""
    low, high = limits_of(y.dtype)
    inner = np.flatnonzero((y > low) & (y < high))
    if inner.size < _FEWEST_ENTRIES or y[inner].min() == y[inner].max():
        return None
    some = inner[:: math.ceil(inner.size / _SEARCHED_ENTRIES)]
    search = _Search(x[some].astype(np.float64), y[some].astype(np.float64), limits_of(x.dtype), (low, high))
    # None is searched for. An activation that is never negative mostly has the least zero point, and int16 has none.
    zero_points = [(input_zero, low if output_zero is None else output_zero), (input_zero, None), (None, None)]
    with np.errstate(all="ignore"):
        for pair in [(0, 0)] if x.dtype == np.int16 else dict.fromkeys(zero_points):
            if (fit := _best(search.proposals(*pair), x, y)) is not None:
                return fit
    return None


def _best(proposals: Iterator[Fit], x: np.ndarray, y: np.ndarray) -> Fit | None:
    """The first that gives every entry, or else the nearest that is within a quantization step."""
    best = None
    for fit in proposals:
        real = fit.gain * fit.activation.at(x.astype(np.float64) - fit.input_zero, fit.parameter)
        error = float(np.abs(np.clip(real + fit.output_zero, *limits_of(y.dtype)) - y).max())
        if error <= 0.5:
            return replace(fit, error=error)
        if error <= 1 and (best is None or error < best.error):  # never NaN
            best = replace(fit, error=error)
    return best


@dataclass(frozen=True)
class _Search:
    x: np.ndarray
    y: np.ndarray
    x_limits: tuple[int, int]  # of its type
    y_limits: tuple[int, int]

    def proposals(self, input_zero: int | None, output_zero: int | None) -> Iterator[Fit]:
        for activation in _ACTIVATIONS:
            fit = self.least_squares(activation, input_zero, output_zero)
            if fit is not None and None in (input_zero, output_zero):  # again, with whole zero points
                fit = self.least_squares(activation, fit.input_zero, int(np.clip(fit.output_zero, *self.y_limits)))
            if fit is not None:
                yield self.sharpened(fit)
                yield fit

    def least_squares(self, activation: Activation, input_zero: int | None, output_zero: int | None) -> Fit | None:
        low, high = self.x_limits
        # The input spans 1/16 to 256. For a slope, that is 1/4096 to 1.
        logs = np.linspace(-4, 8, 37) - math.log2(256 if activation.degree else high - low)
        zeros = np.linspace(low, high, 17) if input_zero is None else np.array([float(input_zero)])
        for _ in range(_ZOOMS):
            curves = activation.at(self.x - zeros[:, None, None], 2 ** logs[:, None])
            if output_zero is None:
                centred, wanted = curves - curves.mean(-1, keepdims=True), self.y - self.y.mean()
            else:
                centred, wanted = curves, self.y - output_zero
            gains = (centred * wanted).sum(-1) / (centred * centred).sum(-1)
            errors = np.sqrt(np.square(gains[..., None] * centred - wanted).mean(-1))
            errors[~((gains > 0) & np.isfinite(errors))] = np.inf
            row, column = np.unravel_index(errors.argmin(), errors.shape)
            zero, parameter = float(zeros[row]), float(2 ** logs[column])
            logs, zeros = _around(logs, int(column)), np.clip(_around(zeros, int(row)), low, high)
        if errors[row, column] > _PROMISING:
            return None
        gain = float(gains[row, column])
        if output_zero is None:
            output_zero = round(float(np.mean(self.y - gain * curves[row, column])))
        return Fit(activation, parameter, gain, round(zero), output_zero)

    def sharpened(self, fit: Fit) -> Fit:
        """Each entry allows an interval of gains. This takes the parameter whose intervals overlap the most."""
        logs = math.log2(fit.parameter) + np.linspace(-0.05, 0.05, 41)
        wanted = self.y - fit.output_zero
        for _ in range(_ZOOMS):
            curves = fit.activation.at(self.x - fit.input_zero, 2 ** logs[:, None])
            ends = (wanted - 0.5) / curves, (wanted + 0.5) / curves
            least = np.where(curves == 0, 0, np.minimum(*ends)).max(-1)
            most = np.where(curves == 0, np.inf, np.maximum(*ends)).min(-1)
            index = int(np.nan_to_num(most / least, nan=-np.inf).argmax())
            parameter, logs = float(2 ** logs[index]), _around(logs, index)
        gain = float(least[index] + most[index]) / 2
        return replace(fit, parameter=parameter, gain=gain) if 0 < gain < math.inf else fit


def _around(grid: np.ndarray, index: int) -> np.ndarray:
    """A finer grid, which spans the neighbours of one point."""
    if grid.size == 1:
        return grid
    return grid[index] + np.linspace(-1.5, 1.5, 9) * np.diff(grid).max()
