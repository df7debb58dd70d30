"""Runs what bridge wrote in the target's runtime. Each function takes and gives tensors as the source has them."""

import numpy as np
from onnx.reference import ReferenceEvaluator

import bridge
from bridge.checking.native import ncnn as native_ncnn
from bridge.checking.native import onnx as native_onnx
from bridge.checking.runtimes.base import encoded
from bridge.ncnn.manifest import Manifest


def in_onnxruntime(model, inputs):
    return native_onnx.run(model.SerializeToString(), "", True, [_feed(model, inputs)], _names(model.graph.output))[0]


def in_the_reference_evaluator(model, inputs):
    return ReferenceEvaluator(model).run(None, _feed(model, inputs))


def _feed(model, inputs):
    return {name: x.copy() for name, x in zip(_names(model.graph.input), inputs, strict=True)}


def _names(values):
    return [value.name for value in values]


def in_ncnn(conversion, inputs):
    param, weights, described = conversion.files
    manifest = Manifest.load(described)
    feed = {blob.name: encoded(blob, x) for blob, x in zip(manifest.inputs, inputs, strict=True)}
    (blobs,) = native_ncnn.run(str(param), str(weights), [feed], [blob.name for blob in manifest.outputs], [{}], 0)
    return [_in_source_type(blob.port, x) for blob, x in zip(manifest.outputs, blobs, strict=True)]


def in_the_reference_model(conversion, inputs):
    path = conversion.files[0]
    pairs = zip(conversion.inputs, bridge.inspect(path).inputs, inputs, strict=True)
    feed = [port.encode(x, written.dtype) for port, written, x in pairs]
    (results,) = bridge.run(path, inputs=feed or None).samples
    return [_in_source_type(port, x) for port, x in zip(conversion.outputs, results.values(), strict=True)]


def _in_source_type(port, result):
    """ncnn holds integers as floats, and TOSA holds int64 as int32."""
    decoded = port.decode(result)
    is_emulated = decoded.dtype.kind == "f" and port.dtype.kind in "iub"
    return np.asarray(np.rint(decoded) if is_emulated else decoded).astype(port.dtype)
