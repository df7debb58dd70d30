"""Shapes and permutations, and how the axes of two shapes relate when both describe the same elements."""

import itertools
from collections.abc import Collection, Sequence
from typing import TypeVar

from bridge.hub.symbols import Dims, Size, product

Shape = tuple[int | None, ...]  # None is a dynamic dimension
Sizes = tuple[int, ...]
Key = TypeVar("Key")


def show(shape: Shape | Dims) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def compatible(first: Shape, second: Shape) -> bool:
    """Whether both may describe one tensor."""
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))


def merge(first: Shape, second: Shape) -> Shape:
    """All that two compatible shapes say."""
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def own_axes(other: Sequence[Size], shape: Sequence[Size], axes: Sequence[int]) -> list[int] | None:
    """Where the ascending `axes` of `shape` are in `other`; None if that splits one, or merges it with a neighbour."""
    places = ((index, product(other[:index]), size) for index, size in enumerate(other))
    found = [
        next((index for index, *place in places if place == [product(shape[:axis]), shape[axis]]), -1) for axis in axes
    ]
    return None if -1 in found else found


def merged(shape: Sequence[Size], axes: Collection[int]) -> Dims:
    """`shape` with as few axes as keep `axes` apart."""
    runs = itertools.groupby(range(len(shape)), key=lambda axis: axis if axis in axes else None)
    sizes = [(kept, product(shape[axis] for axis in run)) for kept, run in runs]
    return tuple(size for kept, size in sizes if kept is not None or size != 1) or (1,)


def runs_of(shape: Sequence[Size], keys: Sequence[Key]) -> tuple[Dims, list[Key]]:
    """Merges neighbouring axes with equal keys, past axes of size 1. Returns the size and the key of each run."""
    long_axes = [(key, size) for key, size in zip(keys, shape, strict=True) if size != 1]
    runs = [(key, product(size for _, size in run)) for key, run in itertools.groupby(long_axes, key=lambda a: a[0])]
    return tuple(size for _, size in runs), [key for key, _ in runs]


def run_indices(other: Sequence[Size], runs: Sequence[Size]) -> list[int] | None:
    """The run that each axis of `other` lies in; None if one of them spans two."""
    ends = [product(runs[: index + 1]) for index in range(len(runs))]
    reached = [product(other[: index + 1]) for index in range(len(other))]
    if not set(ends) <= set(reached) or product(runs) != product(other):
        return None
    return [len((set(ends) & set(reached[:index])) - {count}) for index, count in enumerate(reached)]
