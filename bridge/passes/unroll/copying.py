"""Copies the nodes of loop bodies and branches onto other operands, inferring shapes and folding constants anew."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub import kinds
from bridge.hub.builder import Builder, new_graph
from bridge.hub.composites import expand
from bridge.hub.editing import set_inputs, walk
from bridge.hub.folding import fold
from bridge.hub.inference import Result, infer
from bridge.hub.model import COMPOSITE_DOMAIN
from bridge.hub.semantics import semantics_of
from bridge.hub.shapes import Shape, compatible, merge, show
from bridge.hub.values import (
    attributes_of,
    constant,
    data_of,
    dtype_of,
    is_static,
    new_value,
    operands_of,
    origin_of,
    scalar_of,
    shape_of,
    size_of,
    static_shape,
    subgraphs_of,
)
from bridge.limits import MAX_ROUNDS, MAX_UNROLLED, check_size
from bridge.passes.unroll.lists import read_row, written_row

Operands = Sequence[ir.Value | None]
Copies = dict[ir.Value, ir.Value]  # what stands for each value of a body; any other value stands for itself

_TOO_LONG = (
    f"it would unroll into more than {MAX_ROUNDS:,} rounds or {MAX_UNROLLED:,} nodes; "
    "export its body alone, and repeat that in your program"
)


class CannotUnroll(Exception):
    """A loop is past the limits, or one of its rounds cannot be computed."""


class Unroller:
    """Builds copies of nodes. All that one instance copies counts towards one limit."""

    def __init__(self, keep: Callable[[ir.Node], bool] | None = None) -> None:
        self._keep = keep
        self._copied = 0
        self.row_writes: set[ir.Node] = set()  # the copies that are a ScatterND of one constant row

    def inline(self, b: Builder, node: ir.Node, operands: Operands, copies: Copies) -> list[ir.Value] | None:
        """The results of an If or a Loop without it. None if the node stays, as any other kind does."""
        if not subgraphs_of(node) or (self._keep is not None and self._keep(node)):
            return None
        if node.op_type == "Loop":
            rounds = self._count_rounds(node, operands, copies)
            return None if rounds is None else self._unroll(b, node, operands, copies, rounds)
        if (condition := scalar_of(operands[0])) is None:
            return None
        branch = attributes_of(node)["then_branch" if condition else "else_branch"]
        self._copy_all(b, branch, copies)
        return [copies.get(value, value) for value in branch.outputs]

    def foresee(self, loop: ir.Node) -> list[ir.Value] | None:
        """What unrolling would give, as values that tell their shapes and constants but belong to no model."""
        with _scratch(loop) as b, contextlib.suppress(CannotUnroll):
            return self.inline(b, loop, loop.inputs, {})
        return None

    def copy(self, b: Builder, node: ir.Node, copies: Copies) -> list[ir.Value]:
        """The results of `node` on the copies of its operands, with its origin and semantics."""
        operands = [value and copies.get(value, value) for value in node.inputs]
        if (results := self.inline(b, node, operands, copies)) is not None:
            return results
        b.stand_for(node)
        if subgraphs_of(node):
            return self._copy_with_subgraphs(b, node, operands, copies)
        try:
            results = _copy_plain(b, node, operands)
        except InvalidModelError as error:
            raise CannotUnroll(f"once it is unrolled, {origin_of(node)} fails: {error}; check --input-shape") from None
        if (made := results[0].producer()) is not None and written_row(made) is not None:
            self.row_writes.add(made)
        return results

    def _copy_all(self, b: Builder, nodes: Iterable[ir.Node], copies: Copies) -> None:
        for node in nodes:
            self._copied += 1
            if self._copied > MAX_UNROLLED:
                raise CannotUnroll(_TOO_LONG)
            copies.update(zip(node.outputs, self.copy(b, node, copies), strict=True))

    def _copy_with_subgraphs(self, b: Builder, node: ir.Node, operands: Operands, copies: Copies) -> list[ir.Value]:
        graphs = {}
        for name, graph in attributes_of(node).items():
            inputs = [new_value(dtype_of(value), shape_of(value)) for value in graph.inputs]
            copies.update(zip(graph.inputs, inputs, strict=True))
            inner = b.nested(inputs, graph.name)
            self._copy_all(inner, graph, copies)
            graphs[name] = inner.finish([copies.get(value, value) for value in graph.outputs])
        shapes = [shape_of(value) for value in node.outputs]
        if node.op_type == "If":
            for index, (one, other) in enumerate(zip(*(graph.outputs for graph in graphs.values()), strict=True)):
                if shape_of(one) == shape_of(other):
                    shapes[index] = merge(shapes[index], shape_of(one))
        return b.node(node.op_type, operands, [*zip(map(dtype_of, node.outputs), shapes, strict=True)], graphs)

    def _count_rounds(self, loop: ir.Node, operands: Operands, copies: Copies) -> int | None:
        """Runs only the nodes that the loop's condition depends on. None if the count depends on the data."""
        trips, enters, *starts = (*operands, None)[: max(len(operands), 2)]
        if any(value is not None and scalar_of(value) is None for value in (trips, enters)):
            return None
        limit = None if trips is None else max(int(scalar_of(trips) or 0), 0)
        if limit == 0 or (enters is not None and not scalar_of(enters)):
            return 0
        (body,) = subgraphs_of(loop)
        nodes, needed = _deciding_nodes(body)
        is_alike_each_round = needed.isdisjoint([body.inputs[0], *body.inputs[2:]])
        with _scratch(loop) as b:
            for done, (verdict, *_) in enumerate(self._rounds(b, body, nodes, starts, copies), 1):
                goes_on = scalar_of(verdict)
                # Without a first condition, ONNX says to ignore the body's, but onnxruntime heeds it.
                if goes_on is None or (enters is None and not goes_on):
                    return None
                if not goes_on or done == limit:
                    return done
                if is_alike_each_round or done == MAX_ROUNDS:
                    break
        if limit is None or limit > MAX_ROUNDS:
            raise CannotUnroll(_TOO_LONG)
        return limit

    def _rounds(
        self, b: Builder, body: ir.Graph, nodes: Sequence[ir.Node], starts: Operands, copies: Copies
    ) -> Iterator[list[ir.Value]]:
        """Copies `nodes` round after round without end, and yields the body's outputs after each."""
        carried, going = [value for value in starts if value is not None], constant(True)
        for number in itertools.count():
            copies.update(zip(body.inputs, [constant(number, np.int64), going, *carried], strict=True))
            self._copy_all(b, nodes, copies)
            outputs = [copies.get(value, value) for value in body.outputs]
            carried = outputs[1 : 1 + len(carried)]
            yield outputs

    def _unroll(self, b: Builder, loop: ir.Node, operands: Operands, copies: Copies, count: int) -> list[ir.Value]:
        (body,) = subgraphs_of(loop)
        carried = [value for value in operands[2:] if value is not None]
        stacks: dict[ir.Value, list[ir.Value]] = {value: [] for value in loop.outputs[len(carried) :]}
        before = self._copied
        rounds = itertools.islice(self._rounds(b, body, list(body), carried, copies), count)
        for done, (_, *results) in enumerate(rounds, 1):
            # Judging by the rounds so far refuses nested loops at once, and not only at the limit.
            if before + (self._copied - before) * count // done > MAX_UNROLLED:
                raise CannotUnroll(_TOO_LONG)
            carried = results[: len(carried)]
            for rows, row in zip(stacks.values(), results[len(carried) :], strict=True):
                rows.append(row)
        b.stand_for(loop)
        return carried + [_stack(b, rows, like) for like, rows in stacks.items()]


