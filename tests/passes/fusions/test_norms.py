"""Normalizations as exporters spell them become one layer, and their near misses still compute what they say."""

import numpy as np
import pytest

import bridge
from tests.harness import check, operators
from tests.passes.patterns import saved

SHAPE = 1, 4, 6, 8
STEPS = {"BinaryOp", "Pooling", "Reduction", "Scale", "UnaryOp"}


def affine(n, axes):
    return n.weights(*(size if axis in axes else 1 for axis, size in enumerate(SHAPE)))


def inverse_root(n, variance):
    return n.op("Reciprocal", n.op("Sqrt", n.op("Add", variance, 0.1)))


def torch(n, x, axes, along, spread=None):
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes))
    root = n.op("Sqrt", n.op("Add", n.op("ReduceMean", n.op("Pow", centred, 2.0), spread or axes), 0.1))
    return n.op("Add", n.op("Mul", n.op("Div", centred, root), affine(n, along)), affine(n, along))


def tensorflow(n, x, axes, along, mean=lambda n, x, axes: n.op("ReduceMean", x, axes), join="Sub"):
    centre = mean(n, x, axes)
    centred = n.op("Sub", x, centre)
    factor = n.op("Mul", inverse_root(n, mean(n, n.op("Mul", centred, centred), axes)), affine(n, along))
    return n.op("Add", n.op("Mul", x, factor), n.op(join, affine(n, along), n.op("Mul", centre, factor)))


def tosa(n, x, axes, along):
    def mean(n, x, axes):
        for axis in axes:
            x = n.op("ReduceSum", x, [axis])
        return n.op("Mul", x, float(1 / np.prod([SHAPE[axis] for axis in axes])))

    return tensorflow(n, x, axes, along, mean)


def keras(n, x, axes, along):
    mean = n.op("ReduceMean", x, axes)
    drift, again = n.op("ReduceMean", n.op("Sub", x, mean), axes), n.op("Sub", x, mean)
    variance = n.op("Sub", n.op("ReduceMean", n.op("Mul", again, again), axes), n.op("Mul", drift, drift))
    factor = n.op("Mul", inverse_root(n, n.op("Relu", variance)), affine(n, along))
    return n.op("Add", n.op("Mul", n.op("Sub", x, mean), factor), affine(n, along))


def flax(n, x, axes, along):
    mean, squares = (n.op("ReduceMean", each, axes, keepdims=0) for each in (x, n.op("Mul", x, x)))
    variance = n.op("Unsqueeze", n.op("Max", 0.0, n.op("Sub", squares, n.op("Mul", mean, mean))), axes)
    factor = n.op("Mul", inverse_root(n, variance), affine(n, along))
    return n.op("Mul", n.op("Sub", x, n.op("Unsqueeze", mean, axes)), factor)


def rms(n, x, top=None):
    root = n.op("Pow", n.op("Add", n.op("ReduceMean", n.op("Mul", x, x), [-1]), 0.1), -0.5)
    return n.op("Mul", n.weights(8), n.op("Mul", top or x, root))


def convert(tmp_path, pattern, *arguments, to="ncnn", shape=SHAPE):
    return operators(check(saved(tmp_path, pattern, *arguments, shape=shape), to, input_range=(-1, 3)))


@pytest.mark.parametrize("spelling", [torch, tensorflow, tosa, keras])
def test_each_spelling_becomes_one_layer(tmp_path, spelling):
    def pattern(n, x):
        for axes, along in (([3], [3]), ([2, 3], [2, 3]), ([1], [1]), ([2, 3], [1])):
            spelling(n, x, axes, along)

    found = convert(tmp_path, pattern)
    assert (found["LayerNorm"], found["InstanceNorm"], found["Permute"]) == (3, 1, 2)
    assert not found.keys() & STEPS


def test_a_variance_that_cancels_is_fused_only_along_the_last_axes(tmp_path):
    found = convert(tmp_path, lambda n, x: [flax(n, x, axes, axes) for axes in ([3], [2, 3], [1])])
    assert (found["LayerNorm"], found["Reduction"], found["Permute"]) == (2, 2, 0)


@pytest.mark.parametrize("spelling", [torch, tensorflow])
def test_a_gain_along_another_axis_stays_outside(tmp_path, spelling):
    found = convert(tmp_path, spelling, [3], [2])
    assert (found["LayerNorm"], found["BinaryOp"]) == (1, 2)


def test_rms_is_a_layer_of_ncnn_but_not_of_opset_21(tmp_path):
    assert convert(tmp_path, rms) == {"RMSNorm": 1}
    assert "ReduceMean" in convert(tmp_path, rms, to="onnx")


def test_onnx_keeps_a_dynamic_batch_and_gains_no_transpose(tmp_path):
    found = convert(tmp_path, lambda n, x: torch(n, keras(n, x, [3], [3]), [1], [1]), to="onnx", shape=("n", 4, 6, 8))
    assert (found["LayerNormalization"], found["ReduceMean"], found["Transpose"]) == (1, 2, 0)


