"""Moves between space and the batch or the channels. They take and give channels last, as TensorFlow does."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.frontends.tensorflow import dilation, shaping
from bridge.frontends.tensorflow.checks import integers, require, require_rank
from bridge.frontends.tensorflow.slicing import pad_amounts
from bridge.hub.builder import Builder, Operand
from bridge.hub.shapes import Shape
from bridge.hub.values import constant, data_of, dtype_of, rank_of, shape_of


def space_to_batch(b: Builder, x: ir.Value, block_shape: ir.Value, paddings: ir.Value, filler: int = 0) -> ir.Value:
    block = _block(x, block_shape)
    count, amounts = len(block), _amounts(b, paddings, len(block))
    y = _padded(b, x, amounts, filler)
    fits = all((size or 0) % factor == 0 for size, factor in zip(shape_of(y)[1:], block, strict=False))
    require(fits, f"its block {block} does not divide its padded input")
    batch, spatial, rest = _parts(b, y, count)
    spatial = [b.op("Div", size, factor) for size, factor in zip(spatial, block, strict=True)]
    y = _reshaped(
        b, y, [batch, *(n for size, factor in zip(spatial, block, strict=True) for n in (size, [factor])), *rest]
    )
    within, across = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    y = b.transpose(y, [*within, 0, *across, *range(2 * count + 1, rank_of(y))])
    y = _reshaped(b, y, [b.op("Mul", batch, math.prod(block)), *spatial, *rest])
    if not filler:
        dilation.note_dealt(y, dilation.Dealt(x, block, amounts))
    return y


def batch_to_space(b: Builder, x: ir.Value, block_shape: ir.Value, crops: ir.Value) -> ir.Value:
    block = _block(x, block_shape)
    count, amounts = len(block), _amounts(b, crops, len(block))
    require(not (shape_of(x)[0] or 0) % math.prod(block), f"its block {block} does not divide its batch")
    if (known := data_of(amounts)) is not None:
        axes = zip(shape_of(x)[1:], block, known[:count] + known[count:], strict=False)
        fits = all(size is None or crop <= size * factor for size, factor, crop in axes)
        require(fits, "its crops are larger than its result")
    if (chain := dilation.chain_from_space_to_batch(b, x, block)) is not None:
        dealt, nodes = chain
        difference = b.op("Sub", dealt.paddings, amounts)
        if (known := data_of(difference)) is None or known.min() >= 0:
            return dilation.dilated(b, _padded(b, dealt.x, difference), dealt, nodes)
    batch, spatial, rest = _parts(b, x, count)
    batch = b.op("Div", batch, math.prod(block))
    x = _reshaped(b, x, [block, batch, *spatial, *rest])
    woven = (axis for index in range(count) for axis in (count + 1 + index, index))
    x = b.transpose(x, [count, *woven, *range(2 * count + 1, rank_of(x))])
    sizes = b.op("Mul", b.op("Concat", *spatial, axis=0), block)
    x = _reshaped(b, x, [batch, sizes, *rest])
    if _are_zero(amounts):
        return x
    starts, ends = (
        b.op("Slice", amounts, [0], [count]),
        b.op("Sub", sizes, b.op("Slice", amounts, [count], [2 * count])),
    )
    operands: list[Operand] = [x, starts, ends, list(range(1, count + 1))]
    if data_of(starts) is not None and data_of(ends) is not None:
        return b.op("Slice", *operands)
    return b.node("Slice", operands, [(dtype_of(x), _opened(x, count))], {})[0]


def _amounts(b: Builder, pairs: ir.Value, count: int) -> ir.Value:
    """Paddings or crops as ONNX lists them: all the befores first."""
    if data_of(pairs) is not None:
        return constant(pad_amounts(pairs, count), np.int64)
    fits = shape_of(pairs) == (count, 2) and dtype_of(pairs).kind in "iu"
    require(fits, f"its paddings should be integers of the shape [{count}, 2]")
    return b.reshape(b.transpose(b.cast(pairs, np.int64), [1, 0]), [-1])


def _are_zero(amounts: ir.Value) -> bool:
    return (known := data_of(amounts)) is not None and not known.any()


def _padded(b: Builder, x: ir.Value, amounts: ir.Value, filler: int = 0) -> ir.Value:
    if _are_zero(amounts):
        return x
    count = (shape_of(amounts)[0] or 0) // 2
    before, after = (b.op("Slice", amounts, [start], [start + count]) for start in (0, count))
    rest = [0] * (rank_of(x) - 1 - count)
    listed = b.op("Concat", [0], before, [*rest, 0], after, *([rest] if rest else []), axis=0)
    if (known := data_of(listed)) is not None:
        return b.op("Pad", x, known.tolist(), filler or None)
    return b.node("Pad", [x, listed, filler or None], [(dtype_of(x), _opened(x, count))], {})[0]


def _opened(x: ir.Value, count: int) -> Shape:
    """The shape of `x` with dynamic spatial sizes."""
    return shape_of(x)[0], *[None] * count, *shape_of(x)[1 + count :]


def _reshaped(b: Builder, x: ir.Value, sizes: Sequence[Operand]) -> ir.Value:
    return shaping.reshape(b, x, b.op("Concat", *sizes, axis=0))


def _block(x: ir.Value, block_shape: ir.Value) -> list[int]:
    block = integers(block_shape, "block shape")
    fits = 0 < len(block) < rank_of(x) and min(block) > 0 and math.prod(block) < 2**31
    require(fits, f"its block {block} does not fit a tensor of rank {rank_of(x)}")
    return block


def _parts(b: Builder, x: ir.Value, count: int) -> tuple[ir.Value, list[ir.Value], list[ir.Value]]:
    """The batch, the spatial sizes, and those after them, each as a list of one."""
    shape = b.shape(x)
    batch, *sizes = (b.op("Slice", shape, [axis], [axis + 1]) for axis in range(rank_of(x)))
    return batch, sizes[:count], sizes[count:]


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
