"""The rounding that quantization-aware training leaves in a float model."""

import numpy as np
import onnx_ir as ir

from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS
from bridge.frontends.tensorflow.checks import require
from bridge.hub.fixed_point import round_away
from bridge.hub.values import dtype_of, required_data


def _snap(b: Lowering, x: ir.Value, low: np.ndarray, high: np.ndarray, bits: int, narrow_range: bool) -> ir.Value:
    """The range is first moved so that 0 is one of its steps. Each rounding is TensorFlow's, since ties are common."""
    require(low.shape == high.shape, "its two bounds should have the same shape")
    is_dead = (low == 0) & (high == 0) & (b.operation.name != "tf.FakeQuantWithMinMaxArgs")  # such a channel gives 0
    fits = np.isfinite([low, high]).all() and ((low < high) | is_dead).all()
    require(dtype_of(x) == np.float32 and 2 <= bits <= 16 and fits, "it takes float32, 2 to 16 bits and a real range")
    first, last = np.float32(narrow_range), np.float32(2**bits - 1)
    divides = b.operation.name == "tf.FakeQuantWithMinMaxVars"  # the other two kernels multiply by the inverse
    with np.errstate(all="ignore"):
        width = np.where(is_dead, last - first, high - low)
        scale, inverse = np.asarray(width / (last - first)), np.asarray((last - first) / width)
        zero = round_away(np.clip(first - low / scale, first, last))
        start, end = (np.where(is_dead, np.float32(0), (level - zero) * scale) for level in (first, last))
        below = np.asarray(np.floor((-start / scale if divides else -start * inverse) + np.float32(0.5)))
    clipped = b.op("Clip", x, start, end) if start.ndim == 0 else b.op("Max", b.op("Min", x, end), start)
    shifted = b.op("Sub", clipped, start)
    steps = b.op("Div", shifted, scale) if divides else b.op("Mul", shifted, inverse)
    return b.op("Mul", b.op("Floor", b.op("Add", b.op("Sub", steps, below), 0.5)), scale)


@OPERATORS.register("tf.FakeQuantWithMinMaxArgs")
def _fixed_range(
    b: Lowering, x: ir.Value, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> ir.Value:
    return _snap(b, x, np.array(min, np.float32), np.array(max, np.float32), num_bits, narrow_range)


@OPERATORS.register("tf.FakeQuantWithMinMaxVars", "tf.FakeQuantWithMinMaxVarsPerChannel")
def _learned_range(
    b: Lowering, x: ir.Value, low: ir.Value, high: ir.Value, *, num_bits: int = 8, narrow_range: bool = False
) -> ir.Value:
    lows, highs = (required_data(bound, "range").astype(np.float32) for bound in (low, high))
    return _snap(b, x, lows, highs, num_bits, narrow_range)
