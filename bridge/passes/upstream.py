"""The backward walk of the passes that ask what a value leads to, such as a logarithm or an output."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

Operands = Callable[[ir.Node], Iterable[ir.Value]]


def leading_to(nodes: Sequence[ir.Node], ends: Iterable[ir.Value], through: Operands) -> set[ir.Value]:
    """The `ends`, and all values that lead to one. `through` gives the operands of a node that reach its results.

    `nodes` are in the order of computing. For `Log(Neg(Exp(x)))`, with the Log's operand as the end and a `through`
    that passes only Neg, they are the results of Neg and Exp.
    """
    found = set(ends)
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs):
            found.update(through(node))
    return found
