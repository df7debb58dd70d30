"""Other tools take the ONNX that bridge writes, and it still gives its answers. See docs/interoperability.md."""

import functools
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import bridge
from benchmarks import peers
from benchmarks.runtimes import in_ncnn
from bridge.checking.native import onnx as native
from bridge.tosa import reading
from tests.harness import MODELS
from tests.programs import assert_runs_on_npu, models

SAMPLES = np.load(MODELS / "digits_samples.npz")
FORMATS = ["tosa", "tflite", "mlir"]
OPSETS = [17, 21]


def in_onnxruntime(path, feeds):
    return native.run(str(path), "", False, feeds, [value.name for value in onnx.load(path).graph.output])


def through_shape_inference(path, feeds):
    """From the inputs alone, it finds the types and shapes that bridge stated."""
    stated, bare = onnx.load(path), onnx.load(path)
    del bare.graph.value_info[:]
    inferred = onnx.shape_inference.infer_shapes(bare, check_type=True, strict_mode=True, data_prop=True)
    types = {value.name: value.type for value in stated.graph.value_info}
    for value in inferred.graph.value_info:
        assert value.type == types[value.name], value.name
    assert len(inferred.graph.value_info) == sum(len(node.output) for node in bare.graph.node) - len(bare.graph.output)
    onnx.save(inferred, path.with_name("inferred.onnx"))
    return in_onnxruntime(path.with_name("inferred.onnx"), feeds)


def through_the_reference_evaluator(path, feeds):
    evaluator = ReferenceEvaluator(str(path))
    return [evaluator.run(None, feed) for feed in feeds]


def through_onnxslim(path, feeds):
    import onnxslim

    onnxslim.slim(str(path), str(path.with_name("slim.onnx")))
    return in_onnxruntime(path.with_name("slim.onnx"), feeds)


def through_openvino(path, feeds, precision="f32"):
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports to its makers
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": precision} if precision else {})
    return [list(compiled(list(feed.values())).values()) for feed in feeds]


def through_pnnx(path, feeds):
    param, batch_axes = peers.pnnx(path, list(feeds[0].values()), path.parent)
    runs = (in_ncnn(param, peers.pnnx_blobs(feed.values(), batch_axes)) for feed in feeds)
    return [[np.array(mat.numpy()) for mat in run()] for run in runs]


def through_quantize_static(path, feeds):
    class Calibration(quantization.CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    result = path.with_name("quantized.onnx")
    quantization.quantize_static(path, result, Calibration(), per_channel=True)
    graph = onnx.load(result).graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    assert layers and all(set(node.input[:2]) <= dequantized for node in layers)
    return in_onnxruntime(result, feeds)


ONNXSLIM, OPENVINO, PNNX = (
    pytest.param(tool, marks=pytest.mark.peers) for tool in (through_onnxslim, through_openvino, through_pnnx)
)
EXACT_TOOLS = [through_shape_inference, through_the_reference_evaluator, ONNXSLIM]
TOOLS = [*EXACT_TOOLS, OPENVINO]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """The ONNX file, inputs for it, and the answers that bridge has verified."""

    @functools.cache
    def convert(dtype, suffix, **options):
        folder, source = tmp_path_factory.mktemp("digits"), MODELS / f"digits_{dtype}.{suffix}"
        if suffix == "mlir":
            source = bridge.convert(source.with_suffix(".tosa"), folder / "digits.mlir", verify=False).files[0]
        conversion = bridge.convert(source, folder / "digits.onnx", **options)
        feeds = [{conversion.inputs[0].name: image} for image in SAMPLES[dtype][:10]]
        return conversion.files[0], feeds, np.array(in_onnxruntime(conversion.files[0], feeds))

    return convert


def assert_near(actual, expected, limit):
    actual = np.reshape(actual, expected.shape).astype(np.float64)
    np.testing.assert_allclose(actual, expected, 0, limit)
    np.testing.assert_array_equal(actual.argmax(-1).ravel(), SAMPLES["labels"][:10])


@pytest.mark.parametrize("tool", [*TOOLS, PNNX])
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("opset", OPSETS)
def test_a_float_network_keeps_its_answers(digits, tool, suffix, opset):
    path, feeds, answers = digits("float32", suffix, opset=opset)
    assert_near(tool(path, feeds), answers, 1e-4)


@pytest.mark.parametrize("tool", EXACT_TOOLS)
@pytest.mark.parametrize("suffix", FORMATS)
def test_an_exact_network_keeps_every_bit(digits, tool, suffix):
    path, feeds, answers = digits("int8", suffix, quant="exact")
    assert_near(tool(path, feeds), answers, 0)


@pytest.mark.peers
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("opset", OPSETS)
def test_an_exact_network_stays_within_a_quantization_step_in_openvino(digits, suffix, opset):
    path, feeds, answers = digits("int8", suffix, quant="exact", opset=opset)
    assert_near(through_openvino(path, feeds), answers, 1)


@pytest.mark.peers
@pytest.mark.parametrize("suffix", FORMATS)
def test_an_exact_network_keeps_its_digits_at_the_default_precision_of_openvino(digits, suffix):
    """That is bfloat16 on a CPU that has it, and then each layer may be a quantization step off."""
    path, feeds, _ = digits("int8", suffix, quant="exact")
    found = np.reshape(through_openvino(path, feeds, precision=None), (len(feeds), -1))
    np.testing.assert_array_equal(found.argmax(-1), SAMPLES["labels"][:10])


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("suffix", FORMATS)
def test_an_integer_network_in_floats_stays_within_a_quantization_step(digits, tool, suffix):
    path, feeds, answers = digits("int8", suffix, quant="float")
    assert_near(tool(path, feeds), answers, 1)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_qdq_network_stays_within_two_quantization_steps(digits, tool):
    path, feeds, answers = digits("int8", "tflite")
    assert_near(tool(path, feeds), answers, 2)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("opset", OPSETS)
def test_onnxruntime_quantizes_every_layer(digits, suffix, opset):
    path, feeds, answers = digits("float32", suffix, opset=opset)
    assert_near(through_quantize_static(path, feeds), answers, 0.05)


@pytest.mark.peers
@models("BRIDGE_QDQ_MODELS", "digits_float32.tflite")
def test_a_qdq_network_becomes_integer_tosa_for_vela(digits, model, tmp_path):
    if model.parent == MODELS:
        path, feeds, _ = digits("float32", "tflite", opset=21)
        through_quantize_static(path, feeds)
        model = path.with_name("quantized.onnx")
    model = bridge.convert(model, tmp_path / "integer.tosa", integer_io=True).files[0]
    operators = [op for block in reading.read(model.read_bytes()).main.walk() for op in block.operators]
    assert not [op.kind for op in operators if any(tensor.dtype.is_float for tensor in op.outputs)]
    assert_runs_on_npu(model, "ethos-u85")
