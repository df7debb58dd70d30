"""The worked examples in the docstrings of verdict.py, comparison.py and alignment/tensors.py."""

import numpy as np
import pytest

import bridge
from bridge.checking import comparison as comparing
from bridge.checking.alignment import tensors
from bridge.checking.alignment.sketches import sketch_candidate, sketch_reference
from bridge.checking.runtimes.open import load_model
from bridge.checking.runtimes.worker import Worker
from bridge.checking.verdict import Evidence, Verdict, decide
from bridge.files import open_model
from bridge.hub.tensors import Port
from bridge.options import Options
from tests.checking.pairs import both

X = np.float32([0.25, 1.55, 2.75, 3])


def floors(folder, factor):
    return both(folder, lambda n, other: n.op("Floor", n.op("Mul", n.input(4), factor if other else 10.0)))


@pytest.mark.parametrize(
    ("factor", "output", "evidence", "verdict"),
    [
        (10.0, [2, 15, 27, 30], Evidence(), Verdict.AGREES),
        (9.999999, [2, 15, 27, 29], Evidence(has_gap=True, is_explained=True), Verdict.EXPLAINED),
        (9.9, [2, 15, 27, 29], Evidence(has_gap=True, has_wrong_layer=True), Verdict.OUTPUTS_DIFFER),
    ],
)
def test_the_verdict(tmp_path, monkeypatch, factor, output, evidence, verdict):
    seen = []
    monkeypatch.setattr(comparing, "decide", lambda evidence: seen.append(evidence) or decide(evidence))
    reference, candidate = floors(tmp_path, factor)
    assert bridge.run(candidate, inputs=X).samples[0]["Floor_1:0"].tolist() == output
    assert bridge.verify(reference, candidate, inputs=X).legs[0].verdict is verdict
    assert seen == [evidence]


def test_a_gap_from_a_tie(tmp_path):
    (comparison,) = bridge.verify(*floors(tmp_path, 9.999999), inputs=X).legs
    product, floor = comparison.layers
    assert (product.error, product.limit) == pytest.approx((3.8e-6, 3e-3), rel=0.01)
    assert floor.worst == 0
    assert comparison.outputs[0].excuse == "values next to a tie in Floor 'Floor_1:0'"


def test_a_gap_from_a_wrong_layer(tmp_path):
    fault = bridge.verify(*floors(tmp_path, 9.9), inputs=X).legs[0].first_fault
    assert (fault.operator, fault.worst) == ("Mul", pytest.approx(0.3, rel=0.01))


def test_a_gap_from_too_many_ties(tmp_path):
    fault = bridge.verify(*floors(tmp_path, 9.999999), inputs=np.float32([1, 2, 3, 4])).legs[0].first_fault
    assert fault.operator == "Floor" and "4 of 4 values" in fault.problem


def test_tensor_matching(tmp_path):
    def build(n, is_candidate):
        x = n.input(1, 2, 4, 2)
        if is_candidate:
            n.op("Min", n.op("Transpose", x, perm=[0, 3, 1, 2]), 4.0)
        else:
            n.op("QuantizeLinear", x, 0.5, np.int8(-8))

    conv, a, b = "QuantizeLinear_0:0", "Transpose_0:0", "Min_1:0"
    samples = [[np.arange(0, 8, 0.5, dtype=np.float32).reshape(1, 2, 4, 2)]]
    port = Port(conv, np.dtype(np.int8), (1, 2, 4, 2), quantization=(0.5, -8))
    with Worker(60) as worker:
        reference, candidate = (load_model(open_model(x), Options(), worker).runner for x in both(tmp_path, build))
        expected = sketch_reference(reference, {conv: port}, samples)
        actual = sketch_candidate(candidate, candidate.layers, samples, expected)

    def values(sketch):
        return sketch.read_as([port.shape], port.order)[0].tolist()

    rows = [line.split() for line in tensors.__doc__.splitlines()]
    shown = {row[0]: [float(x) for x in row[1:]] for row in rows if row[:1] in (["conv"], ["a"], ["b"])}
    assert shown == {"conv": values(expected[conv]), "a": values(actual[a]), "b": values(actual[b])}

    channels_first = (0, 3, 1, 2)
    scores = tensors._scores(expected, actual)[conv]
    assert scores == {a: (0, channels_first), b: (pytest.approx(0.42, abs=0.005), channels_first)}
    match = tensors.match_tensors(expected, actual)[conv]
    assert (match.name, match.port.perm, match.port.scale, match.port.zero_point) == (a, channels_first, 0.5, -8)
