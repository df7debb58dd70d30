"""One time step of an RNN or an LSTM in floats. The weights of all gates are joined into one product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow import slicing
from bridge.frontends.tensorflow.checks import require, require_floats
from bridge.frontends.tflite.lowering import Lowering
from bridge.frontends.tflite.operands import activated, one_scale
from bridge.frontends.tflite.tensors import is_quantized
from bridge.frontends.tflite.weights import Weights
from bridge.hub.quantized import Affine, dequantize
from bridge.hub.values import rank_of, shape_of, static_shape, static_sizes
from bridge.tflite.graph import Tensor

_NORM_EPSILON = 1e-8
# Places in a list of gates. All but the first count from the end, since the input gate may be missing.
INPUT, FORGET, CELL, OUTPUT = 0, -3, -2, -1


class Operand(NamedTuple):
    value: ir.Value
    tensor: Tensor


def listed_operands(b: Lowering, values: Sequence[ir.Value | None], count: int) -> list[Operand | None]:
    """All `count` of them, with None for those that the file leaves out."""
    require(len(values) <= count, f"it should have at most {count} operands")
    found = [Operand(value, b.tensor(index)) if value else None for index, value in enumerate(values)]
    return [*found, *[None] * (count - len(found))]


def present(given: Sequence[Operand | None]) -> list[Operand]:
    require(all(given), "it lacks an operand")
    return list(filter(None, given))


def depth_of(x: ir.Value) -> int:
    require(rank_of(x), "its input should have an axis")
    return static_sizes(shape_of(x)[-1:])[0]


class Cell(Protocol):
    widths: list[int]  # of its states

    def project(self, b: Lowering, rows: Sequence[ir.Value]) -> ir.Value:
        """What the inputs add to the gates, for all time steps at once."""

    def advance(self, b: Lowering, projected: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        """The new states, of which the first is the time step's output."""


def require_shapes(operands: Sequence[Operand | None], shape: tuple[int, ...]) -> None:
    for each in filter(None, operands):
        require(static_shape(each.value) == shape, f"its operand {each.tensor.name!r} should be {list(shape)}")


def joined(b: Lowering, parts: Sequence[Operand]) -> Weights:
    """One above the other. Each part's one scale becomes that of its rows."""
    value = b.op("Concat", *(part.value for part in parts), axis=0) if parts[1:] else parts[0].value
    if not any(is_quantized(part.tensor) for part in parts):
        return Weights(value, None)
    affines = [one_scale(part.tensor) for part in parts]
    scale = np.repeat([affine.scale for affine in affines], [static_shape(part.value)[0] for part in parts])
    return Weights(value, Affine(scale, np.zeros(scale.shape, affines[0].dtype)))


def as_floats(b: Lowering, operand: Operand) -> ir.Value:
    """Weights that a dynamic-range kernel dequantizes."""
    if not is_quantized(operand.tensor):
        return operand.value
    return dequantize(b, b.cast(operand.value, np.int8), Affine.of(float(one_scale(operand.tensor).scale), 0, np.int8))


