"""Finds the fixed-point softmax that TOSA expresses with some forty operators, and puts a float Softmax in its place.

Its products need 64 bits, so a float target cannot follow its operators. Exporters vary them, so it is
recognised by its outline alone, and then run: on probe inputs it must be within a quantization step of its replacement.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder, new_graph
from bridge.hub.composites import expand
from bridge.hub.editing import replace
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.model import COMPOSITE_DOMAIN, Hub
from bridge.hub.quantized import Affine, dequantize, quantize
from bridge.hub.shapes import Shape
from bridge.hub.values import (
    attributes_of,
    axes_of,
    constant,
    data_of,
    dtype_of,
    inputs_of,
    is_static,
    origin_of,
    producer,
    scalar_of,
    shape_of,
    static_shape,
    static_sizes,
)

_SHARES = [Affine.of(1 / 256, -128, np.int8), Affine.of(1 / 255, -128, np.int8)]  # LiteRT's, and onnxruntime's
_LONGEST_CHAIN = 100
_PROBE_ELEMENTS = 2**16


def replace_integer_softmaxes(hub: Hub) -> None:
    for node in [node for node in hub.graph if node.op_type == "ReduceMax"]:
        if node.graph is None or (chain := _outline(node)) is None:
            continue
        beta = _beta(chain)
        if beta and (shares := _output_quantization(chain, beta)) is not None:
            _substitute(chain, beta, shares)
            hub.note("the integer softmax is computed in float, and may be one step off")


@dataclasses.dataclass(frozen=True)
class _Chain:
    nodes: list[ir.Node]  # from the one that widens the input to the one that gives 8 bits again
    axis: int
    length: int

    @property
    def input(self) -> ir.Value:
        return inputs_of(self.nodes[0])[0]


def _outline(maximum: ir.Node) -> _Chain | None:
    """Elementwise operators and lookups on one int8 tensor, with a maximum and a sum along one axis."""
    first, axes = producer(maximum.inputs[0], "Cast", "Rescale"), axes_of(maximum)
    if first is None or dtype_of(inputs_of(first)[0]) != np.int8 or not axes or len(axes) > 1:
        return None
    whole = shape_of(first.outputs[0])
    nodes, inside, readers = [first], {first.outputs[0]}, [use.node for use in first.outputs[0].uses()]
    while dtype_of(nodes[-1].outputs[0]) != np.int8:
        ready = (n for n in readers if all(x in inside or data_of(x) is not None for x in inputs_of(n)))
        if (node := next(ready, None)) is None or not _fits(node, axes, whole) or len(nodes) > _LONGEST_CHAIN:
            return None
        nodes.append(node)
        inside.add(node.outputs[0])
        readers = [each for each in readers if each is not node] + [use.node for use in node.outputs[0].uses()]
    length = whole[axes[0]]
    has_one_sum = [node.op_type for node in nodes].count("ReduceSum") == 1
    is_alike = shape_of(nodes[-1].outputs[0]) == whole
    if not (length and has_one_sum and is_alike and _fits(first, axes, whole)):
        return None
    return _Chain(nodes, axes[0], length)


def _fits(node: ir.Node, axes: list[int], whole: Shape) -> bool:
    """`whole` is the input's shape. A lookup may leave it, as GATHER must, if nothing else computes meanwhile."""
    if node.op_type in ("GatherND", "Reshape"):
        x = inputs_of(node)[1 if node.op_type == "GatherND" else 0]
        is_whole = None not in whole and is_static(x) and math.prod(static_shape(x)) == math.prod(static_sizes(whole))
        return is_whole and (node.op_type == "Reshape" or _entries(node) is not None)
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(whole))
    shapes = {shape_of(x) for x in inputs_of(node) if data_of(x) is None}
    if node.op_type != "Cast" and not shapes <= {whole, reduced}:
        return False
    if node.op_type in ("ReduceMax", "ReduceSum"):
        return axes_of(node) == axes and node.attributes.get_int("keepdims", 1) == 1
    numbers = [x for x in inputs_of(node) if data_of(x) is not None and node.op_type != "Table"]
    is_integer = dtype_of(node.outputs[0]).kind in "biu"
    return node.op_type in kinds.ELEMENTWISE and is_integer and None not in map(scalar_of, numbers)


