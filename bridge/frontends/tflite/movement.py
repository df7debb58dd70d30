"""Operators that move elements without reading them. They treat quantized values as any other integers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow import blocks, shaping, slicing
from bridge.frontends.tensorflow.checks import integer, integers, length_of, require, require_alike
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.operands import one_scale, zero_of
from bridge.frontends.tflite.tensors import Complex, is_quantized
from bridge.hub.quantized import dequantize, quantize
from bridge.hub.semantics import IntegerKernel
from bridge.hub.values import constant, dtype_of, rank_of, shape_of

Numbers = ir.Value | Complex

OPERATORS.update(
    {
        "BROADCAST_ARGS": shaping.broadcast_shapes,
        "BROADCAST_TO": shaping.broadcast_to,
        "BATCH_TO_SPACE_ND": blocks.batch_to_space,
        "FILL": shaping.fill,
        "MIRROR_PAD": slicing.mirror_pad,
        "ONE_HOT": shaping.one_hot,
        "RANGE": shaping.summed_range,
        "RANK": shaping.rank,
        "REVERSE_V2": slicing.reverse_listed,
        "SLICE": slicing.slice_by_size,
        "TILE": shaping.tile,
        "ZEROS_LIKE": shaping.zeros_like,
    }
)


def _on_parts(move: Callable[..., ir.Value], b: Lowering, x: Numbers, *operands: Any, **options: Any) -> Numbers:
    """A Fourier transform of one axis is exported as one of two, between operators that change the shape."""
    if isinstance(x, Complex):
        return Complex(*(move(b, part, *operands, **options) for part in x))
    return move(b, x, *operands, **options)


@OPERATORS.register("RESHAPE")
def _reshape(b: Lowering, x: Numbers, shape: ir.Value | None = None, *, new_shape: Sequence[int]) -> Numbers:
    """Old files have the shape in the options, where [0] stands for a scalar."""
    if shape is None or rank_of(shape) != 1 or dtype_of(shape) != np.int32:
        shape = constant([] if tuple(new_shape) == (0,) else new_shape, np.int32)
    return _on_parts(shaping.reshape, b, x, shape)


@OPERATORS.register("SQUEEZE")
def _squeeze(b: Lowering, x: Numbers, *, squeeze_dims: Sequence[int]) -> Numbers:
    return _on_parts(shaping.squeeze, b, x, squeeze_dims=squeeze_dims)


@OPERATORS.register("EXPAND_DIMS", "TRANSPOSE")
def _rearrange(b: Lowering, x: Numbers, axes: ir.Value) -> Numbers:
    return _on_parts(shaping.transpose if b.operator.kind == "TRANSPOSE" else shaping.expand_dims, b, x, axes)


@OPERATORS.register("SHAPE")
def _shape(b: Lowering, x: Numbers) -> ir.Value:
    return b.cast(b.shape(x.real if isinstance(x, Complex) else x), b.result_type)


def _on_one_scale(b: Lowering, parts: Sequence[ir.Value]) -> list[ir.Value]:
    """Only the uint8 kernels bring the parts to the result's scale; the others insist on it."""
    require_alike(*parts)
    if not is_quantized(b.result):
        return list(parts)
    target, found = one_scale(b.result), []
    for index, part in enumerate(parts):
        if not (source := one_scale(b.tensor(index))).equals(target):
            if source.dtype != np.uint8 or b.operator.kind != "CONCATENATION":
                raise UnsupportedError("LiteRT does not join parts of different scales either; requantize them first")
            b.state(kernel=IntegerKernel("Copy", is_unsigned=True, integer_only=b.depth > 1))
            b.allow(steps=1)
            part = quantize(b, dequantize(b, part, source), target)
        found.append(part)
    return found


@OPERATORS.register("CONCATENATION")
def _concatenation(b: Lowering, first: ir.Value, *rest: ir.Value, axis: int, activation: str) -> ir.Value:
    require(activation == "NONE", "it takes no fused activation")
    return shaping.concat(b, _on_one_scale(b, [first, *rest]), axis)


@OPERATORS.register("PACK")
def _pack(b: Lowering, first: ir.Value, *rest: ir.Value, axis: int) -> ir.Value:
    return slicing.pack(b, _on_one_scale(b, [first, *rest]), axis)


@OPERATORS.register("UNPACK")
def _unpack(b: Lowering, x: ir.Value, *, axis: int) -> list[ir.Value]:
    return slicing.unpack(b, x, axis, len(b.operator.outputs))


@OPERATORS.register("SPLIT")
def _split(b: Lowering, axis: ir.Value, x: ir.Value) -> list[ir.Value]:
    return slicing.split(b, x, integer(axis, "axis"), len(b.operator.outputs))


@OPERATORS.register("SPLIT_V")
def _split_v(b: Lowering, x: ir.Value, sizes: ir.Value, axis: ir.Value) -> list[ir.Value]:
    return slicing.split(b, x, integer(axis, "axis"), integers(sizes, "sizes", len(b.operator.outputs)))


@OPERATORS.register("STRIDED_SLICE")
def _strided_slice(
    b: Lowering, x: ir.Value, begin: ir.Value, end: ir.Value, strides: ir.Value, *, offset: bool, **masks: int
) -> ir.Value:
    """With `offset`, each end counts from its begin."""
    if offset:
        has_masks = any(bits for name, bits in masks.items() if name != "shrink_axis_mask")
        if has_masks or min(integers(strides, "strides"), default=1) < 0:
            raise UnsupportedError("an offset with masks or negative strides is not handled; export it with plain ends")
        require_alike(begin, end)
        sizes = b.cast(b.op("Slice", b.shape(x), [0], [length_of(begin, "begin")]), dtype_of(begin))
        end = b.op("Add", b.op("Where", b.op("Less", begin, 0), b.op("Add", begin, sizes), begin), end)
    return slicing.strided_slice(b, x, begin, end, strides, **masks)


def _filler(b: Lowering) -> ir.Value | None:
    return constant(zero_of(b), b.result_type) if is_quantized(b.result) else None


@OPERATORS.register("PAD", "PADV2")
def _pad(b: Lowering, x: ir.Value, paddings: ir.Value, filler: ir.Value | None = None) -> ir.Value:
    if (filler := filler or _filler(b)) is not None:
        require_alike(x, filler)
        require(set(shape_of(filler)) <= {1}, "its constant value should be one number")
    return slicing.pad(b, x, paddings, filler)


@OPERATORS.register("SPACE_TO_BATCH_ND")
def _space_to_batch(b: Lowering, x: ir.Value, block_shape: ir.Value, paddings: ir.Value) -> ir.Value:
    require(dtype_of(x) == b.result_type, "its input and its result should have the same type")
    return blocks.space_to_batch(b, x, block_shape, paddings, zero_of(b))


@OPERATORS.register("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _depth_and_space(b: Lowering, x: ir.Value, *, block_size: int) -> ir.Value:
    move = blocks.depth_to_space if b.operator.kind == "DEPTH_TO_SPACE" else blocks.space_to_depth
    return move(b, x, block_size)
