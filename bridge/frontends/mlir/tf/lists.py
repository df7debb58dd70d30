"""Tensor lists, in which Keras's recurrent layers keep a tensor for each time step. ONNX gets them stacked."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bridge import limits
from bridge.errors import UnsupportedError
from bridge.frontends.mlir.tf.lowering import Lowering, element_type
from bridge.frontends.mlir.tf.schemas import OPERATORS, TensorList
from bridge.frontends.tensorflow import indexing, slicing
from bridge.frontends.tensorflow.checks import known_sizes, require, require_rank
from bridge.frontends.tensorflow.shaping import broadcast_to
from bridge.hub.shapes import Shape, compatible, merge
from bridge.hub.values import constant, data_of, dtype_of, rank_of, shape_of
from bridge.mlir.syntax import Named, TensorType

_LONGEST = 4096  # of a list whose items are kept apart


def from_stack(b: Lowering, stacked: ir.Value, *, guessed: bool = False) -> TensorList:
    length = b.op("Slice", b.shape(stacked), [0], [1])
    return TensorList(dtype_of(stacked), length, None if guessed else shape_of(stacked)[1:], stacked, guessed=guessed)


def stack(b: Lowering, tensors: TensorList) -> ir.Value:
    """All the items in one tensor. Until an item tells them, unknown sizes are 1."""
    if tensors.items:
        return slicing.pack(b, [_item(b, tensors, index) for index in range(_count(tensors) or 0)], 0)
    if tensors.stacked is not None:
        return tensors.stacked
    sizes = [1 if size is None else size for size in tensors.element or ()]
    return broadcast_to(b, constant(0, tensors.dtype), b.op("Concat", tensors.length, sizes, axis=0))


def is_guessed(tensors: TensorList) -> bool:
    """Whether `stack` has to make up a size."""
    blank = tensors.stacked is None and not tensors.items
    return tensors.guessed or (blank and (tensors.element is None or None in tensors.element))


def _count(tensors: TensorList) -> int | None:
    length = data_of(tensors.length)
    return None if length is None else int(length[0])


def _item(b: Lowering, tensors: TensorList, index: int) -> ir.Value:
    if index in tensors.items:
        return tensors.items[index]
    if tensors.stacked is not None:
        return b.op("Squeeze", b.op("Slice", tensors.stacked, [index], [index + 1], [0]), [0])
    return broadcast_to(b, constant(0, tensors.dtype), b.shape(next(iter(tensors.items.values()))))


def _fixed_index(tensors: TensorList, index: ir.Value) -> int | None:
    """The index, if it and the list's length are constants."""
    require(dtype_of(index).kind == "i" and rank_of(index) == 0, "its index should be one integer")
    count, known = _count(tensors), data_of(index)
    if count is None or known is None or count > _LONGEST:
        return None
    require(0 <= known < count, f"a list of {count} has no item {known}")
    return int(known)


def _told(tensors: TensorList, shape: Shape | None) -> TensorList:
    """The list, with what `shape` adds to its knowledge of its items."""
    if shape is None or tensors.element is None:
        return tensors if shape is None else replace(tensors, element=shape)
    require(compatible(tensors.element, shape), "its item does not have the shape of the list's items")
    return replace(tensors, element=merge(tensors.element, shape))


def _element(shape: ir.Value) -> Shape | None:
    """A size of -1 is unknown, and a scalar stands for an unknown rank."""
    if rank_of(shape) == 0:
        return None
    sizes = tuple(None if size is None or size < 0 else size for size in known_sizes(shape, "element shape"))
    limits.check_size("of a list", sizes)
    return sizes


@OPERATORS.register("tf.TensorListReserve")
def _reserve(b: Lowering, shape: ir.Value, count: ir.Value) -> TensorList:
    kind = b.operation.results[0].type
    inner = kind.element.body if isinstance(kind, TensorType) else ""  # tensor<1x4xf32>
    dtype = element_type(TensorType((), Named(inner.removeprefix("tensor<").rstrip(">").rpartition("x")[2])))
    if dtype is None:
        raise UnsupportedError(f"bridge has no lists of type {kind}; run TensorFlow's tf-standard-pipeline on it")
    require_rank(count, 0, "length")
    return TensorList(dtype, b.op("Unsqueeze", b.cast(count, np.int64), [0]), _element(shape))


@OPERATORS.register("tf.TensorListFromTensor")
def _from_tensor(b: Lowering, x: ir.Value, shape: ir.Value) -> TensorList:
    require(rank_of(x), "its input should have an axis")
    return from_stack(b, x)


@OPERATORS.register("tf.TensorListLength")
def _length(b: Lowering, tensors: TensorList) -> ir.Value:
    return b.cast(b.reshape(tensors.length, []), np.int32)


@OPERATORS.register("tf.TensorListGetItem")
def _get(b: Lowering, tensors: TensorList, index: ir.Value, shape: ir.Value) -> ir.Value:
    tensors = _told(tensors, _element(shape))
    if is_guessed(tensors):
        raise UnsupportedError("the shape of the list's items is dynamic; fix the inputs with --input-shape")
    if (fixed := _fixed_index(tensors, index)) is not None and (tensors.items or tensors.stacked is not None):
        return _item(b, tensors, fixed)
    return indexing.gather(b, stack(b, tensors), index, 0, 0)


@OPERATORS.register("tf.TensorListSetItem")
def _set(
    b: Lowering, tensors: TensorList, index: ir.Value, item: ir.Value, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    if resize_if_index_out_of_bounds:
        raise UnsupportedError("its list may grow; export the model with a TensorArray that has no dynamic_size")
    require(dtype_of(item) == tensors.dtype, "its item does not have the type of the list's items")
    if (fixed := _fixed_index(tensors, index)) is not None and not tensors.guessed:
        return replace(_told(tensors, shape_of(item)), items={**tensors.items, fixed: item})
    guessed, element = is_guessed(tensors), _told(tensors, shape_of(item)).element
    stacked = stack(b, tensors)
    if guessed:
        missing = list(range(rank_of(stacked), rank_of(item) + 1))
        stacked = b.op("Unsqueeze", stacked, missing) if missing else stacked
        stacked = broadcast_to(b, stacked, b.op("Concat", tensors.length, b.shape(item), axis=0))
    place = b.reshape(b.cast(index, np.int64), [1, 1])
    stacked = b.op("ScatterND", stacked, place, b.op("Unsqueeze", item, [0]))
    return TensorList(tensors.dtype, tensors.length, element, stacked, guessed=guessed)


@OPERATORS.register("tf.TensorListStack")
def _stack(b: Lowering, tensors: TensorList, shape: ir.Value, *, num_elements: int = -1) -> ir.Value:
    tensors = _told(tensors, _element(shape))
    if tensors.stacked is None and is_guessed(tensors):
        raise UnsupportedError("no item tells the shape of this list; fix the inputs with --input-shape")
    return stack(b, tensors)
