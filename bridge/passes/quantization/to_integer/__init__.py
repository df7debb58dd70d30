"""Turns DequantizeLinear, a float operator and QuantizeLinear into integer arithmetic: that of LiteRT's kernels.

For a source that runs those kernels the result is exact, and for any other it is within a step of each operator.
Run it before passes that rearrange the graph: it looks for the operators as the frontend left them.
"""

from collections.abc import Callable, Collection

import onnx_ir as ir

from bridge.hub.editing import prune, replace, walk
from bridge.hub.marks import marked_values, set_mark
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.quantized import affine_of, bound_outputs
from bridge.hub.semantics import IntegerKernel, semantics_of
from bridge.hub.values import constant, data_of, inputs_of, origin_of
from bridge.passes.quantization.to_integer import arithmetic, dynamic, linear, norms, softmax, tables, windows
from bridge.passes.quantization.to_integer.layers import KERNELS, Layer, find_layer
from bridge.passes.quantization.to_integer.signs import make_signed

# The modules register their kernels as they are imported.
__all__ = [
    "KERNELS",
    "arithmetic",
    "as_qdq",
    "as_source",
    "linear",
    "norms",
    "softmax",
    "tables",
    "to_integer",
    "windows",
]


def to_integer(hub: Hub, *, keep: Collection[str] = (), wide: bool = False) -> None:
    """Operators with a node of a kind in `keep` stay QDQ, as do those that have no integer kernel.

    "QuantizeLinear" in `keep` stands for quantizing floats. A `wide` target computes in int64 and float64, which a
    few kernels need to be exact; for any other, constants are dequantized too.
    """

    def wanted(layer: Layer) -> bool:
        return layer.kernel not in keep and not any(node.op_type in keep for node in layer.nodes)

    operators = _convert(hub, wanted, signed=True, wide=wide)
    if wide:
        _round_dynamic_inputs(hub)
    else:
        _dequantize_constants(hub)
    _report(hub, operators)


def as_source(hub: Hub) -> None:
    """Gives each operator the arithmetic that its source runs, be that integer or QDQ."""
    _convert(hub, lambda layer: bool(layer.litert), signed=bool(_kernels(hub)), wide=True)
    _round_dynamic_inputs(hub)


def as_qdq(hub: Hub, *, keep: Collection[str] = (), wide: bool = False, rounds: bool = True) -> None:
    """Leaves QDQ all that a float operator can stand for, and the kernels in `keep`."""

    def wanted(layer: Layer) -> bool:
        return layer.litert is not None and layer.litert.integer_only and layer.kernel not in keep

    signed = any(kernel.integer_only and kernel.is_unsigned for kernel in _kernels(hub))
    _convert(hub, wanted, signed=signed, wide=wide)
    if wide and rounds:
        _round_dynamic_inputs(hub)
    if rounds and any(map(_is_left_qdq, walk(hub.graph))):
        hub.note("QDQ operators do not round as the source's kernels do; --quant exact gives the same bits")


def _convert(hub: Hub, wanted: Callable[[Layer], bool], *, signed: bool, wide: bool) -> dict[Origin, str]:
    """Returns the source operator that each QuantizeLinear closed. In a QDQ source the two are different nodes."""
    operators: dict[Origin, str] = {}
    if not any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in walk(hub.graph)):
        return operators
    if signed:
        make_signed(hub.graph)
    steps: dict[Origin, float] = {}
    for node in walk(hub.graph):
        layer = find_layer(node, wide=wide) if node.op_type == "QuantizeLinear" else None
        if layer is None or not wanted(layer) or layer.kernel not in KERNELS:
            continue
        if (result := KERNELS[layer.kernel](layer)) is not None:
            steps[origin_of(node)], operators[origin_of(node)] = layer.steps, layer.origin.kind
            replace(node, [layer.clamped(result, *layer.bounds)])
    prune(hub.graph)
    for value, mark in marked_values(hub.graph):
        if mark.origin in steps:
            set_mark(value, mark.with_bound(steps=steps[mark.origin]))
    hub.made_exact |= {origin for origin, count in steps.items() if not count}
    bound_outputs(hub)
    return operators


def _kernels(hub: Hub) -> list[IntegerKernel]:
    return [kernel for node in walk(hub.graph) if (kernel := semantics_of(node).kernel)]


def _dynamic_nodes(hub: Hub) -> list[ir.Node]:
    return [node for node in walk(hub.graph) if node.op_type in dynamic.KINDS and semantics_of(node).dynamic_range]


def _round_dynamic_inputs(hub: Hub) -> None:
    if not (nodes := _dynamic_nodes(hub)):
        return
    for node in nodes:
        dynamic.round_input(node)
    for value, mark in marked_values(hub.graph):
        if mark.bound.relative_once_rounded is not None:
            set_mark(value, mark.with_bound(relative=mark.bound.relative_once_rounded))
    bound_outputs(hub)


def _dequantize_constants(hub: Hub) -> None:
    if kinds := sorted({origin_of(node).kind for node in _dynamic_nodes(hub)}):
        hub.note(f"dynamic-range {', '.join(kinds)} runs in float, without rounding its input to 8 bits")
    for node in walk(hub.graph):
        if node.op_type == "DequantizeLinear" and (affine := affine_of(node)) is not None:
            codes = inputs_of(node)[0]
            if (data := data_of(codes)) is not None:
                replace(node, [constant(affine.real(data), name=codes.name)])


def _report(hub: Hub, operators: dict[Origin, str]) -> None:
    marks = [mark for _, mark in marked_values(hub.graph) if mark.bound.steps]
    inexact = {operators.get(mark.origin, mark.origin.kind) for mark in marks if mark.origin}
    inexact |= {origin_of(node).kind for node in walk(hub.graph) if _is_left_qdq(node)}
    if inexact:
        worst = max((mark.bound.steps for mark in marks), default=1)
        amount = "a step or so" if worst <= 2 else f"up to {worst:g} steps"
        hub.note(f"not bit for bit, and may be {amount} off: quantized {', '.join(sorted(inexact))}")


def _is_left_qdq(node: ir.Node) -> bool:
    """Whether it closes an operator that the source computes in integers, and the hub still in float."""
    return node.op_type == "QuantizeLinear" and semantics_of(node).kernel is not None
