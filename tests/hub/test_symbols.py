import math
import operator
import random

import pytest

from bridge.hub.symbols import Dim, Symbol, are_known, bounds, maximum, minimum, substitute

HEIGHT, WIDTH = Symbol.named("height"), Symbol.named("width", 2, 40)
h, w = HEIGHT.size, WIDTH.size


def random_formula(rng, depth):
    """A function of two sizes, which takes numbers and expressions alike."""
    if not depth or rng.random() < 0.15:
        number = rng.randint(-9, 9)
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    first, second = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    if rng.random() < 0.35:
        divide, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, 4, 8, -2])
        return lambda a, b: divide(first(a, b), divisor)
    combine = rng.choice([operator.add, operator.add, operator.sub, operator.mul, maximum, minimum])
    return lambda a, b: combine(first(a, b), second(a, b))


def test_expressions_and_their_bounds_agree_with_numbers():
    rng = random.Random(0)
    for _ in range(400):
        formula = random_formula(rng, 4)
        size = formula(h, w)
        low, high = bounds(size)
        for height, width in [(1, 2), (1, 40), *((rng.randint(1, 70), rng.randint(2, 40)) for _ in range(4))]:
            expected = formula(height, width)
            assert substitute(size, {HEIGHT: height, WIDTH: width}) == expected, size
            assert low <= expected <= high, size


@pytest.mark.parametrize(
    ("size", "simplest"),
    [
        (((h + 1) // 2 + 1) // 2, (h + 3) // 4),
        ((2 * h + 3) // 2, h + 1),
        ((8 * h * w - 16 * w) // (h - 2), 8 * w),
        (h + (8 - h % 8) % 8, h + -h % 8),
        (minimum(h + -h % 8, h), h),
        (maximum(2 * ((h + 1) // 2), h), 2 * ((h + 1) // 2)),
        (minimum(w, 64), w),
        (h + -h % 8, (h + 7) // 8 * 8),
        (h - h, 0),
    ],
)
def test_equal_sizes_have_one_form(size, simplest):
    assert size == simplest


def test_sizes_that_may_differ_are_not_equal():
    assert 2 * (h // 2) != h
    assert maximum(h, w) not in (h, w)
    assert isinstance(h * w // (h + 1), Dim)


def test_a_remainder_is_bounded():
    assert bounds(-h % 8) == (0, 7)
    assert bounds((h - 1) * (w - 2)) == (0, math.inf)
    assert bounds(h * w) == (2, math.inf)


def test_an_expression_that_keeps_growing_is_given_up():
    size = h + w
    for _ in range(40):
        size = maximum(size * size + h, size // 3 + w)
    assert not are_known([size])
