"""QDQ operators of an ONNX source, in integer arithmetic."""

import numpy as np
import pytest

from bridge.hub.values import data_of
from bridge.passes.quantization.to_integer import to_integer
from tests.harness import check
from tests.networks import Network
from tests.passes.harness import _as_onnx, _run, hub_of, model_of


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_the_note_names_the_operators_that_may_be_a_step_off(tmp_path, to):
    n = Network()
    weights = n.op("DequantizeLinear", n.integers(3, 2, 3, 3), 0.01)
    image = n.qdq(n.op("Relu", n.op("Conv", n.qdq(n.input(1, 2, 6, 6), 0.01), weights)), 0.05)
    n.qdq(n.op("Sigmoid", n.qdq(n.op("Flatten", image), 0.05)), 1 / 256, -128)
    assert "not bit for bit, and may be a step or so off: quantized Conv, Sigmoid" in check(n.save(tmp_path), to).notes


def test_the_example_in_the_docstring():
    text = """(int8[2] a, int8[2] b) => (int8[2] y)
        <float half = {0.5}, float quarter = {0.25}, int8 three = {3}, int8 minus_ten = {-10}> {
        real_a = DequantizeLinear(a, half, three)
        real_b = DequantizeLinear(b, quarter)
        product = Mul(real_a, real_b)
        y = QuantizeLinear(product, half, minus_ten)
    }"""
    to_integer(hub := hub_of(text))
    last = hub.graph.outputs[0].producer()
    assert (last.op_type, data_of(last.inputs[1]), data_of(last.inputs[2])) == ("Rescale", 2**30, 32)
    assert hub.outputs[0].bound.steps == 1
    inputs = np.int8([13, 13]), np.int8([7, 5])
    assert _run(model_of(text).SerializeToString(), inputs)[0].tolist() == [8, 2]
    assert _run(_as_onnx(hub), inputs)[0].tolist() == [8, 3]
