"""Operators that round: changes of scale, quantization, averages, and casts. Tables too."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.composites.floats import lookup
from bridge.hub.composites.scaling import tabulated
from bridge.hub.marks import set_mark
from bridge.hub.quantized import Affine, affine_of
from bridge.hub.ranges import UNBOUNDED, Range, result_range
from bridge.hub.semantics import hints_of
from bridge.hub.staircase import FixedPoint, FloatAffine, tune_affine
from bridge.hub.values import (
    clip_limits,
    constant,
    data_of,
    dtype_of,
    inputs_of,
    is_float,
    producer,
    rank_of,
    required_data,
    shape_of,
    sole_consumer,
)
from bridge.passes.quantization.to_float.arithmetic import product, wrapped
from bridge.passes.quantization.to_float.emulation import (
    HANDLERS,
    LARGEST_WHOLE,
    ROUNDING,
    EmulatedInt,
    IntEmulator,
    as_float32,
    is_integer,
    require_near,
    type_range,
)

_AWAY = 1 + ROUNDING  # makes Round take a tie away from zero
# A wider int32 result only serves a later rounding, and its own is far below that one's quantization step.
_FINE = 2**18
_FINEST_FIRST_ROUNDING = 15  # bits; float32 does not see one that is finer
_LAZY_SCALES = 1 / 16, 16  # outside them, unrounded values would leave the range of 16-bit floats


def _result_limits(b: IntEmulator) -> Range:
    """The limits of the result's type, or of a Clip that follows: one clamp then serves both."""
    if (clip := sole_consumer(b.result, "Clip")) is not None and clip.inputs[0] is b.result:
        limits = clip_limits(clip)
        if limits is not None and limits[0] <= limits[1]:
            set_mark(b.result, None)
            return Range(*limits)
    return type_range(dtype_of(b.result))


def _scaled(
    b: IntEmulator, ints: EmulatedInt, ratio: np.ndarray, zero_point: int = 0, extra_bits: npt.ArrayLike = 0
) -> EmulatedInt:
    """`ints * ratio + zero_point`, saturated, with ties upward.

    With `extra_bits` it rounds twice: to so many bits after the point, and then with ties away from zero.
    """
    limits = _result_limits(b) - Range.point(zero_point)
    if _is_one_factor(ratio) and ratio.flat[0].is_integer():
        return b.clip(replace(ints.times(float(ratio.flat[0])), is_quantized=True), limits).plus(zero_point)
    bounds = ints.range.rescaled(ratio)
    span = max(min(-bounds.low, -limits.low), min(bounds.high, limits.high))
    error = max(ints.error - ints.relative_part, 0) * float(np.abs(ratio).max()) + span * ROUNDING
    result = EmulatedInt(ints.value, bounds, error=error, is_whole=False, is_quantized=True, steps=ints.steps)
    if span >= _FINE:
        unrounded = _unrounded(b, ints, ratio, result, (0, math.inf))
        return b.clip(replace(unrounded, error=error + 0.75), limits).plus(zero_point)
    require_near(result)
    steps = math.ceil(error + 0.75)
    if not b.rounds:
        scales = (1, 1) if producer(ints.value, "Add") else _LAZY_SCALES  # a weighted sum takes a factor for free
        # Always, since the Clip also gives it a value of its own to mark.
        result = b.clip(_unrounded(b, ints, ratio, result, scales), limits, always=True)
    else:
        never_negative = max(limits.low, bounds.low) >= 0
        form = _float_rounding(ratio, np.asarray(extra_bits), never_negative=never_negative)
        form, is_proved = _tuned(b, ints, form, limits)
        value, kind = _before_rounding(b, ints, form)
        result = b.clip(replace(result, value=value), limits)
        result = replace(result, value=b.op(kind, result.value), is_whole=True)
        steps = 0 if is_proved else steps
    return replace(result, error=0.0, steps=max(ints.steps, steps)).plus(zero_point)


def _is_one_factor(ratio: np.ndarray) -> bool:
    return bool((ratio == ratio.flat[0]).all() and ratio.flat[0] > 0)


def _unrounded(
    b: IntEmulator, ints: EmulatedInt, ratio: np.ndarray, like: EmulatedInt, scales: Sequence[float]
) -> EmulatedInt:
    """`ints * ratio`, with the range of `like`. It costs no operator if the new scale lies between the two `scales`."""
    if not _is_one_factor(ratio):
        return replace(like, value=b.linear(ints, ratio))
    lazy = ints.times(float(ratio.flat[0]))
    if scales[0] <= lazy.scale <= scales[1]:
        return replace(like, scale=lazy.scale, offset=lazy.offset)
    return replace(like, value=b.linear(lazy, 1, -lazy.offset), offset=lazy.offset)


class _Rounding(NamedTuple):
    """`x * gain`, then `floor` of that plus `addend`, then `round` of that times `second`. None leaves a part out."""

    gain: np.ndarray
    addend: np.ndarray | None
    second: np.ndarray | None


