"""Which layers must stay in fp32. By default ncnn computes in half precision on Arm and on GPUs.

A half holds nothing beyond 65504, little below 6e-5, and whole numbers only up to 2048. So fp32 is for

    whole numbers that may pass 2048          token ids, int8 sums, positions in an arg-max
    huge constants, until a layer tames them  a mask of -1e9, up to and with its softmax
    squares, sums and tiny guards             x * x + 1e-12, up to the division that it guards
    what leads to a rounding, test or sine    back to the nearest convolution, product or norm
    what no convolution or product reads      it has little to gain

All other layers keep their half precision, and the GPU.
"""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.ncnn.graph import Blob, Layer, Net

LARGEST_HALF = 65504.0
_HUGE, _TINY, _LARGEST_WHOLE = 3e4, 2.0**-14, 2048

# Shaders hold the squares of a norm's input as halves, and the reciprocal root of its epsilon.
NORMS = frozenset({"GroupNorm", "InstanceNorm", "LayerNorm", "LRN", "RMSNorm"})
_LEAST_EPSILON = 1e-9
_EPSILON_IDS = {"GroupNorm": 2, "InstanceNorm": 1, "LayerNorm": 1, "RMSNorm": 1}
_WEIGHTED = ("Convolution", "Deconvolution", "Gemm", "GRU", "InnerProduct", "LSTM", "MatMul", "RNN", "SDPA")
_MOVES = frozenset("Concat Crop Padding Permute PixelShuffle Reorg Reshape ShuffleChannel Slice Split Tile".split())  # noqa: SIM905
_BOUNDED = frozenset({"Erf", "HardSigmoid", "Sigmoid", "Softmax", "TanH", "Threshold"})
# The operations of BinaryOp, UnaryOp and Reduction, by their codes.
_BINARY = "add sub mul div max min pow sub div pow".split()  # noqa: SIM905
_UNARY = "abs neg round round square sqrt div exp log periodic periodic periodic bounded bounded bounded div".split()  # noqa: SIM905
_UNARY += ["bounded", "log", "round", "round"]
_REDUCTIONS = {0: "sum", 3: "mean", 4: "max", 5: "min", 6: "pow"}
_GROWING = frozenset({"exp", "pow", "square", "sum"})
_KEEPING_WHOLE = frozenset({"abs", "max", "min", "move", "neg"})


class _Reach(enum.IntEnum):
    USUAL = 0
    WIDE = 1  # an intermediate result, which may leave the range of a half
    HUGE = 2  # it is known to


@dataclass(frozen=True)
class _Values:
    reach: _Reach = _Reach.USUAL
    whole: float | None = None  # if they are whole numbers: the largest magnitude that they may have
    is_discrete: bool = False  # made from whole numbers, one by one, as dequantized values are

    @property
    def fit_a_half(self) -> bool:
        return self.reach is _Reach.USUAL and (self.whole or 0) <= _LARGEST_WHOLE


def fp32_layers(net: Net, whole_inputs: Mapping[Blob, float], required: Collection[Layer] = ()) -> set[Layer]:
    """`whole_inputs` has the largest magnitude of each input that holds integers. The net has its Split layers."""
    values = {blob: _Values(whole=largest, is_discrete=True) for blob, largest in whole_inputs.items()}
    chosen = set(required)
    decisive: set[Blob] = set()
    from_inputs: set[Blob] = set()  # by cheap layers alone, so that nothing is known of their size
    for layer in net.layers:
        operands = [values[blob] for blob in layer.inputs]
        result = values.get(layer.outputs[0], _Values()) if layer.kind == "Input" else _result(layer, operands)
        values.update(dict.fromkeys(layer.outputs, result))
        is_norm_of_input = layer.kind in NORMS and layer.inputs[0] in from_inputs
        if layer.kind == "Input" or (_is_cheap(layer) and not from_inputs.isdisjoint(layer.inputs)):
            from_inputs.update(layer.outputs)
        # An input that is added to attention's scores is a mask, with huge values.
        masks = from_inputs.intersection({"SDPA": layer.inputs[3:], "Softmax": layer.inputs}.get(layer.kind, ()))
        decisive |= masks
        if is_norm_of_input or masks or _needs_fp32(layer, operands, result):
            chosen.add(layer)
    chosen |= _before_jumps(net, values, decisive)
    return _without_detours(net, chosen) - {layer for layer in net.layers if layer.kind == "Input"}


def _is_cheap(layer: Layer) -> bool:
    """It costs about as much as reading its input."""
    return not (layer.kind.startswith(_WEIGHTED) or layer.kind in NORMS)


def _operation(layer: Layer) -> str:
    code = layer.params.get(0, 0)
    if layer.kind in ("BinaryOp", "UnaryOp", "Reduction") and isinstance(code, int):
        return {"BinaryOp": _BINARY, "UnaryOp": _UNARY, "Reduction": _REDUCTIONS}[layer.kind][code]  # type: ignore[index]
    if layer.kind in _MOVES or layer.kind == "GridSample" or (layer.kind.startswith("Pooling") and not code):
        return "move"
    return "bounded" if layer.kind in _BOUNDED else {"CumulativeSum": "sum", "Clip": "clip"}.get(layer.kind, "other")


