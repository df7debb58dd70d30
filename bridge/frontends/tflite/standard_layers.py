"""The float cells that ONNX's own RNN and LSTM can express, with their weights as those operators take them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bridge.frontends.tflite.cells import CELL, FORGET, INPUT, OUTPUT, Cell, LstmCell, Operand, RnnCell
from bridge.frontends.tflite.lowering import Lowering
from bridge.hub.values import FLOAT32, constant, dtype_of, shape_of, static_shape

_RNN_ACTIVATIONS = {"TANH": "Tanh", "RELU": "Relu"}
# From here on tanh is 1 in float32, so a clip changes the cell that is kept, and not the time step's own output.
_SATURATED = 9.1


@dataclass
class StandardLayer:
    """One direction of an ONNX RNN or LSTM."""

    kind: str
    weights: ir.Value
    recurrence: ir.Value
    biases: ir.Value
    peepholes: ir.Value | None = None
    activations: list[str] | None = None
    cell_clip: float = 0.0  # a layer that has one is right for one time step at a time only

    def run(
        self, b: Lowering, x: ir.Value, states: Sequence[ir.Value], *, reverse: bool = False
    ) -> tuple[ir.Value, list[ir.Value]]:
        """From [time, batch, depth], the outputs [time, 1, batch, width]. States are [1, batch, width]."""
        shape = static_shape(states[0])
        results = [(FLOAT32, (shape_of(x)[0], *shape)), *((FLOAT32, shape) for _ in states)]
        operands = [x, self.weights, self.recurrence, self.biases, None, *states, self.peepholes]
        direction = "reverse" if reverse else None
        attributes = {"hidden_size": shape[2], "direction": direction, "activations": self.activations}
        y, *following = b.node(self.kind, operands, results, attributes)
        if self.cell_clip:
            following[1] = b.op("Clip", following[1], -self.cell_clip, self.cell_clip)
        return y, following


def standard_layer(b: Lowering, cell: Cell) -> StandardLayer | None:
    """The cell as an ONNX operator, or None if there is none for it."""
    if b.semantics.dynamic_range:
        return None
    if isinstance(cell, RnnCell):
        return _rnn(b, cell)
    return _lstm(b, cell) if isinstance(cell, LstmCell) else None


def _rnn(b: Lowering, cell: RnnCell) -> StandardLayer | None:
    operands = cell.inputs[0], cell.recurrent, cell.bias
    if cell.activation not in _RNN_ACTIVATIONS or any(dtype_of(each) != FLOAT32 for each in operands):
        return None
    weights, recurrence = (b.with_rank(each, 3) for each in operands[:2])
    activations = [_RNN_ACTIVATIONS[cell.activation]]
    return StandardLayer("RNN", weights, recurrence, _biases(b, cell.bias), activations=activations)


def _lstm(b: Lowering, cell: LstmCell) -> StandardLayer | None:
    gates = cell.gates
    if cell.activation != "TANH" or gates.norms or gates.projection or 0 < cell.cell_clip < _SATURATED:
        return None
    operands = [*gates.inputs[0], *gates.recurrent, *gates.biases, *filter(None, gates.peepholes)]
    if any(dtype_of(each.value) != FLOAT32 for each in operands):
        return None
    absent = constant(np.zeros(cell.widths[1], FLOAT32))

    def in_onnx_order(parts: Sequence[Operand | None], count: int = 4) -> ir.Value:
        values = [absent if part is None else part.value for part in parts]
        # A missing input gate is 1 - forget, and 1 - sigmoid(x) is sigmoid(-x).
        first = values[INPUT] if len(values) == 4 else b.op("Neg", values[FORGET])
        return b.op("Concat", *[first, values[OUTPUT], values[FORGET], values[CELL]][:count], axis=0)

    return StandardLayer(
        "LSTM",
        b.with_rank(in_onnx_order(gates.inputs[0]), 3),
        b.with_rank(in_onnx_order(gates.recurrent), 3),
        _biases(b, in_onnx_order(gates.biases)),
        b.with_rank(in_onnx_order(gates.peepholes, 3), 2) if any(gates.peepholes) else None,
        cell_clip=cell.cell_clip if cell.cell_clip > 0 else 0.0,
    )


def _biases(b: Lowering, bias: ir.Value) -> ir.Value:
    """ONNX adds a second bias for the recurrence, which is zero here."""
    return b.with_rank(b.op("Concat", bias, np.zeros(static_shape(bias), FLOAT32), axis=0), 2)
