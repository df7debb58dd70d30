"""Turns the expression of a quantized tensor into a QDQ group, and says how far that may be from the integers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.quantized import Affine, quantize
from bridge.hub.tensors import ErrorBound
from bridge.hub.values import (
    attributes_of,
    clip_limits,
    constant,
    dtype_of,
    inputs_of,
    limits_of,
    producer,
    required_data,
    shape_of,
    sole_consumer,
)
from bridge.passes.quantization.to_qdq.evaluation import Evaluator
from bridge.passes.quantization.to_qdq.expressions import Centred, Convolution, Expression, Term
from bridge.passes.quantization.to_qdq.scales import Unit
from bridge.passes.quantization.to_qdq.tensors import is_wide
from bridge.passes.quantization.to_qdq.writer import ROUNDING, Writer

# By the bytes of the result, how many quantization steps a group may be off; for 16 bits that is 1/2048 of the range.
_MOST_STEPS = {1: 1, 2: 32}
BY_CHANCE = 0.1  # the share of results that any group may round the other way, such as a whole constant channel
_COARSEST_TIE = 32  # multiples of a finer fraction are ties too seldom to count
_NEGLIGIBLE = 1e-3  # of a quantization step
_TIP = 2.0**-18  # well above float32's noise, and at most 1/1024 of a quantization step in 8 bits
_LARGEST_TIPPED_POOL = 256  # in a larger one, that would also tip the means next to a tie


@dataclass(frozen=True)
class ArithmeticGroup:
    """The result of `node` is `expression + zero_point`, rounded and saturated."""

    node: ir.Node
    expression: Expression
    zero_point: int
    bound: ErrorBound
    source: ir.Value | None = None  # the tensor that it copies, if it changes no value

    def ratios(self) -> list[Unit]:
        ratios: list[Unit] = []
        unit = self.expression.unit(ratios) if self.source is None else Unit.of(self.source)
        return ratios if unit is None else [*ratios, unit / Unit.of(self.node.outputs[0])]

    def build(self, w: Writer) -> ir.Value:
        if self.source is not None:
            return self.source
        y = self.node.outputs[0]
        affine, term = Affine.of(w.scales[y], self.zero_point, dtype_of(y)), self.expression.only_term
        if term is not None and isinstance(term.operation, Convolution) and self._is_dense(term.operation, term):
            matrix = term.operation.build_dense(w, np.asarray(term.weight * w.scales[y]))
            return w.reshape(quantize(w, matrix, affine), shape_of(y))
        return quantize(w, self.expression.build(w, w.scales[y]), affine)

    def _is_dense(self, convolution: Convolution, term: Term) -> bool:
        """Between other convolutions it stays one, since a Gemm would need two Reshapes."""
        if term.is_negative or not convolution.absorbs(term.weight):
            return False
        neighbours = [inputs_of(convolution.node)[0].producer(), *self.node.outputs[0].consumers()]
        return convolution.is_dense and any(node and node.op_type in kinds.REARRANGING for node in neighbours)


def ends_arithmetic(node: ir.Node) -> bool:
    """For a node with a narrow result: whether it computes that, and does not only select it."""
    if node.op_type == "Cast":
        return is_wide(inputs_of(node)[0])
    return node.op_type in ("GridResize", "IntAveragePool", "Rescale")


def arithmetic_group(e: Evaluator, node: ir.Node) -> ArithmeticGroup:
    y = node.outputs[0]
    low, high = limits_of(dtype_of(y))
    expression = _before_cast(e, node) if node.op_type == "Cast" else e.result_of(node)
    zero_point = node.attributes.get_int("output_zp", 0)
    if not expression.addend.ndim:  # it may be no more than the zero point that a pool or a resize passes on
        total = zero_point + float(expression.addend)
        own = e.zero_points.get(y, round(total))
        if abs(total - own) < _NEGLIGIBLE and low <= own <= high:
            expression = replace(expression, addend=np.array(0.0), error=expression.error + abs(total - own))
            zero_point = own
    if (source := _copied(expression, zero_point, y)) is not None:
        return ArithmeticGroup(node, expression, zero_point, ErrorBound(), source)
    bound = _bound(expression, dtype_of(y))
    if node.op_type == "IntAveragePool":
        return ArithmeticGroup(node, _with_pools_ties(node, expression, zero_point), zero_point, bound)
    return ArithmeticGroup(node, _with_first_rounding(node, expression), zero_point, bound)


def _with_pools_ties(node: ir.Node, expression: Expression, zero_point: int) -> Expression:
    """Tips the ties of a mean to TOSA's side, by a change in the sixth digit of its scale.

    One mean of four in four is a tie. TOSA takes it away from the zero point that the pool states. Arm's converter
    states 0 for every tensor, so after a ReLU the ties of all but the largest values go towards the true one.
    """
    given, dtype = attributes_of(node), dtype_of(node.outputs[0])
    count = math.prod(given["kernel_shape"])
    has_ties = count % 2 == 0 or any(given["pads"])
    if not has_ties or count > _LARGEST_TIPPED_POOL or dtype.itemsize > 1 or expression.has_addend:
        return expression
    if zero_point == given["output_zp"]:
        return expression.times(1 + _TIP)
    return expression.times(1 - _TIP) if zero_point == limits_of(dtype)[0] else expression


def _with_first_rounding(node: ir.Node, expression: Expression) -> Expression:
    """Moves what a double rounding adds into the bias of a convolution, as far as whole numbers can.

    It adds `2**30 / multiplier` to a positive sum, and takes that from a negative one, which a ReLU hides. Left out,
    it makes every layer a little too small, and a pool adds those errors up where it would cancel others.
    """
    term = expression.only_term
    if node.attributes.get_string("rounding") != "DOUBLE_ROUND" or term is None or not _hides_negatives(node):
        return expression
    convolution = term.operation
    if not isinstance(convolution, Convolution) or convolution.node is not producer(node.inputs[0]):
        return expression
    multiplier, shift = (required_data(each, "scale") for each in node.inputs[1:])
    if convolution.bias is None or not (convolution.absorbs(multiplier) and convolution.absorbs(shift)):
        return expression
    bias = required_data(convolution.bias, "bias")
    is_raised = (shift.ravel() > 31) & (multiplier.ravel() >= 2**30) & (bias < limits_of(bias.dtype)[1])
    raised = replace(convolution, bias=constant(bias + is_raised, bias.dtype, convolution.bias.name))
    return replace(expression, terms=(Term(term.weight, raised),))


def _hides_negatives(rescale: ir.Node) -> bool:
    y = rescale.outputs[0]
    clip = sole_consumer(y, "Clip")
    limits = None if clip is None else clip_limits(clip)
    low, _ = limits or limits_of(dtype_of(y))
    return low >= rescale.attributes.get_int("output_zp", 0)


def _before_cast(e: Evaluator, node: ir.Node) -> Expression:
    x, (low, high) = inputs_of(node)[0], limits_of(dtype_of(node.outputs[0]))
    if (clip := producer(x, "Clip")) is not None and clip_limits(clip) == (low, high):
        return e.of(inputs_of(clip)[0])  # QuantizeLinear saturates as well
    expression = e.of(x)
    if expression.low.min() < low or expression.high.max() > high:
        raise UnsupportedError("CAST wraps where QuantizeLinear saturates")
    return expression


def _copied(expression: Expression, zero_point: int, y: ir.Value) -> ir.Value | None:
    """The operand, if each of its values rounds to itself: in a product with a constant, the scale takes the factor."""
    term = expression.only_term
    if term is None or not isinstance(operand := term.operation, Centred):
        return None
    if (operand.zero_point, dtype_of(operand.x), shape_of(operand.x)) != (zero_point, dtype_of(y), shape_of(y)):
        return None
    drift = np.abs(term.weight - 1) * 256 ** dtype_of(y).itemsize + expression.error
    return operand.x if drift.max() < 0.5 else None


def _bound(expression: Expression, dtype: np.dtype) -> ErrorBound:
    """Two numbers that are `error` apart round to integers at most `floor(error) + 1` apart, and mostly to the same."""
    error = expression.error + 256**dtype.itemsize * ROUNDING
    if expression.is_whole and error.max() < 0.5:
        return ErrorBound()
    steps = math.floor(error.max()) + 1
    if expression.is_whole or steps > _MOST_STEPS[dtype.itemsize]:
        raise UnsupportedError("in float32 and without its inner roundings, the result would be too far off")
    share = BY_CHANCE + 2 * float(error.mean()) + _tie_share([*expression.strides, expression.addend])
    return ErrorBound(steps, min(share, 1.0))


def _tie_share(strides: Iterable[np.ndarray]) -> float:
    """TOSA rounds a tie up and QuantizeLinear to even. Of the multiples of 1/8, one in 8 is a tie; this allows two."""
    shares = [0.0]
    for stride in strides:
        denominators = np.full(stride.shape, np.inf)
        for denominator in range(_COARSEST_TIE, 0, -1):
            multiple = stride * denominator
            fits = (np.abs(multiple - np.rint(multiple)) < _NEGLIGIBLE) & (np.abs(multiple) > 0.5)
            denominators[fits] = denominator if denominator % 2 == 0 else np.inf
        shares.append(float(np.mean(2 / denominators)))
    return max(shares)
