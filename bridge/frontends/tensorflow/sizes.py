"""The sizes of tensors, as far as they are known before the model runs."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.frontends.partial import entries_of, followed, holding
from bridge.frontends.tensorflow.checks import length_of
from bridge.hub.builder import Builder, Operand
from bridge.hub.values import constant, shape_of


class SizeBuilder(Builder):
    """Follows the known entries of a shape through the operators that read it."""

    def shape(self, x: ir.Value) -> ir.Value:
        return holding(super().shape(x), shape_of(x))

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return followed(super().op(kind, *operands, **attributes))


def size_along(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """An int64 scalar, which is a constant if the size is static."""
    return b.op("Gather", b.shape(x), constant(axis, np.int64))


def known_sizes(vector: ir.Value, what: str) -> list[int | None]:
    """The entries of a list of integers, with None for those that are known only at run time."""
    length = length_of(vector, what)
    return list(entries_of(vector) or [None] * length)
