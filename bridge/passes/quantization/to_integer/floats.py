"""What stays float in a quantized model."""

import math

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace, walk
from bridge.hub.model import Hub
from bridge.hub.quantized import Affine, affine_of, dequantize
from bridge.hub.requantize import centred, times
from bridge.hub.values import axes_of, data_of, dtype_of, inputs_of, is_float, origin_of, producer, shape_of
from bridge.passes.quantization.to_integer.groups import reach_of

_NO_ARITHMETIC = kinds.REARRANGING | {"DequantizeLinear", "QuantizeLinear", "Shape", "Size"}
_AT_THE_ENDS = ("DEQUANTIZE", "QUANTIZE")  # TFLite's, which are several nodes


def has_quantized_activations(hub: Hub) -> bool:
    ends = (node for node in walk(hub.graph) if node.op_type in ("DequantizeLinear", "QuantizeLinear"))
    return any(data_of(node.inputs[0]) is None for node in ends)


def note_floats(hub: Hub) -> None:
    """Names each source operator that computes in float."""
    names: dict[str, dict[str, None]] = {}
    for node in walk(hub.graph):
        origin = origin_of(node)
        reads_floats = any(is_float(dtype_of(x)) and not _is_constant(x) for x in inputs_of(node))
        if reads_floats and node.op_type not in _NO_ARITHMETIC and origin.kind not in _AT_THE_ENDS:
            names.setdefault(origin.kind, {})[repr(origin.name)] = None
    if names:
        listed = "; ".join(f"{kind} at {', '.join(places)}" for kind, places in names.items())
        hub.note(f"these operators of the quantized model stay float, which no Ethos-U runs: {listed}")


def _is_constant(x: ir.Value) -> bool:
    source = producer(x, "DequantizeLinear")
    return data_of(x if source is None else source.inputs[0]) is not None


def quantize_final_sums(hub: Hub) -> None:
    """Makes an output that only sums quantized values a dequantized int16, where that holds each sum exactly.

    onnxruntime's quantizer leaves ReduceSum float, and detectors end in one.
    """
    for y in list(hub.graph.outputs):
        node = producer(y, "ReduceSum")
        source = None if node is None else producer(node.inputs[0], "DequantizeLinear")
        if node is None or source is None or (affine := affine_of(source)) is None or affine.per_channel:
            continue
        x, axes = inputs_of(source)[0], axes_of(node)
        if not axes or math.prod(shape_of(x)[axis] or math.inf for axis in axes) * reach_of(affine) >= 2**15:
            continue
        b = Builder.at(node)
        b.state(overflow="undefined")
        total = times(b, b.again(node, centred(b, x, affine.zero)), 1, np.dtype(np.int16))
        replace(node, [dequantize(b, total, Affine.of(float(affine.scale), 0, np.int16))])