def test_the_norm_comes_back_from_tosa(tmp_path):
    source = saved(tmp_path, lambda n, x: n.op("Gelu", n.op("LayerNormalization", x, n.weights(8), n.weights(8))))
    tosa_file = bridge.convert(source, tmp_path / "model.tosa", verify=False).files[0]
    assert operators(check(tosa_file, "ncnn")) == {"LayerNorm": 1, "GELU": 1}


def crosswise(n, x):
    """Without its axis, the mean of each row is taken from a column."""
    square = n.op("Slice", x, [0, 0], [1, 6], [1, 3])
    return n.op("Mul", square, inverse_root(n, n.op("ReduceMean", n.op("Mul", square, square), [3], keepdims=0)))


@pytest.mark.parametrize(
    "pattern",
    [
        lambda n, x: tensorflow(n, x, [3], [3], join="Add"),
        lambda n, x: rms(n, x, n.op("Abs", x)),
        lambda n, x: rms(n, n.op("Sub", x, n.op("ReduceMean", x, [3])), x),
        crosswise,
    ],
)
def test_a_near_miss_is_left_alone(tmp_path, pattern):
    assert not convert(tmp_path, pattern).keys() & {"LayerNorm", "RMSNorm"}


def test_a_mean_along_other_axes_is_not_part_of_the_norm(tmp_path):
    found = convert(tmp_path, torch, [2], [3], [3])
    assert (found["RMSNorm"], found["LayerNorm"], found["Reduction"]) == (1, 0, 1)


def swapped(n, x, axes, along):
    mean = n.op("ReduceMean", x, axes)
    factor = inverse_root(n, n.op("ReduceMean", n.op("Pow", n.op("Sub", mean, x), 2.0), axes))
    return n.op("Mul", factor, n.op("Sub", x, mean))


def regrouped(n, x, shape, axes, gain):
    """As Keras spells a group norm."""
    x = n.op("Reshape", x, shape)
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes))
    y = n.op("Mul", centred, inverse_root(n, n.op("ReduceMean", n.op("Mul", centred, centred), axes)))
    return n.op("Reshape", n.op("Add", n.op("Mul", y, n.weights(*gain)), n.weights(*gain)), list(SHAPE))


CHANNELS_LAST = [
    *((spelling, [1, 2], [3]) for spelling in (torch, tensorflow, keras, swapped)),
    (regrouped, [1, 24, 8], [1], [8]),
    (regrouped, [1, 4, 6, 8, 1], [1, 2, 4], [8, 1]),
]


@pytest.mark.parametrize("pattern", CHANNELS_LAST)
def test_an_instance_norm_with_its_channels_last_makes_the_image_planar(tmp_path, pattern):
    conversion = check(saved(tmp_path, *pattern, shape=SHAPE), "ncnn", input_range=(-1, 3))
    assert operators(conversion) == {"InstanceNorm": 1}
    assert [port.perm for port in (*conversion.inputs, *conversion.outputs)] == [(0, 3, 1, 2)] * 2


@pytest.mark.parametrize("pattern", CHANNELS_LAST[-3:])
def test_it_needs_no_permute_between_convolutions(tmp_path, pattern):
    def network(n, x):
        image = n.op("Transpose", n.op("Conv", x, n.weights(8, 3, 1, 1)), perm=[0, 2, 3, 1])
        n.op("Conv", n.op("Transpose", pattern[0](n, image, *pattern[1:]), perm=[0, 3, 1, 2]), n.weights(2, 8, 1, 1))

    assert convert(tmp_path, network, shape=(1, 3, 4, 6)) == {"Convolution": 2, "InstanceNorm": 1}


@pytest.mark.parametrize(
    "groups", [([1, 24, 4, 2], [1, 3], [4, 1]), ([1, 8, 24], [2], [8, 1]), ([1, 48, 4], [1], [4])], ids=str
)
def test_groups_that_are_not_the_channels_stay_groups(tmp_path, groups):
    assert convert(tmp_path, regrouped, *groups)["Reshape"]


@pytest.mark.parametrize(("along", "layers"), [([3], {"Scale": 1}), ([1], {"Scale": 1}), ([2], None)])
def test_a_folded_batch_norm_is_one_layer_wherever_its_channels_are(tmp_path, along, layers):
    source = saved(tmp_path, lambda n, x: n.op("Add", n.op("Mul", x, affine(n, along)), affine(n, along)), shape=SHAPE)
    conversion = check(source, "ncnn")
    assert operators(conversion) == (layers or {"BinaryOp": 2, "MemoryData": 2})
    assert conversion.inputs[0].perm == ((0, 3, 1, 2) if along == [3] else None)
