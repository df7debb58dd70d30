"""Removes operators that do nothing, and merges runs of Casts, Reshapes and Transposes."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import Rewrite, graphs, replace, rewrite, walk
from bridge.hub.marks import mark_of, outranks, set_mark
from bridge.hub.model import Hub
from bridge.hub.shapes import Shape, inverse
from bridge.hub.symbols import Dims
from bridge.hub.values import (
    attributes_of,
    axes_of,
    dims_of,
    dtype_of,
    has_known_dims,
    inputs_of,
    is_static,
    pads_of,
    perm_of,
    private_producer,
    producer,
    scalar_of,
    shape_of,
    slices_of,
)


def simplify(hub: Hub) -> None:
    """Applies each rewrite of `_REWRITES` once to every node, and computes equal rearrangements only once."""
    _lift_marks(hub.graph)
    rewrite(hub.graph, _REWRITES)
    for graph in graphs(hub.graph):
        _share_repeats(graph)


def reshape_for_transpose(hub: Hub) -> None:
    """Turns each Transpose that moves no data, such as one of [1, 1, 8] to [1, 8, 1], into a Reshape."""
    rewrite(hub.graph, {"Transpose": [_as_reshape]})
    simplify(hub)
    rewrite(hub.graph, {"Reshape": [_reduce_without_keeping]})


def moves_data(shape: Shape, perm: Sequence[int]) -> bool:
    """Whether this Transpose changes the order of the elements, and not only that of axes of size 1."""
    long_axes = [axis for axis in perm if shape[axis] != 1]
    return long_axes != sorted(long_axes)


def _lift_marks(graph: ir.Graph) -> None:
    """A mark goes to the value that was computed, since the operators that only rearrange it seldom survive."""
    for node in reversed(list(walk(graph))):
        if node.op_type not in ("Transpose", *kinds.RESHAPES) or (mark := mark_of(node.outputs[0])) is None:
            continue
        x, y = inputs_of(node)[0], node.outputs[0]
        if x.producer() is None or not outranks(mark, mark_of(x)):
            continue
        if node.op_type == "Transpose" and mark.encoded_shape == shape_of(y):
            set_mark(x, mark.transposed(inverse(perm_of(node))))
        elif node.op_type != "Transpose" and is_static(x) and None not in mark.shape:
            set_mark(x, mark)
        else:
            continue
        set_mark(y, None)


def _input(b: Builder, node: ir.Node) -> ir.Value:
    return inputs_of(node)[0]


def _merge_casts(b: Builder, node: ir.Node) -> ir.Value | None:
    """Joins two Casts where the type between them changes nothing, as int8 to int32 to float32 does not."""
    x, to = inputs_of(node)[0], dtype_of(node.outputs[0])
    if dtype_of(x) == to:
        return x
    # A Cast to an 8-bit float also says how it overflows. NumPy counts one of those among its own floats.
    if (first := producer(x, "Cast")) is None or to.kind not in "biuf" or to.name.startswith("float8"):
        return None
    start, middle = dtype_of(inputs_of(first)[0]), dtype_of(x)
    keeps_value = np.can_cast(start, middle) and (middle.kind != "f" or to.kind == "f") and start.itemsize < 8
    keeps_bits = {start.kind, middle.kind, to.kind} <= {"i", "u"} and to.itemsize <= middle.itemsize
    return b.cast(inputs_of(first)[0], to) if keeps_value or keeps_bits else None


def _merge_transposes(b: Builder, node: ir.Node) -> ir.Value | None:
    x, perm = inputs_of(node)[0], perm_of(node)
    if (first := producer(x, "Transpose")) is not None:
        return b.transpose(inputs_of(first)[0], [perm_of(first)[axis] for axis in perm])
    return x if perm == sorted(perm) else None


def _fits_a_reshape(shape: Shape | Dims) -> bool:
    """Whether a Reshape can name it with a constant, in which -1 stands for the one dynamic size."""
    return shape.count(None) <= 1 and 0 not in shape


def _stated_shape(value: ir.Value) -> Shape | Dims:
    """With expressions for the open sizes, where the target has those."""
    return dims_of(value) if has_known_dims(value) else shape_of(value)


def _merge_reshapes(b: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = inputs_of(node)[0], _stated_shape(node.outputs[0])
    if not _fits_a_reshape(shape):
        return None
    first = producer(x, *kinds.RESHAPES)
    x = x if first is None else inputs_of(first)[0]
    if _stated_shape(x) == shape:
        return x
    return b.reshape(x, shape) if first is not None or (node.op_type != "Reshape" and is_static(x)) else None


def _as_reshape(b: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = inputs_of(node)[0], _stated_shape(node.outputs[0])
    return None if moves_data(shape_of(x), perm_of(node)) or not _fits_a_reshape(shape) else b.reshape(x, shape)


def _reduce_without_keeping(b: Builder, node: ir.Node) -> ir.Value | None:
    """Joins a reduction and the Reshape that drops its reduced axes."""
    reduction = private_producer(node.inputs[0], *kinds.REDUCTIONS)
    if reduction is None or not (axes := axes_of(reduction)) or not reduction.attributes.get_int("keepdims", 1):
        return None
    x = inputs_of(reduction)[0]
    if shape_of(node.outputs[0]) != tuple(size for axis, size in enumerate(shape_of(x)) if axis not in axes):
        return None
    result = Builder.at(node, reduction).op(reduction.op_type, x, axes, keepdims=0)
    if is_static(result):
        set_mark(result, mark_of(reduction.outputs[0]))
    return result


def _whole_slice(b: Builder, node: ir.Node) -> ir.Value | None:
    x, kept = inputs_of(node)[0], slices_of(node)
    return x if kept is not None and kept == [range(size or 0) for size in shape_of(x)] else None


def _empty_pad(b: Builder, node: ir.Node) -> ir.Value | None:
    return inputs_of(node)[0] if (pads := pads_of(node)) is not None and not np.any(pads) else None


def _nonempty_parts(b: Builder, node: ir.Node) -> ir.Value | None:
    axis, parts = node.attributes.get_int("axis", 0), inputs_of(node)
    kept = [part for part in parts if shape_of(part)[axis] != 0]
    if len(kept) == 1:
        return kept[0]
    return b.op("Concat", *kept, axis=axis) if 0 < len(kept) < len(parts) else None


def _same_shape(b: Builder, node: ir.Node) -> ir.Value | None:
    x = inputs_of(node)[0]
    return x if has_known_dims(x) and dims_of(x) == dims_of(node.outputs[0]) else None


def _neutral_operand(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drops `x + 0` and `x * 1`, unless `x` is dequantized: a QDQ group's operator says how it rounds."""
    x, y = inputs_of(node)
    if scalar_of(y) != (1 if node.op_type in ("Mul", "Div") else 0) or producer(x, "DequantizeLinear"):
        return None
    return _same_shape(b, node)


def _share_repeats(graph: ir.Graph) -> None:
    """Equal Casts, Transposes and Reshapes of one value become one."""
    seen: dict[Hashable, ir.Value] = {}
    for node in graph:
        if node.op_type in ("Cast", "Transpose", *kinds.RESHAPES) and _fits_a_reshape(_stated_shape(node.outputs[0])):
            key = node.op_type, node.inputs[0], _stated_shape(node.outputs[0]), repr(attributes_of(node))
            earlier = seen.get(key)
            if earlier is not None and earlier.graph is graph:
                replace(node, [earlier])
            else:
                seen[key] = node.outputs[0]


_REWRITES: dict[str, Sequence[Rewrite]] = {
    **dict.fromkeys(kinds.RESHAPES, (_merge_reshapes,)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), (_neutral_operand,)),
    "Cast": [_merge_casts],
    "Concat": [_nonempty_parts],
    "Expand": [_same_shape],
    "Identity": [_input],
    "Pad": [_empty_pad],
    "Slice": [_whole_slice],
    "Tile": [_same_shape],
    "Transpose": [_merge_transposes],
}
