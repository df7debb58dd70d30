"""Tensors that an open size decides: positions, triangles and sizes as numbers. All start from a run of ones."""

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.errors import UnsupportedError
from bridge.hub.symbols import Size
from bridge.hub.values import dtype_of, known_dims, listed_sizes, scalar_of
from bridge.passes.open_sizes.counting import as_float, count_to

_LARGEST_COUNT = 2**24


@LAYERS.register("Range")
def _range(b: Lowering, start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
    (length,) = b.result_dims
    counted = b.positions(length, _LARGEST_COUNT)
    counted = counted if scalar_of(step) == 1 else b.op("Mul", counted, step)
    return counted if scalar_of(start) == 0 else b.op("Add", counted, start)


@LAYERS.register("Trilu")
def _triangle(b: Lowering, x: ir.Value, k: ir.Value | None = None, *, upper: int = 1) -> ir.Value:
    if (listed := [0] if k is None else listed_sizes(k)) is None:
        raise UnsupportedError("its diagonal must be constant; freeze it when exporting")
    mask = _triangle_of_ones(b, *known_dims(x)[-2:], diagonal=listed[0], upper=bool(upper))
    if isinstance(mask, ir.Value) and dtype_of(x) != np.bool_:  # such as a causal mask, whose -inf times 0 is NaN
        return b.op("Where", b.cast(mask, np.bool_), x, 0)
    return b.cast(b.op("Mul", b.cast(x, np.float32), mask), dtype_of(x))


def _triangle_of_ones(b: Lowering, rows: Size, columns: Size, *, diagonal: Size, upper: bool) -> ir.Value | np.ndarray:
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(diagonal, int):
        return (np.triu if upper else np.tril)(np.ones((rows, columns), np.float32), diagonal)
    edge = b.reshape(b.op("Add", count_to(b, rows), as_float(diagonal)), [rows, 1])
    inside = b.op("Sub", count_to(b, columns), edge) if upper else b.op("Sub", edge, count_to(b, columns))
    return b.op("Clip", b.op("Add", inside, 1), 0, 1)
