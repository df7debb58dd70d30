"""RotaryEmbedding and Swish, expressed with simpler operators, against onnxruntime's kernels."""

import numpy as np
import pytest

from tests.harness import check
from tests.networks import Network


@pytest.mark.parametrize(("to", "options"), [("onnx", {"opset": 21}), ("ncnn", {}), ("tosa", {})])
def test_each_form(tmp_path, to, options):
    n = Network(24)
    by_heads, packed, positions = n.input(1, 2, 3, 8), n.input(1, 3, 16), np.array([[4, 0, 2]])
    for interleaved in (0, 1):
        n.op("RotaryEmbedding", by_heads, n.weights(5, 4), n.weights(5, 4), positions, interleaved=interleaved)
        given = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4}
        n.op("RotaryEmbedding", packed, n.weights(1, 3, 2), n.weights(1, 3, 2), **given)
    n.op("Swish", packed), n.op("Swish", packed, alpha=0.5)
    check(n.save(tmp_path), to, **options)
