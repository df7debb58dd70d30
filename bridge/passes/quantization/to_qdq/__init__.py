"""Lifts TOSA's integer arithmetic to QDQ groups: DequantizeLinear, float operators, QuantizeLinear.

TOSA has no scales, only the ratios between them, in its RESCALEs. This is how it writes a residual sum:

    a = Rescale(x, 2**19, input_zp=-128)              int32
    b = Rescale(y, 0.75 * 2**19, input_zp=4)          int32
    z = Rescale(Add(a, b), 2**-20, output_zp=-17)     int8

1. `evaluation` writes each accumulator as a real-valued expression of quantized tensors, with its range and its error.
   At the last RESCALE that is `z + 17 = 0.5 (x + 128) + 0.375 (y - 4)`; no sum overflows, and only `z` is rounded.
2. `groups` takes that as a group which is at most one quantization step off, or refuses it. The group asks for
   `scale(x) = 0.5 scale(z)` and `scale(y) = 0.375 scale(z)`. A convolution asks for nothing, since the scales of its
   weights absorb any ratio.
3. `scales` starts from the scales that are known: those of the interface, of a softmax, of floats that are quantized
   (`floats`), and of tables that are activations (`tables`). Here none is, so `x` gets 1/32, and the others follow.
4. Each group is built for the scale of its result, and its mark declares its error bound:

    z = Quantize(Add(Dequantize(x, 1/32, -128), Dequantize(y, 3/128, 4)), 1/16, -17)

Operators that only select quantized values stay on those. Whatever cannot be lifted stays exact, and a note names it.

The softmax of Arm's converter is precise, and becomes one Softmax. That of ExecuTorch keeps its exponentials, their sum
and its reciprocal in 8 or 16 bits, which saturate on data unlike the calibration's. So it becomes a group for each.
"""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.editing import walk
from bridge.hub.marks import mark_of, marked_values
from bridge.hub.model import Hub
from bridge.hub.quantized import bound_outputs
from bridge.hub.semantics import semantics_of
from bridge.hub.values import dtype_of, origin_of
from bridge.passes.quantization.float_softmax import replace_integer_softmaxes
from bridge.passes.quantization.to_qdq.evaluation import Evaluator
from bridge.passes.quantization.to_qdq.floats import lift_float_steps
from bridge.passes.quantization.to_qdq.groups import ArithmeticGroup, arithmetic_group, ends_arithmetic
from bridge.passes.quantization.to_qdq.scales import Unit, choose_scales
from bridge.passes.quantization.to_qdq.tables import ActivationGroup, activation_group, lookup_nodes
from bridge.passes.quantization.to_qdq.tensors import (
    find_zero_points,
    is_narrow,
    is_wide,
    moved_pairs,
    stated_quantization,
)
from bridge.passes.quantization.to_qdq.tidying import tidy
from bridge.passes.quantization.to_qdq.unsigned import restore_unsigned
from bridge.passes.quantization.to_qdq.writer import Dequantized, Writer, substitute
from bridge.passes.simplify import simplify
from bridge.text import counted

Group = ArithmeticGroup | ActivationGroup

_LAYERS = frozenset({"IntAveragePool", "IntConv", "IntConvTranspose", "IntMatMul", "Rescale", "Table"})
_MOST_NAMES = 5  # in one note


def to_qdq(hub: Hub, *, rounds: bool = True) -> None:
    """Run it after constants are folded and layouts are chosen.

    Without `rounds`, a later pass takes the roundings out and has its own notes. A float model then keeps its casts.
    """
    if not has_work(hub, rounds=rounds):
        return
    reasons = lift_float_steps(hub.graph)
    layers = [node for node in walk(hub.graph) if _is_layer(node)]
    if any(node.op_type == "Rescale" for node in layers) or stated_quantization(hub):
        _lift(hub, reasons, rounds=rounds)
    else:
        reasons |= dict.fromkeys(layers, "without a RESCALE or a scale, the integers may be no quantized values")
    if rounds:
        _report(hub, reasons)


def has_work(hub: Hub, *, rounds: bool) -> bool:
    """Whether the hub has operators that `to_qdq` looks at."""
    return any(semantics_of(node).tosa if rounds else _is_layer(node) for node in walk(hub.graph))


def _is_layer(node: ir.Node) -> bool:
    return node.op_type in _LAYERS and semantics_of(node).tosa is not None


