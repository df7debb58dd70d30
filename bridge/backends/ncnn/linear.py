"""Convolutions and matrix products."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.attention import attention
from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.errors import UnsupportedError
from bridge.hub.values import data_of, inputs_of, perm_of, private_producer, rank_of, required_data, static_shape
from bridge.ncnn.graph import MAX_RANK, Blob, Params, Weights

Ints = Sequence[int]

_SUFFIXES = {1: "1D", 2: "", 3: "3D"}
_NO_BIAS, _BIAS_PER_COLUMN = -1, 4  # how Gemm broadcasts its C


def window_params(ids: Sequence[int], values: Ints) -> Params:
    """`ids` run from the innermost axis outward, and `values` the other way."""
    return dict(zip(ids, reversed(values), strict=False))


def spatial_suffix(x: ir.Value) -> str:
    if rank_of(x) - 2 not in _SUFFIXES:
        raise UnsupportedError(f"ncnn slides windows along 1 to 3 axes, not {rank_of(x) - 2}")
    return _SUFFIXES[rank_of(x) - 2]


def planes(shape: Ints) -> tuple[int, ...]:
    """ncnn needs no batch axis where each item's channels simply follow those of the one before."""
    return (shape[0] * shape[1], *shape[2:])


def _window_layer(
    b: Lowering, kind: str, x: ir.Value, kernel: np.ndarray, bias: np.ndarray | None, group: int, params: Params
) -> Blob:
    """The items of a batch become groups, with the same weights."""
    batch, shape = b.result_shape[0], planes(b.result_shape)
    arrays = [np.concatenate([each] * batch) if batch > 1 else each for each in (kernel, bias) if each is not None]
    weights = [Weights(array, tagged=index == 0) for index, array in enumerate(arrays)]
    params |= {0: shape[0], 5: int(bias is not None), 6: arrays[0].size} | window_params((1, 11, 21), kernel.shape[2:])
    if group * batch > 1:
        kind, params[7] = f"{kind}DepthWise", group * batch
    return b.layer(kind + spatial_suffix(x), [b.blob(x, planes(static_shape(x)))], params, shape, weights)


def _geometry(spatial: int, strides: Ints, dilations: Ints, pads: Ints) -> Params:
    pads = pads or [0] * 2 * spatial
    return (
        window_params((2, 12, 22), dilations or [1] * spatial)
        | window_params((3, 13, 23), strides or [1] * spatial)
        | window_params((4, 14, 24), pads[:spatial])
        | window_params((15, 16, 17), pads[spatial:])
    )


def _nonzero(bias: ir.Value | None) -> np.ndarray | None:
    data = data_of(bias)
    return data if data is not None and data.any() else None


def _with_bias(b: Lowering, blob: Blob, bias: ir.Value | None) -> Blob | ir.Value:
    """Adds a bias that is known only at run time."""
    if bias is None or data_of(bias) is not None:
        return blob
    return b.op("Add", b.value(blob, b.result_shape), b.reshape(bias, [-1] + [1] * (len(b.result_shape) - 2)))


@LAYERS.register("Conv")
def _conv(
    b: Lowering,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    group: int = 1,
) -> Blob | ir.Value:
    kernel = required_data(weight, "weights")
    if group == 1 and kernel.shape[2:] == static_shape(x)[2:] and not any(pads):
        return _with_bias(b, _dense(b, x, kernel.reshape(len(kernel), -1), _nonzero(bias)), bias)
    params = _geometry(kernel.ndim - 2, strides, dilations, pads)
    return _with_bias(b, _window_layer(b, "Convolution", x, kernel, _nonzero(bias), group, params), bias)


