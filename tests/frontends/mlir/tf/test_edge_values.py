"""Ties, tails and empty tensors in the TF dialect."""

import math

import numpy as np
import pytest

import bridge
from tests.frontends.tosa.both import converted
from tests.harness import operators
from tests.mlir.texts import const, function, saved

TARGETS = ["onnx", "ncnn", "tosa"]


def tf_const(name, values, kind):
    return const(name, values, kind, "tf.Const")


def answer(folder, text, to, x):
    """Of the converted model, verified on this input."""
    path = folder / {"onnx": "out.onnx", "ncnn": "out.param", "tosa": "out.tosa"}[to]
    np.save(inputs := folder / "x.npy", x)
    bridge.convert(saved(text, folder), path, inputs=inputs)
    (y,) = bridge.run(path, inputs=inputs).samples[0].values()
    return y


def chain(kind, *names):
    """These operators, one after the other."""
    values = ["x", *range(len(names) - 1), "r"]
    lines = (f'%{values[i + 1]} = "tf.{name}"(%{values[i]}) : (<{kind}>) -> <{kind}>' for i, name in enumerate(names))
    return function(kind, *lines)


@pytest.mark.parametrize("to", TARGETS)
def test_the_tail_of_erfc(tmp_path, to):
    x = np.linspace(-6, 9, 61, dtype=np.float32)
    y = answer(tmp_path, chain("61xf32", "Erfc", "Log"), to, x)
    np.testing.assert_allclose(y, np.log([*map(math.erfc, x)]), 1e-6, 2e-6)


@pytest.mark.parametrize(("kind", "dtype", "precision"), [("f32", np.float32, 1e-6), ("f64", np.float64, 1e-12)])
def test_erfc_at_the_ends(tmp_path, kind, dtype, precision):
    x = np.array([-np.inf, -1e30, -1, 0, 0.3, 4, 50, 1e30, np.inf, np.nan], dtype)
    (y,) = converted(saved(chain(f"10x{kind}", "Erfc"), tmp_path))(x)
    np.testing.assert_allclose(y, [*map(math.erfc, x)], precision)


def test_erfc_in_a_gelu_is_fused(tmp_path):
    both = "(<9xf32>, <f32>) -> <9xf32>"
    text = function(
        "9xf32",
        tf_const("a", 0.5, "f32"),
        tf_const("b", 0.707106769, "f32"),
        f'%h = "tf.Mul"(%x, %a) : {both}',
        '%n = "tf.Neg"(%x) : (<9xf32>) -> <9xf32>',
        f'%s = "tf.Mul"(%n, %b) : {both}',
        '%e = "tf.Erfc"(%s) : (<9xf32>) -> <9xf32>',
        '%r = "tf.Mul"(%h, %e) : (<9xf32>, <9xf32>) -> <9xf32>',
    )
    assert operators(bridge.convert(saved(text, tmp_path), tmp_path / "out.onnx")) == {"Gelu": 1}


@pytest.mark.parametrize("to", TARGETS)
def test_the_tail_of_a_sigmoid(tmp_path, to):
    x = np.linspace(-80, 20, 51, dtype=np.float32)
    y = answer(tmp_path, chain("51xf32", "Sigmoid", "Abs", "Log"), to, x)
    np.testing.assert_allclose(y, -np.logaddexp(0, -x), 1e-6, 2e-6)


def test_any_other_sigmoid_stays(tmp_path):
    source = saved(chain("9xf32", "Sigmoid", "Exp", "Log"), tmp_path)
    assert "Sigmoid" in operators(bridge.convert(source, tmp_path / "out.onnx"))


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", ["Args", "Vars", "VarsPerChannel"])
def test_fake_quant_breaks_ties_as_tensorflow_does(tmp_path, name, to):
    """The codes are those of TensorFlow 2.22."""
    x, bound = np.float32((np.arange(8) + 0.5) / 7).reshape(8, 1), "1xf32" if name == "VarsPerChannel" else "f32"
    if name == "Args":
        call = "(%x) {min = 0.0 : f32, max = 1.0 : f32, num_bits = 3} : (<8x1xf32>)"
    else:
        call = f"(%x, %a, %b) {{num_bits = 3}} : (<8x1xf32>, <{bound}>, <{bound}>)"
    bounds = tf_const("a", 0.0, bound), tf_const("b", 1.0, bound)
    text = function("8x1xf32", *bounds, f'%r = "tf.FakeQuantWithMinMax{name}"{call} -> <8x1xf32>')
    codes = [1, 2, 3, 3, 4, 5, 6, 7] if name == "Vars" else [1, 2, 3, 4, 5, 6, 7, 7]
    assert np.rint(answer(tmp_path, text, to, x) * 7).ravel().tolist() == codes


