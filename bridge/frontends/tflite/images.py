"""Pooling and resizing."""

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow import resizing, shaping
from bridge.frontends.tensorflow.checks import integers, require, require_rank
from bridge.frontends.tensorflow.windows import Window
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.operands import activated, clamped, one_scale, real, require_plain, stored
from bridge.frontends.tflite.tensors import is_quantized
from bridge.hub.composites.resize import Grid, grid_resize, image_size
from bridge.hub.quantized import dequantize
from bridge.hub.sizes import size_along
from bridge.hub.values import FLOAT32, constant, data_of, dims_of, dtype_of, listed_sizes, shape_of

_UNIT = 1 << 10  # the signed kernels place a pixel to within this part of one


def _image(b: Lowering, x: ir.Value) -> ir.Value:
    require_rank(x, 4, "input")
    return b.channels_first(x)


def _as_result(b: Lowering, x: ir.Value) -> ir.Value:
    """These kernels work on the quantized values, and never read the input's scale."""
    if not is_quantized(b.result):
        require_plain(b)
        return real(b, x)
    require(dtype_of(x) == b.result_type, "its input and its result should have the same type")
    return dequantize(b, x, one_scale(b.result))


@OPERATORS.register("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def _pool(
    b: Lowering,
    x: ir.Value,
    *,
    padding: str,
    stride_w: int,
    stride_h: int,
    filter_w: int,
    filter_h: int,
    activation: str,
) -> ir.Value:
    x = _image(b, x)
    window = Window([filter_h, filter_w], [stride_h, stride_w], [1, 1], padding).attributes(x)
    if b.operator.kind == "MAX_POOL_2D":
        y = clamped(b, b.op("MaxPool", x if is_quantized(b.result) else real(b, x), **window), activation)
    elif b.operator.kind == "AVERAGE_POOL_2D":
        y = stored(b, b.op("AveragePool", _as_result(b, x), **window), "AveragePool", activation)
    else:
        require_plain(b)
        y = activated(b, b.op("Sqrt", b.op("AveragePool", b.op("Mul", real(b, x), x), **window)), activation)
    return b.channels_last(y)


@OPERATORS.register("RESIZE_NEAREST_NEIGHBOR")
def _nearest(b: Lowering, x: ir.Value, size: ir.Value, *, align_corners: bool, half_pixel_centers: bool) -> ir.Value:
    return b.channels_last(resizing.resize_nearest(b, _image(b, x), size, align_corners, half_pixel_centers))


@OPERATORS.register("RESIZE_BILINEAR")
def _bilinear(b: Lowering, x: ir.Value, size: ir.Value, *, align_corners: bool, half_pixel_centers: bool) -> ir.Value:
    source, x = x, _as_result(b, _image(b, x))
    y = resizing.resize_bilinear(b, x, size, align_corners, half_pixel_centers)
    if not is_quantized(b.result):
        return b.channels_last(y)
    if None in shape_of(x)[2:] or data_of(size) is None:
        if b.result_type != np.uint8 and (align_corners or not _is_doubled(source, size)):
            y = _sampled_coarsely(b, x, size, align_corners, half_pixel_centers)
        return b.channels_last(stored(b, y, "Bilinear"))
    axes = list(zip(image_size(x), integers(size, "size"), strict=True))
    grids = true = [resizing.grid_of(old, new, align_corners, half_pixel_centers) for old, new in axes]
    if b.result_type != np.uint8:
        grids = [_coarse(old, new, align_corners, half_pixel_centers) for old, new in axes]
        steps = sum(map(_drift, grids, true)) * 2 ** (8 * b.result_type.itemsize)
        if steps > 0.5:  # ONNX's Resize would sample other places
            y = grid_resize(b, x, grids, "linear")
    return b.channels_last(stored(b, y, "Bilinear", grids=grids, half_pixel=half_pixel_centers))


def _is_doubled(x: ir.Value, size: ir.Value) -> bool:
    """Whether `size` is that of `x` times powers of two, whose steps and half steps the kernels hold exactly."""
    sizes = listed_sizes(size)
    factors = [2**power for power in range(_UNIT.bit_length() - 1)]
    return sizes is not None and all(
        new in (old * k for k in factors) for old, new in zip(dims_of(x)[1:3], sizes, strict=True)
    )


def _sampled_coarsely(b: Lowering, x: ir.Value, size: ir.Value, align_corners: bool, half_pixel: bool) -> ir.Value:
    """The resize on the grids of `_coarse`, worked out at run time. They drift from the true ones as an image grows."""
    if b.result_type != np.int8:  # float32 coordinates are too rough for 16 bits
        raise UnsupportedError(f"in {b.result_type} it needs static sizes; fix the inputs with --input-shape")
    size, coordinates = b.cast(size, np.int64), []
    for axis in range(2):
        old, new = size_along(b, x, 2 + axis), b.op("Gather", size, constant(axis, np.int64))
        # Between aligned corners there is one pixel less. A single new pixel takes no step, so any will do.
        source, target = (b.op("Sub", old, 1), b.op("Max", b.op("Sub", new, 1), 1)) if align_corners else (old, new)
        step = b.op("Div", b.op("Add", b.op("Mul", source, _UNIT), b.op("Div", target, 2)), target)
        indices = b.cast(b.op("Range", constant(0, np.int64), new, 1), FLOAT32)
        from_edge = b.cast(b.op("Div", step, 2), FLOAT32) if half_pixel else _UNIT // 2  # to the first pixel's centre
        places = b.op("Add", b.op("Mul", indices, b.cast(step, FLOAT32)), from_edge)
        scaled = b.op("Sub", b.op("Div", places, b.cast(b.op("Mul", old, _UNIT // 2), FLOAT32)), 1)
        coordinates.append(b.op("Unsqueeze", scaled, [0, 2 - axis, 3]))
    wanted = b.op("Concat", b.op("Slice", b.shape(x), [0], [1]), size, [1], axis=0)
    down, across = (shaping.broadcast_to(b, each, wanted) for each in coordinates)
    return b.op("GridSample", x, b.op("Concat", across, down, axis=3), mode="linear", padding_mode="border")


def _drift(coarse: Grid, true: Grid) -> float:
    """How far apart the two place a pixel at most, in pixels."""
    return float(np.abs(coarse.positions() / coarse.unit - true.positions() / true.unit).max())


def _coarse(old: int, new: int, align_corners: bool, half_pixel: bool) -> Grid:
    if align_corners and new > 1:
        step = (_UNIT * (old - 1) + (new - 1) // 2) // (new - 1)
    else:
        step = (_UNIT * old + new // 2) // new
    offset = step // 2 - _UNIT // 2 if half_pixel else 0
    return resizing.reduced_grid(_UNIT, step, offset, new)
