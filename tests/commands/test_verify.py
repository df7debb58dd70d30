"""`bridge.verify` on models that it knows nothing about: right ones pass, and planted faults are found."""

import numpy as np
import onnx
import pytest

import bridge
from bridge.formats import TARGETS
from tests.checking.pairs import verified
from tests.harness import MODELS
from tests.networks import Network


def network(folder, fault=None, *, quantized=True, prefix=""):
    """Four convolutions with two outputs. The fault is in the second one, whose tensors are returned too."""
    n = Network()

    def layer(x, fault=None, scale=0.04):
        kernel = n.integers(8, 8, 3, 3)
        kernel[2:4, :4] *= -1 if fault == "weights" else 1
        start, pads = len(n.nodes), [2, 1, 0, 1] if fault == "padding" else [1] * 4
        real = n.op("DequantizeLinear", kernel, 0.002) if quantized else kernel * np.float32(0.002)
        y = n.op("Clip", n.op("Conv", x, real, n.weights(8), pads=pads), -99.0 if fault == "activation" else 0.0, 99.0)
        if quantized:
            y = n.op("QuantizeLinear", y, scale, np.int8(-17 if fault == "zero point" else -20))
            y = n.op("DequantizeLinear", y, scale, np.int8(-20))
        return y, [name for node in n.nodes[start:] for name in node.output]

    x = n.input(1, 8, 12, 10)
    middle, suspects = layer(layer(n.qdq(x, 0.008) if quantized else x)[0], fault)
    ends = [layer(middle)[0] for _ in range(2)]
    ends = [n.op("Identity", y) for y in (ends[::-1] if fault == "outputs" else ends)]
    model = onnx.compose.add_prefix(n.model(*ends), prefix)
    onnx.save(model, path := folder / f"{prefix}{fault}.onnx")
    return path, ends if fault == "outputs" else suspects


def converted(source, to, **options):
    output = source.with_name(f"{source.stem}.out{TARGETS[to].suffixes[0]}")
    return bridge.convert(source, output, verify=False, **options).files[0]


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa", "mlir"])
@pytest.mark.parametrize("fault", ["weights", "padding", "zero point", "activation", "outputs"])
def test_a_fault_in_a_quantized_model_is_caught_and_located(tmp_path, fault, to):
    faulty, suspects = network(tmp_path, fault)
    report = bridge.verify(network(tmp_path)[0], converted(faulty, to))
    assert not report.passed
    located = report.legs[0].first_fault
    # ncnn holds quantized values without their zero point, so a wrong one only shows in the layer that reads them.
    assert (located.parents[0] if (fault, to) == ("zero point", "ncnn") else located.name) in suspects, report
    assert ("is in the place of" in str(report)) == (fault == "outputs")


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("fault", ["weights", "activation"])
def test_tensors_with_other_names_are_matched_by_value(tmp_path, fault, quantized):
    faulty, suspects = network(tmp_path, fault, quantized=quantized, prefix="other_")
    report = bridge.verify(network(tmp_path, quantized=quantized)[0], converted(faulty, "ncnn"))
    located = report.legs[0].first_fault
    assert {located.name, *located.parents} & set(suspects), report
    assert located.parents_drift < located.size


@pytest.mark.parametrize(
    ("source", "to", "quant"),
    [("tflite", "onnx", "qdq"), ("tflite", "ncnn", "float"), ("tosa", "ncnn", "float"), ("tosa", "mlir", "exact")],
)
def test_rounding_drift_raises_no_alarm(tmp_path, source, to, quant):
    model = MODELS / f"digits_int8.{source}"
    result = bridge.convert(model, tmp_path, to=to, quant=quant, verify=False).files[0]
    report = bridge.verify(result, model, layers=True, samples=4)
    assert report.passed, f"{report}\n{report.tables(layers=True)}"
    assert len(report.legs[0].layers) >= 6


def test_layouts_and_real_values_are_told_from_the_interfaces(tmp_path):
    model = MODELS / "digits_int8.tflite"
    assert bridge.verify(
        model, bridge.convert(model, tmp_path / "a.onnx", layout="nchw", float_io=True).files[0]
    ).passed


def image_model(folder, shape, channels_last):
    n = Network()
    x = n.input(*(shape[axis] for axis in ((0, 2, 3, 1) if channels_last else range(4))))
    y = n.op("Conv", n.op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x, n.weights(5, shape[1], 1, 1))
    n.op("Transpose", y, perm=[0, 2, 3, 1]) if channels_last else y
    return n.save(folder).rename(folder / f"{channels_last}.onnx")


