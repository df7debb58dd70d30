"""What a TFLite tensor is in the hub."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import require
from bridge.hub.quantized import Affine
from bridge.hub.shapes import Shape
from bridge.hub.tensors import Port
from bridge.hub.values import FLOAT32, constant
from bridge.tflite.constants import decode
from bridge.tflite.graph import Tensor


class Complex(NamedTuple):
    real: ir.Value
    imaginary: ir.Value


class Handle(NamedTuple):
    """The name by which operators refer to a resource variable."""

    container: str
    name: str


# A quantized tensor is held as its quantized values.
Item = ir.Value | Complex | Handle


def dtype_or_stand_in(tensor: Tensor) -> np.dtype:
    """The tensor's type, or a stand-in where the result of a refused operator has one that the hub lacks."""
    dtype = tensor.type.dtype
    return FLOAT32 if dtype is None or dtype.kind == "c" else dtype


def require_supported(tensor: Tensor) -> None:
    if tensor.unsupported:
        raise UnsupportedError(f"tensor {tensor.name!r} {tensor.unsupported}")


def constant_of(tensor: Tensor) -> Item:
    require(tensor.type.dtype is not None, f"tensor {tensor.name!r} is a constant {tensor.type.name}")
    data = decode(tensor)
    if data.dtype.kind == "c":
        return Complex(constant(data.real, name=tensor.name), constant(data.imag, name=tensor.name))
    return constant(data, name=tensor.name)


def is_quantized(tensor: Tensor | None) -> bool:
    """Wider integers often carry a scale too, which only QUANTIZE reads."""
    if tensor is None or tensor.quantization is None:
        return False
    return str(tensor.type.dtype) in ("int8", "uint8", "int16")


def affine_of_tensor(tensor: Tensor, *, axis: int | None = None) -> Affine:
    """An operator that knows where its channels are gives their `axis`: some files state a wrong one."""
    found, dtype, name = tensor.quantization, tensor.type.dtype, repr(tensor.name)
    require(found is not None and dtype is not None and dtype.kind in "iu", f"tensor {name} should be quantized")
    assert found is not None and dtype is not None
    scale, zero_point, limits = found.scale, found.zero_point, np.iinfo(dtype)
    # The scale of a channel of zeros may be 0.
    positive = scale >= np.finfo(np.float32).tiny if tensor.data is None else scale >= 0
    require((positive & np.isfinite(scale)).all(), f"the scale of tensor {name} should be a positive number")
    require(limits.min <= zero_point.min() and zero_point.max() <= limits.max, f"{name} has a zero point out of range")
    if scale.size == 1:
        return Affine.of(scale[0], zero_point[0], dtype)
    axis = found.axis if axis is None else axis
    fits = 0 <= axis < len(tensor.shape) and tensor.stored_shape[axis] == scale.size
    require(fits, f"the {scale.size} scales of tensor {name} do not fit its shape")
    return Affine(scale, zero_point.astype(dtype), axis)


def quantized_limits(tensor: Tensor) -> tuple[int, int]:
    """int4 and int2 travel in bytes, and use only a part of their range."""
    limits, spare = np.iinfo(dtype_or_stand_in(tensor)), 8 - (tensor.type.bits or 8)
    return limits.min >> spare, limits.max >> spare


def port_of(tensor: Tensor, shape: Shape, name: str | None = None) -> Port:
    found, quantization = tensor.quantization, None
    if found is not None and is_quantized(tensor) and found.scale.size == 1 and 0 < found.scale[0] < np.inf:
        affine = affine_of_tensor(tensor)
        quantization = float(affine.scale), affine.zero
    bits = tensor.type.bits if tensor.type.name.startswith("int") else None
    return Port(name or tensor.name, dtype_or_stand_in(tensor), shape, quantization=quantization, bits=bits)
