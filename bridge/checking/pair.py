"""Compares any two models, whatever made them."""

import dataclasses

from bridge.checking import inputs
from bridge.checking.adapting import Adapted, Selected, feed
from bridge.checking.comparing import Comparison
from bridge.checking.locating import compare_layers
from bridge.checking.measuring import Tolerance, precision_of
from bridge.checking.pairing import LAYOUT_HINT, Pair, pair, partners
from bridge.checking.report import Leg, Report
from bridge.checking.runner import Run
from bridge.checking.subjects import Subject, without_dynamic_batch
from bridge.checking.trials import find_inputs
from bridge.checking.worker import RunFailure
from bridge.errors import InvalidModelError, UsageError
from bridge.hub.editing import walk
from bridge.hub.model import show
from bridge.hub.values import dtype_of
from bridge.options import CheckOptions
from bridge.progress import announce


def check_pair(first: Subject, second: Subject, options: CheckOptions, layout: str | None) -> Report:
    leg = Leg(first.title, second.title)
    report = Report([leg], options.samples, list(dict.fromkeys(first.runner.caveats + second.runner.caveats)))
    entries = _input_pairs(first, second, layout)
    ports = [dataclasses.replace(each.ours, shape=each.shape) for each in entries]
    announce(f"running {first.title}")
    try:
        trial = find_inputs(inputs.candidates(ports, first.hub, options), first.runner)
    except RunFailure as error:
        raise InvalidModelError(f"{first.title} does not run: {error}") from error
    samples, report.samples = trial.samples, len(trial.samples)
    report.notes += trial.notes
    report.tried = ports, samples
    announce(f"running {second.title}")
    try:
        own = second.runner.run([feed(entries, sample) for sample in samples])
        exits = _output_pairs(first, second, trial.runs[0], own[0], layout, report)
        reference = Selected(first.runner, [each.ours for each in exits.values()], list(exits))
        wanted = reference.select(trial.runs)
        candidate = Adapted(second.runner, entries, list(exits.values()), wanted)
        comparison = Comparison(reference, candidate, samples, _tolerance(first, second, options), first.hub)
        comparison.end_to_end(leg, wanted, candidate.adapt(own))
        if not leg.passed or options.layers or trial.is_flat:
            layered = compare_layers(comparison, candidate, leg, first, second, is_flat=trial.is_flat)
            if not leg.passed or options.layers:
                layered.add_drift(leg)
    except RunFailure as error:
        leg.passed, leg.reason = False, f"{second.file.path.name} does not run: {error}"
        return report
    if not leg.passed and (assumed := [each.ours for each in (*entries, *exits.values()) if each.is_assumed]):
        shape = f"{assumed[0].name!r} {show(assumed[0].shape)}"
        raise UsageError(f"the models differ unless {shape} has another layout in the second; {LAYOUT_HINT}")
    return report


def _input_pairs(first: Subject, second: Subject, layout: str | None) -> list[Pair]:
    pairs = []
    for index, place in partners(first.inputs, second.inputs, "input").items():
        ours, theirs = first.inputs[index], second.inputs[place]
        if second.is_bare:
            ours = without_dynamic_batch(ours)
        if (found := pair(ours, theirs, place, layout)) is None:
            raise UsageError(f"the models take different inputs: {ours}, and {theirs}")
        pairs.append(found)
    return pairs


def _output_pairs(
    first: Subject, second: Subject, ours: Run, theirs: Run, layout: str | None, report: Report
) -> dict[int, Pair]:
    """By their place in `first`, in the shapes that came out. One that does not fit is kept, and fails later."""
    places, pairs = partners(first.outputs, second.outputs, "output"), {}
    if len(first.outputs) != len(second.outputs):
        shared = {first.outputs[index].name for index in places}
        lone = ", ".join(repr(port.name) for port in (*first.outputs, *second.outputs) if port.name not in shared)
        report.legs.append(Leg(first.title, second.title, reason=f"only one of them has the outputs {lone}"))
    for index, place in places.items():
        port = dataclasses.replace(first.outputs[index], shape=ours.outputs[index].shape, steps=0.0, relative=0.0)
        other = dataclasses.replace(second.outputs[place], shape=theirs.outputs[place].shape)
        if port.quantization is None and (port.dtype.kind, other.dtype.str[1:]) == ("i", f"u{port.dtype.itemsize}"):
            port = dataclasses.replace(port, dtype=other.dtype)  # TOSA's integers have no sign
        pairs[index] = pair(port, other, place, layout) or Pair(port, other, place, ())
    return pairs


def _tolerance(first: Subject, second: Subject, options: CheckOptions) -> Tolerance:
    nodes = (node for each in (first, second) if each.hub for node in walk(each.hub.graph))
    return Tolerance(precision_of({dtype_of(y) for node in nodes for y in node.outputs}), options.atol, options.rtol)
