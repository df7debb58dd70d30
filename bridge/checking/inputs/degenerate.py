"""Tells a sample that is too small to mean something to a model, though its runtime takes it."""

import math

import numpy as np
import onnx_ir as ir

from bridge.checking.runtimes.base import Request, Run, Runner, Sample
from bridge.checking.runtimes.worker import RunFailure
from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.values import attributes_of, inputs_of, producer

_POOLS = "AveragePool", "LpPool", "MaxPool"
_NORMS = "InstanceNormalization", "LayerNormalization"
_LARGEST_WATCHED = 2**14  # elements of an input for which all inner tensors fit into memory at once


def is_degenerate(sample: Sample, run: Run, runner: Runner, hub: Hub | None) -> bool:
    """Whether some tensor is empty, a pool's window is larger than its image, or a norm has one value to normalize.

    ncnn has no empty blobs. By ONNX such a pool gives one too, though onnxruntime may give a row. Such a norm gives
    rounding errors over the root of its epsilon, and PyTorch refuses it.
    """
    if any(not x.size for x in run.outputs):
        return True
    if any(not x.size for x in sample):  # an empty cache
        return False
    nodes = list(hub.graph) if hub else []
    pools = [(node, inputs_of(node)[0]) for node in nodes if node.op_type in _POOLS]
    norms = [(node, node.outputs[0]) for node in nodes if node.op_type in _NORMS or _is_centring(node)]
    marks = {value: mark.name for _, value in (*pools, *norms) if (mark := mark_of(value))}
    is_small = max(x.size for x in sample) <= _LARGEST_WATCHED
    needed = set(marks.values())
    names = [name for name, port in runner.layers.items() if None in port.shape and (is_small or name in needed)]
    try:
        tensors = runner.run([sample], Request(names))[0].tensors if names else {}
    except RunFailure:  # it ran whole, so this says nothing of its sizes
        return False
    arrays = {value: tensors[name] for value, name in marks.items() if name in tensors}
    arrays |= dict(zip(hub.graph.inputs, sample, strict=False)) if hub else {}
    return (
        any(not x.size and x.ndim > 1 for x in tensors.values())
        or any(_overhangs(node, arrays[x].shape) for node, x in pools if x in arrays)
        or any(_normalizes_one_value(node, arrays[y]) for node, y in norms if y in arrays)
    )


def _overhangs(pool: ir.Node, shape: tuple[int, ...]) -> bool:
    given, count = attributes_of(pool), len(shape) - 2
    if given.get("auto_pad", "").startswith("SAME"):
        return False
    pads, ones = given.get("pads") or [0] * 2 * count, [1] * count
    strides, dilations = given.get("strides") or ones, given.get("dilations") or ones
    for axis, size in enumerate(shape[2:]):
        spare = strides[axis] - 1 if given.get("ceil_mode") else 0
        if size + pads[axis] + pads[count + axis] + spare <= (given["kernel_shape"][axis] - 1) * dilations[axis]:
            return True
    return False


def _is_centring(node: ir.Node) -> bool:
    return node.op_type == "Sub" and producer(node.inputs[1], "GlobalAveragePool", "ReduceMean") is not None


def _normalizes_one_value(node: ir.Node, result: np.ndarray) -> bool:
    if node.op_type == "Sub":
        return not result.any()
    first = node.attributes.get_int("axis", -1) if node.op_type == "LayerNormalization" else 2
    return math.prod(result.shape[first:]) == 1
