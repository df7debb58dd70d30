import numpy as np
import pytest

import bridge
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
    """As in atan2, which exporters express with Atan of a quotient."""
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
    n.op("Where", n.op("Greater", n.input(33), 0.5), n.op("Exp", quotient), x)
    layers = check(n.save(tmp_path), "ncnn").files[0].read_text("utf-8")
    assert layers.count("2=3.00000012e-01") == 1


DIVIDENDS = np.float32([3, -3, 1e-6, 2, 5, -7, 1e30, 0] * 4)
DIVISORS = np.float32([0, 0, 0, -0.0, 2, -0.0, 0, 4] * 4)


def results_in_ncnn(n, folder, *outputs):
    source = n.save(folder, *outputs)
    param = check(source, "ncnn", inputs=[DIVIDENDS, DIVISORS]).files[0]
    actual, expected = (bridge.run(each, inputs=[DIVIDENDS, DIVISORS]).samples[0].values() for each in (param, source))
    return list(zip(actual, expected, strict=True))


def test_a_division_by_zero_is_infinite_at_an_output_with_the_sign_of_the_zero(tmp_path):
    n = Network()
    x, y = n.input(32), n.input(32)
    n.op("Div", x, y), n.op("Reciprocal", y), n.op("Div", x, n.op("Abs", y))
    n.op("Floor", n.op("Div", n.op("Min", x, 9.0), n.op("Round", n.op("Sub", y, 0.25))))
    n.op("Max", n.op("Add", n.op("Mul", n.op("Div", x, n.op("Neg", y)), 0.5), 1.0), -4.0)
    n.op("Where", n.op("Greater", x, 0.0), n.op("Neg", n.op("Div", n.op("Relu", x), y)), 0.0)
    for actual, expected in results_in_ncnn(n, tmp_path):
        assert np.isinf(expected).any()
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_one_quotient_is_infinite_at_an_output_and_saturates_elsewhere(tmp_path):
    n = Network()
    quotient = n.op("Div", n.op("Min", n.input(32), 9.0), n.input(32))
    others = n.op("Atan", quotient), n.op("Reciprocal", n.op("Add", n.op("Abs", quotient), 1.0))
    for actual, expected in results_in_ncnn(n, tmp_path, quotient, *others):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-9)


def test_a_division_that_the_source_guards_is_one_layer(tmp_path):
    n = Network()
    n.op("Div", n.input(32), n.op("Sqrt", n.op("Add", n.op("Pow", n.input(32), 2.0), 1e-6)))
    assert "Threshold" not in operators(check(n.save(tmp_path), "ncnn"))


def test_the_sign_of_floats_needs_no_choice(tmp_path):
    n = Network()
    n.op("Sign", n.input(5))
    conversion = check(n.save(tmp_path), "ncnn", exact=True, inputs=np.float32([-1e30, -1e-30, 0, 1e-30, 7]))
    assert operators(conversion) == {"Threshold": 2, "BinaryOp": 2}


def test_the_logarithm_of_zero_is_minus_infinity(tmp_path):
    n = Network()
    logarithm = n.op("Log", n.input(32))
    n.op("Clip", n.op("Mul", logarithm, 4.3429), -800.0, 80.0), n.op("Softmax", logarithm), n.op("Neg", logarithm)
    check(n.save(tmp_path), "ncnn", inputs=np.float32([0, 1e-30, 0.5, 3e38] * 8))


def test_a_clamp_on_one_side_keeps_the_infinity_on_the_other(tmp_path):
    n = Network()
    x = n.input(32)
    n.op("Clip", x, -4.0, np.inf), n.op("Clip", x, -np.inf, 80.0), n.op("Max", x, 3.0), n.op("Min", x, 3.0)
    n.op("Clip", x, -4.0)  # to ONNX, an absent limit is the largest float
    check(n.save(tmp_path), "ncnn", exact=True, inputs=np.float32([-np.inf, np.inf, -9, 99] * 8))


