"""Branches and loops."""

from collections.abc import Sequence

import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.frontends.loops import body_inputs, forms_of
from bridge.frontends.onnx.lowering import OPERATORS, Held, Lowering
from bridge.hub.inference import OperandMismatch, Result
from bridge.hub.values import data_of, dtype_of, producer, rank_of, scalar_of, shape_of
from bridge.passes.unroll.copying import abandon


def _lowered(inner: Lowering, body: ir.Graph, count: int) -> ir.Graph:
    """A branch or a loop body, which has `count` results."""
    results = inner.inline(body, inner.graph.inputs)
    tensors = [each for each in results if isinstance(each, ir.Value)]
    if len(results) != count or len(body.inputs) != len(inner.graph.inputs):
        raise InvalidModelError(f"its subgraph {body.name!r} has the wrong number of inputs or outputs")
    if len(tensors) < count:
        raise UnsupportedError("it returns a sequence; export the model with plain tensors")
    if cause := next(filter(None, map(inner.context.unknown.get, tensors)), None):
        raise UnsupportedError(f"{cause.meta['origin']} inside it: {cause.attributes.get_string('reason')}")
    return inner.finish(tensors)


def _either(x: ir.Value, y: ir.Value) -> Result:
    """The type of a value that may be one or the other."""
    if dtype_of(x) != dtype_of(y):
        raise InvalidModelError("a value changes its type in it")
    if rank_of(x) != rank_of(y):
        raise UnsupportedError("the rank of its result is known only at run time; fix the inputs with --input-shape")
    return dtype_of(x), tuple(m if m == n else None for m, n in zip(shape_of(x), shape_of(y), strict=True))


@OPERATORS.register("If")
def _if(b: Lowering, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph) -> Sequence[Held]:
    if (known := data_of(condition)) is not None:
        return Lowering(b.graph, b.context, b).inline(then_branch if known.all() else else_branch, [])
    sources, branches, mismatches = {"then_branch": then_branch, "else_branch": else_branch}, {}, {}
    for key, body in sources.items():
        inner = b.scope([], body.name or "branch")
        try:
            branches[key] = _lowered(inner, body, len(b.source.outputs))
        except OperandMismatch as error:
            abandon(inner.graph)
            mismatches[key] = error
    if not mismatches:
        results = [*map(_either, *(branch.outputs for branch in branches.values()))]
        return b.node("If", [condition], results, branches)
    unfit, mismatch = next(iter(mismatches.items()))
    if not branches:
        raise mismatch
    # The source fails wherever it takes that branch, so every run that gives a result takes the other.
    ((key, branch),) = branches.items()
    abandon(branch)
    b.context.notes.append(
        f"{b.origin} always takes its {key}, since its {unfit} cannot run at these sizes: {mismatch}"
    )
    return Lowering(b.graph, b.context, b).inline(sources[key], [])


@OPERATORS.register("Loop")
def _loop(
    b: Lowering, count: ir.Value | None, condition: ir.Value | None, *start: ir.Value, body: ir.Graph
) -> list[ir.Value]:
    carried = forms_of(start)
    while True:  # a size that the body changes turns dynamic, which may change another
        inputs = body_inputs(carried)
        graph = _lowered(b.scope(inputs, body.name or "body"), body, 1 + len(b.source.outputs))
        wider = [*map(_either, inputs[2:], graph.outputs[1:])]
        if wider == carried:
            break
        carried = wider
        abandon(graph)
    rounds = _rounds(count, condition, graph)
    stacked = [(dtype, (rounds, *shape)) for dtype, shape in forms_of(graph.outputs[1 + len(start) :])]
    return b.node("Loop", [count, condition, *start], carried + stacked, {"body": graph})


def _rounds(count: ir.Value | None, condition: ir.Value | None, body: ir.Graph) -> int | None:
    """How often a loop runs, if nothing but a constant count ends it."""
    verdict: ir.Value | None = body.outputs[0]
    while (copy := producer(verdict, "Identity")) is not None:
        verdict = copy.inputs[0]
    goes_on = (condition is None or scalar_of(condition)) and (verdict is body.inputs[1] or scalar_of(verdict))
    rounds = scalar_of(count)
    return int(rounds) if goes_on and rounds is not None and 0 < rounds < 2**31 else None