def _float_rounding(ratio: np.ndarray, extra_bits: np.ndarray, *, never_negative: bool) -> _Rounding:
    rounded = ratio.astype(np.float32)
    if not (never_negative or extra_bits.any()) and ((ratio > rounded) & (np.frexp(rounded)[0] == 0.5)).all():
        # Just above a power of two, by less than float32 holds: that takes negative ties downward.
        return _Rounding(rounded, None, np.asarray(_AWAY))
    if never_negative or not extra_bits.any():
        return _Rounding(ratio, 0.5 + (extra_bits > 0) * 0.5 ** (extra_bits + 1), None)
    if extra_bits.min() > _FINEST_FIRST_ROUNDING:
        return _Rounding(ratio * _AWAY, None, np.ones(()))
    return _Rounding(ratio * 2.0**extra_bits, np.asarray(0.5), 0.5**extra_bits * _AWAY)


def _tuned(b: IntEmulator, ints: EmulatedInt, form: _Rounding, limits: Range) -> tuple[_Rounding, bool]:
    """The rounding of a layer's sums to 8 bits, with the best last bits, and whether it is proved exact."""
    exact = FixedPoint.of(b.source) if b.source.op_type == "Rescale" else None
    if exact is None or form.addend is None or dtype_of(b.result).itemsize > 1 or ints.span > 2**31:
        return form, False
    if (ints.scale, ints.offset) != (1, 0) or not _comes_from_layer(ints.value):
        return form, False

    def column(numbers: np.ndarray) -> np.ndarray:
        numbers = numbers if exact.shift.ndim else numbers.flat[0]
        return np.broadcast_to(numbers, exact.shift.shape).astype(np.float32).reshape(-1, 1)

    given = FloatAffine(column(form.gain), column(form.addend), None if form.second is None else column(form.second))
    lowest, highest = (np.full(given.gain.shape, int(end)) for end in (ints.range.low, ints.range.high))
    best, is_equal = tune_affine(exact.as_columns(), given, lowest, highest, (int(limits.low), int(limits.high)))
    gain, addend = (each.reshape(exact.shift.shape) for each in (best.gain, best.addend))
    return _Rounding(gain, addend, form.second), is_equal and ints.is_exact


def _comes_from_layer(value: ir.Value) -> bool:
    """Whether a convolution or a matrix product computes it. A later pass may merge other arithmetic with a factor."""
    while (node := producer(value, *kinds.REARRANGING)) is not None:
        value = inputs_of(node)[0]
    return producer(value, "Conv", "ConvTranspose", "MatMul") is not None


def _before_rounding(b: IntEmulator, ints: EmulatedInt, form: _Rounding) -> tuple[ir.Value, str]:
    """The value to round, and the operator that does it."""
    value = b.linear(ints, form.gain, 0 if form.addend is None else form.addend)
    if form.second is None:
        return value, "Floor"
    finer = value if form.addend is None else b.op("Floor", value)
    return b.linear(EmulatedInt(finer, ints.range), form.second), "Round"


@HANDLERS.register("Rescale")
def _rescale(
    b: IntEmulator,
    x: ir.Value,
    multiplier: ir.Value,
    shift: ir.Value,
    *,
    to: int,
    input_zp: int,
    output_zp: int,
    rounding: str,
) -> EmulatedInt:
    bits = required_data(shift, "shift").astype(np.int64)
    ratio = np.asarray(required_data(multiplier, "multiplier") * 0.5**bits)
    extra_bits = np.maximum(bits - 31, 0) * (rounding == "DOUBLE_ROUND")
    return _scaled(b, b.of(x).plus(-input_zp), ratio, output_zp, extra_bits)


@HANDLERS.register("MulShift")
def _mul_shift(b: IntEmulator, x: ir.Value, y: ir.Value, *, shift: int) -> EmulatedInt:
    ints = product(b, x, y)
    result = _scaled(b, ints, np.asarray(0.5**shift))
    return replace(result, is_quantized=ints.is_quantized)


@HANDLERS.register("ShiftRight")
def _shift_right(b: IntEmulator, x: ir.Value, amount: ir.Value, *, mode: str) -> EmulatedInt:
    ints, ratio = b.of(x), np.asarray(0.5 ** required_data(amount, "shift"))
    if shape_of(x) != shape_of(b.result) or (mode == "logical" and ints.range.low < 0):
        raise UnsupportedError("this shift is no division by a constant")
    if mode == "round" and ints.is_quantized and not ints.is_exact:
        return _scaled(b, ints, ratio)
    ints, half = b.exact(x), 0.5 * (mode == "round")
    if ints.span >= LARGEST_WHOLE / 2:
        raise UnsupportedError("its integers need more than the 24 bits that float32 keeps")
    value = b.op("Floor", b.linear(ints, ratio, half))
    return replace(ints, value=value, scale=1.0, offset=0.0, range=b.result_range())


