"""Computes quantized integer arithmetic in floats that give the same bits.

ONNX can state a RESCALE in int64, but onnxruntime divides integers slowly, and OpenVINO computes int64 in 32 bits, so
that the products overflow. Floats are fast in the one, and in the other lose only their last bits:

    before                               after
    sum = IntConv(x, weight, bias)       sum = Conv(Cast(x), weight, bias)         whole numbers below 2**24
    y = Rescale(sum) to int8             y = QuantizeLinear(sum / divisor, scale)  proved by `hub.staircase`

Where float32 is not proved to do, float64 is used, in pieces that keep every product below 2**53. What fits neither
stays in integers. Results stay in the type that they were computed in, as a `Held`, until an integer node reads them.
"""

import onnx_ir as ir

from bridge.hub import editing
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.model import Hub
from bridge.hub.ranges import Range
from bridge.hub.values import attributes_of, dtype_of, inputs_of, shape_of
from bridge.passes.quantization.exact_floats import arithmetic, linear, scaling
from bridge.passes.quantization.exact_floats.holding import (
    HANDLERS,
    WHOLE_IN_FLOAT64,
    Held,
    Holder,
    float_for,
    is_replaced,
)

# The modules register their handlers as they are imported.
__all__ = ["arithmetic", "in_exact_floats", "linear", "scaling"]

# Other operators follow only where an operand is held already, so that plain integer arithmetic stays as it is.
_QUANTIZED = frozenset(
    {"GridResize", "IntAveragePool", "IntConv", "IntConvTranspose", "IntMatMul", "MulShift", "Rescale", "Table"}
)


def in_exact_floats(hub: Hub) -> None:
    for graph in editing.graphs(hub.graph):
        if any(node.op_type in _QUANTIZED for node in graph):
            _rewrite(graph)
            editing.prune(graph)


def _rewrite(graph: ir.Graph) -> None:
    b, rewritten = Holder(graph), []
    for node in list(graph):
        b.visit(node)
        held = HANDLERS.call(node.op_type, b, node.inputs, attributes_of(node)) if _is_wanted(b, node) else None
        if held is None:
            b.ranges.learn(node)
            continue
        rewritten.append((node, held))
        b.ranges.known[b.result] = held.range
        if is_replaced(b.result):
            continue
        b.held[b.result] = held
        if (mark := mark_of(b.result)) is not None and mark_of(held.value) is None:
            set_mark(held.value, mark.with_encoding(zero_point=mark.zero_point + held.offset / mark.scale))
            set_mark(b.result, None)
    for node, held in reversed(rewritten):
        if node.graph is not None and editing.is_needed(node):
            b.visit(node)
            editing.replace(node, [_as_integers(b, held)])
        else:
            editing.discard(node)


def _is_wanted(b: Holder, node: ir.Node) -> bool:
    if node.op_type not in HANDLERS or len(node.outputs) > 1:
        return False
    operands = inputs_of(node)
    if any(dtype_of(value).kind not in "iu" or 0 in shape_of(value) for value in (operands[0], *node.outputs)):
        return False
    if b.ranges.of(operands[0]).span >= WHOLE_IN_FLOAT64 // 4:
        return False
    reads_unsigned = node.op_type == "Cast" and any(use.node.op_type == "Rescale" for use in node.outputs[0].uses())
    return node.op_type in _QUANTIZED or reads_unsigned or any(value in b.held for value in operands)


def _as_integers(b: Holder, held: Held) -> ir.Value:
    value = held.value
    if held.offset:
        wide = float_for(held.range, held.range - Range.point(held.offset), Range.point(held.offset))
        value = b.offset(b.cast(value, wide), held.offset)
    return b.cast(value, dtype_of(b.result))
