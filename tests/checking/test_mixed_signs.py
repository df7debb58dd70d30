"""onnxruntime saturates these on x86 without VNNI, and a right conversion must pass there too."""

import numpy as np
import onnx
import pytest

from tests.harness import check
from tests.networks import Network


@pytest.mark.parametrize(("data", "weights"), [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize(
    "kind", ["MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "com.microsoft.QGemm"]
)
def test_data_and_weights_of_different_signs(tmp_path, kind, data, weights):
    n = Network()
    x_shape, w_shape = ((1, 16, 5, 5), (8, 16, 3, 3)) if "Conv" in kind else ((5, 64), (64, 8))
    x, w = n.op("Transpose", n.input(*x_shape[::-1], dtype=data)), n.integers(*w_shape, dtype=weights)
    x_zero, w_zero = (dtype(131 if dtype == np.uint8 else 3) for dtype in (data, weights))
    if "Integer" in kind:
        y = n.op("Add", n.op(kind, x, w), n.op(kind, x, w, x_zero, w_zero))
    else:
        bias = [None] if "QGemm" in kind else []
        y = n.op(kind, x, 0.01, x_zero, w, 0.01, w_zero, *bias, 0.2, x_zero)
    model = n.model(n.op("Cast", y, to=onnx.TensorProto.FLOAT))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    del model.graph.value_info[:]
    onnx.save(model, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", "tosa", exact="Integer" in kind)
