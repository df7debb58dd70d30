"""Tensor lists, in which Keras's recurrent layers keep their steps. ONNX gets one tensor, with the steps in front."""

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


def stack(b: Lowering, steps: TensorList) -> ir.Value:
    """All the items in one tensor. Until an item tells them, unknown sizes are 1."""
    if steps.items:
        return slicing.pack(b, [_item(b, steps, index) for index in range(_count(steps) or 0)], 0)
    if steps.stacked is not None:
        return steps.stacked
    sizes = [1 if size is None else size for size in steps.element or ()]
    return broadcast_to(b, constant(0, steps.dtype), b.op("Concat", steps.length, sizes, axis=0))


def is_guessed(steps: TensorList) -> bool:
    """Whether `stack` has to make up a size."""
    blank = steps.stacked is None and not steps.items
    return steps.guessed or (blank and (steps.element is None or None in steps.element))


def _count(steps: TensorList) -> int | None:
    length = data_of(steps.length)
    return None if length is None else int(length[0])


def _item(b: Lowering, steps: TensorList, index: int) -> ir.Value:
    if index in steps.items:
        return steps.items[index]
    if steps.stacked is not None:
        return b.op("Squeeze", b.op("Slice", steps.stacked, [index], [index + 1], [0]), [0])
    return broadcast_to(b, constant(0, steps.dtype), b.shape(next(iter(steps.items.values()))))


def _fixed_index(steps: TensorList, index: ir.Value) -> int | None:
    """The index, if it and the list's length are constants."""
    require(dtype_of(index).kind == "i" and rank_of(index) == 0, "its index should be one integer")
    count, known = _count(steps), data_of(index)
    if count is None or known is None or count > _LONGEST:
        return None
    require(0 <= known < count, f"a list of {count} has no item {known}")
    return int(known)


def _told(steps: TensorList, shape: Shape | None) -> TensorList:
    """The list, with what `shape` adds to its knowledge of its items."""
    if shape is None or steps.element is None:
        return steps if shape is None else replace(steps, element=shape)
    require(compatible(steps.element, shape), "its item does not have the shape of the list's items")
    return replace(steps, element=merge(steps.element, shape))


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
def _length(b: Lowering, steps: TensorList) -> ir.Value:
    return b.cast(b.reshape(steps.length, []), np.int32)


@OPERATORS.register("tf.TensorListGetItem")
def _get(b: Lowering, steps: TensorList, index: ir.Value, shape: ir.Value) -> ir.Value:
    steps = _told(steps, _element(shape))
    if is_guessed(steps):
        raise UnsupportedError("the shape of the list's items is dynamic; fix the inputs with --input-shape")
    if (fixed := _fixed_index(steps, index)) is not None and (steps.items or steps.stacked is not None):
        return _item(b, steps, fixed)
    return indexing.gather(b, stack(b, steps), index, 0, 0)


@OPERATORS.register("tf.TensorListSetItem")
def _set(
    b: Lowering, steps: TensorList, index: ir.Value, item: ir.Value, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    if resize_if_index_out_of_bounds:
        raise UnsupportedError("its list may grow; export the model with a TensorArray that has no dynamic_size")
    require(dtype_of(item) == steps.dtype, "its item does not have the type of the list's items")
    if (fixed := _fixed_index(steps, index)) is not None and not steps.guessed:
        return replace(_told(steps, shape_of(item)), items={**steps.items, fixed: item})
    guessed, element = is_guessed(steps), _told(steps, shape_of(item)).element
    stacked = stack(b, steps)
    if guessed:
        missing = list(range(rank_of(stacked), rank_of(item) + 1))
        stacked = b.op("Unsqueeze", stacked, missing) if missing else stacked
        stacked = broadcast_to(b, stacked, b.op("Concat", steps.length, b.shape(item), axis=0))
    place = b.reshape(b.cast(index, np.int64), [1, 1])
    stacked = b.op("ScatterND", stacked, place, b.op("Unsqueeze", item, [0]))
    return TensorList(steps.dtype, steps.length, element, stacked, guessed=guessed)


@OPERATORS.register("tf.TensorListStack")
def _stack(b: Lowering, steps: TensorList, shape: ir.Value, *, num_elements: int = -1) -> ir.Value:
    steps = _told(steps, _element(shape))
    if steps.stacked is None and is_guessed(steps):
        raise UnsupportedError("no item tells the shape of this list; fix the inputs with --input-shape")
    return stack(b, steps)
