"""Which operators a run needs: a source that is cut runs without the rest, and a batch of layers runs alone."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple


class Dataflow(NamedTuple):
    """What an operator of any format reads and writes."""

    reads: Collection[Hashable]
    writes: Collection[Hashable]
    has_effects: bool = False  # it may store a variable


def needed(operators: Sequence[Dataflow], results: Iterable[Hashable], pinned: Collection[Hashable] = ()) -> list[int]:
    """The indices of the operators that `results` depend on, in order. No reader needs a `pinned` tensor computed."""
    requested = set(results)
    kept: list[int] = []
    for index, operator in reversed(list(enumerate(operators))):
        if not requested.isdisjoint(operator.writes) or (operator.has_effects and kept):
            kept.append(index)
            requested.update(tensor for tensor in operator.reads if tensor not in pinned)
    return kept[::-1]


def pinned_operands(
    operators: Sequence[Dataflow], results: Iterable[Hashable], pinned: dict[Hashable, str]
) -> set[str]:
    """The names of the `pinned` tensors that computing `results` reads."""
    reads = (tensor for index in needed(operators, results, pinned) for tensor in operators[index].reads)
    return {pinned[tensor] for tensor in reads if tensor in pinned}
