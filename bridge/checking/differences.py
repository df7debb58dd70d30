"""Runs a reference and a candidate side by side, with some of the candidate's layers pinned, and measures both."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bridge.checking.batches import BatchedRun, plan
from bridge.checking.lineage import UNKNOWN, Lineage, lineages
from bridge.checking.measurement import Gauge, Measurement, Noise
from bridge.checking.noise import NoiseModel
from bridge.checking.report import Difference
from bridge.checking.runtimes.base import Request, Run, Runner, Sample, Tensors
from bridge.checking.tolerance import Tolerance, movements
from bridge.hub.model import Hub
from bridge.hub.tensors import Port
from bridge.hub.values import is_float

_MOST_DRAWS = 3
_LARGEST_DATA = 1e5  # an input beyond it is a mask

_Operands = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # actual, expected, and how far that moves


@dataclass
class Measured:
    """One tensor, over all samples."""

    gauge: Gauge
    measurements: list[Measurement] = field(default_factory=list)
    place: int | None = None  # among the outputs and states; None for a layer
    is_state: bool = False

    def read(self, run: Run) -> np.ndarray:
        """A state is only fed back, so its shape is the target's own business."""
        tensor = run.tensors[self.name] if self.place is None else run.result(self.place)
        return tensor.ravel() if self.is_state else tensor

    @property
    def name(self) -> str:
        return self.gauge.port.name

    @functools.cached_property
    def difference(self) -> Difference:
        return self.gauge.summarize(self.measurements)


