"""The fixed-point helpers against plain arithmetic. That they have LiteRT's bits is shown with the operators."""

import math
from fractions import Fraction

import numpy as np
import pytest

from bridge.hub import fixed_point
from bridge.hub.builder import Builder, new_graph
from bridge.hub.composites import expand
from bridge.hub.origin import Origin
from bridge.hub.requantize import round_away, times
from bridge.hub.values import constant, data_of


def _builder():
    return Builder(new_graph(), Origin("test", "test"))


def _away(x):
    return int(math.copysign(math.floor(abs(x) + Fraction(1, 2)), x))


def test_split_is_nearest():
    reals = [*np.exp(np.random.default_rng(0).uniform(-20, 10, 500)), 1.0, 1 - 2**-40]
    for real, mantissa, exponent in zip(reals, *fixed_point.split(reals), strict=True):
        assert 2**30 <= mantissa < 2**31
        assert abs(Fraction(real) / Fraction(2) ** int(exponent - 31) - int(mantissa)) <= Fraction(1, 2)


@pytest.mark.parametrize("real", [0.5, 0.25, 2**-9, 0.0371, 0.9999, 1.0, 3.3])
def test_rescale_rounds_twice(real):
    x = np.random.default_rng(1).integers(-5000, 5000, 400)
    mantissa, exponent = map(int, fixed_point.split(real))
    high = [(int(value) * 2 ** max(exponent, 0) * mantissa + 2**30) >> 31 for value in x]
    wanted = [_away(Fraction(value, 2 ** max(-exponent, 0))) for value in high]
    assert fixed_point.multiply(x, *fixed_point.split(real)).tolist() == wanted
    result = times(_builder(), constant(x, np.int32), real)
    node = result.producer()
    assert data_of(expand(_builder(), node, node.inputs)[0] if node else result).tolist() == wanted


def test_rounding_away_from_zero():
    halves = np.arange(-9, 10, 2, dtype=np.float32) / 2
    x = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves), np.float32([2**23 + 1, 0])])
    wanted = [_away(Fraction(float(value))) for value in x]
    assert fixed_point.round_away(x).tolist() == data_of(round_away(_builder(), constant(x))).tolist() == wanted


def test_curves_are_near_the_real_ones():
    x = np.arange(-(2**15), 2**15)
    assert np.abs(fixed_point.logistic(x, 3, 16) - 2**15 / (1 + np.exp(-x / 2**12))).max() < 8
    assert np.abs(fixed_point.tanh(x, 3, 16) - 2**15 * np.tanh(x / 2**12)).max() < 16
    whole = np.random.default_rng(2).integers(2, 2**29, 1000) >> np.arange(1000) % 20
    mantissa, exponent = fixed_point.inverse_sqrt(whole)
    np.testing.assert_allclose(mantissa * 2.0 ** (exponent - 31), whole**-0.5, rtol=1e-5)
