"""Attention in simpler operators. The function that defines it in the onnx package differs from release to release."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub.builder import Builder
from bridge.hub.shapes import compatible, show
from bridge.hub.values import FLOAT32, constant, data_of, dtype_of, is_float, rank_of, scalar_of, shape_of

Maybe = ir.Value | None

_SWAP_HEADS = (0, 2, 1, 3)
_PADS_MASKS_SINCE = 24


def express_attention(
    b: Builder,
    opset: int,
    result_count: int,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: Maybe = None,
    past_k: Maybe = None,
    past_v: Maybe = None,
    lengths: Maybe = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,  # all of it is computed in 32 bits or more
    **unknown: Any,
) -> list[ir.Value]:
    """MatMul, Mul, Add, Softmax and MatMul stay in a row, which is what a target with a layer for them looks for."""
    if unknown:
        raise UnsupportedError(f"its attribute {min(unknown)} is not handled; export the model with opset 24")
    if {rank_of(x) for x in (q, k, v)} not in ({3}, {4}) or not all(is_float(dtype_of(x)) for x in (q, k, v)):
        raise InvalidModelError("its queries, keys and values should be floats, all with 3 axes or all with 4")
    if qk_matmul_output_mode not in range(4):
        raise InvalidModelError(f"its attribute qk_matmul_output_mode is {qk_matmul_output_mode}, and not 0 to 3")
    dtype, is_packed = dtype_of(q), rank_of(q) == 3
    wide = dtype if dtype.itemsize > 2 else FLOAT32
    if is_packed:
        q, k, v = _by_heads(b, q, q_num_heads), _by_heads(b, k, kv_num_heads), _by_heads(b, v, kv_num_heads)
    if past_k is not None and past_v is not None:
        k, v = (b.op("Concat", *pair, axis=2) for pair in ((past_k, k), (past_v, v)))
    _check_shapes(q, k, v, mask, lengths)

    keys, values = (_for_each_head(b, b.cast(x, wide), q) for x in (k, v))
    product = b.op("MatMul", b.cast(q, wide), b.transpose(keys, [0, 1, 3, 2]))
    width = b.cast(_size(b, q, 3), wide)
    scores = capped = b.op("Mul", product, b.op("Reciprocal", b.op("Sqrt", width)) if scale is None else scale)
    if softcap > 0:
        capped = b.op("Mul", b.op("Tanh", b.op("Div", scores, softcap)), softcap)

    lowest = constant(float(ml_dtypes.finfo(dtype).min), wide)
    ahead = 0 if is_causal else right_window_size
    conditions = _in_reach(b, q, k, past_k, lengths, left_window_size, ahead)
    addend = None
    if mask is not None:
        mask = _at_full_length(b, mask, k, lowest, opset)
        conditions, addend = ([*conditions, mask], None) if dtype_of(mask) == np.bool_ else (conditions, mask)
    sees_first_key = mask is None and lengths is None and left_window_size < 0
    bias, has_keys = _bias(b, conditions, addend, lowest, may_be_empty=not sees_first_key)

    def zeroed(x: ir.Value) -> ir.Value:
        return x if has_keys is None else b.op("Mul", x, has_keys)

    weights = b.op("Softmax", capped if bias is None else b.op("Add", capped, bias), axis=-1)
    y = b.cast(zeroed(b.op("MatMul", weights, values)), dtype)
    if is_packed:
        sizes = [_size(b, q, 0), _size(b, q, 2), b.op("Mul", _size(b, q, 1), _size(b, v, 3))]
        y = _reshaped(b, b.transpose(y, _SWAP_HEADS), sizes)
    if result_count < 4:
        return [y, k, v]
    if qk_matmul_output_mode == 2:
        shown = capped if addend is None else b.op("Add", capped, addend)
        shown = b.op("Where", _all(b, conditions), shown, lowest) if conditions else shown
    elif qk_matmul_output_mode == 3:
        shown = zeroed(weights)
    else:
        shown = capped if qk_matmul_output_mode else scores
    return [y, k, v, b.cast(shown, dtype)]


def _check_shapes(q: ir.Value, k: ir.Value, v: ir.Value, mask: Maybe, lengths: Maybe) -> None:
    (batch, heads, rows, width), (_, groups, columns, _) = shape_of(q), shape_of(k)
    fits = compatible(shape_of(k), (batch, None, None, width)) and compatible(shape_of(v)[:3], shape_of(k)[:3])
    fits = fits and groups != 0 and not (heads or 0) % (groups or 1)
    if mask is not None:
        *outer, last = (1,) * (4 - rank_of(mask)) + shape_of(mask)
        pairs = zip(outer, (batch, heads, rows), strict=False)
        fits = fits and len(outer) == 3 and all(size == 1 or compatible((size,), (full,)) for size, full in pairs)
        fits = fits and (last or 0) <= (math.inf if columns is None else columns)
    if not fits or (lengths is not None and not compatible(shape_of(lengths), (batch,))):
        listed = ", ".join(show(shape_of(x)) for x in (q, k, v, mask, lengths) if x is not None)
        raise InvalidModelError(f"its operands, by heads {listed}, do not fit")


def _size(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """The size of an axis, as a vector of one element."""
    size = shape_of(x)[axis]
    return b.op("Shape", x, start=axis, end=axis + 1) if size is None else constant([size], np.int64)


def _reshaped(b: Builder, x: ir.Value, sizes: Sequence[ir.Value]) -> ir.Value:
    shape = [None if (size := scalar_of(each)) is None else int(size) for each in sizes]
    if shape.count(None) <= 1:
        return b.reshape(x, shape)
    return b.node("Reshape", [x, b.op("Concat", *sizes, axis=0)], [(dtype_of(x), tuple(shape))], {})[0]


def _by_heads(b: Builder, x: ir.Value, heads: int) -> ir.Value:
    if heads < 1 or (shape_of(x)[2] or 0) % heads:
        raise InvalidModelError(f"its operand {show(shape_of(x))} does not split into {heads} heads")
    sizes = [_size(b, x, 0), _size(b, x, 1), constant([heads], np.int64), b.op("Div", _size(b, x, 2), heads)]
    return b.transpose(_reshaped(b, x, sizes), _SWAP_HEADS)


def _for_each_head(b: Builder, x: ir.Value, q: ir.Value) -> ir.Value:
    """Neighbouring heads of the queries share keys and values. Repeating their rows needs no fifth axis."""
    copies = b.op("Div", _size(b, q, 1), _size(b, x, 1))
    if scalar_of(copies) == 1:
        return x
    tiled = b.op("Tile", x, b.op("Concat", [1, 1], copies, [1], axis=0))
    return _reshaped(b, tiled, [_size(b, x, 0), _size(b, q, 1), _size(b, x, 2), _size(b, x, 3)])


def _in_reach(
    b: Builder, q: ir.Value, k: ir.Value, past: Maybe, lengths: Maybe, behind: int, ahead: int
) -> list[ir.Value]:
    """The conditions on the places of a query and a key. A negative reach has no end. Every target compares floats."""

    def count(x: ir.Value) -> ir.Value:
        return b.reshape(_size(b, x, 2), [])

    def places(x: ir.Value) -> ir.Value:
        return b.cast(b.op("Range", np.int64(0), count(x), 1), FLOAT32)

    conditions, keys, queries = [], places(k), b.op("Unsqueeze", places(q), [1])
    if past is not None:
        queries = b.op("Add", queries, b.cast(count(past), FLOAT32))
    if lengths is not None:  # the queries are the last of the valid keys
        ends = b.reshape(b.cast(lengths, FLOAT32), [-1, 1, 1, 1])
        queries = b.op("Add", queries, b.op("Sub", ends, b.cast(count(q), FLOAT32)))
        conditions.append(b.op("Less", keys, ends))
    if ahead >= 0:
        conditions.append(b.op("LessOrEqual", keys, b.offset(queries, ahead)))
    if behind >= 0:
        conditions.append(b.op("GreaterOrEqual", keys, b.offset(queries, -behind)))
    return conditions


def _at_full_length(b: Builder, mask: ir.Value, k: ir.Value, lowest: ir.Value, opset: int) -> ir.Value:
    """Keys past the end of a mask are masked."""
    is_boolean = dtype_of(mask) == np.bool_
    mask = b.with_rank(mask if is_boolean else b.cast(mask, dtype_of(lowest)), max(rank_of(mask), 2))
    missing = b.op("Sub", _size(b, k, 2), _size(b, mask, rank_of(mask) - 1))
    if scalar_of(missing) == 0 or (opset < _PADS_MASKS_SINCE and shape_of(mask)[-1] in (1, None)):
        return mask
    amounts = b.op("Concat", [0] * (2 * rank_of(mask) - 1), missing, axis=0)
    operands = [b.cast(mask, dtype_of(lowest)), amounts, None if is_boolean else lowest]
    if data_of(amounts) is None:
        (padded,) = b.node("Pad", operands, [(dtype_of(lowest), (*shape_of(mask)[:-1], shape_of(k)[2]))], {})
    else:
        padded = b.op("Pad", *operands)
    return b.op("Greater", padded, 0) if is_boolean else padded


def _all(b: Builder, conditions: Sequence[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(b.op, "And"), conditions)


def _bias(
    b: Builder, conditions: list[ir.Value], addend: Maybe, lowest: ir.Value, *, may_be_empty: bool
) -> tuple[Maybe, Maybe]:
    """What is added to the scores, and a factor that is 0 for the queries that see no key.

    Masks are joined as conditions, since their sum would overflow. As in onnxruntime, the lowest float masks like -inf.
    """
    if addend is not None:
        conditions = [*conditions, b.op("Greater", addend, lowest)]
    if not conditions:
        return None, None
    allowed, zero = _all(b, conditions), constant(0, dtype_of(lowest))
    has_keys = b.op("ReduceMax", b.cast(allowed, dtype_of(lowest)), [-1]) if may_be_empty else None
    if has_keys is None or scalar_of(has_keys) == 1:
        bias = b.op("Where", allowed, addend or zero, lowest)
        return None if scalar_of(bias) == 0 else bias, None
    # A row without keys is not masked at all, so that its softmax is finite in any precision.
    filler = b.op("Where", b.op("Greater", has_keys, 0), lowest, zero)
    return b.op("Where", allowed, addend or zero, filler), has_keys
