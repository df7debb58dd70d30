"""The Fourier transform, and the operators that take its complex results apart."""

import onnx_ir as ir

from bridge.frontends.tensorflow.checks import integers, require, require_floats
from bridge.frontends.tflite.lowering import OPERATORS, Lowering
from bridge.frontends.tflite.tensors import Complex
from bridge.hub.composites.floats import fft2d
from bridge.hub.values import rank_of, shape_of, static_sizes


@OPERATORS.register("REAL", "IMAG", "COMPLEX_ABS")
def _part(b: Lowering, x: Complex) -> ir.Value:
    if b.operator.kind != "COMPLEX_ABS":
        return x.real if b.operator.kind == "REAL" else x.imaginary
    return b.op("Sqrt", b.op("Add", b.op("Mul", x.real, x.real), b.op("Mul", x.imaginary, x.imaginary)))


@OPERATORS.register("RFFT2D")
def _rfft2d(b: Lowering, x: ir.Value, lengths: ir.Value) -> Complex:
    require_floats(x)
    sizes, leading = integers(lengths, "lengths", 2), shape_of(x)[:-2]
    require(rank_of(x) >= 2 and all(0 < n < 2**16 and n.bit_count() == 1 for n in sizes), "it takes powers of two")
    if leading.count(None) > 1:  # they become one axis, and a reshape can bring back only one that is dynamic
        leading = static_sizes(leading)
    image = static_sizes(shape_of(x)[-2:])
    x = b.op("Slice", b.reshape(x, [None, *image]), [0, 0], sizes, [1, 2])
    x = b.op("Pad", x, [0] * 4 + [max(size - old, 0) for size, old in zip(sizes, image, strict=True)])
    return Complex(*(b.reshape(part, [*leading, *shape_of(part)[1:]]) for part in fft2d(b, x, None)))
