"""Windows of random geometry, and sampling, against onnxruntime."""

import itertools

import numpy as np
import pytest

from tests.harness import check, operators
from tests.networks import Network

SIZES = {1: (11,), 2: (9, 8), 3: (7, 8, 7)}


def pick(n, low, high, count):
    return n.random.integers(low, high, count, endpoint=True).tolist()


def geometry(n, spatial, widest_pad=None):
    kernel = pick(n, 1, 3, spatial)
    pads = [int(n.random.integers(widest_pad or size)) for size in kernel * 2]
    window = {"kernel_shape": kernel, "strides": pick(n, 1, 4, spatial), "pads": pads}
    return window | ({"dilations": pick(n, 1, 3, spatial)} if n.random.random() < 0.4 else {})


@pytest.mark.parametrize("spatial", SIZES)
def test_convolutions(spatial, tmp_path):
    n = Network(seed=spatial)
    x, codes = n.input(2, 4, *SIZES[spatial]), n.input(2, 4, *SIZES[spatial], dtype=np.uint8)
    for group in (1, 2, 4) * 4:
        window = geometry(n, spatial, 5)
        n.op("Conv", x, n.weights(8, 4 // group, *window["kernel_shape"]), n.weights(8), group=group, **window)
        weight = n.integers(8, 4 // group, *window["kernel_shape"], dtype=np.uint8)
        n.op("ConvInteger", codes, weight, np.uint8(100), np.uint8(7), group=group, **window)
    for rule in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        n.op("Conv", x, n.weights(3, 4, *[4] * spatial), auto_pad=rule, strides=[3] * spatial)
    check(n.save(tmp_path), "tosa")


@pytest.mark.parametrize("spatial", SIZES)
def test_transposed_convolutions(spatial, tmp_path):
    n = Network(seed=spatial)
    x = n.input(2, 4, *[(7,), (7, 8), (7, 7, 7)][spatial - 1])
    for group in (1, 1, 1, 2, 4) * (4 - spatial):
        window = geometry(n, spatial, 4)
        extra = [int(n.random.integers(stride)) for stride in window["strides"]]
        weight = n.weights(4, 2, *window["kernel_shape"])
        n.op("ConvTranspose", x, weight, n.weights(2 * group), group=group, output_padding=extra, **window)
    for rule in ("SAME_UPPER", "SAME_LOWER"):
        n.op("ConvTranspose", x, n.weights(4, 2, *[3] * spatial), auto_pad=rule, strides=[2] * spatial)
    check(n.save(tmp_path), "tosa")


@pytest.mark.parametrize("spatial", SIZES)
def test_pooling(spatial, tmp_path):
    n = Network(opset=22, seed=spatial)  # the first that sizes `ceil_mode` as onnxruntime does
    x, codes = n.input(2, 3, *SIZES[spatial]), n.input(1, 2, *SIZES[spatial], dtype=np.uint8)
    for ceil_mode, count_include_pad in [*np.ndindex(2, 2)] * 3:
        window = geometry(n, spatial) | {"ceil_mode": ceil_mode}
        n.op("MaxPool", x, **window)
        n.op("MaxPool", codes, **window)
        n.op("AveragePool", x, count_include_pad=count_include_pad, **window)
        n.op("LpPool", x, p=2 + ceil_mode, **window)
    for kind, rule in itertools.product(("MaxPool", "AveragePool"), ("SAME_UPPER", "SAME_LOWER")):
        n.op(kind, x, kernel_shape=[4] * spatial, strides=[2] * spatial, auto_pad=rule)
    check(n.save(tmp_path), "tosa")


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sampling(padding_mode, tmp_path):
    n = Network()
    x, grid = n.input(2, 3, 5, 7), n.op("Mul", n.input(2, 4, 6, 2), 3.0)
    for mode, align_corners in itertools.product(("linear", "nearest"), (0, 1)):
        n.op("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    check(n.save(tmp_path), "tosa")


def test_a_network_is_transposed_only_at_its_ends(tmp_path):
    n = Network()
    x = n.op("Relu", n.op("Conv", n.input(1, 3, 12, 12), n.weights(8, 3, 3, 3), strides=[2, 2]))
    x = n.op("Resize", n.op("Conv", x, n.weights(8, 4, 1, 1), group=2), None, np.float32([1, 1, 2, 2]))
    x = n.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    x = n.op("Concat", x, n.op("Softmax", x, axis=1), axis=1)
    n.op("ConvTranspose", n.op("Conv", x, n.weights(16, 1, 3, 3), group=16), n.weights(16, 2, 2, 2), strides=[2, 2])
    found = operators(check(n.save(tmp_path), "tosa"))
    assert found["TRANSPOSE"] == 2
    assert [found[kind] for kind in ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D", "RESIZE")] == [3, 1, 1, 1]
