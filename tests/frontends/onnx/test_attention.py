"""Attention, expressed with simpler operators, against onnxruntime's kernel."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import bridge
from bridge.backends.onnx import write
from bridge.hub.builder import Builder, new_graph
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.tensors import Port
from bridge.hub.values import new_value
from bridge.options import Options
from bridge.passes.newer_operators.attention import express_attention
from tests.frontends.tosa.both import converted
from tests.harness import check, operators
from tests.networks import Network

TARGETS = {"onnx": {"opset": 21}, "ncnn": {}, "tosa": {}}
LOWEST = np.finfo(np.float32).min
# With is_causal, the first query sees no key.
LEFT_PADDED = np.array([[0, 1, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0]], bool)


def operands(n, batch=1, heads=2, groups=2, rows=3, columns=5, dtype=np.float32):
    shapes = (heads, rows, 4), (groups, columns, 4), (groups, columns, 6)
    return [n.input(batch, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("to", TARGETS)
def test_masks_alone_and_together(tmp_path, to):
    n = Network(24)
    q, k, v = operands(n, batch=2, heads=4)
    floats = [np.where(LEFT_PADDED, n.weights(3, 5), np.float32(off)) for off in (-np.inf, LOWEST)]
    for mask in (None, LEFT_PADDED, *floats, n.input(2, 1, 3, 5, dtype=bool), n.input(4, 3, 5)):
        n.op("Attention", q, k, v, mask), n.op("Attention", q, k, v, mask, is_causal=1, softcap=1.5, scale=2.0)
    for lengths in ([5, 4], [0, 2]):
        n.op("Attention", q, k, v, None, None, None, lengths)
        n.op("Attention", q, k, v, LEFT_PADDED, None, None, lengths, is_causal=1)
    check(n.save(tmp_path), to, input_range=(-2, 2), **TARGETS[to])


@pytest.mark.parametrize("to", TARGETS)
def test_a_cache_and_each_step_as_a_result(tmp_path, to):
    n = Network(23)
    packed = n.input(1, 3, 16), n.input(1, 3, 8), n.input(1, 3, 12)
    past = n.input(1, 2, 2, 4), n.input(1, 2, 2, 6)
    for mode in range(4):
        given = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 0.7, "qk_matmul_output_mode": mode}
        n.many("Attention", 4, *packed, LEFT_PADDED, *past, **given)
    check(n.save(tmp_path), to, input_range=(-2, 2), **TARGETS[to])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_dynamic_sizes_stay(tmp_path, dtype):
    n = Network(24)
    q, k, v = operands(n, "batch", 4, 2, "rows", "columns", dtype)
    n.op("Attention", q, k, v, n.input("rows", "columns", dtype=bool), is_causal=1)
    x = n.input("batch", "rows", 8, dtype=dtype)
    n.op("Attention", x, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1)
    outputs = check(n.save(tmp_path), "onnx", opset=21).outputs
    assert [port.shape for port in outputs] == [(None, 4, None, 6), (None, None, 8)]


@pytest.mark.parametrize("mask", [np.array([[True, False, True]]), np.float32([0, -np.inf, 0])])
def test_a_short_mask_hides_the_last_keys(tmp_path, mask):
    """onnxruntime's kernel takes no such mask, so the operator cannot stay."""
    n = Network(24)
    n.op("Attention", *operands(n), mask)
    q, k, v = np.zeros((1, 2, 3, 4), np.float32), n.weights(1, 2, 5, 4), n.weights(1, 2, 5, 6)
    (y,) = converted(n.save(tmp_path))(q, k, v)
    np.testing.assert_allclose(y, v[:, :, [0, 2]].mean(2, keepdims=True).repeat(3, 2), atol=1e-6)


def test_it_is_one_layer_in_ncnn(tmp_path):
    n = Network(23)
    n.op("Attention", *operands(n, heads=4), n.input(3, 5, dtype=bool), is_causal=1)
    assert "Softmax" not in operators(check(n.save(tmp_path), "ncnn"))


@pytest.mark.parametrize(
    ("sizes", "mask"), [({"heads": 3}, None), ({"columns": 4}, LEFT_PADDED), ({"rows": 2}, LEFT_PADDED)]
)
def test_operands_that_do_not_fit(tmp_path, sizes, mask):
    n = Network(24)
    n.op("Attention", *operands(n, **sizes), mask)
    with pytest.raises(bridge.InvalidModelError, match="do not fit"):
        check(n.save(tmp_path), "ncnn")


@pytest.mark.parametrize(("left", "right", "is_causal"), [(1, -1, 1), (0, 0, 0), (1, 2, 0), (-1, 1, 0)])
def test_sliding_windows(left, right, is_causal):
    """Not every onnx release has these attributes, so no file is involved: the nodes run as they are built."""
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(1, 2, 5, 4)).astype(np.float32) for _ in range(3))
    b = Builder(new_graph([new_value(x.dtype, x.shape) for x in (q, k, v)]), Origin("Attention", "y"))
    window = {"left_window_size": left, "right_window_size": right, "is_causal": is_causal}
    graph = b.finish(express_attention(b, 25, 1, *b.graph.inputs, **window)[:1])
    ports = [Port(name, q.dtype, q.shape) for name in "qkvy"]
    (y,) = run_hub(Hub(graph, ports[:3], ports[3:]), [q, k, v])

    ahead = np.arange(5) - np.arange(5)[:, None]
    visible = (ahead >= -left if left >= 0 else True) & (ahead <= (0 if is_causal else right))
    weights = np.exp(q @ k.swapaxes(2, 3) / 2) * visible
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)


def run_hub(hub, inputs):
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(write(hub, Path(folder, "m.onnx"), Options()).files[0])
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
