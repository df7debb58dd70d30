"""Walks the functions of a TF program, and hands each operator that an output depends on to its lowering."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge import limits
from bridge.errors import Blocker, InvalidModelError, UnsupportedError
from bridge.frontends.aliases import markable
from bridge.frontends.mlir.tf.schemas import FREEZE, OPERATORS, Item, TensorList, check_call, meaningful
from bridge.frontends.tensorflow.checks import require
from bridge.hub.builder import new_graph
from bridge.hub.inference import Result
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.names import Names
from bridge.hub.origin import Origin
from bridge.hub.refusals import placeholder
from bridge.hub.shapes import Shape, compatible, merge, show
from bridge.hub.sizes import SizeBuilder
from bridge.hub.tensors import Port
from bridge.hub.values import dtype_of, retype, shape_of
from bridge.mlir import elements
from bridge.mlir.executor_forms import CONTROL
from bridge.mlir.program import FREE_OPERATIONS, Program
from bridge.mlir.syntax import Operation, Region, TensorType, Type, Value

# None stands for the result of a refused operator, where the file does not state a shape to go on with.
Scope = ChainMap[Value, Item | None]

_INDEXING = ("tf.Gather", "tf.ScatterNd", "tf.TensorList", "tf.TensorScatter")  # a negative index is an error
_TOTALS = ("tf.Mean", "tf.Prod", "tf.Sum")  # of integers, they keep every low bit
_WAYS_OUT = {
    "Variable": f"the weights are not in the file; {FREEZE}",
    "VarHandle": f"the weights are not in the file; {FREEZE}",
    "Resource": f"the weights are not in the file; {FREEZE}",
    "Random": "its result differs from run to run; export the model with training=False",
    "Xla": "it belongs to XLA; export the model without jit_compile",
}


class _Blocked(Exception):
    """A region's result depends on a refused operator."""


@dataclass
class Context:
    """What all the lowerings of one program share."""

    program: Program
    main: ir.Graph
    static: bool  # the target has no dynamic shapes, so loops are unrolled where they can be
    wanted: frozenset[str]  # the tensors that the model is to end at
    names: Names = field(default_factory=Names)
    given: dict[Operation, ir.Value] = field(default_factory=dict)  # placeholders, and constants once they are read
    blockers: list[Blocker] = field(default_factory=list)
    lost_track: bool = False  # of a refused operator, which only other refused ones read
    has_selected: bool = False  # a tf.Where was lowered, so a dynamic size may well be 0
    lowered: int = 0  # operators so far, each round of an unrolled loop counted
    _needed: dict[Region, tuple[list[Operation], set[Value]]] = field(default_factory=dict)

    def needed(self, region: Region) -> tuple[list[Operation], set[Value]]:
        """The operators that a region's results depend on, and the values that those read."""
        if region not in self._needed:
            operations, read = [], {value for last in region.operations[-1:] for value in tensors(last.operands)}
            for op in reversed(region.operations[:-1]):
                if not read.isdisjoint(op.results):
                    operations.append(op)
                    read.update(value for inner in op.walk() for value in tensors(inner.operands))
            self._needed[region] = operations[::-1], read
        return self._needed[region]

    def placeholders(self, region: Region) -> Iterator[Operation]:
        for op in self.needed(region)[0]:
            if op.name == "tf.Placeholder":
                yield op
            for inner in op.regions:
                yield from self.placeholders(inner)


