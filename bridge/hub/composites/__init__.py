"""Operators for what no one ONNX operator says. Each has a constructor, and one expansion into standard ONNX.

Backends with a native form read the composite itself; that is how RESCALE stays one operator from TOSA to TOSA.
"""

from collections.abc import Collection

import onnx_ir as ir

from bridge.errors import Blocker, UnsupportedError
from bridge.hub.builder import Builder
from bridge.hub.composites import attention, bits, floats, linear, resize, scaling, signs
from bridge.hub.composites.expansions import EXPANSIONS
from bridge.hub.editing import replace, walk
from bridge.hub.model import COMPOSITE_DOMAIN
from bridge.hub.refusals import blocker
from bridge.hub.values import attributes_of

# The modules register their expansions as they are imported.
__all__ = ["EXPANSIONS", "attention", "bits", "expand", "expand_all", "floats", "linear", "resize", "scaling", "signs"]


def expand(b: Builder, node: ir.Node, inputs: Collection[ir.Value | None]) -> list[ir.Value]:
    """What the composite `node` computes from `inputs`, in standard ONNX."""
    results = EXPANSIONS.call(node.op_type, b, list(inputs), attributes_of(node))
    return [results] if isinstance(results, ir.Value) else list(results)


def expand_all(graph: ir.Graph) -> list[Blocker]:
    """Expands every composite, and returns those that have no standard form."""
    blockers = []
    for node in walk(graph):
        if node.domain == COMPOSITE_DOMAIN:
            try:
                replace(node, expand(Builder.at(node), node, node.inputs))
            except UnsupportedError as error:
                blockers.append(blocker(node, error))
    return blockers
