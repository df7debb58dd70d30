"""Keeps NaN from arising where the source has none, for a target that has no select and few infinities.

Such a target chooses by arithmetic, which lets a NaN through from the branch that is not chosen. Its division by zero
and its logarithm of zero give NaN.
"""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.model import Hub
from bridge.hub.values import FLOAT32, clip_limits, data_of, dtype_of, inputs_of, scalar_of

_TINY, _HUGE = float(np.finfo(np.float32).tiny), 1e38
_DOMAINS = {"Acos": (-1.0, 1.0), "Asin": (-1.0, 1.0), "Sqrt": (0.0, _HUGE)}
_DIVISORS = {"Div": 1, "Reciprocal": 0}  # the operand that divides
_PASSING_ON = kinds.ELEMENTWISE | kinds.REDUCTIONS | kinds.SELECTING
# These make the same of a huge number as of an infinity, and those hand it on to them.
_SATURATING = kinds.COMPARISONS | {"Atan", "Clip", "Erf", "Exp", "HardSigmoid", "Max", "Min", "Sigmoid", "Tanh"}
_KEEPING_SIZE = kinds.RESHAPES | {"Abs", "Add", "Neg", "Relu", "Sqrt", "Sub", "Transpose", "Where"}
_LOOK_BACK = 4
_NEARLY_ZERO = 1e-18  # a quotient by it is huge, and overflows only for a dividend beyond 1e20


def guard_nan(hub: Hub) -> None:
    """Functions that lead into a branch get operands inside their domain, and so do divisions that saturate."""
    in_branch: set[ir.Value] = set()
    saturated: set[ir.Value] = set()
    changed: set[ir.Value] = set()  # where the source has NaN or an infinity, these now hold something else
    for node in reversed(list(hub.graph)):
        kind, operands = node.op_type, inputs_of(node)
        is_in_branch, is_saturated = not in_branch.isdisjoint(node.outputs), not saturated.isdisjoint(node.outputs)
        if kind in _PASSING_ON and is_in_branch:
            in_branch.update(operands)
        elif kind == "Where":
            in_branch.update(operands[1:])
        if _saturates(node, saturated):
            saturated.update(operands)
        if (is_in_branch and kind in (*_DOMAINS, "Log")) or (
            (is_in_branch or is_saturated) and _may_divide_by_zero(node)
        ):
            _unmark(node.outputs[0], lambda value: value in in_branch or value in saturated, changed)
        if kind == "Log" and _is_computed_float(operands[0]):
            _guard_logarithm(node, is_in_branch=is_in_branch)
        elif kind in _DOMAINS and is_in_branch:
            _guard_domain(node)
        elif (is_in_branch or is_saturated) and _may_divide_by_zero(node):
            if is_in_branch and is_saturated:
                _divide_apart(node, saturated)
            _guard_divisor(node, _NEARLY_ZERO if is_saturated else 1)


def _unmark(result: ir.Value, is_hidden: Callable[[ir.Value], bool], done: set[ir.Value]) -> None:
    """Until the select or the clamp, what follows a guard is no longer the source's tensor."""
    pending = [result]
    while pending:
        if (value := pending.pop()) not in done and is_hidden(value):
            done.add(value)
            if (mark := mark_of(value)) is not None and not mark.bound.is_approximate:
                set_mark(value, None)
            pending += [each for use in value.uses() for each in use.node.outputs]


def _saturates(node: ir.Node, saturated: set[ir.Value]) -> bool:
    is_scaling = node.op_type == "Mul" and any(scalar_of(x) for x in node.inputs)
    keeps_size = is_scaling or node.op_type in _KEEPING_SIZE
    return node.op_type in _SATURATING or (keeps_size and not saturated.isdisjoint(node.outputs))


def _divide_apart(node: ir.Node, saturated: set[ir.Value]) -> None:
    """Readers that do not saturate could overflow on a huge quotient, so they get one with 1 in the place of 0."""
    uses = [use for use in node.outputs[0].uses() if not _saturates(use.node, saturated)]
    if uses:
        (modest,) = Builder.at(node).in_type(node, node.inputs, dtype_of(node.outputs[0]))
        _guard_divisor(cast(ir.Node, modest.producer()), 1)
        for reader, index in uses:
            reader.replace_input_with(index, modest)


def _may_divide_by_zero(node: ir.Node) -> bool:
    if node.op_type not in _DIVISORS:
        return False
    divisor = inputs_of(node)[_DIVISORS[node.op_type]]
    return _is_computed_float(divisor) and _least(divisor) <= 0


def _is_computed_float(x: ir.Value) -> bool:
    return dtype_of(x) == FLOAT32 and data_of(x) is None


def _guard_domain(node: ir.Node) -> None:
    if _is_computed_float(x := inputs_of(node)[0]):
        node.replace_input_with(0, Builder.at(node).op("Clip", x, *_DOMAINS[node.op_type]))


def _guard_logarithm(node: ir.Node, *, is_in_branch: bool) -> None:
    """That of zero is -inf. In a branch it is finite, since `x * log(x)` would be NaN there even if not chosen."""
    b, x = Builder.at(node), inputs_of(node)[0]
    if _least(x) > 0:
        return
    drop = b.op("Mul", b.cast(b.op("Less", x, _TINY), FLOAT32), _HUGE)
    drop = drop if is_in_branch else b.op("Mul", drop, 4)
    replace(node, [b.op("Sub", b.op("Log", b.op("Clip", x, _TINY, np.inf)), drop)])


def _least(x: ir.Value, depth: int = 0) -> float:
    """A lower bound, from the last few operators."""
    if (data := data_of(x)) is not None:
        return float(data.min(initial=np.inf))
    if (node := x.producer()) is None or depth > _LOOK_BACK:
        return -np.inf
    kind, operands = node.op_type, inputs_of(node)
    bounds = [_least(each, depth + 1) for each in operands[: 2 if kind in ("Add", "Clip", "Max", "Mul") else 1]]
    if kind in ("Abs", "Exp", "Relu", "Sigmoid", "Softmax", "Sqrt") or (kind == "Mul" and operands[0] is operands[1]):
        return 0.0
    if kind == "Max" or (kind == "Clip" and (limits := clip_limits(node)) is not None):
        return max(bounds) if kind == "Max" else min(limits or ())
    if kind == "Add":
        return sum(bounds)
    is_kept = kind in kinds.RESHAPES | {"Transpose"} or (
        kind in ("Mul", "ReduceMean", "ReduceSum") and min(bounds) >= 0
    )
    return math.prod(bounds) if is_kept else -np.inf


def _guard_divisor(node: ir.Node, for_zero: float) -> None:
    b, index = Builder.at(node), _DIVISORS[node.op_type]
    x = inputs_of(node)[index]
    is_zero = b.cast(b.op("Less", b.op("Abs", x), _TINY), FLOAT32)
    stand_in = is_zero if for_zero == 1 else b.op("Mul", is_zero, for_zero)
    node.replace_input_with(index, b.op("Add", b.op("Clip", x, -_HUGE, _HUGE), stand_in))
