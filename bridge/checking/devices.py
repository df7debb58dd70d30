"""Runs an ncnn file in half precision, as Arm CPUs and GPUs do by default, and puts in fp32 what fails there."""

import statistics
from collections.abc import Sequence

from bridge.backends.ncnn import encoding
from bridge.backends.ncnn.param_writer import ParamWriter
from bridge.checking.lineage import lineages
from bridge.checking.measurement import Gauge
from bridge.checking.report import HalfPrecision, Report
from bridge.checking.runtimes.base import Sample
from bridge.checking.runtimes.ncnn import NcnnRunner
from bridge.checking.runtimes.worker import Worker
from bridge.checking.tolerance import Tolerance
from bridge.hub.model import Hub
from bridge.hub.values import is_float
from bridge.progress import announce
from bridge.text import counted

_USELESS = 0.05  # the mean error, as a share of an output's largest value, in half of the samples


def protect_from_half_precision(
    runner: NcnnRunner, writer: ParamWriter, hub: Hub, samples: Sequence[Sample], report: Report, worker: Worker
) -> None:
    """It may write the .param file again, so it comes before that is compared. `hub` is the reference."""
    if not writer.half_layers:
        return
    announce("running the result in half precision")
    if overflowing := writer.overflowing(runner.peaks(samples)):
        writer.write(overflowing)
        report.notes.append(
            f"{counted(len(overflowing), 'layer')}, from {overflowing[0].name!r} on, would overflow in half precision "
            "and stay in fp32; if real inputs are smaller than those tried, --inputs or --input-range saves that"
        )
    if not writer.half_layers:
        return
    encoding.write_param(writer.simulation(), simulation := worker.new_folder() / "half.param")
    in_halves = runner.in_half_precision(simulation)
    exact, rounded = runner.run(samples), in_halves.run(samples)
    jumps, outputs = lineages(hub, ()), []
    for index, port in enumerate(runner.outputs):
        gauge = Gauge(port, Tolerance(compares_nan=False), is_output=True, bounded=False)
        found = [gauge.measure(a.outputs[index], b.outputs[index]) for a, b in zip(rounded, exact, strict=True)]
        # After a pick, a flip next to a tie changes much and means little.
        is_smooth = is_float(port.dtype) and not jumps[port.name].jump
        typical = statistics.median(each.total / max(each.count, 1) / (each.scale or 1) for each in found)
        if any(each.problem for each in found) or (is_smooth and typical > _USELESS):
            writer.write(writer.half_layers)
            report.notes.append(f"all layers stay in fp32, since half precision ruins output {port.name!r}")
            return
        outputs.append(gauge.summarize(found))
    report.half_precision = HalfPrecision(outputs, is_simulated=in_halves.is_simulated)
