"""The table of decompositions, and what they have in common."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.builder import Builder, Operand, StatedResult
from bridge.hub.registry import Registry
from bridge.hub.semantics import semantics_of
from bridge.hub.symbols import Dims
from bridge.hub.values import (
    dtype_of,
    is_float,
    known_dims,
    origin_of,
    static_shape,
)

# A decomposition returns what replaces the node's results, or None if the node is simple enough as it is.
DECOMPOSITIONS = Registry("{kind} has no decomposition")

_MOST_COPIES = 1024


def unrolled(count: int, what: str) -> range:
    """The rounds of a decomposition that repeats its nodes, within the limit."""
    if count > _MOST_COPIES:
        raise UnsupportedError(f"it would be unrolled for {count} {what}, and the limit is {_MOST_COPIES}")
    return range(count)


class Decomposer(Builder):
    """Builds the replacement of one node, and remembers what it added."""

    def __init__(self, source: ir.Node) -> None:
        assert isinstance(source.graph, ir.Graph)
        super().__init__(source.graph, origin_of(source), source, semantics_of(source))
        self.source = source
        self.added: list[ir.Node] = []

    @property
    def result_shape(self) -> tuple[int, ...]:
        return static_shape(self.source.outputs[0])

    @property
    def result_dims(self) -> Dims:
        """For a decomposition that also holds for open sizes."""
        return known_dims(self.source.outputs[0])

    def node(
        self,
        kind: str,
        operands: Sequence[Operand],
        results: Sequence[StatedResult],
        attributes: Mapping[str, Any],
        domain: str = "",
    ) -> list[ir.Value]:
        outputs = super().node(kind, operands, results, attributes, domain)
        added = outputs[0].producer()
        assert added is not None
        self.added.append(added)
        return outputs

    def part(self, x: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        return x if (start, stop) == (0, known_dims(x)[axis]) else self.op("Slice", x, [start], [stop], [axis])

    def join(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def fold(self, kind: str, operands: Sequence[ir.Value]) -> ir.Value:
        return functools.reduce(functools.partial(self.op, kind), operands)

    def scaled(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.op("Mul", x, factor)

    def along(self, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        """A vector, shaped to broadcast along `axis` of a tensor of this rank."""
        return self.reshape(vector, [-1 if each == axis % rank else 1 for each in range(rank)])


def in_float32(decomposition: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Runs a decomposition with one result in float32, where 16-bit floats would overflow or add up roundings."""

    def widened(b: Decomposer, x: ir.Value | None) -> ir.Value | None:
        return b.cast(x, np.float32) if x is not None and is_float(dtype_of(x)) and dtype_of(x).itemsize < 4 else x

    @functools.wraps(decomposition)
    def apply(b: Decomposer, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
        return b.cast(decomposition(b, *(widened(b, x) for x in operands), **attributes), dtype_of(b.source.outputs[0]))

    return apply
