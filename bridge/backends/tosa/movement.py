"""Operators that move elements without reading them."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from bridge.backends.tosa.blocks import dims, is_zero
from bridge.backends.tosa.layers import with_border
from bridge.backends.tosa.lowering import LOWERINGS, Lowering
from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.values import pads_of, perm_of, rank_of, required_ints, shape_of, slices_of
from bridge.tosa.graph import Tensor


def moved(e: Lowering, x: ir.Value) -> Tensor:
    """The operand of a node that only moves its elements."""
    e.follow(x)
    return e.take(x)


@LOWERINGS.register("Identity", *sorted(kinds.RESHAPES))
def _reshape(e: Lowering, x: ir.Value, how: ir.Value | None = None, *, axis: int = 1, allowzero: int = 0) -> Tensor:
    return e.shaped(moved(e, x))


@LOWERINGS.register("Transpose")
def _transpose(e: Lowering, x: ir.Value, *, perm: Sequence[int] = ()) -> Tensor:
    return e.transpose(moved(e, x), perm_of(e.node))


@LOWERINGS.register("Concat")
def _concat(e: Lowering, *parts: ir.Value, axis: int) -> Tensor:
    e.follow(*parts)
    return e.concat([e.take(part) for part in parts if 0 not in shape_of(part)], axis % rank_of(parts[0]))


@LOWERINGS.register("Expand")
def _expand(e: Lowering, x: ir.Value, shape: ir.Value) -> Tensor:
    return e.broadcast(moved(e, x), e.result_shape)


@LOWERINGS.register("Tile")
def _tile(e: Lowering, x: ir.Value, repeats: ir.Value) -> Tensor:
    return e.tile(moved(e, x), required_ints(repeats, "repeats"))


@LOWERINGS.register("Pad")
def _pad(
    e: Lowering,
    x: ir.Value,
    amounts: ir.Value,
    value: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    assert mode == "constant", "it has been decomposed"
    if (pairs := pads_of(e.node)) is None:
        raise UnsupportedError("its amounts must be constant; freeze them when exporting")
    tensor = moved(e, x)
    filler = e.const(-e.shift_of(e.result_type), tensor.dtype) if value is None else e.take(value)
    if min(map(min, pairs), default=0) >= 0:
        fused = with_border(e, x, pairs) if is_zero(filler) else None
        return fused or e.pad(tensor, pairs, filler)
    padded = e.pad(tensor, [(max(before, 0), max(after, 0)) for before, after in pairs], filler)
    return e.slice(padded, [max(-before, 0) for before, _ in pairs], e.result_shape)


@LOWERINGS.register("Slice")
def _slice(e: Lowering, x: ir.Value, *bounds: ir.Value | None) -> Tensor:
    kept = slices_of(e.node)
    assert kept is not None, "it has been decomposed"
    return strided(e, moved(e, x), kept)


def strided(e: Lowering, x: Tensor, kept: Sequence[range]) -> Tensor:
    """The elements at these indices of each axis."""
    rising = [each[::-1] if each.step < 0 else each for each in kept]
    steps = [each.step if len(each) > 1 else 1 for each in rising]
    # Whole periods, so that a step can become an axis. They start early where they would overrun the end.
    spans = [min(len(each) * step, size) for each, step, size in zip(rising, steps, dims(x), strict=True)]
    starts = [min(each[0], size - span) for each, span, size in zip(rising, spans, dims(x), strict=True)]
    x = e.slice(x, starts, spans)
    x = e.pad(x, [(0, len(each) * step - span) for each, step, span in zip(rising, steps, spans, strict=True)])
    for axis, (each, step) in enumerate(zip(rising, steps, strict=True)):
        if step > 1:
            before, after = dims(x)[:axis], dims(x)[axis + 1 :]
            periods = e.reshape(x, [math.prod(before), len(each), step, math.prod(after)])
            x = e.reshape(e.part(periods, 2, each[0] - starts[axis], 1), [*before, len(each), *after])
    for axis, each in enumerate(kept):
        if each.step < 0 and len(each) > 1:
            x = e.op("REVERSE", x, axis=axis)
    return x
