"""TOSA leaves an int32 sum undefined when it overflows, where other runtimes wrap around or have more bits.

A float that should become an int64 saturates at int32's ends instead.
Only its user knows which values a model will meet, so that is a note and no refusal.
"""

import numpy as np
import onnx_ir as ir

from bridge.backends.tosa.lowering import Findings
from bridge.backends.tosa.ranges import Ranges
from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.semantics import semantics_of
from bridge.hub.values import dtype_of, inputs_of, is_float, origin_of
from bridge.tosa.graph import Graph

_SUMS = ("Abs", "Add", "MatMul", "Neg", "ReduceSum", "Sub")  # not Mul: TOSA's MUL keeps the low bits


def note_overflow(hub: Hub, graph: Graph, findings: Findings) -> None:
    nodes = (findings.sources[op] for op in graph.main.all_operators() if op in findings.sources)
    origins = list(dict.fromkeys(origin_of(node) for node in nodes if _may_overflow(node, findings.ranges)))
    if origins:
        more = f" and {len(origins) - 1} more" if origins[1:] else ""
        hub.note(f"the result is right only while values stay in the range of int32 at {origins[0]}{more}")


def _may_overflow(node: ir.Node, ranges: Ranges) -> bool:
    result = node.outputs[0]
    dtype, mark = dtype_of(result), mark_of(result)
    if dtype.kind not in "iu" or dtype.itemsize < 4:
        return False
    saturates = node.op_type == "Cast" and dtype.itemsize == 8 and is_float(dtype_of(inputs_of(node)[0]))
    if node.op_type not in _SUMS and not saturates:
        return False
    if mark is None or mark.quantization:  # a step of a quantized operator, and not the source's own arithmetic
        return False
    if semantics_of(node).overflow == "undefined":  # so TOSA takes nothing away
        return False
    return result not in ranges.known or not ranges.fits(result, np.int32)
