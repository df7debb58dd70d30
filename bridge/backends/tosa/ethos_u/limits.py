"""What Arm's compiler, Vela 5.2, puts on each Ethos-U. For TOSA it has no CPU to fall back on.

The limits are those of Vela's SUPPORTED_OPS.md, but for a few that its source lifts on purpose: tables of int16,
narrowing casts, batches, and pools with strides over 3 and no padding. A few more are where it fails in spite of
that page.
"""

import math
from collections.abc import Callable

import numpy as np

from bridge.backends.tosa.blocks import dims
from bridge.tosa.graph import DType, Operator

U85 = "ethos-u85"  # the U55 and the U65 have the same operators

_LONGEST_AXIS = 2**16
_LARGEST_WEIGHT_SUM = 127 * 2**16
_CONTROL = frozenset({"COND_IF", "WHILE_LOOP"})
_ONLY_ON_U85 = frozenset(
    """BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR EQUAL GATHER GREATER GREATER_EQUAL INTDIV LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGICAL_RIGHT_SHIFT LOGICAL_XOR REDUCE_ALL REDUCE_ANY SCATTER SELECT""".split()  # noqa: SIM905
)


def is_float(op: Operator) -> bool:
    return any(tensor.dtype.is_float for tensor in (*op.inputs, *op.outputs))


def beyond_every_npu(op: Operator) -> str | None:
    """Why no Ethos-U runs this integer operator, and what to do."""
    if op.kind in _CONTROL:
        return "Vela's control flow is only experimental; export the model without branches and loops"
    if op.kind == "CUSTOM":
        return "Vela knows no CUSTOM operator; export the model without it"
    if op.kind == "RESCALE" and op.attributes["rounding_mode"] == "INEXACT_ROUND":
        return "Vela has no INEXACT_ROUND; export the model with another rounding"
    fixed = {"CONV3D": (1, 2), "TRANSPOSE_CONV2D": (1, 2), "RESCALE": (1, 2), "TABLE": (1,), "PAD": (2,)}
    if any(op.inputs[index].data is None for index in fixed.get(op.kind, ())):
        return f"Vela needs constant parameters for {op.kind}; freeze them when exporting"
    return None


def lacking(op: Operator, npu: str) -> str | None:
    """What this integer operator needs, that this NPU lacks."""
    return _beyond_u85(op) if npu == U85 else _beyond_u55(op)


def _beyond_u85(op: Operator) -> str | None:
    if op.kind != "TRANSPOSE_CONV2D":
        return None
    crops = np.reshape(op.attributes["out_pad"], (2, 2)).min(axis=1) < 0
    sides = zip(dims(op.inputs[0])[1:3], dims(op.outputs[0])[1:3], op.attributes["stride"], crops, strict=True)
    is_tiny = any(size < stride or (is_cropped and length == 1) for length, size, stride, is_cropped in sides)
    return "a transposed convolution with a side shorter than its stride" if is_tiny else None


def _beyond_u55(op: Operator) -> str | None:
    if op.kind in _ONLY_ON_U85:
        return op.kind
    if any(tensor.dtype is DType.BOOL for tensor in (*op.inputs, *op.outputs)):
        return "booleans"
    return _CHECKS[op.kind](op) if op.kind in _CHECKS else None


def _shift(op: Operator) -> str | None:
    if op.inputs[0].dtype is not DType.INT32:
        return "a shift of fewer than 32 bits"
    return None if op.attributes.get("round", True) else "a shift that rounds down"


def _window(op: Operator, height: int, width: int, largest: tuple[int, int]) -> str | None:
    """`largest` holds the height and the area of the largest kernel."""
    if height > largest[0] or height * width > largest[1]:
        return f"a kernel of {height}x{width}, over {largest[0]} rows or {largest[1]:,} elements"
    if max(op.attributes["stride"][-2:]) > 3 and ("CONV" in op.kind or any(op.attributes["pad"])):
        return "a stride over 3"
    return None


def _pool(op: Operator) -> str | None:
    if op.kind == "AVG_POOL2D" and any(op.attributes["pad"]) and max(op.attributes["kernel"]) > 8:
        return "a padded average over more than 8 rows or columns"
    height, width = op.attributes["kernel"]
    return _window(op, height, width, (256, 2**16))


