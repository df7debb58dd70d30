"""One step of the int8 LSTM, whose gates and cell have 16 bits. QDQ cannot say that, so it is integer in every mode."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow import slicing
from bridge.frontends.tensorflow.checks import require
from bridge.frontends.tflite.cells import CELL, FORGET, INPUT, OUTPUT, Gates, Operand, joined
from bridge.frontends.tflite.lowering import Lowering
from bridge.frontends.tflite.operands import one_scale
from bridge.hub import fixed_point
from bridge.hub.composites.linear import int_matmul
from bridge.hub.composites.scaling import rescale
from bridge.hub.requantize import INT32, pick, times
from bridge.hub.values import constant, dtype_of

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_GATE_SCALE = np.float32(2**-12)  # before the gate's curve; after it, 2**-15


def integer_product(b: Lowering, x: ir.Value, zero: int, weights: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    fits = dtype_of(x) == dtype_of(weights) == _INT8 and (bias is None or dtype_of(bias) == INT32)
    require(fits, "it should have int8 data and weights, and int32 biases")
    total = int_matmul(b, x, b.transpose(weights, [1, 0]), input_zp=zero, weight_zp=0)
    return b.op("Add", total, bias) if bias else total


def _saturated(b: Lowering, x: ir.Value) -> ir.Value:
    return b.op("Clip", x, -(2**15), 2**15 - 1)


def _halved(b: Lowering, x: ir.Value, count: int) -> ir.Value:
    """With ties away from zero, for `x` below 2^30: the 1 that is added moves no other value across a half."""
    return rescale(b, x, np.int32(2**30 + 1), np.int8(30 + count), INT32)


class IntegerLstmCell:
    def __init__(
        self, b: Lowering, gates: Gates, states: Sequence[Operand], cell_clip: float, proj_clip: float
    ) -> None:
        if len(b.operator.intermediates) != 5 or gates.norms or gates.inputs[1:]:
            raise UnsupportedError(
                "only the int8 LSTM with a 16-bit cell and no layer norm is handled; export it in float"
            )
        self.widths, self.gates = gates.widths(), gates
        self.input, self.hidden = one_scale(b.tensor(0)), one_scale(b.operator.intermediates[4])
        self.output, cell = (one_scale(state.tensor) for state in states)
        self.power = round(math.log2(cell.scale))
        fits = (self.output.dtype, cell.dtype) == (_INT8, _INT16) and abs(math.log2(cell.scale) - self.power) < 1e-3
        require(fits and -15 <= self.power <= -9, "its cell should be int16, with a scale of 2^-15 to 2^-9")
        self.cell_limit = int(min(np.float32(max(cell_clip, 0)) / cell.scale, 2**15 - 1))
        self.output_limit = int(min(np.float32(max(proj_clip, 0)) / one_scale(b.result).scale, 127))
        self.inputs, self.recurrent = joined(b, gates.inputs[0]), joined(b, gates.recurrent)
        if any(gates.peepholes):
            # LiteRT's vector code rounds a peephole's ties in another way than its plain code, and a flip is fed back.
            b.allow(steps=8, share=0.25)
        require(self.inputs.affine and self.recurrent.affine, "its weights should be quantized")

    def project(self, b: Lowering, rows: Sequence[ir.Value]) -> ir.Value:
        assert self.inputs.affine is not None
        total = integer_product(b, rows[0], self.input.zero, self.inputs.value, joined(b, self.gates.biases).value)
        return _saturated(b, times(b, total, self.inputs.affine.scale * self.input.scale / _GATE_SCALE))

    def advance(self, b: Lowering, projected: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        assert self.recurrent.affine is not None
        output, cell = states[0], b.cast(states[1], INT32)
        total = integer_product(b, output, self.output.zero, self.recurrent.value)
        total = times(b, total, self.recurrent.affine.scale * self.output.scale / _GATE_SCALE)
        sums = slicing.split(b, _saturated(b, b.op("Add", projected, total)), 1, len(self.gates.peepholes))

        def gate(index: int, cell: ir.Value) -> ir.Value:
            if (peephole := self.gates.peepholes[index]) is None:
                return sums[index]
            factor = np.float32(2.0**self.power * one_scale(peephole.tensor).scale / _GATE_SCALE)
            seen = times(b, b.op("Mul", cell, b.cast(peephole.value, INT32)), factor)
            return _saturated(b, b.op("Add", sums[index], seen))

        forget = _curve(b, "logistic", gate(FORGET, cell))
        admit = _curve(b, "logistic", gate(INPUT, cell)) if len(sums) == 4 else b.op("Sub", 2**15 - 1, forget)
        added = _halved(b, b.op("Mul", admit, _curve(b, "tanh", gate(CELL, cell))), 30 + self.power)
        cell = b.op("Add", _halved(b, b.op("Mul", forget, cell), 15), added)
        cell = b.op("Clip", cell, -self.cell_limit, self.cell_limit) if self.cell_limit else _saturated(b, cell)
        shown = b.op("Mul", _curve(b, "logistic", gate(OUTPUT, cell)), _curve(b, "tanh", cell, 15 + self.power))
        return [self._output(b, shown), b.cast(cell, _INT16)]

    def _output(self, b: Lowering, shown: ir.Value) -> ir.Value:
        factor, projection = np.float32(2.0**-30 / float(self.hidden.scale)), self.gates.projection
        if projection is None:
            return times(b, shown, factor, _INT8, output_zp=self.hidden.zero)
        if self.hidden.zero:
            raise UnsupportedError("LiteRT's kernels disagree on a projection of values with a zero point; use float")
        bias = self.gates.projection_bias
        total = integer_product(b, times(b, shown, factor, _INT8), 0, projection.value, bias.value if bias else None)
        factor = one_scale(projection.tensor).scale * self.hidden.scale / self.output.scale
        output = times(b, total, factor, _INT8, output_zp=self.output.zero)
        return b.op("Clip", output, -self.output_limit, self.output_limit) if self.output_limit else output


def _curve(b: Lowering, name: str, x: ir.Value, whole: int = 3) -> ir.Value:
    """An activation of 16-bit values with `whole` integer bits. All layers share one table for each."""
    if (name, whole) not in b.context.tables:
        entries = getattr(fixed_point, name)(np.arange(-(2**15), 2**15), whole, 16)
        b.context.tables[name, whole] = constant(entries, _INT16, name)
    return b.cast(pick(b, b.context.tables[name, whole], b.offset(x, 2**15)), INT32)
