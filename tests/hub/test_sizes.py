"""Shape arithmetic folds as a model is read, wherever the result is the same at every size, 0 among them."""

import pytest

from tests.passes.harness import hub_of, kinds

CONSTANTS = "<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 minus = {-1}, float half = {0.5}>"
SIZES = "s = Shape(x)  n = Gather(s, zero)  width = Gather(s, one)"


def read(body):
    return hub_of(f"(float[n, 6] x) => (int64 y) {CONSTANTS} {{ {SIZES}  {body} }}")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Mul(width, two)", 12),
        ("m = Add(n, two)  y = Sub(m, n)", 2),
        ("m = Mul(n, width)  y = Mod(m, two)", 0),
        ("c = Equal(n, minus)  y = Where(c, one, width)", 6),
        ("m = Mul(n, two)  f = Cast<to=1>(m)  g = Mul(f, half)  k = Cast<to=7>(g)  y = Sub(k, n)", 0),
    ],
)
def test_what_is_the_same_at_every_size_folds(body, expected):
    hub = read(body)
    assert kinds(hub) == ["Identity"]
    assert hub.graph[0].inputs[0].const_value.numpy() == expected


@pytest.mark.parametrize(
    "body",
    [
        "y = Min(n, one)",
        "c = Equal(n, zero)  y = Where(c, one, width)",
        "m = Div(n, two)  k = Mul(m, two)  y = Sub(n, k)",
        "m = Sub(n, two)  k = Mod<fmod=1>(m, two)  y = Min(k, zero)",
    ],
)
def test_what_differs_at_some_size_stays(body):
    assert "Shape" in kinds(read(body))
