"""Tensors that a loop reads or writes a row at a time. Once the row is a constant, Slice and Concat do that."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import replace
from bridge.hub.values import data_of, inputs_of, is_static, shape_of, static_shape


def read_row(b: Builder, operands: Sequence[ir.Value | None], axis: int) -> ir.Value | None:
    """A Gather as a Slice. None unless its index is one constant inside a static axis."""
    x, index = operands[0], data_of(operands[1])
    if x is None or index is None or index.ndim:
        return None
    size = shape_of(x)[axis]
    if size is None or not -size <= index < size:
        return None
    row = int(index) % size
    return b.op("Squeeze", b.op("Slice", x, [row], [row + 1], [axis]), [axis])


def written_row(node: ir.Node) -> int | None:
    """The row that a ScatterND overwrites. None unless that is all it does, and the row is a constant."""
    if node.op_type != "ScatterND" or node.attributes.get_string("reduction", "none") != "none":
        return None
    x, index = inputs_of(node)[0], data_of(node.inputs[1])
    if index is None or index.shape != (1, 1) or not is_static(x):
        return None
    size = static_shape(x)[0]
    return int(index.item()) % size if -size <= index.item() < size else None


def join_rows(writes: Sequence[ir.Node]) -> None:
    """Turns each chain of row writes into one Concat. The last goes first, which removes those before it."""
    for last in reversed(writes):
        if last.graph is None:
            continue
        rows: dict[int, ir.Value] = {}
        base = last.outputs[0]
        while (write := base.producer()) is not None and (row := written_row(write)) is not None:
            base, _, update = inputs_of(write)
            rows.setdefault(row, update)
            if len(base.uses()) > 1:  # it stays for its other readers; going past it would take quadratic time
                break
        b, parts = Builder.at(last), []
        edges = [-1, *sorted(rows), static_shape(base)[0]]
        for previous, row in itertools.pairwise(edges):
            if row > previous + 1:
                parts.append(b.op("Slice", base, [previous + 1], [row], [0]))
            if row in rows:
                parts.append(rows[row])
        replace(last, [b.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]])
