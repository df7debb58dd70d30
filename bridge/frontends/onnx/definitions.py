"""Operators newer than the hub's opset. For a target that lacks one, the function that defines it takes its place."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from bridge.errors import InvalidModelError
from bridge.frontends.onnx.lowering import OPERATORS, Held, Lowering
from bridge.hub.values import shape_of


@OPERATORS.register("RotaryEmbedding", "Swish")
def _by_definition(b: Lowering, *operands: ir.Value | None, **attributes: Any) -> Sequence[Held]:
    if not b.context.inlines_newer:
        return b.copied(*operands, **attributes)
    schema: Any = onnx.defs.get_schema(b.source.op_type, b.version)
    body = _fitted_body(schema, b.source, operands) if schema.has_context_dependent_function else schema.function_body
    defaults = {
        name: ir.serde.deserialize_attribute(each.default_value).value
        for name, each in schema.attributes.items()
        if each.default_value.name
    }
    b.context.inlined -= len(body.node)  # the limit is on what the file itself unfolds into
    return b.call(ir.serde.deserialize_function(body), operands, defaults | attributes)


def _fitted_body(schema: Any, node: ir.Node, operands: Sequence[ir.Value | None]) -> onnx.FunctionProto:
    """The definition that ONNX writes for this node's attributes and types."""
    types = [
        onnx.helper.make_tensor_type_proto(int(x.dtype or 0), shape_of(x)) if x else onnx.TypeProto() for x in operands
    ]
    written = schema.get_context_dependent_function(
        ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
    )
    body = onnx.FunctionProto.FromString(written)
    if not body.node:
        raise InvalidModelError("its attributes and its operands do not fit")
    # It computes only the results that the node has. The first stands in for the others, which nothing reads.
    made = {name for each in body.node for name in each.output}
    body.input[:] = [each.name for each in schema.inputs]
    body.output[:] = [each.name if each.name in made else schema.outputs[0].name for each in schema.outputs]
    return body
