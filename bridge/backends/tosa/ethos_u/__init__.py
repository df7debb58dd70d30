"""Fits a TOSA graph to an Ethos-U NPU, and finds the source operators that stay in the way."""

from collections.abc import Iterable

import numpy as np

from bridge.backends.tosa.blocks import NARROW, BlockBuilder, dims
from bridge.backends.tosa.ethos_u.limits import U85, beyond_every_npu, is_float, lacking
from bridge.backends.tosa.ethos_u.rewrites import REWRITES
from bridge.backends.tosa.lowering import Findings
from bridge.errors import Blocker
from bridge.hub.refusals import blocker
from bridge.hub.values import origin_of
from bridge.passes.quantization.to_integer import KERNELS
from bridge.tosa.graph import Block, DType, Graph, Operator, Tensor
from bridge.tosa.levels import beyond_8k

_CONVERSIONS = frozenset({"DequantizeLinear", "QuantizeLinear", "DEQUANTIZE", "QUANTIZE"})
_MOVES = frozenset({"IDENTITY", "RESHAPE", "TRANSPOSE"})


def title(npu: str) -> str:
    return f"TOSA for the {npu.title()}"


def fit(block: Block, npu: str, findings: Findings) -> None:
    """Replaces the operators that the NPU lacks, where others give the same bits."""
    kept, tiled = BlockBuilder(), {}
    for op in block.operators:
        if op.kind == "TILE" and op.inputs[0].data is not None:
            tiled[op.outputs[0]] = op.inputs[0].data
        replacement = None
        if op.kind in REWRITES and not is_float(op) and lacking(op, npu):
            replacement = _replacement(_with_constant_indices(op, tiled), npu)
        for each in replacement or [op]:
            kept.add(each)
            if op in findings.sources:
                findings.sources[each] = findings.sources[op]
    block.operators = kept.block(block.name, block.inputs, block.outputs).operators


def _with_constant_indices(op: Operator, tiled: dict[Tensor, np.ndarray]) -> Operator:
    """A GATHER along an inner axis has its indices tiled, once for each batch."""
    if (
        op.kind != "GATHER"
        or (data := tiled.get(indices := op.inputs[1])) is None
        or data.shape != (1, dims(indices)[1])
    ):
        return op
    return Operator(op.kind, [op.inputs[0], Tensor("", indices.dtype, data.shape, data)], op.outputs)


def _replacement(op: Operator, npu: str) -> list[Operator] | None:
    """Operators of which the last gives the very tensor that `op` gave, so that its readers and probes stay."""
    e = BlockBuilder()
    if (result := REWRITES[op.kind](e, op)) is None:
        return None
    if not e.operators or e.operators[-1].outputs != [result]:
        e.op("IDENTITY", result)
    e.operators[-1].outputs = op.outputs
    return None if any(lacking(each, npu) for each in e.operators) else e.operators


def obstacles(graph: Graph, npu: str, findings: Findings) -> list[Blocker]:
    """Each source operator that keeps Vela from putting the whole graph on the NPU."""
    block = graph.main
    reasons = _floats(block, findings)
    readers: dict[Tensor, list[str]] = {tensor: ["output"] for tensor in block.outputs}
    for op in block.operators:
        for tensor in op.inputs:
            readers.setdefault(tensor, []).append(op.kind)
    for op in block.operators:
        if is_float(op):
            continue
        need = lacking(op, npu) or (npu != U85 and _unfused_int48(op, readers, block))
        if reason := beyond_every_npu(op):
            reasons[op] = reason
        elif need:
            other = "" if npu == U85 else f", or use --npu {U85}"
            reasons[op] = f"it needs {need}, which this NPU lacks; export the model without that{other}"
        elif excess := beyond_8k(Graph(Block(block.name, [], [], [op]))):
            reasons[op] = f"Vela takes TOSA's level 8K, and {excess}; export a smaller model"
    return [
        blocker(findings.sources[op], reasons[op])
        if op in findings.sources
        else Blocker("output" if op.kind == "IDENTITY" else "state", op.name, "", reasons[op])
        for op in block.operators
        if op in reasons
    ]


def _unfused_int48(op: Operator, readers: dict[Tensor, list[str]], block: Block) -> str | None:
    """The U55 holds 48 bits only between a convolution and its one RESCALE."""
    if any(x.dtype is DType.INT48 and x in block.inputs for x in op.inputs):
        return "an input of 48 bits"
    is_fused = all(readers.get(tensor) == ["RESCALE"] for tensor in op.outputs if tensor.dtype is DType.INT48)
    return None if is_fused else "a tensor of 48 bits"


def _floats(block: Block, findings: Findings) -> dict[Operator, str]:
    """The float operators that the user can do something about. A conversion beside another goes away with that."""
    floats = [op for op in block.operators if is_float(op)]
    conversions = {
        op for op in floats if op in findings.sources and origin_of(findings.sources[op]).kind in _CONVERSIONS
    }
    passive = [op for op in floats if op in conversions or op.kind in _MOVES]
    at_ends = _reached(block.inputs, [(op, op.inputs, op.outputs) for op in passive])
    at_ends |= _reached(block.outputs, [(op, op.outputs, op.inputs) for op in reversed(passive)])
    narrow = (x for op in block.operators for x in (*op.inputs, *op.outputs) if x.dtype in NARROW)
    is_quantized = any(x.data is None for x in narrow)
    is_passive = set(passive)
    reasons = {op: _why_float(op, findings, is_quantized) for op in floats if op not in is_passive}
    sources = {op: origin_of(findings.sources[op]) for op in at_ends & conversions}
    per_channel = {sources[op] for op in sources if op.kind == "MUL" and any(map(_is_vector, op.inputs))}
    for op, origin in sources.items():
        advice = "quantize it with one scale, and give --integer-io" if origin in per_channel else "give --integer-io"
        reasons[op] = f"it converts a float input or output, and no Ethos-U has floats; {advice}"
    return reasons or {op: _why_float(op, findings, is_quantized) for op in floats}


def _is_vector(x: Tensor) -> bool:
    return x.data is not None and x.data.size > 1


def _why_float(op: Operator, findings: Findings, is_quantized: bool) -> str:
    if not is_quantized:
        return "it computes in float, which no Ethos-U has; quantize the model to int8 first"
    if op in findings.sources and origin_of(findings.sources[op]).kind in KERNELS:
        advice = "quantize its operands and its result to int8, each with one scale, or export the model without it"
        return f"it stays float, which no Ethos-U has; {advice}"
    return "it stays float, which no Ethos-U has; export the model without it, and run that part on the CPU"


def _reached(ends: Iterable[Tensor], steps: Iterable[tuple[Operator, list[Tensor], list[Tensor]]]) -> set[Operator]:
    """The operators that float `ends` lead to. Each step is an operator with its near and its far tensors."""
    tensors, found = {tensor for tensor in ends if tensor.dtype.is_float}, set()
    for op, near, far in steps:
        if not tensors.isdisjoint(near):
            found.add(op)
            tensors.update(tensor for tensor in far if tensor.dtype.is_float and tensor.data is None)
    return found
