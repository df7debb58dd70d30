"""Verifies a conversion: the source in its own runtime, the hub in onnxruntime, and the files in the target's."""

from dataclasses import dataclass, replace

from bridge.checking import inputs
from bridge.checking.comparing import Comparison
from bridge.checking.measuring import Tolerance, precision_of
from bridge.checking.report import Leg, Report
from bridge.checking.runner import NotRunnable, Runner
from bridge.checking.runtimes.onnx import for_hub
from bridge.checking.subjects import runtime_of
from bridge.checking.trials import find_inputs
from bridge.checking.worker import RunFailure, Worker
from bridge.errors import UnsupportedError
from bridge.files import ModelFile
from bridge.formats import Source, Target
from bridge.hub.editing import walk
from bridge.hub.model import Hub, Port, Written
from bridge.hub.values import dtype_of, inputs_of
from bridge.options import CheckOptions, Options
from bridge.progress import announce


@dataclass(frozen=True)
class Job:
    file: ModelFile
    source: Source
    reference: Hub  # as near to the source as the hub gets
    prepared: Hub  # what the backend was given
    target: Target
    written: Written
    options: Options


def check_conversion(job: Job, options: CheckOptions) -> Report:
    first, second = Leg(job.source.title, "the hub"), Leg("the hub", job.target.title)
    report = Report([first, second], options.samples)
    dtypes = (dtype_of(value) for node in walk(job.reference.graph) for value in (*inputs_of(node), *node.outputs))
    tolerance = Tolerance(precision_of(set(dtypes)), options.atol, options.rtol)
    with Worker(options.timeout) as worker:
        try:
            hub = for_hub(job.reference, worker)
        except UnsupportedError as error:
            first.reason = second.reason = "; ".join(dict.fromkeys(each.reason for each in error.blockers))
            return report
        first.candidate = second.reference = f"hub ({hub.runtime})"
        source = _source_runner(job, first, report, worker)
        announce("running the source and the hub")
        try:
            trial = find_inputs(inputs.candidates(job.reference.inputs, job.reference, options), hub, source)
        except RunFailure as error:
            first.passed, first.reason = False, f"the hub does not run: {error}"
            second.reason = "the hub does not run"
            return report
        if trial.witness_failure is not None:
            first.reason = f"the source's own runtime fails: {trial.witness_failure}"
        report.samples, report.tried = len(trial.samples), (job.reference.inputs, trial.samples)
        report.notes += trial.notes
        try:
            leg = first
            if source is not None and trial.witness_runs is not None:
                comparison = Comparison(source, hub, trial.samples, tolerance, job.reference)
                comparison.fill(first, trial.witness_runs, trial.runs, is_flat=False, detailed=options.layers)
            leg = second
            announce(f"running the result in {job.target.title}")
            target = runtime_of(job.target.name).for_written(job.written, job.prepared, worker)
            second.candidate = f"{job.target.title} ({target.runtime})"
            comparison = Comparison(hub, target, trial.samples, tolerance, job.reference, _states(job))
            got = target.run(trial.samples)
            comparison.fill(second, trial.runs, got, is_flat=trial.is_flat, detailed=options.layers)
        except NotRunnable as error:
            leg.reason = str(error)
        except RunFailure as error:
            if trial.witness_failure is not None and str(error) == str(trial.witness_failure):
                leg.reason = "its runtime rejects the inputs just as the source's does; give valid ones with --inputs"
            else:
                leg.passed, leg.reason = False, str(error)
    return report


def _states(job: Job) -> list[Port]:
    """What rounds the weights moves a state as far as an output."""
    relative = max((port.relative for port in job.written.outputs or ()), default=0.0)
    return [
        replace(state.port, name=f"state {state.name}", steps=state.steps, relative=relative)
        for state in job.prepared.states
    ]


def _source_runner(job: Job, leg: Leg, report: Report, worker: Worker) -> Runner | None:
    try:
        runner: Runner = runtime_of(job.source.name).for_source(job.file, job.reference, job.options, worker)
    except NotRunnable as error:
        leg.reason = str(error)
        return None
    leg.reference = f"{job.source.title} ({runner.runtime})"
    report.notes += runner.caveats
    return runner
