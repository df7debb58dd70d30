"""An operator that changes nothing, such as Identity, leaves no node: its result is another name of its operand."""

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.marks import mark_of
from bridge.options import Options


def wanted_names(options: Options) -> frozenset[str]:
    """What `--outputs` may mean. A comma can part two names, or belong to one."""
    return frozenset(name for each in options.outputs or () for name in (each, *each.split(",")))


def markable(b: Builder, value: ir.Value, name: str) -> ir.Value:
    """A value has one mark, and an input has none. So a wanted name gets a copy, if the value cannot carry it."""
    is_taken = (mark := mark_of(value)) is not None and mark.name != name
    return b.copy(value) if is_taken or value.is_graph_input() else value
