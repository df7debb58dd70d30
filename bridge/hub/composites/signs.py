"""The sign bit of a float, which tells -0 from 0 where no comparison can."""

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.expansions import EXPANSIONS
from bridge.hub.values import shape_of


def sign_bit(b: Builder, x: ir.Value) -> ir.Value:
    """True for negative numbers and for -0."""
    return b.composite("SignBit", [x], (np.dtype(np.bool_), shape_of(x)))


@EXPANSIONS.register("SignBit")
def _sign_bit(b: Builder, x: ir.Value) -> ir.Value:
    return b.op("Less", b.op("Add", x, b.op("Reciprocal", x)), 0)  # the reciprocal of -0 is -inf
