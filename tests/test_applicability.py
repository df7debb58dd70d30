"""An option is honoured or refused, and never ignored."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import bridge
from bridge.cli import main
from tests.frontends.tosa.both import saved
from tests.harness import MODELS, check
from tests.networks import Network
from tests.tosa.graphs import Sketch

FLOAT, INT8, SAMPLES = MODELS / "digits_float32.tflite", MODELS / "digits_int8.tosa", MODELS / "digits_samples.npz"


@pytest.mark.parametrize(
    "option",
    [
        {"inputs": np.zeros((1, 8, 8, 1))},
        {"samples": 2},
        {"seed": 1},
        {"input_range": (0, 1)},
        {"atol": 0},
        {"rtol": 0.1},
        {"timeout": 5},
        {"layers": True},
        {"require_complete": True},
        {"report": "page.html"},
        {"keep_failed": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_of_verification_need_it(tmp_path, option):
    flag = "--" + next(iter(option)).replace("_", "-")
    with pytest.raises(bridge.UsageError, match=f"no use for {flag}; leave out that or --no-verify"):
        bridge.convert(FLOAT, tmp_path, to="onnx", verify=False, **option)


@pytest.mark.parametrize("option", [{"samples": 2}, {"seed": 1}, {"input_range": (0, 1)}], ids=str)
@pytest.mark.parametrize("command", [bridge.run, bridge.to_onnx, lambda model, **o: bridge.verify(model, model, **o)])
def test_options_for_generated_inputs_do_not_go_with_given_ones(command, option):
    with pytest.raises(bridge.UsageError, match=r"--inputs.*leave out"):
        command(INT8, inputs=SAMPLES, **option)


def test_a_flag_counts_even_with_its_default_value():
    result = CliRunner().invoke(main, ["run", str(INT8), "--inputs", str(SAMPLES), "--samples", "1"])
    assert result.exit_code == 2 and "no use for --samples" in result.stderr


def test_a_range_goes_with_pictures(tmp_path):
    Image.new("L", (8, 8), 200).save(picture := tmp_path / "grey.png")
    for inputs in (picture, tmp_path, {"image": picture}):
        assert any("from -1 to 1" in note for note in bridge.run(FLOAT, inputs=inputs, input_range=(-1, 1)).notes)


@pytest.mark.parametrize(
    ("source", "to", "option", "cause"),
    [
        (
            INT8,
            "onnx",
            {"float_io": True},
            "'image' is int8, and the source states no single scale.*--quantization image=",
        ),
        (FLOAT, "onnx", {"integer_io": True}, "does not quantize 'image', 'probabilities'"),
        (FLOAT, "tosa", {"integer_io": True}, "does not quantize 'image', 'probabilities'"),
    ],
)
def test_an_option_that_the_model_cannot_meet_is_refused(tmp_path, source, to, option, cause):
    with pytest.raises(bridge.UsageError, match=f"cannot be honoured.*{cause}.*leave out"):
        bridge.convert(source, tmp_path, to=to, **option)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "option"),
    [(FLOAT, {"float_io": True}), (INT8, {"integer_io": True}), (FLOAT, {"opset": 21})]
    + [(MODELS / "digits_float32.tosa", {"quant": mode}) for mode in ("exact", "qdq", "float")],
)
def test_a_wish_that_is_already_true_is_honoured(source, option):
    assert bridge.to_onnx(source, verify=False, **option) == bridge.to_onnx(source, verify=False)


@pytest.mark.parametrize("to", ["onnx", "ncnn"])
def test_integer_tosa_is_lifted_only_on_request(tmp_path, to):
    written = {}
    for quant in (None, "exact", "qdq"):
        conversion = bridge.convert(INT8, tmp_path, to=to, quant=quant, verify=quant == "qdq")
        written[quant] = conversion.files[0].read_bytes()
    assert written[None] == written["exact"] != written["qdq"]
    assert any("each QDQ operator may be 1 quantization step" in note for note in conversion.notes)


def test_float_io_leaves_indices_and_plain_numbers(tmp_path):
    n = Network()
    x = n.op("DequantizeLinear", n.input(1, 80, dtype=np.int8), 0.1)
    n.op("ArgMax", n.op("Add", x, n.op("Cast", n.input(1, 80, dtype=np.uint8), to=1)), axis=1)
    graph = bridge.to_onnx(n.save(tmp_path), float_io=True).graph
    types = [onnx.TensorProto.DataType.Name(x.type.tensor_type.elem_type) for x in (*graph.input, *graph.output)]
    assert types == ["FLOAT", "UINT8", "INT64"]


def test_float_io_does_not_stop_half_way(tmp_path):
    n = Network()
    x = n.op("DequantizeLinear", n.input(1, 3, dtype=np.int8), 0.1)
    n.op("QuantizeLinear", x, np.float32([0.1, 0.2, 0.3]))
    with pytest.raises(bridge.UsageError, match="'QuantizeLinear_1:0' is uint8"):
        bridge.to_onnx(n.save(tmp_path), float_io=True)


@pytest.mark.parametrize("quant", ["qdq", "float"])
def test_dynamic_quantization_has_only_its_own_form(tmp_path, quant):
    n = Network()
    codes, scale, zero = n.many("DynamicQuantizeLinear", 3, n.input(2, 8))
    n.op("Mul", n.op("Cast", n.op("MatMulInteger", codes, n.integers(8, 4, dtype=np.uint8), zero), to=1), scale)
    with pytest.raises(bridge.UsageError, match=r"DynamicQuantizeLinear.*leave out --quant"):
        bridge.to_onnx(n.save(tmp_path), quant=quant)
    check(n.save(tmp_path), "onnx")


def test_an_image_turns_channels_first_even_where_that_costs_a_transpose(tmp_path):
    n = Network()
    x = n.input("batch", 5, 6, 3)
    y = n.op(
        "Transpose", n.op("Conv", n.op("Transpose", x, perm=[0, 3, 1, 2]), n.weights(2, 3, 1, 1)), perm=[0, 2, 3, 1]
    )
    outputs = n.op("Flatten", x), y, n.op("Flatten", y), n.op("Transpose", x, perm=[0, 2, 1, 3])
    conversion = check(n.save(tmp_path, *outputs), "onnx", layout="nchw")
    graph = onnx.load(conversion.files[0]).graph
    assert [x.dim_param or x.dim_value for x in graph.input[0].type.tensor_type.shape.dim] == ["batch", 3, 5, 6]
    assert [port.encoded_shape[1:] for port in conversion.outputs] == [(90,), (2, 5, 6), (60,), (3, 6, 5)]


def test_a_layout_is_refused_where_nothing_shows_the_channels(tmp_path):
    s = Sketch()
    s.op("ABS", s.input("fp32", 1, 5, 6, 3))
    with pytest.raises(bridge.UsageError, match=r"--layout nchw cannot be honoured.*leave out --layout"):
        bridge.to_onnx(saved(s.graph(), tmp_path), layout="nchw")


def test_a_tensor_that_is_no_picture_keeps_its_layout_with_a_note(tmp_path):
    s = Sketch()
    s.op("ABS", s.input("fp32", 1, 3, 12, 12))
    conversion = bridge.convert(saved(s.graph(), tmp_path), tmp_path, to="onnx", layout="nchw", verify=False)
    assert conversion.inputs[0].perm is None and "--layout nchw leaves" in conversion.notes[0]


@pytest.mark.parametrize("to", ["onnx", "tosa"])
def test_a_model_that_has_its_channels_first_keeps_them(tmp_path, to):
    n = Network()
    n.op("Conv", n.op("Abs", n.input(1, 3, 5, 6)), n.weights(2, 3, 1, 1))
    source = bridge.convert(n.save(tmp_path), tmp_path, to=to, verify=False).files[0]
    conversion = bridge.convert(source, tmp_path / "first.onnx", layout="nchw", verify=False)
    assert [port.encoded_shape for port in conversion.inputs + conversion.outputs] == [(1, 3, 5, 6), (1, 2, 5, 6)]
    assert conversion.notes == []


def test_options_for_reading_hold_for_ncnn_files_too(tmp_path):
    param, _, manifest = bridge.convert(FLOAT, tmp_path, to="ncnn", verify=False).files
    for command in (bridge.inspect, bridge.run, lambda model, **options: bridge.verify(model, model, **options)):
        with pytest.raises(bridge.UsageError, match=r"cannot be \[2, 8, 8, 1\]"):
            command(param, input_shapes=[(2, 8, 8, 1)])
    assert bridge.inspect(param, input_shapes=[(1, 8, 8, 1)]).inputs[0].shape == (1, 8, 8, 1)
    with pytest.raises(bridge.UsageError, match="leave out --from"):
        bridge.inspect(param, source_format="onnx")
    manifest.unlink()
    lines = param.read_text().splitlines()
    param.write_text("\n".join([*lines[:2], "Input in0 0 1 in0", *lines[3:]]))
    assert bridge.inspect(param, input_shapes=[(1, 8, 8)]).inputs[0].shape == (1, 8, 8)
