"""Convolutions in their plain form.

Each has a plain window, and one group or one for each channel of an image. A transposed one is not dilated or grouped.
"""

import math
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.composites.linear import flipped_kernel
from bridge.hub.values import attributes_of, dtype_of, rank_of, static_shape
from bridge.passes.decompose.decomposer import DECOMPOSITIONS, Decomposer, unrolled
from bridge.passes.decompose.windows import (
    IMPLIED,
    Axis,
    as_image,
    cropped,
    exact_axes,
    has_attributes,
    resized,
    restated,
    stated_axes,
    window_attributes,
    with_total_padding,
)


@DECOMPOSITIONS.register("Conv", "IntConv")
def _conv(b: Decomposer, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, **given: Any) -> ir.Value | None:
    axes, group = exact_axes(b, x, static_shape(weight)[2:]), given.get("group", 1)
    is_plain = len(axes) > 1 and _is_one_convolution(x, group) and min(axis.after for axis in axes) >= 0
    if is_plain and has_attributes(b, IMPLIED | window_attributes(axes)):
        return None
    return _convolve(b, b.source.op_type, x, weight, bias, axes)


def _is_one_convolution(x: ir.Value, group: int) -> bool:
    return group == 1 or (rank_of(x) == 4 and group == static_shape(x)[1])


def _convolve(
    b: Decomposer, kind: str, x: ir.Value, weight: ir.Value, bias: ir.Value | None, axes: list[Axis]
) -> ir.Value:
    if len(axes) > 3:
        raise UnsupportedError(f"it slides over {len(axes)} axes, and convolutions have at most 3")
    given = attributes_of(b.source)
    zeros, group = {name: given[name] for name in ("input_zp", "weight_zp") if name in given}, given.get("group", 1)
    x, axes = as_image(b, *cropped(b, x, axes, zeros.get("input_zp", 0)))
    weight = b.reshape(weight, [*static_shape(weight)[:2], *(axis.kernel for axis in axes)])
    pieces = 1 if _is_one_convolution(x, group) else group
    window = window_attributes(axes) | {"dilations": [axis.dilation for axis in axes], "group": group // pieces} | zeros
    batch, channels = b.result_shape[:2]
    result = dtype_of(b.source.outputs[0]), (batch, channels // pieces, *(axis.count for axis in axes))

    def share(value: ir.Value | None, axis: int, index: int) -> ir.Value | None:
        if value is None:
            return None
        length = static_shape(value)[axis] // pieces
        return b.part(value, axis, index * length, (index + 1) * length)

    parts = [
        b.node(kind, [share(x, 1, i), share(weight, 0, i), share(bias, 0, i)], [result], window, b.source.domain)[0]
        for i in unrolled(pieces, "groups")
    ]
    # Joined channels last: the sums may be of a type that a target can only scale down, and not move.
    joined = parts[0] if pieces == 1 else b.channels_first(b.join([*map(b.channels_last, parts)], len(axes) + 1))
    return resized(b, joined, b.result_shape[2:])


@DECOMPOSITIONS.register("ConvTranspose", "IntConvTranspose")
def _conv_transpose(
    b: Decomposer, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, **given: Any
) -> ir.Value | None:
    """Here an axis's padding is what is cut off the full result."""
    stated = stated_axes(b, x, static_shape(weight)[2:])
    extras = given.get("output_padding", [0] * len(stated))
    axes = []
    for axis, extra, size in zip(stated, extras, b.result_shape[2:], strict=True):
        cut = with_total_padding(b, axis, (axis.size - 1) * axis.stride + axis.extent + extra - size)
        axes.append(replace(cut, after=cut.after - extra))
    fits = all(axis.extent == axis.kernel > max(axis.before, axis.after) for axis in axes)
    if len(axes) > 2 or given.get("group", 1) > 1 or not fits:
        return _as_convolution(b, x, weight, bias, axes)
    if len(axes) == 2 and has_attributes(b, IMPLIED | window_attributes(stated)):
        return None
    x, axes = as_image(b, x, axes)
    weight = b.reshape(weight, [*static_shape(weight)[:2], *(axis.kernel for axis in axes)])
    window = window_attributes([replace(axis, after=max(axis.after, 0)) for axis in axes])
    window |= {"output_padding": [max(-axis.after, 0) for axis in axes], "dilations": None, "kernel_shape": None}
    sizes = b.result_shape[2:]
    shape = (*b.result_shape[:2], *(sizes if len(sizes) == 2 else (1, *sizes)))
    return resized(b, restated(b, [x, weight, bias], shape, **IMPLIED | window), sizes)


def _as_convolution(b: Decomposer, x: ir.Value, weight: ir.Value, bias: ir.Value | None, cuts: list[Axis]) -> ir.Value:
    """A convolution, with the kernel flipped, of the input spread out by the strides."""
    given, x, axes = attributes_of(b.source), b.channels_last(x), []
    for index, cut in enumerate(cuts, 1):
        if cut.stride > 1:
            shape = static_shape(x)
            rows = b.reshape(x, [math.prod(shape[: index + 1]), 1, -1])
            rows = b.op("Pad", rows, [0, cut.stride - 1], given.get("input_zp", 0), [1])
            x = b.reshape(rows, [*shape[:index], -1, *shape[index + 1 :]])
        before, after = cut.extent - 1 - cut.before, cut.extent - cut.stride - cut.after
        axes.append(replace(cut, size=cut.size * cut.stride, stride=1, before=before, after=after))
    weight = flipped_kernel(b, weight, given.get("group", 1))
    return _convolve(b, b.source.op_type.removesuffix("Transpose"), b.channels_first(x), weight, bias, axes)
