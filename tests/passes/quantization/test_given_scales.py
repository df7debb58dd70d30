"""--quantization, with the written files run as a user's program runs them."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import bridge
from bridge.cli import main
from tests.frontends.tosa.both import reference, saved
from tests.harness import MODELS
from tests.networks import Network
from tests.passes.quantization.test_to_qdq import Net

DIGITS = MODELS / "digits_int8.tosa"
SCALES = {port.name: port.quantization for port in bridge.inspect(MODELS / "digits_int8.tflite").inputs} | {
    "probabilities": (1 / 256, -128)
}


def in_onnxruntime(file, x):
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def unsigned_network(transposes=False):
    """It takes and gives signless int8 that is really uint8."""
    net = Net()
    x = net.input("int8", 1, 6, 6, 3)
    x = net.op("TRANSPOSE", x, perms=(0, 2, 1, 3)) if transposes else x
    y = net.layer(net.rescale(x, 1, zeros=(-128, 0), input_unsigned=True), zeros=(0, -60))
    y = net.rescale(y, 1, zeros=(-60, 68), output_unsigned=True)
    graph = net.graph(net.op("TRANSPOSE", y, perms=(0, 2, 1, 3)) if transposes else y)
    graph.main.inputs[0].name, graph.main.outputs[0].name = "a=b,c", "y"
    return graph


@pytest.mark.parametrize(("quant", "steps"), [(None, 0), ("qdq", 8), ("float", 16)])
def test_float_io_takes_and_gives_real_values(tmp_path, quant, steps):
    scale, zero_point = SCALES["image"]
    image = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 1), np.int8)
    expected = (bridge.run(DIGITS, inputs=image).samples[0]["probabilities"] + 128.0) / 256
    file = bridge.convert(DIGITS, tmp_path / "m.onnx", quant=quant, float_io=True, quantization=SCALES).files[0]
    actual = in_onnxruntime(file, (image.astype(np.float32) - zero_point) * np.float32(scale))
    assert np.abs(actual - expected).max() <= steps / 256


def test_the_manifest_has_the_scales_and_real_inputs_are_quantized(tmp_path):
    image = np.random.default_rng(0).random((1, 8, 8, 1), np.float32)
    conversion = bridge.convert(DIGITS, tmp_path / "m.param", quantization=SCALES, inputs=image)
    manifest = json.loads(conversion.files[2].read_text())
    assert {x["name"]: (x["scale"], x["zero_point"]) for x in manifest["inputs"] + manifest["outputs"]} == SCALES
    assert any("were read as real values" in note for note in conversion.notes)
    assert bridge.verify(MODELS / "digits_int8.tflite", conversion.files[0]).passed


def test_lifting_starts_from_the_given_scale():
    graph = bridge.to_onnx(DIGITS, quant="qdq", quantization={"image": (0.25, -128)}).graph
    first = next(
        node for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] not in names(graph)
    )
    assert onnx.numpy_helper.to_array(names(graph)[first.input[1]]) == 0.25


def names(graph):
    return {tensor.name: tensor for tensor in graph.initializer}


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize(("quant", "steps"), [("exact", 0), ("qdq", 1)])
def test_signless_ports_that_are_unsigned(tmp_path, transposes, quant, steps):
    graph = unsigned_network(transposes)
    source, given = saved(graph, tmp_path), {"a=b,c": (0.5, 128), "y": (0.25, 68)}
    x = np.random.default_rng(0).integers(0, 256, (1, 6, 6, 3), np.uint8)
    expected = (reference(graph, [x.view(np.int8)], tmp_path)[0].view(np.uint8) - 68.0) / 4
    real = (x.astype(np.float32) - 128) / 2
    conversion = bridge.convert(source, tmp_path / "m.onnx", quant=quant, float_io=True, quantization=given)
    assert np.abs(in_onnxruntime(conversion.files[0], real) - expected).max() <= steps / 4
    assert not [note for note in conversion.notes if "--quantization" in note]
    conversion = bridge.convert(source, tmp_path / "m.param", quant=quant, quantization=given, inputs=real)
    assert [(port.dtype, port.zero_point) for port in conversion.inputs + conversion.outputs] == [
        (np.uint8, 128),
        (np.uint8, 68),
    ]


def test_another_zero_point_than_the_models_is_honoured_with_a_note(tmp_path):
    given = SCALES | {"image": (1.0, 0)}
    conversion = bridge.convert(DIGITS, tmp_path / "m.onnx", quant="qdq", float_io=True, quantization=given)
    assert "--quantization gives 'image' the zero point 0, and the model's own is -128" in conversion.notes


def test_a_stated_scale_may_be_repeated_as_inspect_prints_it():
    source, (scale, zero_point) = MODELS / "digits_int8.tflite", SCALES["image"]
    given = {"image": (float(f"{scale:.6g}"), zero_point)}
    assert bridge.to_onnx(source, verify=False, quantization=given) == bridge.to_onnx(source, verify=False)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        ("int8.tosa", {"imag": (1, 0)}, "'imag', which is no input or output; the model has 'image', 'probabilities'"),
        ("float32.tosa", {"image": (1, 0)}, "it is float32, and not quantized"),
        ("int8.tflite", {"image": (0.5, -128)}, "the source states scale"),
        ("int8.tflite", {"probabilities": (1 / 256, 0)}, "states scale 0.00390625 and zero point -128"),
        ("int8.tosa", {"image": (1, 128)}, "as int8, so its zero point .* from -128 to 127, not 128"),
        ("int8.tosa", {"image": (1, 0.5)}, "must be an integer"),
        ("int8.tosa", {"image": 0.5}, r"must be \(scale, zero_point\)"),
        ("int8.tosa", "image=1,0", "must map names"),
        *[("int8.tosa", {"image": (scale, 0)}, "the scale of") for scale in (0, -1, np.nan, np.inf, 1e-40, "1")],
    ],
)
def test_refusals(tmp_path, model, given, message):
    with pytest.raises(bridge.UsageError, match=message):
        bridge.convert(MODELS / f"digits_{model}", tmp_path / "m.onnx", quantization=given)
    assert not list(tmp_path.iterdir())


def test_ports_with_no_single_meaning_are_refused(tmp_path):
    net = Net()
    x = net.input("int8", 4)
    graph = net.graph(net.op("ADD", net.widen(x), net.widen(net.rescale(x, 1, zeros=(-128, 0), input_unsigned=True))))
    source = saved(graph, tmp_path)
    for tensor, message in ((x, "both as signed and as unsigned"), (graph.main.outputs[0], "it has 32 bits")):
        with pytest.raises(bridge.UsageError, match=message):
            bridge.to_onnx(source, quantization={tensor.name: (1, 0)})
    n = Network()
    n.op("DequantizeLinear", n.input(1, 3, dtype=np.int8), np.float32([0.1, 0.2, 0.3]))
    with pytest.raises(bridge.UsageError, match="several scales"):
        bridge.to_onnx(n.save(tmp_path), quantization={"x0": (1, 0)})


def test_the_flag(tmp_path):
    def convert(*texts):
        flags = [f"--quantization={text}" for text in texts]
        source = saved(unsigned_network(), tmp_path)
        return CliRunner().invoke(main, ["convert", str(source), "-o", f"{tmp_path}/m.onnx", "--float-io", *flags])

    assert "'a=b,c': uint8 [1, 6, 6, 3], minus 128, times 0.5" in convert("a=b,c=0.5,128", "y=1e-2,68").stdout
    assert "from 0 to 255, not -128" in convert("a=b,c=0.5,-128").stderr
    assert "given twice" in convert("y=1,0", "y=1,0").stderr
    for text in ("y=0.5", "0.5,1", "y=a,1", "y=1,0.5", "y=1,2,3"):
        assert (result := convert(text)).exit_code == 2 and "is not like" in result.stderr
