"""Chooses a scale for each quantized tensor. TOSA states only their ratios.

No result depends on the choice: an operator whose scales disagree reads its operand with another scale than that was
written with. A good choice makes each DequantizeLinear match its QuantizeLinear, and keeps the real values near 1.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from bridge.hub.values import dtype_of

_USUAL_RANGE = 8.0  # of the real values, where nothing tells
_LEAST, _MOST = 1e-9, 1e5  # a chain of ratios that leads past these is cut


@dataclass(frozen=True)
class Unit:
    """A real number in terms of scales that are yet to be chosen: `factor` times a power of each tensor's scale."""

    factor: float = 1.0
    powers: Mapping[ir.Value, float] = field(default_factory=dict)

    @classmethod
    def of(cls, tensor: ir.Value, power: float = 1) -> "Unit":
        return cls(1.0, {tensor: power})

    def __mul__(self, other: "Unit") -> "Unit":
        powers = dict(self.powers)
        for tensor, power in other.powers.items():
            powers[tensor] = powers.get(tensor, 0) + power
        return Unit(self.factor * other.factor, {tensor: power for tensor, power in powers.items() if power})

    def __truediv__(self, other: "Unit") -> "Unit":
        return self * Unit(1 / other.factor, {tensor: -power for tensor, power in other.powers.items()})

    def value(self, scales: Mapping[ir.Value, float]) -> float:
        """A tensor that has no scale yet counts as 1."""
        return self.factor * math.prod(scales.get(tensor, 1.0) ** power for tensor, power in self.powers.items())


def choose_scales(
    tensors: Iterable[ir.Value], known: Mapping[ir.Value, float], ratios: Sequence[Unit]
) -> dict[ir.Value, float]:
    """Scales that make each of the `ratios` 1, as far as they agree with one another and with the `known` scales."""
    scales = dict(known)
    ratios_of: dict[ir.Value, list[Unit]] = defaultdict(list)
    for ratio in ratios:
        for tensor in ratio.powers:
            ratios_of[tensor].append(ratio)

    def spread(starts: Iterable[ir.Value]) -> None:
        pending = deque(starts)
        while pending:
            for ratio in ratios_of[pending.popleft()]:
                unknown = [tensor for tensor in ratio.powers if tensor not in scales]
                if len(unknown) != 1:
                    continue
                scale = ratio.value(scales) ** (-1 / ratio.powers[unknown[0]])
                if _LEAST < scale < _MOST:
                    scales[unknown[0]] = scale
                    pending.append(unknown[0])

    spread(known)
    for tensor in tensors:
        if tensor not in scales:
            scales[tensor] = _USUAL_RANGE / 256 ** dtype_of(tensor).itemsize
            spread([tensor])
    return scales