def test_a_logarithm_that_the_source_guards_is_one_layer(tmp_path):
    n = Network()
    n.op("Log", n.op("Add", n.op("Abs", n.input(32)), 1e-6))
    assert "Threshold" not in operators(check(n.save(tmp_path), "ncnn"))


@pytest.mark.parametrize("kind", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
def test_a_select_drops_the_nan_of_an_input(tmp_path, kind):
    n = Network()
    x = n.input(2, 24)
    for limit in (0.0, 2.0):
        n.op("Where", n.op(kind, x, limit), x, 7.0)
    check(
        n.save(tmp_path), "ncnn", exact=True, inputs=np.float32([np.nan, 0, -1, 2, np.inf, -np.inf] * 8).reshape(2, 24)
    )


def test_a_model_that_looks_for_nan_is_refused(tmp_path):
    n = Network()
    x = n.input(8)
    n.op("Where", n.op("Equal", x, x), x, 0.0)
    with pytest.raises(bridge.UnsupportedError, match="looks for NaN"):
        bridge.convert(n.save(tmp_path), tmp_path, to="ncnn")


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_infinities(tmp_path, to, largest):
    n = Network()
    n.many("TopK", 2, n.input(3, 16), [5], largest=largest)
    rows = np.float32([[-np.inf] * 16, [np.inf] * 16, [-np.inf] * 12 + [1, np.inf, -2, np.inf]])
    check(n.save(tmp_path), to, exact=True, inputs=rows)


@pytest.mark.parametrize("release", [None, "20240820"])
def test_a_softmax_that_a_select_zeroes_for_an_empty_row(tmp_path, release):
    """As in the expanded form of ONNX's Attention. The lowest float masks too, but leaves no row empty."""
    n = Network()
    scores, mask = n.input(2, 4, 4), n.input(4, 4)
    is_empty = n.op("Equal", n.op("ReduceMax", mask, [-1]), -np.inf)
    n.op("Where", is_empty, 0.0, n.op("Softmax", n.op("Add", scores, mask)))
    lowest = np.finfo(np.float32).min
    rows = np.float32([[-np.inf] * 4, [lowest] * 4, [lowest, -np.inf] * 2, [-np.inf, 0] * 2])
    inputs = [np.ones((2, 4, 4), np.float32), rows]
    param = check(n.save(tmp_path), "ncnn", inputs=inputs, layers=True, ncnn_version=release).files[0]
    (weights,) = bridge.run(param, inputs=inputs).samples[0].values()
    np.testing.assert_allclose(weights, [[[0] * 4, [0.25] * 4, [0.5, 0] * 2, [0, 0.5] * 2]] * 2, atol=1e-6)


@pytest.mark.parametrize(("kind", "sign"), [("ReduceMax", -1), ("ReduceMin", 1)])
def test_an_extreme_is_infinite_only_if_all_its_elements_are(tmp_path, kind, sign):
    n = Network()
    n.op("Equal", n.op(kind, n.input(3, 2), [1]), sign * np.inf)
    rows = sign * np.float32([[np.inf, np.inf], [np.inf, np.finfo(np.float32).max], [np.inf, 1]])
    check(n.save(tmp_path), "ncnn", exact=True, inputs=rows)


def test_the_remainder_of_a_division_by_zero_is_nan_unless_a_select_drops_it(tmp_path):
    n = Network()
    x, y = n.input(32), n.input(32)
    dropped = n.op("Where", n.op("Equal", y, 0.0), 9.0, n.op("Mod", n.op("Min", x, 4.0), n.op("Round", y), fmod=1))
    source = n.save(tmp_path, n.op("Mod", x, y, fmod=1), dropped)
    param = bridge.convert(source, tmp_path / "converted.param", verify=False).files[0]
    rest, kept = bridge.run(param, inputs=[DIVIDENDS, DIVISORS]).samples[0].values()
    np.testing.assert_array_equal(rest, [np.nan, np.nan, np.nan, np.nan, 1, np.nan, np.nan, 0] * 4)
    np.testing.assert_array_equal(kept, [9, 9, 9, 9, 0, 9, 9, 0] * 4)
