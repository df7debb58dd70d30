"""Puts each QuantizeLinear right before its DequantizeLinear, which is the form that ONNX runtimes fuse."""

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace, walk
from bridge.hub.model import Hub
from bridge.hub.quantized import Affine, affine_of, dequantize, moved_positions, quantize
from bridge.hub.values import FLOAT32, constant, data_of, dtype_of, producer

# The operators that onnxruntime moves a DequantizeLinear across. It is that runtime's list, and no family of ours.
_SEEN_THROUGH = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def pair_up(hub: Hub) -> None:
    """An operator that moves quantized values moves real ones instead, between a pair of its own. No value changes."""
    for node in walk(hub.graph):
        if node.op_type not in kinds.SELECTING or node.op_type == "Identity" or len(node.outputs) > 1:
            continue
        if dtype_of(node.outputs[0]) != FLOAT32:
            _move_reals(Builder.at(node), node)
        elif node.op_type in _SEEN_THROUGH:
            _close_pair(Builder.at(node), node)


def _move_reals(b: Builder, node: ir.Node) -> None:
    operands, moved = list(node.inputs), moved_positions(node)
    found = (affine_of(producer(operands[index], "QuantizeLinear")) for index in moved)
    if (affine := next(filter(None, found), None)) is None or affine.per_channel:
        return
    if node.op_type == "Pad" and len(moved) == 1:  # its implied filler is the quantized 0, not the real 0
        operands[2:3], moved = [constant(0, affine.dtype)], [0, 2]
    operands = [_real(b, x, affine) if x and index in moved else x for index, x in enumerate(operands)]
    (y,) = b.in_type(node, operands, FLOAT32)
    replace(node, [quantize(b, y, affine)])


def _close_pair(b: Builder, node: ir.Node) -> None:
    """Where a dequantized tensor is rearranged, onnxruntime adds this pair itself, and for int8 then fails to load."""
    y, source = node.outputs[0], producer(node.inputs[0], "DequantizeLinear")
    if (affine := affine_of(source)) is None or affine.per_channel or affine.dtype != np.int8:
        return
    if not y.uses() or any(use.node.op_type != "QuantizeLinear" for use in y.uses()):
        (moved,) = b.in_type(node, node.inputs, FLOAT32)
        replace(node, [dequantize(b, quantize(b, moved, affine), affine)])


def _real(b: Builder, x: ir.Value, affine: Affine) -> ir.Value:
    data = data_of(x)
    return constant(affine.real(data)) if data is not None and data.ndim == 0 else dequantize(b, x, affine)
