"""What an ONNX file requires, and the hub does not: standard operators only, and a value of its own for each output."""

from bridge.hub.builder import Builder
from bridge.hub.composites import expand_all
from bridge.hub.editing import graphs, prune
from bridge.hub.model import Hub
from bridge.hub.origin import Origin
from bridge.hub.refusals import refuse


def expand_composites(hub: Hub, target: str = "ONNX") -> None:
    """Refuses, in the name of `target`, the composites that have no standard form."""
    refuse(expand_all(hub.graph), target)


def separate_outputs(hub: Hub) -> None:
    """Copies each output that is also an input or another output, with an Identity."""
    prune(hub.graph)
    for graph in graphs(hub.graph):
        results = list(graph.outputs)
        graph.outputs.clear()
        Builder(graph, Origin("interface", "output")).finish(results)
