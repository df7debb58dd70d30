"""What the dispatch loop does for every frontend."""

import pytest

from bridge.frontends.onnx import OPERATORS
from tests.passes.harness import hub_of


def test_an_internal_fault_names_the_source_operator(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Identity", lambda b, *operands: 1 / 0)
    monkeypatch.setattr("bridge.frontends.onnx.lowering.first_misfit", lambda *_: None)
    with pytest.raises(ZeroDivisionError) as caught:
        hub_of("(float[2] x) => (float[2] y) { [same] y = Identity(x) }")
    assert caught.value.__notes__ == ["in the lowering of Identity 'same'"]
