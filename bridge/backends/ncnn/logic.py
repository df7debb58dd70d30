"""Comparisons and choices, which ncnn lacks. A boolean is a float, 0 or 1."""

from typing import NoReturn

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.arithmetic import binary
from bridge.backends.ncnn.lowering import LAYERS, Lowering, finite
from bridge.backends.ncnn.net import Blob
from bridge.errors import UnsupportedError
from bridge.hub.values import LARGEST_FLOAT32, scalar_of, shape_of


def _floats(b: Lowering, *values: ir.Value) -> list[ir.Value]:
    return [b.cast(value, np.float32) for value in values]


@LAYERS.register("Greater")
def _greater(b: Lowering, x: ir.Value, y: ir.Value) -> Blob:
    x, y = _floats(b, x, y)
    if (limit := scalar_of(y)) is not None and shape_of(x) == b.result_shape:
        return b.layer("Threshold", [b.blob(x)], {0: finite(np.array(limit)).item()})
    return b.layer("Threshold", [binary("Sub", b, x, y)], {0: 0.0})


@LAYERS.register("Not")
def _not(b: Lowering, x: ir.Value) -> ir.Value:
    return b.op("Sub", 1, *_floats(b, x))


@LAYERS.register("Equal")
def _equal(b: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.op("Not", b.cast(b.op("Sub", *_floats(b, x, y)), np.bool_))


LAYERS.update(
    And=lambda b, x, y: b.op("Min", *_floats(b, x, y)),
    GreaterOrEqual=lambda b, x, y: b.op("Not", b.op("Greater", y, x)),
    Less=lambda b, x, y: b.op("Greater", y, x),
    LessOrEqual=lambda b, x, y: b.op("Not", b.op("Greater", x, y)),
    Or=lambda b, x, y: b.op("Max", *_floats(b, x, y)),
    Xor=lambda b, x, y: b.op("Abs", b.op("Sub", *_floats(b, x, y))),
)


@LAYERS.register("Sign")
def _sign(b: Lowering, x: ir.Value) -> ir.Value:
    return b.op("Sub", *_floats(b, b.op("Greater", x, 0), b.op("Less", x, 0)))


@LAYERS.register("IsInf", "IsNaN")
def _is_special(b: Lowering, x: ir.Value, **signs: int) -> NoReturn:
    raise UnsupportedError("ncnn's kernels keep neither NaN nor infinities; use the ONNX or a TOSA target")


@LAYERS.register("Where")
def _where(b: Lowering, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """With minima and maxima, since a mask that multiplies would turn an unchosen infinity into NaN."""
    condition, x, y = _floats(b, condition, x, y)
    gate = b.op("Mul", b.op("Add", b.op("Mul", condition, 2), -1), LARGEST_FLOAT32)
    return b.op("Max", b.op("Min", x, gate), b.op("Min", y, b.op("Neg", gate)))