def product(b: Lowering, x: ir.Value, weights: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    require_floats(x, weights, *([bias] if bias else []))
    require(shape_of(x)[1:] == shape_of(weights)[1:], "its weights do not fit its input")
    return b.op("Gemm", x, weights, bias, transB=1)


def curve(b: Lowering, x: ir.Value, activation: str) -> ir.Value:
    return b.op("Tanh", x) if activation == "TANH" else activated(b, x, activation)


def _limited(b: Lowering, x: ir.Value, limit: float) -> ir.Value:
    return b.op("Clip", x, -limit, limit) if limit > 0 else x


def _projected(b: Lowering, rows: Sequence[ir.Value], weights: Sequence[ir.Value], bias: ir.Value | None) -> ir.Value:
    first = product(b, rows[0], weights[0], bias)
    return b.op("Add", first, product(b, rows[1], weights[1])) if rows[1:] else first


class RnnCell:
    def __init__(
        self,
        b: Lowering,
        inputs: Sequence[Operand],
        recurrent: Operand,
        bias: Operand,
        activation: str,
        asymmetric: bool,
    ) -> None:
        self.widths = list(static_shape(bias.value))
        require(len(self.widths) == 1 and self.widths[0], "its bias should be a list that is not empty")
        units = self.widths[0]
        require_shapes([recurrent], (units, units))
        for weights in inputs:
            require_shapes([weights], (units, *static_shape(weights.value)[-1:]))
        *self.inputs, self.recurrent = (
            joined(b, [w]).for_floats(b, asymmetric=asymmetric) for w in (*inputs, recurrent)
        )
        self.bias, self.activation = bias.value, activation

    def project(self, b: Lowering, rows: Sequence[ir.Value]) -> ir.Value:
        return _projected(b, rows, self.inputs, self.bias)

    def advance(self, b: Lowering, projected: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        return [curve(b, b.op("Add", projected, product(b, states[0], self.recurrent)), self.activation)]


@dataclass
class Gates:
    """An LSTM's weights. The gates are input, forget, cell and output; without an input gate, the lists have three."""

    inputs: list[list[Operand]]  # for the input, and for an auxiliary one
    recurrent: list[Operand]
    peepholes: list[Operand | None]
    biases: list[Operand]
    norms: list[Operand]
    projection: Operand | None
    projection_bias: Operand | None

    @classmethod
    def of(
        cls, given: Sequence[Operand | None], norms: Sequence[Operand | None], extra: Sequence[Operand | None]
    ) -> "Gates":
        """Reads the 17 operands that all LSTMs list alike, and the four each of layer norm and an auxiliary input."""
        first = 1 if given[0] is None else 0

        def gates(operands: Sequence[Operand | None]) -> list[Operand]:
            found = list(filter(None, operands[first:]))
            require(len(found) == 4 - first, "it lacks the weights of a gate")
            return found

        return cls(
            inputs=[gates(given[:4]), gates(extra)] if any(extra) else [gates(given[:4])],
            recurrent=gates(given[4:8]),
            peepholes=[given[8], given[9], None, given[10]][first:],  # the cell gate has none
            biases=gates(given[11:15]),
            norms=gates(norms) if any(norms) else [],
            projection=given[15],
            projection_bias=given[16],
        )

    def widths(self) -> list[int]:
        """The widths of the output and the cell, with which all shapes must agree."""
        shape = static_shape(self.recurrent[0].value)
        if len(shape) == 1:
            raise UnsupportedError("its recurrent weights are diagonal; export them as matrices")
        require(len(shape) == 2 and min(shape) > 0, "its recurrent weights should be matrices")
        units, outputs = shape
        require_shapes(self.recurrent, shape)
        for weights in self.inputs:
            require_shapes(weights, (units, *static_shape(weights[0].value)[-1:]))
        require_shapes([*self.peepholes, *self.biases, *self.norms], (units,))
        require_shapes([self.projection], (outputs, units))
        require_shapes([self.projection_bias], (outputs,))
        require(self.projection or outputs == units, "without a projection, its output should be as wide as its cell")
        return [outputs, units]


class LstmCell:
    def __init__(
        self, b: Lowering, gates: Gates, activation: str, cell_clip: float, proj_clip: float, asymmetric: bool
    ) -> None:
        self.widths, self.gates = gates.widths(), gates
        self.activation, self.cell_clip, self.proj_clip = activation, cell_clip, proj_clip
        *self.inputs, self.recurrent = (
            joined(b, parts).for_floats(b, asymmetric=asymmetric) for parts in (*gates.inputs, gates.recurrent)
        )
        self.projection = gates.projection and joined(b, [gates.projection]).for_floats(b, asymmetric=asymmetric)
        self.peepholes = [each and as_floats(b, each) for each in gates.peepholes]

    def project(self, b: Lowering, rows: Sequence[ir.Value]) -> ir.Value:
        return _projected(b, rows, self.inputs, None if self.gates.norms else joined(b, self.gates.biases).value)

    def advance(self, b: Lowering, projected: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        output, cell = states
        sums = slicing.split(b, b.op("Add", projected, product(b, output, self.recurrent)), 1, len(self.peepholes))

        def gate(index: int, cell: ir.Value) -> ir.Value:
            x = sums[index]
            if peephole := self.peepholes[index]:
                x = b.op("Add", x, b.op("Mul", cell, peephole))
            if self.gates.norms:
                scale, bias = self.gates.norms[index].value, self.gates.biases[index].value
                x = b.op("LayerNormalization", x, scale, bias, epsilon=_NORM_EPSILON)
            return x

        forget = b.op("Sigmoid", gate(FORGET, cell))
        admit = b.op("Sigmoid", gate(INPUT, cell)) if len(sums) == 4 else b.op("Sub", 1, forget)
        added = b.op("Mul", admit, curve(b, gate(CELL, cell), self.activation))
        cell = _limited(b, b.op("Add", b.op("Mul", forget, cell), added), self.cell_clip)
        output = b.op("Mul", b.op("Sigmoid", gate(OUTPUT, cell)), curve(b, cell, self.activation))
        if self.projection:
            bias = self.gates.projection_bias
            output = _limited(b, product(b, output, self.projection, bias.value if bias else None), self.proj_clip)
        return [output, cell]
