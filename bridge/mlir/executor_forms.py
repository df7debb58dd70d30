"""The custom forms of tf_executor, in which TensorFlow wraps a graph that no pass has simplified."""

from collections.abc import Sequence

from bridge.mlir.forms import terminator
from bridge.mlir.parsing import Form, Parser
from bridge.mlir.syntax import Named, Operation, Type

CONTROL = Named("!tf_executor.control")  # orders operations, and holds no data


def _graph(p: Parser, op: Operation) -> Sequence[Type]:
    """Its results are the tensors that its last operation lists."""
    op.regions = [p.region()]
    op.attributes |= p.optional_dictionary()
    return [value.type for last in op.regions[0].operations[-1:] for value in last.operands if value.type != CONTROL]


def _island(p: Parser, op: Operation) -> Sequence[Type]:
    """An island that wraps one operation becomes that operation, with one more result."""
    if p.sees(b"("):
        p.listed(b"(", p.operand, b")")
    if not p.keyword(b"wraps"):
        return [*_graph(p, op), CONTROL]
    op.offset = p.position
    return [*p.generic(op), CONTROL]


FORMS: dict[str, Form] = {
    "tf_executor.graph": _graph,
    "tf_executor.island": _island,
    "tf_executor.fetch": terminator,
    "tf_executor.yield": terminator,
}
