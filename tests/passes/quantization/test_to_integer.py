"""QDQ operators of an ONNX source, in integer arithmetic."""

import pytest

from tests.harness import check
from tests.networks import Network


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_the_note_names_the_operators_that_may_be_a_step_off(tmp_path, to):
    n = Network()
    weights = n.op("DequantizeLinear", n.codes(3, 2, 3, 3), 0.01)
    image = n.qdq(n.op("Relu", n.op("Conv", n.qdq(n.input(1, 2, 6, 6), 0.01), weights)), 0.05)
    n.qdq(n.op("Sigmoid", n.qdq(n.op("Flatten", image), 0.05)), 1 / 256, -128)
    assert "not bit for bit, and may be a step or so off: quantized Conv, Sigmoid" in check(n.save(tmp_path), to).notes
