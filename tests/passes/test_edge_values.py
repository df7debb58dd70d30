"""Zeros, overflows and empty tensors, which a rewritten operator must treat as the source does, or refuse."""

import numpy as np
import pytest
from onnx import TensorProto

import bridge
from tests.harness import check
from tests.networks import Network


def test_rounding_to_zero_keeps_the_sign_in_tosa(tmp_path):
    """atan2 and Keras's argmax read that sign."""
    n = Network()
    n.op("Less", n.op("Reciprocal", n.op("Round", n.input(33))), 0.0)
    check(n.save(tmp_path), "tosa", inputs=np.linspace(-2, 2, 33), exact=True)


@pytest.mark.parametrize("to", ["onnx", "tosa"])
def test_merged_casts_still_saturate(tmp_path, to):
    n = Network()
    wide = n.op("Cast", n.input(33, dtype=np.float16), to=TensorProto.FLOAT)
    n.op("Cast", n.op("Cast", wide, to=TensorProto.FLOAT8E5M2), to=TensorProto.FLOAT)
    check(n.save(tmp_path), to, inputs=np.linspace(-65000, 65000, 33).astype(np.float16), exact=True)


def test_integers_shrink_by_a_whole_number(tmp_path):
    n = Network()
    n.op("Shrink", n.input(33, dtype=np.int8), bias=2.0, lambd=1.5)
    check(n.save(tmp_path), "tosa", inputs=np.arange(-16, 17, dtype=np.int8), exact=True)


REFUSED = {
    "a fraction": lambda n: n.op("Shrink", n.input(9, dtype=np.int8), bias=1.5),
    "unsigned": lambda n: n.op("Shrink", n.input(9, dtype=np.uint8), lambd=1.0),
    "mode.*'mirror'": lambda n: n.op("Pad", n.input(9), [1, 1], mode="mirror"),
}


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_come_out_otherwise_is_refused(tmp_path, reason, to):
    REFUSED[reason](n := Network())
    with pytest.raises(bridge.BridgeError, match=reason):
        bridge.convert(n.save(tmp_path), tmp_path, to=to, verify=False)


def test_a_step_through_an_empty_blob_is_refused(tmp_path):
    n = Network()
    n.op("Pad", n.input(4, 4), [0, -4, 0, 2], 0.5)
    with pytest.raises(bridge.UnsupportedError, match=r"Pad.*\[4, 0\] is empty"):
        bridge.convert(n.save(tmp_path), tmp_path, to="ncnn", verify=False)
