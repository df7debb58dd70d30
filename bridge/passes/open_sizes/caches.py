"""A cache that grows, such as attention's keys and values, is empty at the first step. ncnn has no empty blobs.

The file holds one row of zeros in the place of an empty cache, and drops that row once the new ones are appended:

    before  Concat(past[p], new)
    after   Concat(past[max(p, 1)], new)[max(p, 1) - p:]
"""

import onnx_ir as ir

from bridge.hub.builder import END, Builder
from bridge.hub.editing import replace
from bridge.hub.model import Hub
from bridge.hub.symbols import Dim, least, maximum
from bridge.hub.values import dtype_of, rank_of, retype, shape_of


def growing_axes(hub: Hub) -> set[tuple[int, int]]:
    """The index and the open axis of each input that is read only to append to it along that axis."""
    found = set()
    for index, (value, port) in enumerate(zip(hub.graph.inputs, hub.inputs, strict=False)):
        shape = shape_of(value)
        if shape.count(None) != 1 or len(shape) not in (3, 4) or value.is_graph_output() or port.perm is not None:
            continue
        uses = [use for use in value.uses() if use.node.op_type not in ("Shape", "Size")]
        if uses and all(use.idx == 0 and _appends(use.node, shape.index(None), hub.graph) for use in uses):
            found.add((index, shape.index(None)))
    return found


def _appends(node: ir.Node, axis: int, graph: ir.Graph) -> bool:
    is_concat = node.op_type == "Concat" and node.graph is graph and len(node.inputs) > 1
    return is_concat and node.attributes.get_int("axis", 0) % rank_of(node.outputs[0]) == axis


def pad_caches(hub: Hub) -> None:
    names = []
    for index, (value, dims) in enumerate(zip(hub.graph.inputs, hub.input_dims, strict=False)):
        for axis, size in enumerate(dims):
            if not isinstance(size, Dim) or least(size) > 0:
                continue
            hub.input_dims[index] = (*dims[:axis], maximum(size, 1), *dims[axis + 1 :])
            retype(value, dtype_of(value), hub.input_dims[index])
            for node in [use.node for use in value.uses()]:
                b = Builder.at(node)
                replace(node, [b.op("Slice", b.again(node, value), [maximum(size, 1) - size], [END], [axis])])
            names.append(repr(hub.inputs[index].name))
    if names:
        listed = ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]}"
        hub.note(f"for an empty cache, as at the first step, leave the blobs of {listed} unset")