@pytest.mark.parametrize("shape", [(1, 3, 6, 7), (1, 4, 4, 4)])
def test_a_bare_ncnn_model_takes_its_shapes_from_the_other(tmp_path, shape):
    last, first = (image_model(tmp_path, shape, channels_last) for channels_last in (True, False))
    param, _, manifest = bridge.convert(first, tmp_path / "bare.ncnn.param", verify=False).files
    manifest.unlink()
    lines = param.read_text().splitlines()
    param.write_text("\r\n".join([*lines[:2], "Input in0 0 1 in0", *lines[3:]]), "utf-8")
    assert bridge.verify(first, param).passed
    for other in (first, param):
        if len(set(shape[1:])) == 1:
            with pytest.raises(bridge.BridgeError, match="--layout"):
                bridge.verify(last, other)
            assert not bridge.verify(last, other, layout="same").passed
        assert bridge.verify(last, other, layout="nchw" if len(set(shape[1:])) == 1 else None).passed


def test_the_smallest_tolerance_is_one(tmp_path):
    model = MODELS / "digits_float32.tosa"
    half = bridge.convert(model, tmp_path, to="ncnn", fp16=True, verify=False).files[0]
    (output,) = bridge.verify(model, half).legs[0].outputs
    assert (output.top1, round(output.cosine, 4)) == (1, 1)
    assert bridge.verify(model, half, atol=output.worst).passed
    assert not bridge.verify(model, half, atol=output.worst * 0.9).passed


def test_models_with_other_inputs_are_not_compared(tmp_path):
    with pytest.raises(bridge.BridgeError, match="different inputs"):
        bridge.verify(MODELS / "digits_float32.tosa", network(tmp_path)[0])


def classes(n, wrong):
    n.op("Cast", n.op("ArgMin" if wrong else "ArgMax", n.input(50, 3), axis=1), to=onnx.TensorProto.UINT8)


def mask(n, wrong):
    n.op("Cast", n.op("Greater", n.input(200), 0.8 if wrong else 0.0), to=onnx.TensorProto.UINT8)


def float_layers(n, wrong):
    x = n.input(4, 8)
    for _ in range(3):
        x = n.op("MatMul", x, n.weights(8, 8))
    n.op("QuantizeLinear", n.op("Add", x, 1.0 if wrong else 0.5), 0.1, np.int8(0))


@pytest.mark.parametrize("build", [classes, mask, float_layers])
def test_only_rounding_earns_an_error_bound(tmp_path, build):
    for wrong in (False, True):
        build(n := Network(), wrong)
        n.save(tmp_path).rename(tmp_path / f"{wrong}.onnx")
    assert not bridge.verify(tmp_path / "False.onnx", tmp_path / "True.onnx").passed


def test_an_output_that_one_model_lacks_is_not_called_verified(tmp_path):
    source, _ = network(tmp_path)
    report = bridge.verify(source, converted(source, "onnx", outputs=[bridge.inspect(source).outputs[0].name]))
    assert report.verdict.startswith("partly checked")


@pytest.mark.parametrize(("shift", "passes"), [(0.0, True), (1.0, False)])
def test_another_way_to_round_ties_passes_and_a_whole_step_does_not(tmp_path, shift, passes):
    """Every value is a tie. One model rounds it to even, and the other upward."""
    for name, offset in (("even", 0.5), ("up", 0.501 + shift)):
        n = Network()
        real = n.op("DequantizeLinear", n.input(4096, dtype=np.int8), 1.0, np.int8(0))
        n.op("QuantizeLinear", n.op("Add", real, offset), 1.0, np.int8(0))
        n.save(tmp_path).rename(tmp_path / f"{name}.onnx")
    report = bridge.verify(tmp_path / "even.onnx", tmp_path / "up.onnx")
    assert report.legs[0].outputs[0].mean == pytest.approx(0.5 + shift, abs=0.05)
    assert report.passed == passes


@pytest.mark.parametrize("shape", [("n", 3, "h", "w"), (1, "c", "h", "w"), (1, 3, 3, 3)])
def test_a_real_mismatch_is_no_question_of_layout(tmp_path, shape):
    report = verified(tmp_path, lambda n, wrong: n.op("Sin" if wrong else "Cos", n.input(*shape)))
    assert report.verdict == "the outputs differ"


def test_every_output_of_an_ncnn_file_is_read(tmp_path):
    for name, factor in (("a", 2), ("b", 3)):
        layers = (
            "Input x 0 1 in0 0=4",
            "Split s 1 2 in0 p q",
            "ReLU r 1 1 p out0",
            f"Dropout d 1 1 q cache 0={factor}.0",
        )
        (tmp_path / f"{name}.param").write_text("\n".join(["7767517", "4 5", *layers]))
        (tmp_path / f"{name}.bin").touch()
    assert "output 'cache' off" in str(bridge.verify(tmp_path / "a.param", tmp_path / "b.param"))
    (n := Network()).op("Relu", n.input(4))
    assert "only one of them has the outputs 'cache'" in str(bridge.verify(n.save(tmp_path), tmp_path / "a.param"))
