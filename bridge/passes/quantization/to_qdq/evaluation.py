"""Follows TOSA's integer arithmetic node by node, and gives each result its `Expression`, or the reason for none."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.composites.resize import image_size
from bridge.hub.quantized import moved_positions
from bridge.hub.values import (
    FLOAT32,
    attributes_of,
    axes_of,
    clip_limits,
    data_of,
    dtype_of,
    input_at,
    inputs_of,
    limits_of,
    origin_of,
    producer,
    rank_of,
    scalar_of,
    shape_of,
    static_sizes,
)
from bridge.passes.quantization.to_qdq.expressions import Convolution, Expression, Homogeneous, Product, Total
from bridge.passes.quantization.to_qdq.tensors import is_narrow
from bridge.passes.quantization.to_qdq.writer import ROUNDING

# The error of a float32 dot product, as a share of the largest that the sum of its terms' magnitudes can be.
_DOT_PRODUCT_NOISE = 2.0**-23
_MOST_OPERATIONS = 16  # an expression is a tree, so without a limit shared operands would multiply
_LEAST_RATIO = 2.0**-62  # stands for a multiplier of 0, since a scale must be positive
_LEAST_WEIGHT = 2.0**-64


class Evaluator:
    def __init__(self, zero_points: Mapping[ir.Value, int]) -> None:
        self.zero_points = zero_points
        self._expressions: dict[ir.Value, Expression] = {}
        self._reasons: dict[ir.Value, str] = {}

    def visit(self, node: ir.Node) -> None:
        """Evaluates a node whose result is an accumulator."""
        y = node.outputs[0]
        try:
            expression, (low, high) = self.result_of(node), limits_of(dtype_of(y))
            # Real weights seldom rule out that a dot product overflows, and TOSA defines no result if it does.
            is_dot_product = node.op_type in ("IntConv", "IntConvTranspose", "IntMatMul")
            if not is_dot_product and (expression.low.min() < low or expression.high.max() > high):
                raise UnsupportedError(f"{origin_of(node).kind} may overflow {dtype_of(y)}")
            self._expressions[y] = expression
        except UnsupportedError as error:
            self._reasons[y] = str(error)

    def result_of(self, node: ir.Node) -> Expression:
        """What the node computes. If its result is narrow, that is before the last rounding and the saturation."""
        if node.op_type not in _OPERATORS or len(node.outputs) > 1:
            raise UnsupportedError(f"{origin_of(node).kind} has no float form")
        if any(0 in shape_of(value) for value in (*inputs_of(node)[:2], node.outputs[0])):
            raise UnsupportedError("a tensor is empty")
        expression = _OPERATORS[node.op_type](self, node)
        if not expression.terms:
            raise UnsupportedError("the result is constant")
        if expression.size > _MOST_OPERATIONS:
            raise UnsupportedError(f"more than {_MOST_OPERATIONS} operations lie between quantized tensors")
        if any(np.abs(term.weight).min() < _LEAST_WEIGHT for term in expression.terms):
            raise UnsupportedError("an operand is scaled to nothing")
        return expression

    def of(self, x: ir.Value, zero_point: int | None = None) -> Expression:
        """`x - zero_point`. Without one it is `x`, written around the tensor's own zero point."""
        if data_of(x) is not None or (is_narrow(x) and zero_point is not None):
            return Expression.of_tensor(x, zero_point or 0)
        if is_narrow(x):
            own = self.zero_points.get(x, 0)
            return Expression.of_tensor(x, own).shifted(own)
        if x not in self._expressions:
            raise UnsupportedError(self._reasons.get(x, f"{dtype_of(x)} data does not come from quantized values"))
        return self._expressions[x].shifted(-(zero_point or 0))


def _compact(numbers: np.ndarray) -> np.ndarray:
    """One number, if all are the same."""
    return np.asarray(numbers.flat[0]) if (numbers == numbers.flat[0]).all() else numbers


def _constant(node: ir.Node, position: int, what: str) -> np.ndarray:
    if (data := data_of(node.inputs[position])) is None:
        raise UnsupportedError(f"the {what} of {origin_of(node).kind} is not constant")
    return data


def _scaled(x: Expression, ratio: np.ndarray, node: ir.Node) -> Expression:
    """`x * ratio`, which `node` rounds. A narrow result is rounded by its QuantizeLinear, so that is no error."""
    scaled = x.times(np.maximum(_compact(ratio), _LEAST_RATIO))
    if (ratio == np.rint(ratio)).all():
        return scaled
    return replace(scaled, error=scaled.error + (0 if is_narrow(node.outputs[0]) else 0.5), is_whole=False)


