"""With --outputs, a source runs without the part that was cut off: its runtime may not even load that."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple


class Step(NamedTuple):
    """An operator of any format."""

    reads: Iterable[Hashable]
    writes: Collection[Hashable]
    has_effects: bool = False  # it may store a variable


def needed(steps: Sequence[Step], results: Iterable[Hashable]) -> list[int]:
    """The indices of the steps that `results` depend on, in their order."""
    wanted = set(results)
    kept: list[int] = []
    for index, step in reversed(list(enumerate(steps))):
        if not wanted.isdisjoint(step.writes) or (step.has_effects and kept):
            kept.append(index)
            wanted.update(step.reads)
    return kept[::-1]
