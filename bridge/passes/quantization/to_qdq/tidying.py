"""Exact rewrites that bring the operators of a quantized layer together."""

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.scaling import rescale
from bridge.hub.editing import rewrite
from bridge.hub.model import Hub
from bridge.hub.shapes import inverse
from bridge.hub.values import (
    attributes_of,
    clip_limits,
    data_of,
    dtype_of,
    inputs_of,
    is_static,
    limits_of,
    perm_of,
    private_producer,
    rank_of,
    shape_of,
)
from bridge.passes.quantization.to_qdq.tensors import is_narrow, is_wide
from bridge.passes.simplify import moves_data, simplify


def tidy(hub: Hub) -> None:
    rewrite(hub.graph, {"Clip": [_idle_clip], "Rescale": [_rescale_before_moving]})
    simplify(hub)  # takes the marks back to the RESCALEs


def _idle_clip(b: Builder, node: ir.Node) -> ir.Value | None:
    """A ReLU whose zero point is the least value of the type leaves such a Clip."""
    x = inputs_of(node)[0]
    return x if is_narrow(x) and clip_limits(node) == limits_of(dtype_of(x)) else None


def _rescale_before_moving(b: Builder, node: ir.Node) -> ir.Value | None:
    """Turns `Rescale(Transpose(sums))` into `Transpose(Rescale(sums))`, and likewise for a Reshape."""
    x, *parameters = inputs_of(node)
    if not is_wide(x) or not is_narrow(node.outputs[0]) or any(data_of(each) is None for each in parameters):
        return None
    moves: list[ir.Node] = []
    while (move := private_producer(x, "Reshape", "Transpose")) is not None:
        before = inputs_of(move)[0]
        if move.op_type == "Transpose":
            if not _only_reshapes(move) and any(map(_only_reshapes, moves)):
                break  # the result's mark could not follow: it cannot say "reshaped and then transposed"
            order = inverse(perm_of(move))
            parameters = [b.transpose(b.with_rank(p, rank_of(x)), order) if rank_of(p) else p for p in parameters]
        elif _only_reshapes(move) and all(_fits_both(p, x, before) for p in parameters):
            parameters = [b.reshape(p, [-1]) if rank_of(p) else p for p in parameters]
        else:
            break
        moves.append(move)
        x = before
    if not moves:
        return None
    given = attributes_of(node)
    given["to"] = dtype_of(node.outputs[0])
    y = rescale(b, x, parameters[0], parameters[1], **given)
    for move in reversed(moves):
        y = b.reshape(y, shape_of(move.outputs[0])) if _only_reshapes(move) else b.transpose(y, perm_of(move))
    return y


def _only_reshapes(move: ir.Node) -> bool:
    """Whether the move has static shapes, and keeps the order of the elements."""
    x = inputs_of(move)[0]
    keeps_order = move.op_type == "Reshape" or not moves_data(shape_of(x), perm_of(move))
    return keeps_order and is_static(x) and is_static(move.outputs[0])


def _fits_both(parameter: ir.Value, x: ir.Value, reshaped: ir.Value) -> bool:
    """Whether it is one number, or lies along a last axis that the two share."""
    sizes = shape_of(parameter)
    return not sizes or (set(sizes[:-1]) <= {1} and shape_of(x)[-1:] == shape_of(reshaped)[-1:])
