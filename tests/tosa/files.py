"""TOSA files in memory."""

import io

from bridge.mlir.printing import write_mlir
from bridge.tosa import reading
from bridge.tosa.writing import write_flatbuffer
from tests.harness import MODELS


def to_flatbuffer(graph, **options):
    write_flatbuffer(graph, file := io.BytesIO(), **options)
    return file.getvalue()


def to_mlir(graph):
    write_mlir(graph, file := io.BytesIO())
    return file.getvalue()


def network(dtype):
    """A function that gives the graph of the project's digits model, as those of `graphs` give theirs."""
    return lambda: reading.read((MODELS / f"digits_{dtype}.tosa").read_bytes())
