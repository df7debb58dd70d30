"""The hub as MLIR text in the TOSA dialect."""

from pathlib import Path

from bridge.backends.tosa import describe, legalize
from bridge.hub.model import Hub, Written
from bridge.mlir.printing import write_mlir
from bridge.options import Options


def write(hub: Hub, path: Path, options: Options) -> Written:
    graph, probes = legalize(hub, options.npu)
    with path.open("wb") as file:
        write_mlir(graph, file)
    return describe(hub, graph, path, probes)
