"""The profiles and extensions that a consumer needs to run a graph."""

from typing import NamedTuple

from bridge.tosa.graph import Graph
from bridge.tosa.operators import OPERATORS
from bridge.tosa.signatures import mode, named_inputs

_ROUNDING_NEEDS = {"DOUBLE_ROUND": ("PRO-INT", "EXT-DOUBLEROUND"), "INEXACT_ROUND": ("PRO-INT", "EXT-INEXACTROUND")}


class Requirements(NamedTuple):
    profiles: tuple[str, ...]  # "PRO-FP", "PRO-INT"
    extensions: tuple[str, ...]  # such as "EXT-INT16"; "EXT-INT64" is of the 1.1 draft


def requirements(graph: Graph) -> Requirements:
    """The profiles and extensions that a valid graph needs, sorted. Where either profile will do, it is PRO-INT."""
    needs: set[str] = set()
    stored = OPERATORS["IDENTITY"].modes  # those of CONST too
    for block in graph.main.walk():
        tensors = [*block.inputs, *block.outputs]
        for op in block.operators:
            tensors += op.inputs
            needs.update(OPERATORS[op.kind].modes.get(mode(op), ()))
            needs.update(_ROUNDING_NEEDS.get(op.attributes.get("rounding_mode", ""), ()))
            if any(operand.constant and tensor.data is None for operand, tensor in named_inputs(op)):
                needs.add("EXT-DYNAMIC")
        needs.update(need for tensor in tensors for need in stored.get((tensor.dtype,), ()))
    profiles = sorted(need for need in needs if need.startswith("PRO"))
    return Requirements(tuple(profiles or ["PRO-INT"]), tuple(sorted(needs.difference(profiles))))
