"""Matches the small patterns that several fusions share."""

import math
from typing import NamedTuple

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.values import clip_limits, either_order, inputs_of, private_producer, scalar_of, shape_of

Scaled = tuple[ir.Value, float]


class Clamp(NamedTuple):
    x: ir.Value
    low: float
    high: float


def is_near(number: float | None, expected: float) -> bool:
    """Compares constants loosely, since exporters print 1/6 with few digits."""
    return number is not None and math.isclose(number, expected, rel_tol=1e-5, abs_tol=1e-9)


def scaled(b: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if is_near(factor, 1) else b.op("Mul", x, factor)


def orders_of(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The operands of an Add, Sub, Mul or Div, in each order that gives the same result."""
    return list(either_order(node))[: 1 if node.op_type in ("Sub", "Div") else 2]


def with_number(node: ir.Node | None) -> Scaled | None:
    """The tensor of an Add, Sub, Mul or Div by one number, and what it adds or multiplies by."""
    if node is None:
        return None
    for x, y in orders_of(node):
        if (number := scalar_of(y)) and math.isfinite(number) and shape_of(x) == shape_of(node.outputs[0]):
            return x, {"Sub": -number, "Div": 1 / number}.get(node.op_type, number)
    return None


def unscaled(value: ir.Value) -> Scaled:
    """`value` as a tensor times a number."""
    return with_number(private_producer(value, "Mul", "Div")) or (value, 1.0)


def unshifted(value: ir.Value) -> Scaled:
    """`value` as a tensor plus a number."""
    return with_number(private_producer(value, "Add", "Sub")) or (value, 0.0)


def operand_of(value: ir.Value | None, *kinds: str) -> ir.Value | None:
    """The first operand of the node that makes `value` for one reader, if it is of these kinds."""
    return None if (node := private_producer(value, *kinds)) is None else inputs_of(node)[0]


def clamp_of(node: ir.Node | None) -> Clamp | None:
    """The tensor and the constant limits of a Relu, Clip, Max or Min."""
    if node is None or node.op_type not in ("Relu", "Clip", "Max", "Min"):
        return None
    if node.op_type in ("Relu", "Clip"):
        limits = clip_limits(node)
        return None if limits is None or limits[0] > limits[1] else Clamp(inputs_of(node)[0], *limits)
    for x, y in either_order(node):
        if (limit := scalar_of(y)) is not None and not math.isnan(limit) and shape_of(x) == shape_of(node.outputs[0]):
            return Clamp(x, limit, math.inf) if node.op_type == "Max" else Clamp(x, -math.inf, limit)
    return None
