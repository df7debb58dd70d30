"""Convolutions, pooling, resizing, matrix products and transforms.

The kinds that end in `Last` have their channels last and TOSA's layout of weights; see `put_channels_last`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.backends.tosa.blocks import FP8, dims, is_zero
from bridge.backends.tosa.convolutions import PLAIN_WINDOW, padded, untransposed
from bridge.backends.tosa.lowering import LOWERINGS, Lowering, storage_type
from bridge.backends.tosa.reductions import reduce_axis
from bridge.hub.composites.resize import grids_of
from bridge.hub.values import data_of, dtype_of, rank_of, sole_consumer
from bridge.limits import grow
from bridge.tosa.graph import DType, Tensor

Ints = Sequence[int]

_CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
ACCUMULATING = (*_CONVOLUTIONS, "MATMUL", "RESIZE")
_WIDER = {DType.INT8: DType.INT32, DType.INT16: DType.INT48, **dict.fromkeys(FP8, DType.FP16)}


def _pairs(pads: Ints) -> tuple[int, ...]:
    """ONNX lists all the befores first; TOSA lists before and after for each axis in turn."""
    return tuple(np.reshape(pads, (2, -1)).T.ravel().tolist())


def _accumulator(e: Lowering, x: Tensor) -> DType:
    if x.dtype is DType.FP16:
        return e.stated.acc_type or DType.FP32
    return _WIDER.get(x.dtype, DType.FP32)


class _Factors(NamedTuple):
    """What a convolution or a matrix product multiplies."""

    x: Tensor
    weight: Tensor
    input_zp: int
    weight_zp: int


def _factors(e: Lowering, x: ir.Value, y: ir.Value, input_zp: int, weight_zp: int) -> _Factors:
    e.shifting = True
    first, second = e.as_in_source(e.take(x), e.take(y))
    return _Factors(first, second, input_zp - e.shift_of(dtype_of(x)), weight_zp - e.shift_of(dtype_of(y)))


def _as_bias(e: Lowering, bias: ir.Value, dtype: DType) -> Tensor:
    data = data_of(bias)
    return e.take(bias) if data is None else e.const(data, dtype, bias.name or "")


def _zeros(e: Lowering, count: int, dtype: DType) -> Tensor:
    grow(count * dtype.numpy.itemsize)
    return e.const(np.zeros(count, dtype.numpy), dtype)


def _convolve(e: Lowering, kind: str, factors: _Factors, bias: ir.Value | None, **window: Ints) -> Tensor:
    x, weight, input_zp, weight_zp = factors
    dtype = _WIDER.get(x.dtype, x.dtype)
    channels = math.prod(dims(weight)[2:]) if kind == "DEPTHWISE_CONV2D" else dims(weight)[0]
    start = _zeros(e, channels, dtype) if bias is None else _as_bias(e, bias, dtype)
    if (tile := e.producer(start, "TILE")) is not None and tile.inputs[0].shape == (1,):  # a bias broadcasts by itself
        start = tile.inputs[0]
    if input_zp and x.dtype is DType.INT16 and weight.data is not None and start.data is not None:
        # Only int8 has a zero point. This one goes into the bias, which is right once the padding holds it too.
        centred = weight.data.astype(np.int64) - weight_zp
        sums = centred.sum(axis=(0, 1) if kind == "DEPTHWISE_CONV2D" else tuple(range(1, centred.ndim))).ravel()
        start, filler, input_zp = e.const(start.data - input_zp * sums, dtype), e.zero_point(input_zp, x), 0
        if kind == "TRANSPOSE_CONV2D":
            x, weight = untransposed(e, x, weight, filler, **window)
            kind, window = "CONV2D", PLAIN_WINDOW
        else:
            x, window["pad"] = padded(e, x, window["pad"], filler), (0,) * len(window["pad"])
    zeros = e.zero_point(input_zp, x), e.zero_point(weight_zp, weight)
    accuracy = {"local_bound": e.stated.local_bound, "acc_type": _accumulator(e, x)}
    return e.op(kind, x, weight, start, *zeros, to=dtype, **{k: tuple(v) for k, v in window.items()}, **accuracy)


@LOWERINGS.register("ConvLast", "DepthwiseConvLast")
def _conv(
    e: Lowering,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Tensor:
    kind = f"CONV{len(strides)}D" if e.node.op_type == "ConvLast" else "DEPTHWISE_CONV2D"
    factors = _factors(e, x, weight, input_zp, weight_zp)
    return _convolve(e, kind, factors, bias, pad=_pairs(pads), stride=strides, dilation=dilations)


@LOWERINGS.register("ConvTransposeLast")
def _conv_transpose(
    e: Lowering,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    pads: Ints,
    strides: Ints,
    output_padding: Ints = (0, 0),
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Tensor:
    added = _pairs(np.subtract([0, 0, *output_padding], pads).tolist())
    factors = _factors(e, x, weight, input_zp, weight_zp)
    return _convolve(e, "TRANSPOSE_CONV2D", factors, bias, out_pad=added, stride=strides)


def with_border(e: Lowering, x: ir.Value, pairs: Sequence[Ints]) -> Tensor | None:
    """A transposed convolution without a bias pads its result with zeros by itself."""
    op = e.producer(e.take(x), "TRANSPOSE_CONV2D")
    if op is None or not is_zero(op.inputs[2]) or not sole_consumer(x) or any((*pairs[0], *pairs[3])):
        return None
    old, added = np.array(op.attributes["out_pad"]), np.ravel(pairs[1:3])
    if ((old < 0) & (added > 0)).any():  # less cropping would bring values back, not zeros
        return None
    attributes = op.attributes | {"out_pad": tuple((old + added).tolist())}
    return e.op(op.kind, *op.inputs, to=op.outputs[0].dtype, **attributes)


def with_bias(e: Lowering, x: ir.Value, bias: ir.Value) -> Tensor | None:
    """A sum that can be the bias of the convolution before it. For int48 there is no other way to add."""
    total = e.take(x)
    op = e.producer(e.before(total, "RESHAPE"), *_CONVOLUTIONS)
    if op is None or not is_zero(op.inputs[2]) or not sole_consumer(x) or total.shape != e.result_shape:
        return None
    start = _as_bias(e, bias, total.dtype)
    count = math.prod(dims(start))
    is_per_channel = all(tensor.shape[-1:] == (count,) for tensor in (start, total, op.outputs[0]))
    if count > 1 and not is_per_channel:
        return None
    operands = *op.inputs[:2], e.reshape(start, [count]), *op.inputs[3:]
    return e.shaped(e.op(op.kind, *operands, to=total.dtype, **op.attributes))


@LOWERINGS.register("MaxPoolLast")
def _max_pool(e: Lowering, x: ir.Value, *, kernel_shape: Ints, strides: Ints, pads: Ints) -> Tensor:
    e.shifting = True
    (tensor,) = e.as_in_source(e.take(x))
    return e.op("MAX_POOL2D", tensor, kernel=tuple(kernel_shape), stride=tuple(strides), pad=_pairs(pads))


@LOWERINGS.register("AveragePoolLast")
def _average_pool(
    e: Lowering, x: ir.Value, *, kernel_shape: Ints, strides: Ints, pads: Ints, input_zp: int = 0, output_zp: int = 0
) -> Tensor:
    e.shifting = True
    (tensor,) = e.as_in_source(e.take(x))
    zeros = [e.zero_point(zero - e.shift_of(dtype_of(x)), tensor) for zero in (input_zp, output_zp)]
    window: dict[str, Any] = {"kernel": tuple(kernel_shape), "stride": tuple(strides), "pad": _pairs(pads)}
    accumulator = _accumulator(e, tensor) if tensor.dtype.is_float else DType.INT32
    return e.op("AVG_POOL2D", tensor, *zeros, acc_type=accumulator, **window)


@LOWERINGS.register("GridResizeLast")
def _resize(e: Lowering, x: ir.Value, *, mode: str, **fields: Any) -> Tensor:
    e.shifting = True
    tensor, grids = e.take(x), grids_of(**fields)
    scale = e.shape([number for grid in grids for number in (grid.unit, grid.step)])
    borders = [grid.border(length) for grid, length in zip(grids, dims(tensor)[1:3], strict=True)]
    operands = tensor, scale, e.shape([grid.offset for grid in grids]), e.shape(borders)
    if mode == "nearest":
        return e.op("RESIZE", *operands, mode="NEAREST")
    result = e.op("RESIZE", *operands, to=_WIDER.get(tensor.dtype), mode="BILINEAR")
    # An integer result is left multiplied by both units, and so is the shift of its input.
    return e.offset(result, e.shift_of(dtype_of(x)) * grids[0].unit * grids[1].unit)


@LOWERINGS.register("MatMul", "IntMatMul")
def _matmul(e: Lowering, x: ir.Value, y: ir.Value, *, input_zp: int = 0, weight_zp: int = 0) -> Tensor:
    first, second, input_zp, weight_zp = _factors(e, x, y, input_zp, weight_zp)
    first = e.reshape(first, [1, -1]) if rank_of(x) == 1 else first
    second = e.reshape(second, [-1, 1]) if rank_of(y) == 1 else second
    if e.node.op_type == "IntMatMul" and second.dtype is DType.INT8 and len(second.shape) == 2:
        return e.shaped(_as_convolution(e, _Factors(first, second, input_zp, weight_zp)))
    first, second = _with_one_batch_axis(e, first, second)
    if first.dtype is DType.INT32:  # which MATMUL does not take
        products = e.mul(e.reshape(first, [*dims(first), 1]), e.reshape(second, [-1, 1, *dims(second)[1:]]))
        return e.shaped(reduce_axis(e, "Sum", products, 2))
    if first.dtype is DType.INT16 and second.dtype is DType.INT8 and not weight_zp:
        second = e.cast(second, DType.INT16)
    to = _WIDER.get(first.dtype, DType.FP32 if first.dtype is DType.BF16 else storage_type(e.result_type))
    zeros = e.zero_point(input_zp, first), e.zero_point(weight_zp, second)
    return e.shaped(e.op("MATMUL", first, second, *zeros, to=to))


def _as_convolution(e: Lowering, factors: _Factors) -> Tensor:
    """NPUs compress the weights of a convolution, and add its bias for nothing."""
    depth, columns = dims(factors.weight)
    image = e.reshape(factors.x, [1, -1, 1, depth])
    weight = e.reshape(e.transpose(factors.weight, [1, 0]), [columns, 1, 1, depth])
    return _convolve(e, "CONV2D", factors._replace(x=image, weight=weight), None, **PLAIN_WINDOW)


def _with_one_batch_axis(e: Lowering, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    depth, columns = dims(second)[-2:]
    if math.prod(dims(second)[:-2]) == 1:  # one matrix serves the whole batch, whose rows need not be kept apart
        return e.reshape(first, [1, -1, depth]), e.reshape(second, [1, depth, columns])
    batch = np.broadcast_shapes(dims(first)[:-2], dims(second)[:-2])
    first, second = (e.broadcast(each, batch + dims(each)[-2:]) for each in (first, second))
    return e.reshape(first, [-1, *dims(first)[-2:]]), e.reshape(second, [-1, depth, columns])


@LOWERINGS.register("Fft2d")
def _fft(e: Lowering, real: ir.Value, imaginary: ir.Value | None = None, *, inverse: int) -> list[Tensor]:
    parts = [e.cast(e.take(part), DType.FP32) for part in (real, imaginary) if part is not None]
    kind, direction = ("RFFT2D", {}) if imaginary is None else ("FFT2D", {"inverse": bool(inverse)})
    return e.many(kind, parts, [DType.FP32] * 2, local_bound=e.stated.local_bound, **direction)
