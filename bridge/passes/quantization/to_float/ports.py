"""The inputs and outputs of a model whose integers are carried as floats."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import editing
from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.refusals import placeholder
from bridge.hub.semantics import PLAIN
from bridge.hub.tensors import ErrorBound, Port
from bridge.hub.values import FLOAT32, dtype_of, inputs_of, new_value, origin_of, producer, retype, shape_of
from bridge.passes.quantization.to_float.carrying import (
    LARGEST_WHOLE,
    Carrier,
    nearest,
    range_of,
    too_large,
)


def show_unsigned_ports(hub: Hub) -> None:
    """TOSA's integers have no sign. A port that is only ever read as unsigned says so, and needs no wrapping."""

    def is_unsigning(signed: ir.Value, unsigned: ir.Value) -> bool:
        return dtype_of(signed).kind == "i" and dtype_of(unsigned) == np.dtype(f"u{dtype_of(signed).itemsize}")

    for index, port in enumerate(hub.inputs):
        value = hub.graph.inputs[index]
        readers = [use.node for use in value.uses()]
        casts = [node for node in readers if node.op_type == "Cast" and is_unsigning(value, node.outputs[0])]
        if casts and casts == readers and not value.is_graph_output() and port.quantization is None:
            hub.inputs[index] = replace(port, dtype=dtype_of(casts[0].outputs[0]))
            retype(value, hub.inputs[index].dtype, shape_of(value))
            for cast in casts:
                editing.replace(cast, [value])
    for index, port in enumerate(hub.outputs):
        last = producer(hub.graph.outputs[index], "Cast")
        if last is not None and is_unsigning(last.outputs[0], inputs_of(last)[0]) and port.quantization is None:
            hub.graph.outputs[index] = inputs_of(last)[0]
            hub.outputs[index] = replace(port, dtype=dtype_of(inputs_of(last)[0]))
            editing.discard(last)


def _as_real(ports: list[Port], index: int) -> tuple[float, float]:
    """The scale and the zero point that the blob of a port has, from now on. A state has no port."""
    if index >= len(ports) or (quantization := ports[index].quantization) is None:
        return 1.0, 0
    ports[index] = ports[index].with_encoding(scale=quantization[0], zero_point=quantization[1])
    return quantization


def float_input(b: Carrier, hub: Hub, index: int) -> None:
    old = hub.graph.inputs[index]
    hub.graph.inputs[index] = new = new_value(FLOAT32, shape_of(old), old.name)
    bits = hub.inputs[index].bits if index < len(hub.inputs) else None
    low, high = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) if bits else range_of(dtype_of(old))
    c = nearest(new, low, high)
    scale, zero_point = _as_real(hub.inputs, index)
    if (scale, zero_point) != (1, 0):
        c = replace(c, scale=1 / scale, offset=float(zero_point), is_whole=False, is_quantized=True)
        c = b.clip(b.rounded(c), c.low, c.high) if b.rounds and not c.error else c
    b.carried[old] = c


def float_output(b: Carrier, hub: Hub, index: int) -> None:
    old = hub.graph.outputs[index]
    node, mark = old.producer(), mark_of(old)
    b.before, b.semantics = None, PLAIN  # it builds at the end of the graph
    if mark is not None and mark.origin is not None:
        b.origin = mark.origin
    else:
        b.origin = Origin("interface", "output") if node is None else origin_of(node)
    try:
        c = b.exact(old) if b.of(old).error else b.of(old)
        if c.span > LARGEST_WHOLE:
            raise too_large(c)
    except UnsupportedError as error:
        reason = f"{error}; the ONNX and TOSA targets keep integers"
        hub.graph.outputs[index] = placeholder(b, [b.of(old).value], [(FLOAT32, shape_of(old))], reason)[0]
        return
    if (place := index - len(hub.outputs)) >= 0:
        hub.states[place] = replace(hub.states[place], bound=ErrorBound(c.steps))
    scale, zero_point = _as_real(hub.outputs, index)
    hub.graph.outputs[index] = b.owned(b.linear(c, scale, -zero_point * scale))
