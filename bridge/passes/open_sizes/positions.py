"""Open sizes that a model computes with, and the positions that count up to one."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import replace, rewrite
from bridge.hub.symbols import Size, least, most
from bridge.hub.values import (
    FLOAT32,
    dims_of,
    dtype_of,
    has_known_dims,
    inputs_of,
    is_float,
    is_symbolic_constant,
    listed_sizes,
    noted_entries,
    producer,
    shape_of,
    symbolic_constant,
)
from bridge.passes.open_sizes.counting import as_integers
from bridge.passes.open_sizes.resizing import resize_by_gathering

_SIZE_OPERANDS = {
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Split", "Tile", "Trilu"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (3,),
    "Slice": (1, 2),
}


def size_operands(node: ir.Node) -> Collection[int]:
    """The operands that say how large the result is, and are not computed with."""
    return _SIZE_OPERANDS.get(node.op_type, ())


def express_positions(graph: ir.Graph) -> None:
    """Makes floats of the integers that follow from open sizes, and casts them back within their known range."""
    rewrite(graph, {"Gather": [_as_slice], "Resize": [resize_by_gathering]})
    for node in graph:
        for index, operand in enumerate(node.inputs):
            if operand is not None and is_symbolic_constant(operand) and index not in size_operands(node):
                node.replace_input_with(index, _as_data(Builder.at(node), operand))
        if node.op_type == "Range" and (counted := _float_range(Builder.at(node), node)) is not None:
            replace(node, [counted])


def counted_rows(node: ir.Node) -> tuple[Size, Size, int] | None:
    """Of a Gather of `range(start, stop)` along a static axis: the start, the stop and the size of that axis."""
    if node.op_type != "Gather":
        return None
    table, indices = inputs_of(node)
    while (move := producer(indices, "Identity", *kinds.RESHAPES)) is not None:
        indices = inputs_of(move)[0]
    rows, counter = shape_of(table)[node.attributes.get_int("axis", 0)], producer(indices, "Range")
    match [listed_sizes(x) for x in counter.inputs] if counter else []:
        case [[start], [stop], [1]] if rows is not None and least(start) >= 0:
            return start, stop, rows
    return None


def _as_slice(b: Builder, node: ir.Node) -> ir.Value | None:
    """Reads learned positions without counting them.

    before  Gather(table, Range(0, time, 1))
    after   table[0:time]
    """
    if (counted := counted_rows(node)) is None or most(counted[1]) > counted[2] or not has_known_dims(node.outputs[0]):
        return None
    rows = b.op("Slice", node.inputs[0], [counted[0]], [counted[1]], [node.attributes.get_int("axis", 0)])
    return b.reshape(rows, dims_of(node.outputs[0]))


def _as_data(b: Builder, sizes: ir.Value) -> ir.Value:
    entries = noted_entries(sizes)
    assert entries is not None
    if is_float(dtype_of(sizes)):
        return b.cast(symbolic_constant(entries, FLOAT32), dtype_of(sizes))
    return as_integers(b, symbolic_constant(entries, FLOAT32), list(entries.flat), dtype_of(sizes))


def _float_range(b: Builder, node: ir.Node) -> ir.Value | None:
    match [listed_sizes(x) for x in node.inputs]:
        case [[start], [stop], [int(step)]] if any(map(is_symbolic_constant, node.inputs)):
            floats = b.op("Range", symbolic_constant(start, FLOAT32), stop, np.float32(step))
            dtype = dtype_of(node.outputs[0])
            return b.cast(floats, dtype) if is_float(dtype) else as_integers(b, floats, [start, stop], dtype)
    return None
