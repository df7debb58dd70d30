"""The one way to test one pass: on a model in ONNX's text syntax, which must compute the same afterwards."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from bridge.backends.onnx import write
from bridge.files import open_model
from bridge.formats import load
from bridge.hub.editing import copy_hub
from bridge.hub.values import dtype_of
from bridge.options import Options
from bridge.passes.runner import Pass, run_passes
from bridge.pipelines import as_standard_onnx


def model_of(text):
    """`text` is a graph, such as `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {text}')


def hub_of(text):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model_of(text), path := Path(folder, "model.onnx"))
        return load(open_model(path), None, Options())[1]


def kinds(hub):
    return [node.op_type for node in hub.graph]


def after(function, text, *arguments, atol=1e-5, **settings):
    """The hub after the pass `function`. It is valid, has the same interface, and agrees with `text` in onnxruntime."""
    hub = hub_of(text)
    interface = _interface(hub)
    run_passes(hub, [Pass.of(function, *arguments, **settings)])
    assert _interface(hub) == interface

    random = np.random.default_rng(0)
    inputs = [random.uniform(-4, 4, [size or 3 for size in port.shape]).astype(port.dtype) for port in hub.inputs]
    expected = _run(model_of(text).SerializeToString(), inputs)
    encoded = [
        port.encode(x, dtype_of(value)) for port, x, value in zip(hub.inputs, inputs, hub.graph.inputs, strict=True)
    ]
    for port, actual, wanted in zip(hub.outputs, _run(_as_onnx(hub), encoded), expected, strict=True):
        decoded = port.decode(actual)
        assert decoded.shape == wanted.shape
        np.testing.assert_allclose(decoded, wanted, rtol=atol, atol=atol, err_msg=port.name)
    return hub


def _interface(hub):
    return [(port.name, port.dtype, port.shape) for port in (*hub.inputs, *hub.outputs)]


def _as_onnx(hub):
    standard = copy_hub(hub)
    run_passes(standard, as_standard_onnx())
    with tempfile.TemporaryDirectory() as folder:
        return write(standard, Path(folder, "model.onnx"), Options()).files[0].read_bytes()


def _run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
