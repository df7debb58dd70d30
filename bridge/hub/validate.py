"""The invariants of a hub. The tests check them after every pass; a violation is a fault in bridge."""

import math
from collections import defaultdict

import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.inference import infer
from bridge.hub.marks import marked_values
from bridge.hub.model import Hub
from bridge.hub.shapes import Shape, compatible, show
from bridge.hub.tensors import Port
from bridge.hub.values import attributes_of, dtype_of, inputs_of, is_symbolic_constant, producer, shape_of, subgraphs_of


class InvalidHub(AssertionError):
    """The hub breaks one of its invariants."""


class Validator:
    """An observer for `run_passes`. It validates the hub after each pass, and that no approximate mark was lost."""

    def __init__(self) -> None:
        self._approximate: list[list[Port]] = []

    def __call__(self, after: str, hub: Hub) -> None:
        validate(hub)
        names = {mark.name for _, mark in marked_values(hub.graph)}
        for marks in self._approximate:
            is_kept = any(mark.name in names or mark.origin in hub.made_exact for mark in marks)
            _require(is_kept, f"the approximate mark of {marks[0].name!r} is lost")
        self._approximate = _approximate_marks(hub.graph)


def _approximate_marks(graph: ir.Graph) -> list[list[Port]]:
    """Grouped by the computed value that they rearrange, since one mark of each group is enough."""
    groups: dict[ir.Value, list[Port]] = defaultdict(list)
    for value, mark in marked_values(graph):
        if mark.bound.is_approximate:
            while node := producer(value, *kinds.REARRANGING):
                value = inputs_of(node)[0]
            groups[value].append(mark)
    return list(groups.values())


def validate(hub: Hub) -> None:
    _check_graph(hub.graph, set())
    for values, ports in ((hub.graph.inputs, hub.inputs), (hub.graph.outputs, hub.outputs)):
        _require(len(values) == len(ports) + len(hub.states), "the graph's interface does not match the hub's ports")
        for value, port in zip(values, ports, strict=False):
            _check_size(value, port)
    for value, mark in marked_values(hub.graph):
        _check_size(value, mark)


def _check_graph(graph: ir.Graph, outer: set[ir.Value]) -> None:
    defined = outer | set(graph.inputs)
    for node in graph:
        _require("origin" in node.meta and "semantics" in node.meta, f"a {node.op_type} has no origin or semantics")
        for value in inputs_of(node):
            is_given = value.const_value is not None or is_symbolic_constant(value)
            _require(value in defined or is_given, "an operand is read before it is computed")
        for value in (*inputs_of(node), *node.outputs):
            _require(value.type is not None and value.shape is not None, "a value has no type or no rank")
        for inner in subgraphs_of(node):
            _check_graph(inner, defined)
        _check_result(node)
        defined.update(node.outputs)
    for value in graph.outputs:
        _require(value in defined or value.const_value is not None, "an output is never computed")


def _check_result(node: ir.Node) -> None:
    """Only where inference is ours: asking ONNX about each node after each pass would double the tests' time."""
    if node.domain or not (node.op_type in kinds.ELEMENTWISE or node.op_type == "Transpose"):
        return
    ((dtype, shape),) = infer(node.op_type, node.inputs, attributes_of(node), 1)
    result = node.outputs[0]
    stated = f"{dtype_of(result)} {show(shape_of(result))}"
    fits = dtype == dtype_of(result) and compatible(shape, shape_of(result))
    _require(fits, f"the result is said to be {stated}, but is {dtype} {show(shape)}")


def _check_size(value: ir.Value, port: Port) -> None:
    sizes = {_element_count(shape_of(value)), _element_count(port.shape)}
    _require(None in sizes or len(sizes) == 1, f"a value of {show(shape_of(value))} cannot hold {port}")


def _element_count(shape: Shape) -> int | None:
    return None if None in shape else math.prod(size or 0 for size in shape)


def _require(holds: bool, violation: str) -> None:
    if not holds:
        raise InvalidHub(violation)
