"""Weights that were rounded to half precision: how to tell them, and how far they move a layer."""

import numpy as np

from bridge.hub import kinds
from bridge.hub.editing import walk
from bridge.hub.model import Hub
from bridge.hub.values import FLOAT32, data_of, inputs_of

WEIGHTED = kinds.CONVOLUTIONS | {"GRU", "Gemm", "LSTM", "MatMul", "RNN"}
# Of a channel's largest result. Each weight moves by at most 2**-11 of itself; sums that cancel magnify that.
LAYER_ERROR = 5e-3
_FEWEST_WEIGHTS = 32  # fewer may fit half precision by chance


def has_half_weights(hub: Hub) -> bool:
    """Whether the float32 weights of some layer fit half precision exactly, and need its last bit."""
    operands = (x for node in walk(hub.graph) if node.op_type in WEIGHTED for x in inputs_of(node))
    arrays = (data for x in operands if (data := data_of(x)) is not None and data.dtype == FLOAT32)
    return any(_is_rounded(np.array(data.flat[:1024])) for data in arrays if data.size >= _FEWEST_WEIGHTS)


def _is_rounded(weights: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        halves = weights.astype(np.float16)
    fractions = halves[halves != np.rint(halves)]
    return np.array_equal(halves, weights) and bool((fractions.view(np.uint16) & 1).any())
