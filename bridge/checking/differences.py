"""Runs a reference and a candidate side by side, with some of the candidate's layers pinned, and measures both."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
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


@dataclass
class Measured:
    """One tensor, with its measurement in each sample."""

    gauge: Gauge
    measurements: list[Measurement] = field(default_factory=list)
    place: int | None = None  # among the outputs and states; None for a layer
    is_state: bool = False

    def read(self, run: Run) -> np.ndarray:
        """This tensor in `run`. A state is flattened: it is only fed back, so the target may choose its shape."""
        tensor = run.tensors[self.name] if self.place is None else run.result(self.place)
        return tensor.ravel() if self.is_state else tensor

    @property
    def name(self) -> str:
        return self.gauge.port.name

    @functools.cached_property
    def difference(self) -> Difference:
        return self.gauge.summarize(self.measurements)


@dataclass(frozen=True)
class _Failure:
    """One sample of a float tensor that is beyond its limits, unless float noise accounts for that."""

    measured: Measured
    sample: int  # among those that ran together
    place: int  # among the tensor's measurements
    actual: np.ndarray
    expected: np.ndarray
    movement: np.ndarray | None

    @property
    def measurement(self) -> Measurement:
        return self.measured.measurements[self.place]

    def measure_again(self, noise: Noise) -> None:
        if noise.may_change(self.measurement):
            gauge = self.measured.gauge
            self.measured.measurements[self.place] = gauge.measure(self.actual, self.expected, self.movement, noise)


@dataclass
class Comparer:
    """Measures a candidate against a reference on one input set."""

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
        """The names of the inner tensors that both models can show."""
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
        failures = _measure(results, actual, self.expected)
        # Beside an error bound, float noise is too small to matter here.
        if not (self.is_approximate or self.tolerance.half_weights):
            self._allow_for_noise(failures, self.samples, pinned=())
        return [each.difference for each in results]

    @functools.cached_property
    def isolation(self) -> list[Measured]:
        """Each layer and output, computed from the reference's own tensors."""
        return self.sweep(self.layers, set(self.layers))

    @property
    def isolated(self) -> list[Difference]:
        """The isolated errors. An output that is also a layer is listed once, unless it fails."""
        layers = set(self.layers)
        found = []
        for each in self.isolation:
            is_repeated = each.gauge.is_output and each.name in layers
            if not (is_repeated and each.difference.passed):
                found.append(each.difference)
        return found

    def accumulated(self) -> dict[str, float]:
        """The accumulated error of each layer: its error when nothing is pinned."""
        layers = {name: self._layer(name, bounded=False) for name in self.layers}
        self._sweep(layers, results=[], pinned=(), judges=False)
        return {name: each.difference.size for name, each in layers.items()}

    def sweep(self, watch: Sequence[str], pinned: Collection[str]) -> list[Measured]:
        """Judges the layers of `watch`, the outputs and the states, with their error bounds and float noise allowed.

        In the candidate, whatever reads a `pinned` layer gets the reference's values.
        """
        layers = {name: self._layer(name, bounded=True) for name in watch}
        results = self._results(bounded=True)
        self._sweep(layers, results, pinned, judges=True)
        return [*layers.values(), *results]

    def _sweep(
        self, layers: Mapping[str, Measured], results: Sequence[Measured], pinned: Collection[str], *, judges: bool
    ) -> None:
        """Measures on all samples, a group of samples and a batch of layers at a time, so that memory is bounded."""
        has_state = self.reference.has_state or self.candidate.has_state
        schedule = plan({name: each.gauge.port for name, each in layers.items()}, self.samples, has_state=has_state)
        states = self._start_states() if judges else []
        batches = [[layers[name] for name in batch] for batch in schedule.batches]
        batches[-1] += results
        for group in schedule.groups:
            samples = [self.samples[index] for index in group]
            plain = [self.expected[index] for index in group]
            reference = BatchedRun(self.reference, samples, schedule.batches, with_outputs=has_state)
            candidate = BatchedRun(self.candidate, samples, schedule.batches, with_outputs=judges or has_state)
            for batch in batches:
                actual, expected, pins = _advance(reference, candidate, plain, pinned, states)
                failures = _measure(batch, actual, expected)
                if judges:
                    self._allow_for_noise(failures, samples, pins)
                del actual, expected, pins, failures  # before the next batch takes their place

    def _start_states(self) -> list[list[np.ndarray]]:
        """The reference's state before each call, so that errors do not spread from one call to the next."""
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

    def _allow_for_noise(
        self, failures: Sequence[_Failure], samples: Sequence[Sample], pinned: Sequence[Tensors]
    ) -> None:
        """Measures the `failures` again, with an allowance for how far float noise moves the reference there."""
        if not failures:
            return
        gauges = [failure.measured.gauge for failure in failures]
        watch = list(dict.fromkeys(gauge.port.name for gauge in gauges if not gauge.is_output))
        request = Request(watch, pinned, with_outputs=any(gauge.is_output for gauge in gauges))
        # Half-precision weights are an error bound, so they add noise only where error bounds apply.
        tolerance = replace(self.tolerance, half_weights=self.tolerance.half_weights and gauges[0].bounded)
        largest_inputs = [_largest_float(sample) for sample in samples]
        noises = [Noise(None, largest_inputs[failure.sample]) for failure in failures]

        has_drawn = False
        for runs in itertools.islice(self.noise.draws(samples, request, tolerance), _MOST_DRAWS):
            has_drawn = True
            for index, failure in enumerate(failures):
                noises[index] = noises[index].with_draw(self._draw_of(failure.measured, runs[failure.sample]))
                failure.measure_again(noises[index])
            # One draw may hardly move a value by chance, so there is another while any is only just beyond it.
            if not any(noise.may_change(each.measurement) for each, noise in zip(failures, noises, strict=True)):
                break
        if not has_drawn:  # the allowance is then a guess
            for failure, noise in zip(failures, noises, strict=True):
                failure.measure_again(noise)

    def _draw_of(self, measured: Measured, draws: Run) -> np.ndarray | None:
        """The noise of one tensor, if the hub shows it. The hub may have more outputs than are compared."""
        if not measured.gauge.is_output:
            return draws.tensors.get(measured.name)
        place = self._hub_places.get(measured.name)
        if place is None:
            return None
        return draws.result(place) if place < len(draws.outputs) else draws.result(place).ravel()

    @functools.cached_property
    def _hub_places(self) -> dict[str, int]:
        outputs = self.hub.outputs if self.hub else []
        return {port.name: index for index, port in enumerate([*outputs, *self.states])}


