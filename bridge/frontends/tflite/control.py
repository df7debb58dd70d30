"""Branches, loops, calls and resource variables. ONNX has no state, so a variable is threaded through as a value."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.loops import abandoned_if_refused, body_inputs, forms_of, lower_while, with_final_shapes
from bridge.frontends.tensorflow.checks import common_shape, require
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.tensors import Handle, Item
from bridge.hub.inference import Result
from bridge.hub.values import data_of, dtype_of, shape_of
from bridge.passes.unroll.copying import abandon
from bridge.tflite.graph import Subgraph, Tensor

Passed = ir.Value | Handle

_NOT_REAL = "it returns a complex tensor or a variable that may differ; return real tensors"


@OPERATORS.register("VAR_HANDLE")
def _handle(b: Lowering, *, container: str, shared_name: str) -> Handle:
    return Handle(container, shared_name)


@OPERATORS.register("READ_VARIABLE")
def _read(b: Lowering, handle: Handle) -> ir.Value:
    if handle not in b.variables:
        raise UnsupportedError(f"the variable {handle.name!r} has no first value here; freeze it when exporting")
    return b.variables[handle]


@OPERATORS.register("ASSIGN_VARIABLE")
def _assign(b: Lowering, handle: Handle, x: ir.Value) -> list[Item]:
    require(dtype_of(b.variables.get(handle, x)) == dtype_of(x), f"it changes the type of {handle.name!r}")
    b.variables[handle] = x
    return []


@OPERATORS.register("CALL_ONCE")
def _call_once(b: Lowering, *, subgraph: int) -> list[Item]:
    """What it assigns is already the variables' first value."""
    if b.depth > 1:
        raise UnsupportedError("it is in a subgraph, so it may run at any time; freeze the variables when exporting")
    return []


@OPERATORS.register("STABLEHLO_COMPOSITE")
def _composite(b: Lowering, *arguments: Item, subgraph: int) -> list[Item]:
    return b.inline(b.subgraph(subgraph), arguments)


def _truth(b: Lowering, results: Sequence[Item]) -> ir.Value:
    flag = results[0] if len(results) == 1 else None
    is_flag = isinstance(flag, ir.Value) and dtype_of(flag) == np.bool_ and set(shape_of(flag)) <= {1, None}
    require(is_flag, "its condition should be one bool")
    assert isinstance(flag, ir.Value)
    return b.reshape(flag, [])


def _values(items: Sequence[Item]) -> list[ir.Value]:
    values = [item for item in items if isinstance(item, ir.Value)]
    if len(values) < len(items):
        raise UnsupportedError(_NOT_REAL)
    return values


def _joined(first: Sequence[Result], second: Sequence[Result]) -> list[Result]:
    require([dtype for dtype, _ in first] == [dtype for dtype, _ in second], "a value changes its type in it")
    return [(dtype, common_shape(one, other)) for (dtype, one), (_, other) in zip(first, second, strict=True)]


@OPERATORS.register("IF")
def _if(b: Lowering, condition: ir.Value, *arguments: Passed, then_subgraph: int, else_subgraph: int) -> list[Item]:
    flag, subgraphs = _truth(b, [condition]), [b.subgraph(then_subgraph), b.subgraph(else_subgraph)]
    if (known := data_of(flag)) is not None:
        return b.inline(subgraphs[0 if known else 1], arguments)
    scopes = [b.scope([], subgraph.name) for subgraph in subgraphs]
    sides = [_values(inner.inline(subgraph, arguments)) for inner, subgraph in zip(scopes, subgraphs, strict=True)]
    written = [key for key, value in b.variables.items() if any(each.variables[key] is not value for each in scopes)]
    for inner, side in zip(scopes, sides, strict=True):
        side += [inner.variables[key] for key in written]
    branches = dict(zip(("then_branch", "else_branch"), map(Lowering.finish, scopes, sides), strict=True))
    results = b.node("If", [flag], _joined(*map(forms_of, sides)), branches)
    count = len(results) - len(written)
    b.variables.update(zip(written, results[count:], strict=True))
    return [*results[:count]]


@OPERATORS.register("WHILE")
def _while(b: Lowering, *arguments: Passed, cond_subgraph: int, body_subgraph: int) -> list[Item]:
    return lower_while(_While(b, b.subgraph(cond_subgraph), b.subgraph(body_subgraph)), list(arguments))


@dataclass
class _While:
    """A WHILE, as `lower_while` takes it."""

    b: Lowering
    condition: Subgraph
    body: Subgraph

    def goes_on(self, state: list[Item]) -> ir.Value:
        return _truth(self.b, self.b.inline(self.condition, state))

    def one_round(self, state: list[Item]) -> list[Item]:
        return self.b.inline(self.body, state)

    def as_loop(self, state: list[Item], enters: ir.Value) -> list[Item]:
        return _loop(self.b, self.condition, self.body, state, enters)

    def refusal_count(self) -> int:
        return len(self.b.context.blockers)

    def try_as_loop(self, state: list[Item], enters: ir.Value) -> list[Item] | None:
        refused, variables = self.refusal_count(), dict(self.b.variables)
        with contextlib.suppress(UnsupportedError):
            results = self.as_loop(state, enters)
            if self.refusal_count() == refused:
                return results
        del self.b.context.blockers[refused:]
        self.b.variables.update(variables)
        return None


def _loop(b: Lowering, condition: Subgraph, body: Subgraph, items: list[Item], enters: ir.Value) -> list[Item]:
    """The Loop carries the tensors that change, and after them the variables that its body turns out to write.

    ONNX tests at the end of the body, so the condition is lowered twice: there, and before the loop.
    """
    require(len(items) == len(body.inputs) == len(body.outputs), "its body should return what it takes")
    # What the body only passes on is read from outside, so that weights stay constants.
    changes = [given is not taken for taken, given in zip(body.inputs, body.outputs, strict=True)]
    places = [index for index, item in enumerate(items) if changes[index] and not isinstance(item, Handle)]
    written: list[Tensor | Handle] = []
    forms = forms_of(_values([items[index] for index in places]))

    def bind(scope: Lowering, values: Sequence[ir.Value]) -> list[Item]:
        scope.variables.update(zip(written, values[len(places) :], strict=True))
        bound = dict(zip(places, values, strict=False))
        return [bound.get(index, item) for index, item in enumerate(items)]

    def carried(scope: Lowering, given: Sequence[Item]) -> list[ir.Value]:
        return _values([*(given[index] for index in places), *(scope.variables[key] for key in written)])

    while True:
        inputs = body_inputs(forms)
        inner = b.scope(inputs, body.name)
        with abandoned_if_refused(inner.graph):
            following = inner.inline(body, bind(inner, inputs[2:]))
            repeats = _truth(inner, inner.inline(condition, following))
            if any(isinstance(old, Handle) and new != old for old, new in zip(items, following, strict=True)):
                raise UnsupportedError(_NOT_REAL)
            assigned = [key for key, value in b.variables.items() if inner.variables[key] is not value]
            more = [key for key in assigned if key not in written]
            wider = _joined(forms, forms_of(carried(inner, following))) + forms_of(b.variables[key] for key in more)
        if wider == forms:
            break
        forms, written = wider, written + more
        abandon(inner.graph)
    if not forms:
        abandon(inner.graph)
        return items
    attributes = {"body": inner.finish([repeats, *carried(inner, following)])}
    results = b.node("Loop", [None, enters, *carried(b, items)], forms, attributes)
    return bind(b, with_final_shapes(b.context.unroller, results))
