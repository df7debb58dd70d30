"""Changes to the copy of an ONNX model that verification runs."""

import numpy as np
import pytest

from bridge.checking.native import onnx as native
from bridge.checking.runtimes.onnx_edits import lower_opset
from tests.networks import Network


@pytest.mark.parametrize(("opset", "is_newer"), [(18, False), (21, False), (99, True)])
def test_only_a_newer_opset_is_lowered(tmp_path, opset, is_newer):
    (n := Network()).op("Neg", n.input(2))
    model = n.model()
    model.opset_import[0].version = opset
    assert lower_opset(model, 21) == is_newer
    assert model.opset_import[0].version == min(opset, 21)
    feed = {"x0": np.float32([1, -2])}
    assert native.run(model.SerializeToString(), str(tmp_path), False, [feed], ["Neg_0:0"])[0][0].tolist() == [-1, 2]
