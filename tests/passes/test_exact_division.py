"""Quotients that a rounding, a cast or a comparison reads have the bits of IEEE division, in every target."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.harness import check, operators
from tests.networks import Network

TARGETS = pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])


@TARGETS
def test_pixels_come_back(tmp_path, to):
    n = Network()
    x = n.op("Div", n.op("Cast", n.input(1, 3, 16, 16, dtype=np.uint8), to=TensorProto.FLOAT), 255.0)
    x = n.op("Conv", x, np.eye(3, dtype=np.float32)[::-1].reshape(3, 3, 1, 1))
    for _ in range(6):
        x = n.op("Transpose", n.op("Clip", n.op("Abs", x), 0.0, 1.0), perm=[0, 1, 3, 2])
    n.op("Cast", n.op("Mul", x, 255.0), to=TensorProto.UINT8)
    n.op("GreaterOrEqual", x, 1.0)
    check(n.save(tmp_path), to, exact=True, inputs=np.arange(768).astype(np.uint8).reshape(1, 3, 16, 16))


@TARGETS
def test_random_quotients_have_their_last_bit(tmp_path, to):
    n = Network()
    x, y, quotient = (n.input(4000) for _ in range(3))
    n.op("Equal", n.op("Div", x, y), quotient), n.op("Floor", n.op("Div", x, y))
    divisors = (n.weights(4000) * 10 ** n.weights(4000, low=-6, high=6)).astype(np.float32)
    dividends = np.where(np.arange(4000) % 2, n.weights(4000), divisors * np.rint(n.weights(4000) * 50))
    check(n.save(tmp_path), to, exact=True, inputs=[dividends, divisors, dividends / divisors])


@TARGETS
def test_means_of_whole_numbers(tmp_path, to):
    n = Network()
    x = n.input(1, 8, 7, 7)
    n.op("Floor", n.op("ReduceMean", x, [2, 3])), n.op("Ceil", n.op("GlobalAveragePool", x))
    n.op("Floor", n.op("AveragePool", x, kernel_shape=[7, 3]))
    constant_images = np.broadcast_to(np.arange(256, dtype=np.float32).reshape(32, 1, 8, 1, 1), (32, 1, 8, 7, 7))
    check(n.save(tmp_path), to, exact=True, inputs=constant_images[::4])


def test_other_divisions_stay_one_layer(tmp_path):
    n = Network()
    quotient = n.op("Div", n.input(20), n.input(20))
    n.op("Greater", quotient, 0.0), n.op("Floor", n.op("Sin", quotient))
    assert "4.09700000e+03" not in check(n.save(tmp_path), "ncnn").files[0].read_text()
    (n := Network()).op("Floor", n.op("Div", n.input(20), 8.0))
    assert operators(check(n.save(tmp_path), "ncnn", exact=True)) == {"BinaryOp": 1, "UnaryOp": 1}
