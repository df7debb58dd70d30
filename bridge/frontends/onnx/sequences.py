"""Sequences. The hub has none, so each is followed item by item, and vanishes."""

import math

import numpy as np
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.frontends.onnx.lowering import OPERATORS, Items, Lowering
from bridge.hub.values import constant, rank_of, required_data, shape_of, static_shape
from bridge.limits import MAX_INLINED


def _index(items: Items, position: ir.Value, last: int) -> int:
    data = required_data(position, "position")
    if data.size != 1 or data.dtype.kind != "i" or not -len(items) <= data.item() <= last:
        raise InvalidModelError(f"its sequence of {len(items)} has no position {data}")
    return data.item()


@OPERATORS.register("SequenceConstruct", "SequenceEmpty")
def _sequence(b: Lowering, *items: ir.Value, dtype: int = 0) -> Items:
    return Items(items)


@OPERATORS.register("SequenceInsert")
def _insert(b: Lowering, items: Items, item: ir.Value, position: ir.Value | None = None) -> Items:
    index = len(items) if position is None else _index(items, position, last=len(items))
    return Items([*items[:index], item, *items[index:]])


@OPERATORS.register("SequenceErase")
def _erase(b: Lowering, items: Items, position: ir.Value | None = None) -> Items:
    rest = Items(items)
    del rest[_index(items, position or constant(-1, np.int64), last=len(items) - 1)]
    return rest


@OPERATORS.register("SequenceAt")
def _item(b: Lowering, items: Items, position: ir.Value) -> ir.Value:
    return items[_index(items, position, last=len(items) - 1)]


@OPERATORS.register("SequenceLength")
def _length(b: Lowering, items: Items) -> ir.Value:
    return constant(len(items), np.int64)


@OPERATORS.register("ConcatFromSequence")
def _join(b: Lowering, items: Items, *, axis: int, new_axis: int = 0) -> list[ir.Value]:
    parts = [b.checked("Unsqueeze", 1, item, [axis])[0] if new_axis else item for item in items]
    return b.checked("Concat", 1, *parts, axis=axis)


@OPERATORS.register("SplitToSequence")
def _cut(b: Lowering, x: ir.Value, split: ir.Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    """`split` lists the sizes of the parts, or is the one size of all but the last."""
    sizes = np.array(1) if split is None else required_data(split, "sizes")
    least = 0 if sizes.ndim else 1
    if not -rank_of(x) <= axis < rank_of(x) or sizes.dtype.kind != "i" or (sizes < least).any():
        raise InvalidModelError("its axis or its sizes do not fit")
    if sizes.ndim == 0:
        length = shape_of(x)[axis] or static_shape(x)[axis]
        if math.ceil(length / sizes) > MAX_INLINED:
            raise UnsupportedError(f"it makes more than {MAX_INLINED:,} tensors")
        sizes = np.diff([*range(0, length, int(sizes)), length])
    parts = b.checked("Split", len(sizes), x, sizes.astype(np.int64), axis=axis)
    return Items(parts if keepdims or split is not None else [b.op("Squeeze", part, [axis]) for part in parts])
