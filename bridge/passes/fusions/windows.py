"""Padding and cropping go into the convolution or pooling that follows, and sums become means."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import Rule
from bridge.hub.quantized import affine_of, dequantize
from bridge.hub.values import (
    LARGEST_FLOAT32,
    attributes_of,
    axes_of,
    data_of,
    input_at,
    inputs_of,
    pads_of,
    private_producer,
    producer,
    rank_of,
    scalar_of,
    shape_of,
    slices_of,
)
from bridge.passes.fusions.matching import is_near, with_number


def _own_pads(node: ir.Node) -> np.ndarray | None:
    """Before and after each spatial axis, where nothing else decides where the windows lie."""
    given = attributes_of(node)
    if given.get("auto_pad", "NOTSET") != "NOTSET" or given.get("ceil_mode") or len(node.outputs) > 1:
        return None
    return np.reshape(given.get("pads") or [0] * 2 * (rank_of(node.outputs[0]) - 2), (2, -1))


def _absorb_pad(b: Builder, node: ir.Node) -> ir.Value | None:
    codes = producer(node.inputs[0], "DequantizeLinear")
    affine = affine_of(codes)
    reader = codes if codes and affine and not affine.per_channel else node
    pad, own = producer(reader.inputs[0], "Pad"), _own_pads(node)
    if pad is None or own is None or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    amounts, fill = pads_of(pad), scalar_of(filler) if (filler := input_at(pad, 2)) else 0
    if amounts is None or fill is None or np.any(amounts[:2]) or np.min(amounts) < 0:
        return None
    pads = own + np.transpose(amounts[2:])
    changes: dict[str, object] = {"pads": pads.ravel().tolist()}
    if node.op_type != "Conv" and (pads >= node.attributes["kernel_shape"].as_ints()).any():
        return None
    if node.op_type == "AveragePool":
        if own.any() and not node.attributes.get_int("count_include_pad", 0):
            return None
        changes["count_include_pad"] = 1
    if affine is not None and reader is not node:
        is_zero = node.op_type != "MaxPool" and fill == affine.zero
        return (
            b.again(node, dequantize(Builder.at(node, reader), inputs_of(pad)[0], affine), **changes)
            if is_zero
            else None
        )
    is_neutral = fill <= -LARGEST_FLOAT32 if node.op_type == "MaxPool" else fill == 0
    return b.again(node, inputs_of(pad)[0], **changes) if is_neutral else None


def _drop_crop(b: Builder, node: ir.Node) -> ir.Value | None:
    """TOSA wants the windows to fit exactly, so exporters cut off the rows that no window reaches."""
    crop, own = producer(node.inputs[0], "Slice"), _own_pads(node)
    if crop is None or own is None or (kept := slices_of(crop)) is None:
        return None
    x = inputs_of(crop)[0]
    cut = np.array([(size or 0) - len(indices) for size, indices in zip(shape_of(x), kept, strict=True)])
    if any(indices != range(len(indices)) for indices in kept) or cut[:2].any() or (cut[2:] * own[1]).any():
        return None
    result = b.again(node, x)
    return result if shape_of(result) == shape_of(node.outputs[0]) else None


def _window(b: Builder, node: ir.Node) -> ir.Value | None:
    if (result := _drop_crop(b, node)) is None:
        return _absorb_pad(b, node)
    made = result.producer()
    assert made is not None
    return _absorb_pad(b, made) or result


def _keeping(node: ir.Node | None) -> list[int] | None:
    return axes_of(node) if node is not None and attributes_of(node).get("keepdims", 1) else None


def _one_reduction(b: Builder, node: ir.Node) -> ir.Value | None:
    first = private_producer(node.inputs[0], node.op_type)
    if first is None or not (inner := _keeping(first)) or not (outer := _keeping(node)):
        return None
    return b.op(node.op_type, inputs_of(first)[0], sorted({*inner, *outer}))


def _mean(b: Builder, node: ir.Node) -> ir.Value | None:
    value, factor = with_number(node) or (None, 0)
    if (total := private_producer(value, "ReduceSum")) is None or not (axes := axes_of(total)):
        return None
    x = inputs_of(total)[0]
    count = math.prod(shape_of(x)[axis] or 0 for axis in axes)
    # Whole sums that are scaled and then rounded down must stay exact.
    if not is_near(factor * count, 1) or data_of(x) is not None or producer(x, "Floor", "Round"):
        return None
    return Builder.at(node, total).op("ReduceMean", *total.inputs, **attributes_of(total))


RULES: dict[str, Sequence[Rule]] = {
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), (_window,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), (_one_reduction,)),
    **dict.fromkeys(("Div", "Mul"), (_mean,)),
}
