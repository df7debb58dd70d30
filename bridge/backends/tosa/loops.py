"""Loops. TOSA tests the state before each round; ONNX counts the rounds, and has each round vote on the next."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.backends.tosa.control import captured_by, parameters_for
from bridge.backends.tosa.lowering import LOWERINGS, Lowering, storage_type
from bridge.errors import UnsupportedError
from bridge.hub.folding import fold
from bridge.hub.ranges import Range
from bridge.hub.values import (
    attributes_of,
    constant,
    data_of,
    dtype_of,
    inputs_of,
    is_static,
    scalar_of,
    shape_of,
    static_shape,
    subgraphs_of,
)
from bridge.tosa.graph import Block, DType, Tensor

_ENDLESS = 2**31 - 1  # as a trip count

# What goes from round to round, in this order: the values that ONNX carries, those that the body reads around it, the
# results that it stacks, and where they are needed "limit" (of rounds), "count" (of rounds done) and "verdict".
_State = dict[ir.Value | str, Tensor]


@LOWERINGS.register("Loop")
def _loop(
    e: Lowering, trips: ir.Value | None, enters: ir.Value | None, *starts: ir.Value, body: ir.Graph
) -> list[Tensor]:
    loop = _Loop(e, trips, enters, starts, body)
    if not all(map(is_static, loop.carried)):
        raise UnsupportedError("what it carries changes its shape from round to round, and TOSA's shapes are static")
    first = loop.first_state()
    blocks = {"cond_graph": loop.condition(first), "body_graph": loop.round(first)}
    ends = e.many("WHILE_LOOP", [*first.values()], [tensor.dtype for tensor in first.values()], **blocks)
    last = dict(zip(first, ends, strict=True))
    stacks = [e.reshape(last[stack], static_shape(stack)) for stack in loop.stacks]
    return [last[value] for value in loop.carried] + stacks


class _Loop:
    def __init__(
        self, e: Lowering, trips: ir.Value | None, enters: ir.Value | None, starts: Sequence[ir.Value], body: ir.Graph
    ) -> None:
        self.e, self.enters, self.starts, self.body = e, enters, starts, body
        self.trips = None if (scalar_of(trips) or 0) >= _ENDLESS else trips
        self.counter, self.going, *self.carried = body.inputs
        self.verdict, *results = body.outputs
        self.following, self.rows = results[: len(starts)], results[len(starts) :]
        self.stacks = e.node.outputs[len(starts) :]  # each round adds one of `rows` to each
        self.captured = captured_by(body)
        self.own_test = None if enters is None else _own_test(enters, starts, body)

    def first_state(self) -> _State:
        e = self.e
        state: _State = dict(zip(self.carried, map(e.take, self.starts), strict=True))
        state.update((value, e.take(value)) for value in self.captured)
        for stack in self.stacks:
            rounds, *row = static_shape(stack)
            zero = e.const(np.zeros((1, 1, 1)), storage_type(dtype_of(stack)))
            state[stack] = e.tile(e.storable(zero), [1, rounds, math.prod(row)])
        if self.trips is not None and data_of(self.trips) is None:
            state["limit"] = e.reshape(e.whole(self.trips), [])
        if self.trips is not None or self.stacks or self.counter.uses() or self.counter.is_graph_output():
            state["count"] = e.const(0, DType.INT32)
        if self.enters is not None and self.own_test is None:
            state["verdict"] = e.reshape(e.take(self.enters), [])
        return state

    def condition(self, first: _State) -> Block:
        # Between two rounds, the state holds what the earlier one gave.
        e, given = self._scope(first, self.following)
        verdicts = [given["verdict"]] if "verdict" in given else []
        if self.own_test is not None:
            e.lower(self.own_test)
            verdicts.append(e.reshape(e.take(self.verdict), []))
        if self.trips is not None:
            limit = given.get("limit") or e.const(self._constant_rounds(), DType.INT32, self.trips.name or "")
            verdicts.append(e.binary("GREATER", limit, given["count"]))
        may_fail = [each for each in verdicts if each.data is None or not each.data.all()]
        goes_on = e.combine("LOGICAL_AND", may_fail) if may_fail else e.const(True, DType.BOOL)
        return e.block("condition", [*given.values()], [goes_on])

    def round(self, first: _State) -> Block:
        e, given = self._scope(first, self.carried)
        if "count" in given:
            e.tensors[self.counter] = e.reshape(given["count"], static_shape(self.counter))
            e.findings.ranges.known[self.counter] = Range(0, (self._constant_rounds() or _ENDLESS) - 1)
        e.lower(self.body)
        results = dict(given)
        results.update(zip(self.carried, map(e.take, self.following), strict=True))
        for stack, row in zip(self.stacks, self.rows, strict=True):
            place, filling = e.reshape(given["count"], [1, 1]), e.reshape(e.take(row), [1, 1, -1])
            results[stack] = e.op("SCATTER", given[stack], place, e.storable(filling))
            e.findings.ranges.join(stack, [row])
        if "count" in given:
            results["count"] = e.offset(given["count"], 1)
        if "verdict" in given:
            results["verdict"] = e.reshape(e.take(self.verdict), [])
        return e.block(self.body.name or "body", [*given.values()], [*results.values()])

    def _scope(self, first: _State, meanings: Sequence[ir.Value]) -> tuple[Lowering, _State]:
        """A new block and its parameters, of which the carried ones stand for `meanings`."""
        e, given = Lowering(self.e.findings), dict(zip(first, parameters_for([*first.values()]), strict=True))
        for value, key in zip((*meanings, *self.captured), (*self.carried, *self.captured), strict=True):
            e.tensors.setdefault(value, given[key])
        e.tensors[self.going] = e.const(np.ones(static_shape(self.going)), DType.BOOL)  # or there were no such round
        return e, given

    def _constant_rounds(self) -> int:
        """0 unless the trip count is a positive constant."""
        return max(int(scalar_of(self.trips) or 0), 0)


def _own_test(enters: ir.Value, starts: Sequence[ir.Value], body: ir.Graph) -> list[ir.Node] | None:
    """The nodes that make a round's verdict from the new state, if the same operators make `enters` from the first.

    A `while` of any source reaches the hub in that form, and so gets its condition back.
    """
    going, (verdict, *following) = body.inputs[1], body.outputs
    # What stands for each value of the body before the first round. Of two for one value, the earlier counts.
    first = {going: constant(np.ones(static_shape(going), bool))}
    first |= dict(reversed([*zip(following, starts, strict=False)]))
    first = {value: start for value, start in first.items() if value.const_value is None}
    needed, nodes = {verdict}, []
    for node in reversed(body):
        if any(value in needed and value not in first for value in node.outputs):
            nodes.append(node)
            needed.update(inputs_of(node))
    if any(value in needed and value not in first for value in body.inputs):
        return None
    for node in reversed(nodes):
        if (counterpart := _counterpart(node, [first.get(value, value) for value in inputs_of(node)])) is None:
            return None
        first[node.outputs[0]] = counterpart
    return nodes[::-1] if _are_equal(first.get(verdict, verdict), enters) else None


def _counterpart(node: ir.Node, operands: list[ir.Value]) -> ir.Value | None:
    """What `node` gives for these operands, where that is a constant or has been computed before the loop."""
    if subgraphs_of(node) or len(node.outputs) > 1 or None in node.inputs:
        return None
    if node.op_type == "Identity":
        return operands[0]
    result, attributes = (dtype_of(node.outputs[0]), shape_of(node.outputs[0])), attributes_of(node)
    if (varying := next((value for value in operands if data_of(value) is None), None)) is None:
        data = fold(node.op_type, [*map(data_of, operands)], attributes, result)
        return None if data is None else constant(data)
    for other in (use.node for use in varying.uses() if use.node.op_type == node.op_type):
        is_alike = attributes_of(other) == attributes and len(inputs_of(other)) == len(other.inputs) == len(operands)
        if is_alike and all(map(_are_equal, inputs_of(other), operands)):
            return other.outputs[0]
    return None


def _are_equal(first: ir.Value, second: ir.Value) -> bool:
    one, other = data_of(first), data_of(second)
    if one is None or other is None:
        return first is second
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
