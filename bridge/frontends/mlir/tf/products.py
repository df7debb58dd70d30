"""Matrix products and Einsum."""

import re
import string
from collections import defaultdict

import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS
from bridge.frontends.tensorflow import shaping
from bridge.frontends.tensorflow.checks import require, require_floats
from bridge.hub.inference import broadcast
from bridge.hub.shapes import Shape
from bridge.hub.values import dtype_of, is_float, rank_of, shape_of

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")

Label = str | int  # the axes of an ellipsis are numbered from its end


@OPERATORS.register("tf.MatMul")
def _matmul(b: Lowering, x: ir.Value, y: ir.Value, *, transpose_a: bool = False, transpose_b: bool = False) -> ir.Value:
    require(rank_of(x) == rank_of(y) == 2, "its operands should be matrices")
    return _batch_matmul(b, x, y, adj_x=transpose_a, adj_y=transpose_b)


@OPERATORS.register("tf.BatchMatMul", "tf.BatchMatMulV2", "tf.BatchMatMulV3")
def _batch_matmul(b: Lowering, x: ir.Value, y: ir.Value, *, adj_x: bool = False, adj_y: bool = False) -> ir.Value:
    def operand(value: ir.Value, swapped: bool) -> ir.Value:
        return b.transpose(b.cast(value, b.result_type), shaping.matrix_order(value, swapped=swapped))

    require(is_float(b.result_type) or b.result_type.kind in "iu", "its operands should be numbers")
    return b.op("MatMul", operand(x, adj_x), operand(y, adj_y))


@OPERATORS.register("tf.Einsum")
def _einsum(b: Lowering, first: ir.Value, *rest: ir.Value, equation: str) -> ir.Value:
    """The equation is respelled in lower case and without an ellipsis, which every reader of ONNX takes."""
    operands = [first, *rest]
    left, arrow, right = equation.replace(" ", "").partition("->")
    require_floats(*operands)
    require(arrow and left.count(",") == len(rest), f"its equation {equation!r} does not fit its operands")
    terms = [_labels(term, rank_of(x)) for term, x in zip(left.split(","), operands, strict=True)]
    sizes: dict[Label, list[Shape]] = defaultdict(list)
    for term, x in zip(terms, operands, strict=True):
        for label, size in zip(term, shape_of(x), strict=True):
            sizes[label].append((size,))
    spread = sum(isinstance(label, int) for label in sizes)
    result = _labels(right, len(right.replace("...", "." * spread)))
    require(len({*result} & {*sizes}) == len(result), f"its equation {equation!r} has a new or repeated result axis")
    if len(sizes) > len(string.ascii_lowercase):
        raise UnsupportedError("its equation has more than 26 axes; split it")
    letters = dict(zip(sizes, string.ascii_lowercase, strict=False))
    lengths = {label: broadcast(*found)[0] for label, found in sizes.items()}
    *inputs, output = ("".join(letters[label] for label in term) for term in (*terms, result))
    stated = dtype_of(first), tuple(lengths[label] for label in result)
    return b.node("Einsum", operands, [stated], {"equation": f"{','.join(inputs)}->{output}"})[0]


def _labels(term: str, rank: int) -> list[Label]:
    parts = _TERM.fullmatch(term)
    before, ellipsis, after = parts.groups() if parts else ("", None, "")
    spread = rank - len(before + after)
    require(parts and (spread >= 0 if ellipsis else spread == 0), f"{term!r} in its equation does not fit rank {rank}")
    return [*before, *range(-spread, 0), *after]
