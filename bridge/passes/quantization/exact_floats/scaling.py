"""Fixed-point multiplications: in float32 where that is proved, and else in float64."""

import math

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.marks import set_mark
from bridge.hub.ranges import Range
from bridge.hub.staircase import FixedPoint, prove_scaling, prove_sum
from bridge.hub.values import (
    FLOAT32,
    clip_limits,
    constant,
    data_of,
    dtype_of,
    input_at,
    inputs_of,
    limits_of,
    producer,
    rank_of,
    shape_of,
    sole_consumer,
)
from bridge.passes.quantization.exact_floats.arithmetic import cannot_overflow, in_result_type
from bridge.passes.quantization.exact_floats.holding import (
    FLOAT64,
    HANDLERS,
    WHOLE_IN_FLOAT64,
    Held,
    Holder,
    float_for,
    is_replaced,
)

_LOW_BITS = 16  # of a factor that is taken in two parts
_WIDEST_FACTOR = 2**36  # times either part, it stays whole in float64
_LONGEST_CHAIN = 2  # of RESCALEs between an 8-bit tensor and a sum


@HANDLERS.register("Rescale")
def _rescale(
    b: Holder,
    x: ir.Value,
    multiplier: ir.Value,
    shift: ir.Value,
    *,
    to: int,
    input_zp: int,
    output_zp: int,
    rounding: str,
) -> Held | None:
    exact, centred = FixedPoint.of(b.source), b.ranges.of(x) - Range.point(input_zp)
    if exact is None or centred.span * int(exact.multiplier.max()) > 2**62:
        return None
    if dtype_of(b.result).itemsize > 4 or shape_of(x) != shape_of(b.result):
        return None
    limits = Range.of_type(dtype_of(b.result))
    if (exact.ratio == 1).all():
        held = b.of(x)
        moved = Held(held.value, centred + Range.point(output_zp), held.offset - input_zp + output_zp)
        return b.clamped(moved, limits)
    if dtype_of(b.result).itemsize == 1 and centred.span <= 2**31:
        proved = _sum_of_bytes(b, x, exact, input_zp, output_zp) or _staircase(b, x, exact, input_zp, output_zp)
        if proved is not None:
            return proved
    bounds = centred.rescaled(exact.ratio) + Range(-1, 1)
    if not (exact.ratio % 1).any():
        bounds = centred * Range(int(exact.ratio.min()), int(exact.ratio.max()))
        dtype = float_for(bounds, centred)
        value = b.op("Mul", b.floats(x, dtype, input_zp), exact.ratio.astype(dtype))
    else:
        value = _in_float64(b, b.floats(x, FLOAT64, input_zp), exact, centred, limits - Range.point(output_zp))
    if dtype_of(b.result).itemsize == 1:  # one node saturates, moves and narrows it
        return _quantized(b, b.cast(value, FLOAT32), np.ones((), np.float32), output_zp)
    return b.clamped(Held(value, bounds + Range.point(output_zp), output_zp), limits)


def _in_float64(b: Holder, x: ir.Value, exact: FixedPoint, bounds: Range, limits: Range) -> ir.Value:
    """`exact` of `x`. A result beyond `limits` may be inexact, but stays beyond them."""
    unit = 0.5**exact.shift
    largest = np.minimum(float(bounds.span) * exact.multiplier, (limits.span + 2) / unit) + 1 / unit
    if (largest < WHOLE_IN_FLOAT64 / 2).all():
        value = b.op("Mul", x, exact.ratio)
    else:  # the product's low bits go first: they lie below the half that rounds, and cannot move the result
        piece = 1 << np.minimum(exact.shift - 1, _LOW_BITS)
        multiplier = constant(exact.multiplier, FLOAT64)
        whole, split = (x, multiplier) if bounds.span <= _WIDEST_FACTOR else (multiplier, x)
        value = b.op("Mul", _high_product(b, whole, split, piece), np.asarray(piece * unit))
    away = np.asarray(exact.away * unit)
    if away.any() and bounds.low < 0 and limits.low < 0:
        value, away = b.op("Add", value, b.op("Mul", b.op("Clip", x, -1, 1), away)), np.zeros(())
    return b.op("Floor", b.op("Add", value, np.asarray(0.5 + away)))


def _high_product(b: Holder, x: ir.Value, y: ir.Value, piece: np.ndarray) -> ir.Value:
    """`floor(x * y / piece)` for a power of two. float64 does not hold the product, so `y` goes in two parts."""
    y = b.op("Mul", y, np.asarray(1 / piece))
    high = b.op("Floor", y)
    return b.op("Add", b.op("Mul", x, high), b.op("Floor", b.op("Mul", x, b.op("Sub", y, high))))


def _stair_limits(b: Holder, output_zp: int) -> tuple[int, int]:
    """The results that matter, less the zero point: those of the type, or those that a following Clip lets through."""
    low, high = limits_of(dtype_of(b.result))
    if (clip := sole_consumer(b.result, "Clip")) is not None and clip.inputs[0] is b.result:
        given = clip_limits(clip)
        if given is not None and low <= given[0] <= given[1] <= high and (low, high) != given:
            low, high = int(given[0]), int(given[1])
            set_mark(b.result, None)  # beyond these limits it is not proved
    return low - output_zp, high - output_zp


