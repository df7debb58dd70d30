"""Moves and cancels Transposes.

Values that are joined by operators which work in any order of axes form a region. A region is computed in the one
order that leaves the fewest Transposes on its border.

For example, a frontend wraps each channels-last convolution in two Transposes:

    a = Transpose(Conv(...), [0, 2, 3, 1])      a[1, 6, 6, 8]
    b = Relu(a + bias[8])
    Conv(Transpose(b, [0, 3, 1, 2]), ...)

The Add and the Relu join `a`, the sum and `b` into a region. The Transposes on its border suggest one other order,
[0, 3, 1, 2]. As it is, the border has two Transposes that move 1,152 bytes each. In that order it has none, since each
meets its inverse, and a constant is transposed now and not at run time. So the region moves:

    Conv(Relu(Conv(...) + bias[1, 8, 1, 1]), ...)

An operator that names an axis, such as Concat or Softmax, is told the new one by `axes.reorder`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import discard, graphs, rewrite, set_attributes
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.shapes import Shape, inverse
from bridge.hub.values import (
    axes_of,
    dims_of,
    dtype_of,
    inputs_of,
    is_static,
    perm_of,
    producer,
    rank_of,
    retype,
    shape_of,
)
from bridge.passes.layout.axes import reorder, tensor_positions
from bridge.passes.simplify import moves_data, simplify

Perm = tuple[int, ...]

_INTERFACE = Origin("interface", "layout")


def choose_layouts(hub: Hub, *, channels_first_interface: bool = False) -> None:
    """Gives each region its cheapest order of axes.

    With `channels_first_interface`, input and output images may turn channels first; their ports record it.
    """
    rewrite(hub.graph, dict.fromkeys((*kinds.REDUCTIONS, "ArgMax", "ArgMin"), (_keeping_rank,)))
    simplify(hub)
    # Cancelling comes first: a region that only made a Transpose smaller could take it from one that would cancel it.
    for must_cancel in (True, False):
        for graph in graphs(hub.graph):
            for region in _regions(graph, hub if channels_first_interface and graph is hub.graph else None):
                region.improve(must_cancel=must_cancel)
        simplify(hub)


def _keeping_rank(b: Builder, node: ir.Node) -> ir.Value | None:
    """A reduction can join a region only if it keeps its axes; a Reshape then drops them."""
    x, shape = inputs_of(node)[0], shape_of(node.outputs[0])
    if node.attributes.get_int("keepdims", 1) or rank_of(x) < 3 or shape.count(None) > 1:
        return None
    if node.op_type in kinds.REDUCTIONS and not axes_of(node):
        return None
    return b.reshape(b.again(node, x, keepdims=1), shape)


def _then(first: Sequence[int], second: Sequence[int]) -> Perm:
    """The one Transpose that does the two in a row."""
    return tuple(first[axis] for axis in second)


def _untransposed(value: ir.Value) -> tuple[ir.Value, Perm]:
    if (node := producer(value, "Transpose")) is None:
        return value, tuple(range(rank_of(value)))
    return inputs_of(node)[0], tuple(perm_of(node))


class _Cost(NamedTuple):
    """What the Transposes on a region's border cost. Costs compare in the order of these fields."""

    moves: int  # those that move data
    bytes_moved: int
    idle: int  # those that only reorder axes of size 1


