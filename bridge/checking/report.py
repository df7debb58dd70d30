"""What verification measured."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.checking.given import save_samples
from bridge.checking.runner import Sample
from bridge.files import writing
from bridge.hub.model import Port
from bridge.options import PathLike
from bridge.text import as_columns, counted

UNMEASURED = sys.float_info.max  # the error of a tensor with a `problem`; JSON has no infinity


@dataclass(frozen=True)
class Difference:
    """How one tensor of two models differs, over all samples. Integer tensors are measured in steps."""

    name: str
    operator: str  # that makes it in the source
    is_integer: bool
    worst: float  # also the smallest `atol` that would pass
    mean: float
    scale: float  # the largest magnitude in the reference
    limit: float
    passed: bool
    problem: str = ""  # where the size of the error is not the reason to fail
    cosine: float | None = None
    top1: float | None = None  # the share of rows whose largest element is in the same place
    histogram: dict[str, int] = field(default_factory=dict)
    # Of a layer, in a plain run where errors spread, as `size` measures them:
    drift: float | None = None
    parents: tuple[str, ...] = ()  # the compared tensors that it is computed from
    parents_drift: float = 0.0

    def __str__(self) -> str:
        if self.problem:
            return self.problem
        return f"off by up to {self.amount(self.size)}" if self.worst else "equal"

    @property
    def size(self) -> float:
        """The worst error in steps, or as a share of the largest value."""
        return self.worst if self.is_integer else min(self.worst / (self.scale or 1), UNMEASURED)

    def amount(self, size: float) -> str:
        if self.is_integer:
            return f"{size:.3g} step{'s' * (size != 1)}"
        return f"{size:.1e} of its range" if self.scale else f"{size:.1e}"

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.passed, self.size


@dataclass
class Leg:
    """One comparison of two models, each in its own runtime."""

    reference: str
    candidate: str
    outputs: list[Difference] = field(default_factory=list)  # end to end
    layers: list[Difference] = field(default_factory=list)  # each on the reference's own inputs, where needed
    passed: bool | None = None  # None if it was not run
    reason: str = ""  # why it was not run, or failed without a figure

    @property
    def first_fault(self) -> Difference | None:
        return None if self.passed else next((layer for layer in self.layers if not layer.passed), None)

    def __str__(self) -> str:
        return f"{self.reference} vs {self.candidate}: {self.finding}"

    @property
    def finding(self) -> str:
        if self.reason:
            return f"{'not run' if self.passed is None else 'failed'}: {self.reason}"
        if not self.outputs:
            return "no outputs to compare"
        worst = max(self.outputs, key=lambda output: output.severity)
        overall = f"output {worst.name!r} {worst}" if worst.worst or worst.problem else "equal"
        if fault := self.first_fault:
            return f"{overall}; {_location(fault)}"
        if self.passed and (good := [layer for layer in self.layers if layer.passed]):
            layer = max(good, key=lambda layer: layer.severity)
            each = "equal" if layer.worst == 0 else f"within their limits (worst: {layer})"
            return f"{counted(len(good), 'layer')} {each}; end to end, {overall}"
        return overall

    def output_rows(self) -> list[list[str]]:
        rows = [["output", "worst error", "mean error", "unit", "cosine", "top-1 agrees", "passes with"]]
        for each in self.outputs:
            figures = [f"{each.worst:.3g}", f"{each.mean:.3g}", "steps" if each.is_integer else "value"]
            figures += [f"{each.cosine or 0:.6f}", "" if each.top1 is None else f"{each.top1:.0%}"]
            figures += [f"--atol {_rounded_up(each.worst)}"]
            rows.append([repr(each.name), *(figures if each.cosine is not None else [each.problem] + [""] * 5)])
        return rows

    def layer_rows(self) -> list[list[str]]:
        """Integer tensors are measured in steps, and floats as a share of their largest value."""
        rows = [["operator", "on right inputs", "limit", "in a plain run", "its inputs there", "unit", "", "tensor"]]
        for each in self.layers:
            limit = each.limit if each.is_integer else each.limit / (each.scale or 1)
            sizes = each.size, limit, each.drift, each.parents_drift
            figures = ["" if size in (None, UNMEASURED) else f"{size:.3g}" for size in sizes]
            verdict = "" if each.passed else "WRONG"
            rows.append([each.operator, *figures, "steps" if each.is_integer else "of range", verdict, repr(each.name)])
        return rows


def _location(fault: Difference) -> str:
    text = f"it first goes wrong at {fault.operator} {fault.name!r}: {fault} on the right inputs"
    if fault.drift is None or not fault.parents:
        return text
    state = f"are off by only {fault.parents_drift:.3g}" if fault.parents_drift else "are equal"
    return f"{text} (the tensors before it, {', '.join(map(repr, fault.parents))}, {state})"


def _rounded_up(number: float) -> str:
    """To three digits, of which the last is worth at most 1%."""
    text = f"{number:.3g}"
    return text if float(text) >= number else f"{number * 1.006:.3g}"


@dataclass
class Report:
    """What was compared, and how near it was. A conversion has two legs, one on each side of the hub."""

    legs: list[Leg]
    samples: int
    notes: list[str] = field(default_factory=list)
    tried: tuple[Sequence[Port], Sequence[Sample]] | None = field(default=None, repr=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether nothing that was run disagrees."""
        return all(leg.passed is not False for leg in self.legs)

    @property
    def complete(self) -> bool:
        """Whether every leg was run."""
        return all(leg.passed is not None for leg in self.legs)

    @property
    def verdict(self) -> str:
        if not self.passed:
            return "the outputs differ"
        ran = sum(leg.passed is not None for leg in self.legs)
        on = f"on {counted(self.samples, 'input')}"
        if self.complete:
            return f"verified {on}"
        return f"partly checked {on}: {ran} of {len(self.legs)} comparisons ran" if ran else "not checked"

    def to_dict(self) -> dict[str, Any]:
        legs = [
            dataclasses.asdict(leg) | {"first_fault": leg.first_fault and leg.first_fault.name} for leg in self.legs
        ]
        verdict = {"verdict": self.verdict, "passed": self.passed, "complete": self.complete}
        return verdict | {"legs": legs, "samples": self.samples, "notes": self.notes}

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(f"  {leg}" for leg in self.legs)])

    def tables(self, *, layers: bool = False) -> str:
        """The figures of each output, and of each layer if asked."""
        parts = []
        for leg in self.legs:
            if leg.outputs and len(self.legs) > 1:
                parts.append(f"{leg.reference} vs {leg.candidate}")
            if leg.outputs:
                parts.append(as_columns(leg.output_rows()))
            if layers and leg.layers:
                parts.append(as_columns(leg.layer_rows()))
        return "\n\n".join(parts)

    def save_inputs(self, path: PathLike) -> bool:
        """As an .npz file that `inputs=` takes. False if no inputs were run."""
        if self.tried is None or not self.tried[0]:
            return False
        with writing(Path(path)) as staged:
            save_samples(staged, *self.tried)
        return True

    def save_page(self, path: PathLike) -> None:
        """As one HTML page that needs no other file."""
        from bridge.checking.page import render

        with writing(Path(path)) as staged:
            staged.write_text(render(self), "utf-8", "backslashreplace")
