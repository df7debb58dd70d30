"""Non-maximum suppression."""

import numpy as np
import onnx_ir as ir

from bridge.frontends.loops import body_inputs, forms_of
from bridge.frontends.tensorflow.checks import integer, require, require_floats
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.hub.builder import Builder, Operand
from bridge.hub.values import constant, data_of, dtype_of, rank_of, required_data, shape_of

MOST_DETECTIONS = 1 << 20


def suppress(b: Builder, boxes: ir.Value, scores: ir.Value, *limits: Operand) -> ir.Value:
    """Rows of batch, class and box, for boxes [N, 4] and scores [classes, N]. `limits` are count, overlap and score."""
    operands = [b.op("Unsqueeze", boxes, [0]), b.op("Unsqueeze", scores, [0]), *limits]
    return b.node("NonMaxSuppression", operands, [(np.dtype(np.int64), (None, 3))], {})[0]


def column(b: Builder, x: ir.Value, index: int) -> ir.Value:
    return b.op("Gather", x, np.int64(index), axis=1)


def halves(b: Builder, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The first and the last two columns of [N, 4]."""
    return b.op("Slice", boxes, [0], [2], [1]), b.op("Slice", boxes, [2], [4], [1])


def filled(b: Builder, x: ir.Value, rows: ir.Value) -> ir.Value:
    """`x`, and then rows of 0 until there are so many."""
    missing, known = b.op("Sub", rows, b.op("Slice", b.shape(x), [0], [1])), data_of(rows)
    shape = (None if known is None else int(known[0]), *shape_of(x)[1:])
    operands = [x, b.op("Concat", [0], missing, axis=0), constant(0, dtype_of(x)), constant([0], np.int64)]
    return b.node("Pad", operands, [(dtype_of(x), shape)], {})[0]


@OPERATORS.register("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(
    b: Lowering,
    boxes: ir.Value,
    scores: ir.Value,
    count: ir.Value,
    overlap: ir.Value,
    threshold: ir.Value,
    sigma: ir.Value | None = None,
) -> list[ir.Value]:
    require_floats(boxes, scores, overlap, threshold)
    require(shape_of(boxes)[1:] == (4,) and rank_of(scores) == 1, "it takes boxes [N, 4] and scores [N]")
    require(data_of(count) is None or 0 <= integer(count, "count") <= MOST_DETECTIONS, "its count is out of range")
    count, overlap, threshold = (b.reshape(value, [1]) for value in (b.cast(count, np.int64), overlap, threshold))
    softness = 0.0 if sigma is None else float(required_data(b.reshape(sigma, []), "sigma"))
    known = data_of(overlap)
    require(softness >= 0 and (known is None or 0 <= known[0] <= 1), "its sigma or its threshold is out of range")
    if softness or known is None or known[0] == 0:
        picked, kept = _pick_one_by_one(b, boxes, scores, (count, overlap, threshold), softness)
    else:  # ONNX drops a box above the overlap, and LiteRT at it
        limits = count, np.nextafter(known, np.float32(0)), threshold
        picked = column(b, suppress(b, boxes, b.op("Unsqueeze", scores, [0]), *limits), 2)
        kept = b.op("Gather", scores, picked)
    results = [filled(b, b.cast(picked, np.int32), count)]
    if sigma is not None:  # V5
        results.append(filled(b, kept, count))
    return [*results, b.cast(b.op("Size", picked), np.int32)]


def _pick_one_by_one(
    b: Lowering, boxes: ir.Value, scores: ir.Value, limits: tuple[ir.Value, ir.Value, ir.Value], sigma: float
) -> list[ir.Value]:
    """The picks and their scores. With a `sigma`, each pick lowers the scores of the boxes that it overlaps."""
    count, overlap, threshold = limits
    first, second = halves(b, boxes)
    low, high = b.op("Min", first, second), b.op("Max", first, second)
    areas = _area(b, b.op("Sub", high, low))

    # The loop carries the scores, with minus infinity for a box that is picked or suppressed.
    dtype, inputs = dtype_of(scores), body_inputs(forms_of([scores]))
    inner, left = b.scope(inputs, "suppression"), inputs[2]
    best = inner.op("ArgMax", left, keepdims=0)
    own_low, own_high, own_area, score = (inner.op("Gather", value, best) for value in (low, high, areas, left))
    sides = inner.op("Sub", inner.op("Min", high, own_high), inner.op("Max", low, own_low))
    shared = _area(inner, inner.op("Relu", sides))
    meets = inner.op("Greater", shared, 0)
    union = inner.op("Sub", inner.op("Add", areas, own_area), shared)
    share = inner.op("Where", meets, inner.op("Div", shared, union), 0)
    lowered = left
    if sigma:
        lowered = inner.op("Mul", left, inner.op("Exp", inner.op("Mul", inner.op("Mul", share, -0.5 / sigma), share)))
    gone = inner.op("Or", inner.op("GreaterOrEqual", share, overlap), inner.op("LessOrEqual", left, threshold))
    following = inner.op("Where", gone, constant(-np.inf, dtype), lowered)
    following = inner.op("ScatterElements", following, inner.reshape(best, [1]), np.array([-np.inf], dtype))
    body = inner.finish([_any_above(inner, following, threshold), following, best, score])

    forms = [(dtype, shape_of(scores)), (np.dtype(np.int64), (None,)), (dtype, (None,))]
    return b.node("Loop", [b.reshape(count, []), _any_above(b, scores, threshold), scores], forms, {"body": body})[1:]


def _area(b: Builder, sides: ir.Value) -> ir.Value:
    return b.op("ReduceProd", sides, [-1], keepdims=0)


def _any_above(b: Builder, scores: ir.Value, threshold: ir.Value) -> ir.Value:
    return b.reshape(b.op("Greater", b.op("ReduceMax", scores), threshold), [])
