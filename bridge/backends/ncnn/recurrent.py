"""RNN, GRU and LSTM in the one form that ncnn has. The others are unrolled before they get here."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.hub.values import (
    attributes_of,
    constant,
    data_of,
    has_known_dims,
    input_at,
    known_dims,
    listed_sizes,
    scalar_of,
)
from bridge.ncnn.graph import Blob
from bridge.ncnn.layers import Direction

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# ONNX's gates, in the order in which ncnn stores them.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 1, 3]}


def is_native(node: ir.Node) -> bool:
    """Whether ncnn's layer fits: one whole sequence, constant weights, the usual gates, and a GRU that resets last."""
    x, weights, recurrence, bias, lengths, _, _, peepholes = (input_at(node, index) for index in range(8))
    if x is None or not has_known_dims(x) or any(v and data_of(v) is None for v in (weights, recurrence, bias)):
        return False
    given, usual = attributes_of(node), _ACTIVATIONS[node.op_type]
    length, batch = known_dims(x)[:2]
    if given.get("layout"):
        length, batch = batch, length
    is_plain = [name.lower() for name in given.get("activations", usual)] in (usual, usual * 2)
    is_plain &= not (peepholes or given.get("clip") or given.get("input_forget"))
    is_plain &= node.op_type != "GRU" or bool(given.get("linear_before_reset"))
    return is_plain and batch == 1 and (lengths is None or listed_sizes(lengths) == [length])


def _biases(kind: str, both: np.ndarray) -> np.ndarray:
    """`both` is [directions, 2, gates, hidden]: those of the input, and those of the recurrence."""
    total = both.sum(1)[:, _GATES[kind]]
    return np.concatenate([total[:, :2], both[:, :, 2]], 1) if kind == "GRU" else total


@LAYERS.register(*_GATES)
def _recurrent(
    b: Lowering, x: ir.Value, *operands: ir.Value | None, direction: str = "forward", **checked: Any
) -> list[Blob | ir.Value]:
    assert is_native(b.source)
    kind, depth = b.source.op_type, known_dims(x)[2]
    weights, recurrence = (np.asarray(data_of(each)) for each in operands[:2])
    (sides, _, hidden), gates = recurrence.shape, _GATES[kind]
    bias, length = data_of(input_at(b.source, 3)), known_dims(x)[0] * known_dims(x)[1]
    both = np.zeros((sides, 2, len(gates), hidden)) if bias is None else bias.reshape(sides, 2, -1, hidden)

    starts = [input_at(b.source, 5 + index) for index in range(2 if kind == "LSTM" else 1)]
    has_state = len(b.source.outputs) > 1 or any(start and scalar_of(start) != 0 for start in starts)
    zeros = constant(np.zeros((sides, hidden), np.float32))
    states = [b.blob(start or zeros, (sides, hidden)) for start in starts if has_state]
    blobs = b.layer_with_results(
        kind,
        [b.blob(x, (length, depth)), *states],
        [(length, sides * hidden), *(state.shape for state in states)],
        num_output=hidden,
        weight_data_size=weights.size,
        direction=Direction[direction.upper()],
        weight_xc_data=weights.reshape(sides, len(gates), -1)[:, gates],
        bias_c_data=_biases(kind, both),
        weight_hc_data=recurrence.reshape(sides, len(gates), -1)[:, gates],
    )
    return list(blobs)
