"""Checks on operands, which come from a file and may be anything."""

import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub.shapes import Shape
from bridge.hub.sizes import entries_of
from bridge.hub.values import (
    data_of,
    dtype_of,
    is_float,
    rank_of,
    required_ints,
    shape_of,
)

_LONGEST_LIST = 4096


def require(holds: object, message: str) -> None:
    if not holds:
        raise InvalidModelError(message)


def require_rank(x: ir.Value, rank: int, what: str) -> None:
    require(rank_of(x) == rank, f"its {what} should have rank {rank}, not {rank_of(x)}")


def axis_of(axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    require(-rank <= axis < rank, f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def integers(value: ir.Value, what: str, count: int | None = None) -> list[int]:
    """The numbers in a small constant operand."""
    require(dtype_of(value).kind in "iu", f"its {what} should be integers")
    data = data_of(value)
    require(data is None or data.size <= _LONGEST_LIST, f"its {what} should be a short list")
    numbers = required_ints(value, what)
    require(count in (None, len(numbers)), f"its {what} should have {count} value(s), not {len(numbers)}")
    return numbers


def listed_axes(value: ir.Value, rank: int) -> list[int]:
    """Ascending, and each once."""
    return sorted({axis_of(axis, rank) for axis in integers(value, "axes")})


def length_of(vector: ir.Value, what: str) -> int:
    """How many integers a list has, though they may be known only at run time."""
    require(rank_of(vector) == 1 and dtype_of(vector).kind in "iu", f"its {what} should be a list of integers")
    if (length := shape_of(vector)[0]) is None:
        raise UnsupportedError(f"the length of its {what} is known only at run time; fix the inputs with --input-shape")
    require(length <= _LONGEST_LIST, f"its {what} should be a short list")
    return length


def known_sizes(vector: ir.Value, what: str) -> list[int | None]:
    """The entries of a list of integers, with None for those that are known only at run time."""
    length = length_of(vector, what)
    return list(entries_of(vector) or [None] * length)


def integer(value: ir.Value, what: str) -> int:
    return integers(value, what, 1)[0]


def given_axis(axis: ir.Value, x: ir.Value) -> int:
    """The axis of `x` that a constant operand names."""
    return axis_of(integer(axis, "axis"), rank_of(x))


def require_alike(*operands: ir.Value) -> None:
    require(len({dtype_of(x) for x in operands}) == 1, "its operands should have the same element type")


def common_shape(first: Shape, second: Shape) -> Shape:
    """The shape of a value that two branches, or two rounds of a loop, give."""
    if len(first) != len(second):
        raise UnsupportedError("a value changes its rank in it; export the model with shapes that stay")
    return tuple(n if n == m else None for n, m in zip(first, second, strict=True))


def require_floats(*operands: ir.Value) -> None:
    require_alike(*operands)
    if not is_float(dtype := dtype_of(operands[0])):
        raise UnsupportedError(f"bridge computes it in floats only, not in {dtype}; cast its operands first")
