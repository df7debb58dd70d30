"""0.80 and 0.90 compute shapes with operators that 1.0 lacks. With static shapes their results are constants."""

import operator
from collections.abc import Callable

import numpy as np

from bridge.errors import UnsupportedError
from bridge.limits import MAX_RANK
from bridge.tosa.graph import DType, Operator
from bridge.tosa.signatures import broken, require
from bridge.tosa.upgrade.rewriter import expect_inputs, take

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "DIV": operator.floordiv,
    "INTDIV": operator.floordiv,
}


def computes_shape(op: Operator) -> bool:
    return len(op.outputs) == 1 and op.outputs[0].dtype is DType.SHAPE and op.kind != "CUSTOM"


def fold(op: Operator) -> None:
    """Make its output a constant."""
    values = _dimension(op) if op.kind == "DIM" else _evaluate(op)
    result = op.outputs[0]
    require(op, result.data is None, f"tensor {result.name!r} gets a value more than once")
    require(op, result.shape == (len(values),), f"output {result.name!r} should have the shape [{len(values)}]")
    if len(values) > 2 * MAX_RANK or any(abs(value) >= 2**63 for value in values):
        raise UnsupportedError(f"{op}: its result is too large to be a shape")
    result.data = np.array(values, np.int64)


def _dimension(op: Operator) -> list[int]:
    expect_inputs(op, 1)
    axis, source = take(op, "axis"), op.inputs[0]
    require(op, 0 <= axis < len(source.shape), f"axis {axis} is not one of {source.name!r}")
    size = source.shape[axis]
    if size is None:
        raise UnsupportedError(f"{op}: axis {axis} of {source.name!r} is dynamic; export the model with static shapes")
    return [size]


def _evaluate(op: Operator) -> list[int]:
    operands = []
    for tensor in op.inputs:
        require(op, tensor.dtype is DType.SHAPE and len(tensor.shape) == 1, f"{tensor.name!r} should be a shape")
        if tensor.data is None or tensor.data.size > 2 * MAX_RANK:
            raise UnsupportedError(
                f"{op}: {tensor.name!r} is not a constant shape; export the model with static shapes"
            )
        operands.append(tensor.data.tolist())
    kind = op.kind.removesuffix("_SHAPE")
    if kind == "CONCAT":
        return [value for operand in operands for value in operand]
    if kind in ("IDENTITY", "REVERSE"):
        expect_inputs(op, 1)
        return operands[0][::-1] if kind == "REVERSE" else operands[0]
    if kind not in _ARITHMETIC:
        raise broken(op, "it cannot give a shape")
    expect_inputs(op, 2)
    first, second = operands
    require(op, len(first) == len(second), "its operands should have the same length")
    if kind.endswith("DIV"):
        require(op, all(a >= 0 and b > 0 for a, b in zip(first, second, strict=True)), "it divides positive sizes only")
    return list(map(_ARITHMETIC[kind], first, second))
