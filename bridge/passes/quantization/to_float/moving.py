"""Operators that move, pick or compare integers without changing them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.ranges import Range
from bridge.hub.symbols import most
from bridge.hub.values import FLOAT32, clip_limits, constant, data_of, dims_of, dtype_of, scalar_of, shape_of
from bridge.passes.quantization.to_float.emulation import (
    HANDLERS,
    LARGEST_WHOLE,
    EmulatedInt,
    IntEmulator,
    is_integer,
    too_large,
    type_range,
)

_GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
_SEVERAL_OPERANDS = frozenset({"Clip", "Concat", "Max", "Min", "Pad"})


@HANDLERS.register(*(kinds.SELECTING - _GATHERS - _SEVERAL_OPERANDS))
def move(b: IntEmulator, x: ir.Value, *rest: ir.Value | None, **attributes: Any) -> list[EmulatedInt] | None:
    if any(dtype_of(value) != dtype_of(x) for value in b.source.outputs) or not is_integer(x):
        return None
    ints = b.of(x)
    return [replace(ints, value=value) for value in b.in_type(b.source, [ints.value, *rest], FLOAT32)]


@HANDLERS.register(*_GATHERS)
def _gather(b: IntEmulator, x: ir.Value, indices: ir.Value, **attributes: Any) -> list[EmulatedInt] | None:
    if indices in b.emulated:
        b.whole(indices)
    return move(b, x, indices, **attributes)


@HANDLERS.register("Resize")
def _resize(b: IntEmulator, x: ir.Value, *rest: ir.Value | None, **attributes: Any) -> list[EmulatedInt] | None:
    return move(b, x, *rest, **attributes) if attributes.get("mode", "nearest") == "nearest" else None


def _aligned(b: IntEmulator, operands: Sequence[ir.Value]) -> list[EmulatedInt]:
    """The operands with one scale and offset: those of the first variable one, if that keeps the others whole."""
    parts = [b.of(x) for x in operands]
    first = next((ints for ints in parts if data_of(ints.value) is None), parts[0])
    scale = first.scale if not first.is_whole or all(ints.scale == first.scale for ints in parts) else 1.0
    offset = first.offset if all(ints.offset == first.offset or not ints.error for ints in parts) else 0.0
    return [b.in_units(ints, scale, offset) for ints in parts]


def _one_of(b: IntEmulator, value: ir.Value, parts: Sequence[EmulatedInt]) -> EmulatedInt:
    """The emulation of `value`, which takes each element from one of the aligned `parts`, and their worst error."""
    return replace(
        parts[0],
        value=value,
        range=b.result_range(),
        error=max(part.error for part in parts),
        relative_part=min(part.relative_part for part in parts),
        is_whole=all(part.is_whole for part in parts),
        is_quantized=any(part.is_quantized for part in parts),
        steps=max(part.steps for part in parts),
    )


@HANDLERS.register("Concat")
def _concat(b: IntEmulator, *operands: ir.Value, axis: int) -> EmulatedInt:
    parts = _aligned(b, operands)
    return _one_of(b, b.op("Concat", *(ints.value for ints in parts), axis=axis), parts)


@HANDLERS.register("Pad")
def _pad(
    b: IntEmulator,
    x: ir.Value,
    amounts: ir.Value,
    filler: ir.Value | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str = "constant",
) -> EmulatedInt | list[EmulatedInt] | None:
    if mode != "constant" or not is_integer(x):
        return move(b, x, amounts, None, axes, mode=mode)
    parts = _aligned(b, [x, filler or constant(0, dtype_of(x))])
    (padded,) = b.in_type(b.source, [parts[0].value, amounts, parts[1].value, axes], FLOAT32, mode=None)
    return _one_of(b, padded, parts)


@HANDLERS.register("Where")
def _where(b: IntEmulator, condition: ir.Value, *operands: ir.Value) -> EmulatedInt:
    parts = _aligned(b, operands)
    return _one_of(b, b.op("Where", condition, *(ints.value for ints in parts)), parts)


@HANDLERS.register("Max", "Min")
def _extreme(b: IntEmulator, *operands: ir.Value) -> EmulatedInt:
    kind = b.source.op_type
    for x, y in (operands, operands[::-1]) if len(operands) == 2 else ():
        if (limit := scalar_of(y)) is not None and shape_of(x) == shape_of(b.result):
            limits = type_range(dtype_of(x))
            return b.clip(b.of(x), replace(limits, low=limit) if kind == "Max" else replace(limits, high=limit))
    parts = _aligned(b, operands)
    return _one_of(b, b.op(kind, *(part.value for part in parts)), parts)


@HANDLERS.register("Clip", "Relu")
def _clip(b: IntEmulator, x: ir.Value, *given: ir.Value | None) -> EmulatedInt:
    if (limits := clip_limits(b.source)) is None:
        raise UnsupportedError("the limits of integers must be constant")
    return b.clip(b.of(x), Range(*limits))


@HANDLERS.register(*kinds.COMPARISONS)
def _compare(b: IntEmulator, *operands: ir.Value) -> ir.Value:
    """Large numbers that were rounded still compare rightly with small ones."""
    for ints, other in itertools.permutations(map(b.whole, operands)):
        if ints.error and other.span + abs(ints.offset) >= LARGEST_WHOLE:
            raise too_large(ints)
    return b.op(b.source.op_type, *(ints.value for ints in _aligned(b, operands)))


@HANDLERS.register("ArgMax")
def _arg_max(b: IntEmulator, x: ir.Value, *, axis: int = 0, **attributes: int) -> EmulatedInt:
    if most(dims_of(x)[axis]) > LARGEST_WHOLE:
        raise UnsupportedError("float32 cannot count the elements of its axis")
    if is_integer(x):
        ints = b.of(x)
        x = (b.exact(x) if ints.error else ints).value
    return EmulatedInt(b.cast(b.op("ArgMax", x, axis=axis, **attributes), np.float32), b.result_range())
