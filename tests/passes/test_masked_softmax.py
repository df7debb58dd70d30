import numpy as np
import pytest

import bridge
from tests.harness import check, operators
from tests.networks import Network

LOWEST = float(np.finfo(np.float32).min)
KEEP = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 1]], bool)


def attention(masked, mask_type=bool, rows=4, columns=5, axis=-1):
    n = Network()
    q, k, v = n.input(1, 2, rows, 8), n.input(1, 2, 8, columns), n.input(1, 2, columns, 8)
    weights = n.op("Softmax", masked(n, n.op("MatMul", q, k), n.input(1, rows, columns, dtype=mask_type)), axis=axis)
    n.op("MatMul", n.op("Where", n.op("IsNaN", weights), 0.0, weights), v)
    return n


def checked(n, folder, mask, **options):
    inputs = [n.weights(1, 2, 4, 8), n.weights(1, 2, 8, 5), n.weights(1, 2, 5, 8), mask[None]]
    conversion = check(n.save(folder), "ncnn", inputs=inputs, layers=True, **options)
    assert "all in fp32" in conversion.summary or conversion.report.half_precision.outputs[0].worst < 0.01
    assert not any("ruins" in note for note in conversion.notes)
    return conversion, next(iter(bridge.run(conversion.files[0], inputs=inputs).samples[0].values()))


def added(low):
    return lambda n, scores, keep: n.op("Add", scores, n.op("Where", keep, 0.0, low))


def filled(n, scores, keep):
    return n.op("Mul", n.op("Where", keep, scores, -np.inf), 0.25)


def twice(n, scores, keep):
    """The lowest float overflows when it is added to itself."""
    return added(LOWEST)(n, added(LOWEST)(n, scores, keep), keep)


@pytest.mark.parametrize("release", [None, "20240820"])
@pytest.mark.parametrize("masked", [added(-np.inf), filled, twice])
def test_a_row_without_keys_is_zero(tmp_path, masked, release):
    _, y = checked(attention(masked), tmp_path, KEEP, ncnn_version=release)
    assert not y[:, :, 1].any() and y[:, :, [0, 2, 3]].all()


@pytest.mark.parametrize("masked", [added(-np.inf), filled, twice])
def test_a_row_without_keys_is_zero_with_open_sizes(tmp_path, masked):
    conversion, y = checked(attention(masked, rows="rows", columns="columns"), tmp_path, KEEP)
    assert not y[:, :, 1].any() and conversion.report.samples > 3


def test_the_softmax_may_run_along_another_axis(tmp_path):
    checked(attention(added(-np.inf), axis=2), tmp_path, KEEP & np.array([0, 1, 1, 1, 1], bool))


@pytest.mark.parametrize("low", [-np.inf, LOWEST])
def test_attention_stays_one_layer(tmp_path, low):
    conversion, y = checked(attention(added(low)), tmp_path, KEEP)
    assert operators(conversion)["SDPA"] == 1
    assert y[:, :, 1].any() == ("Reduction" not in operators(conversion)) == (low == LOWEST)


def test_a_given_mask_may_hold_both_infinity_and_the_lowest_float(tmp_path):
    mask = np.where(KEEP, 0.5, -np.inf).astype(np.float32)
    mask[2] = [LOWEST, -np.inf, LOWEST, -np.inf, -np.inf]
    _, y = checked(attention(lambda n, *terms: n.op("Add", *terms), np.float32), tmp_path, mask)
    assert not y[:, :, 1].any() and y[:, :, 2].all()


def test_a_causal_mask_needs_no_guard(tmp_path):
    causal = np.triu(np.full((4, 5), -np.inf, np.float32), 1)
    conversion, _ = checked(attention(lambda n, scores, _: n.op("Add", scores, causal)), tmp_path, KEEP)
    assert "Reduction" not in operators(conversion)


@pytest.mark.parametrize(
    "masked",
    [
        lambda n, scores, keep: added(LOWEST)(n, added(-np.inf)(n, scores, keep), keep),
        lambda n, scores, keep: n.op("Sqrt", scores),
        added(np.inf),
    ],
)
def test_a_guard_against_other_nan_is_refused(tmp_path, masked):
    with pytest.raises(bridge.UnsupportedError, match="IsNaN"):
        bridge.convert(attention(masked).save(tmp_path), tmp_path, to="ncnn")
