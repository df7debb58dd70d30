import numpy as np
import pytest

from tests.harness import check, operators
from tests.networks import Network


def test_a_branch_that_is_not_chosen_leaves_no_nan(tmp_path):
    n = Network()
    x = n.input(33)
    for partial in (n.op("Log", x), n.op("Sqrt", x), n.op("Div", 2.0, x), n.op("Reciprocal", n.op("Sqrt", x))):
        n.op("Where", n.op("Greater", x, 0.0), n.op("Mul", partial, 3.0), 0.0)
    n.op("Where", n.op("Less", n.op("Abs", x), 1.0), n.op("Asin", x), x)
    n.op("Asinh", x)
    check(n.save(tmp_path), "ncnn", inputs=np.linspace(-2, 2, 33))


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_a_division_by_zero_still_saturates_what_follows(tmp_path, in_a_branch):
    """As in atan2, which exporters spell with Atan of a quotient."""
    n = Network()
    x = n.input(33)
    y = n.op("Sub", n.op("Abs", x), 0.3)
    for kind, *limits in (["Atan"], ["Tanh"], ["Sigmoid"], ["Erf"], ["Clip", -2.0, 2.0], ["Greater", 5.0]):
        result = n.op("Cast", n.op(kind, n.op("Neg", n.op("Div", y, x)), *limits), to=1)
        if in_a_branch:
            n.op("Where", n.op("Less", x, 1.0), result, x)
    check(n.save(tmp_path), "ncnn", inputs=np.linspace(-2, 2, 33))


def test_a_quotient_that_saturates_does_not_overflow_in_a_branch(tmp_path):
    n = Network()
    x = n.input(33)
    quotient = n.op("Div", n.op("Add", x, 0.3), x)
    square = n.op("Mul", quotient, quotient)
    series = n.op("Sub", n.op("Mul", square, square), n.op("Mul", square, quotient))
    n.op("Where", n.op("Less", n.op("Abs", quotient), 1.0), series, x)
    check(n.save(tmp_path), "ncnn", inputs=np.linspace(-2, 2, 33))


def test_generated_inputs_reach_the_guarded_side(tmp_path):
    n = Network()
    x = n.input(33)
    n.op("Where", n.op("Greater", x, 0.0), n.op("Log", x), x)
    _, samples = check(n.save(tmp_path), "onnx").report.tried
    assert np.min(samples) < 0


def test_a_division_by_a_constant_needs_no_guard(tmp_path):
    n = Network()
    x = n.input(33)
    quotient = n.op("Div", x, 0.3)
    n.op("Where", n.op("Greater", quotient, 0.5), n.op("Exp", quotient), x)
    layers = check(n.save(tmp_path), "ncnn").files[0].read_text("utf-8")
    assert layers.count("2=3.00000012e-01") == 1


def test_the_sign_of_floats_needs_no_choice(tmp_path):
    n = Network()
    n.op("Sign", n.input(5))
    conversion = check(n.save(tmp_path), "ncnn", exact=True, inputs=np.float32([-1e30, -1e-30, 0, 1e-30, 7]))
    assert operators(conversion) == {"Threshold": 2, "BinaryOp": 2}
