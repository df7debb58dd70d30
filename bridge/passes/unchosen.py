"""Keeps NaN from arising where the source's result is finite, for a target that has no infinities and no select.

Such a target chooses by arithmetic, which lets a NaN through from the branch that is not chosen, and its division by
zero gives NaN.
"""

from typing import cast

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.model import Hub
from bridge.hub.quantized import MOVES
from bridge.hub.values import FLOAT32, data_of, dtype_of, inputs_of

_TINY, _HUGE = float(np.finfo(np.float32).tiny), 1e38
_DOMAINS = {"Acos": (-1.0, 1.0), "Asin": (-1.0, 1.0), "Log": (_TINY, _HUGE), "Sqrt": (0.0, _HUGE)}
_DIVISORS = {"Div": 1, "Reciprocal": 0}  # the operand that divides
_PASSING_ON = kinds.ELEMENTWISE | kinds.REDUCTIONS | MOVES
# These make the same of a huge number as of an infinity, and those hand it on to them.
_SATURATING = kinds.COMPARISONS | {"Atan", "Clip", "Erf", "Sigmoid", "Tanh"}
_KEEPING_SIZE = kinds.RESHAPES | {"Abs", "Neg", "Transpose", "Where"}
_NEARLY_ZERO = 1e-18  # a quotient by it is huge, and overflows only for a dividend beyond 1e20


def guard_unchosen(hub: Hub) -> None:
    """Functions that lead into a branch get operands inside their domain, and so do divisions that saturate."""
    in_branch: set[ir.Value] = set()
    saturated: set[ir.Value] = set()
    for node in reversed(list(hub.graph)):
        kind, operands = node.op_type, inputs_of(node)
        is_in_branch, is_saturated = not in_branch.isdisjoint(node.outputs), not saturated.isdisjoint(node.outputs)
        if kind in _PASSING_ON and is_in_branch:
            in_branch.update(operands)
        elif kind == "Where":
            in_branch.update(operands[1:])
        if _saturates(node, saturated):
            saturated.update(operands)
        if kind in _DOMAINS and is_in_branch:
            _guard_domain(node)
        elif kind in _DIVISORS and (is_in_branch or is_saturated) and _is_computed_float(operands[_DIVISORS[kind]]):
            if is_in_branch and is_saturated:
                _divide_apart(node, saturated)
            _guard_divisor(node, _NEARLY_ZERO if is_saturated else 1)


def _saturates(node: ir.Node, saturated: set[ir.Value]) -> bool:
    return node.op_type in _SATURATING or (node.op_type in _KEEPING_SIZE and not saturated.isdisjoint(node.outputs))


def _divide_apart(node: ir.Node, saturated: set[ir.Value]) -> None:
    """Readers that do not saturate could overflow on a huge quotient, so they get one with 1 in the place of 0."""
    uses = [use for use in node.outputs[0].uses() if not _saturates(use.node, saturated)]
    if uses:
        (modest,) = Builder.at(node).in_type(node, node.inputs, dtype_of(node.outputs[0]))
        _guard_divisor(cast(ir.Node, modest.producer()), 1)
        for reader, index in uses:
            reader.replace_input_with(index, modest)


def _is_computed_float(x: ir.Value) -> bool:
    return dtype_of(x) == FLOAT32 and data_of(x) is None


def _guard_domain(node: ir.Node) -> None:
    if _is_computed_float(x := inputs_of(node)[0]):
        node.replace_input_with(0, Builder.at(node).op("Clip", x, *_DOMAINS[node.op_type]))


def _guard_divisor(node: ir.Node, for_zero: float) -> None:
    b, index = Builder.at(node), _DIVISORS[node.op_type]
    x = inputs_of(node)[index]
    is_zero = b.cast(b.op("Less", b.op("Abs", x), _TINY), FLOAT32)
    stand_in = is_zero if for_zero == 1 else b.op("Mul", is_zero, for_zero)
    node.replace_input_with(index, b.op("Add", b.op("Clip", x, -_HUGE, _HUGE), stand_in))
