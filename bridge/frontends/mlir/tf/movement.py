"""Operators that move elements without reading them, and those that make a tensor from a shape."""

import onnx_ir as ir

from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS
from bridge.frontends.tensorflow import shaping, slicing
from bridge.frontends.tensorflow.checks import axis_of, integer, integers, require, require_alike, require_rank
from bridge.hub.builder import END
from bridge.hub.sizes import size_along
from bridge.hub.values import constant, dtype_of, rank_of, shape_of

OPERATORS.update(
    {
        "tf.Reshape": shaping.reshape,
        "tf.Squeeze": shaping.squeeze,
        "tf.ExpandDims": shaping.expand_dims,
        "tf.Transpose": shaping.transpose,
        "tf.Tile": shaping.tile,
        "tf.BroadcastTo": shaping.broadcast_to,
        "tf.BroadcastArgs": shaping.broadcast_shapes,
        "tf.Fill": shaping.fill,
        "tf.ZerosLike": shaping.zeros_like,
        "tf.Range": shaping.number_range,
        "tf.OneHot": shaping.one_hot,
        "tf.Rank": shaping.rank,
        "tf.Slice": slicing.slice_by_size,
        "tf.StridedSlice": slicing.strided_slice,
        "tf.MirrorPad": slicing.mirror_pad,
        "tf.ReverseV2": slicing.reverse_listed,
    }
)


@OPERATORS.register("tf.Shape")
def _shape(b: Lowering, x: ir.Value) -> ir.Value:
    return b.cast(b.shape(x), b.result_type)


@OPERATORS.register("tf.ShapeN")
def _shapes(b: Lowering, *operands: ir.Value) -> list[ir.Value]:
    return [_shape(b, x) for x in operands]


@OPERATORS.register("tf.Size")
def _size(b: Lowering, x: ir.Value) -> ir.Value:
    return b.cast(b.op("ReduceProd", b.shape(x), keepdims=0), b.result_type)


@OPERATORS.register("tf.ConcatV2")
def _concat_v2(b: Lowering, first: ir.Value, second: ir.Value, *rest: ir.Value) -> ir.Value:
    operands = [first, second, *rest]
    return _concat(b, operands[-1], *operands[:-1])


@OPERATORS.register("tf.Concat")
def _concat(b: Lowering, axis: ir.Value, first: ir.Value, *rest: ir.Value) -> ir.Value:
    return shaping.concat(b, [first, *rest], integer(axis, "axis"))


@OPERATORS.register("tf.Pack")
def _pack(b: Lowering, first: ir.Value, *rest: ir.Value, axis: int = 0) -> ir.Value:
    require_alike(first, *rest)
    return slicing.pack(b, [first, *rest], axis)


@OPERATORS.register("tf.Unpack")
def _unpack(b: Lowering, x: ir.Value, *, axis: int = 0) -> list[ir.Value]:
    return slicing.unpack(b, x, axis, b.result_count)


@OPERATORS.register("tf.Split")
def _split(b: Lowering, axis: ir.Value, x: ir.Value) -> list[ir.Value]:
    return slicing.split(b, x, integer(axis, "axis"), b.result_count)


@OPERATORS.register("tf.SplitV")
def _split_v(b: Lowering, x: ir.Value, sizes: ir.Value, axis: ir.Value) -> list[ir.Value]:
    return slicing.split(b, x, integer(axis, "axis"), integers(sizes, "sizes", b.result_count))


@OPERATORS.register("tf.Pad", "tf.PadV2")
def _pad(b: Lowering, x: ir.Value, paddings: ir.Value, filler: ir.Value | None = None) -> ir.Value:
    if filler is not None:
        require_alike(x, filler)
        require_rank(filler, 0, "constant value")
    return slicing.pad(b, x, paddings, filler)


@OPERATORS.register("tf.Roll")
def _roll(b: Lowering, x: ir.Value, shifts: ir.Value, axes: ir.Value) -> ir.Value:
    amounts = integers(shifts, "shifts")
    for amount, given in zip(amounts, integers(axes, "axes", len(amounts)), strict=True):
        axis, shape = axis_of(given, rank_of(x)), shape_of(x)
        size = b.op("Max", b.op("Slice", b.shape(x), [axis], [axis + 1]), 1)
        cut = b.op("Mod", b.op("Sub", size, b.op("Mod", [amount], size)), size)
        if shape[axis] is None:
            part = dtype_of(x), shape
            tail, head = (b.node("Slice", [x, *ends, [axis]], [part], {})[0] for ends in ((cut, [END]), ([0], cut)))
        else:
            tail, head = b.op("Slice", x, cut, [END], [axis]), b.op("Slice", x, [0], cut, [axis])
        x = shaping.concat(b, [tail, head], axis)
    return x


@OPERATORS.register("tf.OnesLike")
def _ones_like(b: Lowering, x: ir.Value) -> ir.Value:
    return shaping.fill(b, b.shape(x), constant(1, dtype_of(x)))


@OPERATORS.register("tf.MatrixBandPart")
def _band(b: Lowering, x: ir.Value, lower: ir.Value, upper: ir.Value) -> ir.Value:
    """A negative width keeps the whole triangle."""
    require(rank_of(x) >= 2, "its input should have two axes or more")
    rows, columns = size_along(b, x, rank_of(x) - 2), size_along(b, x, rank_of(x) - 1)
    ahead = b.op("Sub", shaping.positions(b, columns, 0), shaping.positions(b, rows, 1))
    below, above = (integer(width, "band") for width in (lower, upper))
    inside = [b.op("GreaterOrEqual", ahead, -below)] if below >= 0 else []
    inside += [b.op("LessOrEqual", ahead, above)] if above >= 0 else []
    if not inside:
        return x
    return b.op("Where", b.op("And", *inside) if inside[1:] else inside[0], x, constant(0, dtype_of(x)))
