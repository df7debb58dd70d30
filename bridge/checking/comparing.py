"""Compares two models: end to end, and layer by layer where that cannot decide.

One flipped rounding spreads through a network, so no end-to-end limit both allows a declared approximation and
catches a fault. Each layer is therefore given the reference's own tensors, and held to the limit of that one layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge.checking.lineage import lineages
from bridge.checking.measuring import Tolerance, measure
from bridge.checking.report import Difference, Leg
from bridge.checking.runner import Run, Runner, Sample
from bridge.hub.model import Hub, Port
from bridge.hub.values import is_float
from bridge.progress import announce

_NOISE_MARGIN = 4


@dataclass
class Comparison:
    reference: Runner
    candidate: Runner
    samples: Sequence[Sample]
    tolerance: Tolerance
    hub: Hub | None  # the reference's, to tell which tensors a layer reads
    states: Sequence[Port] = ()  # compared where both runtimes show them
    known: Sequence[Run] = ()  # the reference's last runs, whose inner tensors may serve again

    def fill(self, leg: Leg, wanted: Sequence[Run], got: Sequence[Run], *, is_flat: bool, detailed: bool) -> None:
        """`wanted` and `got` are the plain runs of the two models."""
        self.end_to_end(leg, wanted, got)
        if not leg.passed or self._is_approximate or is_flat or detailed:
            self.by_layer(leg, is_flat=is_flat)
            if not leg.passed or detailed:
                self.add_drift(leg)

    @property
    def _is_approximate(self) -> bool:
        ports = [*self.candidate.layers.values(), *self.candidate.outputs, *self.states]
        return any(port.is_approximate for port in ports) and not self.tolerance.is_given

    @property
    def _is_smooth(self) -> bool:
        """In a model that rounds or picks, float noise alone can flip a result."""
        return all(is_float(port.dtype) for port in (*self.reference.layers.values(), *self.candidate.outputs))

    @property
    def _shared_layers(self) -> list[str]:
        return [name for name in self.candidate.layers if name in self.reference.layers]

    def end_to_end(self, leg: Leg, wanted: Sequence[Run], got: Sequence[Run]) -> None:
        leg.outputs = self._outputs(got, wanted)
        if self._is_smooth and not (self._is_approximate or self.tolerance.is_given or _all_pass(leg.outputs)):
            leg.outputs = self._outputs(got, wanted, noise=self._noise(wanted))
        leg.passed = _all_pass(leg.outputs)

    def by_layer(self, leg: Leg, *, is_flat: bool) -> None:
        """Outputs that do not move prove nothing, so there the layers must pass too."""
        announce("comparing layer by layer")
        leg.layers = self._layers()
        if self._is_approximate or not (self._is_smooth or self.tolerance.is_given or leg.passed):
            leg.passed = _all_pass(leg.layers)
        elif is_flat and not self.tolerance.is_given:
            leg.passed = leg.passed and _all_pass(leg.layers)

    def add_drift(self, leg: Leg) -> None:
        """How far each layer and its inputs are off in a plain run, where errors spread."""
        shared = set(self._shared_layers)
        names = [each.name for each in leg.layers if each.name in shared]
        wanted, got = self._watch_reference(names), self.candidate.run(self.samples, names)
        free = {output.name: output for output in leg.outputs} | {
            name: self._measure(name, got, wanted, declared=False) for name in names
        }
        origins = lineages(self.hub, names) if self.hub else {}
        for index, layer in enumerate(leg.layers):
            parents = [free[name] for name in origins[layer.name].parents] if layer.name in origins else []
            leg.layers[index] = replace(
                layer,
                drift=free[layer.name].size,
                parents=tuple(parent.name for parent in parents),
                parents_drift=max((parent.size for parent in parents), default=0.0),
            )

    def _watch_reference(self, names: Sequence[str]) -> list[Run]:
        if not self.known or not self.known[0].tensors.keys() >= set(names):
            self.known = self.reference.run(self.samples, names)
        return [Run(run.outputs, {name: run.tensors[name] for name in names}) for run in self.known]

    def _measure(self, name: str, got: Sequence[Run], wanted: Sequence[Run], *, declared: bool) -> Difference:
        ours, theirs = ([run.tensors[name] for run in runs] for runs in (got, wanted))
        return measure(self.candidate.layers[name], ours, theirs, self.tolerance, declared=declared)

    def _outputs(
        self, got: Sequence[Run], wanted: Sequence[Run], *, declared: bool = False, noise: Sequence[float] = ()
    ) -> list[Difference]:
        ports = [*self.candidate.outputs, *self.states][: min(len(got[0].outputs), len(wanted[0].outputs))]
        found = [
            measure(
                port,
                [run.outputs[index].reshape(self._state_shape(index, run, wanted[0])) for run in got],
                [run.outputs[index] for run in wanted],
                self.tolerance,
                declared=declared,
                noise=noise[index] if noise else 0.0,
            )
            for index, port in enumerate(ports)
        ]
        failed = [index for index, each in enumerate(found) if not each.passed]
        for index in failed:
            if (other := _swapped_with(got, wanted, index, failed)) is not None:
                found[index] = replace(found[index], problem=f"is in the place of the output {ports[other].name!r}")
        return found

    def _state_shape(self, index: int, run: Run, like: Run) -> tuple[int, ...]:
        """A state is only fed back, so its shape is the target's own business."""
        return (run if index < len(self.candidate.outputs) else like).outputs[index].shape

    def _noise(self, wanted: Sequence[Run]) -> list[float]:
        """How far the reference's own outputs move when its inputs change in the last bit."""
        nudged = [[np.nextafter(x, np.zeros_like(x)) if x.dtype.kind == "f" else x for x in s] for s in self.samples]
        moved = self._outputs(self.reference.run(nudged), wanted)
        return [0.0 if output.problem else _NOISE_MARGIN * output.worst for output in moved]

    def _layers(self) -> list[Difference]:
        names = self._shared_layers
        wanted = self._watch_reference(names)
        got = self.candidate.run_forced(self.samples, [run.tensors for run in wanted])
        layers = [self._measure(name, got, wanted, declared=True) for name in names]
        outputs = self._outputs(got, wanted, declared=True)
        return layers + [output for output in outputs if output.name not in names or not output.passed]


def _swapped_with(got: Sequence[Run], wanted: Sequence[Run], index: int, places: Sequence[int]) -> int | None:
    """Which of the other `places` holds what is wanted at `index`, if one is far nearer than its own."""

    def gap(place: int) -> float:
        pairs = [(a.outputs[place].ravel(), b.outputs[index].ravel()) for a, b in zip(got, wanted, strict=True)]
        return sum(np.abs(a.astype(np.float64) - b).sum() if a.size == b.size else np.inf for a, b in pairs)

    gaps = {place: gap(place) for place in places}
    nearer = [place for place in places if gaps[place] < gaps[index] / 10 < np.inf]
    return min(nearer, key=gaps.__getitem__, default=None)


def _all_pass(differences: Sequence[Difference]) -> bool:
    return all(difference.passed for difference in differences)
