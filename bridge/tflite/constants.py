"""The values of constant tensors: plain, packed or sparse. Plain ones stay views of the file."""

import math

import numpy as np

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.limits import FREE_SPARSE_ELEMENTS, MAX_SPARSITY
from bridge.tflite.graph import Sparsity, Tensor


def decode(tensor: Tensor) -> np.ndarray:
    if tensor.sparsity is not None:
        return _dense(tensor, tensor.sparsity)
    return _elements(tensor, math.prod(tensor.stored_shape)).reshape(tensor.stored_shape)


def _elements(tensor: Tensor, count: int) -> np.ndarray:
    dtype, bits = tensor.type.dtype, tensor.type.bits
    assert dtype is not None
    data = np.empty(0, np.uint8) if tensor.data is None else tensor.data
    size = (count * (bits or 8 * dtype.itemsize) + 7) // 8
    if data.size < size:
        raise InvalidModelError(f"tensor {tensor.name!r} needs {size:,} bytes, and its buffer has {data.size:,}")
    if bits is None:
        return data[:size] != 0 if dtype == np.bool_ else data[:size].view(dtype)
    # The first element is in the lowest bits. Moved to the top of the byte, each shifts back down with its sign.
    raised = data[:size, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return raised.view(dtype).ravel()[:count] >> (8 - bits)


def _dense(tensor: Tensor, sparsity: Sparsity) -> np.ndarray:
    def require(holds: object) -> None:
        if not holds:
            raise InvalidModelError(f"the sparse layout of tensor {tensor.name!r} does not fit its shape")

    order, blocked, levels = sparsity
    shape, stored = tensor.stored_shape, 0 if tensor.data is None else tensor.data.size
    if math.prod(shape) > max(FREE_SPARSE_ELEMENTS, MAX_SPARSITY * stored):
        raise UnsupportedError(f"the sparse tensor {tensor.name!r} is over {MAX_SPARSITY} times its stored size")
    require(sorted(order) == list(range(len(shape) + len(blocked))) and len(levels) == len(order))
    require(len({*blocked} & {*range(len(shape))}) == len(blocked))
    # Of each axis, those within a block too: how many indices it has, and how far apart they lie in the dense tensor.
    sizes = [*shape, *(levels[order.index(len(shape) + block)].size for block in range(len(blocked)))]
    strides = [math.prod(shape[axis + 1 :]) for axis in (*range(len(shape)), *blocked)]
    for axis, block in zip(blocked, sizes[len(shape) :], strict=True):
        require(block > 0 and shape[axis] % block == 0)
        sizes[axis], strides[axis] = shape[axis] // block, strides[axis] * block

    places = np.zeros(1, np.int64)  # in the dense tensor, of each entry of the level reached so far
    for axis, level in zip(order, levels, strict=True):
        if level.segments is None or level.indices is None:
            require(level.size == sizes[axis])
            places = np.add.outer(places, np.arange(level.size) * strides[axis]).ravel()
            continue
        counts, indices = np.diff(level.segments.astype(np.int64)), level.indices.astype(np.int64)
        require(counts.size == places.size and ((counts >= 0) & (counts <= sizes[axis])).all())
        require(counts.sum() == indices.size and ((indices >= 0) & (indices < sizes[axis])).all())
        places = places.repeat(counts) + indices * strides[axis]
    dense = np.zeros(math.prod(shape), tensor.type.dtype)
    dense[places] = _elements(tensor, places.size)
    return dense.reshape(shape)
