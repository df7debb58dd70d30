"""Nodes that ONNX's own inference lets through, or crashes on."""

import numpy as np
import onnx
import pytest

import bridge
from tests.harness import check
from tests.networks import Network


def floats(*shape):
    return np.ones(shape, np.float32)


def codes(*shape):
    return np.ones(shape, np.uint8)


def indices(*shape):
    return np.zeros(shape, np.int64)


# The first operand becomes an input.
INVALID = [
    ("Celu", [floats(3)], {"alpha": 0.0}),
    ("ConvInteger", [codes(1, 1, 3), codes(2, 1, 2, 2)], {}),
    ("ConvInteger", [codes(1, 1, 3, 3), codes(1, 1, 2, 0)], {}),
    ("ConvTranspose", [floats(1, 1, 3), floats(1, 2, 3, 3)], {}),
    ("ConvTranspose", [floats(1, 1, 3, 3), floats(1, 2, 3, 3)], {"strides": [2]}),
    ("ConvTranspose", [floats(1, 1, 3, 3), floats(1, 2, 3, 1)], {"kernel_shape": [3, 3]}),
    ("CumSum", [floats(3), np.int64(-2)], {}),
    ("DFT", [floats(1, 0, 1), None, np.int64(1)], {"onesided": 1}),
    ("DequantizeLinear", [codes(1, 3, 2), floats(2), codes(2)], {}),
    ("DequantizeLinear", [codes(4, 2), floats(2, 2)], {"axis": 5, "block_size": 2}),
    ("Einsum", [floats(3, 5)], {"equation": "ii->i"}),
    ("EyeLike", [floats(3, 4)], {"dtype": 0}),
    ("GRU", [floats(1, 3, 2), floats(1, 15, 2), floats(1, 1, 15, 5)], {"hidden_size": 5}),
    ("GatherElements", [floats(3, 1), indices(2, 3)], {}),
    ("GatherND", [floats(2, 2, 2), indices(2, 1)], {"batch_dims": -7}),
    ("Gemm", [floats(2, 1), floats(3, 4)], {}),
    ("Gemm", [floats(3, 7), floats(7, 3)], {"transA": -1}),
    ("LRN", [floats(1, 2, 5, 5)], {"size": -1}),
    ("LayerNormalization", [floats(2, 7), floats(5)], {}),
    ("PRelu", [floats(1, 4), floats(3, 4)], {}),
    ("Pad", [floats(2, 0), np.int64([0, 1, 0, 1])], {"mode": "reflect"}),
    ("Pad", [floats(2, 2), indices(1, 1)], {}),
    ("QuantizeLinear", [floats(1, 3), floats(1), codes(3)], {}),
    ("Resize", [floats(0, 2), None, None, np.int64([8, 7])], {}),
    ("ReverseSequence", [floats(4, 4), indices(4)], {"time_axis": -7}),
    ("ScatterElements", [floats(1, 5), indices(1, 2), floats(1, 1)], {"axis": 1}),
    ("ScatterND", [floats(4, 4), indices(3, 1), floats(2, 4)], {}),
    ("Slice", [floats(4), indices(1, 0), indices(1)], {}),
]


@pytest.mark.parametrize(("kind", "operands", "attributes"), INVALID, ids=[case[0] for case in INVALID])
def test_operands_that_do_not_fit_are_invalid(tmp_path, kind, operands, attributes):
    n = Network()
    y = n.op(kind, n.input(*operands[0].shape, dtype=operands[0].dtype), *operands[1:], **attributes)
    graph = onnx.helper.make_graph(n.nodes, "invalid", n.inputs, [onnx.ValueInfoProto(name=y)], n.constants)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)]), tmp_path / "model.onnx")
    with pytest.raises(bridge.InvalidModelError, match=f"{kind} '{kind}_0': it"):
        bridge.convert(tmp_path / "model.onnx", tmp_path, to="ncnn", verify=False)


def test_an_input_with_a_scale_of_zero_keeps_its_codes(tmp_path):
    n = Network()
    n.op("Add", n.op("DequantizeLinear", n.input(4, dtype=np.uint8), 0.0), n.input(4))
    assert check(n.save(tmp_path), "ncnn").inputs[0].scale == 1


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_an_axis_that_is_listed_twice_is_reduced_once(tmp_path, to):
    n = Network()
    n.op("ReduceMean", n.input(3, 2, 4), [1, -2])
    check(n.save(tmp_path), to)
