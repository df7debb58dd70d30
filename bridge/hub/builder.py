"""Adds nodes to a hub graph. Every result has a type and a shape, and nodes on constants are folded at once."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from bridge.hub.attributes import make_attributes, plain_attributes
from bridge.hub.folding import fold
from bridge.hub.inference import Result, infer
from bridge.hub.model import COMPOSITE_DOMAIN
from bridge.hub.origin import Origin
from bridge.hub.semantics import PLAIN, Semantics, semantics_of
from bridge.hub.shapes import Shape
from bridge.hub.size_inference import infer_dims, reshaped_dims
from bridge.hub.symbols import Dim, Dims, Size
from bridge.hub.values import (
    attributes_of,
    constant,
    data_of,
    dims_of,
    dtype_of,
    has_known_dims,
    is_static,
    is_symbolic_constant,
    new_value,
    origin_of,
    rank_of,
    shape_of,
    symbolic_constant,
)

# A Python number takes the type of the node's first tensor; a list or tuple is int64. Either may hold open sizes.
Operand = ir.Value | np.ndarray | np.generic | float | Dim | Sequence[Size] | None

StatedResult = tuple[np.dtype, Shape | Dims]

END = np.iinfo(np.int64).max  # as the bound of a Slice, past any axis


def new_graph(inputs: Sequence[ir.Value] = (), name: str = "main") -> ir.Graph:
    return ir.Graph(inputs, [], nodes=[], name=name)


def as_values(operands: Sequence[Operand]) -> list[ir.Value | None]:
    values = [constant(o) if isinstance(o, np.ndarray | np.generic) else o for o in operands]
    dtypes = [dtype_of(value) for value in values if isinstance(value, ir.Value)]
    like = next((dtype for dtype in dtypes if dtype != np.bool_), np.dtype(bool))
    while values and values[-1] is None:
        values.pop()
    return [
        v
        if v is None or isinstance(v, ir.Value)
        else symbolic_constant(v, np.int64 if isinstance(v, Sequence) else like)
        for v in values
    ]


def _has_open_sizes(value: ir.Value | None) -> bool:
    return value is not None and (is_symbolic_constant(value) or (not is_static(value) and has_known_dims(value)))


class Builder:
    """Each node that it adds gets the builder's current `origin` and `semantics`."""

    def __init__(
        self, graph: ir.Graph, origin: Origin, before: ir.Node | None = None, semantics: Semantics = PLAIN
    ) -> None:
        self.graph = graph
        self.origin = origin
        self.semantics = semantics
        self.before = before
        self.behind: ir.Node | None = None

    @classmethod
    def at(cls, node: ir.Node, like: ir.Node | None = None) -> "Builder":
        """Inserts before `node`, in the name of its source operator or that of `like`."""
        assert isinstance(node.graph, ir.Graph)
        return cls(node.graph, origin_of(like or node), node, semantics_of(like or node))

    @classmethod
    def after(cls, value: ir.Value, origin: Origin, graph: ir.Graph, semantics: Semantics = PLAIN) -> "Builder":
        """Inserts as soon as `value` exists. An input has no source operator, so it takes `origin` and `semantics`."""
        if (node := value.producer()) is None:
            return cls(graph, origin, next(iter(graph), None), semantics)
        builder = cls(graph, origin_of(node), semantics=semantics_of(node))
        builder.behind = node
        return builder

    def nested(self, inputs: Sequence[ir.Value], name: str) -> "Builder":
        """For a branch or a loop body."""
        return Builder(new_graph(inputs, name), self.origin, semantics=self.semantics)

    def stand_for(self, node: ir.Node) -> None:
        """From now on, builds in the name of the source operator of `node`."""
        self.origin, self.semantics = origin_of(node), semantics_of(node)

    def state(self, **semantics: Any) -> None:
        """Changes these fields of the semantics, for the nodes that are added from now on."""
        self.semantics = dataclasses.replace(self.semantics, **semantics)

    @contextlib.contextmanager
    def in_domain(self) -> Iterator[None]:
        """Promises that the nodes added meanwhile meet no negative index, and no power that TOSA leaves undefined."""
        before = self.semantics
        self.state(in_domain=True)
        try:
            yield
        finally:
            self.semantics = before

    def finish(self, outputs: Sequence[ir.Value]) -> ir.Graph:
        for value in outputs:
            # ONNX wants each output to be a node's result of its own.
            shared = value.is_graph_output() or value.is_graph_input()
            self.graph.outputs.append(self.copy(value) if shared else self.owned(value))
        return self.graph

    def owned(self, value: ir.Value) -> ir.Value:
        """`value`, or a copy of it if it is a constant or belongs to an enclosing graph: those cannot be outputs."""
        return value if value.graph is self.graph else self.copy(value)

    def copy(self, value: ir.Value) -> ir.Value:
        return self.node("Identity", [value], [(dtype_of(value), shape_of(value))], {})[0]

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """A standard ONNX operator with one result."""
        inputs, attributes = as_values(operands), plain_attributes(attributes)
        results = infer(kind, inputs, attributes, 1)
        if all(value is None or value.const_value is not None for value in inputs):
            folded = fold(kind, [data_of(value) for value in inputs], attributes, results[0])
            if folded is not None:
                return constant(folded, name=inputs[0].name if inputs[0] else None)
        return self.node(kind, inputs, results, attributes)[0]

    def multiple(self, kind: str, count: int, *operands: Operand, **attributes: Any) -> list[ir.Value]:
        inputs = as_values(operands)
        return self.node(kind, inputs, infer(kind, inputs, plain_attributes(attributes), count), attributes)

    def composite(self, kind: str, operands: Sequence[Operand], result: Result, **attributes: Any) -> ir.Value:
        return self.node(kind, operands, [result], attributes, COMPOSITE_DOMAIN)[0]

    def node(
        self,
        kind: str,
        operands: Sequence[Operand],
        results: Sequence[StatedResult],
        attributes: Mapping[str, Any],
        domain: str = "",
    ) -> list[ir.Value]:
        """A node whose results the caller states."""
        outputs = [new_value(dtype, shape) for dtype, shape in results]
        node = ir.Node(domain, kind, as_values(operands), make_attributes(attributes), outputs=outputs)
        node.meta.update(origin=self.origin, semantics=self.semantics)
        if not all(map(is_static, outputs)) and any(map(_has_open_sizes, node.inputs)):
            infer_dims(node)
        if self.behind is not None:
            self.graph.insert_after(self.behind, node)
            self.behind = node
        elif self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return outputs

    def again(self, node: ir.Node, x: ir.Value, **changes: Any) -> ir.Value:
        """The standard operator of `node` with `x` as its first operand. An attribute changed to None is dropped."""
        return self.op(node.op_type, x, *node.inputs[1:], **attributes_of(node) | changes)

    def in_type(self, node: ir.Node, operands: Sequence[Operand], dtype: np.dtype, **changes: Any) -> list[ir.Value]:
        """The operator of `node` on other operands, with results of `dtype`. A result that holds indices stays so."""
        old = dtype_of(node.outputs[0])
        results = [(dtype if dtype_of(y) == old else dtype_of(y), shape_of(y)) for y in node.outputs]
        return self.node(node.op_type, operands, results, attributes_of(node) | changes, node.domain)

    def cast(self, x: ir.Value, dtype: np.dtype | type) -> ir.Value:
        if dtype_of(x) == dtype:
            return x
        overflows = {"saturate": 0} if np.dtype(dtype).name.startswith("float8") else {}
        return self.op("Cast", x, to=dtype, **overflows)

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=list(perm))

    def channels_first(self, x: ir.Value) -> ir.Value:
        return self.transpose(x, [0, rank_of(x) - 1, *range(1, rank_of(x) - 1)])

    def channels_last(self, x: ir.Value) -> ir.Value:
        return self.transpose(x, [0, *range(2, rank_of(x)), 1])

    def reshape(self, x: ir.Value, shape: Sequence[Size | None]) -> ir.Value:
        """One dimension may be None or -1. Any may be an expression of open sizes."""
        if any(isinstance(size, Dim) for size in shape):
            dims = reshaped_dims(dims_of(x), [-1 if size is None else size for size in shape])
            return x if dims == dims_of(x) else self.node("Reshape", [x, dims], [(dtype_of(x), dims)], {})[0]
        sizes = [-1 if size is None else int(size) for size in cast(Shape, shape)]
        if -1 in sizes and is_static(x) and 0 not in sizes:
            sizes[sizes.index(-1)] = math.prod(size or 0 for size in shape_of(x)) // -math.prod(sizes)
        if tuple(sizes) == shape_of(x):
            return x
        return self.op("Reshape", x, sizes, allowzero=1 if 0 in sizes else None)

    def with_rank(self, x: ir.Value, rank: int) -> ir.Value:
        """Adds the leading axes that broadcasting implies."""
        missing = rank - rank_of(x)
        if missing and is_static(x):
            return self.reshape(x, (1,) * missing + shape_of(x))
        return self.op("Unsqueeze", x, list(range(missing))) if missing else x

    def shape(self, x: ir.Value) -> ir.Value:
        return constant(shape_of(x), np.int64) if is_static(x) else self.op("Shape", x)

    def offset(self, x: ir.Value, amount: float) -> ir.Value:
        return self.op("Add", x, amount) if amount else x


class Visitor(Builder):
    """Goes from node to node, and builds the replacement of each in front of it."""

    def visit(self, node: ir.Node) -> None:
        self.stand_for(node)
        self.before = node

    @property
    def source(self) -> ir.Node:
        """The node that is being visited."""
        assert self.before is not None
        return self.before

    @property
    def result(self) -> ir.Value:
        return self.source.outputs[0]
