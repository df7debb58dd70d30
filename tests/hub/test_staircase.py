"""What is proved at the edges of the stairs holds for every input."""

import numpy as np
import pytest

from bridge.hub.staircase import FixedPoint, FloatAffine, prove_scaling, prove_sum, tune_affine


def in_python(x, multiplier, shift, twice):
    """TOSA's `apply_scale_32`, in integers of any size."""
    half = 1 << shift - 1
    if twice and shift > 31:
        half += 2**30 if x >= 0 else -(2**30)
    return (x * multiplier + half) >> shift


def channels(random, twice, count=6):
    """Factors from 2^-10 to 2. A short multiplier has many ties."""
    multiplier = random.integers(2**30, 2**31, (count, 1))
    multiplier[::3] &= -(2 ** random.integers(20, 30))
    return FixedPoint(multiplier, random.integers(30, 41, (count, 1)), twice)


def limits_of(random):
    zero_point = int(random.choice([-128, random.integers(-128, 128)]))
    return -128 - zero_point, 127 - zero_point


@pytest.mark.parametrize("twice", [False, True])
def test_fixed_point_and_its_edges(twice):
    random = np.random.default_rng(0)
    exact = FixedPoint(random.integers(1, 2**31, (200, 1)), random.integers(2, 50, (200, 1)), twice)
    x = random.integers(-(2**31), 2**31, (200, 1)) >> random.integers(0, 32, (200, 1))
    rows = np.concatenate([x, exact.multiplier, exact.shift], 1).tolist()
    assert exact.apply(x).ravel().tolist() == [in_python(*row, twice) for row in rows]
    results = np.arange(-255, 256)
    assert (exact.apply(exact.edges(results)) >= results).all()
    assert (exact.apply(exact.edges(results) - 1) < results).all()


@pytest.mark.parametrize("twice", [False, True])
def test_a_proved_scaling_is_equal_for_every_input(twice):
    random, proved = np.random.default_rng(1), 0
    for _ in range(12):
        exact, limits = channels(random, twice, 3), limits_of(random)
        low, high = -int(random.integers(2**17)), int(random.integers(2**17))
        if (form := prove_scaling(exact, np.full((3, 1), low), np.full((3, 1), high), limits)) is not None:
            x = np.arange(low, high + 1)
            np.testing.assert_array_equal(np.clip(form.apply(x), *limits), np.clip(exact.apply(x), *limits))
            proved += 1
    assert proved >= 8


def test_tuning_never_adds_a_miss_and_tells_when_none_is_left():
    random, x, limits = np.random.default_rng(3), np.arange(-(2**16), 2**16), (-128, 127)
    ends, verdicts = (np.full((2, 1), x[0]), np.full((2, 1), x[-1])), []
    for _ in range(20):
        exact = FixedPoint(random.integers(2**30, 2**31, (2, 1)), random.integers(38, 41, (2, 1)))
        given = FloatAffine(np.float32(exact.ratio), np.full((2, 1), 0.5, np.float32))
        tuned, is_equal = tune_affine(exact, given, *ends, limits)
        before, after = (f.misses(np.float32(x), np.clip(exact.apply(x), *limits), limits) for f in (given, tuned))
        assert (after <= before).all() and is_equal == (not after.any())
        verdicts.append((not before.any(), is_equal))
    assert {(False, True), (False, False)} <= set(verdicts)


def test_stairs_that_float32_cannot_tell_apart_are_not_proved():
    exact = FixedPoint(np.array([[1234567891]]), np.array([[53]]))
    assert prove_scaling(exact, np.array([[-(2**31)]]), np.array([[2**31 - 1]]), (-128, 127)) is None


@pytest.mark.parametrize(("multiplier", "shift"), [(0, 62), (2**30, 62), (2**31 - 1, 2)])
def test_a_dead_channel_and_a_cliff(multiplier, shift):
    exact, x = FixedPoint(np.array([[multiplier]]), np.array([[shift]]), True), np.arange(-999, 1000)
    form = prove_scaling(exact, np.array([[-999]]), np.array([[999]]), (-128, 127))
    np.testing.assert_array_equal(np.clip(form.apply(x), -128, 127), np.clip(exact.apply(x), -128, 127))


def test_a_sum_is_proved_for_all_bytes_or_not_at_all():
    random, (x, y) = np.random.default_rng(2), np.indices((256, 256))
    for _ in range(5):
        factors, addend = tuple(random.uniform(-1, 1, 2)), random.uniform(-50, 50)
        expected = np.clip(np.floor(x * factors[0] + y * factors[1] + addend + 0.5), -128, 127)
        form = prove_sum(expected, factors, addend, (-128, 127))
        np.testing.assert_array_equal(np.clip(form.apply(*np.float32([x, y])), -128, 127), expected)
        expected[tuple(random.integers(256, size=2))] += 1
        assert prove_sum(expected, factors, addend, (-128, 127)) is None
