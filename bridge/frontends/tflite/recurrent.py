"""RNN and LSTM. Their state is the model's, and lives from one run to the next."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.loops import body_inputs, forms_of
from bridge.frontends.tensorflow import slicing
from bridge.frontends.tensorflow.checks import require, require_alike, require_floats, require_rank
from bridge.frontends.tflite.cells import Cell, Gates, LstmCell, Operand, RnnCell, depth_of, listed_operands, present
from bridge.frontends.tflite.integer_cells import IntegerLstmCell
from bridge.frontends.tflite.lowering import FLIPPED_STATE, OPERATORS, Lowering
from bridge.frontends.tflite.standard_layers import StandardLayer, standard_layer
from bridge.frontends.tflite.tensors import is_quantized
from bridge.hub.sizes import size_along
from bridge.hub.values import dtype_of, rank_of, shape_of, size_of, static_shape
from bridge.limits import MAX_TIME_STEPS


def _run(
    b: Lowering,
    cell: Cell,
    inputs: Sequence[Operand],
    states: Sequence[Operand],
    time: int | None,
    reverse: bool = False,
) -> ir.Value:
    """Runs the cell along the axis `time`, or just once, and stores the last states."""
    x = inputs[0].value
    require_rank(x, 2 if time is None else 3, "input")
    batch = size_of(states[0].value) // cell.widths[0]
    require(shape_of(x)[1 if time == 0 else 0] in (batch, None), f"its state is for a batch of {batch}")
    for state, width in zip(states, cell.widths, strict=True):
        require(state.tensor.is_variable and size_of(state.value) == batch * width, "its state does not fit it")
    values = [b.reshape(state.value, [batch, width]) for state, width in zip(states, cell.widths, strict=True)]
    layer = standard_layer(b, cell) if len(inputs) == 1 else None
    if layer is not None:
        y, values = _run_layer(b, layer, x, values, time, reverse)
    else:
        y, values = _run_cell(b, cell, inputs, values, time, reverse)
    for state, value in zip(states, values, strict=True):
        require_alike(state.value, value)
        b.variables[state.tensor] = b.reshape(value, shape_of(state.value))
    return y


def _run_layer(
    b: Lowering, layer: StandardLayer, x: ir.Value, states: list[ir.Value], time: int | None, reverse: bool
) -> tuple[ir.Value, list[ir.Value]]:
    """The outputs of all time steps and the last states, from ONNX's own RNN or LSTM."""
    require_floats(x, layer.weights, *states)
    require(depth_of(x) == shape_of(layer.weights)[2], "its weights do not fit its input")
    batch, width = static_shape(states[0])
    states = [b.reshape(state, [1, batch, width]) for state in states]

    def advance(b: Lowering, row: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        return layer.run(b, b.reshape(row, [1, batch, depth_of(x)]), states)[1]

    if time is None:
        states = advance(b, x, states)
        return b.reshape(states[0], [batch, width]), states
    order, length = [time, 1 - time, 2], shape_of(x)[time]
    sequence = b.reshape(b.transpose(x, order), [length, batch, depth_of(x)])
    # ONNX's LSTM cannot clip its cell between time steps, and no decomposition takes a sequence past the limit.
    if layer.cell_clip or (length or 0) > MAX_TIME_STEPS:
        y, states = _loop(b, advance, sequence, states, 0, reverse)
    else:
        y, states = layer.run(b, sequence, states, reverse=reverse)
    return b.transpose(b.op("Squeeze", y, [1]), order), states


def _run_cell(
    b: Lowering, cell: Cell, inputs: Sequence[Operand], states: list[ir.Value], time: int | None, reverse: bool
) -> tuple[ir.Value, list[ir.Value]]:
    """The outputs of all time steps and the last states, from a Loop over the cell's own operators."""
    batch, shape = shape_of(states[0])[0], shape_of(inputs[0].value)
    projected = cell.project(b, [b.reshape(each.value, [None, depth_of(each.value)]) for each in inputs])
    if time is None:
        states = cell.advance(b, b.reshape(projected, [batch, None]), states)
        return states[0], states
    if b.semantics.dynamic_range:
        b.allow(relative_once_rounded=FLIPPED_STATE)
    sizes = [shape[0], batch] if time == 0 else [batch, shape[1]]
    return _loop(b, cell.advance, b.reshape(projected, [*sizes, shape_of(projected)[1]]), states, time, reverse)


def _loop(
    b: Lowering,
    advance: Callable[[Lowering, ir.Value, Sequence[ir.Value]], list[ir.Value]],
    projected: ir.Value,
    states: list[ir.Value],
    time: int,
    reverse: bool,
) -> tuple[ir.Value, list[ir.Value]]:
    """`advance` makes the next states from one time step of `projected`. The first state is also the output."""
    if reverse:
        projected = slicing.reverse(b, projected, [time])
    forms = forms_of(states)
    index, repeats, *carried = body_inputs(forms)
    inner = b.scope([index, repeats, *carried], "step")
    following = advance(inner, inner.op("Gather", projected, index, axis=time), carried)
    body = inner.finish([repeats, *following, following[0]])
    stacked = dtype_of(states[0]), (shape_of(projected)[time], *shape_of(states[0]))
    count = size_along(b, projected, time)
    *states, y = b.node("Loop", [count, np.True_, *states], [*forms, stacked], {"body": body})
    if reverse:
        y = slicing.reverse(b, y, [0])
    return (y if time == 0 else b.transpose(y, [1, 0, 2])), states


def _time_axis(time_major: bool) -> int:
    return 0 if time_major else 1


def _both_ways(b: Lowering, results: list[ir.Value], merge: bool) -> list[ir.Value]:
    return [b.op("Concat", *results, axis=2)] if merge else results


def _side_inputs(first: Operand, extra: Operand | None, *, has_weights: bool) -> list[list[Operand]]:
    """The inputs of each direction. An auxiliary input without weights is the backward direction's only one."""
    return [present([first, extra])] * 2 if has_weights else [[first], [extra or first]]


@OPERATORS.register("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(
    b: Lowering, *values: ir.Value, activation: str, asymmetric_inputs: bool, time_major: bool | None = None
) -> ir.Value:
    x, weights, recurrent, bias, state = present(listed_operands(b, values, 5))
    cell = RnnCell(b, [weights], recurrent, bias, activation, asymmetric_inputs)
    return _run(b, cell, [x], [state], None if time_major is None else _time_axis(time_major))


@OPERATORS.register("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(
    b: Lowering,
    *values: ir.Value | None,
    time_major: bool,
    activation: str,
    merge_outputs: bool,
    asymmetric_inputs: bool,
) -> list[ir.Value]:
    """Its operands: the input, 4 for each direction, an auxiliary input, and each direction's weights for that."""
    given, results = listed_operands(b, values, 12), []
    for side, inputs in enumerate(_side_inputs(present(given[:1])[0], given[9], has_weights=any(given[10:]))):
        weights, recurrent, bias, state = present(given[1 + 4 * side : 5 + 4 * side])
        all_weights = present([weights, given[10 + side]][: len(inputs)])
        cell = RnnCell(b, all_weights, recurrent, bias, activation, asymmetric_inputs)
        results.append(_run(b, cell, inputs, [state], _time_axis(time_major), reverse=bool(side)))
    return _both_ways(b, results, merge_outputs)


@OPERATORS.register("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(
    b: Lowering,
    *values: ir.Value | None,
    activation: str,
    cell_clip: float,
    proj_clip: float,
    asymmetric_inputs: bool,
    kernel_type: str = "FULL",
    time_major: bool = True,
    diagonal_recurrent_tensors: bool = False,  # their shapes say it too
) -> ir.Value:
    """Its operands: the input, the 17 of `Gates`, 2 states, and 4 of layer norm."""
    if kernel_type != "FULL":
        raise UnsupportedError("it is the BASIC kernel of the TOCO converter; export the model with a newer one")
    given = listed_operands(b, values, 24)
    x, *states = present([given[0], *given[18:20]])
    gates = Gates.of(given[1:18], norms=given[20:], extra=[])
    cell: Cell
    if is_quantized(x.tensor):
        cell = IntegerLstmCell(b, gates, states, cell_clip, proj_clip)
    else:
        cell = LstmCell(b, gates, activation, cell_clip, proj_clip, asymmetric_inputs)
    return _run(b, cell, [x], states, _time_axis(time_major) if rank_of(x.value) == 3 else None)


@OPERATORS.register("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(
    b: Lowering,
    *values: ir.Value | None,
    activation: str,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
    asymmetric_inputs: bool,
) -> list[ir.Value]:
    """Its operands: the input, the 17 of `Gates` twice, 2 states twice, an auxiliary input, and 4 weights twice."""
    given, results = listed_operands(b, values, 48), []
    for side, inputs in enumerate(_side_inputs(present(given[:1])[0], given[39], has_weights=any(given[40:]))):
        gates = Gates.of(given[1 + 17 * side : 18 + 17 * side], [], given[40 + 4 * side : 44 + 4 * side])
        require(len(gates.inputs) == len(inputs), "both directions should have weights for its auxiliary input")
        cell = LstmCell(b, gates, activation, cell_clip, proj_clip, asymmetric_inputs)
        states = present(given[35 + 2 * side : 37 + 2 * side])
        results.append(_run(b, cell, inputs, states, _time_axis(time_major), reverse=bool(side)))
    return _both_ways(b, results, merge_outputs)
