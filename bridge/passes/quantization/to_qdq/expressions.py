"""An integer tensor as a real-valued expression of quantized tensors, which can be built from float operators.

An `Expression` is a weighted sum of operations, plus a constant. Either is built for a `unit`, the real value that the
integer 1 is to have. The unit is handed down to the operands, and ends in the scales of their DequantizeLinear nodes,
so that a weight costs no operator.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from bridge.hub.composites import resize
from bridge.hub.quantized import Affine, dequantize
from bridge.hub.values import (
    FLOAT32,
    attributes_of,
    constant,
    data_of,
    dtype_of,
    inputs_of,
    limits_of,
    rank_of,
    required_data,
    shape_of,
    static_shape,
)
from bridge.passes.quantization.to_qdq.scales import Unit
from bridge.passes.quantization.to_qdq.writer import ROUNDING, Writer


class Operation(Protocol):
    def unit(self, ratios: list[Unit]) -> Unit | None:
        """The unit at which it reads each tensor with that tensor's own scale; None if any unit will do.

        Whatever else those scales should satisfy is added to `ratios`.
        """

    def build(self, w: Writer, unit: float) -> ir.Value:
        """The float tensor that holds its integers times `unit`."""


@dataclass(frozen=True, eq=False)
class Term:
    weight: np.ndarray  # one number, or positive ones for each channel
    operation: Operation

    def build(self, w: Writer, unit: float) -> ir.Value:
        """Without the sign of the weight."""
        weight = np.abs(self.weight)
        if isinstance(self.operation, Convolution) and self.operation.absorbs(weight):
            return self.operation.build(w, weight * unit)
        largest = float(weight.max())
        value = self.operation.build(w, largest * unit)
        return w.op("Mul", value, constant(weight / largest, FLOAT32)) if weight.ndim else value

    @property
    def is_negative(self) -> bool:
        return bool(self.weight.flat[0] < 0)


@dataclass(frozen=True, eq=False)
class Expression:
    """Its arrays broadcast to the tensor, and are in units of the tensor's integers."""

    terms: tuple[Term, ...]
    addend: np.ndarray
    low: np.ndarray
    high: np.ndarray
    error: np.ndarray  # how far the float form may be from the integers, float noise relative to the value aside
    is_whole: bool = True  # nothing in it rounds
    strides: tuple[np.ndarray, ...] = ()  # what it moves by when an operand moves by 1; coarse ones land on ties
    size: int = 1  # how many operations it has, with those of its operands

    @classmethod
    def of(
        cls, operation: Operation, low: npt.ArrayLike, high: npt.ArrayLike, error: npt.ArrayLike = 0.0
    ) -> "Expression":
        one = np.array(1.0)
        low, high, error = (np.asarray(each, np.float64) for each in (low, high, error))
        return cls((Term(one, operation),), np.array(0.0), low, high, error, strides=(one,))

    @classmethod
    def of_numbers(cls, numbers: npt.ArrayLike) -> "Expression":
        numbers = np.asarray(numbers, np.float64)
        return cls((), numbers, numbers, numbers, np.array(0.0), size=0)

    @classmethod
    def of_tensor(cls, x: ir.Value, zero_point: int) -> "Expression":
        """`x - zero_point`."""
        if (data := data_of(x)) is not None:
            return cls.of_numbers(data.astype(np.float64) - zero_point)
        low, high = limits_of(dtype_of(x))
        return cls.of(Centred(x, zero_point), low - zero_point, high - zero_point)

    @property
    def span(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def has_addend(self) -> bool:
        """An array counts even if it is all zeros, since it may broadcast the result."""
        return bool(self.addend.ndim or self.addend)

    @property
    def only_term(self) -> Term | None:
        return self.terms[0] if len(self.terms) == 1 and not self.has_addend else None

    def times(self, factor: npt.ArrayLike) -> "Expression":
        factor = np.asarray(factor, np.float64)
        ends = self.low * factor, self.high * factor
        return replace(
            self,
            terms=tuple(Term(np.asarray(term.weight * factor), term.operation) for term in self.terms),
            addend=np.asarray(self.addend * factor) if self.has_addend else self.addend,
            low=np.minimum(*ends),
            high=np.maximum(*ends),
            error=self.error * np.abs(factor),
            strides=tuple(stride * factor for stride in self.strides),
        )

    def plus(self, other: "Expression") -> "Expression":
        return Expression(
            self.terms + other.terms,
            np.asarray(self.addend + other.addend),
            self.low + other.low,
            self.high + other.high,
            # The two may cancel, and leave their float noise.
            self.error + other.error + 2 * np.minimum(self.span, other.span) * ROUNDING,
            self.is_whole and other.is_whole,
            self.strides + other.strides,
            self.size + other.size,
        )

    def shifted(self, amount: float) -> "Expression":
        return self.plus(Expression.of_numbers(amount)) if amount else self

    def recentred(self) -> "Expression":
        """The same; but if it is a tensor plus a whole number, that number goes into the zero point."""
        if len(self.terms) != 1 or self.addend.ndim or self.terms[0].weight.ndim:
            return self
        weight, operation = self.terms[0].weight, self.terms[0].operation
        if not isinstance(operation, Centred):
            return self
        zero_point, (low, high) = float(operation.zero_point - self.addend / weight), limits_of(dtype_of(operation.x))
        if not (zero_point.is_integer() and low <= zero_point <= high):
            return self
        return replace(self, terms=(Term(weight, Centred(operation.x, int(zero_point))),), addend=np.array(0.0))

    def unit(self, ratios: list[Unit]) -> Unit | None:
        units = []
        for term in self.terms:
            if (unit := term.operation.unit(ratios)) is not None:
                units.append(unit / Unit(float(np.abs(term.weight).max())))
        return _common(units, ratios)

    def build(self, w: Writer, unit: float) -> ir.Value:
        if not self.terms:
            return constant(self.addend * unit, FLOAT32)
        total = None
        for term in self.terms:
            if not term.is_negative:
                total = term.build(w, unit) if total is None else w.op("Add", total, term.build(w, unit))
        if self.has_addend:
            addend = w.operand(self.addend, unit)
            total = addend if total is None else w.op("Add", total, addend)
        for term in self.terms:
            if term.is_negative:
                total = w.op("Neg", term.build(w, unit)) if total is None else w.op("Sub", total, term.build(w, unit))
        assert total is not None
        return total


def _common(units: list[Unit], ratios: list[Unit]) -> Unit | None:
    """The unit of operands that must have the same one."""
    ratios += [unit / units[0] for unit in units[1:]]
    return units[0] if units else None


@dataclass(frozen=True)
class Centred:
    """A quantized tensor less its zero point."""

    x: ir.Value
    zero_point: int

    def unit(self, ratios: list[Unit]) -> Unit:
        return Unit.of(self.x)

    def build(self, w: Writer, unit: float) -> ir.Value:
        return w.read(self.x, unit, self.zero_point)


@dataclass(frozen=True)
class Convolution:
    """An IntConv or IntConvTranspose with constant weights. Their scales absorb any unit, also one for each channel."""

    node: ir.Node
    bias: ir.Value | None

    @property
    def is_dense(self) -> bool:
        """Whether it is a matrix product: of images of one pixel, as TOSA writes a fully connected layer."""
        x, weights = inputs_of(self.node)[:2]
        sizes = (*shape_of(x)[2:], *shape_of(weights)[2:], *shape_of(self.node.outputs[0])[2:])
        given = attributes_of(self.node)
        is_plain = self.node.op_type == "IntConv" and given["group"] == 1 and not any(given["pads"])
        return is_plain and set(sizes) == {1} and None not in shape_of(x)

    def absorbs(self, weight: np.ndarray) -> bool:
        y = self.node.outputs[0]
        sizes = (1,) * (rank_of(y) - weight.ndim) + weight.shape
        return weight.size == 1 or weight.size == sizes[1] == shape_of(y)[1]

    def unit(self, ratios: list[Unit]) -> None:
        return None

    def build(self, w: Writer, unit: float | np.ndarray) -> ir.Value:
        x, weights = inputs_of(self.node)[:2]
        window = {name: value for name, value in attributes_of(self.node).items() if not name.endswith("_zp")}
        kind = self.node.op_type.removeprefix("Int")
        operands = self._operands(w, x, weights, np.asarray(unit))
        return w.node(kind, operands, [(FLOAT32, shape_of(self.node.outputs[0]))], window)[0]

    def build_dense(self, w: Writer, unit: np.ndarray) -> ir.Value:
        """As `build`, but the result is a matrix."""
        x, weights = (w.reshape(value, static_shape(value)[:2]) for value in inputs_of(self.node)[:2])
        return w.op("Gemm", *self._operands(w, x, weights, unit), transB=1)

    def _operands(self, w: Writer, x: ir.Value, weights: ir.Value, unit: np.ndarray) -> list[ir.Value]:
        w.stand_for(self.node)
        given, scale = attributes_of(self.node), np.float32(w.scales[inputs_of(self.node)[0]])
        weight_scale = np.asarray((unit.ravel() if unit.ndim else unit) / scale, np.float32)
        zero_points = np.full(weight_scale.shape, given["weight_zp"], dtype_of(weights))
        axis = 0 if self.node.op_type == "IntConv" else 1
        operands = [w.read(x, float(scale), given["input_zp"])]
        operands.append(dequantize(w, weights, Affine(weight_scale, zero_points, axis)))
        bias, bias_scale = self.bias, np.asarray(weight_scale * scale)
        if bias is not None and dtype_of(bias) == np.int32:
            operands.append(dequantize(w, bias, Affine(bias_scale, np.zeros(bias_scale.shape, np.int32))))
        elif bias is not None:  # ONNX cannot dequantize int64
            operands.append(constant(required_data(bias, "bias") * bias_scale.astype(np.float64), FLOAT32, bias.name))
        return operands


@dataclass(frozen=True)
class Product:
    node: ir.Node
    kind: str  # Mul or MatMul
    left: Expression
    right: Expression

    def unit(self, ratios: list[Unit]) -> Unit | None:
        left, right = self.left.unit(ratios), self.right.unit(ratios)
        return None if left is None or right is None else left * right

    def build(self, w: Writer, unit: float) -> ir.Value:
        if (own := self.left.unit([])) is not None:
            left_unit = own.value(w.scales)
        elif (own := self.right.unit([])) is not None:
            left_unit = unit / own.value(w.scales)
        else:
            left_unit = math.sqrt(unit)
        operands = [
            side.build(w, side_unit) if side.terms else w.operand(side.addend, side_unit)
            for side, side_unit in ((self.left, left_unit), (self.right, unit / left_unit))
        ]
        w.stand_for(self.node)
        return w.op(self.kind, *operands)


@dataclass(frozen=True)
class Total:
    """The sum along some axes, which stay. Over all of an image it is built as a mean, which runtimes fuse."""

    node: ir.Node
    operand: Expression
    axes: tuple[int, ...]
    count: int

    @property
    def _is_pool(self) -> bool:
        return self.axes == (2, 3) and rank_of(self.node.outputs[0]) == 4

    def unit(self, ratios: list[Unit]) -> Unit | None:
        unit = self.operand.unit(ratios)
        return unit / Unit(self.count) if unit is not None and self._is_pool else unit

    def build(self, w: Writer, unit: float) -> ir.Value:
        x = self.operand.build(w, unit * self.count if self._is_pool else unit)
        w.stand_for(self.node)
        return w.op("GlobalAveragePool", x) if self._is_pool else w.op("ReduceSum", x, list(self.axes))


@dataclass(frozen=True)
class Homogeneous:
    """An operator that commutes with a positive factor: one that selects or averages elements, or Abs."""

    node: ir.Node
    operands: dict[int, Expression]  # by position

    def unit(self, ratios: list[Unit]) -> Unit | None:
        units = [operand.unit(ratios) for operand in self.operands.values()]
        return _common([unit for unit in units if unit is not None], ratios)

    def build(self, w: Writer, unit: float) -> ir.Value:
        node, given = self.node, attributes_of(self.node)
        inputs = [self.operands[i].build(w, unit) if i in self.operands else x for i, x in enumerate(node.inputs)]
        x = inputs[0]
        assert x is not None
        w.stand_for(node)
        if node.op_type == "GridResize":
            mode = given.pop("mode")
            return resize.grid_resize(w, x, resize.grids_of(**given), mode)
        if node.op_type != "IntAveragePool":
            return w.in_type(node, inputs, FLOAT32)[0]
        if tuple(given["kernel_shape"]) == shape_of(x)[2:] and not any(given["pads"]):
            return w.op("GlobalAveragePool", x)
        return w.op("AveragePool", x, **{name: given[name] for name in ("kernel_shape", "strides", "pads")})
