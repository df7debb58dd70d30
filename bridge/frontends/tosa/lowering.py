"""Walks a TOSA graph and hands each operator to its lowering."""

import math
from collections.abc import Collection, Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.aliases import markable, wanted_names
from bridge.hub.builder import Builder, new_graph
from bridge.hub.editing import prune
from bridge.hub.inference import Result
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.refusals import placeholder
from bridge.hub.registry import Registry
from bridge.hub.semantics import PLAIN, Semantics, TosaForm
from bridge.hub.shapes import merge
from bridge.hub.tensors import Port, State
from bridge.hub.values import constant, dtype_of, inputs_of, new_value, producer, retype, shape_of
from bridge.limits import grow
from bridge.options import Options
from bridge.tosa.graph import Block, DType, Graph, Operator, Tensor

OPERATORS = Registry("bridge has no lowering for it")

# These leave the result of a finite input alone, so they go in the node's semantics and lowerings never see them.
_SEMANTIC_ATTRIBUTES = ("nan_mode", "acc_type", "local_bound")
_BITS = {DType.INT4: 4, DType.INT48: 48}


class Lowering(Builder):
    """A builder that also knows the operator being lowered, and the current value of each variable."""

    operator: Operator

    def __init__(
        self, graph: ir.Graph, origin: Origin, variables: dict[str, ir.Value], semantics: Semantics = PLAIN
    ) -> None:
        super().__init__(graph, origin, semantics=semantics)
        self.variables = variables

    @property
    def result_type(self) -> np.dtype:
        return self.operator.outputs[0].dtype.numpy

    @property
    def results(self) -> list[Result]:
        return [(tensor.dtype.numpy, tensor.shape) for tensor in self.operator.outputs]

    def scope(self, inputs: Sequence[ir.Value], name: str) -> "Lowering":
        return Lowering(new_graph(inputs, name), self.origin, dict(self.variables), self.semantics)

    def inline(
        self, block: Block, arguments: Sequence[ir.Value], *, marked: bool = False, wanted: Collection[str] = ()
    ) -> list[ir.Value]:
        """Lowers the operators of `block` into this graph.

        With `marked`, verification compares their results. Those that are `wanted` by --outputs get a value each.
        """
        values = dict(zip(block.inputs, arguments, strict=True))

        def value_of(tensor: Tensor) -> ir.Value:
            return values[tensor] if tensor.data is None else constant(tensor.data, name=tensor.name)

        for operator in block.operators:
            origin = Origin(operator.kind, operator.name, operator.location)
            step = Lowering(self.graph, origin, self.variables, _semantics(operator))
            results = step.apply(operator, [value_of(tensor) for tensor in operator.inputs])
            for tensor, value in zip(operator.outputs, results, strict=True):
                assert dtype_of(value) == tensor.dtype.numpy, f"{operator} gave {dtype_of(value)}"
                retype(value, dtype_of(value), merge(shape_of(value), tensor.shape))
                if tensor.name in wanted:
                    value = markable(step, value, tensor.name)
                values[tensor] = value
                if marked:
                    _mark(value, tensor, step.origin)
        return [value_of(tensor) for tensor in block.outputs]

    def apply(self, operator: Operator, operands: list[ir.Value]) -> list[ir.Value]:
        self.operator = operator
        attributes = {name: value for name, value in operator.attributes.items() if name not in _SEMANTIC_ATTRIBUTES}
        try:
            results = OPERATORS.call(operator.kind, self, operands, attributes)
        except UnsupportedError as error:
            return placeholder(self, operands, self.results, str(error))
        return [results] if isinstance(results, ir.Value) else results


def lower(graph: Graph, options: Options) -> Hub:
    inputs = [_port(tensor) for tensor in graph.main.inputs]
    states = [State(name, _initial(tensor)) for name, tensor in graph.variables.items()]
    arguments = [new_value(port.dtype, port.shape) for port in inputs]
    variables = {state.name: new_value(state.initial.dtype, state.initial.shape) for state in states}
    b = Lowering(new_graph([*arguments, *variables.values()]), Origin("block", graph.main.name), variables)
    signless = [b.cast(value, tensor.dtype.numpy) for value, tensor in zip(arguments, graph.main.inputs, strict=True)]
    results = b.inline(graph.main, signless, marked=True, wanted=wanted_names(options))
    outputs = [_port(tensor) for tensor in graph.main.outputs]
    typed = [b.cast(value, port.dtype) for value, port in zip(results, outputs, strict=True)]
    prune(b.finish([*typed, *b.variables.values()]))
    return Hub(b.graph, inputs, outputs, states)


def unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _semantics(operator: Operator) -> Semantics:
    attributes, types = operator.attributes, tuple(tensor.dtype for tensor in operator.inputs)
    return Semantics(
        nan_mode=attributes.get("nan_mode"),
        in_domain=True,  # TOSA leaves negative indices, and powers of negative bases, undefined
        overflow="wraps" if DType.INT64 in types else "undefined",
        tosa=TosaForm(types, attributes.get("acc_type"), bool(attributes.get("local_bound"))),
    )


def _port(tensor: Tensor, origin: Origin | None = None, dtype: np.dtype | None = None) -> Port:
    dtype = dtype or (unsigned(tensor.dtype.numpy) if tensor.unsigned else tensor.dtype.numpy)
    return Port(tensor.name, dtype, tensor.shape, origin, tensor.quantization, bits=_BITS.get(tensor.dtype))


def _mark(value: ir.Value, tensor: Tensor, origin: Origin) -> None:
    """An unsigned result is marked before it turns signless, since that Cast seldom survives."""
    if origin.kind == "RESCALE" and (to_signless := producer(value, "Cast")) is not None:
        value = inputs_of(to_signless)[0]
    if mark_of(value) is None:
        set_mark(value, _port(tensor, origin, dtype_of(value)))


def _initial(variable: Tensor) -> np.ndarray:
    if variable.data is not None:
        return variable.data
    shape = cast(tuple[int, ...], variable.shape)  # validation refuses any other
    grow(math.prod(shape) * variable.dtype.numpy.itemsize)
    return np.zeros(shape, variable.dtype.numpy)
