"""Runs an ncnn file in half precision, as Arm CPUs and GPUs do by default, and puts in fp32 what fails there."""

import statistics
from collections.abc import Sequence

from bridge.backends.ncnn.param_writer import ParamWriter
from bridge.checking.differences import Measured
from bridge.checking.inputs.choose import InputSet
from bridge.checking.lineage import lineages
from bridge.checking.measurement import Gauge
from bridge.checking.report import HalfPrecision, Report
from bridge.checking.runtimes.base import Sample
from bridge.checking.runtimes.ncnn import HAS_HALVES, NcnnRunner
from bridge.checking.tolerance import Tolerance
from bridge.hub.model import Hub
from bridge.hub.values import is_float
from bridge.progress import announce
from bridge.text import counted

_USELESS = 0.05  # the mean error, as a share of an output's largest value, in half of the samples


def report_half_precision(runner: NcnnRunner, samples: Sequence[Sample], report: Report) -> list[Measured]:
    """Reports and returns how far half precision moves each output. Empty for a file that it does not apply to."""
    if (in_halves := runner.in_half_precision()) is None:
        return []
    announce("running ncnn in half precision")
    runs = list(zip(in_halves.run(samples), runner.run(samples), strict=True))
    outputs = []
    for index, port in enumerate(runner.outputs):
        gauge = Gauge(port, Tolerance(compares_nan=False), is_output=True, bounded=False)
        outputs.append(Measured(gauge, [gauge.measure(a.outputs[index], b.outputs[index]) for a, b in runs]))
    report.half_precision = HalfPrecision([each.difference for each in outputs], is_simulated=not HAS_HALVES)
    return outputs


def protect_from_half_precision(
    runner: NcnnRunner, writer: ParamWriter, hub: Hub, inputs: InputSet, report: Report
) -> None:
    """Puts in fp32 the layers that would overflow in half precision, or all of them if it ruins an output.

    This may write the .param file again, so it comes before that is compared. `hub` is the reference.
    """
    samples = inputs.samples
    if writer.half_layers and (overflowing := writer.overflowing(runner.peaks(samples))):
        writer.write(overflowing)
        report.notes.append(
            f"{counted(len(overflowing), 'more layer')}, from {overflowing[0].name!r} on, would overflow in half "
            "precision and stay in fp32; if real inputs are smaller than those tried, give --inputs or --input-range"
        )
    origins = lineages(hub, ())
    for output in report_half_precision(runner, samples, report):
        # After a pick, a flip next to a tie changes much and means little.
        is_smooth = is_float(output.gauge.port.dtype) and not origins[output.name].jump
        usual = output.measurements[: len(samples) - inputs.resized]
        typical = statistics.median(x.total / max(x.count, 1) / (x.scale or 1) for x in usual)
        if output.difference.problem or (is_smooth and typical > _USELESS):
            writer.write(writer.half_layers)
            report.notes.append(f"all layers stay in fp32, since half precision ruins output {output.name!r}")
            report.half_precision = None
            return
        if report.half_precision and origins[output.name].jump:
            report.half_precision.jumping.add(output.name)
