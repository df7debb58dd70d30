"""QDQ groups, which are float operators between DequantizeLinear and QuantizeLinear, and the table of their kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.quantized import Affine, affine_of
from bridge.hub.registry import Registry
from bridge.hub.requantize import centred, times
from bridge.hub.semantics import semantics_of
from bridge.hub.values import (
    attributes_of,
    clip_limits,
    data_of,
    dtype_of,
    input_at,
    inputs_of,
    is_float,
    origin_of,
    producer,
)

# A kernel takes a QdqGroup, and returns its quantized result, or None if it has no integer form for this group.
KERNELS = Registry("{kind} has no integer kernel")


@dataclass(frozen=True)
class Arithmetic:
    """What a target computes in."""

    has_64_bits: bool = False  # int64 and float64, which a few kernels need to be exact
    avoids_floats: bool = False  # an operator is better in integers even where that takes dozens of them
    has_floats: bool = True  # an NPU has none, so there an integer form is better even than an exact float one


class Quantized(NamedTuple):
    """Quantized values, with the scale and zero point that give them their real meaning."""

    value: ir.Value
    affine: Affine

    @property
    def scale(self) -> np.ndarray:
        return self.affine.scale

    @property
    def zero(self) -> int:
        return self.affine.zero


class QdqGroup(Builder):
    """One quantized operator in QDQ form, and a builder that emits in front of its QuantizeLinear, `end`."""

    def __init__(self, end: ir.Node, output: Affine, nodes: list[ir.Node], arithmetic: Arithmetic) -> None:
        assert isinstance(end.graph, ir.Graph)
        # A kernel leaves its sums enough bits, so no target need make them wrap around.
        semantics = replace(semantics_of(end), overflow="undefined")
        super().__init__(end.graph, origin_of(nodes[-1] if nodes else end), end, semantics)
        self.end, self.output, self.nodes = end, output, nodes
        self.arithmetic = arithmetic
        self.litert = semantics_of(end).kernel  # None if the source is QDQ itself
        self.bounds = -math.inf, math.inf  # of an activation after `nodes`
        self.steps = 0 if self.litert else 1  # quantization steps between the integer form and the source

    @property
    def kernel(self) -> str:
        if self.litert:
            return self.litert.name
        return self.nodes[-1].op_type if self.nodes else "QuantizeLinear"

    @property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.nodes[-1])

    def operand(self, index: int = 0) -> Quantized | None:
        """An operand of the first float operator, before it was dequantized."""
        node = producer(input_at(self.nodes[0] if self.nodes else self.end, index), "DequantizeLinear")
        affine = affine_of(node)
        return None if node is None or affine is None else Quantized(inputs_of(node)[0], affine)

    def per_tensor_operand(self, index: int = 0) -> Quantized | None:
        """An operand as most kernels take it. It and the result must be int8 or int16, each with one scale."""
        operand = self.operand(index)
        if operand is None or operand.affine.per_channel or self.output.per_channel:
            return None
        return operand if {operand.affine.dtype.name, self.output.dtype.name} <= {"int8", "int16"} else None

    def gain(self, *scales: npt.ArrayLike) -> np.ndarray:
        """The product of `scales` divided by the result's scale, in float64 as the kernels have it."""
        return np.asarray(math.prod(np.asarray(scale, np.float64) for scale in scales) / np.float64(self.output.scale))

    def centred(self, x: Quantized, shift: int = 0) -> ir.Value:
        return centred(self, x.value, x.zero, shift)

    def requantized(self, x: ir.Value, real: npt.ArrayLike, input_zp: int = 0) -> ir.Value:
        """`x * real` as the quantized values of the result. QuantizeLinear itself rounds only once."""
        if dtype_of(x) == np.int64 and not self.litert:  # its multiplier keeps only 15 bits
            self.steps = max(self.steps, math.ceil(reach_of(self.output) / 2**15))
        zeros = {"input_zp": input_zp, "output_zp": self.output.zero}
        return times(self, x, real, self.output.dtype, twice=bool(self.litert), **zeros)

    def clamped(self, y: ir.Value, low: float, high: float) -> ir.Value:
        if (low, high) == (-math.inf, math.inf):
            return y
        limits = self.output.nearest(low), self.output.nearest(high)
        return y if limits == self.output.limits else self.op("Clip", y, *limits)


def reach_of(affine: Affine) -> int:
    """How far a quantized value can be from the zero point."""
    return max(abs(limit - affine.zero) for limit in affine.limits)


def integer_kernel(*kinds: str, operands: int = 1) -> Callable[[Callable[..., ir.Value | None]], Any]:
    """Registers a kernel that takes the group and so many of its `per_tensor_operand`s."""

    def add(kernel: Callable[..., ir.Value | None]) -> Any:
        def run(b: QdqGroup) -> ir.Value | None:
            found = [b.per_tensor_operand(index) for index in range(operands)]
            if any(operand is None for operand in found):
                return None
            return kernel(b, *found)

        KERNELS.register(*kinds)(run)
        return kernel

    return add


def find_group(end: ir.Node, arithmetic: Arithmetic) -> QdqGroup | None:
    """The group that the QuantizeLinear `end` closes. One that only quantizes has no nodes."""
    if (output := affine_of(end)) is None:
        return None
    if semantics_of(end).kernel:
        return QdqGroup(end, output, _of_one_source(end), arithmetic)
    last = inputs_of(end)[0].producer()
    main, bounds = last, None
    if last is not None and not output.per_channel and not _reads_dequantized(last) and (bounds := clip_limits(last)):
        main = inputs_of(last)[0].producer()  # `last` is its activation
    if main is None or main.graph is not end.graph or not _reads_dequantized(main):
        return QdqGroup(end, output, [], arithmetic)
    group = QdqGroup(end, output, [main], arithmetic)
    group.bounds = bounds or group.bounds
    return group


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in inputs_of(node) if is_float(dtype_of(value)) and data_of(value) is None]


def _reads_dequantized(node: ir.Node) -> bool:
    return bool(_floats(node)) and all(producer(value, "DequantizeLinear") for value in _floats(node))


def _of_one_source(end: ir.Node) -> list[ir.Node]:
    """The chain of float nodes that the source operator became, first to last."""
    nodes, node = [], inputs_of(end)[0].producer()
    while node is not None and node.op_type != "DequantizeLinear" and origin_of(node) is origin_of(end):
        nodes.append(node)
        node = inputs_of(node)[0].producer()
    return nodes[::-1]
