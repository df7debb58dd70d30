"""Finds the dilated convolution that TensorFlow writes as three operators.

SpaceToBatch deals the pixels of a padded image out to a batch, so that neighbours there lie a block apart:

    BatchToSpace(Conv(SpaceToBatch(x, block, paddings)), block, crops)
    is  Conv(Pad(x, paddings - crops), dilations=block)

With open sizes, both the paddings and the crops depend on them, and their difference does not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.semantics import semantics_of
from bridge.hub.values import attributes_of, data_of, inputs_of, perm_of, rank_of, shape_of

_LONGEST_CHAIN = 12  # of hub operators between the two
Places = list[int | None]  # for each axis of a value: the batch's or a spatial axis of SpaceToBatch's result, or None


class Dealt(NamedTuple):
    """The operands of a SpaceToBatch that pads with zeros."""

    x: ir.Value
    block: list[int]
    paddings: ir.Value


def note_dealt(result: ir.Value, dealt: Dealt) -> None:
    result.meta["dealt"] = dealt


def chain_from_space_to_batch(b: Builder, y: ir.Value, block: list[int]) -> tuple[Dealt, list[ir.Node]] | None:
    """The SpaceToBatch with this block that `y` comes from and the operators since, if a dilation can stand for it."""
    nodes: list[ir.Node] = []
    while "dealt" not in y.meta:
        node = y.producer()
        if node is None or node.domain or len(nodes) == _LONGEST_CHAIN or semantics_of(node) != b.semantics:
            return None
        if not node.inputs or any(data_of(x) is None for x in inputs_of(node)[1:]):
            return None
        nodes.insert(0, node)
        y = inputs_of(node)[0]
    dealt: Dealt = y.meta["dealt"]
    if dealt.block != block or not any(node.op_type == "Conv" for node in nodes):
        return None
    places: Places | None = _first_places(dealt)
    for node in nodes:
        places = places and _places_after(node, places)
    return (dealt, nodes) if places == _first_places(dealt) else None


def dilated(b: Builder, padded: ir.Value, dealt: Dealt, nodes: Sequence[ir.Node]) -> ir.Value:
    """The operators of the chain once more, on the whole image."""
    x, places = padded, _first_places(dealt)
    for node in nodes:
        after = _places_after(node, places)
        assert after is not None
        if node.op_type == "Conv":
            x = b.again(node, x, dilations=[dealt.block[place - 1] if place else 1 for place in places[2:]])
        elif node.op_type in kinds.RESHAPES:
            dropped, added = (_axes_of_one(each) for each in (inputs_of(node)[0], node.outputs[0]))
            x = b.op("Squeeze", x, dropped) if dropped else x
            x = b.op("Unsqueeze", x, added) if added else x
        else:
            x = b.again(node, x)
        places = after
    return x


def _first_places(dealt: Dealt) -> Places:
    return [axis if axis <= len(dealt.block) else None for axis in range(rank_of(dealt.x))]


def _axes_of_one(x: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(x)) if size == 1]


def _places_after(node: ir.Node, places: Places) -> Places | None:
    """None unless the operator moves whole axes, takes each pixel alone, or is a plain convolution without padding."""
    kind, old, new = node.op_type, shape_of(inputs_of(node)[0]), shape_of(node.outputs[0])
    if kind == "Transpose":
        return [places[axis] for axis in perm_of(node)]
    if kind == "Conv":
        given = attributes_of(node)
        is_dense = {*given.get("strides", [1]), *given.get("dilations", [1])} == {1}
        is_unpadded = "auto_pad" not in given and not any(given.get("pads", ()))
        return places if is_dense and is_unpadded and places[:2] == [0, None] else None
    if kind in kinds.RESHAPES:
        is_plain = [n for n in old if n != 1] == [n for n in new if n != 1] and (
            kind != "Reshape" or old.count(None) < 2
        )
        kept = iter(place for place, size in zip(places, old, strict=True) if size != 1)
        return [None if size == 1 else next(kept) for size in new] if is_plain else None
    if kind in kinds.ELEMENTWISE and len(old) == len(new):
        along = (pair for x in inputs_of(node)[1:] for pair in zip(places[::-1], shape_of(x)[::-1], strict=False))
        return places if all(place is None or size == 1 for place, size in along) else None
    return None
