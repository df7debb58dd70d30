"""What every runtime looks like to verification. All tensors are in the source's units and layout."""

import abc
import importlib.metadata
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bridge.checking.worker import RunFailure
from bridge.hub.model import Port, Probe, show

Sample = list[np.ndarray]  # one array for each input
Tensors = dict[str, np.ndarray]  # inner tensors, by their names in the source


class NotRunnable(Exception):
    """There is no runtime for this model here. The message says why, and how to get one."""


class NoRuntime(NotRunnable):
    """There is none to install either."""


@dataclass
class Run:
    outputs: list[np.ndarray]  # the model's own, and then its new states if the runtime shows them
    tensors: Tensors = field(default_factory=dict)


class Runner(abc.ABC):
    """A model in its runtime. Every run starts from the initial state."""

    runtime: str
    caveat = ""  # what a reader should know before trusting this runtime's answers
    inputs: list[Port]
    outputs: list[Port]
    layers: dict[str, Port]  # the inner tensors that it can show, in the order of computing

    @property
    def caveats(self) -> list[str]:
        return [self.caveat] if self.caveat else []

    @abc.abstractmethod
    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        """Raises RunFailure if the runtime refuses the model or a sample."""

    @abc.abstractmethod
    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        """Computes each of the `given` tensors, but lets later layers read the given one: no error can spread."""


def versioned(title: str, distribution: str) -> str:
    return f"{title} {importlib.metadata.version(distribution)}"


def first_probes(probes: Sequence[Probe]) -> dict[str, Probe]:
    """A source tensor may be carried twice; overwriting the first makes the second right."""
    found: dict[str, Probe] = {}
    for probe in probes:
        found.setdefault(probe.port.name, probe)
    return found


def ports_of(probes: Mapping[str, Probe]) -> dict[str, Port]:
    return {name: probe.port for name, probe in probes.items()}


def carried(probe: Probe, tensor: np.ndarray) -> np.ndarray:
    """`tensor` as the model holds it at `probe`."""
    array = probe.port.encode(tensor, probe.dtype)
    sizes = [size or 0 for size in probe.shape]
    if None not in probe.shape and array.size != math.prod(sizes):
        raise RunFailure(f"{probe.port.name!r} has the shape {list(tensor.shape)}, and not {show(probe.port.shape)}")
    return array if None in probe.shape else array.reshape(sizes)
