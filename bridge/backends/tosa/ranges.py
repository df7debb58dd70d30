"""The least and the greatest value of each integer tensor, which say where int32 can stand in for int64."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.values import (
    data_of,
    dtype_of,
    input_at,
    inputs_of,
    is_float,
    is_static,
    limits_of,
    size_of,
    static_shape,
)

Range = tuple[int, int]

_PICKS_FROM_FIRST = kinds.RESHAPES | frozenset(
    "Expand Gather GatherElements GatherND Identity ReduceMax ReduceMin Slice Tile Transpose".split()  # noqa: SIM905
)
_AT_CORNERS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Max": max,
    "Min": min,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


def _union(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


class Ranges:
    def __init__(self) -> None:
        self.known: dict[ir.Value, Range] = {}

    def of(self, value: ir.Value) -> Range:
        if value not in self.known and (data := data_of(value)) is not None and data.size:
            self.known[value] = int(data.min()), int(data.max())
        return self.known.get(value) or limits_of(dtype_of(value))

    def fits(self, value: ir.Value, dtype: np.dtype | type) -> bool:
        allowed = limits_of(np.dtype(dtype))
        return _union(self.of(value), allowed) == allowed

    def join(self, value: ir.Value, options: Sequence[ir.Value]) -> None:
        """For a value that may be any of `options`."""
        if dtype_of(value).kind in "iu":
            self.known[value] = _union(*map(self.of, options))

    def learn(self, node: ir.Node) -> None:
        """Call it for the nodes in their order."""
        dtype = dtype_of(node.outputs[0])
        if dtype.kind in "iu" and all(map(is_static, (*inputs_of(node), *node.outputs))):
            found = self._result(node)
            if found is not None and _union(found, limits_of(dtype)) == limits_of(dtype):  # else it may wrap around
                self.known[node.outputs[0]] = found

    def _result(self, node: ir.Node) -> Range | None:
        kind, operands = node.op_type, inputs_of(node)
        if kind == "ArgMax":
            return 0, static_shape(operands[0])[node.attributes.get_int("axis", 0)] - 1
        if not operands or is_float(dtype_of(operands[0])):
            return None
        if kind in _PICKS_FROM_FIRST or kind == "Cast":
            return self.of(operands[0])
        if kind in ("Concat", "Where"):
            return _union(*map(self.of, operands[1:] if kind == "Where" else operands))
        if kind in _AT_CORNERS and len(operands) == 2:
            corners = list(itertools.starmap(_AT_CORNERS[kind], itertools.product(*map(self.of, operands))))
            return min(corners), max(corners)
        return self._from_first(node, *self.of(operands[0]))

    def _from_first(self, node: ir.Node, low: int, high: int) -> Range | None:
        largest, count = max(-low, high), size_of(inputs_of(node)[0]) // (size_of(node.outputs[0]) or 1)
        second, third = input_at(node, 1), input_at(node, 2)
        match node.op_type:
            case "Abs":
                return 0, largest
            case "Neg":
                return -high, -low
            case "Div" if second is not None:
                return (min(low, 0), max(high, 0)) if self.of(second)[0] > 0 else (-largest, largest)
            case "Clip":
                floor, ceiling = (self.of(v) if v is not None else None for v in (second, third))
                low, high = (low, high) if floor is None else (max(low, floor[0]), max(high, floor[1]))
                return (low, high) if ceiling is None else (min(low, ceiling[0]), min(high, ceiling[1]))
            case "Pad":
                return _union((low, high), (0, 0) if third is None else self.of(third))
            case "ReduceSum":
                return low * count, high * count
            case "ReduceProd" if count * math.log2(largest or 1) < 63:
                return -(largest**count), largest**count
        return None
