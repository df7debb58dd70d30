"""Integer arithmetic that wraps around, built from operators that never overflow.

TOSA leaves an int32 sum undefined when it overflows, where the runtimes of other formats keep its low 32 bits. Those
are also all that TOSA holds of an int64. So a sum is one ADD only where its range is proved to fit int32.
"""

import numpy as np

from bridge.backends.tosa.blocks import BlockBuilder, dims
from bridge.backends.tosa.lowering import Lowering
from bridge.errors import UnsupportedError
from bridge.hub.ranges import Range, result_range
from bridge.hub.values import inputs_of
from bridge.tosa.graph import DType, Tensor

_SIGN_BIT = -(2**31)


def may_overflow(e: Lowering) -> bool:
    """Whether the node at hand may leave int32, and its source has a result for that."""
    if e.result_type.kind not in "iu" or e.semantics.overflow == "undefined":
        return False
    ranges = e.findings.ranges
    result = result_range(e.node, ranges.of)
    if result is None or not result.within(Range.of_type(np.int32)):
        return True
    return not all(ranges.fits(value, np.int32) for value in inputs_of(e.node))


def wrapping_add(e: BlockBuilder, x: Tensor, y: Tensor) -> Tensor:
    """`x + y` modulo 2**32. Only operands of the same sign can overflow."""
    inverted = e.op("BITWISE_NOT", y) if y.data is None else e.const(~y.data, y.dtype)
    same_signs = e.binary("BITWISE_XOR", x, inverted)
    return _with_sign_flipped(e, "ADD", x, y, same_signs)


def wrapping_subtract(e: BlockBuilder, x: Tensor, y: Tensor) -> Tensor:
    """`x - y` modulo 2**32. Only operands of different signs can overflow."""
    return _with_sign_flipped(e, "SUB", x, y, e.binary("BITWISE_XOR", x, y))


def _with_sign_flipped(e: BlockBuilder, kind: str, x: Tensor, y: Tensor, where: Tensor) -> Tensor:
    """Flips the sign bits of `x` and of the result where `where` is negative. Two flips cancel, modulo 2**32."""
    flip = e.binary("BITWISE_AND", where, _SIGN_BIT)
    return e.binary("BITWISE_XOR", e.binary(kind, e.binary("BITWISE_XOR", x, flip), y), flip)


def wrapping_negate(e: BlockBuilder, x: Tensor) -> Tensor:
    """`-x` modulo 2**32. MUL is defined to keep the low bits."""
    return e.mul(x, -1)


def wrapping_sum(e: BlockBuilder, x: Tensor, axis: int) -> Tensor:
    """The sum along `axis` modulo 2**32. It cuts each number into digits that are short enough to add up in int32."""
    if (length := dims(x)[axis]) == 1:
        return x
    width = 31 - (length - 1).bit_length()
    if width < 1:
        raise UnsupportedError(f"TOSA cannot add up {length:,} integers that may overflow; sum them as floats")
    total = e.op("REDUCE_SUM", e.binary("BITWISE_AND", x, 2**width - 1), axis=axis)
    for start in range(width, 32, width):
        digits = e.binary("LOGICAL_RIGHT_SHIFT", x, start)
        if start + width < 32:
            digits = e.binary("BITWISE_AND", digits, 2**width - 1)
        total = wrapping_add(e, total, e.binary("LOGICAL_LEFT_SHIFT", e.op("REDUCE_SUM", digits, axis=axis), start))
    return total


def wrapping_cast(e: BlockBuilder, whole: Tensor) -> Tensor:
    """The low 32 bits of whole floats, where CAST saturates."""
    whole = e.cast(whole, DType.FP32)
    turns = e.op("FLOOR", e.mul(whole, 2.0**-32))
    remainder = e.binary("SUB", whole, e.mul(turns, 2.0**32))
    # From 2**31 on, a float32 is a multiple of 256. So its remainder is exact, and a 256th of that fits int32.
    large = e.binary("LOGICAL_LEFT_SHIFT", e.cast(e.mul(remainder, 2.0**-8), DType.INT32), 8)
    return e.select(e.binary("GREATER", 2.0**31, e.op("ABS", whole)), e.cast(whole, DType.INT32), large)