@contextlib.contextmanager
def _scratch(loop: ir.Node) -> Iterator[Builder]:
    """A builder whose nodes are thrown away."""
    b = Builder(new_graph(), origin_of(loop))
    try:
        yield b
    finally:
        abandon(b.graph)


def abandon(graph: ir.Graph) -> None:
    """Detaches a graph that is not used after all, or the values outside it would still count its nodes as readers."""
    for node in walk(graph):
        set_inputs(node, [])


def _deciding_nodes(body: ir.Graph) -> tuple[list[ir.Node], set[ir.Value]]:
    """The nodes that a body's condition depends on in any round, in their order, and the values that they read."""
    from_last_round = dict(zip(body.inputs[2:], body.outputs[1:], strict=False))
    needed, pending = set(), [body.outputs[0]]
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if value in from_last_round:
            pending.append(from_last_round[value])
        elif (node := value.producer()) is not None and node.graph is body:
            pending += operands_of(node)
    return [node for node in body if not needed.isdisjoint(node.outputs)], needed


def _stack(b: Builder, rows: list[ir.Value], like: ir.Value) -> ir.Value:
    """The scan output `like`, from what each round gave."""
    if not rows:
        return constant(np.zeros([0, *(size or 0 for size in shape_of(like)[1:])], dtype_of(like)))
    if not all(compatible(shape_of(row), shape_of(rows[0])) for row in rows):
        raise CannotUnroll("the results that it stacks differ in shape from round to round; pad them to one shape")
    raised = [b.op("Unsqueeze", row, [0]) for row in rows]
    return b.op("Concat", *raised, axis=0) if len(raised) > 1 else raised[0]


