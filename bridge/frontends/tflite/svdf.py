"""SVDF: each filter remembers its last responses, and weighs them by their age."""

import numpy as np
import onnx_ir as ir

from bridge.frontends.tensorflow.checks import require, require_alike, require_rank
from bridge.frontends.tflite import cells
from bridge.frontends.tflite.cells import Operand
from bridge.frontends.tflite.integer_cells import integer_product
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.operands import one_scale
from bridge.frontends.tflite.tensors import is_quantized
from bridge.hub.requantize import INT32, times
from bridge.hub.values import rank_of, shape_of, static_shape


@OPERATORS.register("SVDF")
def _svdf(b: Lowering, *values: ir.Value | None, rank: int, activation: str, asymmetric_inputs: bool) -> ir.Value:
    *given, bias, last = cells.listed_operands(b, values, 5)
    x, features, ages, state = cells.present([*given, last])
    require(rank_of(x.value) == rank_of(ages.value) == 2 and state.tensor.is_variable, "its operands do not fit it")
    filters, memory = static_shape(ages.value)
    require(rank > 0 and memory and filters and filters % rank == 0, f"its rank {rank} should divide its filters")
    cells.require_shapes([features], (filters, cells.depth_of(x.value)))
    cells.require_shapes([bias], (filters // rank,))
    require_rank(state.value, 2, "state")
    cells.require_shapes([state], (shape_of(x.value)[0] or static_shape(state.value)[0], filters * memory))

    if not is_quantized(x.tensor):
        weights = cells.joined(b, [features]).for_floats(b, asymmetric=asymmetric_inputs)
        history = _remember(b, state, cells.product(b, x.value, weights), filters, memory)
        return cells.curve(b, _weighed(b, history, cells.as_floats(b, ages), bias, rank), activation)

    source, kept = one_scale(x.tensor), one_scale(state.tensor)
    factor = np.float64(source.scale) * one_scale(features.tensor).scale / kept.scale
    newest = times(b, integer_product(b, x.value, source.zero, features.value), factor, kept.dtype)
    history = _remember(b, state, newest, filters, memory)
    total = _weighed(b, b.cast(history, INT32), b.cast(ages.value, INT32), bias, rank)
    result = one_scale(b.result)  # the kernel leaves the activation to this range
    factor = np.float64(kept.scale) * one_scale(ages.tensor).scale / result.scale
    return times(b, total, factor, result.dtype, output_zp=result.zero)


def _remember(b: Lowering, state: Operand, newest: ir.Value, filters: int, memory: int) -> ir.Value:
    """Drops each filter's oldest response for the newest. Returns the new state as [batch, filters, memory]."""
    require_alike(state.value, newest)
    older = b.op("Slice", b.reshape(state.value, [None, filters, memory]), [1], [memory], [2])
    history = b.op("Concat", older, b.reshape(newest, [*shape_of(older)[:2], 1]), axis=2)
    b.variables[state.tensor] = b.reshape(history, shape_of(state.value))
    return history


def _weighed(b: Lowering, history: ir.Value, ages: ir.Value, bias: Operand | None, rank: int) -> ir.Value:
    """Each unit adds up `rank` filters."""
    require_alike(history, ages, *([bias.value] if bias else []))
    filters, memory = static_shape(ages)
    terms = b.reshape(b.op("Mul", history, ages), [None, filters // rank, rank * memory])
    total = b.op("ReduceSum", terms, [2], keepdims=0)
    return b.op("Add", total, bias.value) if bias else total
