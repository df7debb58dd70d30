"""Turns DequantizeLinear, a float operator and QuantizeLinear into integer arithmetic: that of LiteRT's kernels.

For a source that runs those kernels the result is exact. For any other, each operator is within a quantization step.
Run it before passes that rearrange the graph: it looks for the operators as the frontend left them.

An example: a product of int8 tensors, with the scales and zero points in brackets.

    before   y = Quantize[0.5, -10](Dequantize[0.5, 3](a) * Dequantize[0.25, 0](b))
    after    y = Rescale(int32(a - 3) * int32(b), multiplier=2**30, shift=32, output_zp=-10)

1. `groups.find_group` starts at the QuantizeLinear, and finds the Mul and its two quantized operands: a `QdqGroup`.
2. The kernel that `KERNELS` has for Mul subtracts the zero points, and multiplies in int32.
3. One unit of that product is 0.5 * 0.25, and one of the result is 0.5. So it is scaled by 0.25, or 2**30 / 2**32.

For a = 13 and b = 7, the floats are 5 * 1.75 = 8.75, which is 17.5 steps; the tie goes to the even 18, and y = 8. The
integers are 10 * 7 = 70, and 70 / 4 rounds up to 18 too. For b = 5 the tie is at 12.5, so the floats give y = 2 and
the integers y = 3. That is the step by which a QDQ source may differ, and the mark of y gets it as its error bound.
"""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from bridge.hub.editing import prune, replace, walk
from bridge.hub.marks import marked_values, set_mark
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.quantized import affine_of, bound_outputs
from bridge.hub.semantics import IntegerKernel, semantics_of
from bridge.hub.values import constant, data_of, inputs_of, origin_of
from bridge.passes.quantization.to_integer import (
    arithmetic,
    dynamic,
    linear,
    norms,
    softmax,
    standardize,
    tables,
    windows,
)
from bridge.passes.quantization.to_integer.chains import Chain, follow_chain, tighten_groups
from bridge.passes.quantization.to_integer.floats import has_quantized_activations, note_floats
from bridge.passes.quantization.to_integer.groups import KERNELS, Arithmetic, QdqGroup, find_group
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
    "standardize",
    "tables",
    "to_integer",
    "windows",
]


def to_integer(
    hub: Hub,
    *,
    keep: Collection[str] = (),
    has_64_bits: bool = False,
    avoids_floats: bool = False,
    has_floats: bool = True,
) -> None:
    """Operators with a node of a kind in `keep` stay QDQ, as do those that have no integer kernel.

    "QuantizeLinear" in `keep` stands for quantizing floats. The other keywords are the target's `Arithmetic`.
    Without 64 bits, constants are dequantized too.
    """

    def is_selected(group: QdqGroup) -> bool:
        return group.kernel not in keep and not any(node.op_type in keep for node in group.nodes)

    is_quantized = has_quantized_activations(hub)
    operators = _convert(hub, is_selected, Arithmetic(has_64_bits, avoids_floats, has_floats), signed=True)
    if avoids_floats and is_quantized:
        note_floats(hub)
    if has_64_bits:
        _round_dynamic_inputs(hub)
    else:
        _dequantize_constants(hub)
    _report(hub, operators)


def as_source(hub: Hub) -> None:
    """Gives each operator the arithmetic that its source runs, be that integer or QDQ."""
    _convert(hub, lambda group: bool(group.litert), Arithmetic(has_64_bits=True), signed=bool(_kernels(hub)))
    _round_dynamic_inputs(hub)


def as_qdq(hub: Hub, *, keep: Collection[str] = (), has_64_bits: bool = False, rounds: bool = True) -> None:
    """Leaves QDQ all that a float operator can stand for, and the kernels in `keep`."""

    def is_selected(group: QdqGroup) -> bool:
        return group.litert is not None and group.litert.integer_only and group.kernel not in keep

    signed = any(kernel.integer_only and kernel.is_unsigned for kernel in _kernels(hub))
    _convert(hub, is_selected, Arithmetic(has_64_bits), signed=signed)
    if has_64_bits and rounds:
        _round_dynamic_inputs(hub)
    if rounds and any(map(_is_left_qdq, walk(hub.graph))):
        hub.note("QDQ operators do not round as the source's kernels do; --quant exact gives the same bits")


def _convert(
    hub: Hub, is_selected: Callable[[QdqGroup], bool], target: Arithmetic, *, signed: bool
) -> dict[Origin, str]:
    """Returns the source operator that each QuantizeLinear closed. In a QDQ source the two are different nodes."""
    operators: dict[Origin, str] = {}
    if not any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in walk(hub.graph)):
        return operators
    if signed:
        make_signed(hub.graph, (np.uint8, np.uint16) if target.avoids_floats else (np.uint8,))
    is_qdq = not _kernels(hub)
    if target.avoids_floats and is_qdq:
        tighten_groups(hub.graph)
    finds_chains = target.avoids_floats and (is_qdq or not target.has_floats)  # a table is not LiteRT's arithmetic
    chains: dict[ir.Value, Chain] = {}
    steps: dict[Origin, float] = {}
    for node in walk(hub.graph):
        if finds_chains:
            follow_chain(node, chains)
        group = find_group(node, target) if node.op_type == "QuantizeLinear" else None
        if group is None or not is_selected(group):
            continue
        if (result := _in_integers(group, chains.get(inputs_of(node)[0]))) is not None:
            steps[origin_of(node)], operators[origin_of(node)] = group.steps, group.origin.kind
            replace(node, [group.clamped(result, *group.bounds)])
    prune(hub.graph)
    for value, mark in marked_values(hub.graph):
        if mark.origin in steps:
            set_mark(value, mark.with_bound(steps=steps[mark.origin]))
    hub.made_exact |= {origin for origin, count in steps.items() if not count}
    bound_outputs(hub)
    return operators


def _in_integers(group: QdqGroup, chain: Chain | None) -> ir.Value | None:
    """The result by the group's kernel or else, if its QuantizeLinear ends a `chain`, by a table."""
    quantizes_floats = group.litert is not None and group.kernel == "QuantizeLinear"
    has_kernel = group.kernel in KERNELS and not (quantizes_floats and chain)
    if has_kernel and (result := KERNELS[group.kernel](group)) is not None:
        return result
    return None if chain is None else _tabulated(group, chain)


def _tabulated(group: QdqGroup, chain: Chain) -> ir.Value | None:
    last = inputs_of(group.end)[0].producer()
    if last is None or group.output.per_channel or group.output.dtype not in (np.int8, np.int16):
        return None
    group.origin, group.steps = origin_of(last), 1
    return tables.looked_up(group, chain.source, chain.results)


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
            quantized = inputs_of(node)[0]
            if (data := data_of(quantized)) is not None:
                replace(node, [constant(affine.real(data), name=quantized.name)])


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
