"""Sources of an opset that onnxruntime does not run."""

import contextlib

import numpy as np
import onnx
import pytest

import bridge
from tests.harness import check
from tests.networks import Network


@pytest.fixture
def older_runtime(monkeypatch):
    monkeypatch.setattr("bridge.frontends.onnx.opsets._runs", lambda opset: opset <= 22)


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_the_newest_opset_converts(tmp_path, to):
    n = Network(onnx.defs.onnx_opset_version())
    n.op("Gemm", n.op("Reshape", n.op("Relu", n.input(1, 2, 4)), [1, 8]), n.weights(8, 3))
    check(n.save(tmp_path), to)


def test_operators_that_only_gained_types_are_written_in_the_older_opset(tmp_path, older_runtime):
    n = Network(25)
    n.op("Transpose", n.op("Pad", n.op("Reshape", n.op("Relu", n.input(8)), [2, 4]), [0, 1, 0, 1]))
    conversion = check(n.save(tmp_path), "onnx", exact=True)
    assert onnx.load(conversion.files[0]).opset_import[0].version == 22
    assert any("ran as those of opset 22" in note for note in conversion.notes)


@pytest.mark.parametrize(
    "build",
    [
        lambda n, x: n.op("Swish", x),
        lambda n, x: n.op("DequantizeLinear", n.input(8, dtype=np.int8), 0.5, output_dtype=onnx.TensorProto.FLOAT16),
    ],
)
def test_what_the_older_opset_lacks_is_refused(tmp_path, older_runtime, build):
    n = Network(24)
    build(n, n.input(8))
    with pytest.raises(bridge.UnsupportedError, match=r"needs opset 24.*runs up to 22; upgrade onnxruntime"):
        check(n.save(tmp_path), "onnx")


def averaging_scatter(opset, kind, folder):
    n = Network(opset)
    n.op(kind, n.input(4), np.int64([[1], [1]] if kind == "ScatterND" else [1, 1]), n.input(2), reduction="mean")
    return n.save(folder)


@pytest.mark.parametrize("kind", ["ScatterElements", "ScatterND"])
def test_a_scatter_that_averages_is_invalid_only_before_opset_29(tmp_path, kind):
    newest = onnx.defs.onnx_opset_version()
    for opset in (18, newest):
        with pytest.raises(
            bridge.UnsupportedError if opset >= 29 else bridge.InvalidModelError, match=r"mean|averages"
        ):
            bridge.to_onnx(averaging_scatter(opset, kind, tmp_path), verify=False)


def test_a_normalization_with_a_later_meaning_is_refused(tmp_path, older_runtime):
    """Opset 29 gave it an epsilon, and another formula for the variance."""
    n = Network(newest := onnx.defs.onnx_opset_version())
    n.op("MeanVarianceNormalization", n.input(2, 3, 4, 4))
    with pytest.raises(bridge.UnsupportedError, match="needs opset 29") if newest >= 29 else contextlib.nullcontext():
        check(n.save(tmp_path), "onnx")
