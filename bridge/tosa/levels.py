"""Level 8K: the sizes that every implementation of TOSA is expected to take."""

import math
from collections.abc import Iterator

import numpy as np

from bridge.tosa.graph import Block, DType, Graph, Operator
from bridge.tosa.shapes import window

_SLIDING = ("AVG_POOL2D", "CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "MAX_POOL2D")
HIGHEST_RANK, LONGEST_LIST = 6, 64
_LIMITS = {
    "rank": HIGHEST_RANK,
    "size in bytes": 2**31 - 1,
    "kernel": 8192,
    "stride": 8192,
    "padding": 8192,
    "scale": 256,
    "number of operands": LONGEST_LIST,
    "nesting": 6,
}


def beyond_8k(graph: Graph) -> str | None:
    """The first limit that a valid graph with static shapes exceeds."""
    pending: list[tuple[Block, int]] = [(graph.main, 0)]
    for block, depth in pending:
        for op in block.operators:
            for name, value in (*_measures(op), ("nesting", depth)):
                if value > _LIMITS[name]:
                    return f"{op} has a {name} of {value}, over {_LIMITS[name]}"
            pending += [(nested, depth + 1) for nested in op.blocks]
    return None


def _measures(op: Operator) -> Iterator[tuple[str, int]]:
    for tensor in (*op.inputs, *op.outputs):
        if tensor.dtype is not DType.SHAPE:
            yield "rank", len(tensor.shape)
            yield "size in bytes", math.prod(size or 1 for size in tensor.shape) * tensor.dtype.numpy.itemsize
    yield "number of operands", max(len(op.inputs), len(op.outputs))
    yield "stride", max(op.attributes.get("stride", [0]))
    yield "padding", max(op.attributes.get("pad", op.attributes.get("out_pad", [0])))
    yield from (("kernel", size) for size in _kernel(op))
    if op.kind == "RESIZE":
        for up, down in np.asarray(op.inputs[1].data).reshape(2, 2).tolist():
            yield "scale", up // down


def _kernel(op: Operator) -> list[int]:
    """The sizes that the level's MAX_KERNEL bounds."""
    if op.kind in _SLIDING:
        dilations = op.attributes.get("dilation", (1, 1))
        # The level counts size times dilation, which is a little more than the extent.
        return [(extent or 1) + dilation - 1 for (_, extent), dilation in zip(window(op), dilations, strict=True)]
    if op.kind == "TRANSPOSE_CONV2D":
        return [size or 1 for size in op.inputs[1].shape[1:3]]
    if op.kind in ("FFT2D", "RFFT2D"):
        return [size or 1 for size in op.inputs[0].shape[1:3]]
    return []
