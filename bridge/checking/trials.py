"""Chooses inputs that prove something: the models take them, and the outputs are finite and move."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.checking.runner import Run, Runner, Sample
from bridge.checking.worker import RunFailure, RunTimeout


@dataclass
class Trial:
    samples: list[Sample]
    runs: list[Run]
    witness_runs: list[Run] | None = None
    witness_failure: RunFailure | None = None

    @property
    def is_flat(self) -> bool:
        first, *others = self.runs
        pairs = (pair for run in others for pair in zip(first.outputs, run.outputs, strict=True))
        return bool(others and self.samples[0]) and all(a.tobytes() == b.tobytes() for a, b in pairs)

    @property
    def notes(self) -> list[str]:
        return ["the outputs did not move with the inputs; give real ones with --inputs"] if self.is_flat else []


def find_inputs(candidates: Iterable[list[Sample]], model: Runner, witness: Runner | None = None) -> Trial:
    """The best inputs that `model` takes. Those that `witness` takes too are better."""
    telling: list[Trial] = []
    dull: list[Trial] = []
    failure = RunFailure("there are no inputs")
    timeout: RunTimeout | None = None  # of the witness, which is then not asked again

    def is_witnessed(trial: Trial) -> bool:
        nonlocal timeout
        if witness is None or timeout is not None:
            trial.witness_failure = timeout
            return True
        try:
            trial.witness_runs = witness.run(trial.samples)
        except RunFailure as error:
            trial.witness_failure = error
            if isinstance(error, RunTimeout):
                timeout = error
        return trial.witness_runs is not None

    for samples in candidates:
        try:
            trial = Trial(samples, model.run(samples))
        except RunTimeout:
            raise
        except RunFailure as error:
            failure = error
            continue
        is_telling = _is_finite(trial.runs) and not trial.is_flat
        if is_telling and is_witnessed(trial):
            return trial
        (telling if is_telling else dull).append(trial)
    dull.sort(key=lambda trial: not _is_finite(trial.runs))
    if not telling + dull:
        raise failure
    return next(filter(is_witnessed, dull), (telling + dull)[0])


def _is_finite(runs: Sequence[Run]) -> bool:
    return all(np.isfinite(output.astype(np.float64)).all() for run in runs for output in run.outputs)
