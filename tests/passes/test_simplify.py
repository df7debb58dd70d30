"""`simplify` and `reshape_for_transpose` alone: each rewrite, beside a near miss that must stay."""

import pytest

from bridge.passes.simplify import reshape_for_transpose, simplify
from tests.passes.harness import after, kinds

CONSTANTS = """float zero = {0}, float one = {1}, float[2,1,1] ones = {1, 1}, int64[1] i0 = {0}, int64[1] i1 = {1},
    int64[1] i9 = {9}, int64[1] flat = {6}, int64[2] same = {2, 3}, int64[2] other = {3, 2}, int64[2] once = {1, 1},
    int64[4] none = {0, 0, 0, 0}, float[0,3] empty = {}, int8 point = {0}"""


def simplified(function, middle, shape="2,3"):
    """The operators that are left of `middle`, which makes `b` from `a`. It has a Sin on each side."""
    body = f"a = Sin(x)  {middle}  c = Sin(b)  y = Flatten<axis=0>(c)"
    hub = after(function, f"(float[{shape}] x) => (float[1,?] y) <{CONSTANTS}> {{ {body} }}")
    found = kinds(hub)
    return found[1 : len(found) - 1 - found[::-1].index("Sin")]


@pytest.mark.parametrize(
    ("middle", "left"),
    [
        ("b = Identity(a)", []),
        ("b = Add(a, zero)", []),
        ("b = Div(a, one)", []),
        ("b = Sub(zero, a)", ["Sub"]),
        ("b = Mul(a, ones)", ["Mul"]),  # it broadcasts
        (
            "q = QuantizeLinear(a, one, point)  d = DequantizeLinear(q, one, point)  b = Mul(d, one)",
            ["QuantizeLinear", "DequantizeLinear", "Mul"],
        ),
        ("t = Transpose(a)  b = Transpose(t)", []),
        ("r = Reshape(a, flat)  b = Reshape(r, same)", []),
        ("r = Unsqueeze(a, i0)  b = Reshape(r, other)", ["Reshape"]),
        ("b = Slice(a, i0, i9, i1)", []),
        ("b = Slice(a, i1, i9, i1)", ["Slice"]),
        ("b = Pad(a, none)", []),
        ("b = Tile(a, once)", []),
        ("b = Expand(a, same)", []),
        ("b = Concat<axis=0>(a, empty)", []),
        ("w = Cast<to=11>(a)  b = Cast<to=1>(w)", []),  # through float64
        ("w = Cast<to=10>(a)  b = Cast<to=1>(w)", ["Cast", "Cast"]),  # through float16
        ("w = Cast<to=6>(a)  b = Cast<to=1>(w)", ["Cast", "Cast"]),  # through int32
        ("s = Transpose(a)  t = Transpose(a)  b = Add(s, t)", ["Transpose", "Add"]),
    ],
)
def test_simplify(middle, left):
    assert simplified(simplify, middle) == left


@pytest.mark.parametrize(
    ("shape", "middle", "left"),
    [
        ("1,3", "b = Transpose(a)", ["Reshape"]),
        ("2,3", "b = Transpose(a)", ["Transpose"]),
        ("6,4", "s = ReduceSum(a, i1)  b = Reshape(s, flat)", ["ReduceSum"]),
        ("6,4", "s = ReduceSum(a, i1)  b = Reshape(s, same)", ["ReduceSum", "Reshape"]),
    ],
)
def test_reshape_for_transpose(shape, middle, left):
    assert simplified(reshape_for_transpose, middle, shape) == left
