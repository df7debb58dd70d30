import numpy as np
import pytest

import bridge
from bridge.passes.small_tanh import keep_small_tanh
from tests.harness import check
from tests.networks import Network
from tests.passes.harness import after, kinds


def test_ncnn_keeps_the_digits_of_a_small_tanh(tmp_path):
    sizes = np.concatenate([[0, np.inf], np.geomspace(1e-30, 1e-4, 46), np.geomspace(1e-4, 20, 2000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    n = Network()
    n.op("Tanh", n.input(x.size))
    param = check(n.save(tmp_path), "ncnn").files[0]
    (actual,) = bridge.run(param, inputs=[x]).samples[0].values()
    np.testing.assert_allclose(actual, np.tanh(x), rtol=5e-5, atol=0)
    assert np.abs(actual).max() <= 1


def test_the_sign_and_the_floor_of_a_tanh_of_zero(tmp_path):
    n = Network()
    x = n.input(32)
    n.op("Sign", n.op("Tanh", x)), n.op("Floor", n.op("Tanh", n.op("Mul", x, 0.5)))
    n.op("GreaterOrEqual", n.op("Tanh", n.op("Neg", x)), 0.0)
    check(n.save(tmp_path), "ncnn", exact=True, inputs=np.float32([0, 1e-9, -1e-9, 1] * 8))


@pytest.mark.parametrize(
    ("rest", "is_rewritten"),
    [
        ("y = Mul(t, x)", True),
        ("s = Sub(t, x) a = Abs(s) y = Sqrt(a)", True),
        ("y = MatMul(t, x)", False),
        ("y = Add(t, x)", False),
        ("one = Constant<value_float = 1.0>() s = Add(t, one) y = Sqrt(s)", False),
    ],
)
def test_only_a_tanh_whose_digits_show_is_rewritten(rest, is_rewritten):
    hub = after(keep_small_tanh, f"(float[4, 4] x) => (float[4, 4] y) {{ t = Tanh(x) {rest} }}")
    assert ("Clip" in kinds(hub)) == is_rewritten
