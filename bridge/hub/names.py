"""Unique names for what a backend writes, as near to the source's as the format allows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.values import origin_of


class Names:
    def __init__(self, reserved: Iterable[str] = (), clean: Callable[[str], str] = str) -> None:
        self._taken = set(reserved)
        self._tries: Counter[str] = Counter()
        self._clean = clean

    def claim(self, wanted: str) -> str:
        name = stem = self._clean(wanted) or "unnamed"
        while name in self._taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


def storable_name(name: str) -> str:
    """NUL ends a name in a runtime that is written in C, and UTF-8 has no lone surrogates."""
    return re.sub("[\0\ud800-\udfff]", "_", name)


def distinct(wanted: Sequence[str], clean: Callable[[str], str] = storable_name) -> list[str]:
    """The first to have a usable name keeps it, and the others get names that none has."""
    usable = {name for name in wanted if name and clean(name) == name}
    names, found = Names(usable, clean), []
    for name in wanted:
        found.append(name if name in usable else names.claim(name))
        usable.discard(name)
    return found


def interface_names(hub: Hub) -> list[str]:
    return [port.name for port in (*hub.inputs, *hub.outputs)]


def with_interface_names(hub: Hub, names: Sequence[str]) -> Hub:
    """It shares its graph and its notes with `hub`."""
    ports = [replace(port, name=name) for port, name in zip((*hub.inputs, *hub.outputs), names, strict=True)]
    return replace(hub, inputs=ports[: len(hub.inputs)], outputs=ports[len(hub.inputs) :])


def with_distinct_names(hub: Hub, *, sides_apart: bool) -> Hub:
    """A note names each change. With `sides_apart`, an input and an output may share a name."""
    old, count = interface_names(hub), len(hub.inputs)
    new = distinct(old[:count]) + distinct(old[count:]) if sides_apart else distinct(old)
    hub.notes += renamings("input", old[:count], new[:count]) + renamings("output", old[count:], new[count:])
    return with_interface_names(hub, new)


def renamings(side: str, old: Sequence[str], new: Sequence[str]) -> list[str]:
    return [
        f"{side} {index} is named {after!r}, since {before!r} is taken or is no valid name"
        for index, (before, after) in enumerate(zip(old, new, strict=True))
        if before != after
    ]


def readable_name(value: ir.Value) -> str:
    """The source's name for the value, else that of the source operator which it is a part of."""
    mark, node = mark_of(value), value.producer()
    if mark is not None:
        return mark.name
    return (value.name or "constant") if node is None else f"{origin_of(node).name}/{node.op_type}"
