"""A model's inputs, outputs and state."""

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.dispatch import wanted_names
from bridge.frontends.shapes import ShapeChooser
from bridge.frontends.tensorflow.checks import require
from bridge.frontends.tflite.lowering import Context, Lowering, Variables
from bridge.frontends.tflite.tensors import Handle, affine_of_tensor, is_quantized, port_of, require_supported
from bridge.hub.builder import new_graph
from bridge.hub.editing import prune
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.quantized import bound_outputs
from bridge.hub.refusals import refuse
from bridge.hub.shapes import Shape
from bridge.hub.tensors import Port, State
from bridge.hub.values import constant, data_of, new_value, shape_of
from bridge.limits import grow
from bridge.options import Options
from bridge.tflite.graph import Model, Signature, Subgraph, Tensor


def lower(model: Model, options: Options, choose_shapes: ShapeChooser) -> Hub:
    signature = model.signature(options.signature)
    main, context = signature.subgraph, Context(model, wanted_names(options))
    for tensor in (*main.inputs, *main.outputs):
        _require_numbers(tensor)
    require(len(set(main.inputs)) == len(main.inputs), "a tensor is listed twice among the inputs")
    require(main.outputs, "the model has no outputs")
    inputs, notes = _inputs(signature, choose_shapes)
    arguments = [new_value(port.dtype, port.shape) for port in inputs]

    initial = _initial_values(main, context)
    held: Variables = {key: new_value(data.dtype, data.shape) for key, data in initial.items()}
    b = Lowering(new_graph([*arguments, *held.values()]), Origin("subgraph", main.name), context, dict(held), depth=0)
    results = [item for item in b.inline(main, arguments) if isinstance(item, ir.Value)]
    changed = [key for key, value in held.items() if b.variables[key] is not value]
    for key in held.keys() - changed:  # a variable that is only read is a weight
        _freeze(b.graph, held[key], constant(initial[key], name=key.name), results)
    for key in changed:
        if shape_of(b.variables[key]) != initial[key].shape:
            raise UnsupportedError(f"the variable {key.name!r} changes its shape; fix the inputs with --input-shape")
    prune(b.finish([*results, *(b.variables[key] for key in changed)]))

    outputs = [
        port_of(tensor, shape_of(value), signature.outputs.get(tensor.index))
        for tensor, value in zip(main.outputs, results, strict=True)
    ]
    hub = Hub(b.graph, inputs, outputs, [State(key.name or "state", initial[key]) for key in changed], notes=notes)
    if options.signature is None and (others := [each.key for each in model.signatures if each is not signature]):
        hub.note(f"this is the signature {signature.key!r}; --signature picks another: {', '.join(map(repr, others))}")
    bound_outputs(hub)
    return hub


def _inputs(signature: Signature, choose_shapes: ShapeChooser) -> tuple[list[Port], list[str]]:
    """The model's inputs, and notes on their shapes."""
    main = signature.subgraph
    names = [signature.inputs.get(tensor.index) or tensor.name for tensor in main.inputs]
    shapes, notes = choose_shapes([(name, each.shape) for name, each in zip(names, main.inputs, strict=True)])
    time_major = any(operator.options.get("time_major") for operator in main.operators)
    if any(tensor.is_variable for tensor in main.tensors) and not time_major:
        shapes, batch_notes = _with_stored_batch(main, names, shapes)
        notes += batch_notes
    return list(map(port_of, main.inputs, shapes, names)), notes


def _with_stored_batch(main: Subgraph, names: list[str], shapes: list[Shape]) -> tuple[list[Shape], list[str]]:
    """A recurrent layer's state has one size, and LiteRT runs no batch of another."""
    fixed, notes = list(shapes), []
    for index, (tensor, name, shape) in enumerate(zip(main.inputs, names, shapes, strict=True)):
        if shape[:1] == (None,):
            fixed[index] = (tensor.stored_shape[0], *shape[1:])
            notes.append(f"input {name!r} has a dynamic batch size, now fixed at {fixed[index][0]} to fit the state")
    return fixed, notes


def _require_numbers(tensor: Tensor) -> None:
    require_supported(tensor)
    if tensor.type.dtype is None or tensor.type.dtype.kind == "c":
        raise UnsupportedError(
            f"the model's input or output {tensor.name!r} is {tensor.type.name}; export the model with real tensors"
        )


def _freeze(graph: ir.Graph, state: ir.Value, weight: ir.Value, results: list[ir.Value]) -> None:
    """Puts a constant in the place of an input, in the graph and among the `results`."""
    for node, index in list(state.uses()):
        node.replace_input_with(index, weight)
    results[:] = [weight if value is state else value for value in results]
    graph.inputs.remove(state)


def _initial_values(main: Subgraph, context: Context) -> dict[Tensor | Handle, np.ndarray]:
    """Recurrent layers start from zero, and resource variables from what CALL_ONCE assigns."""
    found: dict[Tensor | Handle, np.ndarray] = {}
    for tensor in main.tensors:
        if tensor.is_variable and tensor not in main.inputs:
            _require_numbers(tensor)
            zero = affine_of_tensor(tensor).zero if is_quantized(tensor) and tensor.type.name == "int8" else 0
            found[tensor] = np.broadcast_to(np.asarray(zero, tensor.type.dtype), tensor.stored_shape)
            grow(found[tensor].nbytes)
    start = Lowering(new_graph(), Origin("CALL_ONCE", main.name), context, {}, depth=1)
    for operator in main.operators:
        if operator.kind == "CALL_ONCE":
            start.inline(start.subgraph(operator.options["subgraph"]), [])
    refuse(context.blockers, "any format")
    for key, value in start.variables.items():
        if (data := data_of(value)) is None:
            raise UnsupportedError(f"the first value of the variable {key.name!r} is not a constant; freeze it")
        found[key] = data
    return found