def _constants(layer: Layer) -> list[np.ndarray]:
    """Those that its arithmetic uses. A limit that only keeps out what is huge may as well be infinite."""
    if layer.may_overflow or layer.kind in NORMS:
        return []
    listed = (each if isinstance(each, Sequence) else [each] for each in layer.params.values())
    numbers = [each for numbers in listed for each in numbers if isinstance(each, float)]
    operation = _operation(layer)
    if operation == "clip" or not _is_cheap(layer):
        numbers = [each for each in numbers if abs(each) <= _HUGE]
    elif operation in ("max", "min"):
        numbers = [each for each in numbers if each * (1 if operation == "max" else -1) >= -_HUGE]
    return [*map(np.asarray, numbers), *(weights.data for weights in layer.weights)]


def _describe(constant: np.ndarray) -> _Values:
    largest = float(max(constant.max(initial=0), -constant.min(initial=0)))
    reach = _Reach.HUGE if largest > _HUGE else _Reach.WIDE if 0 < largest < _TINY else _Reach.USUAL
    some = constant.flat[:4096] if constant.ndim else constant
    return _Values(reach, largest if reach is _Reach.USUAL and np.array_equal(some, np.rint(some)) else None, True)


def _result(layer: Layer, operands: Sequence[_Values]) -> _Values:
    operation, constants = _operation(layer), [*map(_describe, _constants(layer))]
    if layer.may_overflow:
        return _Values()
    if layer.kind == "MemoryData":
        return constants[0]
    if operation == "round" or layer.kind == "Threshold":
        return _Values(whole=math.inf if operation == "round" else 1.0, is_discrete=True)
    terms = [*(operands[:1] if layer.kind == "GridSample" else operands), *constants]
    sizes = [each.whole for each in terms if each.whole is not None]
    is_whole = len(sizes) == len(terms)
    if not _is_cheap(layer):
        # A bias is whole however large it is, so only the first constant, the weights, tells.
        sums_whole = layer.kind not in NORMS and all(each.whole is not None for each in [*operands, *constants[:1]])
        return _Values(whole=math.inf, is_discrete=True) if sums_whole else _Values()

    reach = max(each.reach for each in terms)
    is_ratio = operation in ("div", "mul") and len(operands) == 2 and reach is _Reach.WIDE
    is_clamped = operation == "clip" and len(constants) == 2
    if operation in ("bounded", "log", "periodic") or is_ratio or is_clamped:
        reach = max((each.reach for each in constants), default=_Reach.USUAL)
    elif operation in _GROWING and not is_whole:
        reach = max(reach, _Reach.WIDE)
    whole = None
    if is_whole and (operation in _KEEPING_WHOLE or operation == "clip" or layer.kind == "ReLU"):
        whole = max(sizes)
    elif is_whole and operation in ("add", "sub", "mul"):
        whole = sizes[0] * sizes[-1] if operation == "mul" and all(sizes) else sum(sizes)
    elif is_whole and layer.kind == "Scale":
        whole = sizes[0] * max(sizes[1], 1) + sum(sizes[2:])
    elif is_whole and (operation in ("square", "sum") or layer.kind == "Eltwise"):
        whole = math.inf
    return _Values(reach, whole, all(each.is_discrete for each in terms))


def _needs_fp32(layer: Layer, operands: Sequence[_Values], result: _Values) -> bool:
    if layer.kind in _EPSILON_IDS and layer.params[_EPSILON_IDS[layer.kind]] < _LEAST_EPSILON:  # type: ignore[operator]
        return True
    constants = [*map(_describe, _constants(layer))]
    if _is_cheap(layer):
        return not all(each.fit_a_half for each in (*operands, result)) or any(each.reach for each in constants)
    # What only may be wide has mostly been scaled back by now; verification measures that.
    has_wide_operand = any(each.reach is _Reach.HUGE or (each.whole or 0) > _LARGEST_WHOLE for each in operands)
    has_wide_weights = any(each.reach is _Reach.HUGE for each in constants) or any(x.reach for x in constants[:1])
    return has_wide_operand or has_wide_weights or not result.fit_a_half


def _before_jumps(net: Net, values: Mapping[Blob, _Values], wanted: Collection[Blob]) -> set[Layer]:
    """And before the `wanted` blobs. A rounding also needs the products that lead to it from quantized values."""
    found: set[Layer] = set()
    decisive = dict.fromkeys(wanted, False)  # and whether it leads to a rounding
    for layer in reversed(net.layers):
        is_rounding = _operation(layer) in ("round", "periodic")  # a sine shows only the last bits of a large angle
        rounds = is_rounding or any(decisive.get(blob) for blob in layer.outputs)
        is_reached = any(blob in decisive for blob in layer.outputs)
        if not _is_cheap(layer):
            is_reached = is_reached and rounds and all(values[blob].is_discrete for blob in layer.inputs)
        if is_reached or is_rounding or layer.kind in ("GridSample", "Threshold"):
            found.add(layer)
            operands = layer.inputs[1:] if layer.kind == "GridSample" and not is_reached else layer.inputs
            decisive.update(dict.fromkeys(operands, rounds))
    return found


def _without_detours(net: Net, chosen: set[Layer]) -> set[Layer]:
    """Adds the cheap layers that would only take fp32 values to half precision and back, or out to the caller."""
    unrounded: set[Layer] = set()  # it could compute from values that never were halves
    for layer in net.layers:
        if layer in chosen or (_is_cheap(layer) and all(blob.layer in unrounded for blob in layer.inputs)):
            unrounded.add(layer)
    found = set(chosen)
    feeds_halves: set[Layer] = set()
    for layer in reversed(net.layers):
        if layer in found or (layer in unrounded and layer not in feeds_halves):
            found.update([layer, *(blob.layer for blob in layer.inputs if blob.layer in unrounded)])
        else:
            feeds_halves.update(blob.layer for blob in layer.inputs)
    return found