def _copy_plain(b: Builder, node: ir.Node, operands: Operands) -> list[ir.Value]:
    """A node without subgraphs. It leaves no copy if its result is a constant, or one of its operands."""
    kind, attributes, x = node.op_type, attributes_of(node), operands[0] if operands else None
    if x is not None and kind == "Identity":
        return [x]
    if x is not None and kind == "Size" and is_static(x):
        return [constant(size_of(x), np.int64)]
    if x is not None and kind == "Shape":
        sizes = shape_of(x)[attributes.get("start") : attributes.get("end")]
        if None not in sizes:
            return [constant(sizes, np.int64)]
    results = _results(node, operands)
    if kind != "Unsupported" and all(0 in shape and None not in shape for _, shape in results):
        return [constant(np.zeros([size or 0 for size in shape], dtype)) for dtype, shape in results]
    if x is not None and all(value is None or value.const_value is not None for value in operands):
        if (folded := _folded(node, operands, results)) is not None:
            return folded
    elif x is not None and kind == "Expand" and is_static(x) and static_shape(x) == results[0][1]:
        return [x]
    elif kind == "Gather" and (row := read_row(b, operands, attributes.get("axis", 0))) is not None:
        return [row]
    return b.node(kind, operands, results, attributes, node.domain)


def _results(node: ir.Node, operands: Operands) -> list[Result]:
    """The node's types and shapes, with the sizes that the new operands tell."""
    stated = [(dtype_of(value), shape_of(value)) for value in node.outputs]
    was_static = all(is_static(value) for value in (*node.inputs, *node.outputs) if value is not None)
    if was_static or (node.domain and node.op_type not in kinds.ELEMENTWISE):
        return stated
    try:
        found = infer(node.op_type, operands, attributes_of(node), len(stated))
    except UnsupportedError:  # inference cannot tell the rank
        return stated
    return [(dtype, _merged(node, old, new)) for (dtype, old), (_, new) in zip(stated, found, strict=True)]


def _merged(node: ir.Node, stated: Shape, found: Shape) -> Shape:
    if not compatible(stated, found):
        raise InvalidModelError(f"it gives {show(found)} in place of {show(stated)}")
    check_size(origin_of(node).name, found)
    return merge(stated, found)


def _folded(node: ir.Node, operands: Operands, results: Sequence[Result]) -> list[ir.Value] | None:
    if node.domain != COMPOSITE_DOMAIN:
        data = fold(node.op_type, [data_of(value) for value in operands], attributes_of(node), results[0])
        return None if data is None else [constant(data, name=operands[0].name if operands[0] else None)]
    with _scratch(node) as b, contextlib.suppress(UnsupportedError):  # the backend lists it among the refusals
        b.semantics = semantics_of(node)
        values = expand(b, node, list(operands))
        return values if all(value.const_value is not None for value in values) else None
    return None
