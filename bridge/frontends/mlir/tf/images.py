"""Operators that rearrange an image: patches, plain resizing, and moves between space and depth or batch."""

import numpy as np
import onnx_ir as ir

from bridge import limits
from bridge.frontends.mlir.tf.layouts import Layout
from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS
from bridge.frontends.signatures import Ints
from bridge.frontends.tensorflow import blocks, resizing
from bridge.frontends.tensorflow.checks import require, require_rank
from bridge.hub.values import shape_of, static_sizes


@OPERATORS.register("tf.ExtractImagePatches")
def _patches(b: Lowering, x: ir.Value, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str) -> ir.Value:
    """Each window's rows, columns and channels become the channels of one pixel."""
    layout = Layout(b, "NHWC", 4)
    require_rank(x, 4, "input")
    window = layout.window(layout.spatial_amounts(ksizes), strides, rates, padding, ())
    *sizes, channels = static_sizes(shape_of(x)[1:])
    (top, bottom), (left, right) = window.pads(sizes) or []
    x = b.op("Pad", x, [0, top, left, 0, 0, bottom, right, 0])
    for axis in (2, 1):  # each becomes two: the windows, and the places in one
        size, kernel, step = shape_of(x)[axis] or 0, window.kernel[axis - 1], window.strides[axis - 1]
        starts = range(0, size - window.extents[axis - 1] + 1, step)
        require(starts, "its window is larger than its padded input")
        limits.check_size(b.origin.name, [len(starts), kernel, *shape_of(x)[axis + 1 :]])
        x = b.op("Gather", x, np.add.outer(starts, np.arange(kernel) * window.dilations[axis - 1]), axis=axis)
    x = b.transpose(x, [0, 1, 3, 2, 4, 5])
    return b.reshape(x, [*shape_of(x)[:3], window.kernel[0] * window.kernel[1] * channels])


@OPERATORS.register("tf.ResizeBilinear", "tf.ResizeNearestNeighbor")
def _resize(
    b: Lowering, x: ir.Value, size: ir.Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> ir.Value:
    layout, mode = Layout(b, "NHWC", 4), (align_corners, half_pixel_centers)
    resizing.require_one_mode(*mode)
    if b.operation.name == "tf.ResizeBilinear":  # its result is float32, whatever it is given
        return layout.leave(resizing.resize_bilinear(b, layout.enter(b.cast(x, np.float32)), size, *mode))
    return layout.leave(resizing.resize_nearest(b, layout.enter(x), size, *mode))


@OPERATORS.register("tf.DepthToSpace", "tf.SpaceToDepth")
def _move_blocks(b: Lowering, x: ir.Value, *, block_size: int, data_format: str = "NHWC") -> ir.Value:
    move = blocks.depth_to_space if b.operation.name == "tf.DepthToSpace" else blocks.space_to_depth
    if Layout(b, data_format, 4).is_last:
        return move(b, x, block_size)
    require_rank(x, 4, "input")
    return b.channels_first(move(b, b.channels_last(x), block_size))


OPERATORS.update({"tf.BatchToSpaceND": blocks.batch_to_space, "tf.SpaceToBatchND": blocks.space_to_batch})