@LAYERS.register("ConvTranspose")
def _conv_transpose(
    b: Lowering,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    output_padding: Ints = (),
    group: int = 1,
) -> Blob | ir.Value:
    if min(pads, default=0) < 0:
        raise UnsupportedError("ncnn's deconvolution takes no negative padding; pad its result instead")
    kernel = required_data(weight, "weights")
    inputs, per_group, *window = kernel.shape
    kernel = kernel.reshape(group, inputs // group, per_group, -1).swapaxes(1, 2).reshape(-1, inputs // group, *window)
    params = _geometry(len(window), strides, dilations, pads)
    params |= window_params((18, 19, 20), output_padding or [0] * len(window))
    return _with_bias(b, _window_layer(b, "Deconvolution", x, kernel, _nonzero(bias), group, params), bias)


def _dense(b: Lowering, x: ir.Value, matrix: np.ndarray, bias: np.ndarray | None) -> Blob:
    """The rows of `x` times the transposed `matrix`."""
    outputs, depth = matrix.shape
    rows, weights = math.prod(static_shape(x)) // depth, [Weights(matrix, tagged=True)]
    if rows > 1:
        weights += [Weights(each, tagged=True, halvable=False) for each in (bias,) if each is not None]
        # B is transposed (3), and B and C are constant (5, 6).
        params: Params = {3: 1, 5: 1, 6: 1, 8: outputs, 9: depth, 10: _NO_BIAS if bias is None else _BIAS_PER_COLUMN}
        return b.layer("Gemm", [b.blob(x, (rows, depth))], params, (rows, outputs), weights)
    blob = b.blob(x, (depth,) if len(b.stored_shape(x)) in (2, MAX_RANK) else None)  # it flattens the others itself
    weights += [Weights(each) for each in (bias,) if each is not None]
    return b.layer("InnerProduct", [blob], {0: outputs, 1: int(bias is not None), 2: matrix.size}, (outputs,), weights)


@LAYERS.register("Gemm")
def _gemm(
    b: Lowering,
    x: ir.Value,
    y: ir.Value,
    addend: ir.Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Blob | ir.Value:
    x, y = (b.transpose(v, [1, 0]) if turned else v for v, turned in ((x, transA), (y, transB)))
    y = y if alpha == 1 else b.op("Mul", y, alpha)
    addend = addend if addend is None or beta == 1 else b.op("Mul", addend, beta)
    matrix, bias = data_of(y), data_of(addend)
    if matrix is not None and bias is not None and math.prod(bias.shape[:-1]) == 1:
        return _dense(b, x, matrix.T, np.broadcast_to(bias.ravel(), matrix.shape[1:]) if bias.any() else None)
    product = b.op("MatMul", x, y)
    return product if addend is None else b.op("Add", product, addend)


@LAYERS.register("MatMul")
def _matmul(b: Lowering, x: ir.Value, y: ir.Value) -> Blob | ir.Value:
    if rank_of(x) == 1 or rank_of(y) == 1:
        x, y = b.with_rank(x, max(rank_of(x), 2)), b.reshape(y, [-1, 1]) if rank_of(y) == 1 else y
        return b.op("MatMul", x, y)
    if (matrix := data_of(y)) is not None and math.prod(matrix.shape[:-2]) == 1:
        return _dense(b, x, matrix.reshape(matrix.shape[-2:]).T, None)
    if (attended := attention(b, x, y)) is not None:
        return attended
    *batch, rows, columns = b.result_shape
    turn = private_producer(y, "Transpose")
    is_turned = turn is not None and perm_of(turn) == [*range(rank_of(y) - 2), rank_of(y) - 1, rank_of(y) - 2]
    y = inputs_of(turn)[0] if turn is not None and is_turned else y
    count = [math.prod(batch)] if math.prod(batch) > 1 else []
    blobs = []
    for operand in (x, y):
        *own, height, width = static_shape(operand)
        if math.prod(own) not in (1, math.prod(batch)):
            operand = b.op("Expand", operand, [*batch, height, width])
        blobs.append(b.blob(operand, [*count, height, width] if math.prod(own) > 1 else [height, width]))
    return b.layer("MatMul", blobs, {0: int(is_turned)}, [*count, rows, columns])
