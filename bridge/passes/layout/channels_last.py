"""Gives convolutions, pooling and resizing their channels last, and their weights TOSA's layout.

Each becomes a composite whose kind ends in `Last`, between Transposes that `choose_layouts` cancels. They must have the
plain form that `decompose.convolutions` and `decompose.pooling` leave.
"""

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import rewrite
from bridge.hub.model import Hub
from bridge.hub.values import attributes_of, dtype_of, input_at, inputs_of, is_static, rank_of, static_shape

_IN_THE_WEIGHTS = ("group", "kernel_shape")


def put_channels_last(hub: Hub) -> None:
    rewrites = dict.fromkeys(("AveragePool", "GridResize", "IntAveragePool", "MaxPool"), (_window,))
    rewrites |= dict.fromkeys(("Conv", "ConvTranspose", "IntConv", "IntConvTranspose"), (_convolution,))
    rewrite(hub.graph, rewrites)


def _is_static(node: ir.Node) -> bool:
    return all(map(is_static, (*inputs_of(node), *node.outputs)))


def _last(b: Builder, node: ir.Node, kind: str, others: list[ir.Value | None], attributes: dict) -> ir.Value:
    """The channels-last form of `node`, between its two Transposes. `others` are the operands after the image."""
    batch, channels, *sizes = static_shape(node.outputs[0])
    result = dtype_of(node.outputs[0]), (batch, *sizes, channels)
    operands = [b.channels_last(inputs_of(node)[0]), *others]
    return b.channels_first(b.composite(f"{kind.removeprefix('Int')}Last", operands, result, **attributes))


def _window(b: Builder, node: ir.Node) -> ir.Value | None:
    return _last(b, node, node.op_type, [], attributes_of(node)) if _is_static(node) else None


def _convolution(b: Builder, node: ir.Node) -> ir.Value | None:
    if not _is_static(node):
        return None
    kind, weight, group = node.op_type, inputs_of(node)[1], node.attributes.get_int("group", 1)
    attributes = {name: value for name, value in attributes_of(node).items() if name not in _IN_THE_WEIGHTS}
    if kind.endswith("Transpose"):
        weight = b.transpose(weight, [1, 2, 3, 0])  # [out, height, width, in]
        attributes.pop("dilations", None)
    else:
        attributes.setdefault("dilations", [1] * (rank_of(weight) - 2))
        if group > 1:
            kind, weight = "DepthwiseConv", b.reshape(weight, [group, -1, *static_shape(weight)[2:]])
            weight = b.transpose(weight, [2, 3, 0, 1])  # [height, width, in, multiplier]
        else:
            weight = b.channels_last(weight)
    return _last(b, node, kind, [weight, input_at(node, 2)], attributes)
