"""Multiplies integers by a real number as LiteRT's kernels do, in forms that TOSA's RESCALE allows."""

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from bridge.hub import fixed_point
from bridge.hub.builder import Builder
from bridge.hub.composites.scaling import rescale
from bridge.hub.values import dtype_of, shape_of

INT32 = np.dtype(np.int32)


def by_parts(
    b: Builder, x: ir.Value, mantissa: np.ndarray, exponent: np.ndarray, to: np.dtype, *, twice: bool, **zeros: int
) -> ir.Value:
    """`x * mantissa * 2**(exponent - 31)`, rounded `twice` or once. int64 data keeps 15 bits of the mantissa."""
    if twice and dtype_of(x) != np.int64 and np.max(exponent) > (22 if dtype_of(x).itemsize == 1 else 14):
        # The kernels shift left in 32 bits, and so wrap. Published models have such scales where a tensor was dead.
        x = b.offset(b.cast(x, INT32), -zeros.pop("input_zp", 0))
        x = b.op("Mul", x, np.asarray(1 << np.maximum(exponent, 0) % 32).astype(INT32))
        exponent = np.minimum(exponent, 0)
    if dtype_of(x) == np.int64:
        multiplier, shift, twice = fixed_point.shorten(mantissa).astype(np.int16), 15 - exponent, False
    else:
        multiplier, shift = mantissa.astype(np.int32), 31 - exponent
    rounding = "DOUBLE_ROUND" if twice and (shift > 31).any() else "SINGLE_ROUND"
    shift = np.where(multiplier == 0, 62, shift)  # RESCALE takes only values below 2**(shift - 1), even times 0
    return rescale(b, x, multiplier, np.clip(shift, 2, 62).astype(np.int8), to, rounding=rounding, **zeros)


def times(
    b: Builder,
    x: ir.Value,
    real: npt.ArrayLike,
    to: np.dtype = INT32,
    *,
    input_zp: int = 0,
    output_zp: int = 0,
    twice: bool = True,
) -> ir.Value:
    """`(x - input_zp) * real + output_zp`, saturated. `real` is not negative, and broadcasts to `x`."""
    if input_zp and dtype_of(x).itemsize > 1:  # RESCALE has zero points for 8 bits only
        x, input_zp = b.offset(b.cast(x, INT32), -input_zp), 0
    if output_zp and to.itemsize > 1:
        return times(b, b.offset(times(b, x, real, input_zp=input_zp, twice=twice), output_zp), 1, to)
    if (dtype_of(x), input_zp) == (to, output_zp) and np.all(np.equal(real, 1)):
        return x
    return by_parts(b, x, *fixed_point.split(real), to, twice=twice, input_zp=input_zp, output_zp=output_zp)


def centred(b: Builder, x: ir.Value, zero_point: int, shift: int = 0) -> ir.Value:
    """`(x - zero_point) << shift` as int32."""
    if dtype_of(x).itemsize == 1:
        return times(b, x, 2**shift, input_zp=zero_point)
    x = b.offset(b.cast(x, INT32), -zero_point)
    return b.op("Mul", x, 2**shift) if shift else x


def pick(b: Builder, entries: ir.Value, index: ir.Value) -> ir.Value:
    """`entries[index]`, for tables that TOSA's TABLE cannot hold."""
    with b.in_domain():
        return b.node("Gather", [entries, index], [(dtype_of(entries), shape_of(index))], {})[0]


def round_away(b: Builder, x: ir.Value) -> ir.Value:
    """`x` rounded with ties away from zero."""
    # Adding a whole half would take the float just below it up to 1.
    half = np.nextafter(dtype_of(x).type(0.5), dtype_of(x).type(0))
    return b.op("Mul", b.op("Sign", x), b.op("Floor", b.op("Add", b.op("Abs", x), half)))
