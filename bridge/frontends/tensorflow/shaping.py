"""Operators that give a tensor another shape, or make one from a shape."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge import limits
from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import axis_of, integer, integers, known_sizes, require, require_alike
from bridge.hub.builder import Builder
from bridge.hub.inference import broadcast
from bridge.hub.values import constant, data_of, dtype_of, is_float, is_static, rank_of, scalar_of, shape_of, size_of


def reshape(b: Builder, x: ir.Value, shape: ir.Value) -> ir.Value:
    shape = b.reshape(shape, [1]) if rank_of(shape) == 0 else shape
    sizes = known_sizes(shape, "shape")
    fixed = [size for size in sizes if size not in (None, -1)]
    require(sizes.count(-1) <= 1 and all(size >= 0 for size in fixed), "its shape may hold one -1, and nothing lower")
    limits.check_size(b.origin.name, fixed)
    # One size that is not known follows from the others, and needs no shape at run time.
    free, product = len(sizes) - len(fixed), math.prod(fixed)
    if free > 1 or (free and not product):
        result = dtype_of(x), tuple(None if size == -1 else size for size in sizes)
        return b.node("Reshape", [x, b.cast(shape, np.int64)], [result], {"allowzero": 1})[0]
    fits = not is_static(x) or (size_of(x) % product == 0 if free else size_of(x) == product)
    require(fits, f"its input does not fit the shape {sizes}")
    return b.reshape(x, sizes)


def rank(b: Builder, x: ir.Value) -> ir.Value:
    return constant(rank_of(x), np.int32)


def squeeze(b: Builder, x: ir.Value, *, squeeze_dims: Sequence[int] = ()) -> ir.Value:
    shape = shape_of(x)
    if not squeeze_dims and None in shape:
        raise UnsupportedError("the rank of its result depends on a dynamic size; fix the inputs with --input-shape")
    axes = {axis_of(axis, len(shape)) for axis in squeeze_dims} or {axis for axis, n in enumerate(shape) if n == 1}
    require(all(shape[axis] in (1, None) for axis in axes), "the axes that it drops should have the size 1")
    return b.op("Squeeze", x, sorted(axes)) if axes else x


def expand_dims(b: Builder, x: ir.Value, axis: ir.Value) -> ir.Value:
    return b.op("Unsqueeze", x, [axis_of(integer(axis, "axis"), rank_of(x) + 1)])


def transpose(b: Builder, x: ir.Value, perm: ir.Value) -> ir.Value:
    order = [axis_of(axis, rank_of(x)) for axis in integers(perm, "permutation", rank_of(x))]
    require(len(set(order)) == len(order), "its permutation repeats an axis")
    return b.transpose(x, order)


def matrix_order(x: ir.Value, *, swapped: bool) -> list[int]:
    """The permutation for an operand of a batched product."""
    require(rank_of(x) >= 2, "its operands should have two axes or more")
    *batch, rows, columns = range(rank_of(x))
    return [*batch, columns, rows] if swapped else [*batch, rows, columns]


def tile(b: Builder, x: ir.Value, multiples: ir.Value) -> ir.Value:
    counts = known_sizes(multiples, "multiples")
    fits = len(counts) == rank_of(x) and all((count or 0) >= 0 for count in counts)
    require(fits, f"its multiples should be {rank_of(x)} numbers that are not negative")
    shape = tuple(None if m is None or n is None else m * n for m, n in zip(shape_of(x), counts, strict=True))
    return _grown(b, "Tile", x, multiples, shape) if counts else x


def broadcast_to(b: Builder, x: ir.Value, shape: ir.Value) -> ir.Value:
    sizes = tuple(known_sizes(shape, "shape"))
    require(rank_of(x) <= len(sizes) and all((size or 0) >= 0 for size in sizes), "its input does not fit its shape")
    pairs = list(zip(sizes, broadcast(shape_of(x), sizes), strict=True))
    # Expand would also let a 1 in the shape grow to the input's size.
    require(all(met in (1, None) for size, met in pairs if size == 1), "its input does not fit its shape")
    return _grown(b, "Expand", x, shape, tuple(met if size is None else size for size, met in pairs)) if sizes else x


def _grown(b: Builder, kind: str, x: ir.Value, amounts: ir.Value, shape: tuple[int | None, ...]) -> ir.Value:
    limits.check_size(b.origin.name, shape)
    amounts = b.cast(amounts, np.int64)
    if data_of(amounts) is not None:
        return b.op(kind, x, amounts)
    return b.node(kind, [x, amounts], [(dtype_of(x), shape)], {})[0]


def broadcast_shapes(b: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    require_alike(first, second)
    lengths = [len(known_sizes(shape, "shape")) for shape in (first, second)]
    x, y = (
        b.op("Concat", np.ones(max(lengths) - length, dtype_of(shape)), shape, axis=0)
        for length, shape in zip(lengths, (first, second), strict=True)
    )
    return b.op("Mul", b.op("Max", x, y), b.op("Min", b.op("Min", x, y), 1))  # a 0 wins over a 1


def fill(b: Builder, shape: ir.Value, filler: ir.Value) -> ir.Value:
    return broadcast_to(b, filler, shape)


def zeros_like(b: Builder, x: ir.Value) -> ir.Value:
    return fill(b, b.shape(x), constant(0, dtype_of(x)))


def number_range(b: Builder, start: ir.Value, limit: ir.Value, delta: ir.Value) -> ir.Value:
    """TensorFlow multiplies the step, so that no rounding adds up."""
    if (count := _float_steps(b, start, limit, delta)) is None:
        return b.op("Range", start, limit, delta)
    return b.op("Add", b.op("Mul", b.cast(positions(b, count, 0), dtype_of(start)), delta), start)


def summed_range(b: Builder, start: ir.Value, limit: ir.Value, delta: ir.Value) -> ir.Value:
    """LiteRT adds the steps up as ONNX's Range does, but counts them as TensorFlow does."""
    if (count := _float_steps(b, start, limit, delta)) is None:
        return b.op("Range", start, limit, delta)
    # Far from 0 a limit is too coarse to ask for an exact count, so this asks for more and cuts the rest off.
    beyond = b.op("Add", limit, b.op("Mul", delta, b.op("Add", b.op("Mul", count, 2.0**-20), 2)))
    return b.op("Slice", b.op("Range", start, beyond, delta), [0], b.reshape(b.cast(count, np.int64), [1]))


