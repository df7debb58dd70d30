"""Branches, loops, variables and custom operators. ONNX has no state, so a variable is threaded through as a value."""

import numpy as np
import onnx_ir as ir

from bridge.frontends.tosa.lowering import OPERATORS, Lowering
from bridge.hub.inference import Result
from bridge.hub.model import COMPOSITE_DOMAIN
from bridge.hub.values import dtype_of, new_value, shape_of
from bridge.tosa.graph import Block


def _written(b: Lowering) -> list[str]:
    """The variables that the current operator's blocks write."""
    nested = (op for block in b.operator.blocks for op in block.all_operators())
    return sorted({op.attributes["name"] for op in nested if op.kind == "VARIABLE_WRITE"})


def _results(b: Lowering) -> list[Result]:
    """The operator's own, and then the variables that it writes."""
    variables = [b.variables[name] for name in _written(b)]
    return b.results + [(dtype_of(value), shape_of(value)) for value in variables]


def _store(b: Lowering, names: list[str], values: list[ir.Value]) -> list[ir.Value]:
    """Takes the variables off the end of `values`."""
    count = len(values) - len(names)
    b.variables.update(zip(names, values[count:], strict=True))
    return values[:count]


@OPERATORS.register("COND_IF")
def _cond_if(
    b: Lowering, condition: ir.Value, *arguments: ir.Value, then_graph: Block, else_graph: Block
) -> list[ir.Value]:
    written, branches = _written(b), {}
    for key, block in (("then_branch", then_graph), ("else_branch", else_graph)):
        inner = b.scope([], block.name)
        results = inner.inline(block, arguments)
        branches[key] = inner.finish([*results, *(inner.variables[name] for name in written)])
    return _store(b, written, b.node("If", [condition], _results(b), branches))


@OPERATORS.register("WHILE_LOOP")
def _while_loop(b: Lowering, *arguments: ir.Value, cond_graph: Block, body_graph: Block) -> list[ir.Value]:
    """ONNX tests at the end of the body, so the condition is lowered twice: there, and before the loop."""
    written, results = _written(b), _results(b)
    enters = b.reshape(b.inline(cond_graph, arguments)[0], [])
    carried = [new_value(*result) for result in results]
    inner = b.scope([new_value(np.int64, ()), new_value(bool, ()), *carried], body_graph.name)
    following = inner.inline(body_graph, _store(inner, written, carried))
    repeats = inner.reshape(inner.inline(cond_graph, following)[0], [])
    body = inner.finish([repeats, *following, *(inner.variables[name] for name in written)])
    operands = [None, enters, *arguments, *(b.variables[name] for name in written)]
    return _store(b, written, b.node("Loop", operands, results, {"body": body}))


@OPERATORS.register("VARIABLE_READ")
def _read(b: Lowering, *, name: str) -> ir.Value:
    return b.variables[name]


@OPERATORS.register("VARIABLE_WRITE")
def _write(b: Lowering, x: ir.Value, *, name: str) -> list[ir.Value]:
    b.variables[name] = x
    return []


@OPERATORS.register("CUSTOM")
def _custom(
    b: Lowering, *operands: ir.Value, operator_name: str, domain_name: str, implementation_attrs: bytes
) -> list[ir.Value]:
    payload = ir.Tensor(np.frombuffer(implementation_attrs, np.uint8))
    attributes = {"operator_name": operator_name, "domain_name": domain_name, "implementation_attrs": payload}
    return b.node("Custom", operands, _results(b), attributes, COMPOSITE_DOMAIN)
