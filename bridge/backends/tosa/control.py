"""Branches and custom operators. A TOSA block sees nothing around it, so what it reads is passed in."""

from collections.abc import Sequence
from typing import NoReturn

import onnx_ir as ir

from bridge.backends.tosa.lowering import LOWERINGS, Lowering, storage_type
from bridge.errors import UnsupportedError
from bridge.hub.editing import graphs, walk
from bridge.hub.marks import mark_of
from bridge.hub.values import data_of, dtype_of, inputs_of, shape_of
from bridge.tosa.graph import Block, DType, Operator, Tensor


def captured_by(*bodies: ir.Graph) -> list[ir.Value]:
    inside = {graph for body in bodies for graph in graphs(body)}
    read = (value for body in bodies for node in walk(body) for value in inputs_of(node))
    returned = (value for body in bodies for graph in graphs(body) for value in graph.outputs)
    outer = (value for value in (*read, *returned) if value.const_value is None and value.graph not in inside)
    return [value for value in dict.fromkeys(outer) if 0 not in shape_of(value)]


def parameters_for(arguments: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor("", tensor.dtype, tensor.shape) for tensor in arguments]


def _branch(e: Lowering, graph: ir.Graph, captured: list[ir.Value]) -> Block:
    inner, parameters = Lowering(e.findings), parameters_for([e.take(value) for value in captured])
    inner.tensors.update(zip(captured, parameters, strict=True))
    inner.lower(graph)
    return inner.block(graph.name or "branch", parameters, [inner.take(value) for value in graph.outputs])


@LOWERINGS.register("If")
def _if(e: Lowering, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Tensor]:
    captured = captured_by(then_branch, else_branch)
    first, second = (_branch(e, graph, captured) for graph in (then_branch, else_branch))
    for value, *options in zip(e.node.outputs, then_branch.outputs, else_branch.outputs, strict=True):
        e.findings.ranges.join(value, options)
    operands, dtypes = [e.take(value) for value in (condition, *captured)], [tensor.dtype for tensor in first.outputs]
    return e.many("COND_IF", operands, dtypes, then_graph=first, else_graph=second)


@LOWERINGS.register("Custom")
def _custom(
    e: Lowering, *operands: ir.Value, operator_name: str, domain_name: str, implementation_attrs: ir.TensorProtocol
) -> list[Tensor]:
    inputs = [
        e.take(value) if (data := data_of(value)) is None else e.const(data, dtype, value.name or "")
        for value, dtype in zip(operands, e.stated.operand_types, strict=True)
    ]
    outputs = [Tensor("", _declared(value), shape_of(value)) for value in e.node.outputs]
    names = {"operator_name": operator_name, "domain_name": domain_name}
    return e.add(Operator("CUSTOM", inputs, outputs, names | {"implementation_attrs": implementation_attrs.tobytes()}))


def _declared(value: ir.Value) -> DType:
    if (mark := mark_of(value)) is not None and mark.bits:
        return DType(f"int{mark.bits}")
    if dtype_of(value).itemsize == 8:
        raise UnsupportedError("TOSA 1.0 has no 64-bit type for its result")
    return storage_type(dtype_of(value))


@LOWERINGS.register("Unsupported")
def _unsupported(e: Lowering, *operands: ir.Value, reason: str) -> NoReturn:
    raise UnsupportedError(reason)
