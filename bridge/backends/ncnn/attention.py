"""`softmax(scale * queries @ keys + mask) @ values` as one SDPA layer. The layers made for its steps are pruned."""

import math

import onnx_ir as ir

from bridge.backends.ncnn.lowering import Lowering
from bridge.hub.values import data_of, either_order, inputs_of, perm_of, private_producer, rank_of, static_shape
from bridge.ncnn.graph import Blob
from bridge.ncnn.layers import is_in_release
from bridge.passes.fusions.matching import unscaled


def attention(b: Lowering, weights: ir.Value, values: ir.Value) -> Blob | None:
    """For the MatMul that is being lowered, if it ends that pattern."""
    if not is_in_release("SDPA", b.release):
        return None
    softmax, shape = private_producer(_unshaped(weights), "Softmax"), static_shape(weights)
    if softmax is None or (softmax.attributes.get_int("axis", -1) + 1) % rank_of(softmax.outputs[0]):
        return None
    scores = inputs_of(softmax)[0]
    masked = private_producer(scores, "Add")
    for product, mask in either_order(masked) if masked else [(scores, None)]:
        unmasked, scale = unscaled(product)
        matmul = private_producer(_unshaped(unmasked), "MatMul")
        if matmul is None or static_shape(product) != static_shape(scores) or _heads(scores) != _heads(weights):
            continue
        queries, keys = inputs_of(matmul)
        operands = queries, keys, values
        if all(rank_of(x) > 1 and data_of(x) is None and _heads(x)[0] == math.prod(shape[:-2]) for x in operands):
            return _layer(b, *operands, mask, scale, scores)
    return None


def _heads(x: ir.Value) -> tuple[int, ...]:
    """The shape with all batch axes as one: heads, rows and columns."""
    return math.prod(static_shape(x)[:-2]), *static_shape(x)[-2:]


def _unshaped(x: ir.Value) -> ir.Value:
    """Exporters move between [batch, heads] and one axis for both."""
    reshape = private_producer(x, "Reshape")
    return inputs_of(reshape)[0] if reshape is not None and _heads(inputs_of(reshape)[0]) == _heads(x) else x


def _layer(
    b: Lowering,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    mask: ir.Value | None,
    scale: float,
    scores: ir.Value,
) -> Blob | None:
    (queries, first), (keys, second) = unscaled(queries), unscaled(keys)
    scale *= first * second
    if _heads(scores) != (*_heads(queries)[:2], _heads(keys)[2]) or _heads(b.source.outputs[0])[0] != _heads(scores)[0]:
        return None  # the batch axes broadcast
    extra = []
    if mask is not None:
        # The layer divides the mask by its scale, which would turn the largest float into an infinity.
        queries, scale = queries if scale == 1 else b.op("Mul", queries, scale), 1.0
        is_shared = _heads(b.with_rank(mask, max(rank_of(mask), 2)))[0] == 1
        sizes = static_shape(scores)[-2:] if is_shared else static_shape(scores)
        mask = b.op("Expand", mask, list(sizes))
        extra = [b.blob(mask, sizes if is_shared else _heads(scores))]
    blobs = [b.blob(x, _heads(x)) for x in (queries, _turned(b, keys), values)]
    return b.layer("SDPA", blobs + extra, _heads(b.source.outputs[0]), attn_mask=len(extra), scale=float(scale))


def _turned(b: Lowering, keys: ir.Value) -> ir.Value:
    """With a key in each row. They mostly come from a Transpose, which then does both turns at once, or none."""
    keys = _unshaped(keys)
    turn = private_producer(keys, "Transpose")
    x, (*outer, rows, columns) = (inputs_of(turn)[0], perm_of(turn)) if turn else (keys, range(rank_of(keys)))
    return b.transpose(x, [*outer, columns, rows])