@pytest.mark.parametrize("to", TARGETS)
def test_a_dead_channel_gives_zero(tmp_path, to):
    call = '%r = "tf.FakeQuantWithMinMaxVarsPerChannel"(%x, %a, %b) : (<2x2xf32>, <2xf32>, <2xf32>) -> <2x2xf32>'
    text = function("2x2xf32", tf_const("a", 0.0, "2xf32"), tf_const("b", [0.0, 255.0], "2xf32"), call)
    assert answer(tmp_path, text, to, np.float32([[7, 7.2], [-3, 300]])).tolist() == [[0, 7], [0, 255]]


RANGE = '%r = "tf.Range"(%x, %y, %z) : (<f32>, <f32>, <f32>) -> <?xf32>'


@pytest.mark.parametrize(
    ("bounds", "count"), [((0, 0.3, 0.1), 3), ((0, 1.2, 0.1), 12), ((0, 1000, 0.1), 10000), ((1, 0, -0.04), 25)]
)
def test_a_range_is_counted_in_float32_and_multiplied(tmp_path, bounds, count):
    start, _, delta = given = [np.array(each, np.float32) for each in bounds]
    wanted = start + np.arange(count, dtype=np.float32) * delta
    np.testing.assert_array_equal(converted(saved(function("f32 f32 f32", RANGE), tmp_path))(*given)[0], wanted)
    constants = [tf_const(name, float(each), "f32") for name, each in zip("abc", bounds, strict=True)]
    text = function("f32", *constants, RANGE.replace("%x, %y, %z", "%a, %b, %c"))
    np.testing.assert_array_equal(converted(saved(text, tmp_path))(start)[0], wanted)


@pytest.mark.parametrize(("name", "wanted"), [("All", True), ("Any", False)])
def test_all_and_any_of_nothing(tmp_path, name, wanted):
    text = function("?xi1", tf_const("a", 0, "i32"), f'%r = "tf.{name}"(%x, %a) : (<?xi1>, <i32>) -> <i1>')
    run = converted(saved(text, tmp_path))
    assert [run(np.array(x, bool))[0].item() for x in ([], [0, 1], [1], [0])] == [wanted, not wanted, True, False]


def test_the_mean_of_an_empty_selection_is_nan(tmp_path):
    text = function(
        "3xi1",
        tf_const("a", [0, 1], "2xi32"),
        '%w = "tf.Where"(%x) : (<3xi1>) -> <?x1xi64>',
        '%f = "tf.Cast"(%w) : (<?x1xi64>) -> <?x1xf32>',
        '%r = "tf.Mean"(%f, %a) : (<?x1xf32>, <2xi32>) -> <f32>',
    )
    run = converted(saved(text, tmp_path))
    np.testing.assert_array_equal([run(np.array(x, bool))[0] for x in ([0, 0, 0], [0, 1, 1])], [np.nan, 1.5])


@pytest.mark.parametrize("start", [-1, 3, -9])
def test_a_backward_slice_to_the_largest_integer_is_empty(tmp_path, start):
    call = '%r = "tf.StridedSlice"(%x, %a, %y, %s) : (<?xf32>, <1xi32>, <1xi32>, <1xi32>) -> <?xf32>'
    lines, x = [tf_const("a", start, "1xi32"), tf_const("s", -1, "1xi32")], np.arange(5, dtype=np.float32)
    run = converted(saved(function("?xf32 1xi32", *lines, call), tmp_path))
    for end in (2**31 - 1, 1, -(2**31)):
        assert run(x, np.int32([end]))[0].tolist() == x[start:end:-1].tolist()
    text = function("?xf32", *lines, tf_const("y", 2**31 - 1, "1xi32"), call)
    assert converted(saved(text, tmp_path))(x)[0].size == 0
