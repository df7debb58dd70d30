"""The sizes that a file states inside are not trusted. Those that follow from the inputs are still found."""

import numpy as np
import onnx
import pytest

import bridge
from tests.frontends.tosa.both import converted
from tests.harness import check
from tests.networks import Network


def renamed(n, folder, *axes):
    """Made dynamic after its shapes were inferred."""
    model = n.model()
    for axis in axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    onnx.save(model, folder / "renamed.onnx")
    return folder / "renamed.onnx"


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_stale_sizes_are_ignored(tmp_path, to):
    n = Network()
    x = n.op("Relu", n.input(1, 2, 8, 8))
    n.op("Conv", x, n.weights(3, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
    n.op("Reshape", n.op("Neg", n.op("Sin", x)), n.op("Concat", n.op("Shape", x, end=1), [-1], axis=0))
    n.op("Mul", n.op("ReduceSum", x, [2, 3]), 1 / 64)
    source = renamed(n, tmp_path, 0, 2, 3)
    check(source, to, input_shapes=[(2, 2, 9, 5)])
    if to == "onnx":
        check(source, to)
        results = converted(source)(np.ones((3, 2, 9, 4), np.float32))
        assert [y.shape for y in results] == [(3, 3, 5, 2), (3, 72), (3, 2, 1, 1)]
        assert (results[2] == 36 / 64).all()


def test_known_sizes_pass_through_shape_arithmetic(tmp_path):
    n = Network()
    x = n.input(1, 8, "height", "width")
    sizes, tail = n.op("Shape", x), n.op("Shape", x, start=2)
    n.op("Reshape", x, n.op("Concat", [1, 2], n.op("Div", n.op("Gather", sizes, [1]), 2), tail, axis=0))
    n.op("Expand", n.op("ReduceMax", x, [2, 3]), sizes)
    n.op("Resize", x, None, None, n.op("Mul", sizes, [1, 1, 2, 2]))
    n.op("Pad", x, n.op("Concat", [0, 1, 0, 0, 0, 2], tail, axis=0))
    n.op("Slice", x, [0, 0], n.op("Div", tail, 2), [2, -1])
    n.op("Tile", x, n.op("Concat", [1, 2], n.op("Min", tail, 2), axis=0))
    shapes = [port.shape[:-2] for port in check(n.save(tmp_path), "onnx").outputs]
    assert shapes == [(1, 2, 4), (1, 8), (1, 8), (1, 11), (1, 8), (1, 16)]


def test_a_rank_that_holds_for_one_size_only_is_refused(tmp_path):
    n = Network()
    n.op("Squeeze", n.input(1, 3, 1))
    with pytest.raises(bridge.UnsupportedError, match=r"rank of its result.*--input-shape"):
        check(renamed(n, tmp_path, 0), "onnx")