def _advance(
    reference: BatchedRun,
    candidate: BatchedRun,
    plain: Sequence[Run],
    pinned: Collection[str],
    states: Sequence[list[np.ndarray]],
) -> tuple[list[Run], list[Run], list[Tensors]]:
    """Runs the next batch in both models. For each sample: the actual run, the expected one, and the pinned tensors."""
    earlier = reference.kept
    tensors = [run.tensors for run in reference.advance()]
    actual = candidate.advance(tensors, pinned, states)
    expected, pins = [], []
    for run, old, new in zip(plain, earlier, tensors, strict=True):
        expected.append(replace(run, tensors=new))
        pins.append({name: x for name, x in (old | new).items() if name in pinned})
    return actual, expected, pins


def _measure(tensors: Sequence[Measured], actual: Sequence[Run], expected: Sequence[Run]) -> list[_Failure]:
    """Adds these samples to the measurements of each tensor, and returns those that float noise may account for."""
    failures = []
    for each in tensors:
        references = [each.read(run) for run in expected]
        moved = movements(references) if is_float(each.gauge.port.dtype) else [None] * len(references)
        for sample, operands in enumerate(zip(map(each.read, actual), references, moved, strict=True)):
            measurement = each.gauge.measure(*operands)
            if measurement.beyond and each.gauge.takes_noise:
                failures.append(_Failure(each, sample, len(each.measurements), *operands))
            each.measurements.append(measurement)
    return failures


def _largest_float(sample: Sample) -> float:
    floats = (np.nan_to_num(np.abs(x.astype(np.float32)), posinf=0) for x in sample if is_float(x.dtype))
    return max((float(x.max(initial=0, where=x < _LARGEST_DATA)) for x in floats), default=0.0)
