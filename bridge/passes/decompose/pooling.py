"""Pooling in its plain form: a plain window that is not dilated, with uncounted padding narrower than its kernel."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.hub.composites.bits import divide_to_nearest
from bridge.hub.semantics import hints_of
from bridge.hub.values import constant, dtype_of, is_float
from bridge.passes.decompose.decomposer import DECOMPOSITIONS, Decomposer, in_float32, unrolled
from bridge.passes.decompose.windows import (
    IMPLIED,
    Axis,
    as_image,
    cropped,
    exact_axes,
    has_attributes,
    padded,
    resized,
    restated,
    stated_axes,
    window_attributes,
)


def _pool_attributes(axes: Sequence[Axis]) -> dict[str, Any]:
    return IMPLIED | window_attributes(axes) | {"kernel_shape": [axis.kernel for axis in axes], "dilations": None}


def _is_poolable(axes: Sequence[Axis]) -> bool:
    return len(axes) <= 2 and all(axis.extent == axis.kernel > max(axis.before, axis.after) for axis in axes)


def _pool(b: Decomposer, x: ir.Value, axes: list[Axis]) -> ir.Value | None:
    is_plain = len(axes) == 2 and x is b.source.inputs[0] and min(axis.after for axis in axes) >= 0
    if is_plain and has_attributes(b, _pool_attributes(axes)):
        return None
    x, axes = as_image(b, *cropped(b, x, axes, 0))
    pooled = restated(b, [x], (*b.result_shape[:2], *(axis.count for axis in axes)), **_pool_attributes(axes))
    return resized(b, pooled, b.result_shape[2:])


def _by_taps(b: Decomposer, kind: str, x: ir.Value, axes: list[Axis], filler: float) -> ir.Value:
    """Along one axis after another, combines a slice for each place in the kernel."""
    x, axes = padded(b, x, axes, filler)
    for index, axis in enumerate(axes, 2):
        starts = (tap * axis.dilation for tap in unrolled(axis.kernel, "places of its kernel"))
        reach = (axis.count - 1) * axis.stride + 1
        x = b.fold(kind, [b.op("Slice", x, [start], [start + reach], [index], [axis.stride]) for start in starts])
    return x


@DECOMPOSITIONS.register("MaxPool")
def _max_pool(b: Decomposer, x: ir.Value, *, kernel_shape: Sequence[int], **given: Any) -> ir.Value | None:
    axes, dtype = exact_axes(b, x, kernel_shape), dtype_of(x)
    if _is_poolable(axes) and (is_float(dtype) or dtype.itemsize <= 2):
        return _pool(b, x, axes)
    return _by_taps(b, "Max", x, axes, -np.inf if is_float(dtype) else np.iinfo(dtype).min)


@DECOMPOSITIONS.register("AveragePool", "IntAveragePool")
def _average_pool(
    b: Decomposer, x: ir.Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **given: Any
) -> ir.Value | None:
    axes = exact_axes(b, x, kernel_shape)
    if count_include_pad:  # but never the places that `ceil_mode` adds
        stated = axes if given.get("auto_pad", "").startswith("SAME") else stated_axes(b, x, kernel_shape)
        x, counted = padded(b, x, [replace(a, after=max(a.after, 0)) for a in stated], 0)
        axes = [replace(c, after=a.before + a.size + a.after - c.size) for a, c in zip(axes, counted, strict=True)]
    if _is_poolable(axes) and not hints_of(b.source).rounds_alone:
        return _pool(b, x, axes)
    counts = functools.reduce(np.multiply.outer, map(_real_taps, axes))
    if is_float(dtype_of(x)):
        total = _by_taps(b, "Add", b.cast(x, np.float32), axes, 0)
        return b.cast(b.op("Div", total, constant(counts, np.float32)), dtype_of(x))
    total = _by_taps(b, "Add", b.offset(b.cast(x, np.int32), -given["input_zp"]), axes, 0)
    mean = divide_to_nearest(b, total, constant(counts, np.int32))
    return b.cast(b.offset(mean, given["output_zp"]), dtype_of(x))


def _real_taps(axis: Axis) -> np.ndarray:
    """For each place of the window, how many of its taps are not padding."""
    taps = np.array(unrolled(axis.kernel, "places of its kernel")) * axis.dilation - axis.before
    starts = np.arange(axis.count) * axis.stride
    return np.searchsorted(taps, axis.size - starts) - np.searchsorted(taps, -starts)


@DECOMPOSITIONS.register("LpPool")
@in_float32
def _lp_pool(b: Decomposer, x: ir.Value, *, kernel_shape: Sequence[int], p: int = 2, **given: Any) -> ir.Value:
    powers, axes = padded(b, b.op("Pow", b.op("Abs", x), p), exact_axes(b, x, kernel_shape), 0)
    window = _pool_attributes(axes) | {"dilations": given.get("dilations")}
    return b.op("Pow", b.scaled(b.op("AveragePool", powers, **window), math.prod(kernel_shape)), 1 / p)
