"""Makes one model look like another: its inputs, outputs and inner tensors in the other's names, layouts and units."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from bridge.checking.matching import Match, fit
from bridge.checking.pairing import Pair
from bridge.checking.runner import Run, Runner, Sample, Tensors
from bridge.hub.model import Port
from bridge.hub.values import is_float, limits_of

_REFIT = 0.03  # how far a fitted scale may move once the layer has the right inputs


def feed(pairs: Sequence[Pair], sample: Sample) -> Sample:
    given = {pair.index: pair.forward(tensor) for pair, tensor in zip(pairs, sample, strict=True)}
    return [given[index] for index in sorted(given)]


class Adapted(Runner):
    """It runs only on the samples that `wanted` are the reference's answers to."""

    def __init__(self, inner: Runner, inputs: list[Pair], outputs: list[Pair], wanted: Sequence[Run]) -> None:
        self.runtime = inner.runtime
        self.inputs, self.outputs = [pair.ours for pair in inputs], [pair.ours for pair in outputs]
        self.layers = {}
        self._matches: Mapping[str, Match] = {}
        self._seen: Sequence[Tensors] = ()
        self._inner, self._inputs, self._outputs, self._wanted = inner, inputs, outputs, wanted

    def showing(
        self, layers: dict[str, Port], outputs: list[Port], matches: Mapping[str, Match], seen: Sequence[Tensors]
    ) -> "Adapted":
        """A twin with these inner tensors and limits. `seen` are its own tensors in a plain run, for their shapes."""
        twin = copy.copy(self)
        twin.layers, twin.outputs, twin._matches, twin._seen = layers, outputs, matches, seen
        return twin

    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        runs = self.run_inner(samples, [self._matches[name].name for name in watch])
        return [self._decode(run, wanted, watch, {}) for run, wanted in zip(runs, self._wanted, strict=True)]

    def adapt(self, runs: Sequence[Run]) -> list[Run]:
        return [self._decode(run, wanted, (), {}) for run, wanted in zip(runs, self._wanted, strict=True)]

    def run_inner(self, samples: Sequence[Sample], watch: Sequence[str]) -> list[Run]:
        return self._inner.run([feed(self._inputs, sample) for sample in samples], watch)

    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        theirs = [
            {self._matches[name].name: self._encode(self._matches[name], x, seen) for name, x in tensors.items()}
            for tensors, seen in zip(given, self._seen, strict=True)
        ]
        runs = self._inner.run_forced([feed(self._inputs, sample) for sample in samples], theirs)
        each = zip(runs, self._wanted, given, strict=True)
        return [self._decode(run, wanted, list(tensors), tensors) for run, wanted, tensors in each]

    def _encode(self, match: Match, tensor: np.ndarray, seen: Tensors) -> np.ndarray:
        like, array = seen[match.name], match.port.encode(tensor, np.dtype(np.float64))
        if not is_float(like.dtype):
            array = np.clip(np.rint(array), *limits_of(like.dtype))
        return array.astype(like.dtype).reshape(like.shape)

    def _decode(self, run: Run, wanted: Run, watch: Sequence[str], given: Tensors) -> Run:
        likes = zip(self._outputs, wanted.outputs, strict=True)
        outputs = [pair.backward(run.outputs[pair.index], like.shape) for pair, like in likes]
        tensors = {}
        for name in watch:
            match = self._matches[name]
            tensors[name] = match.port.decode(run.tensors[match.name])
            if match.is_fitted and name in given:
                scale, zero_point = fit(given[name].astype(np.float64), tensors[name])
                if abs(scale - 1) < _REFIT and abs(zero_point) < 1:
                    tensors[name] = tensors[name] / scale + zero_point
        return Run(outputs, tensors)


class Selected(Runner):
    """A model with only some of its outputs, those at `places`. It shows no state."""

    def __init__(self, inner: Runner, outputs: list[Port], places: Sequence[int]) -> None:
        self.runtime, self.inputs, self.outputs, self.layers = inner.runtime, inner.inputs, outputs, inner.layers
        self._inner, self._places = inner, places

    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        return self.select(self._inner.run(samples, watch))

    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        return self.select(self._inner.run_forced(samples, given))

    def select(self, runs: Sequence[Run]) -> list[Run]:
        return [Run([run.outputs[place] for place in self._places], run.tensors) for run in runs]
