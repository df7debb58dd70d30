"""Seeded inputs that fit a model: its types, valid indices and shifts, and divisors that are not zero."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bridge.checking.given import samples_from
from bridge.checking.runner import Sample
from bridge.hub import kinds
from bridge.hub.model import Hub, Port
from bridge.hub.values import dtype_of, inputs_of, is_float, limits_of, shape_of
from bridge.options import CheckOptions

# For a dynamic dimension: the batch, and then sizes that suit strided networks.
_BATCH = 2
_SIZES = (32, 33, 8, 5, 1, 224)
_PASSING_ON = kinds.RESHAPES | {"Cast", "Concat", "Expand", "Identity", "Slice", "Tile", "Transpose"}


@dataclass(frozen=True)
class _Style:
    floats: tuple[float, float]
    integers: tuple[int, int] | None  # None: all of an 8-bit or 16-bit type
    patches: bool = False  # flat areas, as in a picture: noise averages out in a deep network


_STYLES = (
    _Style((-1, 1), None),
    _Style((-1, 1), None, patches=True),
    _Style((0.1, 1), (-8, 8)),
    _Style((0, 255), (1, 3), patches=True),
    _Style((-8, 8), (-30000, 30000)),
    _Style((0.5, 2), (0, 1)),
)
_WIDE_INTEGERS = (-1000, 1000)


@dataclass(frozen=True)
class _Need:
    low: float = -math.inf
    high: float = math.inf
    distinct: bool = False


def candidates(ports: Sequence[Port], hub: Hub | None, options: CheckOptions) -> Iterator[list[Sample]]:
    """Sets of samples, the likeliest first. The caller goes on while the model rejects or ignores them."""
    if options.inputs is not None:
        yield samples_from(options.inputs, ports)
        return
    needs = [_need(hub.graph.inputs[index]) if hub else _Need() for index in range(len(ports))]
    # A Where may guard a function against just the values that it does not take, and those must be tried too.
    is_guarded = hub is not None and any(node.op_type == "Where" for node in hub.graph)
    free = [
        need if math.isfinite(need.high) or not is_float(port.dtype) else _Need()
        for port, need in zip(ports, needs, strict=True)
    ]
    for attempt, (style, size) in enumerate(zip(_STYLES, _SIZES, strict=True)):
        rng = np.random.default_rng([options.seed, attempt])
        kept = free if options.input_range or (is_guarded and not attempt) else needs
        yield [
            [_draw(rng, port, need, style, size, options) for port, need in zip(ports, kept, strict=True)]
            for _ in range(options.samples)
        ]


def _draw(
    rng: np.random.Generator, port: Port, need: _Need, style: _Style, size: int, options: CheckOptions
) -> np.ndarray:
    shape = [(size if axis else _BATCH) if n is None else n for axis, n in enumerate(port.shape)]
    low, high = options.input_range or _range(port, style)
    if math.isfinite(need.high):
        low, high = need.low, need.high
    elif low < need.low:
        low, high = need.low, max(high, need.low + 1)
    if need.distinct and shape and shape[-1] <= high - low + 1:
        every = np.broadcast_to(np.arange(low, high + 1), [*shape[:-1], int(high - low + 1)])
        return rng.permuted(every, axis=-1)[..., : shape[-1]].astype(port.dtype)
    share = rng.random(shape)
    if style.patches and shape:
        coarse = rng.random([min(n, 4) for n in shape])
        share = 0.1 * share + 0.9 * coarse[np.ix_(*(np.arange(n) * min(n, 4) // max(n, 1) for n in shape))]
    if is_float(port.dtype):
        return np.asarray(low + share * (high - low)).astype(port.dtype)
    lowest, highest = _limits(port)
    return np.asarray(np.clip(np.floor(low + share * (high - low + 1)), lowest, highest)).astype(port.dtype)


def _limits(port: Port) -> tuple[int, int]:
    if port.bits:
        return 1 - 2 ** (port.bits - 1), 2 ** (port.bits - 1) - 1
    return limits_of(port.dtype)


def _range(port: Port, style: _Style) -> tuple[float, float]:
    if is_float(port.dtype):
        return style.floats
    lowest, highest = _limits(port)
    low, high = style.integers or (_WIDE_INTEGERS if port.dtype.itemsize > 2 else (lowest, highest))
    return max(low, lowest), min(high, highest)


def _need(start: ir.Value) -> _Need:
    """What the first operator that cares asks of an input."""
    pending, seen = [start], {start}
    while pending:
        for node, index in pending.pop().uses():
            if (need := _asked_by(node, index)) is not None:
                return need
            if node.op_type in _PASSING_ON and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
    return _Need()


def _asked_by(node: ir.Node, index: int) -> _Need | None:
    first = inputs_of(node)[0]
    match node.op_type, index:
        case "Gather" | "GatherElements", 1:
            return _Need(0, (shape_of(first)[node.attributes.get_int("axis", 0)] or 1) - 1)
        case "GatherND", 1:
            start, depth = node.attributes.get_int("batch_dims", 0), shape_of(inputs_of(node)[1])[-1] or 1
            return _Need(0, min(size or 1 for size in shape_of(first)[start : start + depth]) - 1)
        case "ScatterRows", 1:
            return _Need(0, (shape_of(first)[1] or 1) - 1, distinct=True)
        case "ScatterND", 1:
            return _Need(0, min(size or 1 for size in shape_of(first)[: shape_of(inputs_of(node)[1])[-1]]) - 1)
        case "ShiftLeft" | "ShiftRight" | "BitShift", 1:
            return _Need(0, 8 * dtype_of(first).itemsize - 1)
        case ("Div" | "Mod", 1) | ("Log" | "Pow" | "Reciprocal" | "Sqrt", 0):
            return _Need(0.1 if is_float(dtype_of(first)) else 1)
    return None