def _entries(gather: ir.Node) -> np.ndarray | None:
    """The table of a TOSA GATHER that looks every index up in the same list of numbers."""
    table = data_of(gather.inputs[0])
    if table is None or table.ndim != 3 or table.shape[2] != 1 or gather.attributes.get_int("batch_dims") != 1:
        return None
    return table[0, :, 0] if shape_of(inputs_of(gather)[1])[-1] == 1 and (table == table[:1]).all() else None


def _run(nodes: Sequence[ir.Node], rows: np.ndarray) -> np.ndarray | None:
    """The result of the chain `nodes` for the int8 `rows`, by constant folding."""
    b, known = Builder(new_graph(), origin_of(nodes[0])), {inputs_of(nodes[0])[0]: constant(rows, np.int8)}
    for node in nodes:
        if node.op_type == "Reshape":
            result = known[inputs_of(node)[0]]
        elif node.op_type == "GatherND":
            entries, indices = _entries(node), data_of(known[inputs_of(node)[1]])
            if entries is None or indices is None or indices.min() < 0 or indices.max() >= len(entries):
                return None
            result = constant(entries[indices], entries.dtype)
        else:
            result = _folded(b, node, known)
        known[node.outputs[0]] = result
    return data_of(result)


def _folded(b: Builder, node: ir.Node, known: Mapping[ir.Value, ir.Value]) -> ir.Value:
    is_table, is_reduction = node.op_type == "Table", node.op_type in kinds.REDUCTIONS
    operands = [
        x if x is None else known.get(x) or constant(data_of(x) if is_table else scalar_of(x), dtype_of(x))
        for x in node.inputs[: 1 if is_reduction else None]
    ]
    if node.domain == COMPOSITE_DOMAIN:
        return expand(b, node, operands)[0]
    axes = [[1]] if is_reduction else []
    return b.op(node.op_type, *operands, *axes, **attributes_of(node))


def _beta(chain: _Chain) -> float | None:
    """The input's scale times the softmax's own beta, from the exponentials that the tables give."""
    total = next(node for node in chain.nodes if node.op_type == "ReduceSum")
    last = inputs_of(total)[0].producer()
    assert last is not None
    powers = _run(chain.nodes[: chain.nodes.index(last) + 1], np.arange(127, -129, -1).reshape(1, -1))
    if powers is None or powers.size != 256 or not 0 <= powers[0, 1] <= powers[0, 0] > 0:
        return None
    shares = powers[0] / powers[0, 0]
    gap = max(1, int(np.count_nonzero(shares > 0.1)) - 1)  # far enough to fall, and still with many digits
    return -math.log(max(shares[gap], 1e-9)) / gap or None


def _output_quantization(chain: _Chain, beta: float) -> Affine | None:
    """The one that brings a float softmax nearest to the chain, if within a step on rows of every spread."""
    random, count = np.random.default_rng(0), max(8, min(512, _PROBE_ELEMENTS // chain.length))
    spreads = np.geomspace(1, 256, count).reshape(-1, 1)
    rows = np.floor(random.random((count, chain.length)) * spreads + random.random((count, 1)) * (256 - spreads)) - 128
    rows[::2, random.integers(chain.length)] = 127  # a clear winner
    powers = np.exp(beta * (rows - rows.max(1, keepdims=True)))
    if (actual := _run(chain.nodes, rows)) is None:
        return None
    real = powers / powers.sum(1, keepdims=True)
    gaps = {shares: np.abs(shares.quantized(real).astype(np.int32) - actual) for shares in _SHARES}
    nearest = min(gaps, key=lambda shares: gaps[shares].sum())
    return nearest if gaps[nearest].max() <= 1 else None


def _zero_point(chain: _Chain) -> int:
    """A softmax is the same with any. That of the operator before it makes a matching QDQ pair."""
    if chain.nodes[0].op_type == "Rescale":
        return chain.nodes[0].attributes.get_int("input_zp", 0)
    x = chain.input
    while (move := producer(x, *kinds.REARRANGING)) is not None:
        x = inputs_of(move)[0]
    rescale = producer(x, "Rescale")
    return 0 if rescale is None else rescale.attributes.get_int("output_zp", 0)


def _substitute(chain: _Chain, beta: float, affine: Affine) -> None:
    last = chain.nodes[-1]
    b = Builder.at(last)
    real = dequantize(b, chain.input, Affine.of(beta, _zero_point(chain), np.int8))
    shares = quantize(b, b.op("Softmax", real, axis=chain.axis), affine)
    if (mark := mark_of(last.outputs[0])) is not None:
        set_mark(shares, mark.with_bound(steps=1, share=0.5))
    replace(last, [shares])
