"""The hub as TOSA 1.0: a flatbuffer, or its JSON form."""

from pathlib import Path

from bridge.backends.tosa import casts, control, elementwise, indexing, layers, loops, movement, reductions, scaling
from bridge.backends.tosa.legalizing import legalize
from bridge.backends.tosa.lowering import LOWERINGS
from bridge.hub.model import Hub, Probe, Written
from bridge.options import Options
from bridge.text import counted
from bridge.tosa.graph import Graph
from bridge.tosa.levels import beyond_8k
from bridge.tosa.requirements import requirements
from bridge.tosa.writing import to_json, write_flatbuffer

__all__ = [
    "LOWERINGS",
    "casts",
    "control",
    "describe",
    "elementwise",
    "indexing",
    "layers",
    "legalize",
    "loops",
    "movement",
    "reductions",
    "scaling",
    "write",
]


def write(hub: Hub, path: Path, options: Options) -> Written:
    graph, probes = legalize(hub, options.npu)
    with path.open("wb") as file:
        if path.suffix.lower() == ".json":
            file.write(to_json(graph).encode())
        else:
            write_flatbuffer(graph, file)
    return describe(hub, graph, path, probes)


def describe(hub: Hub, graph: Graph, path: Path, probes: list[Probe]) -> Written:
    operators = list(graph.main.all_operators())
    if any(op.kind == "CUSTOM" for op in operators):
        hub.note("its CUSTOM operators are kept as they are; no runtime here knows them, so the model could not be run")
    if keys := list(hub.metadata):
        hub.note(f"TOSA has no place for the source's metadata ({', '.join(keys)}); the ONNX and ncnn targets keep it")
    if excess := beyond_8k(graph):
        hub.note(f"the model is beyond TOSA's level 8K, which some consumers enforce: {excess}")
    profiles, extensions = requirements(graph)
    count = counted(len(operators), "operator")
    return Written([path], probes, f"{count}, TOSA 1.0, needs {', '.join(profiles + extensions)}")
