"""Limits follow the values: each has a fault that it must catch, and a right model that it must pass."""

import numpy as np
import pytest

import bridge
from bridge.checking.tolerance import local_largest, without_masks
from tests.checking.pairs import both, verified
from tests.harness import check
from tests.networks import Network


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (20, 1)])
def test_scores_beside_boxes_are_held_to_their_own_scale(tmp_path, shape):
    def build(n, wrong):
        boxes = n.op("Mul", n.op("Sigmoid", n.input(shape[0], 4, shape[1])), 640.0)
        scores = n.op("Mul", n.op("Sigmoid", n.input(shape[0], 2, shape[1])), 0.04 if wrong else 0.02)
        n.op("Concat", boxes, scores, axis=1)

    assert not verified(tmp_path, build).passed


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3.4e38])
def test_a_mask_constant_hides_no_fault(tmp_path, mask):
    def build(n, wrong):
        causal = np.triu(np.full((8, 8), mask, np.float32), 1) + np.tril(np.full((8, 8), mask, np.float32), -3)
        n.op("Add", n.op("Mul", n.op("Sin", n.input(8, 8)), 1.01 if wrong else 1.02), causal)

    assert not verified(tmp_path, build).passed


def test_a_small_signal_on_a_large_offset_is_held_to_its_movement(tmp_path):
    def build(n, wrong):
        n.op("Gemm", n.op("Sin", n.input(1, 16)), n.weights(16, 2) * (-1e-3 if wrong else 1e-3), np.float32([120, 90]))

    assert not verified(tmp_path, build).passed


@pytest.mark.parametrize(("error", "passes"), [(1e-9, True), (1e-4, False)])
def test_an_output_of_zeros_allows_float_noise(tmp_path, error, passes):
    def build(n, other):
        n.op("Add", n.op("Mul", n.input(3, 20), 0.0), error if other else 0.0)

    assert verified(tmp_path, build).passed == passes


def test_tiny_outputs_are_not_all_noise(tmp_path):
    assert not verified(tmp_path, lambda n, wrong: n.op("Mul", n.input(30), -1e-12 if wrong else 1e-12)).passed


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_a_blank_page_raises_no_alarm(tmp_path, to):
    n = Network()
    x, kernels = n.input(1, 3, 16, 16), n.weights(4, 3, 3, 3)
    edges = n.op("Conv", x, kernels - kernels.mean((1, 2, 3), keepdims=True))
    n.op("Sigmoid", n.op("Sub", edges, 20.0)), n.op("Tanh", edges)
    check(n.save(tmp_path), to, inputs=np.ones((1, 3, 16, 16)))


def test_masks_are_told_by_the_gap_below_them():
    rng = np.random.default_rng(0)
    for _ in range(50):
        data = np.abs(rng.normal(size=200) * 10 ** rng.uniform(-3, 6)).astype(np.float32)
        masked = np.where(rng.random(200) < rng.uniform(0.1, 0.9), np.float32(1e9), data)
        np.testing.assert_array_equal(without_masks(data), data)
        np.testing.assert_array_equal(without_masks(masked), np.where(masked == 1e9, 0, masked))


def test_a_local_scale_lies_between_a_value_and_the_largest():
    rng = np.random.default_rng(0)
    for _ in range(50):
        magnitude = 10 ** rng.uniform(-5, 5, rng.integers(1, 5, rng.integers(1, 5)))
        assert (magnitude <= local_largest(magnitude)).all() and (local_largest(magnitude) <= magnitude.max()).all()


def halvable(n, wrong):
    x = n.input(1, 3, 16, 16)
    for index, channels in enumerate((3, 12, 12)):
        kernels = n.weights(12, channels, 3, 3) / 3
        kernels[5] *= 1.05 if wrong and index == 1 else 1
        x = n.op("Relu", n.op("Conv", x, kernels, n.weights(12), pads=[1] * 4))


@pytest.mark.parametrize("has_manifest", [True, False])
def test_half_precision_weights_are_seen_and_judged_as_such(tmp_path, has_manifest):
    right, wrong = both(tmp_path, halvable)
    for source in (right, wrong):
        param, _, manifest = bridge.convert(source, tmp_path, to="ncnn", fp16=True).files
        if not has_manifest:
            manifest.unlink()
        report = bridge.verify(right, param)
        assert any("half precision" in note for note in report.notes)
        assert report.passed == (source is right), report
    assert report.legs[0].first_fault.name == "Relu_3:0"


def test_half_precision_weights_are_seen_in_onnx_too(tmp_path):
    def build(n, halved):
        weights = n.weights(32, 32)
        n.op("MatMul", n.input(4, 32), n.op("Cast", weights.astype(np.float16), to=1) if halved else weights)

    report = verified(tmp_path, build)
    assert report.passed and "from half-precision weights" in str(report)


def test_half_precision_weights_excuse_no_wrong_bias_beside_an_offset(tmp_path):
    def build(n, wrong):
        weights = n.weights(32, 32) / 6
        weights = n.op("Cast", weights.astype(np.float16), to=1) if wrong else weights
        n.op("Gemm", n.op("Sin", n.input(4, 32)), weights, np.full(32, 300 + wrong, np.float32))

    assert verified(tmp_path, build).differs


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_a_sine_generator_raises_no_alarm(tmp_path, to):
    n = Network()
    n.op("Sin", n.op("Mul", n.op("CumSum", n.op("Div", n.input(1, 2000), 16000.0), 1), 6.2831855))
    check(n.save(tmp_path), to)


def test_a_guarded_branch_raises_no_alarm_where_layers_are_compared(tmp_path):
    n = Network()
    x = n.op("MatMul", n.input(8, 16), n.weights(16, 16))
    safe = n.op("Where", n.op("Greater", x, 0.5), n.op("Add", n.op("Div", 1.0, x), n.op("Sqrt", x)), 0.0)
    n.op("MatMul", safe, n.weights(16, 16))
    check(n.save(tmp_path), "ncnn", fp16=True)


def test_half_precision_weights_raise_no_alarm_in_empty_channels_or_dropped_operators(tmp_path):
    n = Network()
    x = n.op("Conv", n.input(1, 16, 12, 12), n.weights(256, 16, 3, 3), np.linspace(-20, 0, 256, dtype=np.float32))
    n.op("ReduceMean", n.op("Relu", x), [0])
    check(n.save(tmp_path), "ncnn", fp16=True)


def test_whole_weights_lose_nothing_in_half_precision(tmp_path):
    source, _ = both(tmp_path, lambda n, _: n.op("MatMul", n.input(1, 8), np.rint(n.weights(8, 8) * 9)))
    assert bridge.verify(source, bridge.convert(source, tmp_path, to="ncnn").files[0]).notes == []
