"""How many nodes the functions, branches and loop bodies of a model may unfold into, worked out before they do."""

import math
from typing import NamedTuple

import onnx_ir as ir

from bridge.limits import FREE_INLINED, MAX_INLINED, MAX_NESTING, MAX_RETRIES


class Allowance(NamedTuple):
    nodes: int
    refusal: str


def allowance_of(model: ir.Model) -> Allowance:
    """A model that is bound to pass the limit gets little, so that it is refused at once, and at the place."""
    once = _unfolded(model, model.graph, {}, 0) - len(model.graph)
    refusal = "its functions and loops unfold into more than {:,} nodes; export the model with fewer levels of them"
    nodes = int(min(FREE_INLINED + MAX_RETRIES * once, MAX_INLINED))
    return Allowance(FREE_INLINED if once > MAX_INLINED else nodes, refusal.format(nodes))


def _unfolded(model: ir.Model, body: ir.Graph | ir.Function, known: dict[object, float], depth: int) -> float:
    """The number of nodes with each call inlined, and each branch and loop body taken once."""
    if depth > MAX_NESTING:
        return math.inf
    total: float = len(body)
    for node in body:
        for each in node.attributes.values():
            if isinstance(each.value, ir.Graph):
                total += _unfolded(model, each.value, known, depth + 1)
        if (function := model.functions.get(name := node.op_identifier())) is not None:
            if name not in known:
                known[name] = _unfolded(model, function, known, depth + 1)
            total += known[name]
    return total
