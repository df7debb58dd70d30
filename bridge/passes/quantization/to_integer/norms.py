"""L2 normalization, with an inverse square root in fixed point."""

import math

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites import bits
from bridge.hub.fixed_point import number
from bridge.hub.values import constant, rank_of, shape_of
from bridge.passes.quantization.to_integer.groups import QdqGroup, Quantized, integer_kernel
from bridge.passes.quantization.to_integer.standardize import unit_vectors

_DEEPEST = 2**29 // 255**2  # the kernel drops bits of a larger sum


@integer_kernel("L2Normalization")
def _l2_normalization(b: QdqGroup, x: Quantized) -> ir.Value | None:
    if x.affine.dtype != np.int8 or (shape_of(x.value)[-1] or math.inf) > _DEEPEST:
        return None
    if not b.arithmetic.has_floats:
        b.steps = 1
        return b.requantized(unit_vectors(b, b.centred(x)), 2**-22.5)
    if not b.arithmetic.has_64_bits:
        return None
    centred = b.centred(x)
    total = b.op("ReduceSum", b.op("Mul", centred, centred), [rank_of(centred) - 1])
    mantissa, exponent = _inverse_sqrt(b, b.op("Max", total, 2))
    # The result has 7 bits after the point. The unsigned kernel gains them before it multiplies.
    if b.litert and b.litert.is_unsigned:
        centred = b.op("Mul", centred, 128)
    else:
        exponent = b.offset(exponent, 7)
    high = bits.mul_shift(b, bits.shift_left(b, centred, b.op("Max", exponent, 0)), mantissa, 31)
    size = bits.shift_right(b, b.op("Abs", high), b.op("Max", b.op("Neg", exponent), 0), "round")
    return b.requantized(b.op("Mul", b.op("Sign", centred), b.op("Where", b.op("Greater", total, 1), size, 128)), 1)


def _inverse_sqrt(b: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`fixed_point.inverse_sqrt`, at run time."""

    def product(first: ir.Value, second: ir.Value) -> ir.Value:
        return bits.mul_shift(b, first, second, 31)

    pairs = b.offset(b.op("Div", b.offset(bits.count_leading_zeros(b, x), -1), 2), -1)
    half = b.op("Div", b.offset(b.op("Div", bits.shift_left(b, x, b.op("Mul", pairs, 2)), 2), 1), 2)
    guess, three_halves = (constant(number(real, 3), np.int32) for real in (1, 1.5))
    for _ in range(5):
        cube = b.op("Mul", b.op("Min", product(product(guess, guess), guess), 2**25 - 1), 64)
        guess = b.op("Mul", b.op("Sub", product(three_halves, guess), product(half, cube)), 8)
    mantissa, spare = product(guess, constant(number(math.sqrt(0.5), 0), np.int32)), b.offset(pairs, -11)
    return bits.shift_left(b, mantissa, b.op("Max", spare, 0)), b.op("Min", spare, 0)
