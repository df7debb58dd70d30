"""What a graph states about its quantized tensors: which share a scale, and their zero points."""

from collections import defaultdict, deque
from collections.abc import Iterator

import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.model import Hub
from bridge.hub.quantized import affine_of, moved_positions
from bridge.hub.values import attributes_of, data_of, dtype_of, inputs_of, producer


def is_narrow(value: ir.Value) -> bool:
    """Whether it has a type of quantized values: integers of 8 or 16 bits."""
    return dtype_of(value).kind in "iu" and dtype_of(value).itemsize <= 2


def is_wide(value: ir.Value) -> bool:
    """Whether it has a type of accumulators: int32 or int64."""
    return dtype_of(value).kind == "i" and dtype_of(value).itemsize > 2


def moved_pairs(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The operand and the result of each operator that only selects quantized values."""
    for node in graph:
        if node.op_type in kinds.SELECTING and is_narrow(node.outputs[0]):
            for position in moved_positions(node):
                if (x := node.inputs[position]) is not None and data_of(x) is None:
                    yield x, node.outputs[0]


def stated_quantization(hub: Hub) -> dict[ir.Value, tuple[float, int]]:
    """The scales and zero points of the interface, and of the tensors that are quantized or dequantized already."""
    stated: dict[ir.Value, tuple[float, int]] = {}
    for ports, values in ((hub.inputs, hub.graph.inputs), (hub.outputs, hub.graph.outputs)):
        for port, value in zip(ports, values, strict=False):
            if port.quantization is not None and is_narrow(value) and dtype_of(value) == port.dtype:
                stated[value] = port.quantization
    for node in hub.graph:
        if (affine := affine_of(node)) is not None and not affine.per_channel and affine.scale > 0:
            value = node.outputs[0] if node.op_type == "QuantizeLinear" else inputs_of(node)[0]
            stated.setdefault(value, (float(affine.scale), affine.zero))
    return stated


def find_zero_points(hub: Hub) -> dict[ir.Value, int]:
    """The zero point of each tensor that has one in sight.

    A pool, a resize and a table state none, or an arbitrary one. Theirs is that of the operators around them.
    """
    zero_points = {value: zero_point for value, (_, zero_point) in stated_quantization(hub).items()}
    pairs = list(moved_pairs(hub.graph))
    for node in hub.graph:
        operands, y, given = inputs_of(node), node.outputs[0], attributes_of(node)
        if (node.op_type == "GridResize" and is_narrow(y)) or (
            node.op_type == "IntAveragePool" and given["input_zp"] == given["output_zp"]
        ):
            pairs.append((operands[0], y))
        elif node.op_type == "Rescale" and is_narrow(y):
            if (resize := producer(operands[0], "GridResize")) is not None and is_wide(operands[0]):
                pairs.append((inputs_of(resize)[0], y))
            else:
                zero_points.setdefault(y, given["output_zp"])
        if node.op_type in ("IntConv", "IntConvTranspose", "IntMatMul", "Rescale") and is_narrow(operands[0]):
            zero_points.setdefault(operands[0], given["input_zp"])
        if node.op_type == "IntMatMul":
            zero_points.setdefault(operands[1], given["weight_zp"])

    neighbours: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for x, y in pairs:
        if dtype_of(x) == dtype_of(y):
            neighbours[x].append(y)
            neighbours[y].append(x)
    pending = deque(zero_points)
    while pending:
        value = pending.popleft()
        for neighbour in neighbours[value]:
            if neighbour not in zero_points:
                zero_points[neighbour] = zero_points[value]
                pending.append(neighbour)
    return zero_points
