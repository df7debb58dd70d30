"""Moves between space and the batch or the channels. They take and give channels last, as TensorFlow does."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from bridge.frontends.tensorflow.checks import integers, require, require_rank
from bridge.frontends.tensorflow.slicing import pad_amounts
from bridge.hub.builder import Builder
from bridge.hub.values import rank_of, shape_of, static_sizes


def space_to_batch(b: Builder, x: ir.Value, block_shape: ir.Value, paddings: ir.Value, filler: int = 0) -> ir.Value:
    block = _block(x, block_shape)
    count, amounts = len(block), pad_amounts(paddings, len(block))
    if any(amounts):
        untouched = [0] * (rank_of(x) - 1 - count)
        x = b.op("Pad", x, [0, *amounts[:count], *untouched, 0, *amounts[count:], *untouched], filler or None)
    batch, spatial, rest = _parts(x, count)
    pairs = list(zip(spatial, block, strict=True))
    require(all(size % factor == 0 for size, factor in pairs), f"its block {block} does not divide its padded input")
    x = b.reshape(x, [batch, *(n for size, factor in pairs for n in (size // factor, factor)), *rest])
    within, across = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    x = b.transpose(x, [*within, 0, *across, *range(2 * count + 1, rank_of(x))])
    return b.reshape(x, [batch and batch * math.prod(block), *(size // factor for size, factor in pairs), *rest])


def batch_to_space(b: Builder, x: ir.Value, block_shape: ir.Value, crops: ir.Value) -> ir.Value:
    block = _block(x, block_shape)
    count, amounts = len(block), pad_amounts(crops, len(block))
    batch, spatial, rest = _parts(x, count)
    require(not (batch or 0) % math.prod(block), f"its block {block} does not divide its batch")
    batch = batch and batch // math.prod(block)
    x = b.reshape(x, [*block, batch, *spatial, *rest])
    woven = (axis for index in range(count) for axis in (count + 1 + index, index))
    x = b.transpose(x, [count, *woven, *range(2 * count + 1, rank_of(x))])
    sizes = [size * factor for size, factor in zip(spatial, block, strict=True)]
    x = b.reshape(x, [batch, *sizes, *rest])
    starts, ends = amounts[:count], [size - crop for size, crop in zip(sizes, amounts[count:], strict=True)]
    require(all(start <= end for start, end in zip(starts, ends, strict=True)), "its crops are larger than its result")
    return b.op("Slice", x, starts, ends, list(range(1, count + 1))) if any(amounts) else x


def _block(x: ir.Value, block_shape: ir.Value) -> list[int]:
    block = integers(block_shape, "block shape")
    fits = 0 < len(block) < rank_of(x) and min(block) > 0 and math.prod(block) < 2**31
    require(fits, f"its block {block} does not fit a tensor of rank {rank_of(x)}")
    return block


def _parts(x: ir.Value, count: int) -> tuple[int | None, Sequence[int], Sequence[int]]:
    """The batch, which alone may be dynamic, the spatial sizes, and those after them."""
    sizes = static_sizes(shape_of(x)[1:])
    return shape_of(x)[0], sizes[:count], sizes[count:]


def depth_to_space(b: Builder, x: ir.Value, block: int) -> ir.Value:
    require_rank(x, 4, "input")
    fits = 0 < block < 2**15 and not (shape_of(x)[3] or 0) % block**2
    require(fits, f"the square of its block size {block} should divide its channels")
    return b.channels_last(b.op("DepthToSpace", b.channels_first(x), blocksize=block, mode="DCR"))


def space_to_depth(b: Builder, x: ir.Value, block: int) -> ir.Value:
    require_rank(x, 4, "input")
    fits = 0 < block < 2**15 and not any((size or 0) % block for size in shape_of(x)[1:3])
    require(fits, f"its block size {block} should divide its height and width")
    return b.channels_last(b.op("SpaceToDepth", b.channels_first(x), blocksize=block))
