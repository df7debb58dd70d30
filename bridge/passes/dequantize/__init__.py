"""Computes integer and QDQ graphs in float32: with the source's rounding, or with none.

Where float32 cannot hold an operator's integers, the node stays as it is, with the reason in `stays_integer`.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import editing
from bridge.hub.builder import Builder
from bridge.hub.model import Hub, Origin, Port
from bridge.hub.quantized import affine_of, declare_outputs
from bridge.hub.refusals import placeholder
from bridge.hub.values import (
    FLOAT32,
    attributes_of,
    data_of,
    dtype_of,
    inputs_of,
    mark_of,
    new_value,
    origin_of,
    producer,
    retype,
    shape_of,
)
from bridge.passes.dequantize import arithmetic, moving, rounding
from bridge.passes.dequantize.carrying import (
    HANDLERS,
    LARGEST_WHOLE,
    Carried,
    Carrier,
    is_integer,
    nearest,
    range_of,
    too_large,
)

__all__ = ["arithmetic", "carry_all", "is_quantized", "moving", "rounding", "without_rounding"]

_QUANTIZED = frozenset(
    {"DequantizeLinear", "IntAveragePool", "IntConv", "IntConvTranspose", "IntMatMul", "QuantizeLinear", "Rescale"}
)
_NEAR_TIES = "integers are scaled in float32, so a result that is very near a tie may round the other way"
_UNROUNDED = "without their rounding the layers drift from the source's; --quant exact keeps it"


def is_quantized(node: ir.Node) -> bool:
    """Whether this pass turns the node into float operators."""
    return node.op_type in _QUANTIZED and (not node.op_type.endswith("Linear") or affine_of(node) is not None)


def without_rounding(hub: Hub) -> None:
    """Quantized operators turn float. The interface and plain integer arithmetic keep their types."""
    b = Carrier(hub.graph, rounds=False)
    nodes = _carry(b, everything=False)
    if nodes:
        hub.note(_UNROUNDED)
    _finish(hub, b, nodes)


def carry_all(hub: Hub, *, rounds: bool) -> None:
    """For a target without integers: the interface turns float too, and holds real values where a port has a scale."""
    _show_unsigned_ports(hub)
    b, graph = Carrier(hub.graph, rounds=rounds), hub.graph
    inputs = [value for value in graph.inputs if is_integer(value)]
    for index, value in enumerate(list(graph.inputs)):
        if is_integer(value):
            _float_input(b, hub, index)
    hub.needs_fp32 |= bool(_compound_kernels(graph))
    nodes = _carry(b, everything=True)
    for index, value in enumerate(list(graph.outputs)):
        if value in b.carried:
            _float_output(b, hub, index)
    results = [b.carried[value] for node in nodes for value in node.outputs]
    hub.needs_fp32 |= bool(results) and (rounds or not any(c.is_quantized for c in results))
    if any(c.is_quantized for c in results):
        hub.note(_NEAR_TIES if rounds else _UNROUNDED)
    _finish(hub, b, nodes, inputs)


def _carry(b: Carrier, *, everything: bool) -> list[ir.Node]:
    """Returns the nodes whose results are now carried."""
    nodes, rounds, compound = [], b.rounds, _compound_kernels(b.graph)
    for node in list(b.graph):
        if (is_compound := origin_of(node) in compound) and not everything:
            continue
        b.rounds = rounds or is_compound
        operands = [value for value in inputs_of(node) if data_of(value) is None]
        is_wanted = node.op_type in _QUANTIZED or any(value in b.carried for value in operands)
        if node.graph is None or not (is_wanted or (everything and any(map(is_integer, node.outputs)))):
            continue
        b.visit(node)
        try:
            for value in operands if is_compound else ():
                if value in b.carried and not b.carried[value].error:
                    b.whole(value)
            is_known = node.op_type in HANDLERS
            results = HANDLERS.call(node.op_type, b, node.inputs, attributes_of(node)) if is_known else None
        except UnsupportedError as error:
            node.meta["stays_integer"], results = str(error), None
        if isinstance(results, ir.Value):
            editing.replace(node, [results])
        elif results is not None:
            nodes.append(node)
            for value, c in zip(node.outputs, results if isinstance(results, list) else [results], strict=True):
                b.assign(value, c)
        elif everything:
            # The node will be refused. Its readers should not be, for want of a known range.
            b.carried |= {y: Carried(_cast_after(y), 0, 1) for y in node.outputs if is_integer(y)}
    b.rounds = rounds
    return nodes


def _compound_kernels(graph: ir.Graph) -> set[Origin]:
    """Source operators that round several times inside, such as an integer LSTM. They need their roundings."""
    counts = Counter(origin_of(node) for node in graph if node.op_type in _QUANTIZED and node.domain)
    kept = {origin for node in graph if (origin := origin_of(node)).extras.get("integer_only") and node.domain}
    return kept | {origin for origin, count in counts.items() if count > 1}


def _cast_after(value: ir.Value) -> ir.Value:
    assert isinstance(value.graph, ir.Graph)
    return Builder.after(value, Origin("interface", "input"), value.graph).cast(value, FLOAT32)


def _finish(hub: Hub, b: Carrier, nodes: list[ir.Node], inputs: list[ir.Value] | None = None) -> None:
    """What still reads an integer gets it back."""
    for node in reversed(nodes):
        if node.graph is not None:
            b.visit(node)
            for value in node.outputs:
                _restore(b, value)
            editing.discard(node)
    for value in inputs or ():
        if readers := [use.node for use in value.uses()]:
            b.visit(next((node for node in b.graph if node in readers or node.op_type in ("If", "Loop")), readers[0]))
            _restore(b, value)
    editing.prune(hub.graph)
    declare_outputs(hub)


def _restore(b: Carrier, value: ir.Value) -> None:
    if value.uses() or value.is_graph_output():
        c = b.carried[value]
        integer = b.cast(b.linear(c if c.is_whole else b.rounded(c)), dtype_of(value))
        if (cast := integer.producer()) is not None:
            cast.meta["is_whole"] = True
        editing.redirect(value, integer)


def _show_unsigned_ports(hub: Hub) -> None:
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
    ports[index] = replace(ports[index], scale=quantization[0], zero_point=quantization[1])
    return quantization


def _float_input(b: Carrier, hub: Hub, index: int) -> None:
    old = hub.graph.inputs[index]
    hub.graph.inputs[index] = new = new_value(FLOAT32, shape_of(old), old.name)
    bits = hub.inputs[index].bits if index < len(hub.inputs) else None
    c = nearest(new, *((-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) if bits else range_of(dtype_of(old))))
    scale, zero_point = _as_real(hub.inputs, index)
    if (scale, zero_point) != (1, 0):
        c = replace(c, scale=1 / scale, offset=float(zero_point), is_whole=False, is_quantized=True)
        c = b.clip(b.rounded(c), c.low, c.high) if b.rounds and not c.error else c
    b.carried[old] = c


def _float_output(b: Carrier, hub: Hub, index: int) -> None:
    old = hub.graph.outputs[index]
    node, mark = old.producer(), mark_of(old)
    b.before, b.origin = None, origin_of(node) if node else Origin("interface", "output")
    b.origin = (mark and mark.origin) or b.origin
    try:
        c = b.exact(old) if b.of(old).error else b.of(old)
        if c.span > LARGEST_WHOLE:
            raise too_large(c)
    except UnsupportedError as error:
        reason = f"{error}; the ONNX and TOSA targets keep integers"
        hub.graph.outputs[index] = placeholder(b, [b.of(old).value], [(FLOAT32, shape_of(old))], reason)[0]
        return
    if (place := index - len(hub.outputs)) >= 0:
        hub.states[place] = replace(hub.states[place], steps=c.steps)
    scale, zero_point = _as_real(hub.outputs, index)
    hub.graph.outputs[index] = b.owned(b.linear(c, scale, -zero_point * scale))
