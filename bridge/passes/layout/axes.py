"""The operators that work in any order of axes, and how to tell each of them about another order."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.editing import set_attributes, set_inputs
from bridge.hub.values import axes_of, constant, data_of, input_at, inputs_of, pads_of, rank_of, required_ints

Perm = Sequence[int]


def tensor_positions(node: ir.Node) -> range:
    """Which operands share their axes with the results. None do, if the node needs its axes where they are."""
    if node.op_type in kinds.BROADCASTING or node.op_type == "Concat":
        return range(len(node.inputs))
    if node.op_type in kinds.ELEMENTWISE:
        return range(1)
    if node.op_type not in _REORDERINGS or node.attributes.get_int("block_size"):
        return range(0)
    keeps_rank = all(rank_of(value) == rank_of(inputs_of(node)[0]) for value in node.outputs)
    has_known_axes = all(_is_known(input_at(node, index)) for index in _AXIS_OPERANDS.get(node.op_type, ()))
    return range(1 if keeps_rank and has_known_axes else 0)


def reorder(node: ir.Node, perm: Perm) -> None:
    """Adapts `node` to operands that have been transposed by `perm`. Call it while they still have their rank."""
    if node.op_type in _REORDERINGS:
        _REORDERINGS[node.op_type](node, perm)


def _is_known(operand: ir.Value | None) -> bool:
    return operand is None or data_of(operand) is not None


def _ints(numbers: Sequence[int]) -> ir.Value:
    return constant(numbers, np.int64)


def _axis(default: int) -> Callable[[ir.Node, Perm], None]:
    def move(node: ir.Node, perm: Perm) -> None:
        set_attributes(node, axis=perm.index(node.attributes.get_int("axis", default) % len(perm)))

    return move


def _quantization(node: ir.Node, perm: Perm) -> None:
    if rank_of(inputs_of(node)[1]):
        _axis(1)(node, perm)


def _reduction(node: ir.Node, perm: Perm) -> None:
    if axes := axes_of(node):
        set_inputs(node, [node.inputs[0], _ints(sorted(perm.index(axis) for axis in axes))])


def _pad(node: ir.Node, perm: Perm) -> None:
    pads = np.array(pads_of(node))[list(perm)]
    set_inputs(node, [node.inputs[0], _ints(pads.T.ravel().tolist()), *node.inputs[2:3]])


def _slice(node: ir.Node, perm: Perm) -> None:
    starts, given = required_ints(node.inputs[1], "starts"), input_at(node, 3)
    axes = range(len(starts)) if given is None else required_ints(given, "axes")
    moved = constant([perm.index(axis % len(perm)) for axis in axes], np.asarray(data_of(node.inputs[1])).dtype)
    set_inputs(node, [*node.inputs[:3], moved, *node.inputs[4:]])


def _tile(node: ir.Node, perm: Perm) -> None:
    repeats = required_ints(node.inputs[1], "repeats")
    set_inputs(node, [node.inputs[0], _ints([repeats[axis] for axis in perm])])


_REORDERINGS: dict[str, Callable[[ir.Node, Perm], None]] = {
    **dict.fromkeys(kinds.REDUCTIONS, _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "Split"), _axis(0)),
    **dict.fromkeys(("LogSoftmax", "LpNormalization", "Softmax"), _axis(-1)),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantization),
    "Pad": _pad,
    "Slice": _slice,
    "Tile": _tile,
}
# The operands that a reordering has to read.
_AXIS_OPERANDS = {**dict.fromkeys(kinds.REDUCTIONS, (1,)), "Pad": (1, 3), "Slice": (1, 3), "Tile": (1,)}
