"""Constants and shapes: what can be known before the model runs."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.frontends.onnx.lowering import OPERATORS, Held, Lowering
from bridge.frontends.onnx.reading import array_of
from bridge.hub.values import (
    constant,
    data_of,
    dtype_of,
    is_static,
    shape_of,
    size_of,
)
from bridge.limits import check_size

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@OPERATORS.register("Constant")
def _constant(b: Lowering, **given: Any) -> ir.Value:
    if len(given) != 1:
        raise InvalidModelError("it must have exactly one value")
    ((form, value),) = given.items()
    if form != "value" and form not in _LITERALS:
        raise UnsupportedError(f"its {form} is not handled; save the model with dense numbers")
    return constant(array_of(value) if form == "value" else np.array(value, _LITERALS[form]))


@OPERATORS.register("ConstantOfShape")
def _filled(b: Lowering, shape: ir.Value, *, value: ir.TensorProtocol | None = None) -> list[ir.Value]:
    filler = np.zeros(1, np.float32) if value is None else array_of(value)
    if filler.size != 1:
        raise InvalidModelError("its value must be one number")
    if (sizes := data_of(shape)) is not None:
        check_size(b.origin.name, sizes.ravel().tolist())
    return b.checked("Expand", 1, filler.reshape(()), shape)


@OPERATORS.register("Identity")
def _identity(b: Lowering, x: Held) -> Held:
    return x


@OPERATORS.register("CastLike")
def _cast_like(b: Lowering, x: ir.Value, like: ir.Value, **attributes: Any) -> list[ir.Value]:
    return b.checked("Cast", 1, x, to=dtype_of(like), **attributes)


@OPERATORS.register("Shape")
def _shape(b: Lowering, x: ir.Value, *, start: int | None = None, end: int | None = None) -> list[ir.Value]:
    sizes = shape_of(x)[start:end]
    return b.copied(x, start=start, end=end) if None in sizes else [constant(sizes, np.int64)]


@OPERATORS.register("Size")
def _size(b: Lowering, x: ir.Value) -> list[ir.Value]:
    return [constant(size_of(x), np.int64)] if is_static(x) else b.copied(x)
