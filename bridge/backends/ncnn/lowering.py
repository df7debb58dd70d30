"""Walks the hub and hands each node to the function that makes its layers.

A value's blob holds its elements in their order, but in whatever shape came about. A hub Reshape therefore costs
nothing, and a Reshape layer appears only where a layer needs another shape.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from bridge.errors import Blocker, UnsupportedError
from bridge.hub.builder import Builder, Operand, new_graph
from bridge.hub.composites import EXPANSIONS
from bridge.hub.inference import Result
from bridge.hub.origin import Origin
from bridge.hub.refusals import blocker
from bridge.hub.registry import Registry
from bridge.hub.semantics import hints_of
from bridge.hub.shapes import Shape, Sizes, merged, own_axes, show
from bridge.hub.values import (
    FLOAT32,
    LARGEST_FLOAT32,
    attributes_of,
    data_of,
    dtype_of,
    inputs_of,
    new_value,
    shape_of,
    static_shape,
)
from bridge.ncnn.graph import MAX_RANK, Blob, Field, Layer, Net, natural, shape_params

# A handler adds layers and returns their blobs, or builds simpler hub operators and returns their values.
LAYERS = Registry("ncnn has no layer for {kind}; keep it outside the model, or use the ONNX or a TOSA target")

_LARGEST_BLOB = 2**31 - 1
# The handlers of these judge the types of their results themselves.
_ANY_RESULT_TYPE = frozenset({"ArgMax", "Cast", "Custom", "If", "Loop", "Unsupported"})


class Lowering(Builder):
    """A builder whose nodes turn into layers as soon as they are added."""

    def __init__(self, *, holds_integers: bool) -> None:
        super().__init__(new_graph(), Origin("interface", "input"))
        self.holds_integers = holds_integers
        self.net = Net()
        self.blobs: dict[ir.Value, Blob] = {}
        self._reshaped: dict[tuple[Blob | ir.Value, Sizes], Blob] = {}
        self._nodes: list[ir.Node] = []  # a stack, since a handler's own nodes are lowered meanwhile

    @property
    def source(self) -> ir.Node:
        """The node that is being lowered."""
        return self._nodes[-1]

    @property
    def result_shape(self) -> Sizes:
        return static_shape(self.source.outputs[0])

    def run(self, graph: ir.Graph) -> list[Blocker]:
        blockers = []
        for node in graph:
            self.stand_for(node)
            try:
                self._lower(node)
            except UnsupportedError as error:
                blockers.append(blocker(node, error))
                for value in filter(is_holdable, node.outputs):  # so that the nodes after it get their turn
                    self.add_input(value)
        return blockers

    def add_input(self, value: ir.Value) -> Blob:
        shape = natural(static_shape(value))
        self.blobs[value] = self.layer("Input", [], shape, **shape_params(shape))
        return self.blobs[value]

    def node(
        self,
        kind: str,
        operands: Sequence[Operand],
        results: Sequence[Result],
        attributes: Mapping[str, Any],
        domain: str = "",
    ) -> list[ir.Value]:
        outputs = super().node(kind, operands, results, attributes, domain)
        self._lower(self.graph[-1])
        return outputs

    def _lower(self, node: ir.Node) -> None:
        _require_floats(node)
        self._nodes.append(node)
        try:
            results = LAYERS.call(node.op_type, self, node.inputs, attributes_of(node))
        finally:
            self._nodes.pop()
        results = results if isinstance(results, list) else [results]
        if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
            raise UnsupportedError("ncnn computes only its first result; export the model without the others")
        for value, result in zip(node.outputs, results, strict=False):
            blob = result if isinstance(result, Blob) else self.blob(result)
            assert blob.size == math.prod(static_shape(value)), f"{self.origin} made {blob.shape} for {value.shape}"
            self.blobs[value] = blob

    def layer(self, kind: str, inputs: Sequence[Blob], shape: Sequence[int] | None = None, /, **fields: Field) -> Blob:
        """Adds a layer with one result, by default in the shape of its first input.

        The keywords are its parameters and weights, by their names in `LAYER_TYPES`.
        """
        return self.layer_with_results(kind, inputs, [inputs[0].shape if shape is None else shape], **fields)[0]

    def layer_with_results(
        self, kind: str, inputs: Sequence[Blob], shapes: Sequence[Sequence[int]], /, **fields: Field
    ) -> list[Blob]:
        """Adds a layer with one result for each of these shapes."""
        layer = Layer.of(kind, self.origin.name, inputs, fields)
        for shape in shapes:
            _require_holdable(tuple(shape))
        for array in layer.weights.values():
            _require_numbers(array)
        return self.net.add(layer, *shapes)

    def value(self, blob: Blob, shape: Sequence[int]) -> ir.Value:
        """Lets hub operators read a blob."""
        value = new_value(FLOAT32, tuple(shape))
        self.blobs[value] = blob
        return value

    def blob(self, x: ir.Value, shape: Sequence[int] | None = None) -> Blob:
        """`x` in this shape, or in the one that it has."""
        shape = tuple(shape or self.stored_shape(x))
        data = data_of(x)
        source = x if data is not None else self.blobs[x]
        while isinstance(source, Blob) and source.shape != shape and source.layer.kind == "Reshape":
            source = source.layer.inputs[0]
        if isinstance(source, Blob) and source.shape == shape:
            return source
        if (source, shape) not in self._reshaped:
            if isinstance(source, Blob):
                assert source.size == math.prod(shape), f"{self.origin} reshapes {source.shape} to {shape}"
                made = self.layer("Reshape", [source], shape, **shape_params(shape))
            else:
                made = self.layer("MemoryData", [], shape, data=np.asarray(data, np.float32), **shape_params(shape))
            self._reshaped[source, shape] = made
        return self._reshaped[source, shape]

    def stored_shape(self, x: ir.Value) -> Sizes:
        return self.blobs[x].shape if x in self.blobs else natural(static_shape(x))

    def within_three_axes(self, x: ir.Value) -> Blob:
        """`x` as a blob of at most three axes. Before release 20260526, some layers skip most of one with four."""
        shape = self.stored_shape(x)
        return self.blob(x, (shape[0], shape[1] * shape[2], shape[3]) if len(shape) == MAX_RANK else shape)

    def shapes_for(self, x: ir.Value, axes: Sequence[int]) -> Iterator[tuple[Sizes, list[int]]]:
        """Blob shapes that have these ascending axes of `x` as their own, and where. The cheapest comes first."""
        shape = static_shape(x)
        for option in (self.stored_shape(x), natural(shape), merged(shape, axes)):
            if len(option) <= MAX_RANK and (found := own_axes(option, shape, axes)) is not None:
                yield option, found

    def along(self, x: ir.Value, axis: int, most_axes: int = MAX_RANK) -> tuple[Blob, int]:
        """`x` in a shape that has this axis as one of its own, and which."""
        options = self.shapes_for(x, [axis % len(shape_of(x))])
        shape, (found,) = next(option for option in options if len(option[0]) <= most_axes)
        return self.blob(x, shape), found


def is_holdable(value: ir.Value) -> bool:
    return _fits_a_blob(shape_of(value))


def _fits_a_blob(shape: Shape) -> bool:
    return 0 < math.prod(size or 0 for size in shape) <= _LARGEST_BLOB


def _require_holdable(shape: Shape) -> None:
    if not _fits_a_blob(shape):
        why = "is known only at run time" if None in shape else "is empty, or too large for ncnn"
        raise UnsupportedError(f"its tensor of the shape {show(shape)} {why}")


def finite(data: np.ndarray) -> np.ndarray:
    """`data` with the largest float in the place of an infinity, which a .param file cannot hold."""
    data = data.astype(np.float32, copy=False)
    if np.isfinite(data).all():
        return data
    _require_numbers(data)
    return np.clip(data, -LARGEST_FLOAT32, LARGEST_FLOAT32)


def _require_numbers(data: np.ndarray) -> None:
    if np.isnan(data).any():
        raise UnsupportedError("it has a NaN among its constants, which ncnn's kernels do not keep")


def _require_floats(node: ir.Node) -> None:
    """Refuses a node that float32 blobs cannot compute.

    Booleans are 0 and 1. Integers are left only as indices, or where the pass that emulates them gave up.
    """
    if reason := hints_of(node).stays_integer:
        raise UnsupportedError(f"{reason}; ncnn computes in float32, and the ONNX and TOSA targets keep integers")
    for value in [*(value for value in inputs_of(node) if data_of(value) is None), *node.outputs]:
        _require_holdable(shape_of(value))
    for value in node.outputs if node.op_type not in _ANY_RESULT_TYPE else ():
        if dtype_of(value) not in (FLOAT32, np.bool_):
            raise UnsupportedError(f"it computes in {dtype_of(value)}, and ncnn in float32; export the model in that")


LAYERS.update({kind: EXPANSIONS[kind] for kind in ("Custom", "Unsupported")})  # these only refuse


@LAYERS.register("If", "Loop", "Scan")
def _control_flow(b: Lowering, *inputs: ir.Value, **bodies: Any) -> NoReturn:
    raise UnsupportedError("ncnn has no control flow; unroll it when exporting, or use the ONNX or a TOSA target")
