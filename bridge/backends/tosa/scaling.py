"""RESCALE and TABLE."""

import math

import numpy as np
import onnx_ir as ir

from bridge.backends.tosa.blocks import NARROW, dims
from bridge.backends.tosa.layers import ACCUMULATING
from bridge.backends.tosa.lowering import LOWERINGS, Lowering, half_range, storage_type
from bridge.hub.shapes import inverse
from bridge.hub.values import dtype_of, limits_of
from bridge.tosa.graph import DType, Operator, Tensor

_MOVES = ("CONCAT", "RESHAPE", "SLICE", "TRANSPOSE")  # a RESCALE can go before these
_MOST_MOVES_FROM_ACCUMULATOR = 6


@LOWERINGS.register("Rescale")
def _rescale(
    e: Lowering,
    x: ir.Value,
    multiplier: ir.Value,
    shift: ir.Value,
    *,
    to: int,
    input_zp: int,
    output_zp: int,
    rounding: str,
) -> Tensor:
    """TOSA has zero points only for 8 bits and uint16, and unsigned flags only for one side of narrow to narrow."""
    source, target = dtype_of(x), e.result_type
    is_narrow = max(source.itemsize, target.itemsize) <= 2
    reads_unsigned = is_narrow and source.kind == "u" and x not in e.shifted and _has_zero(source, input_zp)
    e.shifting = not reads_unsigned
    tensor, input_zp = e.whole(x), input_zp - e.shift_of(source)
    if input_zp and tensor.dtype is not DType.INT8 and not reads_unsigned:
        tensor, input_zp, is_narrow = e.offset(e.widened(tensor), -input_zp), 0, False
    # Only a Cast wants an unsigned result as it is; all other readers take it shifted.
    wants_bits = all(use.node.op_type == "Cast" for use in e.node.outputs[0].uses()) and _has_zero(target, output_zp)
    gives_unsigned = is_narrow and target.kind == "u" and wants_bits and not reads_unsigned
    e.shifting = not gives_unsigned
    output_zp -= e.shift_of(target)
    adds_later = bool(output_zp) and target.itemsize > 1 and not gives_unsigned
    if adds_later and reads_unsigned:
        tensor, input_zp, reads_unsigned = e.offset(e.number(x), -input_zp), 0, False
    dtype = DType.INT32 if adds_later else storage_type(target)
    zeros = e.zero_point(input_zp, tensor), e.const([0 if adds_later else output_zp], dtype)
    flags = {"rounding_mode": rounding, "input_unsigned": reads_unsigned, "output_unsigned": gives_unsigned}
    result = _Rescaler(e, zeros, flags).apply(tensor, e.take(multiplier), e.take(shift))
    return _add_saturating(e, result, output_zp, storage_type(target)) if adds_later else result


def _add_saturating(e: Lowering, x: Tensor, amount: int, to: DType) -> Tensor:
    """It clamps first, so that the sum cannot overflow."""
    low, high = limits_of(to.numpy)
    x = e.binary("MAXIMUM", x, max(low - amount, -(2**31)))
    return e.offset(e.binary("MINIMUM", x, min(high - amount, 2**31 - 1)), amount)


def _has_zero(dtype: np.dtype, zero_point: int) -> bool:
    """Whether RESCALE takes this zero point for an unsigned side."""
    return dtype.itemsize == 1 or zero_point in (0, half_range(dtype))


class _Rescaler:
    """Puts the RESCALE right behind the operator that accumulates: NPUs fuse the two, and nothing can move int48."""

    def __init__(self, e: Lowering, zeros: tuple[Tensor, Tensor], flags: dict[str, object]) -> None:
        self.e, self.zeros, self.flags = e, zeros, flags

    def apply(self, x: Tensor, multiplier: Tensor, shift: Tensor) -> Tensor:
        """The scales may vary along any axes; TOSA's vary along the last."""
        e = self.e
        x, multiplier, shift = e.aligned(x, multiplier, shift)
        varied = np.broadcast_shapes(dims(multiplier), dims(shift))
        multiplier, shift = (self._vector(scale, varied) for scale in (multiplier, shift))
        count = math.prod(varied)
        if count == 1:
            return self._by_last_axis(x, multiplier, shift)
        perm = sorted(range(len(varied)), key=lambda axis: varied[axis] > 1)
        x = e.transpose(x, perm)
        flat = x if dims(x)[-1] == count else e.reshape(x, [-1, count])
        return e.transpose(e.reshape(self._by_last_axis(flat, multiplier, shift), dims(x)), inverse(perm))

    def _vector(self, scale: Tensor, shape: tuple[int, ...]) -> Tensor:
        if scale.data is not None:
            return self.e.const(np.broadcast_to(scale.data, shape).ravel(), scale.dtype, scale.name)
        return self.e.reshape(self.e.broadcast(scale, shape), [-1])

    def _by_last_axis(self, x: Tensor, multiplier: Tensor, shift: Tensor) -> Tensor:
        move = self.e.producer(x, *_MOVES)
        if move is not None and self._is_accumulated(x) and (moved := self._before(move, multiplier, shift)):
            return moved
        flags = {"scale32": multiplier.dtype is DType.INT32, "per_channel": multiplier.shape != (1,), **self.flags}
        return self.e.op("RESCALE", x, multiplier, shift, *self.zeros, to=self.zeros[1].dtype, **flags)

    def _before(self, move: Operator, multiplier: Tensor, shift: Tensor) -> Tensor | None:
        """Rescales the operands of `move`, and then does it anew. None where that would mix up the channels."""
        e, per_channel = self.e, multiplier.shape != (1,)
        source, result = move.inputs[0], move.outputs[0]
        last = len(result.shape) - 1
        if move.kind == "CONCAT":
            if move.attributes["axis"] != last:
                return None
            parts, start = [], 0
            for part in move.inputs:
                width = dims(part)[-1]
                scales = [e.part(each, 0, start, width) if per_channel else each for each in (multiplier, shift)]
                parts.append(self._by_last_axis(part, *scales))
                start += width
            return e.concat(parts, last)
        if move.kind == "TRANSPOSE":
            perm = move.attributes["perms"]
            if per_channel and perm[-1] != last:
                return None
            return e.transpose(self._by_last_axis(source, multiplier, shift), perm)
        if per_channel and source.shape[-1:] != result.shape[-1:]:
            return None
        scaled = self._by_last_axis(source, multiplier, shift)
        return e.reshape(scaled, dims(result)) if move.kind == "RESHAPE" else e.op("SLICE", scaled, *move.inputs[1:])

    def _is_accumulated(self, x: Tensor) -> bool:
        for _ in range(_MOST_MOVES_FROM_ACCUMULATOR):
            if (op := self.e.producer(x, *_MOVES)) is None:
                break
            x = op.inputs[0]
        return self.e.producer(x, *ACCUMULATING) is not None and x.dtype not in NARROW


@LOWERINGS.register("Table")
def _table(e: Lowering, x: ir.Value, entries: ir.Value) -> Tensor:
    e.shifting = True
    tensor, table = e.take(x), e.take(entries)
    if table.dtype is tensor.dtype:
        return e.op("TABLE", tensor, table, to=storage_type(e.result_type))
    assert tensor.dtype is DType.INT8, "an int16 table has int16 entries"
    # TABLE gives 8 bits for 8 bits, so wider entries are gathered.
    places = e.reshape(e.offset(e.widened(tensor), 128), [1, -1])
    return e.shaped(e.op("GATHER", e.reshape(table, [1, 256, 1]), places))
