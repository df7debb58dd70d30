"""Expresses without NaN the guard that PyTorch's exporters put after the softmax of masked attention.

A row whose scores are all -inf has a softmax of NaN, and the guard makes zeros of it. Its mask tells that row too:

    Before:  w = Softmax(scores + mask);  MatMul(Where(IsNaN(w), 0, w), v)
    After:   MatMul(Softmax(scores + Where(has_keys, mask, 0)), v) * has_keys

A mask of the lowest float gives no NaN, so there the guard just goes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace
from bridge.hub.model import Hub
from bridge.hub.values import (
    FLOAT32,
    LARGEST_FLOAT32,
    data_of,
    dtype_of,
    either_order,
    inputs_of,
    is_float,
    producer,
    rank_of,
    scalar_of,
    sole_consumer,
)

_HUGE = 1e20  # scores are smaller
# The target holds a constant -inf as the lowest float, which is still below this after the least scale.
_MASKED_BELOW, _LEAST_SCALE = -1e30, 1e-4
_FINITE = kinds.CONVOLUTIONS | {"Cos", "Gemm", "MatMul", "Range", "Sigmoid", "Sin", "Softmax", "Tanh"}
_KEEPING = kinds.SELECTING | {"Add", "Cast", "Trilu", "Where"}  # -inf stays -inf
_ARITHMETIC = frozenset({"Abs", "Mul", "Neg", "Relu", "Sub"})


class _Lows(NamedTuple):
    """How a value may come to be -inf."""

    by_constant: bool = False
    by_input: bool = False
    huge_terms: int = 0  # the sum of two overflows

    @property
    def is_finite(self) -> bool:
        return not (self.by_constant or self.by_input or self.huge_terms > 1)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the target could not tell its -inf from the lowest float, which masks in another way."""
        return self.by_constant and (self.by_input or self.huge_terms > 0)


def express_softmax_guards(hub: Hub) -> None:
    """Replaces each guard whose scores can be followed. The others keep their IsNaN, which the target refuses."""
    guards = [(node, softmax) for node in hub.graph if (softmax := _guarded_softmax(node)) is not None]
    if not guards:
        return
    known: dict[ir.Value, _Lows | None] = {}
    for node in hub.graph:
        known.update(dict.fromkeys(node.outputs, _result(node, known)))
    for guard, softmax in guards:
        lows = _lows(inputs_of(softmax)[0], known)
        if lows is not None and lows.is_finite:
            replace(guard, softmax.outputs)
        elif lows is not None and not lows.is_ambiguous:
            _zero_empty_rows(guard, softmax, lows, known)


def _guarded_softmax(node: ir.Node) -> ir.Node | None:
    if node.op_type != "Where" or (test := producer(node.inputs[0], "IsNaN")) is None:
        return None
    _, filler, weights = inputs_of(node)
    is_guard = scalar_of(filler) == 0 and weights is test.inputs[0] and rank_of(filler) <= rank_of(weights)
    return producer(weights, "Softmax") if is_guard else None


def _lows(x: ir.Value, known: Mapping[ir.Value, _Lows | None]) -> _Lows | None:
    """None if it may be NaN or infinite in a way that is not followed."""
    if not is_float(dtype_of(x)):
        return _Lows()
    if (data := data_of(x)) is None:
        return known.get(x, _Lows(by_input=True))
    if not (data < np.inf).all():
        return None
    is_finite = np.isfinite(data)
    return _Lows(by_constant=not is_finite.all(), huge_terms=int((np.abs(data[is_finite]) > _HUGE).any()))


def _result(node: ir.Node, known: Mapping[ir.Value, _Lows | None]) -> _Lows | None:
    kind, operands = node.op_type, inputs_of(node)
    if kind in _FINITE:
        return _Lows()
    is_scaling = _is_scaling(node)
    if not (is_scaling or kind in _KEEPING or kind in _ARITHMETIC):
        return None
    terms = [lows for x in operands if (lows := _lows(x, known)) is not None]
    if len(terms) < len(operands):
        return None
    by_constant = any(each.by_constant for each in terms)
    if by_constant and not (is_scaling or kind in _KEEPING):
        return None
    counts = [each.huge_terms for each in terms]
    huge_terms = min(sum(counts), 2) if kind in ("Add", "Mul", "Sub") else max(counts)
    if is_scaling and huge_terms and _factor(node) > 1:
        huge_terms = 2
    return _Lows(by_constant, any(each.by_input for each in terms), huge_terms)


def _factor(node: ir.Node) -> float:
    """What a Mul or Div multiplies by; 0 unless that is one number."""
    if node.op_type == "Div":
        return 1 / (scalar_of(node.inputs[1]) or np.inf)
    return scalar_of(node.inputs[0]) or scalar_of(node.inputs[1]) or 0.0


def _is_scaling(node: ir.Node) -> bool:
    return node.op_type in ("Div", "Mul") and _LEAST_SCALE <= _factor(node) <= 1 / _LEAST_SCALE


def _zero_empty_rows(guard: ir.Node, softmax: ir.Node, lows: _Lows, known: Mapping[ir.Value, _Lows | None]) -> None:
    b, mask, scores = Builder.at(guard), inputs_of(softmax)[0], None
    rank = rank_of(mask)
    axis = softmax.attributes.get_int("axis", -1) % rank
    if (total := producer(mask, "Add")) is not None:  # the mask is often smaller than the scores
        scores, mask = next((pair for pair in either_order(total) if _lows(pair[0], known) == _Lows()), (None, mask))
    mask = b.with_rank(mask, rank)
    if lows.by_constant:
        is_key = b.op("Greater", mask, _MASKED_BELOW)
    else:  # the target's comparisons stop at the lowest float, but only -inf stays as low when it is halved
        is_key = b.op("Greater", b.op("Mul", mask, 0.5), -0.75 * LARGEST_FLOAT32)
    has_keys = b.op("ReduceMax", b.cast(is_key, FLOAT32), [axis])
    if (data := data_of(has_keys)) is not None and data.all():
        replace(guard, softmax.outputs)
        return
    mask = b.op("Where", b.op("Greater", has_keys, 0), mask, 0)
    weights = b.again(softmax, mask if scores is None else b.op("Add", scores, mask))
    product = sole_consumer(guard.outputs[0], "MatMul")
    if (
        product is None
        or axis != rank - 1
        or product.inputs[1] is guard.outputs[0]
        or rank_of(inputs_of(product)[1]) < 2
    ):
        replace(guard, [b.op("Mul", weights, has_keys)])
        return
    # After the product, the factor leaves the operators in the row that a target's attention layer takes.
    b = Builder.at(product)
    replace(product, [b.op("Mul", b.again(product, weights), has_keys)])
