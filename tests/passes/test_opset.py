"""Each older opset computes the same, or the refusal names the operator and the opset that has it."""

import shutil

import numpy as np
import onnx
import pytest

import bridge
from tests.harness import MODELS, check, operators
from tests.passes.patterns import saved


def codes(n, x, dtype=np.int32):
    return n.op("Cast", n.op("Mul", x, 20.0), to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def respelled(n, x):
    for kind in ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "ReduceSum"):
        n.op(kind, x, [-1, 1], keepdims=0)
    n.op("ReduceMax", x)
    n.op("Pad", x, [1, 0, 2, 3], 0.5, [3, 1])
    n.many("Split", 3, x, axis=2, num_outputs=3)
    n.op("Resize", x, None, np.float32([2, 1.5]), axes=[3, 2], mode="linear", antialias=0)
    n.op("Resize", x, None, None, [5, 11], axes=[2, 3])
    n.op("GridSample", x, n.weights(1, 3, 3, 2))
    n.op("GridSample", x, n.weights(1, 3, 3, 2), mode="nearest")
    n.op("DFT", n.op("Reshape", x, [4, 4, 8, 2]))
    n.op("AveragePool", x, kernel_shape=[2, 2], dilations=[1, 1])
    n.op("Cast", x, to=onnx.TensorProto.DOUBLE, saturate=1)
    n.qdq(x, 0.05)


def decomposed(n, x):
    n.op("Gelu", x)
    n.op("Gelu", x, approximate="tanh")
    n.op("Mish", x)
    n.op("GroupNormalization", x, n.weights(4), n.weights(4), num_groups=2)
    n.op("AveragePool", x, kernel_shape=[2, 3], dilations=[3, 2], pads=[1, 0, 1, 1])
    n.op("Pad", x, [0, 0, 1, 2, 0, 0, 3, 0], mode="wrap")
    n.op("CenterCropPad", x, [5, 11], axes=[2, 3])
    n.qdq(x, 0.001, 7, np.int16)
    n.op("ReduceMax", n.op("Greater", x, 1.5), [2])
    n.op("ReduceMin", n.op("Less", x, 1.5), [2])
    n.op("BitwiseNot", codes(n, x))
    n.op("BitwiseAnd", codes(n, x), np.int32(15))
    n.op("BitwiseXor", codes(n, x, np.int8), np.int8(-128))


def newer(n, x):
    n.op("Attention", x, n.op("Neg", x), x, is_causal=1)
    n.op("RMSNormalization", x, n.weights(8))
    n.op("Swish", x)


@pytest.mark.parametrize(("opset", "ir_version"), [(17, 8), (18, 8), (19, 9), (20, 9), (21, 10)])
def test_every_opset_gives_the_same_answers(tmp_path, opset, ir_version):
    source = saved(tmp_path, lambda n, x: (respelled(n, x), decomposed(n, x)))
    conversion = check(source, "onnx", opset=opset, input_range=(-2, 2))
    model = onnx.load(conversion.files[0])
    assert (model.opset_import[0].version, model.ir_version) == (opset, ir_version)
    assert f"opset {opset}" in conversion.summary
    found = operators(conversion)
    assert ["Mish" in found, "Gelu" in found, "GroupNormalization" in found] == [opset >= n for n in (18, 20, 21)]


@pytest.mark.parametrize("opset", [17, 21])
def test_a_newer_source_comes_down(tmp_path, opset):
    conversion = check(saved(tmp_path, newer, opset=24), "onnx", opset=opset)
    assert onnx.load(conversion.files[0]).opset_import[0].version == opset


def test_a_dynamic_batch_and_branches_are_kept(tmp_path):
    def pattern(n, x):
        def branch(kind):
            result = onnx.helper.make_tensor_value_info(kind, onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])
            return onnx.helper.make_graph([onnx.helper.make_node(kind, [x, n.tensor([1])], [kind])], kind, [], [result])

        is_bright = n.op("Greater", n.op("ReduceMean", n.op("Gelu", x), keepdims=0), 0.0)
        n.op("If", is_bright, then_branch=branch("ReduceMax"), else_branch=branch("ReduceMin"))

    model = onnx.load(check(saved(tmp_path, pattern, shape=("batch", 4, 8, 8)), "onnx", opset=17).files[0])
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize("name", ["digits_int8.tosa", "digits_int8.tflite"])
def test_integer_networks_stay_exact(tmp_path, name):
    shutil.copy(MODELS / name, tmp_path)
    check(tmp_path / name, "onnx", opset=17, quant="exact", exact=True)


REFUSED = {
    "BitwiseOr needs opset 18": lambda n, x: n.op("BitwiseOr", codes(n, x), np.int32(5)),
    "BitwiseAnd needs opset 18": lambda n, x: n.op("BitwiseAnd", codes(n, x), np.int32(5)),
    "Resize needs opset 18": lambda n, x: n.op("Resize", x, None, None, [1, 4, 3, 3], mode="linear", antialias=1),
    "ScatterND needs opset 18": lambda n, x: n.op("ScatterND", x, [[0]], n.weights(1, 4, 8, 8), reduction="max"),
    "Cast needs opset 19": lambda n, x: n.op("Cast", x, to=onnx.TensorProto.FLOAT8E4M3FN),
    "Resize needs opset 19": lambda n, x: n.op(
        "Resize", x, None, np.float32([1, 1, 1.3, 1.3]), coordinate_transformation_mode="half_pixel_symmetric"
    ),
    "GridSample needs opset 20": lambda n, x: n.op("GridSample", n.op("Unsqueeze", x, [0]), n.weights(1, 2, 2, 2, 3)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_opset_that_would_do(tmp_path, reason):
    source, needed = saved(tmp_path, REFUSED[reason]), int(reason[-2:])
    with pytest.raises(bridge.UnsupportedError, match=rf"at '\w+': its {reason}; use --opset {needed}"):
        bridge.convert(source, tmp_path / "old.onnx", opset=needed - 1)
    assert not (tmp_path / "old.onnx").exists()
    onnx.checker.check_model(bridge.to_onnx(source, opset=needed, verify=False), full_check=True)


@pytest.mark.parametrize(
    ("output", "opset", "message"),
    [("m.onnx", 16, "from 17 to 21"), ("m.onnx", 22, "from 17 to 21"), ("m.tosa", 17, "applies to ONNX only")],
)
def test_other_uses_are_refused(tmp_path, output, opset, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.convert(MODELS / "digits_int8.tosa", tmp_path / output, opset=opset)
