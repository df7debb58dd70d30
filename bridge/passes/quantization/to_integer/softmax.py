"""Softmax in fixed point: tabulated exponentials, and a reciprocal of their sum."""

import numpy as np
import onnx_ir as ir

from bridge.hub import fixed_point
from bridge.hub.composites import bits
from bridge.hub.fixed_point import number
from bridge.hub.requantize import pick, times
from bridge.hub.values import constant, shape_of
from bridge.passes.quantization.to_integer.groups import QdqGroup, Quantized, integer_kernel, reach_of
from bridge.passes.quantization.to_integer.tables import from_byte_tables, interpolated, samples

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_LONGEST_ROW = 2**16 - 1  # of a QDQ source; in a longer one, the bits that the sum drops would overflow too


def _int(value: int) -> ir.Value:
    return constant(value, np.int32)


@integer_kernel("Softmax")
def _softmax(b: QdqGroup, x: Quantized) -> ir.Value | None:
    axis, beta = b.attributes.get("axis", -1), np.float32(b.litert.beta if b.litert else 1)
    scale, length = float(x.scale) * float(beta), shape_of(x.value)[axis]
    if not b.litert and (x.affine.dtype == np.int16 or not length or length > _LONGEST_ROW):
        return None
    as_int32 = b.cast(x.value, np.int32)
    if _suits_every_npu(b):
        top = b.cast(b.op("ReduceMax", x.value, [axis]), np.int32)
    else:
        top = b.op("ReduceMax", as_int32, [axis])
    below_top = b.op("Sub", top, as_int32)
    if x.affine.dtype == np.int16:
        return _on_int16(b, below_top, scale, axis)
    if b.litert:
        powers = _look_up(b, below_top, _litert_powers(scale))
        total = b.op("ReduceSum", bits.shift_right(b, powers, _int(12), "round"), [axis])
        return b.requantized(_shares(b, powers, total, 12, 8 * b.output.dtype.itemsize), 1)
    assert length
    return _of_any_length(b, below_top, scale, axis, length)


def _suits_every_npu(b: QdqGroup) -> bool:
    """Whether to do without GATHER, a maximum of int32 and a shift that rounds down, which the Ethos-U55 lacks."""
    return not b.arithmetic.has_floats


def _litert_powers(scale: float) -> np.ndarray:
    """The exponential for each distance from the maximum, with 31 bits after the point."""
    mantissa, exponent = fixed_point.split(min(scale * 2**26, 2**31 - 1))
    gaps = np.arange(256)
    entries = fixed_point.exp_of_negative(fixed_point.multiply(-gaps, mantissa, exponent), 5)
    return entries * (gaps <= (31 << 26) >> max(int(exponent), 0))


def _look_up(b: QdqGroup, below_top: ir.Value, entries: np.ndarray) -> ir.Value:
    if _suits_every_npu(b):
        return from_byte_tables(b, times(b, below_top, 1, _INT8, output_zp=-128), entries)
    return pick(b, constant(entries, np.int32), below_top)


def _of_any_length(b: QdqGroup, below_top: ir.Value, scale: float, axis: int, length: int) -> ir.Value:
    """The softmax of a QDQ source. LiteRT's sum would overflow from 4,096 elements on, and lose bits before that."""
    dropped = max(12, length.bit_length())  # bits of each term, so that the sum fits
    entries = np.rint(np.exp(-scale * np.arange(256)) * (2**31 - 2**dropped)).astype(np.int64)
    powers = _look_up(b, below_top, entries)
    terms = bits.shift_right(b, powers, _int(dropped), "round")
    total = b.op("ReduceSum", terms, [axis])
    sum_error = length * 2.0 ** (dropped - 32)  # relative, as each term is off by up to half a unit
    if sum_error * reach_of(b.output) > 0.25:
        rests = b.op("ReduceSum", b.op("Sub", powers, b.op("Mul", terms, 2**dropped)), [axis])
        total = b.op("Add", total, bits.shift_right(b, rests, _int(dropped), "round"))
        sum_error = 2.0 ** (dropped - 32) + length * 2.0**-32
    unit = 2.0**-23 / float(b.output.scale)
    b.steps = int(sum_error * reach_of(b.output) + unit) + 1
    return b.requantized(_shares(b, powers, total, dropped, 23), unit)


def _shares(b: QdqGroup, powers: ir.Value, total: ir.Value, dropped: int, point: int) -> ir.Value:
    """`powers / total` with `point` bits after the point. `total` lacks the last `dropped` bits of `powers`."""
    headroom = bits.count_leading_zeros(b, total)
    half = bits.shift_left(b, total, b.offset(headroom, -1))
    guess = b.offset(bits.mul_shift(b, half, _int(number(-32 / 17, 2)), 31), number(48 / 17, 2))
    for _ in range(3):  # Newton's method
        miss = b.op("Sub", number(1, 2), bits.mul_shift(b, half, guess, 31))
        guess = b.op("Add", guess, b.op("Mul", bits.mul_shift(b, guess, miss, 31), 4))
    reciprocal = b.op("Add", guess, b.op("Min", guess, b.op("Sub", 2**31 - 1, guess)))  # doubled, saturating
    product = bits.mul_shift(b, powers, reciprocal, 31)
    if b.litert and not _suits_every_npu(b):
        share = bits.shift_right(b, product, b.op("Sub", dropped, headroom), "floor")
        return bits.shift_right(b, share, _int(31 - point), "round")
    # The same bits: rounding after half a unit is taken off rounds down. One shift could exceed 31.
    coarse = bits.shift_right(b, b.offset(product, -32), _int(6), "round")
    return bits.shift_right(b, coarse, b.op("Sub", dropped + 25 - point, headroom), "round")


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
