"""Turns a TABLE into the QDQ group of an activation."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.builder import Builder, new_graph
from bridge.hub.composites import expand
from bridge.hub.quantized import Affine, quantize
from bridge.hub.tensors import ErrorBound
from bridge.hub.values import constant, data_of, dtype_of, inputs_of, limits_of, origin_of, producer, rank_of
from bridge.passes.quantization.to_qdq.activations import Fit, fit_activation
from bridge.passes.quantization.to_qdq.groups import BY_CHANCE
from bridge.passes.quantization.to_qdq.scales import Unit
from bridge.passes.quantization.to_qdq.writer import Writer

_CLEAR_OF_A_TIE = 0.4999  # float32 rounds an entry that is this near to its curve as the table does


@dataclass(frozen=True)
class ActivationGroup:
    node: ir.Node
    x: ir.Value
    fit: Fit

    @property
    def bound(self) -> ErrorBound:
        """If any entry differs, all the data may lie on that one."""
        return ErrorBound(1, BY_CHANCE if self.fit.error < _CLEAR_OF_A_TIE else 1.0)

    def scales(self) -> dict[ir.Value, float]:
        """Those that the activation fixes."""
        if self.fit.activation.degree is not None:
            return {}
        return {self.x: self.fit.parameter, self.node.outputs[0]: 1 / self.fit.gain}

    def ratios(self) -> list[Unit]:
        if (degree := self.fit.activation.degree) is None:
            return []
        return [Unit.of(self.x, degree) / Unit(self.fit.gain) / Unit.of(self.node.outputs[0])]

    def build(self, w: Writer) -> ir.Value:
        fit, degree = self.fit, self.fit.activation.degree
        scale = fit.parameter if degree is None else w.scales[self.x]
        result_scale = (1 if degree is None else scale**degree) / fit.gain
        real = fit.build(w, w.read(self.x, scale, fit.input_zero))
        return quantize(w, real, Affine.of(result_scale, fit.output_zero, dtype_of(self.node.outputs[0])))


def lookup_nodes(node: ir.Node) -> list[ir.Node]:
    """The lookup that ends in this narrow result, if one does: an 8-bit TABLE, or a 16-bit one and its RESCALE."""
    if node.op_type == "Table":
        return [node]
    table = producer(node.inputs[0], "Table") if node.op_type == "Rescale" else None
    return [table, node] if table is not None and dtype_of(table.outputs[0]) == np.int32 else []


def activation_group(nodes: list[ir.Node], zero_points: Mapping[ir.Value, int]) -> ActivationGroup:
    x, y = inputs_of(nodes[0])[0], nodes[-1].outputs[0]
    low, high = limits_of(dtype_of(x))
    values = results = np.arange(low, high + 1, dtype=dtype_of(x))
    for node in nodes:
        results = _run(node, results)
    if (fit := fit_activation(values, results, zero_points.get(x), zero_points.get(y))) is None:
        raise UnsupportedError("no activation is within a quantization step of the table")
    return ActivationGroup(nodes[-1], x, fit)


def _run(node: ir.Node, x: np.ndarray) -> np.ndarray:
    """The builder computes what it is given constants for."""
    parameters = inputs_of(node)[1:]
    if any(data_of(each) is None or (node.op_type == "Rescale" and rank_of(each)) for each in parameters):
        raise UnsupportedError("the table is not constant, or not the same for all channels")
    operands = [constant(x), *(constant(data_of(each)) for each in parameters)]
    result = data_of(expand(Builder(new_graph(), origin_of(node)), node, operands)[0])
    assert result is not None
    return result
