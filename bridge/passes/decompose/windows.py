"""Convolutions and pooling in their plain form.

A plain window slides over two axes (a convolution's over three too), states its padding, and ends on the last padded
element. A plain convolution has one group, or one for each channel of an image. Plain pooling is not dilated, and its
padding is narrower than its kernel and is not counted. A plain transposed convolution is not dilated or grouped.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.composites.bits import divide_to_nearest
from bridge.hub.composites.linear import flipped_kernel
from bridge.hub.values import attributes_of, constant, dtype_of, is_float, rank_of, static_shape
from bridge.passes.decompose.rules import RULES, Step, in_float32, unrolled

_IMPLIED = dict.fromkeys(("auto_pad", "ceil_mode", "count_include_pad", "output_shape", "storage_order"))


@dataclass(frozen=True)
class _Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int  # negative where the last elements are never read

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """Of the window's places."""
        return (self.before + self.size + self.after - self.extent) // self.stride + 1


_FLAT = _Axis(1, 1, 1, 1, 0, 0)


def _stated(b: Step, x: ir.Value, kernel: Sequence[int]) -> list[_Axis]:
    given, ones = attributes_of(b.source), [1] * len(kernel)
    pads = np.reshape(given.get("pads", [0, 0] * len(kernel)), (2, -1)).tolist()
    columns = static_shape(x)[2:], kernel, given.get("strides", ones), given.get("dilations", ones), *pads
    return [_Axis(*row) for row in zip(*columns, strict=True)]


def _with_total(b: Step, axis: _Axis, total: int) -> _Axis:
    """The axis with so much padding on its two sides together."""
    given, shared = attributes_of(b.source), max(total, 0)
    rule, before = given.get("auto_pad", "NOTSET"), axis.before
    if rule.startswith("SAME") or "output_shape" in given:
        before = shared // 2 if rule == "SAME_UPPER" else shared - shared // 2
    return replace(axis, before=before, after=total - before)


def _exact(b: Step, x: ir.Value, kernel: Sequence[int]) -> list[_Axis]:
    """The result's shape tells how `ceil_mode` and `auto_pad` came out."""
    axes = zip(_stated(b, x, kernel), b.result_shape[2:], strict=True)
    return [_with_total(b, axis, (count - 1) * axis.stride + axis.extent - axis.size) for axis, count in axes]


def _window(axes: Sequence[_Axis]) -> dict[str, Any]:
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    return {"strides": [axis.stride for axis in axes], "pads": pads}


def _says(b: Step, attributes: dict[str, Any]) -> bool:
    """Whether the node already has these attributes, where None stands for none."""
    given = attributes_of(b.source)
    found = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    return len(b.source.outputs) == 1 and all(found.get(name) == value for name, value in attributes.items())


def _restated(b: Step, operands: Sequence[ir.Value | None], shape: Sequence[int], **changes: Any) -> ir.Value:
    """The same operator, with one result of this shape. An attribute that is changed to None is dropped."""
    result = dtype_of(b.source.outputs[0]), tuple(shape)
    return b.node(b.source.op_type, operands, [result], attributes_of(b.source) | changes, b.source.domain)[0]


def _padded(b: Step, x: ir.Value, axes: Sequence[_Axis], filler: float) -> tuple[ir.Value, list[_Axis]]:
    """With the padding made part of the tensor. Like `_resized`, it works channels last."""
    if any(pads := _window(axes)["pads"]):
        x = b.channels_first(b.op("Pad", b.channels_last(x), pads, filler, list(range(1, rank_of(x) - 1))))
    return x, [replace(axis, size=axis.before + axis.size + axis.after, before=0, after=0) for axis in axes]


def _cropped(b: Step, x: ir.Value, axes: Sequence[_Axis], filler: float) -> tuple[ir.Value, list[_Axis]]:
    """Without negative padding."""
    cuts = [replace(axis, before=min(axis.before, 0), after=min(axis.after, 0)) for axis in axes]
    if any(cut.before + cut.size + cut.after < 1 for cut in cuts):
        return _padded(b, x, axes, filler)
    x, cuts = _padded(b, x, cuts, filler)
    pairs = zip(axes, cuts, strict=True)
    return x, [replace(a, size=cut.size, before=max(a.before, 0), after=max(a.after, 0)) for a, cut in pairs]