class Lowering(SizeBuilder):
    """A builder that also knows the operation being lowered, and the values that it can see."""

    def __init__(self, context: Context, graph: ir.Graph, operation: Operation, scope: Scope) -> None:
        super().__init__(graph, Origin(operation.name, operation.title, context.program.place(operation)))
        self.state(
            in_domain=operation.name.startswith(_INDEXING), overflow="wraps" if operation.name in _TOTALS else None
        )
        self.context, self.operation, self.scope = context, operation, scope

    @property
    def result_count(self) -> int:
        return len(tensors(self.operation.results))

    @property
    def result_type(self) -> np.dtype:
        return self.type_of_result(0)

    def type_of_result(self, index: int) -> np.dtype:
        require(index < self.result_count, f"it should have {index + 1} result(s)")
        kind = self.operation.results[index].type
        if (dtype := element_type(kind)) is None:
            raise UnsupportedError(f"bridge has no tensors of type {kind}; export the part that computes on numbers")
        return dtype

    def nested(self, inputs: Sequence[ir.Value], name: str) -> "Lowering":
        return Lowering(self.context, new_graph(inputs, name), self.operation, self.scope)

    def function(self, callee: Any) -> Region:
        return self.context.program.body(self.operation, callee)

    def inline(self, region: Region, arguments: Sequence[Item]) -> list[Item]:
        """Lowers the operators of `region` into this graph."""
        results = self.inline_partly(region, arguments)
        if None in results:
            raise _Blocked
        return [result for result in results if result is not None]

    def inline_partly(self, region: Region, arguments: Sequence[Item]) -> list[Item | None]:
        """Like `inline`, with None for each result that a refusal blocks."""
        program = self.context.program
        ending, (operations, read) = program.ending(self.operation, region), self.context.needed(region)
        if len(region.arguments) != len(arguments):
            raise program.invalid(self.operation, f"it gives {len(arguments)} values for {len(region.arguments)}")
        scope = self.scope.new_child(dict(zip(region.arguments, arguments, strict=True)))
        for op in operations:
            results = Lowering(self.context, self.graph, op, scope).apply(read)
            scope.update(zip(tensors(op.results), results, strict=False))
        return [scope[value] for value in tensors(ending.operands)]

    def apply(self, read: set[Value]) -> Sequence[Item | None]:
        """Lowers the operation. `read` is what the rest of its region needs."""
        op, program = self.operation, self.context.program
        stated, operands = tensors(op.results), [self.scope[value] for value in tensors(op.operands)]
        present = [operand for operand in operands if operand is not None]
        self.context.lowered += 1
        if self.context.lowered > limits.MAX_REUSE * (FREE_OPERATIONS + program.size):
            raise program.unsupported(program.entry, "its nested loops take too many passes to find their shapes")
        try:
            if op.name in OPERATORS and len(present) < len(operands):
                raise _Blocked
            results = self._call(present)
            if not read.isdisjoint(stated[len(results) :]):
                raise UnsupportedError("only its first result can be computed; export the model with training=False")
            pairs = zip(results, stated, strict=False)
            return [self._settled(y, value) if isinstance(y, ir.Value) else y for y, value in pairs]
        except _Blocked:
            return [None] * len(stated)
        except UnsupportedError as error:
            if _is_located(error, program):
                raise
            self.context.lost_track |= len(present) < len(operands)
            return self._refused(present, stated, str(error))
        except InvalidModelError as error:
            if _is_located(error, program):
                raise
            raise program.invalid(op, str(error)) from None

    def _call(self, operands: list[Item]) -> Sequence[Item | None]:
        op, attributes = self.operation, meaningful(self.operation.attributes)
        if op.name in OPERATORS:
            check_call(OPERATORS[op.name], operands, attributes)
        elif way_out := next((text for word, text in _WAYS_OUT.items() if word in op.name), None):
            raise UnsupportedError(way_out)
        results = OPERATORS.call(op.name, self, operands, attributes)
        results = [results] if isinstance(results, ir.Value | TensorList) else results
        partly = op.name.startswith("tf.FusedBatchNorm")  # its other results serve training
        require(partly or len(results) == self.result_count, f"it should have {len(results)} result(s)")
        return results

    def _settled(self, result: ir.Value, value: Value) -> ir.Value:
        """Holds a result to the type that the file states, which may know more about its shape."""
        dtype, shape, stated = dtype_of(result), shape_of(result), stated_shape(value.type)
        wanted = element_type(value.type)
        fits = wanted is not None and wanted == dtype and (stated is None or compatible(shape, stated))
        require(fits, f"it computes {dtype} {show(shape)}, which is not a {value.type}")
        limits.check_size(value.name, shape)
        name, is_main = self.operation.label or value.name, self.graph is self.context.main
        if is_main and name in self.context.wanted:
            result = markable(self, result, name)
        if result.producer() is None or result.graph is not self.graph:
            return result
        retype(result, dtype, shape if stated is None else merge(shape, stated))
        if is_main and mark_of(result) is None:
            set_mark(result, Port(self.context.names.claim(name), dtype, shape_of(result), self.origin))
        return result

    def _refused(self, operands: list[Item], stated: list[Value], reason: str) -> Sequence[Item | None]:
        origin = self.origin
        self.context.blockers.append(Blocker(origin.kind, origin.name, origin.location, reason))
        results: list[Result] = []
        for value in stated:
            dtype, shape = element_type(value.type), stated_shape(value.type)
            if dtype is None or shape is None:
                return [None] * len(stated)
            limits.check_size(value.name, shape)
            results.append((dtype, shape))
        return placeholder(self, [x for x in operands if isinstance(x, ir.Value)], results, reason)


def _is_located(error: Exception, program: Program) -> bool:
    """Whether the message already points into the file."""
    return str(error).startswith(f"{program.document.text.name}:")


def tensors(values: Sequence[Value]) -> list[Value]:
    """Without the executor's control tokens."""
    return [value for value in values if value.type != CONTROL]


def element_type(kind: Type) -> np.dtype | None:
    """None unless it is a tensor of plain numbers."""
    if not isinstance(kind, TensorType) or kind.element.body or (held := elements.storage(kind.element)) is None:
        return None
    return None if held.bits in (4, 48) or held.name.startswith("f8") else held.dtype


def stated_shape(kind: Type) -> Shape | None:
    return kind.shape if isinstance(kind, TensorType) else None