def _rescale(e: Evaluator, node: ir.Node) -> Expression:
    """Without its output zero point, if the result is narrow."""
    given, multiplier, shift = attributes_of(node), _constant(node, 1, "multiplier"), _constant(node, 2, "shift")
    if (multiplier < 0).any() or (shift < 2).any() or (shift > 62).any():
        raise UnsupportedError("TOSA defines no result for the multiplier or the shift")
    bits = shift.astype(np.float64)
    result = _scaled(e.of(inputs_of(node)[0], given["input_zp"]), np.asarray(multiplier * 0.5**bits), node)
    if given["rounding"] == "DOUBLE_ROUND":
        result = replace(result, error=result.error + np.where(bits > 31, 2.0 ** (30 - bits), 0))
    return result if is_narrow(node.outputs[0]) else result.shifted(given["output_zp"])


def _shift(e: Evaluator, node: ir.Node) -> Expression:
    x, amount, mode = inputs_of(node)[0], scalar_of(node.inputs[1]), attributes_of(node).get("mode")
    if amount is None or not 0 <= amount < 32 or mode in ("floor", "logical") or not _keeps_shape(x, node):
        raise UnsupportedError(f"{origin_of(node).kind} is no rounded product with a constant")
    return _scaled(e.of(x), np.array(2.0 ** (amount if node.op_type == "ShiftLeft" else -amount)), node)


def _keeps_shape(x: ir.Value, node: ir.Node) -> bool:
    return shape_of(x) == shape_of(node.outputs[0])


def _cast(e: Evaluator, node: ir.Node) -> Expression:
    return e.of(inputs_of(node)[0])


def _round_cast(e: Evaluator, node: ir.Node) -> Expression:
    """Of integers that were only cast to float32, which holds them."""
    cast = producer(node.inputs[0], "Cast")
    if cast is not None and dtype_of(cast.outputs[0]) == FLOAT32:
        x = e.of(inputs_of(cast)[0])
        if x.span.max() <= 2**24:
            return x
    raise UnsupportedError("CAST rounds floats to 32 bits")


def _operands(e: Evaluator, node: ir.Node) -> list[Expression]:
    """Of a broadcasting operator. A constant that holds one number, and does not widen the result, is that number."""
    x, y = inputs_of(node)
    found = []
    for value, other in ((x, y), (y, x)):
        number = scalar_of(value) if _keeps_shape(other, node) else None
        found.append(e.of(value) if number is None else Expression.of_numbers(number))
    return found


def _add(e: Evaluator, node: ir.Node) -> Expression:
    x, y = _operands(e, node)
    return x.plus(y if node.op_type == "Add" else y.times(-1))


def _negate(e: Evaluator, node: ir.Node) -> Expression:
    return e.of(inputs_of(node)[0]).times(-1)


def _multiply(e: Evaluator, node: ir.Node) -> Expression:
    x, y = (operand.recentred() for operand in _operands(e, node))
    if not x.terms:
        x, y = y, x
    product = _product(node, "Mul", x, y) if y.terms or y.addend.ndim else x.times(y.addend)
    return _scaled(product, np.array(0.5 ** attributes_of(node).get("shift", 0)), node)


def _product(node: ir.Node, kind: str, x: Expression, y: Expression, count: int = 1) -> Expression:
    """The sum of `count` products."""
    ends = [float(a) * float(b) * count for a in (x.low.min(), x.high.max()) for b in (y.low.min(), y.high.max())]
    x_error, y_error = x.error.max(), y.error.max()
    error = count * (x_error * y.span.max() + y_error * x.span.max() + x_error * y_error)
    if kind == "MatMul":
        error += max(map(abs, ends)) * _DOT_PRODUCT_NOISE
    result = Expression.of(Product(node, kind, x, y), min(ends), max(ends), error)
    stride = math.prod(float(np.abs(side.strides[0]).max()) for side in (x, y) if side.strides)
    return replace(result, is_whole=x.is_whole and y.is_whole, strides=(np.array(stride),), size=x.size + y.size + 1)


def _matmul(e: Evaluator, node: ir.Node) -> Expression:
    (x, y), given = inputs_of(node), attributes_of(node)
    (depth,) = static_sizes(shape_of(x)[-1:])
    return _product(node, "MatMul", e.of(x, given["input_zp"]), e.of(y, given["weight_zp"]), depth)


def _convolve(e: Evaluator, node: ir.Node) -> Expression:
    x, given = inputs_of(node)[0], attributes_of(node)
    if data_of(x) is not None:
        raise UnsupportedError("the result is constant")
    weights = np.abs(_constant(node, 1, "kernel").astype(np.int16) - given["weight_zp"])
    weights = weights if node.op_type == "IntConv" else weights.swapaxes(0, 1)
    channels = [-1] + [1] * (rank_of(x) - 2)
    reach = weights.sum(tuple(range(1, weights.ndim)), np.float64).reshape(channels) * e.of(x, given["input_zp"]).span
    bias = 0 if input_at(node, 2) is None else _constant(node, 2, "bias").reshape(channels)
    return Expression.of(Convolution(node, input_at(node, 2)), bias - reach, bias + reach, reach * _DOT_PRODUCT_NOISE)