@dataclass
class Comparer:
    reference: Runner
    candidate: Runner
    samples: Sequence[Sample]
    expected: Sequence[Run]  # the reference's plain runs
    tolerance: Tolerance
    hub: Hub | None  # the reference's, to tell what lies between the layers
    noise: NoiseModel
    states: Sequence[Port] = ()  # if the two models have the same ones, and show them

    @functools.cached_property
    def layers(self) -> list[str]:
        """Those that both models show."""
        return [name for name in self.candidate.layers if name in self.reference.layers]

    @property
    def float_layers(self) -> list[str]:
        return [name for name in self.layers if is_float(self.candidate.layers[name].dtype)]

    @property
    def is_approximate(self) -> bool:
        ports = [*self.candidate.layers.values(), *self.candidate.outputs, *self.states]
        return any(port.bound.is_approximate for port in ports)

    def lineage(self, name: str) -> Lineage:
        return self._lineages.get(name, UNKNOWN)

    @functools.cached_property
    def _lineages(self) -> dict[str, Lineage]:
        return lineages(self.hub, set(self.layers)) if self.hub else {}

    def _gauge(self, port: Port, *, is_output: bool, bounded: bool) -> Gauge:
        is_halved = self.tolerance.half_weights and is_float(port.dtype) and self.lineage(port.name).has_weights
        return Gauge(port, self.tolerance, is_output, bounded, has_half_weights=is_halved)

    def end_to_end(self, actual: Sequence[Run]) -> list[Difference]:
        results = self._results(bounded=False)
        # Beside a declared approximation, float noise is too small to matter here.
        is_exact = not (self.is_approximate or self.tolerance.half_weights)
        self._measure(results, self.samples, actual, self.expected, [{}] * len(actual) if is_exact else None)
        return [each.difference for each in results]

    @functools.cached_property
    def isolation(self) -> list[Measured]:
        """Each layer and output, computed from the reference's own tensors."""
        return self.sweep(self.layers, set(self.layers))

    @property
    def isolated(self) -> list[Difference]:
        """With an output that is also a layer only once, unless it fails."""
        layers = set(self.layers)
        shown = (m for m in self.isolation if not (m.gauge.is_output and m.name in layers and m.difference.passed))
        return [each.difference for each in shown]

    def accumulated(self) -> dict[str, float]:
        """The error of each layer when nothing is pinned."""
        return {each.name: each.difference.size for each in self.sweep(self.layers, (), judges=False)}

    def sweep(self, watch: Sequence[str], pinned: Collection[str], *, judges: bool = True) -> list[Measured]:
        """The layers of `watch`. One that `judges` also has the outputs, and allows error bounds and noise."""
        layers = {name: self._layer(name, bounded=judges) for name in watch}
        results = self._results(bounded=True) if judges else []
        has_state = self.reference.has_state or self.candidate.has_state
        ports = {name: self.candidate.layers[name] for name in watch}
        schedule = plan(ports, self.samples, has_state=has_state)
        for group in schedule.groups:
            samples, plain = [self.samples[i] for i in group], [self.expected[i] for i in group]
            reference = BatchedRun(self.reference, samples, schedule.batches, with_outputs=has_state)
            candidate = BatchedRun(self.candidate, samples, schedule.batches, with_outputs=judges or has_state)
            for batch in schedule.batches:
                earlier = reference.kept
                tensors = [run.tensors for run in reference.advance()]
                actual = candidate.advance(tensors, pinned, self._start_states() if judges else ())
                expected = [replace(run, tensors=each) for run, each in zip(plain, tensors, strict=True)]
                pins = [
                    {k: x for k, x in (a | b).items() if k in pinned} for a, b in zip(earlier, tensors, strict=True)
                ]
                measured = [layers[name] for name in batch] + (results if batch is schedule.batches[-1] else [])
                self._measure(measured, samples, actual, expected, pins if judges else None)
                del earlier, tensors, actual, expected, pins  # before the next batch takes their place
        return [*layers.values(), *results]

    def _start_states(self) -> list[list[np.ndarray]]:
        """The reference's state before each step, so that errors do not spread from one step to the next."""
        if not self.states or self.hub is None:
            return []
        return [[state.initial for state in self.hub.states], *(run.states for run in self.expected[:-1])]

    def _layer(self, name: str, *, bounded: bool) -> Measured:
        return Measured(self._gauge(self.candidate.layers[name], is_output=False, bounded=bounded))

    def _results(self, *, bounded: bool) -> list[Measured]:
        outputs = self.candidate.outputs
        return [
            Measured(self._gauge(port, is_output=True, bounded=bounded), place=place, is_state=place >= len(outputs))
            for place, port in enumerate([*outputs, *self.states])
        ]

    def _measure(
        self,
        tensors: Sequence[Measured],
        samples: Sequence[Sample],
        actual: Sequence[Run],
        expected: Sequence[Run],
        pinned: Sequence[Tensors] | None,
    ) -> None:
        """A float tensor that fails is measured again with an allowance for noise, unless `pinned` is None."""
        failing = []
        for each in tensors:
            references = [each.read(run) for run in expected]
            moved = movements(references) if is_float(each.gauge.port.dtype) else [None] * len(references)
            operands = list(zip(map(each.read, actual), references, moved, strict=True))
            each.measurements += [each.gauge.measure(*one) for one in operands]
            if (
                pinned is not None
                and each.gauge.takes_noise
                and any(x.beyond for x in each.measurements[-len(samples) :])
            ):
                failing.append((each, operands))
        if failing:
            self._allow_for_noise(failing, samples, pinned or ())

    def _allow_for_noise(
        self, failing: Sequence[tuple[Measured, list[_Operands]]], samples: Sequence[Sample], pinned: Sequence[Tensors]
    ) -> None:
        watch = [each.name for each, _ in failing if not each.gauge.is_output]
        request = Request(watch, pinned, with_outputs=len(watch) < len(failing))
        tolerance = replace(self.tolerance, half_weights=self.tolerance.half_weights and failing[0][0].gauge.bounded)
        largest = [*map(_largest_float, samples)]
        noises: dict[tuple[str, bool, int], Noise] = {}
        for seed in range(_MOST_DRAWS):  # one draw may hardly move a value by chance
            draws, is_near = self.noise.draw(samples, request, tolerance, seed), False
            for (each, operands), index in itertools.product(failing, range(len(samples))):
                key, place = (each.name, each.gauge.is_output, index), index - len(samples)
                noise = Noise(self._draw_of(each, draws[index]) if draws else None, largest[index])
                noises[key] = noise = noise.joined(noises.get(key))
                if noise.may_change(each.measurements[place]):
                    each.measurements[place] = each.gauge.measure(*operands[index], noise)
                    is_near = is_near or noise.may_change(each.measurements[place])
            if not (draws and is_near):
                break

    def _draw_of(self, measured: Measured, draws: Run) -> np.ndarray | None:
        """The hub may have more outputs than are compared, and fewer layers."""
        if not measured.gauge.is_output:
            return draws.tensors.get(measured.name)
        place = self._hub_places.get(measured.name)
        if place is None:
            return None
        return draws.result(place) if place < len(draws.outputs) else draws.result(place).ravel()

    @functools.cached_property
    def _hub_places(self) -> dict[str, int]:
        return {port.name: index for index, port in enumerate([*(self.hub.outputs if self.hub else ()), *self.states])}


def _largest_float(sample: Sample) -> float:
    floats = (np.nan_to_num(np.abs(x.astype(np.float32)), posinf=0) for x in sample if is_float(x.dtype))
    return max((float(x.max(initial=0, where=x < _LARGEST_DATA)) for x in floats), default=0.0)
