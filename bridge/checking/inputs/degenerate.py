"""Tells a sample that is too small to mean something to a model, though its runtime takes it."""

import math

import numpy as np
import onnx_ir as ir

from bridge.checking.runtimes.base import Request, Run, Runner, Sample
from bridge.checking.runtimes.worker import RunFailure
from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.values import producer

_LARGEST_WATCHED = 2**14  # elements of an input for which all inner tensors fit into memory at once


def is_degenerate(sample: Sample, run: Run, runner: Runner, hub: Hub | None) -> bool:
    """Whether a window or a slice finds nothing in the sample, or a norm has only one value to normalize.

    ncnn has no empty blobs. Such a norm gives rounding errors over the root of its epsilon, and PyTorch refuses it.
    """
    if any(not x.size for x in run.outputs):
        return True
    if not 0 < max(x.size for x in sample) <= _LARGEST_WATCHED or any(not x.size for x in sample):
        return False
    names = [name for name, port in runner.layers.items() if None in port.shape and len(port.shape) > 1]
    try:
        tensors = runner.run([sample], Request(names))[0].tensors
    except RunFailure:
        return True
    marked = ((node, mark.name) for node in (hub.graph if hub else ()) if (mark := mark_of(node.outputs[0])))
    has_lone_norm = any(name in tensors and _normalizes_one_value(node, tensors[name]) for node, name in marked)
    return has_lone_norm or any(not x.size for x in tensors.values())


def _normalizes_one_value(node: ir.Node, result: np.ndarray) -> bool:
    if node.op_type in ("GroupNormalization", "InstanceNormalization"):
        return math.prod(result.shape[2:]) == 1
    if node.op_type == "LayerNormalization":
        return math.prod(result.shape[node.attributes.get_int("axis", -1) :]) == 1
    is_centred = node.op_type == "Sub" and producer(node.inputs[1], "GlobalAveragePool", "ReduceMean") is not None
    return is_centred and not result.any()