@HANDLERS.register("IntAveragePool")
def _average_pool(b: IntEmulator, x: ir.Value, *, input_zp: int, output_zp: int, **window: Any) -> EmulatedInt:
    ints, nudge = b.of(x).plus(-input_zp), 8 * ROUNDING
    if b.rounds:
        ints = b.in_units(ints)
    pooled = replace(ints, value=b.op("AveragePool", ints.value, **window), is_whole=False, is_quantized=True)
    if b.rounds:
        # The nudge outweighs the error of the division, and must stay below the gap between a tie and the next mean.
        is_safe = ints.is_exact and 4 * nudge * ints.span * math.prod(window["kernel_shape"]) < 1
        value = b.op("Round", b.op("Mul", pooled.value, 1 + nudge))
        pooled = replace(pooled, value=value, is_whole=True, steps=max(ints.steps, not is_safe))
    else:
        pooled = replace(pooled, steps=1)
    require_near(pooled)
    return b.clip(replace(pooled, error=0.0).plus(output_zp), _result_limits(b))


def _affine(b: IntEmulator) -> Affine:
    if (affine := affine_of(b.source)) is None:
        raise UnsupportedError("its scale must be a float32 constant, for the whole tensor or along one axis")
    return affine


@HANDLERS.register("QuantizeLinear")
def _quantize(b: IntEmulator, x: ir.Value, *parameters: ir.Value | None, **attributes: int) -> EmulatedInt:
    affine = _affine(b)
    scale, zero_point = (each.astype(np.float64) for each in affine.spread(rank_of(x)))
    real = EmulatedInt(x, UNBOUNDED, is_whole=False, is_quantized=True)
    if affine.per_channel:
        quantized = replace(real, value=b.linear(real, 1 / scale))
        quantized = b.rounded(quantized) if b.rounds else quantized
        quantized = b.clip(replace(quantized, value=b.linear(quantized, 1, zero_point)), _result_limits(b))
    else:
        quantized = b.clip(real.times(1 / float(scale)).plus(affine.zero), _result_limits(b))
        quantized = b.rounded(quantized) if b.rounds else quantized
    return replace(quantized, error=0.0, steps=1)


@HANDLERS.register("DequantizeLinear")
def _dequantize(b: IntEmulator, x: ir.Value, *parameters: ir.Value | None, **attributes: int) -> ir.Value:
    affine = _affine(b)
    if (quantized := data_of(x)) is not None:
        return constant(affine.real(quantized), name=x.name)
    scale, zero_point = (each.astype(np.float64) for each in affine.spread(rank_of(x)))
    ints = _as_number(b, x)
    if ints.is_whole and not affine.per_channel:  # the zero point goes first, so that zero stays exactly zero
        return b.linear(b.in_units(ints.plus(-affine.zero), ints.scale), scale)
    return b.linear(ints, scale, -zero_point * scale)


def _as_number(b: IntEmulator, x: ir.Value) -> EmulatedInt:
    return b.whole(x) if b.of(x).error else b.of(x)


@HANDLERS.register("RoundCast")
def _round_cast(b: IntEmulator, x: ir.Value, *, to: int) -> EmulatedInt:
    return _from_float(b, b.op("Round", b.cast(x, np.float32)), saturates=True)


def _from_float(b: IntEmulator, whole: ir.Value, *, saturates: bool) -> EmulatedInt:
    dtype = dtype_of(b.result)
    if dtype.itemsize < 4 and saturates:
        return b.clip(EmulatedInt(whole, UNBOUNDED), _result_limits(b))
    return EmulatedInt(whole, type_range(dtype))


@HANDLERS.register("Cast")
def _cast(b: IntEmulator, x: ir.Value, *, to: int, saturate: int = 1) -> EmulatedInt | ir.Value | None:
    new = dtype_of(b.result)
    if dtype_of(x) == np.bool_:
        return EmulatedInt(b.cast(x, np.float32), Range(0, 1))
    if not (is_integer(x) or is_float(dtype_of(x))):
        return None  # fewer than 8 bits
    if hints_of(b.source).is_whole and (clamped := result_range(b.source, b.range_of)) is not None:
        return as_float32(x, clamped)
    if is_float(dtype_of(x)):
        is_whole = producer(x, "Ceil", "Floor", "Round") is not None
        return _from_float(b, b.cast(x if is_whole else b.cast(x, np.int64), np.float32), saturates=False)
    if is_integer(b.result):
        wraps = new.itemsize < 4 and not b.range_of(x).within(type_range(new))
        return wrapped(b, b.whole(x) if wraps else b.of(x), new)
    if new.itemsize > 4 and b.of(x).span > LARGEST_WHOLE:
        return None
    return b.cast(b.linear(b.whole(x) if new == np.bool_ else _as_number(b, x)), new)


@HANDLERS.register("Table")
def _table(b: IntEmulator, x: ir.Value, table: ir.Value) -> EmulatedInt:
    given = required_data(table, "table")
    ints = b.exact(x)
    ints = b.in_units(ints, 1.0, ints.offset)
    entries = tabulated(given, dtype_of(x), int(ints.range.low), int(ints.range.high))
    value = lookup(b, ints.value, entries.astype(np.float32), int(ints.range.low - ints.offset))
    return EmulatedInt(value, b.result_range(), is_quantized=True, steps=ints.steps)
