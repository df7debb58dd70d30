"""Padding and cropping go into the convolution or pooling that follows."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import Rewrite
from bridge.hub.quantized import affine_of, dequantize
from bridge.hub.values import (
    LARGEST_FLOAT32,
    attributes_of,
    input_at,
    inputs_of,
    pads_of,
    producer,
    rank_of,
    scalar_of,
    shape_of,
    slices_of,
)


def _own_pads(node: ir.Node) -> np.ndarray | None:
    """Before and after each spatial axis, where nothing else decides where the windows lie."""
    given = attributes_of(node)
    if given.get("auto_pad", "NOTSET") != "NOTSET" or given.get("ceil_mode") or len(node.outputs) > 1:
        return None
    return np.reshape(given.get("pads") or [0] * 2 * (rank_of(node.outputs[0]) - 2), (2, -1))


def _with_pad(node: ir.Node, pad: ir.Node) -> dict[str, object] | None:
    """The attributes that add the amounts of `pad` to the node's own, if it can hold them."""
    own, amounts = _own_pads(node), pads_of(pad)
    if own is None or amounts is None or np.any(amounts[:2]) or np.min(amounts) < 0:
        return None
    pads = own + np.transpose(amounts[2:])
    if node.op_type != "Conv" and (pads >= node.attributes["kernel_shape"].as_ints()).any():
        return None
    if node.op_type != "AveragePool":
        return {"pads": pads.ravel().tolist()}
    if own.any() and not node.attributes.get_int("count_include_pad", 0):
        return None
    return {"pads": pads.ravel().tolist(), "count_include_pad": 1}


def _absorb_pad(b: Builder, node: ir.Node) -> ir.Value | None:
    """Moves a Pad into a convolution or a pooling. It may also pad with the zero point, before a DequantizeLinear.

    before  Conv(Pad(x, 1 on each side), w)
    after   Conv(x, w, pads=[1, 1, 1, 1])
    """
    dequantizer = producer(node.inputs[0], "DequantizeLinear")
    affine = affine_of(dequantizer)
    reader = dequantizer if dequantizer and affine and not affine.per_channel else node
    pad = producer(reader.inputs[0], "Pad")
    if pad is None or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    fill = scalar_of(filler) if (filler := input_at(pad, 2)) else 0
    if fill is None or (changes := _with_pad(node, pad)) is None:
        return None
    x = inputs_of(pad)[0]
    if affine is not None and reader is not node:
        if node.op_type == "MaxPool" or fill != affine.zero:
            return None
        return b.again(node, dequantize(Builder.at(node, reader), x, affine), **changes)
    is_neutral = fill <= -LARGEST_FLOAT32 if node.op_type == "MaxPool" else fill == 0
    return b.again(node, x, **changes) if is_neutral else None


def _drop_crop(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drops a Slice of the rows that no window reaches. Exporters add it, since TOSA's windows must fit exactly.

    before  MaxPool(x[:, :, 0:6, 0:6] of 7 by 7, kernel 2, stride 2)
    after   MaxPool(x, kernel 2, stride 2)
    """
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


REWRITES: dict[str, Sequence[Rewrite]] = dict.fromkeys(("AveragePool", "Conv", "MaxPool"), (_window,))