@dataclass
class _Region:
    graph: ir.Graph
    hub: Hub | None  # given if its interface may change
    rank: int
    nodes: dict[ir.Node, None] = field(default_factory=dict)  # in the graph's order
    values: list[ir.Value] = field(default_factory=list)

    @property
    def identity(self) -> Perm:
        return tuple(range(self.rank))

    @property
    def channels_first(self) -> Perm:
        """Takes the channels from the last place to the second."""
        return (0, self.rank - 1, *range(1, self.rank - 1))

    def improve(self, *, must_cancel: bool) -> None:
        """Moves to the cheapest order. With `must_cancel`, only if that leaves fewer Transposes that move data."""
        if (
            self._scales_last_axis()
            and not any(self._cost(self.channels_first))
            and self._keeps_marks(self.channels_first)
        ):
            self._move(self.channels_first)
            return
        others = sorted(set(self._candidates()) - {self.identity})
        choices = [self.identity, *filter(self._keeps_marks, others)]
        if len(choices) == 1:
            return
        costs = {perm: self._cost(perm) for perm in choices}
        best = min(choices, key=costs.__getitem__)
        if best != self.identity and (costs[best].moves < costs[self.identity].moves or not must_cancel):
            self._move(best)

    def _scales_last_axis(self) -> bool:
        """Where no Transpose shows that an input has its channels last, constants for each channel do."""
        if self.hub is None or self.rank < 4 or not any(value.is_graph_input() for value in self.values):
            return False
        if any(node.op_type not in kinds.ELEMENTWISE for node in self.nodes):
            return False
        shapes = [shape_of(value) for _, _, value in self._side_operands()]
        is_per_channel = bool(shapes) and all(set(shape[:-1]) <= {1} for shape in shapes)
        return is_per_channel and not any(self._cost(self.identity))

    def _candidates(self) -> Iterator[Perm]:
        for value in self.values:
            yield inverse(_untransposed(value)[1])
            yield from (tuple(perm_of(use.node)) for use in value.uses() if use.node.op_type == "Transpose")

    def _keeps_marks(self, perm: Perm) -> bool:
        """A mark cannot say "reshaped and then transposed", and an approximate one must not be lost."""
        marked = ((value, mark) for value in self.values if (mark := mark_of(value)) and mark.bound.is_approximate)
        return all(mark.encoded_shape == shape_of(v) or not moves_data(shape_of(v), perm) for v, mark in marked)

    def _ports(self, values: Sequence[ir.Value], count: int, value: ir.Value, perm: Perm) -> list[int]:
        """The places of `value` among the inputs or outputs, if those may take this order of axes."""
        if self.rank < 4 or perm != self.channels_first:
            return []
        places = [index for index, each in enumerate(values) if each is value]
        return places if all(index < count for index in places) else []  # those past `count` are states

    def _free_inputs(self, value: ir.Value, perm: Perm) -> list[int]:
        """A port is free if the caller can give or take it in this order, so that it needs no Transpose."""
        if self.hub is None or not value.is_graph_input():
            return []
        places = self._ports(self.graph.inputs, len(self.hub.inputs), value, perm)
        return [index for index in places if self.hub.inputs[index].perm is None]

    def _free_outputs(self, value: ir.Value, perm: Perm) -> list[int]:
        if self.hub is None or not value.is_graph_output():
            return []
        places = self._ports(self.graph.outputs, len(self.hub.outputs), value, perm)
        return places if all(self.hub.outputs[index].perm is None for index in places) else []

    def _is_inside(self, value: ir.Value, perm: Perm) -> bool:
        return value.producer() in self.nodes or bool(self._free_inputs(value, perm))

    def _outside_uses(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        return [use for use in value.uses() if use.node not in self.nodes or use.idx not in tensor_positions(use.node)]

    def _side_operands(self) -> Iterator[tuple[ir.Node, int, ir.Value]]:
        """Constants, and operands of a lower rank. One number fits any order."""
        for node in self.nodes:
            for index in tensor_positions(node):
                value = node.inputs[index]
                assert value is not None
                if not _joins(value, self.rank) and any(size != 1 for size in shape_of(value)):
                    yield node, index, value

    def _cost(self, perm: Perm) -> _Cost:
        left = [(value, turn, shape) for value, turn, shape in self._border(perm) if turn != self.identity]
        sizes = [
            math.prod(size or 1 for size in shape) * dtype_of(value).itemsize
            for value, turn, shape in left
            if moves_data(shape, turn)
        ]
        return _Cost(len(sizes), sum(sizes), len(left) - len(sizes))

    def _border(self, perm: Perm) -> set[tuple[ir.Value, Perm, Shape]]:
        """The Transposes that this order would need: each with its operand, and that operand's shape by then."""
        needed: set[tuple[ir.Value, Perm, Shape]] = set()
        for value in self.values:
            readers = [node for node, _ in self._outside_uses(value)]
            turns = [tuple(perm_of(node)) for node in readers if node.op_type == "Transpose"]
            is_output = value.is_graph_output() and value.graph is self.graph
            free = bool(self._free_outputs(value, perm))
            if len(turns) < len(readers) or (is_output and not free):
                turns.append(self.identity)
            if self._is_inside(value, perm):
                shape = tuple(shape_of(value)[axis] for axis in perm)
                needed.update((value, _then(inverse(perm), turn), shape) for turn in turns)
            else:
                source, first = _untransposed(value)
                if free or len(readers) < len(value.uses()):  # the region or the interface reads it in the new order
                    turns.append(perm)
                needed.update((source, _then(first, turn), shape_of(source)) for turn in turns)
        for _, _, value in self._side_operands():
            if value.const_value is None:
                needed.add((value, perm, (1,) * (self.rank - rank_of(value)) + shape_of(value)))
        return needed

    def _move(self, perm: Perm) -> None:
        inside = dict.fromkeys(value for value in self.values if self._is_inside(value, perm))
        for node, index, value in list(self._side_operands()):
            b = Builder.at(node)
            node.replace_input_with(index, b.transpose(b.with_rank(value, self.rank), perm))
        self._enter({value for value in self.values if value not in inside}, perm)
        for value in inside:
            self._leave(value, perm)

    def _enter(self, entries: set[ir.Value], perm: Perm) -> None:
        """Turns the values that come from outside, and tells each node the new order."""
        turned: dict[ir.Value, ir.Value] = {}

        def turn(b: Builder, value: ir.Value) -> ir.Value:
            if value not in turned:
                source, first = _untransposed(value)
                turned[value] = b.op("Transpose", source, perm=_then(first, perm))
            return turned[value]

        for node in self.nodes:
            for index in tensor_positions(node):
                if (value := node.inputs[index]) in entries:
                    node.replace_input_with(index, turn(Builder.at(node), value))
            reorder(node, perm)
        for value in filter(entries.__contains__, self.values):
            for index in self._free_outputs(value, perm):
                self.graph.outputs[index] = turn(Builder(self.graph, _INTERFACE), value)
                self._turn_output(index, perm)
            if (transpose := producer(value, "Transpose")) is not None:
                discard(transpose)

    def _leave(self, value: ir.Value, perm: Perm) -> None:
        """Gives a value of the region its new shape, and turns it back for the readers outside."""
        old, mark, free = shape_of(value), mark_of(value), self._free_outputs(value, perm)
        for index in free:
            self._turn_output(index, perm)
        for index in self._free_inputs(value, perm):
            assert self.hub is not None
            self.hub.inputs[index] = self.hub.inputs[index].transposed(perm)
        retype(value, dtype_of(value), tuple(dims_of(value)[axis] for axis in perm))
        if mark is not None and mark.encoded_shape == old:
            set_mark(value, mark.transposed(perm))
        elif moves_data(old, perm) or not is_static(value):
            set_mark(value, None)

        uses = self._outside_uses(value)
        back = Builder.after(value, _INTERFACE, self.graph).transpose(value, inverse(perm))
        for node, index in uses:
            if node.op_type == "Transpose":
                set_attributes(node, perm=_then(inverse(perm), perm_of(node)))
            else:
                node.replace_input_with(index, back)
        if value.is_graph_output() and not free:
            for index in [index for index, output in enumerate(self.graph.outputs) if output is value]:
                self.graph.outputs[index] = back
        if (transpose := back.producer()) is not None:
            discard(transpose)

    def _turn_output(self, index: int, perm: Perm) -> None:
        assert self.hub is not None
        self.hub.outputs[index] = self.hub.outputs[index].transposed(perm)


def _joins(value: ir.Value, rank: int) -> bool:
    return value.const_value is None and rank_of(value) == rank


def _regions(graph: ir.Graph, hub: Hub | None) -> list[_Region]:
    """Finds the regions by union-find: an operator that takes any order of axes joins its operands and results."""
    parents: dict[ir.Value, ir.Value] = {}

    def root(value: ir.Value) -> ir.Value:
        while (parent := parents.setdefault(value, value)) is not value:
            parents[value] = parents[parent]
            value = parents[parent]
        return value

    movable = [node for node in graph if tensor_positions(node)]
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        root(value)
    for node in movable:
        for value in [*inputs_of(node)[: len(tensor_positions(node))], *node.outputs]:
            if _joins(value, rank_of(node.outputs[0])):
                parents[root(value)] = root(node.outputs[0])
    regions: dict[ir.Value, _Region] = {}
    for value in list(parents):
        if root(value) not in regions:
            regions[root(value)] = _Region(graph, hub, rank_of(value))
        regions[root(value)].values.append(value)
    for node in movable:
        regions[root(node.outputs[0])].nodes[node] = None
    return [region for region in regions.values() if region.rank > 1]
