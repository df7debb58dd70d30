"""Arithmetic on shapes that are partly dynamic: `shape(x)[1] * 2` is a constant even if the batch size is not."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder, Operand
from bridge.hub.folding import fold
from bridge.hub.shapes import Shape
from bridge.hub.values import attributes_of, constant, data_of, dtype_of, inputs_of, shape_of

_MOVES = kinds.RESHAPES | {"Gather", "Slice"}  # these move the entries of their first operand
_ARITHMETIC = ("Add", "Cast", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Sub")
_LONGEST = 64


class _Partial(NamedTuple):
    numbers: np.ndarray
    unknown: np.ndarray  # where `numbers` means nothing


class SizeBuilder(Builder):
    """Follows the known entries of a shape through the operators that read it."""

    def shape(self, x: ir.Value) -> ir.Value:
        return holding(super().shape(x), shape_of(x))

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return followed(super().op(kind, *operands, **attributes))


def size_along(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """An int64 scalar, which is a constant if the size is static."""
    return b.op("Gather", b.shape(x), constant(axis, np.int64))


def holding(vector: ir.Value, sizes: Shape) -> ir.Value:
    """Notes that the result of a Shape holds these sizes."""
    if None in sizes:
        numbers = np.array([1 if size is None else size for size in sizes], np.int64)
        vector.meta["partial"] = _Partial(numbers, np.array([size is None for size in sizes]))
    return vector


def is_partial(value: ir.Value) -> bool:
    return "partial" in value.meta


def followed(result: ir.Value) -> ir.Value:
    """A new result, with a note of its known entries; or a constant, if all are known."""
    if (node := result.producer()) is None or (partial := _follow(node)) is None:
        return result
    if not partial.unknown.any():
        return constant(partial.numbers)
    result.meta["partial"] = partial
    return result


def entries_of(vector: ir.Value) -> Shape | None:
    """The entries of a short list of integers, with None for those that are known only at run time."""
    if (partial := _partial(vector)) is None or partial.numbers.ndim != 1:
        return None
    return tuple(None if unknown else int(number) for number, unknown in zip(*partial, strict=True))


def _partial(value: ir.Value) -> _Partial | None:
    """What is known of the entries of a value, or None if it is too large to be a shape."""
    shape, data = shape_of(value), data_of(value)
    sizes = [size for size in shape if size is not None and size <= _LONGEST]
    if len(shape) > 1 or len(sizes) < len(shape):
        return None
    numbers = np.ones(sizes, dtype_of(value)) if data is None else data
    return value.meta.get("partial", _Partial(numbers, np.full(sizes, data is None)))


def _follow(node: ir.Node) -> _Partial | None:
    """Computes the node twice: on the numbers, and on the flags that say which of them are unknown."""
    kind, result, inputs = node.op_type, node.outputs[0], inputs_of(node)
    if kind not in (*_MOVES, *_ARITHMETIC, "Concat", "ReduceProd") or _partial(result) is None:
        return None
    parts = [part for value in inputs if (part := _partial(value)) is not None]
    if len(parts) < len(inputs) or all(part.unknown.all() for part in parts):
        return None
    numbers, masks = [part.numbers for part in parts], [part.unknown for part in parts]
    attributes, flags = attributes_of(node), (np.dtype(bool), shape_of(result))
    if kind in _ARITHMETIC:
        unknown = fold("Max", masks, {}, flags)
    elif kind == "Concat":
        unknown = fold(kind, masks, attributes, flags)
    elif any(mask.any() for mask in masks[1:]):
        return None
    else:
        unknown = fold("ReduceMax" if kind == "ReduceProd" else kind, [masks[0], *numbers[1:]], attributes, flags)
    folded = fold(kind, numbers, attributes, (dtype_of(result), shape_of(result)))
    return None if folded is None or unknown is None else _Partial(folded, unknown)
