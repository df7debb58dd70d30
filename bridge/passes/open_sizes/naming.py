"""Gives each open size of the inputs a name, and with that a symbol."""

import dataclasses
from collections.abc import Collection

from bridge.hub.model import Hub
from bridge.hub.names import Names
from bridge.hub.symbols import Symbol
from bridge.hub.tensors import binding_names


def name_open_sizes(hub: Hub, may_be_empty: Collection[tuple[int, int]]) -> None:
    """Sizes of several inputs that the source names alike are one size. Two axes of one input never are.

    `may_be_empty` has the index of an input and one of its axes. A size may be 0 if all its axes are listed there.
    """
    stated = [binding_names(port.named_shape) for port in hub.inputs]
    names = Names(name for each in stated for name in each.values())
    for index, (port, own) in enumerate(zip(hub.inputs, stated, strict=True)):
        for axis, size in enumerate(port.shape):
            if size is None and axis not in own:
                own[axis] = names.claim(f"in{index}_axis{axis}")
        hub.inputs[index] = dataclasses.replace(port, size_names=tuple(map(own.get, range(len(port.shape)))))
    filled = {name for i, own in enumerate(stated) for axis, name in own.items() if (i, axis) not in may_be_empty}
    hub.input_dims = [
        tuple(
            Symbol.named(own[axis], least=int(own[axis] in filled)).size if size is None else size
            for axis, size in enumerate(port.shape)
        )
        for port, own in zip(hub.inputs, stated, strict=True)
    ]
