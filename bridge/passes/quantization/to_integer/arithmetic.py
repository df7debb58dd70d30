"""Elementwise arithmetic, and changes of scale alone."""

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.composites.bits import mul_shift
from bridge.hub.composites.scaling import round_cast
from bridge.hub.quantized import moved_positions
from bridge.hub.requantize import round_away, times
from bridge.hub.values import clip_limits, constant, input_at, inputs_of, rank_of, scalar_of
from bridge.passes.quantization.to_integer.groups import KERNELS, QdqGroup, Quantized, integer_kernel, reach_of


@KERNELS.register("QuantizeLinear")
def _quantize(b: QdqGroup) -> ir.Value | None:
    if not b.litert:
        return _requantize(b) if b.per_tensor_operand() else None
    x = inputs_of(b.end)[0]
    scale, zero_point = b.output.spread(rank_of(x))
    whole = round_away(b, b.op("Div", x, scale))
    return round_cast(b, b.op("Add", whole, zero_point) if zero_point.any() else whole, b.output.dtype)


@KERNELS.register("Requantize")
def _requantize(b: QdqGroup) -> ir.Value | None:
    return None if (x := b.per_tensor_operand()) is None else _rescaled(b, x)


def _rescaled(b: QdqGroup, x: Quantized) -> ir.Value:
    return b.requantized(x.value, b.gain(x.scale), x.zero)


@integer_kernel("Relu", "Clip")
def _clip(b: QdqGroup, x: Quantized) -> ir.Value | None:
    if (bounds := clip_limits(b.nodes[0])) is None:
        return None
    return b.clamped(_rescaled(b, x), *bounds)


@KERNELS.register(*(kinds.SELECTING - {"Clip"}))
def _move(b: QdqGroup) -> ir.Value | None:
    """Rounding keeps the order of values, so it may come before a move or a maximum as well as after."""
    node = b.nodes[0]
    operands, moved = list(node.inputs), moved_positions(node)
    if node.op_type == "Pad":
        if (filler := 0 if input_at(node, 2) is None else scalar_of(node.inputs[2])) is None or b.output.per_channel:
            return None
        operands[2:3], moved = [constant(b.output.nearest(filler), b.output.dtype)], [0]
    for index in moved:
        if (quantized := b.per_tensor_operand(index)) is None:
            return None
        operands[index] = _rescaled(b, quantized)
    b.steps = int(
        not all(quantized and quantized.affine.equals(b.output) for quantized in map(b.per_tensor_operand, moved))
    )
    return b.in_type(node, operands, b.output.dtype)[inputs_of(b.end)[0].index() or 0]


def _on_one_scale(b: QdqGroup, x: Quantized, y: Quantized, shift: int) -> tuple[list[ir.Value], float]:
    """Both operands as int32 with `shift` more bits, and the scale of those."""
    common = 2 * max(float(x.scale), float(y.scale))
    operands = [
        b.centred(each, shift - 1)
        if 2 * float(each.scale) == common
        else times(b, b.centred(each, shift), float(each.scale) / common)
        for each in (x, y)
    ]
    return operands, common / 2**shift


@integer_kernel("Add", "Sub", operands=2)
def _add(b: QdqGroup, x: Quantized, y: Quantized) -> ir.Value | None:
    scales = [float(x.scale), float(y.scale), float(b.output.scale)]
    if b.litert and b.litert.shifts_only and all(np.frexp(scale)[0] == 0.5 for scale in scales):
        # One operand is shifted down, with ties away from zero, and the other is as it is.
        shifted = [times(b, b.centred(each, 1), float(each.scale) / scales[2] / 2) for each in (x, y)]
        return b.requantized(b.op(b.kernel, *shifted), 1)
    operands, scale = _on_one_scale(b, x, y, 20 if x.affine.dtype == y.affine.dtype == np.int8 else 15)
    return b.requantized(b.op(b.kernel, *operands), scale / scales[2])


@integer_kernel("SquaredDifference", operands=2)
def _squared_difference(b: QdqGroup, x: Quantized, y: Quantized) -> ir.Value | None:
    if x.affine.dtype != np.int8:
        return None
    operands, scale = _on_one_scale(b, x, y, 7)
    difference = b.op("Sub", *operands)
    return b.requantized(b.op("Mul", difference, difference), scale * scale / float(b.output.scale))


@integer_kernel("Mul", operands=2)
def _mul(b: QdqGroup, x: Quantized, y: Quantized) -> ir.Value:
    if not b.litert and reach_of(x.affine) * reach_of(y.affine) >= 2**31:  # int16 with zero points has 17 bits
        gain = 2 * b.gain(x.scale, y.scale)
        b.steps = int(gain / 2) + 1
        return b.requantized(mul_shift(b, b.centred(x), b.centred(y), 1), gain)
    return b.requantized(b.op("Mul", b.centred(x), b.centred(y)), b.gain(x.scale, y.scale))


@integer_kernel("PRelu", operands=2)
def _prelu(b: QdqGroup, x: Quantized, slope: Quantized) -> ir.Value | None:
    if reach_of(x.affine) * reach_of(slope.affine) >= 2**31:
        return None
    centred = b.centred(x)
    below = b.op("Mul", b.op("Min", centred, 0), b.centred(slope))
    above = times(b, b.op("Max", centred, 0), b.gain(x.scale))
    return b.requantized(b.op("Add", above, times(b, below, b.gain(x.scale, slope.scale))), 1)
