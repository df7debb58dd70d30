"""Compares the layers of two models that declare nothing about each other. The limits are those of rounding alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bridge.checking.adapting import Adapted
from bridge.checking.comparing import Comparison
from bridge.checking.lineage import Lineage, is_codes, layer_results, lineages
from bridge.checking.matching import match_tensors
from bridge.checking.report import Leg
from bridge.checking.runner import Tensors
from bridge.checking.subjects import Subject
from bridge.hub.model import Port
from bridge.hub.values import is_float
from bridge.progress import announce

# Two right kernels differ by a rounding or two in some elements: in half of them, where all are ties. A wrong zero
# point moves them all.
_STEPS, _SHARE = 2.0, 0.75
_WORDS = 0.005  # of their range, for 16-bit codes: their kernels use coarse tables and multipliers
_GROWTH = 1, 4, 8  # of those limits, by how many mixing layers follow a rounding that has no match
_DOUBTS = 8  # how many matches may be dropped as mistaken


def compare_layers(
    comparison: Comparison, candidate: Adapted, leg: Leg, first: Subject, second: Subject, *, is_flat: bool
) -> Comparison:
    """Fills in the layers of `leg`, and returns the comparison that has those."""
    announce("matching the inner tensors")
    ours = _comparable(first)
    theirs = {name: port for name, port in second.runner.layers.items() if is_codes(port.dtype) or is_float(port.dtype)}
    known = comparison.reference.run(comparison.samples, list(ours))
    wanted = [run.tensors for run in known]
    seen = [run.tensors for run in candidate.run_inner(comparison.samples, list(theirs))]
    matches = match_tensors(_steady(ours, wanted), _steady(theirs, seen), wanted, seen)

    origins = lineages(first.hub, matches) if first.hub else {}
    layers = {name: _with_slack(ours[name], origins) for name in matches}
    declared = {port.name: port.relative for port in first.outputs}
    outputs = [_with_slack(replace(port, relative=declared[port.name]), origins) for port in candidate.outputs]

    def compare(names: Sequence[str]) -> tuple[Comparison, Leg]:
        shown = candidate.showing({name: layers[name] for name in names}, outputs, matches, seen)
        attempt, result = replace(comparison, candidate=shown, known=known), replace(leg)
        attempt.by_layer(result, is_flat=is_flat)
        return attempt, result

    best, result = compare(list(matches))
    # A false match fails, and so do the layers that are then given its values. After a true fault, those pass.
    for _ in range(_DOUBTS):
        faults = _faults(result)
        if len(faults) < 2 or faults[0] not in matches or matches[faults[0]].is_sure:
            break
        without, other = compare([name for name in best.candidate.layers if name != faults[0]])
        if len(_faults(other)) >= len(faults) - 1:
            break
        best, result = without, other
    leg.layers, leg.passed = result.layers, result.passed or (leg.passed and not is_flat)
    return best


def _faults(leg: Leg) -> list[str]:
    return [layer.name for layer in leg.layers if not layer.passed]


def _comparable(subject: Subject) -> dict[str, Port]:
    """In a quantized model only the codes: its other tensors are stages that another model need not have."""
    known = subject.runner.layers
    ports = {mark.name: mark for mark in layer_results(subject.hub) if mark.name in known} if subject.hub else known
    codes = {name: port for name, port in ports.items() if is_codes(port.dtype)}
    floats = {name: port for name, port in ports.items() if is_float(port.dtype)}
    return codes if 4 * len(codes) >= len(floats) else {k: p for k, p in ports.items() if k in codes or k in floats}


def _steady(ports: Mapping[str, Port], runs: Sequence[Tensors]) -> dict[str, Port]:
    """Those whose shape does not depend on the data."""
    return {name: port for name, port in ports.items() if all(run[name].shape == runs[0][name].shape for run in runs)}


def _with_slack(port: Port, origins: Mapping[str, Lineage]) -> Port:
    # An ncnn model does not say what its layers mean, but its manifest has scales.
    origin = origins.get(port.name) or Lineage(step=float(port.quantization is not None))
    if not origin.step:
        return port
    growth = _GROWTH[min(origin.depth, len(_GROWTH) - 1)]
    is_wide = port.dtype.itemsize == 2 and is_codes(port.dtype)
    return replace(
        port,
        steps=max(port.steps, _STEPS * origin.step) * growth,
        relative=max(port.relative, _WORDS if is_wide else 0.0) * growth,
        share=min(_SHARE * growth, 1.0),
    )
