"""Carries uint8 codes as int8, less 128. TOSA computes in no other, and one set of kernels then serves both."""

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import prune, redirect, set_inputs, walk
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.quantized import Affine, affine_of, moved_positions, quantize
from bridge.hub.requantize import times
from bridge.hub.values import constant, data_of, dtype_of, inputs_of

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


def make_signed(graph: ir.Graph) -> None:
    """Each unsigned result is computed signed and turned back. Readers skip the turn, so that it seldom survives."""
    twins: dict[ir.Value, ir.Value] = {}
    for node in list(walk(graph)):
        b, affine = Builder.at(node), affine_of(node)
        if affine is not None and affine.dtype == _UINT8:
            x, signed = inputs_of(node)[0], Affine(affine.scale, _lowered(affine.zero_point), affine.axis)
            if node.op_type == "QuantizeLinear":
                _turn_back(b, node.outputs[0], quantize(b, x, signed), twins)
            else:
                set_inputs(node, [_twin(b, x, twins), constant(signed.scale), constant(signed.zero_point)])
        elif node.op_type in kinds.SELECTING and any(node.inputs[index] in twins for index in moved_positions(node)):
            _move_twins(b, node, twins)
        elif node.op_type in ("ArgMax", "ArgMin", "Shape") and node.inputs[0] in twins:
            node.replace_input_with(0, twins[inputs_of(node)[0]])
    prune(graph)


def _move_twins(b: Builder, node: ir.Node, twins: dict[ir.Value, ir.Value]) -> None:
    operands, moved = list(node.inputs), moved_positions(node)
    if node.op_type == "Pad" and len(moved) == 1:  # its implied filler is the unsigned 0
        operands[2:3], moved = [constant(0, _UINT8)], [0, 2]
    operands = [_twin(b, x, twins) if x is not None and index in moved else x for index, x in enumerate(operands)]
    for old, new in zip(node.outputs, b.in_type(node, operands, _INT8), strict=True):
        _turn_back(b, old, new, twins)


def _lowered(codes: np.ndarray) -> np.ndarray:
    return np.asarray(codes ^ np.uint8(128)).view(_INT8)


def _twin(b: Builder, x: ir.Value, twins: dict[ir.Value, ir.Value]) -> ir.Value:
    if (data := data_of(x)) is not None:
        return constant(_lowered(data), name=x.name)
    if x in twins:
        return twins[x]
    twin = times(b, x, 1, _INT8, input_zp=128)
    if x.graph is b.graph:
        twins[x] = twin
    return twin


def _turn_back(b: Builder, old: ir.Value, twin: ir.Value, twins: dict[ir.Value, ir.Value]) -> None:
    if dtype_of(twin) != _INT8:
        redirect(old, twin)
        return
    if (mark := mark_of(old)) is not None:
        set_mark(twin, mark.with_encoding(zero_point=mark.zero_point + 128))
    unsigned = times(b, twin, 1, _UINT8, output_zp=128)
    twins[unsigned] = twin
    redirect(old, unsigned)
