"""A loop body is lowered again, with vaguer shapes, until it gives the shapes that it takes."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from bridge.hub.editing import set_inputs, walk
from bridge.hub.inference import Result
from bridge.hub.values import dtype_of, new_value, shape_of


def forms_of(values: Iterable[ir.Value]) -> list[Result]:
    return [(dtype_of(value), shape_of(value)) for value in values]


def body_inputs(carried: Iterable[Result]) -> list[ir.Value]:
    """Those of an ONNX Loop: the number of the round, whether it goes on, and then the carried values."""
    return [new_value(np.int64, ()), new_value(np.bool_, ()), *(new_value(*form) for form in carried)]


def abandon(body: ir.Graph) -> None:
    """Detaches an attempt, or the values outside it would still count its nodes as readers."""
    for node in walk(body):
        set_inputs(node, [])
