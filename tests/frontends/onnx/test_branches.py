"""A branch that is not taken need not fit the inputs."""

import numpy as np
import onnx
import pytest

import bridge
from tests.harness import check
from tests.passes.harness import model_of

BY_RATE = """(float[1, n] x, bool wide) => (float[1, ?] y) <float[4] four = {1, 2, 3, 4}, float[2] two = {5, 6}> {
    y = If(wide) <
        then_branch = a () => (float[1, 4] s) { s = Mul(x, four) },
        else_branch = b () => (float[1, 2] t) { t = Add(x, two) }>
}"""


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
@pytest.mark.parametrize(("size", "taken"), [(4, "then_branch"), (2, "else_branch")])
def test_only_one_branch_fits(tmp_path, to, size, taken):
    onnx.save(model_of(BY_RATE), tmp_path / "m.onnx")
    inputs = {"x": np.arange(size, dtype=np.float32)[None], "wide": np.array(size == 4)}
    conversion = check(tmp_path / "m.onnx", to, input_shapes={"x": [1, size]}, inputs=inputs)
    assert any(f"always takes its {taken}" in note for note in conversion.notes)


def test_no_branch_fits(tmp_path):
    onnx.save(model_of(BY_RATE), tmp_path / "m.onnx")
    with pytest.raises(bridge.InvalidModelError, match="do not fit"):
        bridge.convert(tmp_path / "m.onnx", tmp_path, to="ncnn", input_shapes={"x": [1, 3]})
