"""Finds where TOSA quantizes and dequantizes float32 tensors, which it writes with casts and arithmetic."""

import math

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import replace
from bridge.hub.marks import mark_of
from bridge.hub.quantized import Affine, dequantize, quantize
from bridge.hub.semantics import semantics_of
from bridge.hub.tensors import ErrorBound
from bridge.hub.values import (
    FLOAT32,
    clip_limits,
    dtype_of,
    either_order,
    inputs_of,
    limits_of,
    producer,
    scalar_of,
    shape_of,
)
from bridge.passes.quantization.to_qdq.tensors import is_narrow, is_wide
from bridge.passes.quantization.to_qdq.writer import ROUNDING, substitute

# Data that was quantized before may lie on ties throughout, and half of those round the other way.
_BOUND = ErrorBound(steps=1, share=0.6)
_LEAST_SCALE, _MOST_SCALE = 1e-20, 1e20
_LONGEST_SPELLING = 8
_LONGEST_CORRECTION = 24
_LINEAR: dict[str, np.ufunc] = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract}


def lift_float_steps(graph: ir.Graph) -> dict[ir.Node, str]:
    """Returns the quantizing nodes that stay as they are, each with the reason."""
    left = {}
    for node in graph:
        y = node.outputs[0]
        if semantics_of(node).tosa is None:
            continue
        if node.op_type == "Mul" and dtype_of(y) == FLOAT32:
            _dequantize(node)
        elif node.op_type in ("Cast", "Rescale", "RoundCast") and is_narrow(y) and (reason := _quantize(node)):
            left[node] = reason
    return left


def _with_number(node: ir.Node | None, kind: str) -> tuple[ir.Value, float] | None:
    """The operands of an Add, Sub or Mul of a tensor and one number."""
    if node is None or node.op_type != kind:
        return None
    for x, other in list(either_order(node))[: 1 if kind == "Sub" else 2]:
        if (number := scalar_of(other)) is not None and shape_of(x) == shape_of(node.outputs[0]):
            return x, float(number)
    return None


def _without_offset(value: ir.Value) -> tuple[ir.Value, int] | None:
    """If `value` is a tensor plus a small whole number, those two."""
    for kind, sign in (("Add", 1), ("Sub", -1)):
        if (found := _with_number(value.producer(), kind)) and found[1].is_integer() and abs(found[1]) <= 2**16:
            return found[0], sign * int(found[1])
    return None


def _unit_rescale_offset(node: ir.Node) -> int | None:
    """What a RESCALE by 1 adds."""
    multiplier, shift = scalar_of(node.inputs[1]), scalar_of(node.inputs[2])
    if shift is None or multiplier != 2.0**shift:
        return None
    return node.attributes.get_int("output_zp", 0) - node.attributes.get_int("input_zp", 0)


def _dequantize(product: ir.Node) -> None:
    """Replaces `(x - zero_point) * scale`, where the subtraction may be in int32 or in float32. No bit changes."""
    if (found := _with_number(product, "Mul")) is None or not _LEAST_SCALE < found[1] < _MOST_SCALE:
        return
    (x, scale), offset = found, 0
    for _ in range(_LONGEST_SPELLING):
        if (node := x.producer()) is None or not (dtype_of(x) == FLOAT32 or is_wide(x)):
            break
        if (shifted := _without_offset(x)) is not None:
            x, offset = shifted[0], offset + shifted[1]
        elif node.op_type == "Cast" and (dtype_of(x) == FLOAT32 or dtype_of(inputs_of(node)[0]).kind in "iu"):
            x = inputs_of(node)[0]
        elif node.op_type == "Rescale" and (amount := _unit_rescale_offset(node)) is not None:
            x, offset = inputs_of(node)[0], offset + amount
    if is_narrow(x) and limits_of(dtype_of(x))[0] <= -offset <= limits_of(dtype_of(x))[1]:
        replace(product, [dequantize(Builder.at(product), x, Affine.of(scale, -offset, dtype_of(x)))])


