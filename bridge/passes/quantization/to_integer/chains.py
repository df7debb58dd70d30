"""Finds quantized operators that a quantizer has not wrapped one by one, for targets that avoid floats.

before   y = Quantize(Reshape(x * Sigmoid(x)))    where x = Dequantize(q)
after    y = Reshape(Table(q))
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace, walk
from bridge.hub.folding import fold
from bridge.hub.quantized import Affine, affine_of, dequantize, quantize
from bridge.hub.values import FLOAT32, attributes_of, data_of, dtype_of, inputs_of, producer, shape_of, sole_consumer
from bridge.passes.quantization.to_integer.tables import FUNCTIONS, every_value

# These move or pick the elements of their first operand, and add none.
_MOVES = kinds.SELECTING - {"Clip", "Concat", "Max", "Min", "Pad"}
# No rounding or comparison is among them: there, a function's last bit could decide an entry.
_ARITHMETIC = frozenset({"Add", "Clip", "Div", "Identity", "Max", "Min", "Mul", "Pow", "Reciprocal", "Sub"})


def tighten_groups(graph: ir.Graph) -> None:
    """Dequantizes after the operators that only move data, and quantizes before them."""
    for node in walk(graph):
        if node.op_type in _MOVES:
            _dequantize_after(node)
        elif node.op_type == "QuantizeLinear":
            _quantize_before(node)


def _per_tensor(node: ir.Node | None) -> Affine | None:
    affine = affine_of(node)
    return None if affine is None or affine.per_channel or affine.dtype.itemsize > 2 else affine


def _moved(move: ir.Node, quantized: ir.Value) -> list[ir.Value]:
    return Builder.at(move).in_type(move, [quantized, *move.inputs[1:]], dtype_of(quantized))


def _is_move(node: ir.Node) -> bool:
    return node.op_type in _MOVES and all(dtype_of(y) == FLOAT32 for y in node.outputs)  # a MaxPool may give indices


def _dequantize_after(move: ir.Node) -> None:
    source = producer(move.inputs[0], "DequantizeLinear")
    if source is None or (affine := _per_tensor(source)) is None or not _is_move(move):
        return
    readers = {reader.op_type for y in move.outputs for reader in y.consumers()}
    if readers - {"QuantizeLinear"}:  # otherwise it is a group already
        b = Builder.at(move, like=source)
        replace(move, [dequantize(b, y, affine) for y in _moved(move, inputs_of(source)[0])])


def _quantize_before(end: ir.Node) -> None:
    x, moves = inputs_of(end)[0], []
    while (move := x.producer()) is not None and len(move.outputs) == 1 and _is_move(move) and sole_consumer(x):
        moves.append(move)
        x = inputs_of(move)[0]
    if not moves or (affine := _per_tensor(end)) is None or producer(x, "DequantizeLinear") or x.producer() is None:
        return
    y = quantize(Builder.at(moves[-1], like=end), x, affine)
    for move in reversed(moves):
        (y,) = _moved(move, y)
    replace(end, [y])


class Chain(NamedTuple):
    """A float tensor in which each element is the same function of that element of a quantized tensor."""

    source: ir.Value
    results: np.ndarray  # for each value that `source` can hold, lowest first


def follow_chain(node: ir.Node, chains: dict[ir.Value, Chain]) -> None:
    """Adds the result of `node` to `chains`, if it starts or continues one."""
    if len(node.outputs) != 1 or dtype_of(y := node.outputs[0]) != FLOAT32:
        return
    x = next(iter(node.inputs), None)
    if node.op_type == "DequantizeLinear":
        if x is not None and data_of(x) is None and (affine := _per_tensor(node)) and affine.dtype.kind == "i":
            chains[y] = Chain(x, affine.real(every_value(affine.dtype)))
    elif node.op_type in kinds.REARRANGING - {"Identity"} and x in chains:
        chains[y] = Chain(_moved(node, chains[x].source)[0], chains[x].results)
    elif node.op_type in _ARITHMETIC or node.op_type in FUNCTIONS:
        sources = {chains[each].source for each in inputs_of(node) if each in chains}
        if len(sources) != 1 or shape_of(source := sources.pop()) != shape_of(y):
            return
        operands = [chains[each].results if each in chains else _number(each) for each in node.inputs]
        is_known = sum(each is not None for each in operands) == len(inputs_of(node))
        if is_known and (results := _evaluate(node, operands, len(every_value(dtype_of(source))))) is not None:
            chains[y] = Chain(source, results)


def _number(value: ir.Value | None) -> np.ndarray | None:
    """A constant of one element, which may be quantized."""
    data, source = data_of(value), producer(value, "DequantizeLinear")
    if source is not None and (affine := affine_of(source)) is not None:
        quantized = data_of(source.inputs[0])
        data = affine.real(quantized) if quantized is not None and quantized.size == 1 else None
    return data.reshape(()) if data is not None and data.size == 1 else None


def _evaluate(node: ir.Node, operands: Sequence[np.ndarray | None], count: int) -> np.ndarray | None:
    if node.op_type in _ARITHMETIC:
        return fold(node.op_type, operands, attributes_of(node), (FLOAT32, (count,)))
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[node.op_type](*operands, **attributes_of(node)), FLOAT32)
