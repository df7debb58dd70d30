"""Lines up the layers of two unrelated models, and gives them the error bounds of rounding alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bridge.checking.alignment.adapter import Adapter
from bridge.checking.alignment.sketches import sketch_candidate, sketch_reference
from bridge.checking.alignment.tensors import match_tensors
from bridge.checking.differences import Comparer
from bridge.checking.lineage import Lineage, is_narrow_integer, is_quantized, layer_results, lineages
from bridge.checking.runtimes.open import LoadedModel
from bridge.hub.tensors import Port
from bridge.hub.values import is_float
from bridge.progress import announce

# Two right kernels differ by a rounding or two in some elements: in half of them, where all are ties. A wrong zero
# point moves them all.
_STEPS, _SHARE = 2.0, 0.75
_OF_16_BITS = 0.005  # of their range: 16-bit kernels use coarse tables and multipliers
_GROWTH = 1, 4, 8  # of those limits, by how many mixing layers follow a rounding that has no match
_DOUBTS = 8  # how many matches may be dropped as mistaken


def align_layers(comparer: Comparer, *, candidate: Adapter, first: LoadedModel, second: LoadedModel) -> Comparer:
    """A comparer like this one, whose candidate shows the inner tensors that match the reference's."""
    announce("matching the inner tensors")
    ports = _comparable(first)
    others = {
        k: port for k, port in second.runner.layers.items() if is_narrow_integer(port.dtype) or is_float(port.dtype)
    }
    expected = sketch_reference(comparer.reference, ports, comparer.samples)
    actual = sketch_candidate(second.runner, others, candidate.candidate_samples(comparer.samples), expected)
    matches = match_tensors(expected, actual)

    quantized = any(each.hub and is_quantized(each.hub) for each in (first, second))
    lineage_of = lineages(first.hub, matches, quantized=quantized) if first.hub else {}
    layers = {name: _with_error_bound(ports[name], lineage_of) for name in matches}
    bounds = {port.name: port.bound for port in first.outputs}
    outputs = []
    for port in candidate.outputs:
        operator = ports[port.name].origin if port.name in ports else None
        output = replace(port, origin=operator).with_bound(relative=bounds[port.name].relative)
        outputs.append(_with_error_bound(output, lineage_of))

    def with_layers(names: Sequence[str]) -> Comparer:
        return replace(comparer, candidate=candidate.showing({name: layers[name] for name in names}, outputs, matches))

    best = with_layers(list(matches))
    # A false match fails, and so do the layers that are then given its values. After a true fault, those pass.
    for _ in range(_DOUBTS):
        faults = _faults(best)
        if not faults or faults[0] not in matches or matches[faults[0]].is_sure:
            break
        without = with_layers([name for name in best.layers if name != faults[0]])
        if len(_faults(without)) >= max(len(faults) - 1, 1):
            break
        best = without
    return best


def _faults(comparer: Comparer) -> list[str]:
    return [layer.name for layer in comparer.isolated if not layer.passed]


def _comparable(model: LoadedModel) -> dict[str, Port]:
    """The tensors to match. In a quantized model, only quantized ones: another model need not have the others."""
    known = model.runner.layers
    ports = {mark.name: mark for mark in layer_results(model.hub) if mark.name in known} if model.hub else known
    integers = {name: port for name, port in ports.items() if is_narrow_integer(port.dtype)}
    floats = {name: port for name, port in ports.items() if is_float(port.dtype)}
    if 4 * len(integers) >= len(floats) and (model.hub is None or is_quantized(model.hub)):
        return integers
    return {name: port for name, port in ports.items() if name in integers or name in floats}


def _with_error_bound(port: Port, lineage_of: Mapping[str, Lineage]) -> Port:
    # An ncnn model does not say what its layers mean, but its manifest has scales.
    lineage = lineage_of.get(port.name) or Lineage(step=float(port.quantization is not None))
    if not lineage.step:
        return port
    growth = _GROWTH[min(lineage.depth, len(_GROWTH) - 1)]
    is_wide = port.dtype.itemsize == 2 and is_narrow_integer(port.dtype)
    relative = max(port.bound.relative, _OF_16_BITS if is_wide else 0.0)
    if port.bound.steps > _STEPS:  # the frontend knows this operator, with all the roundings inside it
        return port.with_bound(relative=relative)
    return port.with_bound(
        steps=max(port.bound.steps, _STEPS * lineage.step) * growth,
        relative=relative * growth,
        share=min(_SHARE * growth, 1.0),
    )
