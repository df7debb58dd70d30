"""Finds where the images among a model's inputs and outputs have their channels, and puts those first."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from bridge.errors import UsageError
from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.shapes import inverse
from bridge.hub.tensors import Port
from bridge.hub.values import dtype_of, inputs_of, new_value, perm_of, rank_of, shape_of
from bridge.passes.layout.axes import tensor_positions

_ON_IMAGES = kinds.CONVOLUTIONS | {"DepthToSpace", "GridResize", "InstanceNormalization", "LRN", "SpaceToDepth"}
_INTERFACE = Origin("interface", "layout")
_MOST_COLOURS = 4


def channel_axes(hub: Hub) -> list[set[int]]:
    """For each input and then each output, the axes that a convolution, a pooling or the like takes for channels."""
    found: dict[ir.Value, set[int]] = defaultdict(set)
    readers = (node for node in hub.graph if node.op_type in _ON_IMAGES or node.op_type.endswith("Pool"))
    pending = [(value, 1) for node in readers for value in (inputs_of(node)[0], node.outputs[0])]
    seen: set[tuple[ir.Node, int]] = set()
    while pending:
        value, axis = pending.pop()
        if axis not in found[value] and value.const_value is None:
            found[value].add(axis)
            pending += _neighbours(value, axis, seen)
    inputs, outputs = hub.graph.inputs[: len(hub.inputs)], hub.graph.outputs[: len(hub.outputs)]
    return [found[value] for value in (*inputs, *outputs)]


def _neighbours(value: ir.Value, axis: int, seen: set[tuple[ir.Node, int]]) -> Iterator[tuple[ir.Value, int]]:
    """The values next to this one that have the same axis, each with its place there."""
    for node in filter(None, (value.producer(), *value.consumers())):
        if node.op_type == "Transpose":
            is_result, perm = node.outputs[0] is value, perm_of(node)
            yield (inputs_of(node)[0], perm[axis]) if is_result else (node.outputs[0], inverse(perm)[axis])
        elif (node, axis) not in seen and (positions := tensor_positions(node)):
            joined = [*inputs_of(node)[: len(positions)], *node.outputs]
            if value in joined and rank_of(value) == rank_of(node.outputs[0]):
                seen.add((node, axis))
                yield from ((each, axis) for each in joined if rank_of(each) == rank_of(value))


def put_channels_first(hub: Hub, axes: Sequence[set[int]]) -> None:
    """Turns the channels-last images that `choose_layouts` has left, since turning them costs a Transpose."""
    graph = hub.graph
    for index, port in enumerate([*hub.inputs, *hub.outputs]):
        last = len(port.shape) - 1
        if last < 3 or port.perm is not None or last not in axes[index] or 1 in axes[index]:
            continue
        perm = (0, last, *range(1, last))
        if (place := index - len(hub.inputs)) >= 0:
            old = graph.outputs[place]
            new = graph.outputs[place] = Builder(graph, _INTERFACE).transpose(old, perm)
            hub.outputs[place] = port.transposed(perm)
        else:
            old, readers = graph.inputs[index], list(graph.inputs[index].uses())
            new = graph.inputs[index] = new_value(dtype_of(old), tuple(shape_of(old)[axis] for axis in perm))
            back = Builder.after(new, _INTERFACE, graph).transpose(new, inverse(perm))
            for node, position in readers:
                node.replace_input_with(position, back)
            graph.outputs[:] = [back if each is old else each for each in graph.outputs]
            hub.inputs[index] = port.transposed(perm)
        assert old.shape is not None
        new.shape = ir.Shape([old.shape[axis] for axis in perm])  # with the names of dynamic sizes
    if not hub.presumes_channels_first:
        _require_turned(hub, axes)


def _require_turned(hub: Hub, axes: Sequence[set[int]]) -> None:
    """Refuses --layout nchw where it would do nothing, and notes the images that it leaves."""
    ports = list(zip((*hub.inputs, *hub.outputs), axes, strict=True))
    is_first = [port.perm is not None or 1 in found for port, found in ports]
    left = [port for (port, _), first in zip(ports, is_first, strict=True) if not first and _may_be_image(port)]
    names = ", ".join(repr(port.name) for port in left)
    cause = "no convolution or pooling takes that as a batch of images, so its channels are not known"
    # A last axis that is too long for a picture's channels is more often a width, or no part of an image.
    if not any(is_first) and any((port.shape[-1] or 0) <= _MOST_COLOURS for port in left):
        raise UsageError(f"--layout nchw cannot be honoured for {names}: {cause}; leave out --layout")
    if left:
        hub.note(f"--layout nchw leaves {names} in the source's layout: {cause}")


def _may_be_image(port: Port) -> bool:
    is_lone_picture = len(port.shape) == 3 and port.shape[0] not in (1, None) and port.shape[2] == 3
    return len(port.shape) > 3 or is_lone_picture