def _sum(e: Evaluator, node: ir.Node) -> Expression:
    value, axes = inputs_of(node)[0], axes_of(node)
    if not axes or not node.attributes.get_int("keepdims", 1):
        raise UnsupportedError(f"{origin_of(node).kind} has no float form")
    x, count = e.of(value).recentred(), math.prod(static_sizes(tuple(shape_of(value)[axis] for axis in axes)))
    total = Total(node, x, tuple(axes), count)
    if (term := x.only_term) is not None and isinstance(inner := term.operation, Total) and not term.weight.ndim:
        # TOSA sums along one axis at a time.
        total = Total(node, inner.operand.times(term.weight), tuple(sorted({*inner.axes, *axes})), inner.count * count)
    error = count * (x.error.max() + x.span.max() * _DOT_PRODUCT_NOISE)
    result = Expression.of(total, count * x.low.min(), count * x.high.max(), error)
    return replace(result, is_whole=x.is_whole, strides=x.strides, size=x.size + 1)


def _homogeneous(node: ir.Node, operands: dict[int, Expression]) -> Expression:
    """Its range holds 0, which is also the default filler of a Pad."""
    every = operands.values()
    low, high = min(0, *(x.low.min() for x in every)), max(0, *(x.high.max() for x in every))
    if node.op_type == "Abs":
        low, high = 0, max(-low, high)
    elif (limits := clip_limits(node)) is not None:
        low, high = (min(max(end, limits[0]), limits[1]) for end in (operands[0].low.min(), operands[0].high.max()))
    return replace(
        Expression.of(Homogeneous(node, operands), low, high, max(x.error.max() for x in every)),
        is_whole=all(x.is_whole for x in every),
        strides=tuple(stride.ravel()[:1] for x in every for stride in x.strides),
        size=sum(x.size for x in every) + 1,
    )


def _select(e: Evaluator, node: ir.Node) -> Expression:
    moved = {position: x for position in moved_positions(node) if (x := node.inputs[position]) is not None}
    return _homogeneous(node, {position: e.of(x).recentred() for position, x in moved.items()})


def _average(e: Evaluator, node: ir.Node, zero_point: int, count: int, noise: float) -> Expression:
    """A weighted mean of the first operand, in multiples of `1 / count`. Any zero point passes through it."""
    x = e.of(inputs_of(node)[0], zero_point)
    mean = replace(_homogeneous(node, {0: x}), error=x.span * noise, strides=(np.array(1 / count),))
    return mean.shifted(zero_point)


def _pool(e: Evaluator, node: ir.Node) -> Expression:
    """Without its output zero point."""
    x, given = inputs_of(node)[0], attributes_of(node)
    # Padding is not counted, so that a window at the border may hold as few as two elements.
    count = 2 if any(given["pads"]) else math.prod(given["kernel_shape"])
    mean = _average(e, node, e.zero_points.get(x, given["input_zp"]), count, ROUNDING)
    return replace(mean.shifted(-given["input_zp"]), is_whole=False)


def _resize(e: Evaluator, node: ir.Node) -> Expression:
    x, given = inputs_of(node)[0], attributes_of(node)
    zero_point = e.zero_points.get(x, 0)
    if given["mode"] == "nearest":
        return _average(e, node, zero_point, 1, 0.0)
    # A runtime finds its positions in float32. TOSA's may be multiples of a coarser unit than it states.
    noise = (1 + sum(image_size(x)) / 2) * ROUNDING
    axes = zip(given["units"], given["steps"], given["offsets"], strict=True)
    count = math.prod(unit // math.gcd(unit, step, offset) for unit, step, offset in axes)
    mean = _average(e, node, zero_point, count, noise)
    # Along an edge only one axis interpolates.
    edges = tuple(np.array(1 / unit) for unit in given["units"])
    return replace(mean, strides=mean.strides + edges, is_whole=False).times(math.prod(given["units"]))


_OPERATORS: dict[str, Callable[[Evaluator, ir.Node], Expression]] = {
    **dict.fromkeys(kinds.SELECTING | {"Abs"}, _select),
    **dict.fromkeys(("Add", "Sub"), _add),
    **dict.fromkeys(("IntConv", "IntConvTranspose"), _convolve),
    **dict.fromkeys(("Mul", "MulShift"), _multiply),
    **dict.fromkeys(("ShiftLeft", "ShiftRight"), _shift),
    "Cast": _cast,
    "GridResize": _resize,
    "IntAveragePool": _pool,
    "IntMatMul": _matmul,
    "Neg": _negate,
    "ReduceSum": _sum,
    "Rescale": _rescale,
    "RoundCast": _round_cast,
}
