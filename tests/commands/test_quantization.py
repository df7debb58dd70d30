"""`run` and `verify` give a TOSA model its scales, as `convert` does."""

import numpy as np
import pytest

import bridge
from tests.harness import MODELS

DIGITS = MODELS / "digits_int8.tosa"
SCALES = {"image": (0.00392157, -128), "probabilities": (0.00390625, -128)}


def test_verify_compares_tosa_with_a_float_interface(tmp_path):
    real = bridge.convert(DIGITS, tmp_path / "m.onnx", float_io=True, quantization=SCALES, verify=False).files[0]
    assert bridge.verify(DIGITS, real, quantization=SCALES).passed
    assert bridge.verify(DIGITS, real, quantization=SCALES | {"probabilities": (0.005, -128)}).differs


def test_run_takes_real_values():
    quantized = np.load(MODELS / "digits_samples.npz")["int8"][0]
    real = (quantized.astype(np.float32) + 128) * np.float32(SCALES["image"][0])
    actual = bridge.run(DIGITS, inputs=[real], quantization=SCALES).samples
    np.testing.assert_equal(actual, bridge.run(DIGITS, inputs=[quantized]).samples)


def test_a_format_with_scales_of_its_own_refuses_the_option():
    with pytest.raises(bridge.UsageError, match="TOSA and MLIR"):
        bridge.run(MODELS / "digits_int8.tflite", quantization=SCALES)
