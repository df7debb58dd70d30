"""What the rewrites share: the new list of operators, and ways to turn attributes into operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.hub.shapes import Shape
from bridge.tosa.graph import DType, Operator, Tensor
from bridge.tosa.signatures import broken, require


class Rewriter:
    """Collects one block's 1.0 operators. A rewrite adds those that replace its operator, in order."""

    def __init__(self, warnings: list[str]) -> None:
        self.warnings = warnings
        self.operators: list[Operator] = []
        self.wide_results: dict[Tensor, Tensor] = {}  # an int48 FULLY_CONNECTED's result: the CONV2D's of rank 4

    def keep(self, op: Operator) -> None:
        self.operators.append(op)

    def add(self, origin: Operator, kind: str, inputs: list[Tensor], output: Tensor) -> Tensor:
        self.keep(Operator(kind, inputs, [output], location=origin.location))
        return output

    def cast(self, origin: Operator, tensor: Tensor, dtype: DType) -> Tensor:
        return self.add(origin, "CAST", [tensor], Tensor(f"{tensor.name}/{dtype.value}", dtype, tensor.shape))

    def reshape(self, origin: Operator, tensor: Tensor, output: Tensor) -> Tensor:
        return self.add(origin, "RESHAPE", [tensor, shape_operand(origin, "shape", output.shape)], output)


Rewrite = Callable[[Rewriter, Operator], None]


def expect_inputs(op: Operator, *counts: int) -> None:
    """For an operator with one output, and one of these numbers of inputs: the oldest form's first."""
    require(op, len(op.inputs) in counts, f"it should have {counts[0]} input(s), but has {len(op.inputs)}")
    require(op, len(op.outputs) == 1, f"it should have 1 output, but has {len(op.outputs)}")


def take(op: Operator, name: str) -> Any:
    """Removes an attribute that must be there, and gives its value."""
    require(op, name in op.attributes, f"the attribute {name} is missing")
    return op.attributes.pop(name)


def drop(op: Operator, *names: str) -> None:
    for name in names:
        op.attributes.pop(name, None)


def elements(op: Operator, name: str, values: Any, dtype: DType, unsigned: bool = False) -> np.ndarray:
    """Numbers as an array of `dtype`. Floats are rounded; integers must fit, and unsigned ones keep their bits."""
    if dtype.is_float or dtype is DType.BOOL:
        with np.errstate(all="ignore"):
            return np.array(values, np.float64).astype(dtype.numpy)
    as_int64 = np.array(values, np.int64)
    bounds = np.iinfo(dtype.numpy)
    outside = as_int64[(as_int64 < bounds.min) | (as_int64 > (2 * bounds.max + 1 if unsigned else bounds.max))]
    if outside.size:
        raise broken(op, f"{name} {outside[0]} does not fit in {'u' * unsigned}{dtype.value}")
    return as_int64.astype(dtype.numpy)


def constant(op: Operator, name: str, values: Any, dtype: DType, unsigned: bool = False) -> Tensor:
    data = elements(op, name, values, dtype, unsigned)
    return Tensor(f"{op.name}/{name}", dtype, data.shape, data)


def shape_operand(op: Operator, name: str, sizes: Shape) -> Tensor:
    return constant(op, name, [-1 if size is None else size for size in sizes], DType.SHAPE)


def zero_point(op: Operator, name: str, of: Tensor, unsigned: bool = False) -> Tensor:
    """The operand that replaces the attribute `name`."""
    return constant(op, name, [op.attributes.pop(name, 0)], of.dtype, unsigned)


def splat(op: Operator, name: str, value: int, like: Tensor) -> Tensor:
    """A constant that broadcasts against `like`."""
    return constant(op, name, np.full((1,) * len(like.shape), value), like.dtype)
