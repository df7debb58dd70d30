"""Turns a lifted uint8 network back into uint8, 128 higher. TOSA computes only in int8.

Such a network's weights have zero points and use their whole range. onnxruntime multiplies those exactly only where
both operands are uint8, and it fuses more of a uint8 graph.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import rewrite, set_inputs
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.quantized import affine_of, moved_positions
from bridge.hub.values import constant, data_of, dtype_of, inputs_of, producer, retype, shape_of
from bridge.passes.quantization.to_qdq.tensors import moved_pairs

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


def restore_unsigned(graph: ir.Graph) -> None:
    """Does nothing unless the graph dequantizes uint8 data, and has weights with a zero point."""
    readers = [(node, affine) for node in graph if node.op_type == "DequantizeLinear" and (affine := affine_of(node))]
    weights = [affine for node, affine in readers if data_of(node.inputs[0]) is not None and _is_kernel(node)]
    if not any(affine.dtype == _UINT8 for _, affine in readers) or not any(a.zero_point.any() for a in weights):
        return
    tensors = _free_tensors(graph)
    for node in graph:
        y = node.outputs[0]
        if node.op_type == "DequantizeLinear":
            x = inputs_of(node)[0]
            if x in tensors or (data_of(x) is not None and dtype_of(x) == _INT8):
                _raise_constants(node, [0, 2])
        elif y in tensors:
            _raise_constants(node, [2] if node.op_type == "QuantizeLinear" else moved_positions(node))
            retype(y, _UINT8, shape_of(y))
            if (mark := mark_of(y)) is not None:
                set_mark(y, mark.with_encoding(zero_point=mark.zero_point - 128))
    rewrite(graph, {"QuantizeLinear": [_idle_pair]})


def _is_kernel(node: ir.Node) -> bool:
    return any(use.idx == 1 and use.node.op_type in ("Conv", "ConvTranspose", "Gemm") for use in node.outputs[0].uses())


def _free_tensors(graph: ir.Graph) -> set[ir.Value]:
    """The int8 tensors that may change their type, with all that they are selected from or into."""
    free = {y for node in graph for y in node.outputs if dtype_of(y) == _INT8 and _is_free(y, node)}
    neighbours: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for x, y in moved_pairs(graph):
        neighbours[x].append(y)
        neighbours[y].append(x)
    pending = [value for value in neighbours if value not in free]
    while pending:
        for neighbour in neighbours[pending.pop()]:
            if neighbour in free:
                free.remove(neighbour)
                pending.append(neighbour)
    return free


def _is_free(y: ir.Value, writer: ir.Node) -> bool:
    def takes_either(node: ir.Node, *others: str) -> bool:
        has_no_filler = node.op_type == "Pad" and len(moved_positions(node)) == 1
        is_known = node.op_type in kinds.SELECTING or node.op_type in others
        return is_known and not has_no_filler and node.graph is y.graph and len(node.outputs) == 1

    readers = (takes_either(use.node, "ArgMax", "DequantizeLinear") for use in y.uses())
    return takes_either(writer, "QuantizeLinear") and all(readers) and not y.is_graph_output()


def _raise_constants(node: ir.Node, positions: list[int]) -> None:
    inputs = list(node.inputs)
    for position in positions:
        if (x := inputs[position]) is not None and (data := data_of(x)) is not None:
            inputs[position] = constant(data.view(_UINT8) ^ np.uint8(128), name=x.name)
    set_inputs(node, inputs)


def _idle_pair(b: Builder, node: ir.Node) -> ir.Value | None:
    """What is left of a RESCALE between uint8 and int8."""
    reader, mark = producer(node.inputs[0], "DequantizeLinear"), mark_of(node.outputs[0])
    before, after = affine_of(reader), affine_of(node)
    if reader is None or before is None or after is None or (mark is not None and mark.bound.is_approximate):
        return None
    return inputs_of(reader)[0] if before.equals(after) else None
