"""A mark on a hub value names the source tensor that the value still holds. Verification compares the two.

A pass may drop an exact mark. It must keep an approximate one: verification replaces that tensor with the source's, so
that its error cannot spread and hide a fault further on.
"""

import onnx_ir as ir

from bridge.hub.tensors import Port


def mark_of(value: ir.Value) -> Port | None:
    return value.meta.get("mark")


def set_mark(value: ir.Value, port: Port | None) -> None:
    """Inputs and constants take no mark, since no layer computes them."""
    if value.producer() is not None:
        value.meta["mark"] = port


def marked_values(graph: ir.Graph) -> list[tuple[ir.Value, Port]]:
    """In the order of computing, without those in branches and bodies."""
    return [(value, mark) for node in graph for value in node.outputs if (mark := mark_of(value))]


def outranks(mark: Port, kept: Port | None) -> bool:
    """Whether `mark` takes the place of `kept` where two tensors become one."""
    return kept is None or (mark.bound.is_approximate and not kept.bound.is_approximate)
