"""Arithmetic on two tensors. ncnn broadcasts as NumPy does only between blobs of equal rank."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.backends.ncnn.lowering import LAYERS, Lowering
from bridge.backends.ncnn.unary import per_channel, unary
from bridge.errors import UnsupportedError
from bridge.hub.semantics import hints_of
from bridge.hub.shapes import run_indices, runs_of
from bridge.hub.size_inference import broadcast_dims
from bridge.hub.symbols import Dims, most, product
from bridge.hub.values import (
    FIX_THE_INPUTS,
    constant,
    data_of,
    either_order,
    inputs_of,
    known_dims,
    private_producer,
    scalar_of,
    static_sizes,
)
from bridge.ncnn.graph import MAX_RANK, Blob, natural
from bridge.ncnn.layers import BinaryOp, EltwiseOp, UnaryOp
from bridge.passes.decompose.arithmetic import LARGEST_UNROLLED_POWER, whole_power
from bridge.passes.open_sizes.counting import LARGEST_POSITION

# The code of the operation, and that of the same with its operands swapped.
_CODES = {
    "Add": (BinaryOp.ADD, BinaryOp.ADD),
    "Div": (BinaryOp.DIV, BinaryOp.RDIV),
    "Max": (BinaryOp.MAX, BinaryOp.MAX),
    "Min": (BinaryOp.MIN, BinaryOp.MIN),
    "Mul": (BinaryOp.MUL, BinaryOp.MUL),
    "Pow": (BinaryOp.POW, BinaryOp.RPOW),
    "Sub": (BinaryOp.SUB, BinaryOp.RSUB),
}
_LONGEST_REPEATED_SCALAR = 4096


def binary(kind: str, b: Lowering, x: ir.Value, y: ir.Value) -> Blob:
    """One BinaryOp: with a number as its parameter, or on two blobs of equal rank."""
    shape = broadcast_dims(known_dims(x), known_dims(y))
    size = product(shape)
    for code, (tensor, other) in zip(_CODES[kind], ((x, y), (y, x)), strict=True):
        number = scalar_of(other)
        if number is not None and np.isfinite(number) and product(known_dims(tensor)) == size:
            return b.layer("BinaryOp", [b.blob(tensor)], op_type=code, with_scalar=True, b=float(number))
    padded = [(1,) * (len(shape) - len(known_dims(v))) + known_dims(v) for v in (x, y)]
    if any(p != q and 1 not in (p, q) for p, q in zip(*padded, strict=True)):
        return _broadcast_at_run_time(b, _CODES[kind][0], (x, y), padded, shape)
    # Neighbouring axes may merge if each operand has all of them, or none.
    keys = [(p != 1, q != 1) for p, q in zip(*padded, strict=True)]
    runs, spans = runs_of(shape, keys)
    stored = [b.stored_shape(v) for v in (x, y) if data_of(v) is None and product(known_dims(v)) == size]
    for option in (*stored, natural(shape), runs):
        if len(option) <= MAX_RANK and (indices := run_indices(option, runs)) is not None:
            blobs = [
                b.blob(v, [n if n == 1 or spans[run][side] else 1 for n, run in zip(option, indices, strict=True)])
                for side, v in enumerate((x, y))
            ]
            return b.layer("BinaryOp", blobs, option, op_type=_CODES[kind][0])
    return binary(kind, b, *(b.op("Expand", v, static_sizes(shape)) for v in (x, y)))


def _broadcast_at_run_time(
    b: Lowering, code: BinaryOp, operands: Sequence[ir.Value], shapes: Sequence[Dims], result: Dims
) -> Blob:
    """Two open sizes meet that are equal, or of which one is 1. Their axis stays apart, and the layer finds out."""
    columns = list(zip(*shapes, strict=True))
    groups = [[axis] for axis in range(len(result))][len(result) > 1 and result[0] == 1 :]
    if len(groups) > MAX_RANK:
        keys = {axis: (p == 1, q == 1) if p == q or 1 in (p, q) else axis for axis, (p, q) in enumerate(columns)}
        groups = [list(run) for _, run in itertools.groupby((a for a in keys if result[a] != 1), keys.__getitem__)]
    if len(groups) > MAX_RANK:
        raise UnsupportedError(f"it broadcasts along more than {MAX_RANK} axes; {FIX_THE_INPUTS}")
    *own, shape = ([product(dims[axis] for axis in group) for group in groups] for dims in (*shapes, result))
    first, second = map(b.blob, operands, own)
    for axis, (p, q) in enumerate(zip(*own, strict=True)):
        # One size has an end, as a table has, that the other may pass. ncnn would then read on, and give numbers.
        if p != q and 1 not in (p, q) and min(most(p), most(q)) < min(max(most(p), most(q)), LARGEST_POSITION // 2):
            first = b.measurer.broadcastable(b.origin.name, first, second, axis)
    return b.layer("BinaryOp", [first, second], shape, op_type=code)


def _scale(b: Lowering, x: ir.Value, factors: np.ndarray, biases: np.ndarray | None = None) -> Blob:
    has_bias = biases is not None
    return b.layer(
        "Scale", [b.blob(x)], scale_data_size=factors.size, bias_term=has_bias, scale_data=factors, bias_data=biases
    )


def _term(x: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """`x` as a tensor and a constant factor. The layer that made the product is dropped if it loses its reader."""
    product = private_producer(x, "Mul")
    for tensor, factor in either_order(product) if product and not hints_of(product).rounds_alone else ():
        if (data := data_of(factor)) is not None and np.isfinite(data).all() and known_dims(tensor) == known_dims(x):
            return tensor, factor
    return x, None


def _weighted_sum(b: Lowering, parts: list[ir.Value], factor: float) -> Blob:
    """`factor * sum(parts)` as one Eltwise layer, which also takes in a number that a part was multiplied by."""
    tensors, coeffs = [], []
    for part in parts:
        tensor, own_factor = _term(part)
        number = scalar_of(own_factor)
        tensors.append(part if number is None else tensor)
        coeffs.append(factor * (1.0 if number is None else number))
    blobs = [b.blob(each, b.stored_shape(tensors[0])) for each in tensors]
    return b.layer("Eltwise", blobs, op_type=EltwiseOp.SUM, coeffs=coeffs)


@LAYERS.register("Add")
def _add(b: Lowering, x: ir.Value, y: ir.Value) -> Blob:
    x, y = (y, x) if data_of(x) is not None else (x, y)
    terms = _term(x), _term(y)
    if data_of(y) is not None:
        tensor, factor = terms[0]
        is_worthwhile = scalar_of(y) is None or (factor and most(b.stored_shape(tensor)[0]) <= _LONGEST_REPEATED_SCALAR)
        factors, biases = (per_channel(b, tensor, v) for v in (factor or constant(1, np.float32), y))
        if factors is not None and biases is not None and is_worthwhile:
            return _scale(b, tensor, factors, biases)
    elif known_dims(x) == known_dims(y) and any(scalar_of(factor) is not None for _, factor in terms):
        return _weighted_sum(b, [x, y], 1.0)
    return binary("Add", b, x, y)


@LAYERS.register("Sub")
def _subtract(b: Lowering, x: ir.Value, y: ir.Value) -> Blob:
    return binary("Sub", b, x, y) if data_of(y) is None else _add(b, x, b.op("Neg", y))


@LAYERS.register("Mul")
def _multiply(b: Lowering, x: ir.Value, y: ir.Value) -> Blob:
    if x is y:
        return unary(UnaryOp.SQUARE, b, x)
    x, y = (y, x) if data_of(x) is not None else (x, y)
    total = None if b.holds_integers or hints_of(b.source).rounds_alone else private_producer(x, "Add")
    parts = inputs_of(total) if total else []
    if parts and (number := scalar_of(y)) and all(data_of(v) is None and known_dims(v) == b.result_dims for v in parts):
        return _weighted_sum(b, parts, number)
    factors = per_channel(b, x, y) if scalar_of(y) is None else None
    return binary("Mul", b, x, y) if factors is None else _scale(b, x, factors)


LAYERS["Div"] = functools.partial(binary, "Div")


def _extreme(kind: str, b: Lowering, x: ir.Value, *others: ir.Value) -> Blob | ir.Value:
    if len(others) == 1:
        return binary(kind, b, x, others[0])
    return functools.reduce(functools.partial(b.op, kind), others, x)


LAYERS.update(Max=functools.partial(_extreme, "Max"), Min=functools.partial(_extreme, "Min"))


@LAYERS.register("Pow")
def _power(b: Lowering, x: ir.Value, y: ir.Value) -> Blob | ir.Value:
    """Products and roots where possible. ncnn's own power takes a logarithm, so it needs a positive base."""
    y = b.cast(y, np.float32)
    exponent = scalar_of(y) if known_dims(x) == b.result_dims else None
    if exponent is not None and abs(exponent) <= LARGEST_UNROLLED_POWER and (2 * exponent).is_integer():
        whole = int(abs(exponent))
        power = whole_power(b, x, whole) if whole else b.op("Add", b.op("Mul", x, 0), 1)
        if exponent % 1:
            power = b.op("Sqrt", x) if abs(exponent) < 1 else b.op("Mul", power, b.op("Sqrt", x))
        return b.op("Reciprocal", power) if exponent < 0 else power
    if (bases := data_of(x)) is not None and (bases > 0).all():
        return binary("Pow", b, x, y)
    return _power_of_any_base(b, x, y, exponent)


def _power_of_any_base(b: Lowering, x: ir.Value, y: ir.Value, exponent: float | None) -> ir.Value:
    """The layer gets the magnitudes, with 1 in the place of 0. Zeros and signs are put back afterwards."""
    is_zero = b.cast(b.op("Equal", x, 0), np.float32)
    power = b.value(binary("Pow", b, b.op("Add", b.op("Abs", x), is_zero), y), b.result_dims)
    vanishes = b.op("Mul", is_zero, b.cast(b.op("Greater", y, 0), np.float32))
    power = b.op("Mul", power, b.op("Sub", 1, vanishes))
    if b.semantics.in_domain or (exponent is not None and exponent % 2 != 1):
        return power
    is_odd = b.op("Sub", y, b.op("Mul", b.op("Floor", b.op("Mul", y, 0.5)), 2))
    is_negative = b.op("Mul", b.cast(b.op("Less", x, 0), np.float32), is_odd)
    return b.op("Mul", power, b.op("Add", b.op("Mul", is_negative, -2), 1))
