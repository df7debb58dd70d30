"""Dynamic range: a float operator with 8-bit weights, which rounds each item of its input to 8 bits as it runs."""

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.requantize import round_away
from bridge.hub.semantics import semantics_of
from bridge.hub.values import inputs_of, rank_of

KINDS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def round_input(node: ir.Node) -> None:
    b, x = Builder.at(node), inputs_of(node)[0]
    axes = list(range(1, rank_of(x))) if node.op_type.startswith("Conv") else [-1]
    rounded = _symmetric if semantics_of(node).dynamic_range == "symmetric" else _asymmetric
    node.replace_input_with(0, rounded(b, x, axes))


def _or_one(b: Builder, span: ir.Value) -> ir.Value:
    """`span`, or 1 where it is 0: an item of zeros has no range to divide by."""
    return b.op("Where", b.op("Greater", span, 0), span, 1)


def _symmetric(b: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    reach = _or_one(b, b.op("ReduceMax", b.op("Abs", x), axes))
    return b.op("Mul", round_away(b, b.op("Mul", x, b.op("Div", 127, reach))), b.op("Div", reach, 127))


def _asymmetric(b: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    low = b.cast(b.op("Min", b.op("ReduceMin", x, axes), 0), np.float64)
    high = b.cast(b.op("Max", b.op("ReduceMax", x, axes), 0), np.float64)
    step = b.op("Div", _or_one(b, b.op("Sub", high, low)), 255)
    zero = b.cast(round_away(b, b.op("Sub", -128, b.op("Div", low, step))), np.float32)
    step = b.cast(step, np.float32)
    quantized = b.op("Add", round_away(b, b.op("Mul", x, b.op("Div", 1, step))), zero)  # the order decides the ties
    return b.op("Mul", b.op("Sub", b.op("Clip", quantized, -128, 127), zero), step)
