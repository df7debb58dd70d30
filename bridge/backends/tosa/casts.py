"""Changes of type. The walker casts each result to its storage type; these add what that CAST would get wrong."""

import numpy as np
import onnx_ir as ir

from bridge.backends.tosa.blocks import FP8
from bridge.backends.tosa.lowering import LOWERINGS, Lowering, storage_type
from bridge.backends.tosa.overflow import (
    wrapping_cast,
)
from bridge.errors import UnsupportedError
from bridge.hub.values import dtype_of, input_at, inputs_of, is_float, limits_of, producer, scalar_of, shape_of
from bridge.tosa.graph import DType, Tensor


@LOWERINGS.register("Cast")
def _cast(e: Lowering, x: ir.Value, *, to: int, saturate: int = 1) -> Tensor:
    source, target = dtype_of(x), e.result_type
    if target.kind in "iu" and is_float(source):
        return _truncate(e, e.number(x))
    if target.kind in "iu" and source.kind in "iu":  # where the low bits that hold `x` are all that counts
        if target.itemsize <= source.itemsize:
            return _negated(e, x) or e.take(x)
        if source == np.uint32:
            return e.take(x)
    tensor = e.number(x) if source.kind == "u" else e.whole(x)
    if saturate and storage_type(target) in FP8:
        largest = np.float32(ir.DataType(to).max)
        return e.op("CLAMP", e.cast(tensor, DType.FP32), min_val=-largest, max_val=largest)
    return tensor


def _truncate(e: Lowering, x: Tensor) -> Tensor:
    """Floats as integers, rounded toward zero. TOSA's CAST rounds to nearest."""
    if not e.producer(x, "CEIL", "FLOOR"):
        x = e.select(e.binary("GREATER", 0, x), e.op("CEIL", x), e.op("FLOOR", x))
    return wrapping_cast(e, x) if _may_exceed_int32(e, x) else e.cast(x, DType.INT32)


def _may_exceed_int32(e: Lowering, x: Tensor) -> bool:
    """Whether the integers that the node at hand makes of the floats `x` may lie beyond int32. No valid index does."""
    result = e.node.outputs[0]
    if e.findings.ranges.fits(result, np.int32) or x.dtype in (DType.FP16, *FP8):
        return False
    is_index = [node.op_type.startswith(("Gather", "Scatter")) and position == 1 for node, position in result.uses()]
    return not is_index or not all(is_index)


def _negated(e: Lowering, x: ir.Value) -> Tensor | None:
    """NEGATE of 8 or 16 bits is `zero points - x` in int32, clipped and cast back."""
    clip = producer(x, "Clip")
    if clip is None or e.result_type not in (np.int8, np.int16) or (sub := producer(clip.inputs[0], "Sub")) is None:
        return None
    total, operand = inputs_of(sub)
    bounds = scalar_of(input_at(clip, 1)), scalar_of(input_at(clip, 2))
    if bounds != limits_of(e.result_type) or operand not in e.tensors or shape_of(operand) != e.result_shape:
        return None
    zeros, source = scalar_of(total), e.narrowed(e.take(operand), storage_type(e.result_type))
    if zeros is None or source is None:
        return None
    least, most = (-256, 254) if source.dtype is DType.INT8 else (0, 0)  # that two zero points can add up to
    if not least <= zeros <= most:
        return None
    half = int(zeros) // 2
    return e.negate(source, half, int(zeros) - half)


@LOWERINGS.register("RoundCast")
def _round_cast(e: Lowering, x: ir.Value, *, to: int) -> Tensor:
    if e.result_type.kind == "i" and not _may_exceed_int32(e, e.take(x)):
        return e.take(x)
    if e.result_type.itemsize > 2:
        raise UnsupportedError(f"TOSA cannot round floats to {e.result_type.name}; round them to int32")
    low, high = np.array(limits_of(e.result_type), np.float32)
    return e.cast(e.op("CLAMP", e.cast(e.take(x), DType.FP32), min_val=low, max_val=high), DType.INT32)
