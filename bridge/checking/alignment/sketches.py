"""A few thousand values of each inner tensor, which are enough to match it and small enough to keep for all."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bridge.checking.alignment.interface import Perm, layouts_of
from bridge.checking.batches import BatchedRun, plan
from bridge.checking.runtimes.base import Runner, Sample
from bridge.hub.tensors import Port

_VALUES = 4096  # over all samples

Shape = tuple[int, ...]
Reading = tuple[Shape, Perm]  # a tensor taken for one of this shape, transposed in this way


@dataclass
class Sketch:
    """Some values of one tensor, from the same places in each sample."""

    port: Port
    dtype: np.dtype | None = None  # as the runtime shows it
    shapes: list[Shape] = field(default_factory=list)  # in each sample
    values: list[dict[Reading, np.ndarray]] = field(default_factory=list)  # in each sample, in the reference's order

    def read_as(self, shapes: Sequence[Shape], perm: Perm) -> list[np.ndarray]:
        return [values[shape, perm] for values, shape in zip(self.values, shapes, strict=True)]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))


def perms_for(shape: Shape) -> list[Perm]:
    """The layouts to try: the usual ones, and a transposed matrix or time before the batch."""
    return layouts_of(shape) + ([(1, 0, *range(2, len(shape)))] if len(shape) in (2, 3) else [])


def sketch_reference(runner: Runner, ports: Mapping[str, Port], samples: Sequence[Sample]) -> dict[str, Sketch]:
    sketches = {name: Sketch(port) for name, port in ports.items()}
    for _, name, tensor in _tensors(runner, ports, samples):
        _add(sketches[name], ports[name].typed(tensor), [(tensor.shape, tuple(range(tensor.ndim)))], len(samples))
    return {name: each for name, each in sketches.items() if len(set(map(len, each.shapes))) == 1}


def sketch_candidate(
    runner: Runner, ports: Mapping[str, Port], samples: Sequence[Sample], references: Mapping[str, Sketch]
) -> dict[str, Sketch]:
    """Sketches the candidate. Each tensor is read as every reference tensor of its size, in every usual layout."""
    readings: dict[tuple[int, int], set[Reading]] = defaultdict(set)
    for shapes in {tuple(each.shapes) for each in references.values()}:
        for number, shape in enumerate(shapes):
            readings[number, math.prod(shape)].update((shape, perm) for perm in perms_for(shape))
    sketches = {name: Sketch(port) for name, port in ports.items()}
    for number, name, tensor in _tensors(runner, ports, samples):
        _add(sketches[name], tensor, list(readings[number, tensor.size]), len(samples))
    return sketches


def _tensors(
    runner: Runner, ports: Mapping[str, Port], samples: Sequence[Sample]
) -> Iterator[tuple[int, str, np.ndarray]]:
    """Each inner tensor with its sample's number and its name. The samples of a tensor come in order."""
    schedule = plan(ports, samples, has_state=runner.has_state)
    for group in schedule.groups:
        run = BatchedRun(runner, [samples[i] for i in group], schedule.batches, with_outputs=runner.has_state)
        for _ in schedule.batches:
            for number, each in zip(group, run.advance(), strict=True):
                yield from ((number, name, tensor) for name, tensor in each.tensors.items())


def _add(sketch: Sketch, tensor: np.ndarray, readings: Sequence[Reading], samples: int) -> None:
    flat, count = tensor.ravel(), max(_VALUES // samples, 64)
    with np.errstate(all="ignore"):
        values = {reading: flat[_places(*reading, count)].astype(np.float32) for reading in readings}
    sketch.values.append({key: np.nan_to_num(x, posinf=0, neginf=0) for key, x in values.items()})
    sketch.shapes.append(tensor.shape)
    sketch.dtype = tensor.dtype


@functools.lru_cache(maxsize=1024)
def _places(shape: Shape, perm: Perm, count: int) -> np.ndarray:
    """Where a fixed choice of elements lies once the tensor is transposed."""
    size = math.prod(shape)
    places = np.arange(size) if size <= count else np.random.default_rng(0).integers(size, size=count)
    if not (perm and size):
        return places
    indices = np.unravel_index(places, shape)
    return np.ravel_multi_index([indices[axis] for axis in perm], [shape[axis] for axis in perm])
