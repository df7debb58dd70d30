"""Softmax in fixed point: tabulated exponentials, and a reciprocal of their sum."""

import numpy as np
import onnx_ir as ir

from bridge.hub import fixed_point
from bridge.hub.composites import bits
from bridge.hub.fixed_point import number
from bridge.hub.requantize import pick, times
from bridge.hub.values import constant
from bridge.passes.quantization.to_integer.groups import QdqGroup, Quantized, integer_kernel
from bridge.passes.quantization.to_integer.tables import interpolated, samples

_INT16 = np.dtype(np.int16)


def _int(value: int) -> ir.Value:
    return constant(value, np.int32)


@integer_kernel("Softmax")
def _softmax(b: QdqGroup, x: Quantized) -> ir.Value | None:
    axis, beta = b.attributes.get("axis", -1), np.float32(b.litert.beta if b.litert else 1)
    as_int32 = b.cast(x.value, np.int32)
    below_top = b.op("Sub", b.op("ReduceMax", as_int32, [axis]), as_int32)
    if x.affine.dtype == np.int16:
        return _on_int16(b, below_top, float(x.scale) * float(beta), axis) if b.litert else None
    width = 8 * b.output.dtype.itemsize
    share = _on_int8(b, below_top, float(x.scale) * float(beta), axis)
    if b.litert:
        return b.requantized(bits.shift_right(b, share, _int(31 - width), "round"), 1)
    return b.requantized(bits.shift_right(b, share, _int(8), "round"), 2.0**-23 / float(b.output.scale))


def _on_int8(b: QdqGroup, below_top: ir.Value, scale: float, axis: int) -> ir.Value:
    """The softmax of int8 data, with 31 bits after the point. `below_top` is the distance from the maximum."""
    mantissa, exponent = fixed_point.split(min(scale * 2**26, 2**31 - 1))
    gaps = np.arange(256)
    entries = fixed_point.exp_of_negative(fixed_point.multiply(-gaps, mantissa, exponent), 5)
    powers = pick(b, constant(entries * (gaps <= (31 << 26) >> max(int(exponent), 0)), np.int32), below_top)
    total = b.op("ReduceSum", bits.shift_right(b, powers, _int(12), "round"), [axis])
    headroom = bits.count_leading_zeros(b, total)
    half = bits.shift_left(b, total, b.offset(headroom, -1))
    guess = b.offset(bits.mul_shift(b, half, _int(number(-32 / 17, 2)), 31), number(48 / 17, 2))
    for _ in range(3):  # Newton's method
        miss = b.op("Sub", number(1, 2), bits.mul_shift(b, half, guess, 31))
        guess = b.op("Add", guess, b.op("Mul", bits.mul_shift(b, guess, miss, 31), 4))
    reciprocal = b.op("Add", guess, b.op("Min", guess, b.op("Sub", 2**31 - 1, guess)))  # doubled, saturating
    return bits.shift_right(b, bits.mul_shift(b, powers, reciprocal, 31), b.op("Sub", 12, headroom), "floor")


def _on_int16(b: QdqGroup, below_top: ir.Value, scale: float, axis: int) -> ir.Value:
    share = np.array([-(2**15), 2**15 - 1]) * (2 / 65535)
    exps = samples(np.exp, np.array([-10.0, 0.0]), share)
    inverses = samples(lambda x: 1 / (1 + x), np.array([0.0, 1.0]), share)
    places = times(b, b.op("Sub", 0, below_top), scale / (10 / 65535), _INT16, output_zp=32767)
    powers = interpolated(b, places, exps)
    total = b.op("ReduceSum", powers, [axis])
    headroom = bits.count_leading_zeros(b, total)
    normal = bits.shift_right(b, bits.shift_left(b, total, b.offset(headroom, -1)), _int(14), "round")
    reciprocal = interpolated(b, times(b, b.offset(normal, -(2**16) - 2**15), 1, _INT16), inverses)
    return b.requantized(bits.shift_right(b, b.op("Mul", powers, reciprocal), b.op("Sub", 31, headroom), "round"), 1)