def _quantize(end: ir.Node) -> str | None:
    """Replaces `round(x * factor) + zero_point`, clamped. Returns the reason if it is that, and has to stay."""
    y, x = end.outputs[0], inputs_of(end)[0]
    zero_point = _unit_rescale_offset(end) if end.op_type == "Rescale" else 0
    if zero_point is None or (end.op_type != "RoundCast" and not is_wide(x)):
        return None
    least, most = limits_of(dtype_of(y))
    low, high = (-math.inf, math.inf) if end.op_type == "Cast" else (least, most)
    for _ in range(_LONGEST_SPELLING):
        if (node := x.producer()) is None:
            break
        limits = clip_limits(node)
        if (shifted := _without_offset(x)) is not None:
            x, zero_point = shifted[0], zero_point + shifted[1]
        elif limits is not None and limits[0] <= limits[1] and all(limit.is_integer() for limit in limits):
            low, high = (min(max(limit + zero_point, low), high) for limit in limits)
            x = inputs_of(node)[0]
        elif node.op_type == "RoundCast":
            x = inputs_of(node)[0]
        else:
            x = _before_rounding_away(node) or x
    found = (_with_number(x.producer(), "Mul") or _corrected_product(x)) if dtype_of(x) == FLOAT32 else None
    if found is None or not _LEAST_SCALE < found[1] < _MOST_SCALE or not least <= zero_point <= most or not mark_of(y):
        return None
    if low < least or high > most:
        return "CAST wraps where QuantizeLinear saturates"
    b = Builder.at(end)
    result = quantize(b, found[0], Affine.of(1 / found[1], zero_point, dtype_of(y)))
    substitute(end, result if (low, high) == (least, most) else b.op("Clip", result, int(low), int(high)), _BOUND)
    return None


def _before_rounding_away(node: ir.Node) -> ir.Value | None:
    """The `x` of `Where(x >= 0, Floor(x + 0.5), Ceil(x - 0.5))`."""
    if node.op_type != "Where" or dtype_of(node.outputs[0]) != np.float32:
        return None
    test = producer(node.inputs[0], "Greater", "GreaterOrEqual")
    up, down = producer(node.inputs[1], "Floor"), producer(node.inputs[2], "Ceil")
    if test is None or up is None or down is None or scalar_of(test.inputs[1]) != 0:
        return None
    x, above, below = inputs_of(test)[0], producer(up.inputs[0]), producer(down.inputs[0])
    is_below = _with_number(below, "Sub") == (x, 0.5) or _with_number(below, "Add") == (x, -0.5)
    is_above = _with_number(above, "Add") == (x, 0.5)
    return x if is_above and is_below and shape_of(x) == shape_of(node.outputs[0]) else None


def _corrected_product(y: ir.Value) -> tuple[ir.Value, float] | None:
    """`x` and `factor`, if `y` is their product with its last bit corrected, as `exact_division` writes a quotient.

    That is `Where(inf > |better|, better, x * factor)`, with a `better` that is linear in `x`, and is tried on probes.
    """
    if (choice := producer(y, "Where")) is None or (test := producer(choice.inputs[0], "Greater")) is None:
        return None
    _, better, product = inputs_of(choice)
    found, magnitude = _with_number(product.producer(), "Mul"), producer(test.inputs[1], "Abs")
    if found is None or magnitude is None or magnitude.inputs[0] is not better or scalar_of(test.inputs[0]) != math.inf:
        return None
    x, factor = found
    if shape_of(x) != shape_of(y) or not _LEAST_SCALE < factor < _MOST_SCALE:
        return None
    probes = (np.geomspace(2**-4, 2**17, 1024) / factor).astype(np.float32)
    with np.errstate(all="ignore"):
        results = _run_linear(better, {x: probes})
    return found if results is not None and np.allclose(results, probes * factor, rtol=ROUNDING, atol=0) else None


def _run_linear(y: ir.Value, known: dict[ir.Value, np.ndarray]) -> np.ndarray | None:
    """The value of `y`, if it is a few sums of `known` tensors and their multiples."""
    pending = [y]
    while y not in known:
        node = producer(pending[-1], *_LINEAR)
        multiple = _with_number(node, "Mul")
        if node is None or (node.op_type == "Mul" and not multiple) or len(known) + len(pending) > _LONGEST_CORRECTION:
            return None
        operands = [multiple[0]] if multiple else inputs_of(node)
        if missing := [x for x in operands if x not in known]:
            pending.append(missing[0])
        else:
            second = np.float32(multiple[1]) if multiple else known[operands[1]]
            known[pending.pop()] = _LINEAR[node.op_type](known[operands[0]], second)
    return known[y]
