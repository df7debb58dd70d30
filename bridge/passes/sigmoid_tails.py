"""onnxruntime's Sigmoid is right to about 1e-7, and 0 below that. A logarithm or a division needs its digits."""

import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace, walk
from bridge.hub.values import dtype_of, inputs_of, origin_of, producer, scalar_of

# A tiny operand may give these a tiny result.
_PASSING_ON = kinds.SELECTING | frozenset(
    """Abs Add AveragePool Cast Clip Div GatherElements GlobalAveragePool Max Min Mul Neg Relu Sub TopK
    Where""".split()  # noqa: SIM905
)


def keep_sigmoid_tails(graph: ir.Graph) -> None:
    """The Sigmoid of an ONNX source stays: its runtime gives the same before and after."""
    magnified: set[ir.Value] = set()
    for node in reversed(list(walk(graph))):
        magnified.update(_magnified_operands(node))
        if magnified.isdisjoint(node.outputs):
            continue
        if _passes_on(node):
            magnified.update(inputs_of(node))
        elif node.op_type == "Sigmoid" and origin_of(node).kind != "Sigmoid" and dtype_of(node.outputs[0]).itemsize > 2:
            b = Builder.at(node)
            replace(node, [b.op("Reciprocal", b.op("Add", b.op("Exp", b.op("Neg", inputs_of(node)[0])), 1))])


def _magnified_operands(node: ir.Node) -> list[ir.Value]:
    """Those in which an error near 0 grows without bound."""
    is_root = node.op_type == "Pow" and (scalar_of(node.inputs[1]) or 0) < 1
    if is_root or node.op_type in ("Log", "Reciprocal", "Sqrt"):
        return inputs_of(node)[:1]
    return inputs_of(node)[1:] if node.op_type == "Div" else []


def _passes_on(node: ir.Node) -> bool:
    """Not the square in a norm, nor the product in a SiLU: these would reach the activations of whole networks."""
    if node.op_type == "Mul":
        x, y = (gate.inputs[0] if (gate := producer(each, "Sigmoid")) else each for each in node.inputs)
        return x is not y
    return node.op_type in _PASSING_ON or node.op_type in kinds.REDUCTIONS
