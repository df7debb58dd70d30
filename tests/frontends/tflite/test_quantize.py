"""QUANTIZE and DEQUANTIZE, the QDQ form, and the options that change a quantized model's interface."""

import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import bridge
from tests.frontends.tflite import families
from tests.frontends.tflite.building import QUANTIZED, Graph, activation, options
from tests.harness import MODELS, check, operators

PAIRS = [(a, b) for a in QUANTIZED for b in QUANTIZED if (a, b) != ("int16", "uint8")]
PAIRS += [("int16", "int32"), ("int32", "int8"), ("int32", "int16")]


@pytest.fixture
def digits(tmp_path):
    return tmp_path / shutil.copy(MODELS / "digits_int8.tflite", tmp_path)


@pytest.mark.parametrize("quant", ["exact", "qdq"])
def test_every_pair_of_types(tmp_path, quant):
    g = Graph()
    for source, target in PAIRS:
        x = g.input([600], source, g.scale(source) or (np.float32(0.004), 0))
        for factor in (0.5, 1, 2, 8, 3.7):
            g.op("QUANTIZE", [x], dtype=target, q=(x.q[0] * factor, (g.scale(target) or (0, 0))[1]))
    # Sixteenths, so that a scale of an eighth meets ties.
    x = g.op("DEQUANTIZE", [g.input([3, 50, 4], "int8", (1 / 16, 0))], dtype="float32")
    for target in (*QUANTIZED, "int4", "uint4"):
        zero = 0 if target == "int16" else 5
        for q in [(1 / 8, zero), (0.013, zero), *[([0.1, 0.125, 0.02, 1], zero, 2)] * (target in QUANTIZED)]:
            codes = g.op("QUANTIZE", [x], dtype=target, q=q, shape=[3, 50, 4])
            if target != "int16" or not q[2:]:  # LiteRT has no way back from there
                g.op("DEQUANTIZE", [codes], dtype="float32")
    check(g.save(tmp_path), "onnx", quant=quant, exact=quant == "exact")


def test_constants_of_every_width(tmp_path):
    g = Graph()
    x = g.input([3, 5])
    stored = [g.weights([3, 5], "float16"), g.weights([3, 5], "uint8"), g.weights([3, 5], "int8", axis=1)]
    for dtype, low, high in [("int4", -8, 8), ("uint4", 0, 16), ("int2", -2, 2)]:
        stored += [g.constant(g.rng.integers(low, high, (3, 5)), dtype, q) for q in [(0.3, 1), ([1, 2, 3], 0, 0)]]
    for codes in stored:
        g.op("ADD", [x, g.op("DEQUANTIZE", [codes], dtype="float32")], activation("Add"))
    assert operators(check(g.save(tmp_path), "onnx", exact=True)).keys() == {"Add"}


def _fused(path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(path.with_name("fused.onnx"))
    settings.add_session_config_entry("session.qdqisint8allowed", "1")
    onnxruntime.InferenceSession(path, settings)
    return Counter(node.op_type for node in onnx.load(settings.optimized_model_filepath).graph.node)


def test_onnxruntime_fuses_the_pairs(digits):
    conversion = check(digits, "onnx")
    written, fused = operators(conversion), _fused(conversion.files[0])
    assert fused["QLinearConv"] == written["Conv"] > 0
    assert fused["QLinearAdd"] == written["Add"] > 0


def test_nothing_is_inside_a_pair(tmp_path):
    g = Graph()
    x, w = g.input([1, 6, 6, 3], "int8"), g.weights([4, 3, 3, 3], "int8", axis=0)
    y = g.rescaled("CONV_2D", [x, w, g.bias(x, w, 4)], activation("Conv2D", "RELU6", strideW=1, strideH=1))
    y = g.op("MAX_POOL_2D", [y], activation("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2))
    y = g.op("PAD", [y, [[0, 0], [1, 0], [0, 1], [0, 0]]])
    g.rescaled("FULLY_CONNECTED", [y, g.weights([5, 64], "int8")], activation("FullyConnected"))
    file = check(g.save(tmp_path), "onnx").files[0]
    nodes = onnx.load(file).graph.node
    codes = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    assert {node.op_type for node in nodes if codes & set(node.input)} == {"DequantizeLinear"}
    assert _fused(file).keys() >= {"QLinearConv", "QGemm"}


def test_a_reshape_after_dequantize_loads_in_onnxruntime(tmp_path):
    g = Graph()
    x = g.op("DEQUANTIZE", [g.rescaled("RELU", [g.input([2, 6], "int8")])], dtype="float32")
    g.op("EXP", [g.op("RESHAPE", [x, [3, 4]])])
    for quant in ("qdq", "exact"):
        assert onnxruntime.InferenceSession(check(g.save(tmp_path), "onnx", quant=quant).files[0])


@pytest.mark.parametrize("quant", ["exact", "qdq", "float"])
def test_float_io(digits, quant):
    conversion = check(digits, "onnx", quant=quant, float_io=True)
    session = onnxruntime.InferenceSession(conversion.files[0])
    (given,), (result,) = session.get_inputs(), session.get_outputs()
    assert given.type == result.type == "tensor(float)"
    image = np.random.default_rng(0).random([size or 1 for size in conversion.inputs[0].shape], np.float32)
    assert session.run(None, {given.name: image})[0].sum() == pytest.approx(1, abs=0.03)


def test_float_io_on_an_input_that_is_an_output(tmp_path):
    g = Graph()
    x = g.input([4, 4], "uint8")
    g.outputs = [x, g.op("TRANSPOSE", [x, [1, 0]])]
    check(g.save(tmp_path), "onnx", float_io=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_channels_first_needs_no_transpose(tmp_path, dtype):
    g = Graph()
    families.convolutions(g, dtype)
    conversion = check(g.save(tmp_path), "onnx", layout="nchw")
    assert "Transpose" not in operators(conversion)
    assert onnxruntime.InferenceSession(conversion.files[0]).get_inputs()[0].shape == [2, 4, 13, 10]


@pytest.mark.parametrize("option", [{"layout": "nchw"}, {"float_io": True}])
def test_interface_options_are_for_onnx(digits, option):
    with pytest.raises(bridge.BridgeError, match="applies to ONNX only"):
        bridge.convert(digits, digits.parent, to="tosa", **option)


def test_a_division_that_litert_gets_wrong_is_not_held_to_it(tmp_path):
    g = Graph()
    g.op("DIV", [g.input([64], "uint8", (0.1, 128)), g.constant(250, "uint8", (0.1, 0))], options("Div"), q=(0.05, 128))
    conversion = bridge.convert(g.save(tmp_path), tmp_path, to="onnx")
    assert conversion.report.legs[0].passed is None
    x = np.arange(96, 160, dtype=np.uint8)
    (y,) = onnxruntime.InferenceSession(conversion.files[0]).run(None, {"t0": x})
    assert np.array_equal(y, np.rint((x - 128.0) / 250 / 0.05) + 128)


def test_a_search_after_an_exact_resize_needs_no_transpose(tmp_path):
    g = Graph()
    y = g.op("RESIZE_BILINEAR", [g.input([1, 4, 4, 3], "uint8"), [8, 8]], options("ResizeBilinear"))
    y = g.op("RESIZE_BILINEAR", [y, [21, 21]], options("ResizeBilinear"))
    g.op("ARG_MAX", [y, 3], options("ArgMax", outputType=4), dtype="int64")
    assert operators(check(g.save(tmp_path), "onnx", quant="exact", exact=True))["Transpose"] == 1  # of the input
