"""The QDQ form of a quantized operator: DequantizeLinear, float operators, QuantizeLinear.

A source that computes in integers names its `IntegerKernel` in the semantics of the QuantizeLinear.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.fixed_point import round_away
from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.tensors import ErrorBound, quantize_array
from bridge.hub.values import FLOAT32, data_of, dtype_of, input_at, inputs_of, limits_of, rank_of, shape_of


@dataclass(frozen=True, eq=False)
class Affine:
    """A quantization: `real = (quantized - zero_point) * scale`. Both are scalars, or vectors along `axis`."""

    scale: np.ndarray  # float32
    zero_point: np.ndarray  # of the quantized values' type
    axis: int = 0

    @classmethod
    def of(cls, scale: float, zero_point: int, dtype: np.dtype | type) -> "Affine":
        return cls(np.asarray(scale, np.float32), np.asarray(zero_point, dtype))

    @property
    def dtype(self) -> np.dtype:
        return self.zero_point.dtype

    @property
    def per_channel(self) -> bool:
        return self.scale.ndim > 0

    @property
    def zero(self) -> int:
        return int(self.zero_point.flat[0])

    @property
    def limits(self) -> tuple[int, int]:
        return limits_of(self.dtype)

    def equals(self, other: "Affine") -> bool:
        same_numbers = np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)
        return same_numbers and self.dtype == other.dtype and (not self.per_channel or self.axis == other.axis)

    def nearest(self, real: float) -> int:
        """The quantized value nearest to `real`, with ties away from zero."""
        with np.errstate(over="ignore"):
            return int(np.clip(round_away(np.float32(real) / self.scale) + self.zero, *self.limits))

    def spread(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point as float32, shaped to broadcast over a tensor of this rank."""
        shape = [-1] + [1] * (rank - 1 - self.axis) if self.per_channel else []
        return self.scale.reshape(shape), self.zero_point.astype(np.float32).reshape(shape)

    def quantized(self, real: np.ndarray) -> np.ndarray:
        """The quantized values of `real` as QuantizeLinear gives them, with ties to even."""
        return quantize_array(real, *self.spread(real.ndim), self.dtype)

    def real(self, quantized: np.ndarray) -> np.ndarray:
        scale, zero_point = self.spread(quantized.ndim)
        return np.asarray((quantized.astype(np.float32) - zero_point) * scale)


def quantize(b: Builder, x: ir.Value, affine: Affine) -> ir.Value:
    return _convert(b, "QuantizeLinear", x, affine, affine.dtype)


def dequantize(b: Builder, x: ir.Value, affine: Affine) -> ir.Value:
    return _convert(b, "DequantizeLinear", x, affine, FLOAT32)


def _convert(b: Builder, kind: str, x: ir.Value, affine: Affine, to: np.dtype) -> ir.Value:
    attributes = {"axis": affine.axis} if affine.per_channel else {}
    return b.node(kind, [x, affine.scale, affine.zero_point], [(to, shape_of(x))], attributes)[0]


def affine_of(node: ir.Node | None) -> Affine | None:
    """The quantization of a QuantizeLinear or DequantizeLinear, if constant, unblocked, float32 and of whole bytes."""
    if node is None or node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    quantized = node.outputs[0] if node.op_type == "QuantizeLinear" else inputs_of(node)[0]
    scale, given = data_of(node.inputs[1]), input_at(node, 2)
    if scale is None or scale.dtype != FLOAT32 or dtype_of(quantized).kind not in "iu":
        return None
    zero_point = np.zeros(scale.shape, dtype_of(quantized)) if given is None else data_of(given)
    if zero_point is None or node.attributes.get_int("block_size"):
        return None
    if (scale < 0).any() or (node.op_type == "QuantizeLinear" and not scale.all()):
        return None
    if scale.size == 1:
        return Affine(scale.reshape(()), zero_point.reshape(()))
    return Affine(scale, zero_point, node.attributes.get_int("axis", 1) % rank_of(quantized))


def moved_positions(node: ir.Node) -> list[int]:
    """The operands of a selecting operator that hold its data, not indices or sizes."""
    if node.op_type in ("Clip", "Concat", "Max", "Min"):
        return [index for index, value in enumerate(node.inputs) if value is not None]
    return [0, 2] if node.op_type == "Pad" and input_at(node, 2) is not None else [0]


def bound_outputs(hub: Hub, *, with_states: bool = False) -> None:
    """Gives each output the error bound of the tensors that it only rearranges, since those nodes may be dropped.

    `with_states` does so for the new states too. No later call tightens theirs, so it is for a final form.
    """
    for index, port in enumerate(hub.outputs):
        bound = _selected_bound(hub.graph.outputs[index])
        hub.outputs[index] = port.with_bound(steps=bound.steps, relative=bound.relative)
    for index, value in enumerate(hub.graph.outputs[len(hub.outputs) :] if with_states else ()):
        hub.states[index] = replace(hub.states[index], bound=_selected_bound(value))


def _selected_bound(value: ir.Value) -> ErrorBound:
    """The widest bound of `value` and of the tensors that it is selected from."""
    bounds = []
    while (node := value.producer()) is not None:
        if (mark := mark_of(value)) is not None and mark.bound.is_approximate:
            bounds.append(mark.bound)
        if node.op_type not in kinds.SELECTING:
            break
        value = inputs_of(node)[0]
    if not bounds:
        return ErrorBound()
    return ErrorBound(max(x.steps for x in bounds), max(x.share for x in bounds), max(x.relative for x in bounds))
