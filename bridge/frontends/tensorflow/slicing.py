"""Slicing, splitting and padding. They keep the layout that they are given."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import axis_of, integers, length_of, require
from bridge.hub.builder import END, Builder
from bridge.hub.values import constant, data_of, dtype_of, rank_of, shape_of

Bound = int | ir.Value  # a Value has the shape [1], and is known only at run time

_LAST_END = 2**31 - 2  # going backwards, onnxruntime takes the largest int32 or int64 for "down to the first element"


class _Bits(NamedTuple):
    """What the masks of a StridedSlice say about one entry of its lists."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


class _Cut(NamedTuple):
    axis: int
    start: Bound
    end: Bound
    step: int = 1
    length: int | None = None  # where it is known though the bounds are not


def strided_slice(
    b: Builder,
    x: ir.Value,
    begin: ir.Value,
    end: ir.Value,
    strides: ir.Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> ir.Value:
    """`x[...]` in NumPy's sense. Bit `i` of a mask is about entry `i` of the lists, which is not always axis `i`."""
    count, shape = length_of(begin, "begin"), shape_of(x)
    require(length_of(end, "end") == count, "its begin and end should have the same length")
    steps = integers(strides, "strides", count)
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    bits = [_Bits(*(mask >> entry & 1 for mask in masks)) for entry in range(count)]
    skipped = len(shape) - sum(not (each.ellipsis or each.new_axis) for each in bits)
    require(skipped >= 0 and sum(each.ellipsis for each in bits) <= 1, f"its indices do not fit rank {len(shape)}")
    dropped: list[int] = []
    added: list[int] = []
    cuts, axis = [], 0
    for entry, (each, step) in enumerate(zip(bits, steps, strict=True)):
        if each.ellipsis:
            axis += skipped
            continue
        if each.new_axis:
            added.append(axis - len(dropped) + len(added))
            continue
        require(step != 0, "its strides should not be 0")
        if each.shrink_axis:
            dropped.append(axis)
            cuts.append(_single(b, axis, _entry(b, begin, entry), shape[axis]))
        else:
            first, last = (0, END) if step > 0 else (-1, -END)
            start = first if each.begin else _entry(b, begin, entry)
            stop = last if each.end else _entry(b, end, entry)
            cuts.append(_Cut(axis, start, stop, step))
        axis += 1
    x = _cut(b, x, cuts)
    x = b.op("Squeeze", x, dropped) if dropped else x
    return b.op("Unsqueeze", x, added) if added else x


def slice_by_size(b: Builder, x: ir.Value, begin: ir.Value, size: ir.Value) -> ir.Value:
    """A size of -1 takes all that is left."""
    fits = length_of(begin, "begin") == length_of(size, "size") == rank_of(x)
    require(fits, f"its begin and size should have {rank_of(x)} values")
    cuts = []
    for axis, limit in enumerate(shape_of(x)):
        start, count = _entry(b, begin, axis), _entry(b, size, axis)
        if isinstance(start, int) and isinstance(count, int):
            inside = start >= 0 and count >= -1 and start + max(count, 0) <= (END if limit is None else limit)
            require(inside, f"its begin and size leave axis {axis}")
            cuts.append(_Cut(axis, start, END if count == -1 else start + count))
        else:
            length = count if isinstance(count, int) and count >= 0 else None
            count = _as_value(count)
            end = b.op("Where", b.op("Equal", count, -1), [END], b.op("Add", count, start))
            cuts.append(_Cut(axis, start, end, length=length))
    return _cut(b, x, cuts)


def _entry(b: Builder, vector: ir.Value, index: int) -> Bound:
    value = b.cast(b.op("Slice", vector, [index], [index + 1]), np.int64)
    return value if (data := data_of(value)) is None else int(data[0])


def _as_value(bound: Bound) -> ir.Value:
    return constant([bound], np.int64) if isinstance(bound, int) else bound


def _single(b: Builder, axis: int, index: Bound, size: int | None) -> _Cut:
    if not isinstance(index, int):
        return _Cut(axis, index, b.op("Where", b.op("Equal", index, -1), [END], b.op("Add", index, 1)), length=1)
    require(-(size or END) <= index < (size or END), f"axis {axis} has no index {index}")
    return _Cut(axis, index, index + 1 or END)


def _cut(b: Builder, x: ir.Value, cuts: Sequence[_Cut]) -> ir.Value:
    shape, needed = list(shape_of(x)), []
    for cut in cuts:
        size, fixed = shape[cut.axis], isinstance(cut.start, int) and isinstance(cut.end, int)
        if size is not None and fixed:  # stated so that no runtime has to clamp
            kept = range(size)[cut.start : cut.end : cut.step]  # type: ignore[index]
            if kept == range(size):
                continue
            shape[cut.axis] = len(kept)
            stop = kept.stop if kept.stop >= 0 else -END
            needed.append(_Cut(cut.axis, kept.start, stop, kept.step) if kept else _Cut(cut.axis, 0, 0))
        elif not fixed or cut != _Cut(cut.axis, 0, END):
            shape[cut.axis] = cut.length
            needed.append(_backwards(b, x, cut) if cut.step < 0 else cut)
    if not needed:
        return x
    axes, starts, ends, steps, _ = zip(*needed, strict=True)
    bounds = [b.op("Concat", *map(_as_value, side), axis=0) for side in (starts, ends)]
    if all(data_of(bound) is not None for bound in bounds):
        return b.op("Slice", x, *bounds, axes, steps)
    return b.node("Slice", [x, *bounds, axes, steps], [(dtype_of(x), tuple(shape))], {})[0]


def _backwards(b: Builder, x: ir.Value, cut: _Cut) -> _Cut:
    """From a start before the first element TensorFlow takes nothing, where ONNX takes that element."""
    end = min(cut.end, _LAST_END) if isinstance(cut.end, int) else b.op("Min", cut.end, _LAST_END)
    cut = cut._replace(end=end)
    if isinstance(cut.start, int) and cut.start >= -1:
        return cut
    size = b.op("Slice", b.shape(x), [cut.axis], [cut.axis + 1])
    is_before = b.op("Less", _as_value(cut.start), b.op("Neg", size))
    return cut._replace(end=b.op("Where", is_before, [0], _as_value(cut.end)))


def split(b: Builder, x: ir.Value, axis: int, parts: int | Sequence[int]) -> list[ir.Value]:
    """Splits `x` into so many equal parts, or parts of these sizes, of which one may be -1."""
    axis = axis_of(axis, rank_of(x))
    total = shape_of(x)[axis]
    if isinstance(parts, int):
        require(parts > 0 and not (total or 0) % parts, f"axis {axis} does not split into {parts} equal parts")
        if total is None:
            return b.multiple("Split", parts, x, axis=axis, num_outputs=parts)
        parts = [total // parts] * parts
    sizes = list(parts)
    rest = sizes.index(-1) if -1 in sizes else len(sizes)
    known = sizes[:rest] + sizes[rest + 1 :]
    fits = total is None or (sum(known) <= total if -1 in sizes else sum(known) == total)
    require(fits and min(known, default=0) >= 0 and sum(known) < END, f"axis {axis} does not split into {sizes}")
    # The parts after the one that takes the rest are counted from the end.
    from_end = [-n or END for n in itertools.accumulate(reversed(sizes[rest + 1 :]), initial=0)] if -1 in sizes else []
    edges = [*itertools.accumulate(sizes[:rest], initial=0), *reversed(from_end)]
    return [_cut(b, x, [_Cut(axis, start, end)]) for start, end in itertools.pairwise(edges)]


def unpack(b: Builder, x: ir.Value, axis: int, count: int) -> list[ir.Value]:
    axis = axis_of(axis, rank_of(x))
    return [b.op("Squeeze", part, [axis]) for part in split(b, x, axis, [1] * count)]


def pack(b: Builder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    axis = axis_of(axis, rank_of(parts[0]) + 1)
    raised = [b.op("Unsqueeze", part, [axis]) for part in parts]
    return b.op("Concat", *raised, axis=axis) if len(raised) > 1 else raised[0]


def reverse_listed(b: Builder, x: ir.Value, axes: ir.Value) -> ir.Value:
    return reverse(b, x, integers(axes, "axes"))


def reverse(b: Builder, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return _cut(b, x, [_Cut(axis, -1, -END, -1) for axis in sorted({axis_of(axis, rank_of(x)) for axis in axes})])


def pad_amounts(paddings: ir.Value, rank: int) -> list[int]:
    """A constant [rank, 2] as ONNX lists it: all the befores first."""
    amounts = integers(paddings, "paddings", 2 * rank)
    require(all(0 <= amount < 2**31 for amount in amounts), "its paddings should not be negative")
    return amounts[::2] + amounts[1::2]


def pad(b: Builder, x: ir.Value, paddings: ir.Value, filler: ir.Value | None = None) -> ir.Value:
    filler = None if filler is None else b.reshape(filler, [])
    if data_of(paddings) is not None:
        amounts = pad_amounts(paddings, rank_of(x))
        return b.op("Pad", x, amounts, filler) if any(amounts) else x
    fits = shape_of(paddings) == (rank_of(x), 2) and dtype_of(paddings).kind in "iu"
    require(fits, f"its paddings should be integers of the shape [{rank_of(x)}, 2]")
    listed = b.reshape(b.transpose(b.cast(paddings, np.int64), [1, 0]), [-1])
    return b.node("Pad", [x, listed, filler], [(dtype_of(x), (None,) * rank_of(x))], {})[0]


def mirror_pad(b: Builder, x: ir.Value, paddings: ir.Value, *, mode: str) -> ir.Value:
    """SYMMETRIC repeats the edge, and REFLECT does not."""
    if mode not in ("REFLECT", "SYMMETRIC"):
        raise UnsupportedError(f"its mode {mode!r} is not handled")
    rank = rank_of(x)
    amounts = pad_amounts(paddings, rank)
    for size, amount in zip(shape_of(x) * 2, amounts, strict=True):
        require(size is None or amount <= size - (mode == "REFLECT"), "its paddings are larger than its input")
    if not any(amounts):
        return x
    if mode == "REFLECT" or max(amounts) == 1:
        return b.op("Pad", x, amounts, mode="reflect" if mode == "REFLECT" else "edge")
    for axis, (before, after) in enumerate(zip(amounts[:rank], amounts[rank:], strict=True)):
        head = [_cut(b, x, [_Cut(axis, before - 1, -END, -1)])] if before else []
        tail = [_cut(b, x, [_Cut(axis, -1, -after - 1, -1)])] if after else []
        x = b.op("Concat", *head, x, *tail, axis=axis) if before or after else x
    return x
