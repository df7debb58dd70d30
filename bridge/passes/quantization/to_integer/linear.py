"""Convolutions and matrix products: an exact integer sum, and one change of scale."""

import functools
import itertools

import numpy as np
import onnx_ir as ir

from bridge.hub import fixed_point
from bridge.hub.composites.bits import shift_right
from bridge.hub.composites.linear import int_conv, int_matmul
from bridge.hub.composites.scaling import saturate
from bridge.hub.requantize import INT32, by_parts, round_away, times
from bridge.hub.values import constant, data_of, dtype_of, input_at, rank_of, shape_of
from bridge.passes.quantization.to_integer.groups import QdqGroup, Quantized, integer_kernel, reach_of

_CHANNELS_AT_ONCE = 4096
_DEEPEST_BY_BYTES = 2**14  # a deeper sum of products of bytes may leave int32


def _weights(b: QdqGroup, axis: int) -> Quantized | None:
    """The int8 weights, if they have one zero point, and scales along no axis but that of the result's channels."""
    w = b.operand(1)
    if w is None or w.affine.dtype != np.int8 or (w.affine.zero_point != w.zero).any():
        return None
    return w if not w.affine.per_channel or w.affine.axis == axis % rank_of(w.value) else None


def _bias(b: QdqGroup, x: Quantized, w: Quantized, channels: int | None) -> ir.Value | None:
    """The bias in units of the integer sum, one for each channel. None if it has no such form."""
    given, quantized, unit = input_at(b.nodes[0], 2), b.operand(2), x.scale * w.scale
    to = INT32 if x.affine.dtype == np.int8 else np.dtype(np.int64)
    if b.litert and b.litert.bias is not None:
        return constant(b.litert.bias, to)
    if quantized is not None and not quantized.affine.zero_point.any() and np.allclose(quantized.scale, unit, 1e-6, 0):
        return b.cast(quantized.value, to) if shape_of(quantized.value) == (channels,) else None
    real = np.zeros(1) if given is None else data_of(given if quantized is None else quantized.value)
    if real is None or channels is None or real.ndim > 1:
        return None
    whole = np.rint((real if quantized is None else quantized.affine.real(real)) / unit.astype(np.float64))
    return constant(np.broadcast_to(whole, channels), to) if np.abs(whole).max() < 2**31 else None


@integer_kernel("Conv", "ConvTranspose")
def _conv(b: QdqGroup, x: Quantized) -> ir.Value | None:
    window, transposed = b.attributes, b.kernel == "ConvTranspose"
    window.pop("kernel_shape", None)
    if (w := _weights(b, 1 if transposed else 0)) is None or "output_shape" in window:
        return None
    if window.get("auto_pad") in ("NOTSET", "VALID"):
        del window["auto_pad"]
    if "auto_pad" in window or (transposed and w.affine.per_channel and window.get("group", 1) > 1):
        return None
    if (bias := _bias(b, x, w, shape_of(b.end.outputs[0])[1])) is None:
        return None
    total = int_conv(b, x.value, w.value, bias, input_zp=x.zero, weight_zp=w.zero, transposed=transposed, **window)
    if b.litert and b.litert.narrow_sum:
        total = times(b, total, 1)
    factor = b.gain(x.scale, w.scale)
    return b.requantized(total, factor.reshape([-1] + [1] * (rank_of(total) - 2)) if factor.ndim else factor)


@integer_kernel("MatMul")
def _matmul(b: QdqGroup, x: Quantized) -> ir.Value | None:
    if (w := _weights(b, -1) or b.per_tensor_operand(1)) is None or w.affine.dtype.itemsize > x.affine.dtype.itemsize:
        return None
    is_weight = w.affine.dtype == np.int8 and data_of(w.value) is not None and rank_of(w.value) == 2
    if b.arithmetic.avoids_floats and x.affine.dtype == np.int16:
        if is_weight and (x.zero or w.zero or not b.arithmetic.has_floats):  # it becomes a convolution
            total = int_matmul(b, x.value, w.value, input_zp=x.zero, weight_zp=w.zero)
            return b.requantized(total, b.gain(x.scale, w.scale))
        if x.zero or w.zero or not b.arithmetic.has_floats:
            return _by_bytes(b, x, w)
    total = int_matmul(b, x.value, b.cast(w.value, x.affine.dtype), input_zp=x.zero, weight_zp=w.zero)
    return b.requantized(total, b.gain(x.scale, w.scale))


