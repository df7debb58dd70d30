"""Which layers stay in fp32, and for which release a file is. tests/devices runs such files on the devices."""

import json

import numpy as np
import pytest

import bridge
from tests.devices import models
from tests.harness import MODELS, check, operators
from tests.networks import Network


def in_fp32(conversion, *kinds):
    lines = [line.split() for line in conversion.files[0].read_text("utf-8").splitlines()[2:]]
    return ["31=87" in words for words in lines if words[0] in kinds]


@pytest.mark.parametrize("build", models.MODELS)
def test_the_models_for_devices_are_right_here(tmp_path, build):
    inputs = build(n := Network())
    conversion = check(n.save(tmp_path), "ncnn", inputs=inputs)
    assert not any("ruins" in note for note in conversion.notes)


@pytest.mark.parametrize("build", [models.classifier, models.token_ids, models.attention_masks])
def test_the_products_of_a_float_network_keep_half_precision(tmp_path, build):
    build(n := Network())
    conversion = bridge.convert(n.save(tmp_path), tmp_path, to="ncnn", verify=False)
    assert set(in_fp32(conversion, "Gemm", "InnerProduct")) == {False}
    assert all(in_fp32(conversion, "GridSample", "Reduction", "SDPA", "Softmax"))


def test_tiny_weights_stay_in_fp32_beside_a_fused_activation(tmp_path):
    n = Network()
    n.op("Clip", n.op("Conv", n.input(1, 4, 5, 5), n.weights(4, 4, 3, 3) * np.float32(1e-7)), 0.0, 6.0)
    assert in_fp32(bridge.convert(n.save(tmp_path), tmp_path, to="ncnn", verify=False), "Convolution") == [True]


def test_a_plain_network_has_no_mask_and_its_half_precision_error_is_reported(tmp_path):
    conversion = bridge.convert(MODELS / "digits_float32.tflite", tmp_path, to="ncnn", input_range=(0, 1))
    assert "31=" not in conversion.files[0].read_text()
    (output,) = conversion.report.half_precision.outputs
    assert 1e-6 < output.size < 0.02 and "in half precision" in str(conversion)


def test_layers_that_overflow_are_protected_and_no_others(tmp_path):
    n = Network()
    x = n.input(4, 16)
    for scale in (1, 1000, 1e-3, 1):
        x = n.op("Relu", n.op("MatMul", x, n.weights(16, 16) * np.float32(scale)))
    assert in_fp32(check(n.save(tmp_path), "ncnn", input_range=(0, 1)), "Gemm") == [False] * 4
    conversion = check(n.save(tmp_path), "ncnn")
    assert in_fp32(conversion, "Gemm") == [False, True, True, False]
    assert operators(conversion)["DeepCopy"] == 1 and "would overflow" in conversion.notes[-1]
    text = conversion.files[0].read_text("utf-8")
    assert conversion.summary == f"{len(text.splitlines()) - 2} layers, {text.count('31=87')} in fp32 on the CPU"


def test_a_network_that_half_precision_ruins_stays_in_fp32(tmp_path):
    n = Network()
    far = n.op("MatMul", n.op("Add", n.op("Sin", n.input(4, 16)), 9000.0), np.eye(16, dtype=np.float32))
    n.op("Sub", far, 9000.0)
    conversion = bridge.convert(n.save(tmp_path), tmp_path, to="ncnn")
    assert all(in_fp32(conversion, "Gemm", "BinaryOp")) and "ruins" in conversion.notes[-1]


@pytest.mark.parametrize(
    ("version", "oldest"), [(None, "20260114"), ("1.0.20260114", "20260114"), (20250916, "20240820")]
)
def test_a_newer_layer_is_named_or_left_out(tmp_path, version, oldest):
    inputs = models.attention_masks(n := Network())
    conversion = check(n.save(tmp_path), "ncnn", ncnn_version=version, inputs=inputs)
    assert json.loads(conversion.files[2].read_text())["oldest_ncnn"] == oldest
    is_new = oldest == "20260114"
    assert ("SDPA" in operators(conversion), "needs ncnn 20260114" in "".join(conversion.notes)) == (is_new, is_new)


@pytest.mark.parametrize("version", ["20231027", "newest", "2024"])
def test_a_release_that_is_too_old_or_none_is_refused(tmp_path, version):
    with pytest.raises(bridge.UsageError, match="20240820 or later"):
        bridge.convert(MODELS / "digits_int8.tosa", tmp_path, to="ncnn", ncnn_version=version)


def test_verify_shows_that_a_file_without_the_masks_fails_in_half_precision(tmp_path):
    models.attention_masks(n := Network())
    param = bridge.convert(source := n.save(tmp_path), tmp_path, to="ncnn").files[0]
    assert not any(output.problem for output in bridge.verify(source, param).half_precision.outputs)
    param.write_text(param.read_text().replace(" 31=87", ""))
    assert "NaN or infinity" in str(bridge.verify(source, param).half_precision)
