"""Operators that move elements without reading them. Past ncnn's four axes, they work on one axis at a time."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.lowering import LAYERS, Lowering, finite
from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.shapes import Sizes, own_axes, run_indices, runs_of
from bridge.hub.values import (
    constant,
    dtype_of,
    pads_of,
    perm_of,
    rank_of,
    required_data,
    required_ints,
    slices_of,
    static_shape,
)
from bridge.ncnn.graph import MAX_RANK, Blob, Params, natural
from bridge.ncnn.layers import BlockOrder, PaddingType, PoolingPadMode, PoolingType
from bridge.passes.decompose.movement import padded_indices

_PAD_MODES = {"constant": PaddingType.CONSTANT, "edge": PaddingType.REPLICATE, "reflect": PaddingType.REFLECT}
_PAD_SIDES = (("left", "right"), ("top", "bottom"), ("front", "behind"))  # from the innermost axis outward


def resized(shape: Sequence[int], axes: Sequence[int], sizes: Sequence[int]) -> Sizes:
    """`shape`, with these axes of these sizes."""
    new = dict(zip(axes, sizes, strict=True))
    return tuple(new.get(axis, size) for axis, size in enumerate(shape))


@LAYERS.register("Identity", *kinds.RESHAPES)
def _reshape(b: Lowering, x: ir.Value, target: ir.Value | None = None, *, allowzero: int = 0, axis: int = 1) -> Blob:
    return b.blob(x)


@LAYERS.register("Transpose")
def _transpose(b: Lowering, x: ir.Value, *, perm: Sequence[int] = ()) -> Blob | ir.Value:
    shape = static_shape(x)
    order = [axis for axis in perm_of(b.source) if shape[axis] != 1]
    long_axes = sorted(order)
    # Axes that stay neighbours move as one run: all of them move by the same distance.
    distances = [order.index(axis) - long_axes.index(axis) if axis in order else 0 for axis in range(len(shape))]
    runs, _ = runs_of(shape, distances)
    if len(runs) < 2:
        return b.blob(x)
    run_of = run_indices(shape, runs) or []
    run_order = list(dict.fromkeys(run_of[axis] for axis in order))
    if (shuffled := _shuffle(b, x, runs, run_order)) is not None:
        return shuffled
    for option in (b.stored_shape(x), natural(shape), runs):
        if len(option) <= MAX_RANK and (indices := run_indices(option, runs)) is not None:
            turn = tuple(sorted(range(len(option)), key=[run_order.index(run) for run in indices].__getitem__))
            code = list(itertools.permutations(range(len(option)))).index(turn)  # ncnn numbers them in this order
            return b.layer("Permute", [b.blob(x, option)], [option[axis] for axis in turn], order_type=code)
    return _move_runs(b, x, runs, run_order)


def _shuffle(b: Lowering, x: ir.Value, runs: Sizes, order: list[int]) -> Blob | None:
    """ShuffleChannel and PixelShuffle, which exporters express as Reshape, Transpose and Reshape."""
    stored = b.stored_shape(x)
    if len(stored) != 3:
        return None
    channels, height, width = stored
    if order == [1, 0, 2] and runs[0] * runs[1] == channels:
        return b.layer("ShuffleChannel", [b.blob(x)], group=runs[0])
    for factor in range(2, math.isqrt(channels) + 1):
        left = channels // factor**2
        block = factor, factor, height, width
        expected = ((left, *block), [0, 3, 1, 4, 2]) if left > 1 else (block, [2, 0, 3, 1])
        if (runs, order) == expected:
            shape = left, height * factor, width * factor
            return b.layer("PixelShuffle", [b.blob(x)], shape, upscale_factor=factor)
    return None


def _move_runs(b: Lowering, x: ir.Value, runs: Sizes, order: list[int]) -> ir.Value:
    """Brings one run after another to its place, which takes four axes each time."""
    present = list(range(len(runs)))
    for place, run in enumerate(order):
        now, sizes = present.index(run), [runs[each] for each in present]
        parts = sizes[:place], sizes[place:now], [sizes[now]], sizes[now + 1 :]
        x = b.transpose(b.reshape(x, [math.prod(part) for part in parts]), [0, 2, 1, 3])
        present.insert(place, present.pop(now))
    return x


@LAYERS.register("Slice")
def _slice(b: Lowering, x: ir.Value, *bounds: ir.Value | None) -> ir.Value:
    if (kept := slices_of(b.source)) is None:
        raise UnsupportedError("its bounds must be constant; freeze them when exporting")
    spans = [range(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in kept]
    x = _crop(b, x, {axis: span for axis, span in enumerate(spans) if len(span) != static_shape(x)[axis]})
    for axis, indices in enumerate(kept):
        if len(indices) > 1 and indices.step < 0:
            # ncnn's Flip is as new as release 20250916, and has no shader either.
            x = b.op("Gather", x, np.arange(static_shape(x)[axis])[::-1], axis=axis)
    strides = {axis: abs(indices.step) for axis, indices in enumerate(kept) if len(indices) > 1}
    return _thin(b, x, {axis: stride for axis, stride in strides.items() if stride > 1})


def _crop(b: Lowering, x: ir.Value, spans: dict[int, range]) -> ir.Value:
    if not spans:
        return x
    axes, sizes = list(spans), [len(span) for span in spans.values()]
    for shape, places in b.shapes_for(x, axes):
        starts, ends = [span.start for span in spans.values()], [span.stop for span in spans.values()]
        blob = b.layer("Crop", [b.blob(x, shape)], resized(shape, places, sizes), starts=starts, ends=ends, axes=places)
        return b.value(blob, resized(static_shape(x), axes, sizes))
    for axis, span in spans.items():  # no blob has all these axes as its own
        x = _crop(b, x, {axis: span})
    return x


def _thin(b: Lowering, x: ir.Value, strides: dict[int, int]) -> ir.Value:
    """Keeps every n-th element along some axes, by pooling windows of one element in the last two of three axes."""
    while strides:
        shape, axes = static_shape(x), list(strides)
        image = b.stored_shape(x)
        places = own_axes(image, shape, axes) if len(image) == 3 else None
        if places is None or 0 in places:
            axes, places = axes[:1], [1]
            image = math.prod(shape[: axes[0]]), shape[axes[0]], math.prod(shape[axes[0] + 1 :])
        sizes = [-(-shape[axis] // strides[axis]) for axis in axes]
        _, down, across = resized((1, 1, 1), places, [strides.pop(axis) for axis in axes])
        blob = b.layer(
            "Pooling",
            [b.blob(x, image)],
            resized(image, places, sizes),
            pooling_type=PoolingType.MAX,
            kernel_w=1,
            stride_w=across,
            stride_h=down,
            pad_mode=PoolingPadMode.VALID,
        )
        x = b.value(blob, resized(shape, axes, sizes))
    return x


@LAYERS.register("Pad")
def _pad(
    b: Lowering,
    x: ir.Value,
    amounts: ir.Value,
    filler: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str = "constant",
) -> Blob | ir.Value:
    if (pads := pads_of(b.source)) is None:
        raise UnsupportedError("its amounts must be constant; freeze them when exporting")
    shape = static_shape(x)
    kept, grown = {}, {}
    for axis, (before, after) in enumerate(pads):
        if min(before, after) < 0:
            kept[axis] = range(max(-before, 0), shape[axis] + min(after, 0))
        if max(before, after) > 0:
            grown[axis] = max(before, 0), max(after, 0)
    x = _crop(b, x, kept)
    reflects_twice = mode == "reflect" and any(max(pair) >= static_shape(x)[axis] for axis, pair in grown.items())
    if mode not in _PAD_MODES or reflects_twice:
        for axis, pair in grown.items():
            x = b.op("Gather", x, padded_indices(static_shape(x)[axis], *pair, mode), axis=axis)
        return x
    fill = 0.0 if filler is None else finite(required_data(filler, "value")).item()
    return _grow(b, x, grown, {"type": _PAD_MODES[mode], "value": fill})


def _grow(b: Lowering, x: ir.Value, pads: dict[int, tuple[int, int]], params: Params) -> ir.Value:
    """Pads these axes, in one Padding layer if a blob can have them all among its last three."""
    if not pads:
        return x
    axes, sizes = list(pads), [static_shape(x)[axis] + sum(pair) for axis, pair in pads.items()]
    for shape, places in b.shapes_for(x, axes):
        if len(shape) - places[0] <= len(_PAD_SIDES):
            amounts: Params = {}
            for place, pair in zip(places, pads.values(), strict=True):
                amounts.update(zip(_PAD_SIDES[len(shape) - 1 - place], pair, strict=True))
            blob = b.layer("Padding", [b.blob(x, shape)], resized(shape, places, sizes), **params, **amounts)
            return b.value(blob, resized(static_shape(x), axes, sizes))
    for axis, pair in pads.items():
        x = _grow(b, x, {axis: pair}, params)
    return x


@LAYERS.register("Concat")
def _concat(b: Lowering, *parts: ir.Value, axis: int) -> Blob:
    axis %= rank_of(parts[0])
    parts = tuple(part for part in parts if static_shape(part)[axis])
    if len(parts) == 1:
        return b.blob(parts[0])
    shape, (place,) = next(b.shapes_for(max(parts, key=lambda part: static_shape(part)[axis]), [axis]))
    blobs = [b.blob(part, resized(shape, [place], [static_shape(part)[axis]])) for part in parts]
    return b.layer("Concat", blobs, resized(shape, [place], [b.result_shape[axis]]), axis=place)


@LAYERS.register("Split")
def _split(
    b: Lowering, x: ir.Value, sizes: ir.Value | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Blob]:
    blob, place = b.along(x, axis)
    lengths = [static_shape(value)[axis] for value in b.source.outputs]
    shapes = [resized(blob.shape, [place], [length]) for length in lengths]
    return b.layer_with_results("Slice", [blob], shapes, slices=lengths, axis=place)


@LAYERS.register("Tile")
def _tile(b: Lowering, x: ir.Value, repeats: ir.Value) -> ir.Value:
    for axis, count in enumerate(required_ints(repeats, "repeats")):
        if count > 1:
            (blob, place), shape = b.along(x, axis, most_axes=3), static_shape(x)  # four were wrong before 20260114
            blob = b.layer("Tile", [blob], resized(blob.shape, [place], [shape[axis] * count]), axis=place, tiles=count)
            x = b.value(blob, resized(shape, [axis], [shape[axis] * count]))
    return x


@LAYERS.register("Expand")
def _expand(b: Lowering, x: ir.Value, shape: ir.Value) -> ir.Value:
    x = b.with_rank(x, len(b.result_shape))
    repeats = [new // old for new, old in zip(b.result_shape, static_shape(x), strict=True)]
    return _tile(b, x, constant(repeats, np.int64))


@LAYERS.register("DepthToSpace")
def _depth_to_space(b: Lowering, x: ir.Value, *, blocksize: int, mode: str = "DCR") -> Blob | ir.Value:
    batch, channels, height, width = static_shape(x)
    if batch > 1 and mode == "DCR":
        blocks = b.reshape(x, [batch, blocksize, blocksize, -1, height, width])
        return b.transpose(blocks, [0, 3, 4, 1, 5, 2])
    shape = batch * channels // blocksize**2, height * blocksize, width * blocksize
    image = b.blob(x, (batch * channels, height, width))
    return b.layer("PixelShuffle", [image], shape, upscale_factor=blocksize, mode=BlockOrder[mode])


@LAYERS.register("SpaceToDepth")
def _space_to_depth(b: Lowering, x: ir.Value, *, blocksize: int) -> Blob | ir.Value:
    batch, channels, height, width = static_shape(x)
    if batch > 1:
        blocks = b.reshape(x, [batch, channels, height // blocksize, blocksize, -1, blocksize])
        return b.transpose(blocks, [0, 3, 5, 1, 2, 4])
    image = b.blob(x, (channels, height, width))
    return b.layer("Reorg", [image], b.result_shape[1:], stride=blocksize, mode=BlockOrder.DCR)


@LAYERS.register("Trilu")
def _triangle(b: Lowering, x: ir.Value, k: ir.Value | None = None, *, upper: int = 1) -> ir.Value:
    diagonal = 0 if k is None else required_ints(k, "diagonal")[0]
    mask = (np.triu if upper else np.tril)(np.ones(static_shape(x)[-2:], np.float32), diagonal)
    return b.cast(b.op("Mul", b.cast(x, np.float32), mask), dtype_of(x))