def _resized(b: Step, x: ir.Value, sizes: Sequence[int]) -> ir.Value:
    """Reshapes the spatial axes. It is done channels last, where the Transposes of the neighbours cancel."""
    batch, channels, *old = static_shape(x)
    return x if old == list(sizes) else b.channels_first(b.reshape(b.channels_last(x), [batch, *sizes, channels]))


def _as_image(b: Step, x: ir.Value, axes: list[_Axis]) -> tuple[ir.Value, list[_Axis]]:
    axes = [_FLAT, *axes] if len(axes) == 1 else axes
    return _resized(b, x, [axis.size for axis in axes]), axes


@RULES.register("Conv", "IntConv")
def _conv(b: Step, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, **given: Any) -> ir.Value | None:
    axes, group = _exact(b, x, static_shape(weight)[2:]), given.get("group", 1)
    is_plain = len(axes) > 1 and _is_one_convolution(x, group) and min(axis.after for axis in axes) >= 0
    if is_plain and _says(b, _IMPLIED | _window(axes)):
        return None
    return _convolve(b, b.source.op_type, x, weight, bias, axes)


def _is_one_convolution(x: ir.Value, group: int) -> bool:
    return group == 1 or (rank_of(x) == 4 and group == static_shape(x)[1])


def _convolve(b: Step, kind: str, x: ir.Value, weight: ir.Value, bias: ir.Value | None, axes: list[_Axis]) -> ir.Value:
    if len(axes) > 3:
        raise UnsupportedError(f"it slides over {len(axes)} axes, and convolutions have at most 3")
    given = attributes_of(b.source)
    zeros, group = {name: given[name] for name in ("input_zp", "weight_zp") if name in given}, given.get("group", 1)
    x, axes = _as_image(b, *_cropped(b, x, axes, zeros.get("input_zp", 0)))
    weight = b.reshape(weight, [*static_shape(weight)[:2], *(axis.kernel for axis in axes)])
    pieces = 1 if _is_one_convolution(x, group) else group
    window = _window(axes) | {"dilations": [axis.dilation for axis in axes], "group": group // pieces} | zeros
    batch, channels = b.result_shape[:2]
    result = dtype_of(b.source.outputs[0]), (batch, channels // pieces, *(axis.count for axis in axes))

    def share(value: ir.Value | None, axis: int, index: int) -> ir.Value | None:
        length = 0 if value is None else static_shape(value)[axis] // pieces
        return value and b.part(value, axis, index * length, (index + 1) * length)

    parts = [
        b.node(kind, [share(x, 1, i), share(weight, 0, i), share(bias, 0, i)], [result], window, b.source.domain)[0]
        for i in unrolled(pieces, "groups")
    ]
    # Joined channels last: the sums may be of a type that a target can only scale down, and not move.
    joined = parts[0] if pieces == 1 else b.channels_first(b.join([*map(b.channels_last, parts)], len(axes) + 1))
    return _resized(b, joined, b.result_shape[2:])


@RULES.register("ConvTranspose", "IntConvTranspose")
def _conv_transpose(
    b: Step, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, **given: Any
) -> ir.Value | None:
    """Here an axis's padding is what is cut off the full result."""
    stated = _stated(b, x, static_shape(weight)[2:])
    extras = given.get("output_padding", [0] * len(stated))
    axes = []
    for axis, extra, size in zip(stated, extras, b.result_shape[2:], strict=True):
        cut = _with_total(b, axis, (axis.size - 1) * axis.stride + axis.extent + extra - size)
        axes.append(replace(cut, after=cut.after - extra))
    fits = all(axis.extent == axis.kernel > max(axis.before, axis.after) for axis in axes)
    if len(axes) > 2 or given.get("group", 1) > 1 or not fits:
        return _as_convolution(b, x, weight, bias, axes)
    if len(axes) == 2 and _says(b, _IMPLIED | _window(stated)):
        return None
    x, axes = _as_image(b, x, axes)
    weight = b.reshape(weight, [*static_shape(weight)[:2], *(axis.kernel for axis in axes)])
    window = _window([replace(axis, after=max(axis.after, 0)) for axis in axes])
    window |= {"output_padding": [max(-axis.after, 0) for axis in axes], "dilations": None, "kernel_shape": None}
    shape = (*b.result_shape[:2], *(1, *b.result_shape[2:])[-2:])
    return _resized(b, _restated(b, [x, weight, bias], shape, **_IMPLIED | window), b.result_shape[2:])


def _as_convolution(b: Step, x: ir.Value, weight: ir.Value, bias: ir.Value | None, cuts: list[_Axis]) -> ir.Value:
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


def _pool_attributes(axes: Sequence[_Axis]) -> dict[str, Any]:
    return _IMPLIED | _window(axes) | {"kernel_shape": [axis.kernel for axis in axes], "dilations": None}


def _is_poolable(axes: Sequence[_Axis]) -> bool:
    return len(axes) <= 2 and all(axis.extent == axis.kernel > max(axis.before, axis.after) for axis in axes)


def _pool(b: Step, x: ir.Value, axes: list[_Axis]) -> ir.Value | None:
    is_plain = len(axes) == 2 and x is b.source.inputs[0] and min(axis.after for axis in axes) >= 0
    if is_plain and _says(b, _pool_attributes(axes)):
        return None
    x, axes = _as_image(b, *_cropped(b, x, axes, 0))
    pooled = _restated(b, [x], (*b.result_shape[:2], *(axis.count for axis in axes)), **_pool_attributes(axes))
    return _resized(b, pooled, b.result_shape[2:])


def _by_taps(b: Step, kind: str, x: ir.Value, axes: list[_Axis], filler: float) -> ir.Value:
    """Along one axis after another, combines a slice for each place in the kernel."""
    x, axes = _padded(b, x, axes, filler)
    for index, axis in enumerate(axes, 2):
        starts = (tap * axis.dilation for tap in unrolled(axis.kernel, "places of its kernel"))
        reach = (axis.count - 1) * axis.stride + 1
        x = b.fold(kind, [b.op("Slice", x, [start], [start + reach], [index], [axis.stride]) for start in starts])
    return x


@RULES.register("MaxPool")
def _max_pool(b: Step, x: ir.Value, *, kernel_shape: Sequence[int], **given: Any) -> ir.Value | None:
    axes, dtype = _exact(b, x, kernel_shape), dtype_of(x)
    if _is_poolable(axes) and (is_float(dtype) or dtype.itemsize <= 2):
        return _pool(b, x, axes)
    return _by_taps(b, "Max", x, axes, -np.inf if is_float(dtype) else np.iinfo(dtype).min)


@RULES.register("AveragePool", "IntAveragePool")
def _average_pool(
    b: Step, x: ir.Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **given: Any
) -> ir.Value | None:
    axes = _exact(b, x, kernel_shape)
    if count_include_pad:  # but never the places that `ceil_mode` adds
        stated = axes if given.get("auto_pad", "").startswith("SAME") else _stated(b, x, kernel_shape)
        x, counted = _padded(b, x, [replace(a, after=max(a.after, 0)) for a in stated], 0)
        axes = [replace(c, after=a.before + a.size + a.after - c.size) for a, c in zip(axes, counted, strict=True)]
    if _is_poolable(axes):
        return _pool(b, x, axes)
    counts = functools.reduce(np.multiply.outer, map(_real_taps, axes))
    if is_float(dtype_of(x)):
        total = _by_taps(b, "Add", b.cast(x, np.float32), axes, 0)
        return b.cast(b.op("Div", total, constant(counts, np.float32)), dtype_of(x))
    total = _by_taps(b, "Add", b.offset(b.cast(x, np.int32), -given["input_zp"]), axes, 0)
    mean = divide_to_nearest(b, total, constant(counts, np.int32))
    return b.cast(b.offset(mean, given["output_zp"]), dtype_of(x))


def _real_taps(axis: _Axis) -> np.ndarray:
    """For each place of the window, how many of its taps are not padding."""
    taps = np.array(unrolled(axis.kernel, "places of its kernel")) * axis.dilation - axis.before
    starts = np.arange(axis.count) * axis.stride
    return np.searchsorted(taps, axis.size - starts) - np.searchsorted(taps, -starts)


@RULES.register("LpPool")
@in_float32
def _lp_pool(b: Step, x: ir.Value, *, kernel_shape: Sequence[int], p: int = 2, **given: Any) -> ir.Value:
    powers, axes = _padded(b, b.op("Pow", b.op("Abs", x), p), _exact(b, x, kernel_shape), 0)
    window = _pool_attributes(axes) | {"dilations": given.get("dilations")}
    return b.op("Pow", b.scaled(b.op("AveragePool", powers, **window), math.prod(kernel_shape)), 1 / p)
