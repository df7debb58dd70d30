"""Layer and instance normalization of int8 data, in int32 operators that every NPU has.

With `c` for a row less its rounded mean, and `rest` for the mean of `c`, the sum of squared deviations is
`sum(c * c) - sum(c) * rest`. Both sums are exact. Each row then gets its own shifts, so that a nearly constant row
keeps as many bits as one that spans the whole range.
"""

import math

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.bits import count_leading_zeros, mul_shift, shift_left, shift_right
from bridge.hub.quantized import affine_of
from bridge.hub.requantize import times
from bridge.hub.values import constant, data_of, input_at, producer, rank_of, shape_of
from bridge.passes.quantization.to_integer.groups import QdqGroup, Quantized, integer_kernel

# With these, the sum of squares and epsilon stay below 2**30 together.
_LONGEST_ROW, _LARGEST_EPSILON = 2**15, 2**28
_FEWEST_FRACTION_BITS = 8  # of the result before it is rounded; they keep its error below a tenth of a step


@integer_kernel("LayerNormalization", "InstanceNormalization")
def _normalization(b: QdqGroup, x: Quantized) -> ir.Value | None:
    node, shape, is_layer = b.nodes[0], shape_of(x.value), b.kernel == "LayerNormalization"
    gamma, beta = _parameter(input_at(node, 1)), _parameter(input_at(node, 2))
    if not b.arithmetic.avoids_floats or x.affine.dtype != np.int8 or None in shape or gamma is None or beta is None:
        return None
    if any(y.uses() for y in node.outputs[1:]):  # its mean or deviation
        return None
    axis = b.attributes.get("axis", -1) % len(shape) if is_layer else 2
    length = math.prod(size or 0 for size in shape[axis:])
    if not 0 < length <= _LONGEST_ROW or not x.scale:
        return None
    if not is_layer:
        gamma, beta = (each.reshape([-1] + [1] * (len(shape) - 2)) for each in (gamma, beta))
    epsilon = length * b.attributes.get("epsilon", 1e-5) / float(x.scale) ** 2
    gain, bias = b.gain(gamma, math.sqrt(length)), b.gain(beta)
    reach = float(np.max(np.abs(gain) + np.abs(bias)))
    if not 0 <= epsilon < _LARGEST_EPSILON or not reach < 2 ** (29 - _FEWEST_FRACTION_BITS):
        return None
    fraction_bits = 29 - math.ceil(math.log2(max(reach, 32)))
    rows = b.reshape(_unit_rows(b, b.reshape(x.value, [-1, length]), length, epsilon), shape)
    y = mul_shift(b, rows, _int(gain * 2 ** (fraction_bits + 1.5)), 31)
    return b.requantized(b.op("Add", y, _int(bias * 2**fraction_bits)) if bias.any() else y, 2.0**-fraction_bits)


def _parameter(value: ir.Value | None) -> np.ndarray | None:
    """The real values of a constant, which may be quantized. An absent one is 0."""
    if value is None:
        return np.zeros(1)
    if (source := producer(value, "DequantizeLinear")) is None:
        return data_of(value)
    affine, quantized = affine_of(source), data_of(source.inputs[0])
    return None if affine is None or quantized is None else affine.real(quantized)


def _int(real: float | np.ndarray) -> ir.Value:
    return constant(np.rint(real), np.int32)


def _unit_rows(b: Builder, x: ir.Value, length: int, epsilon: float) -> ir.Value:
    """Each deviation from its row's mean, over the root of their summed squares plus `epsilon`, times 2**29.5."""
    last = [rank_of(x) - 1]
    x = b.cast(x, np.int32)
    centred = b.op("Sub", x, times(b, b.op("ReduceSum", x, last), 1 / length, twice=False))
    total = b.op("ReduceSum", centred, last)
    width = length.bit_length() - 1
    rest = mul_shift(b, b.op("Mul", total, 2 ** (29 - width)), _int(2 ** (30 + width) / length), 29)  # times 2**30
    # A constant row gives zeros whatever it is divided by.
    squares = b.op("Max", b.op("ReduceSum", b.op("Mul", centred, centred), last), 1)

    # `spread` is what stands under the root, times 2**room.
    room = b.offset(count_leading_zeros(b, b.offset(squares, math.ceil(epsilon))), -2)
    most_room = 30 - (1 + math.ceil(epsilon)).bit_length()
    spread = b.op("Sub", shift_left(b, squares, room), mul_shift(b, shift_left(b, total, room), rest, 30))
    spread = b.op("Add", spread, shift_right(b, _int(epsilon * 2**most_room), b.op("Sub", most_room, room), "round"))

    inverse_root, half = _inverse_root_of(b, spread, room)
    whole, part = shift_left(b, centred, b.offset(half, 14)), shift_right(b, rest, b.op("Sub", 16, half), "round")
    return mul_shift(b, b.op("Sub", whole, part), inverse_root, 29)


def unit_vectors(b: Builder, centred: ir.Value) -> ir.Value:
    """Each row of int32 over the root of its summed squares, which must be below 2**30, times 2**29.5."""
    squares = b.op("Max", b.op("ReduceSum", b.op("Mul", centred, centred), [rank_of(centred) - 1]), 1)
    inverse_root, half = _inverse_root_of(b, squares, _int(0))
    return mul_shift(b, shift_left(b, centred, b.offset(half, 14)), inverse_root, 29)


def _inverse_root_of(b: Builder, x: ir.Value, point: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`2**(44.5 - half) / sqrt(x / 2**point)`, and `half`. That is at most 16, for a number from 0.5 on."""
    # A root halves a shift, so that must be even.
    half = shift_right(b, b.offset(b.op("Add", point, count_leading_zeros(b, x)), -2), _int(1), "round")
    return _inverse_root(b, shift_left(b, x, b.op("Sub", b.op("Add", half, half), point))), half


def _inverse_root(b: Builder, x: ir.Value) -> ir.Value:
    """`2**29 / sqrt(x / 2**31)` for `x` from 2**29 on: a line that is within 9%, and then Newton's method."""
    guess = b.op("Sub", round(2.13 * 2**29), mul_shift(b, x, _int(1.215 * 2**29), 31))
    for _ in range(3):
        nearly_one = mul_shift(b, mul_shift(b, x, guess, 31), guess, 29)
        guess = mul_shift(b, guess, b.op("Sub", 3 * 2**29, nearly_one), 30)
    return guess
