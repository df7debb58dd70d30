"""Which operators a run needs: a source that is cut runs without the rest, and a batch of layers runs alone."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple


class Step(NamedTuple):
    """An operator of any format."""

    reads: Collection[Hashable]
    writes: Collection[Hashable]
    has_effects: bool = False  # it may store a variable


def needed(steps: Sequence[Step], results: Iterable[Hashable], pinned: Collection[Hashable] = ()) -> list[int]:
    """The indices of the steps that `results` depend on, in their order. No reader needs a `pinned` tensor computed."""
    wanted = set(results)
    kept: list[int] = []
    for index, step in reversed(list(enumerate(steps))):
        if not wanted.isdisjoint(step.writes) or (step.has_effects and kept):
            kept.append(index)
            wanted.update(tensor for tensor in step.reads if tensor not in pinned)
    return kept[::-1]


def pinned_operands(steps: Sequence[Step], results: Iterable[Hashable], pinned: dict[Hashable, str]) -> set[str]:
    """The names of the `pinned` tensors that computing `results` reads."""
    reads = (tensor for index in needed(steps, results, pinned) for tensor in steps[index].reads)
    return {pinned[tensor] for tensor in reads if tensor in pinned}
