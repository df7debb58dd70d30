"""Integer convolution, matrix product and average pooling, channels first.

8-bit data accumulates in int32 and int16 data in int64. Zero points are attributes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.bits import divide_to_nearest, floor_divide, leading_zeros, power_of_two
from bridge.hub.composites.expansions import EXPANSIONS
from bridge.hub.composites.scaling import saturate
from bridge.hub.inference import infer
from bridge.hub.shapes import Shape
from bridge.hub.values import constant, dtype_of, new_value, rank_of, shape_of, static_shape, static_sizes


def accumulator_of(x: ir.Value) -> np.dtype:
    return np.dtype(np.int32 if dtype_of(x).itemsize == 1 else np.int64)


def _shape_as_float(kind: str, operands: Sequence[ir.Value], **attributes: Any) -> Shape:
    return infer(kind, [new_value(np.float32, shape_of(value)) for value in operands], attributes, 1)[0][1]


def int_conv(
    b: Builder,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    *,
    input_zp: int,
    weight_zp: int,
    transposed: bool = False,
    **window: Any,
) -> ir.Value:
    """ONNX's Conv or ConvTranspose on centred integers. `window` holds strides, pads, dilations and group."""
    kind, spatial = "ConvTranspose" if transposed else "Conv", rank_of(x) - 2
    window = {"strides": [1] * spatial, "dilations": [1] * spatial, "pads": [0] * 2 * spatial, "group": 1} | window
    result = accumulator_of(x), _shape_as_float(kind, [x, weight], **window)
    return b.composite(f"Int{kind}", [x, weight, bias], result, input_zp=input_zp, weight_zp=weight_zp, **window)


def int_matmul(b: Builder, x: ir.Value, y: ir.Value, *, input_zp: int, weight_zp: int) -> ir.Value:
    result = accumulator_of(x), _shape_as_float("MatMul", [x, y])
    return b.composite("IntMatMul", [x, y], result, input_zp=input_zp, weight_zp=weight_zp)


def int_average_pool(b: Builder, x: ir.Value, *, input_zp: int, output_zp: int, **window: Any) -> ir.Value:
    """Padding is not counted, and ties go away from zero. `window` holds kernel_shape, strides and pads."""
    result = dtype_of(x), _shape_as_float("AveragePool", [x], **window)
    return b.composite("IntAveragePool", [x], result, input_zp=input_zp, output_zp=output_zp, **window)