def _convolution(op: Operator) -> str | None:
    x, weight, bias = op.inputs[:3]
    if weight.data is None or bias.data is None:
        return "weights or a bias that are not constant"
    if op.kind == "CONV3D" and dims(weight)[1] > 1:
        return "a kernel that is 3-D"
    if dims(x)[-1] > _LONGEST_AXIS:
        return f"more than {_LONGEST_AXIS:,} channels"
    is_depthwise = op.kind == "DEPTHWISE_CONV2D"
    height, width = dims(weight)[:2] if is_depthwise else dims(weight)[-3:-1]
    if not is_depthwise and math.prod(dims(weight)[1:]) * 255 > _LARGEST_WEIGHT_SUM:
        sizes = np.abs(weight.data.astype(np.int16) - np.asarray(op.inputs[4].data)).reshape(len(weight.data), -1)
        if sizes.sum(axis=1, dtype=np.int64).max() > _LARGEST_WEIGHT_SUM:
            return f"weights that add up to more than {_LARGEST_WEIGHT_SUM:,} for a channel"
    if not -(2**39) <= bias.data.min() <= bias.data.max() < 2**39:
        return "a bias of more than 40 bits"
    if op.kind == "TRANSPOSE_CONV2D":
        is_plain = x.dtype is DType.INT8 and max(op.attributes["out_pad"]) <= 0 and min(dims(x)[1:3]) > 1
        if not is_plain or tuple(op.attributes["stride"]) not in ((1, 1), (2, 2)):
            return "a transposed convolution of this type, stride and size"
    return _window(op, height, width, (64, 4096))


def _matmul(op: Operator) -> str | None:
    if op.inputs[0].dtype is not DType.INT8:
        return "a MATMUL of int16"
    return _long_axis(op)


def _long_axis(op: Operator) -> str | None:
    longest = max(size for tensor in op.inputs for size in (1, *dims(tensor)))
    return f"{op.kind} with an axis of more than {_LONGEST_AXIS:,}" if longest > _LONGEST_AXIS else None


def _argmax(op: Operator) -> str | None:
    x = op.inputs[0]
    if x.dtype is not DType.INT8 or dims(x)[op.attributes["axis"]] > 127:
        return "an ARGMAX of int16, or of more than 127 values"
    if op.attributes["axis"] != len(x.shape) - 1 or math.prod(dims(x)[:-3]) > 1:
        return "an ARGMAX that is not along the channels of one image"
    return f"an ARGMAX at more than {_LONGEST_AXIS:,} places" if math.prod(dims(x)[:-1]) > _LONGEST_AXIS else None


def _resize(op: Operator) -> str | None:
    """Vela takes a few more forms than this one, which repeats each pixel."""
    scale, offset, border = (np.asarray(tensor.data).tolist() for tensor in op.inputs[1:])
    factor = scale[0] // 2
    repeats = scale == [2 * factor, 2] * 2 and offset == [1 - factor] * 2 and border == [factor - 1] * 2
    if op.attributes["mode"] == "BILINEAR":
        return "a bilinear RESIZE of int16, or to a side of over 1,024"  # any other has been replaced
    is_native = repeats and factor in (2, 4, 8) and dims(op.inputs[0])[0] == 1
    return None if is_native else "a RESIZE by an uneven factor to a side of over 1,024"


def _transpose(op: Operator) -> str | None:
    x = op.inputs[0]
    sizes = sorted(size for size in dims(x) if size > 1)
    if x.dtype is DType.INT32 and (len(sizes) > 4 or max(sizes, default=1) > 2**14):
        return "a TRANSPOSE of int32 with more than 4 axes, or one of more than 16,384"
    if len(sizes) > 3 and math.prod(sizes[2:]) > _LONGEST_AXIS:
        return f"a TRANSPOSE in which all axes but two hold more than {_LONGEST_AXIS:,} elements"
    return _long_axis(op)


def _sum(op: Operator) -> str | None:
    sizes, axis = dims(op.inputs[0]), op.attributes["axis"]
    around = (math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])) if axis < len(sizes) - 1 else ()
    if max(sizes[axis], *around, 1) > _LONGEST_AXIS:
        return f"a sum with more than {_LONGEST_AXIS:,} elements along, before or after its axis"
    return None


def _extreme(op: Operator) -> str | None:
    return f"{op.kind} of int32" if op.inputs[0].dtype is DType.INT32 else None


def _reverse(op: Operator) -> str | None:
    x = op.inputs[0]
    is_spatial = len(x.shape) - op.attributes["axis"] in (2, 3)
    return None if is_spatial and x.dtype is not DType.INT32 else "a REVERSE of int32, or along the batch or channels"


_CHECKS: dict[str, Callable[[Operator], str | None]] = {
    **dict.fromkeys(("ARITHMETIC_RIGHT_SHIFT", "LOGICAL_LEFT_SHIFT"), _shift),
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), _pool),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"), _convolution),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), _extreme),
    "ARGMAX": _argmax,
    "MATMUL": _matmul,
    "REDUCE_SUM": _sum,
    "RESIZE": _resize,
    "REVERSE": _reverse,
    "TRANSPOSE": _transpose,
}