def _float_steps(b: Builder, start: ir.Value, limit: ir.Value, delta: ir.Value) -> ir.Value | None:
    """How many, as counted in the operands' own type: 0.3 / 0.1 is 3 in float32, and more in ONNX's float64."""
    require_alike(start, limit, delta)
    are_scalars = not any(map(rank_of, (start, limit, delta)))
    require(are_scalars and scalar_of(delta) != 0, "it takes three scalars, and a delta that is not 0")
    if not is_float(dtype_of(start)):
        return None
    count = b.op("Ceil", b.op("Div", b.op("Sub", limit, start), delta))
    known = data_of(count)
    require(known is None or abs(float(known)) <= limits.MAX_ELEMENTS, "its steps should reach its limit")
    return count


def positions(b: Builder, length: ir.Value, trailing: int) -> ir.Value:
    """0, 1, 2... along the axis that has so many after it."""
    places = b.op("Range", constant(0, np.int64), b.cast(length, np.int64), 1)
    return b.op("Unsqueeze", places, list(range(1, 1 + trailing))) if trailing else places


def one_hot(b: Builder, indices: ir.Value, depth: ir.Value, on: ir.Value, off: ir.Value, *, axis: int = -1) -> ir.Value:
    """ONNX's own counts a negative index from the end, where TensorFlow leaves the whole row off."""
    require_alike(on, off)
    require(not any(map(rank_of, (depth, on, off))), "its depth and its two values should be scalars")
    require((scalar_of(depth) or 0) >= 0, "its depth should not be negative")
    axis = axis_of(axis, rank_of(indices) + 1)
    wide = np.int64 if dtype_of(indices) == np.int64 else np.int32
    classes = b.cast(positions(b, depth, rank_of(indices) - axis), wide)
    return b.op("Where", b.op("Equal", b.op("Unsqueeze", b.cast(indices, wide), [axis]), classes), on, off)


def concat(b: Builder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    require_alike(*parts)
    along = axis_of(axis, rank_of(parts[0]))
    parts = [part for part in parts if shape_of(part)[along : along + 1] != (0,)] or parts[:1]
    return b.op("Concat", *parts, axis=along) if len(parts) > 1 else parts[0]
