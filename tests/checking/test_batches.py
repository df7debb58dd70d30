"""A model that is compared a few layers at a time gets the figures that it gets as a whole."""

import pytest

import bridge
from bridge.checking import batches
from tests.commands.test_verify import converted, network
from tests.harness import MODELS


def figures(report):
    return [
        (x.name, x.passed, pytest.approx((x.worst, x.drift), abs=1e-5))
        for comparison in report.legs
        for x in comparison.layers
    ]


@pytest.mark.parametrize(
    ("source", "to", "options"),
    [
        ("int8.tflite", "ncnn", {"quant": "float"}),
        ("int8.tflite", "onnx", {}),
        ("float32.tosa", "ncnn", {"fp16": True}),
        ("float32.tflite", "tosa", {}),
    ],
)
def test_a_conversion(tmp_path, monkeypatch, source, to, options):
    def report():
        return bridge.convert(MODELS / f"digits_{source}", tmp_path, to=to, layers=True, samples=2, **options).report

    whole = figures(report())
    monkeypatch.setattr(batches, "BATCH_BYTES", 6000)
    assert whole == [(x.name, x.passed, (x.worst, x.drift)) for comparison in report().legs for x in comparison.layers]
    assert len(whole) > 10


def test_a_fault_is_found_in_the_same_place(tmp_path, monkeypatch):
    models = network(tmp_path)[0], converted(network(tmp_path, "weights", prefix="other_")[0], "ncnn")
    whole = bridge.verify(*models).legs[0].first_fault
    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    batched = bridge.verify(*models).legs[0].first_fault
    assert (batched.name, batched.worst) == (whole.name, whole.worst)