def _by_bytes(b: QdqGroup, x: Quantized, w: Quantized) -> ir.Value | None:
    """A product of int16 data from those of its bytes. Only for int8 has MATMUL zero points, and an Ethos-U55 any."""
    depth = shape_of(x.value)[-1]
    if not depth or depth > _DEEPEST_BY_BYTES:
        return None
    # So many low bits go, that the sum fits int32.
    dropped = max(0, (depth * (reach_of(x.affine) + 512) * (reach_of(w.affine) + 512)).bit_length() - 30)
    parts = []
    for (first, first_zp, first_place), (second, second_zp, second_place) in itertools.product(
        _bytes(b, x), _bytes(b, w)
    ):
        part = int_matmul(b, first, second, input_zp=first_zp, weight_zp=second_zp)
        shift = first_place + second_place - dropped
        parts.append(
            b.op("Mul", part, 2**shift) if shift >= 0 else shift_right(b, part, constant(-shift, INT32), "round")
        )
    factor = b.gain(x.scale, w.scale) * 2**dropped
    # Up to three parts are rounded. LiteRT's kernel has a multiplier of 15 bits, which may cost a step more.
    b.steps = int(1.5 * factor.max() * bool(dropped)) + 1 + bool(b.litert)
    return b.requantized(functools.reduce(functools.partial(b.op, "Add"), parts), factor)


def _bytes(b: QdqGroup, x: Quantized) -> list[tuple[ir.Value, int, int]]:
    """int8 tensors, each with a zero point and a left shift, that add up to `x` less its zero point."""
    if x.affine.dtype == np.int8:
        return [(x.value, x.zero, 0)]
    lowered = b.offset(b.cast(x.value, INT32), -128)
    high = shift_right(b, lowered, constant(8, INT32), "round")
    low = b.op("Sub", lowered, b.op("Mul", high, 256))
    high, low = (times(b, each, 1, np.dtype(np.int8)) for each in (high, low))
    return [(high, x.zero >> 8, 8), (low, (x.zero & 255) - 128, 0)]


@integer_kernel("Gemm")
def _fully_connected(b: QdqGroup, x: Quantized) -> ir.Value | None:
    given = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | b.attributes
    w = _weights(b, 1 - given["transB"])
    if w is None or (given["alpha"], given["beta"], given["transA"]) != (1, 1, 0):
        return None
    rows = w.value if given["transB"] else b.transpose(w.value, [1, 0])
    if (bias := _bias(b, x, w, shape_of(rows)[0])) is None:
        return None
    zeros, factor = {"input_zp": x.zero, "weight_zp": w.zero}, b.gain(x.scale, w.scale)
    if b.arithmetic.has_64_bits:
        return _rounded_once(b, b.op("Add", int_matmul(b, x.value, b.transpose(rows, [1, 0]), **zeros), bias), factor)
    # As a convolution, since TOSA has no other way to add a bias to 48 bits.
    image, kernel = (b.reshape(value, [*shape_of(value), 1, 1]) for value in (x.value, rows))
    total = int_conv(b, image, kernel, bias, transposed=False, **zeros)
    result = _rounded_once(b, total, factor.reshape(-1, 1, 1) if factor.ndim else factor)
    return b.reshape(result, shape_of(result)[:2])


def _rounded_once(b: QdqGroup, total: ir.Value, factor: np.ndarray) -> ir.Value:
    """The kernel multiplies in float64, with ties away from zero. Nearly always, some 31-bit multiplier agrees."""
    mantissa, exponent = fixed_point.split(factor)
    agrees = False
    if dtype_of(total) == INT32 and b.output.dtype == np.int8:
        mantissa, agrees = _matching_mantissa(factor, mantissa, exponent, b.output.zero)
    if agrees or not b.arithmetic.has_64_bits:
        if not agrees:
            b.steps = 1 if dtype_of(total) == INT32 else 2
        return by_parts(b, total, mantissa, exponent, b.output.dtype, twice=False, output_zp=b.output.zero)
    whole = round_away(b, b.op("Mul", b.cast(total, np.float64), factor))
    return saturate(b, b.offset(whole, b.output.zero), b.output.dtype)


def _matching_mantissa(
    factor: np.ndarray, mantissa: np.ndarray, exponent: np.ndarray, zero: int
) -> tuple[np.ndarray, bool]:
    """Mantissas that round every sum as the float64 `factor` does, and whether each channel has one.

    Both results only grow with the sum, so they are equal everywhere if they are around each of their 255 jumps.
    """
    best, found = mantissa.reshape(-1).copy(), np.zeros(mantissa.size, bool)
    factors, shifts = factor.reshape(-1, 1), np.clip(31 - exponent, 2, 62).reshape(-1, 1)
    for nudge in (0, 1, -1):
        pending = np.flatnonzero(~found)
        for chosen in np.split(pending, range(_CHANNELS_AT_ONCE, pending.size, _CHANNELS_AT_ONCE)):
            tried, real, shift = np.clip(best[chosen] + nudge, 0, 2**31 - 1), factors[chosen], shifts[chosen]
            edges = np.rint(np.clip((np.arange(-128, 127) - zero + 0.5) / real, 1 - 2**31, 2**31 - 2)).astype(np.int64)
            sums = np.concatenate([edges - 1, edges, edges + 1], axis=1)
            fixed = (sums * tried[:, None] + (1 << (shift - 1))) >> shift
            same = (fixed == fixed_point.round_away(sums * real)).all(axis=1)
            best[chosen[same]], found[chosen[same]] = tried[same], True
    return best.reshape(mantissa.shape), bool(found.all())
