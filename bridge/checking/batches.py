"""Runs a model a few layers at a time, so that memory holds only those and the tensors that later layers read."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.checking.runtimes.base import Request, Run, Runner, Sample, Tensors
from bridge.hub.tensors import Port

BATCH_BYTES = 2**26  # of inner tensors in one run; one that is larger runs alone
_OPEN_GROWTH = 16  # a tensor with open sizes is taken for at most this many times the largest input


@dataclass(frozen=True)
class Plan:
    groups: list[range]  # the samples that run together
    batches: list[list[str]]  # the layers that run together


def plan(layers: Mapping[str, Port], samples: Sequence[Sample], *, has_state: bool) -> Plan:
    """Splits the work so that each run fits. A model with state runs whole: each call needs all of the one before."""
    sizes = {name: 4 * _elements(port, samples) for name, port in layers.items()}
    if has_state or sum(sizes.values()) * len(samples) <= BATCH_BYTES:
        return Plan([range(len(samples))], [list(layers)])
    batches: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(name)
        room -= size
    together = max(BATCH_BYTES // sum(sizes.values()), 1)
    indices = range(len(samples))
    return Plan([indices[start : start + together] for start in indices[::together]], batches)


def _elements(port: Port, samples: Sequence[Sample]) -> int:
    """The size of a tensor; where that is open, an estimate from the sizes of the inputs."""
    known = math.prod(size for size in port.shape if size is not None)
    if None not in port.shape:
        return known
    arrays = [x for sample in samples for x in sample]
    largest = max((x.size for x in arrays), default=1)
    # One open size alone may stand for a tensor of any rank.
    longest = max((size for x in arrays for size in x.shape), default=1) if len(port.shape) > 1 else math.inf
    estimate = max(known, 1) * longest ** port.shape.count(None)
    return int(max(known, min(estimate, _OPEN_GROWTH * largest)))


class BatchedRun:
    """One model on one group of samples. Each call of `advance` runs the next batch; with the last come the outputs."""

    def __init__(
        self, runner: Runner, samples: Sequence[Sample], batches: Sequence[Sequence[str]], *, with_outputs: bool
    ) -> None:
        self._runner, self._samples, self._done = runner, samples, 0
        last = len(batches) - 1
        self._requests = [Request(batch, with_outputs=with_outputs and i == last) for i, batch in enumerate(batches)]
        self._last_read: dict[str, int] = {}  # the last batch that reads each layer
        earlier: set[str] = set(batches[0])
        for index, request in enumerate(self._requests[1:], 1):
            self._last_read |= dict.fromkeys(runner.operands(request, earlier), index)
            earlier.update(request.watch)
        self.kept: list[Tensors] = [{} for _ in samples]

    def advance(
        self, reference: Sequence[Tensors] = (), pinned: Collection[str] = (), states: Sequence[list[np.ndarray]] = ()
    ) -> list[Run]:
        """Runs the next batch. The readers of its `pinned` layers get the tensors of `reference`."""
        request = self._requests[self._done]
        names = [name for name in request.watch if name in pinned]
        given = [kept | {name: reference[index][name] for name in names} for index, kept in enumerate(self.kept)]
        if not (request.watch or request.with_outputs):
            return [Run([]) for _ in self._samples]
        runs = self._runner.run(self._samples, Request(request.watch, given, states, request.with_outputs))
        self._done += 1
        self.kept = [
            {name: x for name, x in (run.tensors | each).items() if self._last_read.get(name, 0) >= self._done}
            for run, each in zip(runs, given, strict=True)
        ]
        return runs