def _lift(hub: Hub, reasons: dict[ir.Node, str], *, rounds: bool) -> None:
    """Adds to `reasons` the nodes that cannot be lifted."""
    tidy(hub)
    replace_integer_softmaxes(hub)
    groups = _find_groups(hub, reasons)
    scales = _scales(hub, groups, rounds=rounds)
    dequantized: Dequantized = {}
    for group in reversed(groups):  # so that the tensors which a group reads are still in the graph
        substitute(group.node, group.build(Writer(group.node, scales, dequantized)), group.bound)
    restore_unsigned(hub.graph)
    simplify(hub)
    bound_outputs(hub, with_states=True)


def _find_groups(hub: Hub, reasons: dict[ir.Node, str]) -> list[Group]:
    evaluator = Evaluator(find_zero_points(hub))
    groups = []
    for node in hub.graph:
        if semantics_of(node).tosa is None or node in reasons:
            continue
        if is_wide(node.outputs[0]):
            evaluator.visit(node)
        elif is_narrow(node.outputs[0]) and (lookup_nodes(node) or ends_arithmetic(node)):
            try:
                groups.append(_group(evaluator, node))
            except UnsupportedError as error:
                reasons[node] = str(error)
    return groups


def _group(evaluator: Evaluator, node: ir.Node) -> Group:
    lookup = lookup_nodes(node)
    group = activation_group(lookup, evaluator.zero_points) if lookup else arithmetic_group(evaluator, node)
    if group.bound.is_approximate and mark_of(node.outputs[0]) is None:
        raise UnsupportedError("verification could not compare its result with the source's")
    return group


def _scales(hub: Hub, groups: list[Group], *, rounds: bool) -> dict[ir.Value, float]:
    known: dict[ir.Value, float] = {}
    for group in reversed(groups):  # a tensor's writer comes last, and so has the say
        if isinstance(group, ActivationGroup):
            known |= group.scales()
    known |= {value: scale for value, (scale, _) in stated_quantization(hub).items()}
    ratios = [Unit.of(x) / Unit.of(y) for x, y in moved_pairs(hub.graph)]
    ratios += [ratio for group in groups for ratio in group.ratios()]
    if not rounds:  # any other scale would cost a product, where QDQ has its DequantizeLinear anyway
        known |= dict.fromkeys(_free_inputs(hub, groups, known), 1.0)
    values = [*hub.graph.inputs, *(value for node in hub.graph for value in node.outputs)]
    return choose_scales(filter(is_narrow, values), known, ratios)


def _free_inputs(hub: Hub, groups: list[Group], known: Collection[ir.Value]) -> list[ir.Value]:
    """The 8-bit inputs whose scale no other depends on, such as those that only convolutions read."""
    linked = {*known, *(tensor for group in groups for ratio in group.ratios() for tensor in ratio.powers)}
    for x, y in reversed(list(moved_pairs(hub.graph))):
        if y in linked:
            linked.add(x)
    return [x for x in hub.graph.inputs if is_narrow(x) and dtype_of(x).itemsize == 1 and x not in linked]


def _report(hub: Hub, reasons: dict[ir.Node, str]) -> None:
    if steps := max((int(mark.bound.steps) for _, mark in marked_values(hub.graph)), default=0):
        amount = counted(steps, "quantization step")
        hub.note(f"each QDQ operator may be {amount} from TOSA's integers; --quant exact gives the same bits")
    # An operator that stays only because a later one does is left to that one's note.
    explained: set[ir.Node] = set()
    names: dict[str, list[str]] = defaultdict(list)
    for node in reversed(list(walk(hub.graph))):
        if node in reasons or (_is_layer(node) and node not in explained):
            default = "its 32-bit or wider result is needed" if node.graph is hub.graph else "it is in a branch or loop"
            names[reasons.get(node, default)].append(f"{origin_of(node).kind} {origin_of(node).name!r}")
            explained.add(node)
        if node in explained:
            explained.update(source for x in node.inputs if x and is_wide(x) and (source := x.producer()))
    for reason, found in reversed(names.items()):
        more = f" and {len(found) - _MOST_NAMES} more" if len(found) > _MOST_NAMES else ""
        hub.note(f"left in exact integer arithmetic, since {reason}: {', '.join(found[::-1][:_MOST_NAMES])}{more}")
