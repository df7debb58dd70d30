"""Runs a pipeline: a list of named passes, each of which edits the hub in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.hub.faults import naming_faults
from bridge.hub.model import Hub

# Is shown the hub before the first pass, under the name SOURCE, and then after each pass, under that pass's name.
Observer = Callable[[str, Hub], None]
SOURCE = "source"

# Each makes an observer for every pipeline that runs. The tests put the hub's validation here.
STANDING_OBSERVERS: list[Callable[[], Observer]] = []


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Hub], None]

    @classmethod
    def of(cls, function: Callable[..., None], *arguments: Any, **settings: Any) -> "Pass":
        """The pass `function(hub, *arguments, **settings)`, named after the function."""
        return cls(function.__name__, lambda hub: function(hub, *arguments, **settings))


def run_passes(hub: Hub, pipeline: Sequence[Pass], observers: Sequence[Observer] = ()) -> None:
    observers = [*observers, *(make() for make in STANDING_OBSERVERS)]
    for observe in observers:
        observe(SOURCE, hub)
    for number, each in enumerate(pipeline, 1):
        with naming_faults(f"pass {number}, {each.name}"):
            each.run(hub)
            for observe in observers:
                observe(each.name, hub)
