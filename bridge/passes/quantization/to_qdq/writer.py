"""Builds the parts that QDQ groups share: dequantized tensors and constants, and the marks of their results."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import replace
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.quantized import Affine, dequantize
from bridge.hub.semantics import semantics_of
from bridge.hub.tensors import ErrorBound
from bridge.hub.values import FLOAT32, clip_limits, constant, dtype_of, limits_of, origin_of, sole_consumer

# The relative error of an operand in float32: of its scale, its product with that, and an operator or two.
ROUNDING = 2.0**-21

Dequantized = dict[tuple[ir.Value, float, int], ir.Value]


class Writer(Builder):
    """Builds one QDQ group, in front of the node whose result it replaces."""

    def __init__(self, end: ir.Node, scales: Mapping[ir.Value, float], dequantized: Dequantized) -> None:
        assert isinstance(end.graph, ir.Graph)
        super().__init__(end.graph, origin_of(end), end, semantics_of(end))
        self.scales = scales
        self._dequantized = dequantized  # shared by all groups
        self._constant_type = np.dtype(np.uint8 if dtype_of(end.outputs[0]) == np.uint8 else np.int8)

    def read(self, x: ir.Value, scale: float, zero_point: int) -> ir.Value:
        """`(x - zero_point) * scale`. A scale that is the tensor's own but for float noise becomes just that."""
        own = self.scales.get(x, scale)
        key = x, float(np.float32(own if abs(scale / own - 1) < ROUNDING / 2 else scale)), zero_point
        if key not in self._dequantized:
            b = Builder.after(x, self.origin, self.graph, self.semantics)
            self._dequantized[key] = dequantize(b, x, Affine.of(key[1], zero_point, dtype_of(x)))
        return self._dequantized[key]

    def operand(self, numbers: np.ndarray, unit: float) -> ir.Value:
        """The constant `numbers * unit`; dequantized if 8 bits hold it, since only then do runtimes fuse its reader."""
        if (step := _step_of(numbers)) is None:
            return constant(numbers * unit, FLOAT32)
        counts, (low, high) = np.rint(numbers / step), limits_of(self._constant_type)
        least, most = min(int(counts.min()), 0), max(int(counts.max()), 0)
        zero_point = 0 if low <= least and most <= high else low - least
        affine = Affine.of(step * unit, zero_point, self._constant_type)
        return dequantize(self, constant(counts + zero_point, self._constant_type), affine)


def _step_of(numbers: np.ndarray) -> float | None:
    """A step of which all the numbers are multiples, and 0 with them within 255 steps."""
    least, most = numbers.min(initial=0), numbers.max(initial=0)
    if most - least <= 255 and (numbers == np.rint(numbers)).all():
        return 1.0
    distinct, largest = np.unique(numbers), max(-least, most)
    if distinct.size > 256:
        return None
    steps = largest / np.arange(1, 256).reshape(-1, 1)
    is_near = np.abs(distinct - np.rint(distinct / steps) * steps) <= largest * ROUNDING / 2
    fitting = steps[is_near.all(1, keepdims=True) & (np.rint(most / steps) - np.rint(least / steps) <= 255)]
    return float(fitting[0]) if fitting.size else None


def substitute(node: ir.Node, result: ir.Value, bound: ErrorBound) -> None:
    """Puts `result` in the place of the node's, and declares on its mark how far the two may be apart.

    Where a Clip follows, its mark takes the bound, so that a later pass may merge the two clamps.
    """
    y = node.outputs[0]
    clip = sole_consumer(y, "Clip")
    if bound.is_approximate and clip is not None and clip_limits(clip) and mark_of(clip.outputs[0]):
        set_mark(y, None)
        y = clip.outputs[0]
    if bound.is_approximate and (mark := mark_of(y)) is not None:
        set_mark(y, mark.with_bound(steps=bound.steps, share=bound.share))
    replace(node, [result])
