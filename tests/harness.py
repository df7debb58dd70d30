"""The one way that tests check a conversion: convert a tiny model, with both ends run in their real runtimes."""

from collections import Counter
from pathlib import Path

import onnx

import bridge
from bridge.formats import TARGETS
from bridge.tosa import reading

MODELS = Path(__file__).parents[1] / "models"


def check(source, to, *, exact=False, constant=0, **options):
    """Converts the file `source` beside itself. Every runtime must have run; `exact` allows no error at all.

    An output that never moves proves nothing, so only as many as `constant` says may be such.
    """
    output = source.with_name(f"converted{TARGETS[to].suffixes[0]}")
    conversion = bridge.convert(source, output, **options)
    assert conversion.report.complete, conversion.report
    still = "".join(note for note in conversion.notes if "did not move" in note)
    assert still.count("'") // 2 <= constant, still
    if exact:
        assert all(output.worst == 0 for leg in conversion.report.legs for output in leg.outputs), conversion.report
    return conversion


def operators(conversion):
    """How often each ONNX operator, TOSA operator or ncnn layer occurs in what was written."""
    model = conversion.files[0]
    if model.suffix == ".tosa":
        return Counter(op.kind for block in reading.read(model.read_bytes()).main.walk() for op in block.operators)
    if model.suffix == ".onnx":
        return Counter(node.op_type for node in onnx.load(model).graph.node)
    kinds = (line.split()[0] for line in model.read_text("utf-8").splitlines()[2:])
    return Counter(kind for kind in kinds if kind not in ("Input", "Split"))