def _quantized(b: Holder, value: ir.Value, scale: np.ndarray, output_zp: int, axis: int | None = None) -> Held:
    limits = Range.of_type(dtype_of(b.result))
    zero_point = np.full(np.shape(scale), output_zp - limits.low, np.uint8)
    return Held(b.op("QuantizeLinear", value, scale, zero_point, axis=axis), limits, int(limits.low))


def _staircase(b: Holder, x: ir.Value, exact: FixedPoint, input_zp: int, output_zp: int) -> Held | None:
    shape = (1,) * (rank_of(x) - exact.shift.ndim) + exact.shift.shape
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if len(axes) > 1:
        return None
    lowest, highest = _channel_ranges(b, x, shape) - input_zp
    if (form := prove_scaling(exact.as_columns(), lowest, highest, _stair_limits(b, output_zp))) is None:
        return None
    # Divisions, since runtimes fold a Mul into the weights before it, or fuse it with the Add after it.
    centred = b.floats(x, FLOAT32, input_zp)
    value = b.op("Div", centred, form.divisor.reshape(exact.shift.shape))
    if form.nudge != "none":
        value = b.op("Add", value, 1 if form.nudge == "one" else b.op("Clip", centred, -1, 1))
    return _quantized(b, value, form.scale.reshape([-1] * len(axes)), output_zp, *axes)


def _channel_ranges(b: Holder, x: ir.Value, shape: tuple[int, ...]) -> np.ndarray:
    """A column of each channel's least integer, and one of its greatest. A dead channel's huge bias widens no other."""
    bounds, count = b.ranges.of(x), math.prod(shape)
    ends = np.array([bounds.low, bounds.high], np.int64).reshape(2, 1, 1).repeat(count, 1)
    conv = producer(x, *kinds.CONVOLUTIONS)
    bias = None if conv is None else data_of(input_at(conv, 2))
    if bias is None or not bias.size == count == shape[1] or bounds == Range.of_type(dtype_of(x)):
        return ends
    reach = int(bounds.span - Range.of_data(bias).span)
    return bias.reshape(-1, 1) + np.array([-reach, reach], np.int64).reshape(2, 1, 1)


def _sum_of_bytes(b: Holder, x: ir.Value, exact: FixedPoint, input_zp: int, output_zp: int) -> Held | None:
    """A quantized Add or Sub: two 8-bit tensors, each rescaled, joined and rescaled. All 65,536 results are proved."""
    if (join := producer(x, "Add", "Sub")) is None or exact.shift.ndim or input_zp or is_replaced(x):
        return None
    left, right = map(_rescaled_bytes, inputs_of(join))
    if left is None or right is None:
        return None
    sign, limits = 1 if join.op_type == "Add" else -1, _stair_limits(b, output_zp)
    first, second = left[1], sign * right[1]
    total = np.add.outer(first, second)
    if not Range.of_data(total).within(Range.of_type(dtype_of(x))):
        return None
    lines = [np.polyfit(np.arange(256), each * exact.ratio, 1) for each in (first, second)]
    expected = np.clip(exact.apply(total), *limits)
    if (form := prove_sum(expected, (lines[0][0], lines[1][0]), lines[0][1] + lines[1][1], limits)) is None:
        return None
    terms = [
        b.op("Mul", b.cast(b.bytes(source).value, FLOAT32), factor)
        for source, factor in ((left[0], form.first), (right[0], form.second))
    ]
    return _quantized(b, b.op("Add", b.op("Add", *terms), form.addend), form.scale, output_zp)


def _rescaled_bytes(x: ir.Value, depth: int = _LONGEST_CHAIN) -> tuple[ir.Value, np.ndarray] | None:
    """The 8-bit tensor that `x` is a rescaling of, and what `x` is for each of its values, lowest first."""
    if dtype_of(x).itemsize == 1:
        return x, np.arange(256) + limits_of(dtype_of(x))[0]
    if (node := producer(x, "Rescale")) is None or not depth or is_replaced(x):
        return None
    exact, before = FixedPoint.of(node), _rescaled_bytes(inputs_of(node)[0], depth - 1)
    if exact is None or exact.shift.ndim or before is None or shape_of(before[0]) != shape_of(x):
        return None
    input_zp, output_zp = (node.attributes.get_int(name, 0) for name in ("input_zp", "output_zp"))
    return before[0], np.clip(exact.apply(before[1] - input_zp) + output_zp, *limits_of(dtype_of(x)))


@HANDLERS.register("MulShift")
def _mul_shift(b: Holder, x: ir.Value, y: ir.Value, *, shift: int) -> Held | None:
    bounds = (b.ranges.of(x) * b.ranges.of(y)).rescaled(np.asarray(0.5**shift)) + Range(-1, 1)
    if bounds.span >= WHOLE_IN_FLOAT64 // 4 and not cannot_overflow(b):
        return None
    piece = 2.0 ** min(shift - 1, _LOW_BITS)
    product = _high_product(b, b.floats(x, FLOAT64), b.floats(y, FLOAT64), np.asarray(piece))
    value = b.op("Mul", product, piece * 0.5**shift)
    return in_result_type(b, b.op("Floor", b.op("Add", value, 0.5)), bounds)
