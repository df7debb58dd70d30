"""Reductions, one axis at a time."""

import onnx_ir as ir

from bridge.backends.tosa.blocks import dims
from bridge.backends.tosa.lowering import LOWERINGS, Lowering
from bridge.backends.tosa.overflow import (
    may_overflow,
    wrapping_sum,
)
from bridge.errors import UnsupportedError
from bridge.hub.values import axes_of
from bridge.tosa.graph import DType, Tensor


@LOWERINGS.register("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")
def _reduce(
    e: Lowering, x: ir.Value, listed: ir.Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if (axes := axes_of(e.node)) is None:
        raise UnsupportedError("its axes must be constant; freeze them when exporting")
    kind = e.node.op_type
    e.shifting = kind in ("ReduceMax", "ReduceMin")
    tensor = e.without_fp8(e.whole(x)) if e.shifting else e.widened(e.take(x))
    for axis in axes:
        tensor = reduce_axis(e, kind.removeprefix("Reduce"), tensor, axis)
    return e.shaped(tensor)


def reduce_axis(e: Lowering, kind: str, x: Tensor, axis: int) -> Tensor:
    """Reduces one axis to size 1, for the node at hand. `kind` is Max, Min, Prod or Sum."""
    if x.dtype is DType.BOOL:
        return e.op("REDUCE_ANY" if kind == "Max" else "REDUCE_ALL", x, axis=axis)
    if kind == "Sum" and may_overflow(e):
        return wrapping_sum(e, x, axis)
    if kind != "Prod" or x.dtype.is_float:
        return e.op("REDUCE_PRODUCT" if kind == "Prod" else f"REDUCE_{kind.upper()}", x, axis=axis)
    while (length := dims(x)[axis]) > 1:  # TOSA's product is for floats only, so multiply one half by the other
        half = (length + 1) // 2
        to_even = [(0, length % 2 if each == axis else 0) for each in range(len(x.shape))]
        x = e.pad(x, to_even, e.const(1, x.dtype))
        x = e.mul(e.part(x, axis, 0, half), e.part(x, axis, half, half))
    return x


@LOWERINGS.register("ArgMax")
def _argmax(e: Lowering, x: ir.Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    assert not select_last_index, "it has been decomposed"
    e.shifting = True
    (tensor,) = e.as_in_source(e.whole(x))
    axis %= len(tensor.shape)
    if tensor.dtype is DType.INT32:  # which ARGMAX does not take
        tensor = e.binary("EQUAL", tensor, e.op("REDUCE_MAX", tensor, axis=axis))
    if tensor.dtype is DType.BOOL:
        tensor = e.cast(tensor, DType.INT8)
    return e.shaped(e.op("ARGMAX", tensor, to=DType.INT32, axis=axis))
