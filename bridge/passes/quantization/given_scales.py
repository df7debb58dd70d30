"""Gives inputs and outputs the scales and zero points of --quantization, since a TOSA file states none."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bridge.errors import UsageError
from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import redirect
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.semantics import semantics_of
from bridge.hub.tensors import Port
from bridge.hub.values import dtype_of, inputs_of, limits_of, new_value, producer, shape_of
from bridge.options import Quantizations
from bridge.passes.quantization.to_qdq.tensors import find_zero_points, is_narrow

_PRINTED_DIGITS = 1e-5  # `inspect` shows six digits of a scale


def give_scales(hub: Hub, given: Quantizations) -> None:
    """A signless port that the model reads or writes as unsigned becomes unsigned, as its zero point is."""
    _require_names(hub, given)
    graph, zero_points = hub.graph, find_zero_points(hub)
    for index, port in enumerate(hub.inputs):
        if port.name in given:
            hub.inputs[index] = _with_scale(hub, port, given[port.name], _as_read(graph.inputs[index]), zero_points)
            if hub.inputs[index].dtype != port.dtype:
                _retype_input(graph, index, hub.inputs[index])
    for index, port in enumerate(hub.outputs):
        if port.name in given:
            written = _as_written(graph.outputs[index])
            hub.outputs[index] = _with_scale(hub, port, given[port.name], [written], zero_points)
            b = Builder(graph, Origin("CAST", port.name, "the interface"))
            graph.outputs[index] = b.cast(graph.outputs[index], hub.outputs[index].dtype)


def _require_names(hub: Hub, given: Quantizations) -> None:
    names = dict.fromkeys(port.name for port in (*hub.inputs, *hub.outputs))
    for name in given:
        if name not in names:
            known = ", ".join(map(repr, names))
            raise UsageError(f"--quantization names {name!r}, which is no input or output; the model has {known}")


def _with_scale(
    hub: Hub, port: Port, given: tuple[float, int], tensors: list[ir.Value], zero_points: dict[ir.Value, int]
) -> Port:
    """`tensors` are the port's values as the model's arithmetic has them."""
    scale, zero_point = float(np.float32(given[0])), int(given[1])
    if port.dtype.kind not in "iu":
        raise _refusal(port, f"it is {port.dtype.name}, and not quantized")
    if port.quantization is not None:
        stated_scale, stated_zero = port.quantization
        if not math.isclose(scale, stated_scale, rel_tol=_PRINTED_DIGITS) or zero_point != stated_zero:
            raise _refusal(port, f"the source states scale {stated_scale:.9g} and zero point {stated_zero}")
        return port
    if port.bits is not None or port.dtype.itemsize > 2:
        raise _refusal(port, f"it has {port.bits or 8 * port.dtype.itemsize} bits, and not 8 or 16")
    if any(map(_has_own_scales, tensors)):
        raise _refusal(port, "the source states several scales for it")
    dtypes = {dtype_of(tensor) for tensor in tensors} or {port.dtype}
    if len(dtypes) > 1:
        raise _refusal(port, "the model reads it both as signed and as unsigned")
    (dtype,) = dtypes if port.dtype.kind == "i" else {port.dtype}
    low, high = limits_of(dtype)
    if not low <= zero_point <= high:
        raise UsageError(
            f"the model takes {port.name!r} as {dtype.name}, so its zero point in --quantization must be from {low} "
            f"to {high}, not {zero_point}"
        )
    own = {zero_points[tensor] for tensor in tensors if tensor in zero_points and dtype_of(tensor) == dtype}
    if own and zero_point not in own:  # it may be meant, such as to feed pixels to a network that centres them
        hub.note(f"--quantization gives {port.name!r} the zero point {zero_point}, and the model's own is {min(own)}")
    return replace(port, dtype=dtype, quantization=(scale, zero_point))


def _refusal(port: Port, reason: str) -> UsageError:
    return UsageError(f"--quantization cannot be honoured for {port.name!r}: {reason}; leave it out for that tensor")


def _has_own_scales(tensor: ir.Value) -> bool:
    is_dequantized = any(node.op_type == "DequantizeLinear" for node in tensor.consumers())
    return is_dequantized or producer(tensor, "QuantizeLinear") is not None


def _changes_sign(node: ir.Node) -> bool:
    """Whether it is how the hub writes a RESCALE's `input_unsigned` or `output_unsigned`."""
    if node.op_type != "Cast" or semantics_of(node).tosa is None:
        return False
    x, y = inputs_of(node)[0], node.outputs[0]
    return is_narrow(x) and is_narrow(y) and dtype_of(x).itemsize == dtype_of(y).itemsize


def _as_read(x: ir.Value) -> list[ir.Value]:
    """The tensors that hold the bits of the input `x`, and that an operator computes on."""
    copies, found = [x], []
    for value in copies:  # it grows meanwhile
        for node, position in value.uses():
            if (node.op_type in kinds.REARRANGING and position == 0) or _changes_sign(node):
                copies.append(node.outputs[0])
            elif node.op_type != "Shape":
                found.append(value)
    return found


def _as_written(y: ir.Value) -> ir.Value:
    """The computed tensor whose bits the output `y` holds."""
    while (node := y.producer()) is not None and (node.op_type in kinds.REARRANGING or _changes_sign(node)):
        y = inputs_of(node)[0]
    return y


def _retype_input(graph: ir.Graph, index: int, port: Port) -> None:
    old = graph.inputs[index]
    graph.inputs[index] = new = new_value(port.dtype, shape_of(old), old.name)
    signless = Builder.after(new, Origin("CAST", port.name, "the interface"), graph).cast(new, dtype_of(old))
    redirect(old, signless)