def window_counts(
    sizes: Sequence[int], kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> np.ndarray:
    """How many real elements each pooling window holds."""
    counts = np.ones((), np.int64)
    for i, (size, kernel, stride) in enumerate(zip(sizes, kernel_shape, strides, strict=True)):
        starts = np.arange(-pads[i], size + pads[len(sizes) + i] - kernel + 1, stride)
        counts = np.multiply.outer(counts, np.minimum(starts + kernel, size) - np.maximum(starts, 0))
    return counts


def _as_uint8(b: Builder, x: ir.Value, zero_point: int) -> tuple[ir.Value, np.uint8]:
    """Mixed signs make onnxruntime's 8-bit kernels saturate on some CPUs; uint8 with uint8 is exact on all."""
    if dtype_of(x) == np.uint8:
        return x, np.uint8(zero_point)
    return b.op("BitwiseXor", b.cast(x, np.uint8), 128), np.uint8(zero_point + 128)


def _centred(b: Builder, x: ir.Value, zero_point: int) -> ir.Value:
    return b.offset(b.cast(x, np.int64), -zero_point)


def _convolve_bytes(
    b: Builder, x: ir.Value, weight: ir.Value, input_zp: int, weight_zp: int, **window: Any
) -> ir.Value:
    (x, x_zero), (weight, weight_zero) = _as_uint8(b, x, input_zp), _as_uint8(b, weight, weight_zp)
    return b.op("ConvInteger", x, weight, x_zero, weight_zero, **window)


def _convolve_words(
    b: Builder, x: ir.Value, weight: ir.Value, input_zp: int, weight_zp: int, **window: Any
) -> ir.Value:
    """ONNX convolves no int16, so the high and the low bytes go apart. Pieces of the kernel keep sums in int32."""
    unsigned = b.op("Add", b.cast(x, np.int32), 32768)
    zeros = divmod(input_zp + 32768, 256)
    halves = b.cast(b.op("Div", unsigned, 256), np.uint8), b.cast(b.op("Mod", unsigned, 256), np.uint8)
    _, depth, *kernel = static_shape(weight)
    piece = max(1, 2**31 // (255 * 255) // math.prod(kernel)) if window["group"] == 1 else depth

    def channels(value: ir.Value, start: int) -> ir.Value:
        return b.op("Slice", value, [start], [start + piece], [1]) if piece < depth else value

    total = None
    for start in range(0, depth, piece):
        for half, half_zero, worth in zip(halves, zeros, (256, 1), strict=True):
            part = _convolve_bytes(b, channels(half, start), channels(weight, start), half_zero, weight_zp, **window)
            part = b.cast(part, np.int64)
            part = b.op("Mul", part, worth) if worth > 1 else part
            total = part if total is None else b.op("Add", total, part)
    assert total is not None
    return total


@EXPANSIONS.register("IntConv")
def _conv(
    b: Builder,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    input_zp: int,
    weight_zp: int,
    **window: Any,
) -> ir.Value:
    convolve = _convolve_bytes if dtype_of(x).itemsize == 1 else _convolve_words
    total = convolve(b, x, weight, input_zp, weight_zp, **window)
    if bias is None:
        return total
    return b.op("Add", total, b.cast(b.reshape(bias, [-1] + [1] * (rank_of(x) - 2)), dtype_of(total)))


def _spread(b: Builder, x: ir.Value, strides: Sequence[int], fill: int) -> ir.Value:
    """Puts `stride - 1` fillers after each element of the spatial axes. Any size may be dynamic."""
    for axis, stride in enumerate(strides, 2):
        if stride == 1:
            continue
        rank, before, size, after = rank_of(x), shape_of(x)[:axis], shape_of(x)[axis], shape_of(x)[axis + 1 :]
        # The fillers lie along a new last axis, which then moves behind this one and merges with it.
        x = b.op("Pad", b.op("Unsqueeze", x, [rank]), [0] * (2 * rank + 1) + [stride - 1], fill)
        x = b.transpose(x, [*range(axis + 1), rank, *range(axis + 1, rank)])
        sizes = b.op("Slice", b.shape(x), [axis + 2], [rank + 1]) if None in after else constant(after, np.int64)
        merged = b.op("Concat", [0] * axis + [-1], sizes, axis=0)
        shape = (*before, None if size is None else size * stride, *after)
        (x,) = b.node("Reshape", [x, merged], [(dtype_of(x), shape)], {})
    return x


def flipped_kernel(b: Builder, weight: ir.Value, group: int) -> ir.Value:
    """The weights of a transposed convolution, as those of the convolution that does the same."""
    inputs, per_group, *kernel = static_shape(weight)
    spatial = len(kernel)
    axes = list(range(2, spatial + 2))
    weight = b.op("Slice", weight, [-1] * spatial, [np.iinfo(np.int64).min] * spatial, axes, [-1] * spatial)
    weight = b.transpose(b.reshape(weight, [group, inputs // group, per_group, -1]), [0, 2, 1, 3])
    return b.reshape(weight, [group * per_group, inputs // group, *kernel])


@EXPANSIONS.register("IntConvTranspose")
def _conv_transpose(
    b: Builder,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    input_zp: int,
    weight_zp: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    group: int,
    output_padding: Sequence[int] | None = None,
) -> ir.Value:
    """An ordinary convolution, with the kernel flipped, of the input spread out by the strides."""
    kernel = static_shape(weight)[2:]
    spatial = len(kernel)
    reach = np.multiply(np.subtract(kernel, 1), dilations)
    before = reach - pads[:spatial]
    after = reach - pads[spatial:] - np.subtract(strides, 1) + (output_padding or 0)
    x = b.op("Pad", _spread(b, x, strides, input_zp), [0, 0, *before, 0, 0, *after], input_zp)
    weight = flipped_kernel(b, weight, group)
    return _conv(b, x, weight, bias, input_zp=input_zp, weight_zp=weight_zp, dilations=dilations, group=group)


@EXPANSIONS.register("IntMatMul")
def _matmul(b: Builder, x: ir.Value, y: ir.Value, *, input_zp: int, weight_zp: int) -> ir.Value:
    if dtype_of(x).itemsize > 1:
        return b.op("MatMul", _centred(b, x, input_zp), _centred(b, y, weight_zp))
    (x, x_zero), (y, y_zero) = _as_uint8(b, x, input_zp), _as_uint8(b, y, weight_zp)
    return b.op("MatMulInteger", x, y, x_zero, y_zero)


@EXPANSIONS.register("IntAveragePool")
def _average_pool(
    b: Builder, x: ir.Value, *, input_zp: int, output_zp: int, kernel_shape: Sequence[int], **window: Any
) -> ir.Value:
    (channels,) = static_sizes(shape_of(x)[1:2])
    ones = constant(np.ones((channels, 1, *kernel_shape), np.uint8))
    total = b.cast(_conv(b, x, ones, input_zp=input_zp, weight_zp=0, group=channels, **window), np.int64)
    count = _count_real(b, x, ones, kernel_shape, window)
    # TOSA multiplies by a reciprocal, which is off by 2^-30 of the total at most.
    if b.semantics.tosa and math.prod(kernel_shape) * 256 ** dtype_of(x).itemsize >= 2**29:
        mean = _times_reciprocal(b, total, count)
    else:
        mean = divide_to_nearest(b, total, count)
    return saturate(b, b.offset(mean, output_zp), dtype_of(x))


def _count_real(
    b: Builder, x: ir.Value, ones: ir.Value, kernel_shape: Sequence[int], window: dict[str, Any]
) -> ir.Value:
    """`window_counts` as int64; for an image of a dynamic size, it is the sum over an image of ones."""
    if not any(window["pads"]):
        return constant(math.prod(kernel_shape), np.int64)
    if None not in (sizes := shape_of(x)[2:]):
        return constant(window_counts(static_sizes(sizes), kernel_shape, window["strides"], window["pads"]))
    image = b.op("Add", b.op("Mul", b.cast(x, np.uint8), 0), 1)
    return b.cast(_conv(b, image, ones, input_zp=0, weight_zp=0, group=static_shape(ones)[0], **window), np.int64)


def _times_reciprocal(b: Builder, total: ir.Value, count: ir.Value) -> ir.Value:
    """TOSA's `reciprocal_scale`, which in a large window can move a mean across a tie."""
    above = power_of_two(b, b.op("Sub", 32, leading_zeros(b, b.cast(b.op("Sub", count, 1), np.int32))))
    product = b.op("Mul", total, b.op("Div", b.op("Mul", above, 2**30 + 1), count))
    return floor_divide(b, b.op("Add", product, b.op("Mul", above, 2**29)), b.op("Mul", above, 2**30))
