"""Convolutions and pooling. The hub states their padding, where `auto_pad` and `output_shape` only imply it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.frontends.onnx.lowering import OPERATORS, Lowering
from bridge.hub.values import is_static, rank_of, shape_of, static_shape

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_SAME = ("SAME_UPPER", "SAME_LOWER")


@OPERATORS.register("Conv", "ConvInteger", *_POOLS)
def _window(b: Lowering, x: ir.Value, *operands: ir.Value | None, **attributes: Any) -> list[ir.Value]:
    return slide(b, b.source.op_type, x, *operands, **attributes)


def slide(b: Lowering, kind: str, x: ir.Value, /, *operands: ir.Value | None, **attributes: Any) -> list[ir.Value]:
    """The convolution or the pooling `kind`."""
    given = _explicit_pads(x, operands[0] if operands else None, attributes)
    results = b.checked(kind, b.result_count, x, *operands, **given)
    rounds_up = given.get("ceil_mode") and "auto_pad" not in given
    if not rounds_up or (pads := _without_empty_windows(x, results[0], given)) is None:
        return results
    before, after = pads
    if after.min() < 0:
        if len(results) > 1:
            raise UnsupportedError("its indices with ceil_mode and strides beyond its window are not handled")
        x = b.op("Pad", x, [0] * (rank_of(x) + 2) + np.minimum(after, 0).tolist())
    return b.checked(kind, len(results), x, **given | {"pads": [*before.tolist(), *np.maximum(after, 0).tolist()]})


def _explicit_pads(x: ir.Value, weight: ir.Value | None, given: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a convolution, or of a pooling if there is no `weight`.

    `auto_pad` stays only where the padding depends on a dynamic size.
    """
    mode, rest = _auto_pad(given), {name: value for name, value in given.items() if name != "auto_pad"}
    if mode not in _SAME:
        return rest | ({"pads": None} if mode == "VALID" else {})
    kernel = given.get("kernel_shape", ())
    if weight is not None and not kernel:
        kernel = shape_of(weight)[2:]
        if None in kernel:
            return given
    sizes, strides = shape_of(x)[2:], _per_axis(x, given, "strides")
    extents = _extents(x, kernel, given)
    if weight is None and (extents > kernel).any():
        raise _ambiguous(mode, "a dilated pooling")
    if None in sizes and (strides > 1).any():
        return given
    totals = extents - 1 - (np.array([size or 1 for size in sizes]) - 1) % strides
    # A negative total counts the elements that no window reads. ONNX leaves them all at the end, and onnxruntime
    # does so only while they are this few.
    most_unread = 1 + (weight is not None) + (mode == "SAME_LOWER")
    if (totals < -most_unread).any():
        raise _ambiguous(mode, "strides this far beyond the kernel")
    return rest | {"pads": _halved(np.maximum(totals, 0), mode), "ceil_mode": None}


def _without_empty_windows(x: ir.Value, y: ir.Value, given: dict[str, Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """Runtimes drop a last window that starts in the padding. Before opset 22, ONNX's own shapes still count it.

    Returns the pads before and after that end the result `y` a window earlier, or None if it has no such window.
    """
    strides = _per_axis(x, given, "strides")
    before, after = np.reshape(given.get("pads") or [0] * 2 * len(strides), (2, -1))
    sizes, counts = (np.array([size or 0 for size in shape_of(each)[2:]]) for each in (x, y))
    is_empty = (sizes > 0) & ((counts - 1) * strides >= before + sizes)
    if not is_empty.any():
        return None
    needed = (counts - 2) * strides + _extents(x, given["kernel_shape"], given) - before - sizes
    return before, np.where(is_empty, needed, after)


@OPERATORS.register("ConvTranspose")
def _conv_transpose(
    b: Lowering, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None, **given: Any
) -> list[ir.Value]:
    mode, wanted = _auto_pad(given), given.get("output_shape")
    rest = given | {"auto_pad": None, "output_shape": None}
    if wanted is None and mode not in _SAME:
        return b.copied(x, weight, bias, **rest)
    if not is_static(weight) or (wanted is not None and not is_static(x)):
        return b.copied(x, weight, bias, **given)
    strides, extra = _per_axis(x, given, "strides"), _per_axis(x, given, "output_padding", least=0)
    # What the full result has beyond `strides` elements for each one of the input.
    totals = _extents(x, static_shape(weight)[2:], given) + extra - strides
    if wanted is not None:
        totals += static_shape(x)[2:] * strides - _one_each(x, wanted[-len(strides) :], "output_shape")
    if (totals < 0).any():
        if wanted is None:
            raise _ambiguous(mode, "strides beyond the kernel")
        rest["output_padding"] = (extra - np.minimum(totals, 0)).tolist()
    return b.copied(x, weight, bias, **rest | {"pads": _halved(np.maximum(totals, 0), mode)})


def _auto_pad(given: Mapping[str, Any]) -> str:
    mode = given.get("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", *_SAME):
        raise InvalidModelError(f"it has the unknown auto_pad {mode!r}")
    return mode


def _ambiguous(mode: str, case: str) -> UnsupportedError:
    return UnsupportedError(
        f"ONNX and onnxruntime disagree on auto_pad {mode} with {case}; export the model with explicit pads"
    )


def _per_axis(x: ir.Value, given: Mapping[str, Any], name: str, least: int = 1) -> np.ndarray:
    """An attribute that has a number for each spatial axis, and its `least` one by default."""
    return _one_each(x, given.get(name, [least] * (rank_of(x) - 2)), name, least)


def _one_each(x: ir.Value, numbers: Sequence[int | None], name: str, least: int = 1) -> np.ndarray:
    found = np.array(numbers)
    if found.shape != (rank_of(x) - 2,) or found.dtype.kind != "i" or found.min() < least:
        raise InvalidModelError(f"its {name} {found.tolist()} does not fit an input of rank {rank_of(x)}")
    return found


def _extents(x: ir.Value, kernel: Sequence[int | None], given: Mapping[str, Any]) -> np.ndarray:
    """How far a window reaches on each axis, from the first element that it reads to its last."""
    return (_one_each(x, kernel, "kernel_shape") - 1) * _per_axis(x, given, "dilations") + 1


def _halved(totals: np.ndarray, mode: str) -> list[int]:
    before = totals // 2 if mode == "SAME_UPPER" else totals - totals // 2
    return [*before.tolist(), *(totals - before).tolist()]
