"""A fusion must give the one layer, and must leave alone what only looks like its pattern."""

import numpy as np
import pytest

from tests.harness import check, operators
from tests.passes.patterns import saved


def conv(n, x, **window):
    return n.op("Conv", x, n.weights(4, 4, 3, 3), n.weights(4), **window)


def softmax(n, x, summed=1):
    powers = n.op("Exp", n.op("Sub", x, n.op("ReduceMax", x, [1])))
    return n.op("Mul", powers, n.op("Reciprocal", n.op("ReduceSum", powers, [summed])))


def gate(n, x, shift=3.0):
    return n.op("Clip", n.op("Add", x, shift), 0.0, 6.0)


def prelu(n, x, limit=0.0):
    return n.op("Where", n.op("GreaterOrEqual", x, limit), x, n.op("Mul", x, n.weights(4, 1, 1)))


def keras_prelu(n, x):
    return n.op("Add", n.op("Relu", x), n.op("Mul", n.weights(4, 1, 1), n.op("Relu", n.op("Neg", x))))


def batch_norm(n, x):
    return n.op("BatchNormalization", x, n.weights(4), n.weights(4), n.weights(4), n.weights(4, low=0.5))


def channels_last_dense(n, x):
    rows = n.op("Reshape", n.op("Transpose", conv(n, x), perm=[0, 2, 3, 1]), [1, -1])
    return n.op("Relu", n.op("Add", n.op("MatMul", rows, n.weights(4 * 6 * 6, 5)), n.weights(5)))


def jax_softmax(n, x):
    top = n.op("Unsqueeze", n.op("Max", n.op("ReduceMax", x, [1], keepdims=0), -np.inf), [1])
    powers = n.op("Exp", n.op("Sub", x, top))
    return n.op("Div", powers, n.op("Unsqueeze", n.op("ReduceSum", powers, [1], keepdims=0), [1]))


def erf_gate(n, x, root=1.4142135):
    return n.op("Add", n.op("Erf", n.op("Div", x, root)), 1.0)


def tanh_gelu(n, x, cube, factor=0.044715):
    inner = n.op("Mul", n.op("Add", x, n.op("Mul", cube, factor)), 0.7978846)
    return n.op("Mul", n.op("Mul", x, 0.5), n.op("Add", n.op("Tanh", inner), 1.0))


def erfc_gelu(n, x, sign=-1):
    return n.op("Mul", n.op("Mul", 0.5, x), n.op("Sub", 1.0, n.op("Erf", n.op("Mul", x, sign * 0.70710678))))


def mish(n, x, one=1.0):
    return n.op("Mul", n.op("Tanh", n.op("Log", n.op("Add", n.op("Exp", x), one))), x)


def halves(n, x, cut=2):
    n.op("Slice", x, [cut], [4], [1])
    return n.op("Slice", x, [0], [2], [1])


FUSED = {
    "GELU": lambda n, x: n.op("Mul", n.op("Mul", x, erf_gate(n, x)), 0.5),
    "GELU halved first": lambda n, x: n.op("Mul", erf_gate(n, x), n.op("Div", x, 2.0)),
    "GELU erfc": erfc_gelu,
    "GELU tanh": lambda n, x: tanh_gelu(n, x, n.op("Pow", x, 3.0)),
    "GELU tanh products": lambda n, x: tanh_gelu(n, x, n.op("Mul", x, n.op("Mul", x, x))),
    "Mish": lambda n, x: n.op("Mul", x, n.op("Tanh", n.op("Softplus", x))),
    "Mish logarithm": mish,
    "Slice": halves,
    "Softmax squeezed": jax_softmax,
    "Softmax": softmax,
    "Swish": lambda n, x: n.op("Mul", n.op("Sigmoid", x), x),
    "HardSwish": lambda n, x: n.op("Div", n.op("Mul", x, gate(n, x)), 6.0),
    "HardSwish again": lambda n, x: n.op("Mul", n.op("Mul", gate(n, x), 0.166667), x),
    "HardSigmoid": lambda n, x: n.op("Div", gate(n, x), 6.0),
    "PReLU": prelu,
    "PReLU again": keras_prelu,
    "ReLU": lambda n, x: n.op("Max", x, n.op("Mul", x, 0.1)),
    "Clip": lambda n, x: n.op("Min", n.op("Max", n.op("Relu", x), -1.0), 2.0),
    "Scale": batch_norm,
    "Pooling": lambda n, x: n.op("Mul", n.op("ReduceSum", n.op("ReduceSum", x, [2]), [3]), 1 / 64),
    "Pooling padded": lambda n, x: n.op("AveragePool", n.op("Pad", x, [1] * 4, None, [2, 3]), kernel_shape=[3, 3]),
    "Convolution": lambda n, x: n.op("Relu", batch_norm(n, conv(n, n.op("Pad", x, [0, 1, 2, 0], None, [2, 3])))),
    "Convolution cropped": lambda n, x: conv(n, n.op("Slice", x, [0, 0], [7, 7], [2, 3]), strides=[2, 2]),
    "Convolution scaled": lambda n, x: n.op("Sub", n.op("Div", conv(n, x), n.weights(4, 1, 1, low=0.5)), 2.0),
    "DeconvolutionDepthWise": lambda n, x: batch_norm(n, n.op("ConvTranspose", x, n.weights(4, 2, 2, 2), group=2)),
}
KEPT = {
    "GELU": lambda n, x: n.op("Mul", x, erf_gate(n, x, 1.4)),
    "GELU mirrored": lambda n, x: erfc_gelu(n, x, 1),
    "GELU of another": lambda n, x: n.op("Mul", n.op("Abs", x), erf_gate(n, x)),
    "GELU squared": lambda n, x: tanh_gelu(n, x, n.op("Mul", x, x)),
    "Mish": lambda n, x: mish(n, x, 2.0),
    "Slice": lambda n, x: halves(n, x, 1),
    "Softmax": lambda n, x: n.op("Div", n.op("Exp", x), n.op("ReduceSum", n.op("Exp", n.op("Neg", x)), [1])),
    "HardSwish": lambda n, x: n.op("Div", n.op("Mul", x, gate(n, x, 2.0)), 6.0),
    "PReLU": lambda n, x: prelu(n, x, 0.5),
    "ReLU": lambda n, x: n.op("Max", x, n.op("Mul", x, 1.5)),
}


