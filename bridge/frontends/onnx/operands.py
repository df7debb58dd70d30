"""What makes a node's operands invalid. ONNX's own inference checks little but types, and crashes on some of these."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from bridge.errors import InvalidModelError
from bridge.hub.inference import OperandMismatch, Result
from bridge.hub.shapes import Shape, compatible, show
from bridge.hub.values import data_of, shape_of

Given = Mapping[str, Any]
Maybe = Shape | None  # of an optional operand

# These count their axis in the result, or may name the place after the last one.
_ONE_MORE_AXIS = frozenset({"Flatten", "OneHot"})
_AXIS_OPERANDS = {"CumProd": 1, "CumSum": 1, "DFT": 2}


def check_operands(kind: str, inputs: Sequence[ir.Value | None], attributes: Given) -> None:
    shapes = [None if value is None else shape_of(value) for value in inputs]
    rank = len(shapes[0] or ()) + (kind in _ONE_MORE_AXIS) if shapes else 0
    for axis in _axes(kind, inputs, attributes):
        if not -rank <= axis < rank:
            raise InvalidModelError(f"its input has no axis {axis}")
    if kind in _FITS and not _FITS[kind](attributes, *shapes):
        listed = ", ".join(show(shape) for shape in shapes if shape is not None)
        raise OperandMismatch(f"its attributes and its operands, {listed}, do not fit")


def check_results(kind: str, inputs: Sequence[ir.Value | None], attributes: Given, results: Sequence[Result]) -> None:
    shape = results[0][1]
    if any((size or 0) < 0 for _, each in results for size in each):
        raise OperandMismatch(f"its result would have the shape {show(shape)}")
    needs_values = kind in ("DFT", "Resize") or (kind == "Pad" and attributes.get("mode", "constant") != "constant")
    if needs_values and inputs[0] is not None and 0 in shape_of(inputs[0]) and 0 not in shape and None not in shape:
        raise OperandMismatch(f"it cannot make a result of the shape {show(shape)} from an empty input")


def _axes(kind: str, inputs: Sequence[ir.Value | None], given: Given) -> list[int]:
    """A quantization with one scale ignores its axis, so that one is checked with the scale."""
    if (index := _AXIS_OPERANDS.get(kind, len(inputs))) < len(inputs) and (data := data_of(inputs[index])) is not None:
        return data.ravel().tolist()
    return [given["axis"]] if "axis" in given and not kind.endswith("Linear") else []


def _is(shape: Maybe, *expected: Shape) -> bool:
    return shape is None or any(compatible(shape, each) for each in expected)


def _is_one(shape: Maybe) -> bool:
    return _is(shape, (), (1,))


def _broadcasts(shape: Maybe, to: Shape) -> bool:
    sizes = zip(reversed(shape or ()), reversed(to), strict=False)
    return len(shape or ()) <= len(to) and all(size in (1, None, full) or full is None for size, full in sizes)


def _times(size: int | None, factor: int) -> int | None:
    return None if size is None else size * factor


def _window_fits(given: Given, x: Shape, kernel: Sequence[int | None]) -> bool:
    count = len(x) - 2
    lengths = dict.fromkeys(("dilations", "output_padding", "strides"), count) | {"pads": 2 * count}
    return (
        count == len(kernel) > 0
        and 0 not in kernel
        and compatible(tuple(kernel), tuple(given.get("kernel_shape", kernel)))
        and all(
            len(given[name]) == length and min(given[name]) >= 0 for name, length in lengths.items() if name in given
        )
    )


def _pool(given: Given, x: Shape) -> bool:
    return _window_fits(given, x, given.get("kernel_shape", ()))


def _conv(given: Given, x: Shape, weight: Shape, bias: Maybe = None) -> bool:
    if not _window_fits(given, x, weight[2:]) or 0 in weight or (groups := given.get("group", 1)) < 1:
        return False
    return _is(x[1:2], (_times(weight[1], groups),)) and (weight[0] or 0) % groups == 0 and _is(bias, weight[:1])


def _conv_integer(given: Given, x: Shape, weight: Shape, x_zero: Maybe = None, weight_zero: Maybe = None) -> bool:
    return _conv(given, x, weight) and _is_one(x_zero) and _is(weight_zero, (), (1,), weight[:1])


def _conv_transpose(given: Given, x: Shape, weight: Shape, bias: Maybe = None) -> bool:
    if not _window_fits(given, x, weight[2:]) or 0 in weight or (groups := given.get("group", 1)) < 1:
        return False
    return _is(x[1:2], weight[:1]) and (weight[0] or 0) % groups == 0 and _is(bias, (_times(weight[1], groups),))


def _gemm(given: Given, a: Shape, b: Shape, c: Maybe = None) -> bool:
    a, b = a[::-1] if given.get("transA") else a, b[::-1] if given.get("transB") else b
    return len(a) == len(b) == 2 and _is(a[1:], b[:1]) and _broadcasts(c, (a[0], b[1]))


def _matmul_integer(given: Given, a: Shape, b: Shape, a_zero: Maybe = None, b_zero: Maybe = None) -> bool:
    rows_fit = _is(a_zero, a[-2:-1]) or _broadcasts(a_zero, (*a[:-1], 1))
    return rows_fit and (_is(b_zero, b[-1:]) or _broadcasts(b_zero, (*b[:-2], 1, *b[-1:])))


def _recurrent(gates: int, given: Given, x: Shape, *others: Maybe) -> bool:
    if len(x) != 3 or others[1] is None or len(others[1]) != 3:
        return False
    ways, units = 2 if given.get("direction") == "bidirectional" else 1, given.get("hidden_size", others[1][2])
    rows, batch = _times(units, gates), x[0 if given.get("layout") else 1]
    state = (batch, ways, units) if given.get("layout") else (ways, batch, units)
    weights = (ways, rows, x[2]), (ways, rows, units), (ways, _times(rows, 2))
    expected = *weights, (batch,), state, state, (ways, _times(units, 3))
    return 0 not in (units, x[2]) and all(map(_is, others, expected))


def _per_channel(given: Given, x: Shape, *vectors: Maybe) -> bool:
    return all(_is(vector, x[1:2] or (1,)) for vector in vectors)


def _per_element(given: Given, x: Shape, *factors: Maybe) -> bool:
    return all(_broadcasts(each, x) for each in factors)


def _quantization(given: Given, x: Shape, scale: Shape, zero_point: Maybe = None) -> bool:
    axis, block = given.get("axis", 1), given.get("block_size", 0)
    if _is_one(scale) and None not in scale and block >= 0:
        return _is_one(zero_point)
    if block < 0 or not -len(x) <= axis < len(x) or not _is(zero_point, scale):
        return False
    if not block:
        return _is(scale, (x[axis],))
    blocks = list(x)
    blocks[axis] = None if (size := x[axis]) is None else math.ceil(size / block)
    return _is(scale, tuple(blocks))


def _elements(given: Given, x: Shape, indices: Shape, updates: Maybe = None) -> bool:
    if not len(x) == len(indices) > 0:
        return False
    others = (pair for axis, pair in enumerate(zip(indices, x, strict=True)) if axis != given.get("axis", 0) % len(x))
    return _is(updates, indices) and all(size is None or (count or 0) <= size for count, size in others)


def _gather_nd(given: Given, x: Shape, indices: Shape) -> bool:
    batch = given.get("batch_dims", 0)
    return 0 <= batch < min(len(x), len(indices)) and _is(x[:batch], indices[:batch])


def _scatter_nd(given: Given, x: Shape, indices: Shape, updates: Shape) -> bool:
    if not indices or (depth := indices[-1]) is None:
        return bool(indices)
    return depth <= len(x) and _is(updates, indices[:-1] + x[depth:])


def _reverse_sequence(given: Given, x: Shape, lengths: Shape) -> bool:
    batch, time = given.get("batch_axis", 1), given.get("time_axis", 0)
    return {batch, time} == {0, 1} and len(x) > 1 and _is(lengths, (x[batch],))


def _pad(given: Given, x: Shape, pads: Shape, filler: Maybe = None, axes: Maybe = None) -> bool:
    count = len(x) if axes is None else axes[0] if axes else 1
    return _is(axes, (count,)) and _is(pads, (_times(count, 2),)) and _is_one(filler)


def _resize(given: Given, x: Shape, region: Maybe = None, *factors: Maybe) -> bool:
    crops = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return not crops or (region is not None and _is(region, (2 * len(given.get("axes", x)),)))


def _einsum(given: Given, *operands: Shape) -> bool:
    """A letter has one size, or broadcasts from 1 between operands."""
    sizes: dict[str, set[int | None]] = {}
    for term, shape in zip(given["equation"].replace(" ", "").split("->")[0].split(","), operands, strict=False):
        head, _, tail = term.partition("...")
        pairs = {*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)}
        known = [(letter, size) for letter, size in pairs if size is not None]
        if len(dict(known)) < len(known):
            return False
        for letter, size in known:
            sizes.setdefault(letter, set()).add(size)
    return all(len(each - {1}) <= 1 for each in sizes.values())


# Each takes the attributes and the shapes of the operands.
_FITS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _per_channel),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantization),
    **dict.fromkeys(("GatherElements", "ScatterElements"), _elements),
    **dict.fromkeys(("LayerNormalization", "PRelu", "RMSNormalization"), _per_element),
    **{kind: functools.partial(_recurrent, gates) for kind, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))},
    "Celu": lambda given, x: given.get("alpha") != 0,
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "CumSum": lambda given, x, axis: bool(x) and _is_one(axis),
    "DFT": lambda given, x, *others: len(x) > 1 and x[-1] in (1, 2, None),
    "Einsum": _einsum,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "LRN": lambda given, x: given["size"] > 0 and len(x) > 1,
    "MatMulInteger": _matmul_integer,
    "Pad": _pad,
    "Resize": _resize,
    "ReverseSequence": _reverse_sequence,
    "ScatterND": _scatter_nd,
    "Slice": lambda given, x, starts, *others: len(starts) == 1 and all(_is(each, starts) for each in others),
    "Transpose": lambda given, x: len(given.get("perm", x)) == len(x),
}
