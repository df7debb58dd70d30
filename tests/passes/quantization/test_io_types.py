"""--integer-io moves the first QuantizeLinear and the last DequantizeLinear out to the caller."""

import numpy as np
import onnx
import pytest

import bridge
from tests.harness import MODELS, check, operators
from tests.networks import Network


def pooled(n, x, dtype):
    image = n.qdq(n.op("Transpose", n.op("Reshape", x, [1, 6, 6, 2]), perm=[0, 3, 1, 2]), 0.005, 9, dtype)
    return n.op("Flatten", n.qdq(n.op("MaxPool", image, kernel_shape=[2, 2]), 0.005, 9, dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("to", ["onnx", "tosa", "mlir"])
def test_the_caller_gives_and_takes_codes(tmp_path, to, dtype):
    n = Network()
    pooled(n, n.input(1, 72), dtype)
    conversion = check(n.save(tmp_path), to, integer_io=True, exact=True)
    for port in (*conversion.inputs, *conversion.outputs):
        assert port.to_dict()["codes"] == {"dtype": dtype.__name__, "scale": np.float32(0.005), "zero_point": 9}
        assert f"as {dtype.__name__} with scale 0.00499999989 and zero point 9" in str(port)
    if to == "onnx":
        graph = onnx.load(conversion.files[0]).graph
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        assert types == {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}
    else:
        assert "PRO-FP" not in conversion.summary


def test_what_has_no_one_scale_is_refused(tmp_path):
    n = Network()
    twice, also_real = n.input(1, 8), n.input(1, 8)
    n.op("Add", n.qdq(twice, 0.01), n.qdq(twice, 0.02))
    n.op("Add", n.qdq(also_real, 0.01), also_real)
    with pytest.raises(bridge.UsageError, match="cannot be honoured for 'x0', 'x1'"):
        bridge.convert(n.save(tmp_path), tmp_path, to="onnx", integer_io=True)


def test_what_is_not_quantized_stays_float_beside_the_rest(tmp_path):
    n = Network()
    n.op("Add", n.qdq(n.input(1, 8), 0.01), n.input(1, 8))
    conversion = check(n.save(tmp_path), "onnx", integer_io=True)
    assert operators(conversion)["QuantizeLinear"] == 0
    assert any("leaves 'x1', 'Add_2:0' float" in note for note in conversion.notes)


@pytest.mark.parametrize(
    ("output", "float_io", "message"), [("m.param", False, "leave it out for ncnn"), ("m.onnx", True, "not both")]
)
def test_other_uses_are_refused(tmp_path, output, float_io, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.convert(MODELS / "digits_int8.tflite", tmp_path / output, integer_io=True, float_io=float_io)