def convert(tmp_path, pattern, to="ncnn"):
    return operators(check(saved(tmp_path, pattern), to, input_range=(-5, 5)))


@pytest.mark.parametrize("layer", FUSED)
def test_a_pattern_becomes_one_layer(tmp_path, layer):
    found = convert(tmp_path, FUSED[layer])
    del found["Reshape"]
    assert found == {layer.split()[0]: 1}


@pytest.mark.parametrize("layer", KEPT)
def test_a_near_miss_is_left_alone(tmp_path, layer):
    assert layer.split()[0] not in convert(tmp_path, KEPT[layer])


def test_what_would_change_the_result_stays_outside_the_layer(tmp_path):
    def pattern(n, x):
        softmax(n, x, summed=2)
        conv(n, n.op("Pad", x, [1] * 4, 0.5, [2, 3]))
        n.op("MaxPool", n.op("Pad", x, [1] * 4, None, [2, 3]), kernel_shape=[2, 2])
        conv(n, n.op("Slice", x, [0], [7], [2]), strides=[2, 2], pads=[1] * 4)
        n.op("Mul", conv(n, x), n.weights(6))
        shared = conv(n, x)
        n.op("Add", n.op("Mul", shared, 2.0), n.op("Relu", shared))
        n.op("Clip", n.op("Add", n.op("Clip", n.op("Clip", x, 2.0, 3.0), -1.0, 1.0), x), np.float32(-3))

    found = convert(tmp_path, pattern)
    assert (found["Padding"], found["Crop"]) == (2, 1)


def test_a_slice_takes_back_a_part_of_a_concat(tmp_path):
    def pattern(n, x):
        both = n.op("Concat", n.op("Abs", x), n.op("Sigmoid", x), axis=-1)
        n.op("Slice", both, [8], [16], [3])

    assert convert(tmp_path, pattern) == {"Sigmoid": 1}


def test_a_bias_for_each_head_goes_into_the_dense_layer(tmp_path):
    def pattern(n, x):
        heads = n.op("Reshape", n.op("MatMul", x, n.weights(8, 6)), [1, 32, 2, 3])
        n.op("Add", heads, n.weights(2, 3))

    assert convert(tmp_path, pattern).keys() == {"Gemm", "Reshape"}


@pytest.mark.parametrize(("fill", "pads_left"), [(3, 0), (0, 1)])
def test_padding_codes_with_their_zero_goes_into_the_convolution(tmp_path, fill, pads_left):
    def pattern(n, x):
        codes = n.op("Pad", n.op("QuantizeLinear", x, 0.05, np.int8(3)), [1, 0, 2, 1], np.int8(fill), [2, 3])
        conv(n, n.op("DequantizeLinear", codes, 0.05, np.int8(3)))

    assert convert(tmp_path, pattern, "onnx")["Pad"] == pads_left


def test_a_flattened_image_needs_no_permute(tmp_path):
    assert convert(tmp_path, channels_last_dense) == {"Convolution": 1, "InnerProduct": 1}


def test_onnx_gets_the_fused_operators_too(tmp_path):
    found = convert(tmp_path, lambda n, x: softmax(n, prelu(n, FUSED["HardSwish"](n, x))), "onnx")
    assert found == {"HardSwish": 1, "PRelu": 1, "Softmax": 1}
