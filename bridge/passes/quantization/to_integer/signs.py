"""Turns uint8 quantized values into int8, less 128, and uint16 likewise. TOSA computes only in signed types."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import prune, redirect, set_inputs, walk
from bridge.hub.fixed_point import split
from bridge.hub.marks import mark_of, set_mark
from bridge.hub.quantized import Affine, affine_of, moved_positions, quantize
from bridge.hub.requantize import by_parts
from bridge.hub.values import constant, data_of, dtype_of, inputs_of


def make_signed(graph: ir.Graph, unsigned: Collection[type]) -> None:
    """Each unsigned result is computed signed and turned back. Readers skip the turn, so that it seldom survives."""
    signed_forms: dict[ir.Value, ir.Value] = {}
    for node in list(walk(graph)):
        b, affine = Builder.at(node), affine_of(node)
        if affine is not None and affine.dtype.type in unsigned:
            x, signed = inputs_of(node)[0], Affine(affine.scale, _lowered(affine.zero_point), affine.axis)
            if node.op_type == "QuantizeLinear":
                _turn_back(b, node.outputs[0], quantize(b, x, signed), signed_forms)
            else:
                set_inputs(
                    node, [_signed_form(b, x, signed_forms), constant(signed.scale), constant(signed.zero_point)]
                )
        elif node.op_type in kinds.SELECTING and any(
            node.inputs[index] in signed_forms for index in moved_positions(node)
        ):
            _move_signed(b, node, signed_forms)
        elif node.op_type in ("ArgMax", "ArgMin", "Shape") and node.inputs[0] in signed_forms:
            node.replace_input_with(0, signed_forms[inputs_of(node)[0]])
    prune(graph)


def _move_signed(b: Builder, node: ir.Node, signed_forms: dict[ir.Value, ir.Value]) -> None:
    operands, moved = list(node.inputs), moved_positions(node)
    if node.op_type == "Pad" and len(moved) == 1:  # its implied filler is the unsigned 0
        operands[2:3], moved = [constant(0, dtype_of(node.outputs[0]))], [0, 2]
    operands = [
        _signed_form(b, x, signed_forms) if x is not None and index in moved else x for index, x in enumerate(operands)
    ]
    for old, new in zip(node.outputs, b.in_type(node, operands, _signed(dtype_of(node.outputs[0]))), strict=True):
        _turn_back(b, old, new, signed_forms)


def _signed(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _half(dtype: np.dtype) -> int:
    return 1 << 8 * dtype.itemsize - 1


def _lowered(unsigned: np.ndarray) -> np.ndarray:
    return np.asarray(unsigned ^ unsigned.dtype.type(_half(unsigned.dtype))).view(_signed(unsigned.dtype))


def _offset(b: Builder, x: ir.Value, to: np.dtype, **zero: int) -> ir.Value:
    mantissa, exponent = split(1)
    return by_parts(b, x, mantissa, exponent, to, twice=False, **zero)


def _signed_form(b: Builder, x: ir.Value, signed_forms: dict[ir.Value, ir.Value]) -> ir.Value:
    if (data := data_of(x)) is not None:
        return constant(_lowered(data), name=x.name)
    if x in signed_forms:
        return signed_forms[x]
    signed = _offset(b, x, _signed(dtype_of(x)), input_zp=_half(dtype_of(x)))
    if x.graph is b.graph:
        signed_forms[x] = signed
    return signed


def _turn_back(b: Builder, old: ir.Value, signed: ir.Value, signed_forms: dict[ir.Value, ir.Value]) -> None:
    if dtype_of(old).kind != "u":
        redirect(old, signed)
        return
    if (mark := mark_of(old)) is not None:
        set_mark(signed, mark.with_encoding(zero_point=mark.zero_point + _half(dtype_of(old))))
    unsigned = _offset(b, signed, dtype_of(old), output_zp=_half(dtype_of(old)))
    signed_forms[unsigned] = signed
    redirect(old, unsigned)
