"""What makes a node's form invalid: the number of its operands, and its attributes."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError

_FLAGS = frozenset(
    """align_corners allowzero antialias ceil_mode count_include_pad exclude_outside exclusive fmod input_forget
    interleaved inverse is_causal keepdims largest layout linear_before_reset noop_with_empty_axes onesided reverse
    select_last_index sorted storage_order transA transB upper""".split()  # noqa: SIM905
)
_DIRECTIONS = ("forward", "reverse", "bidirectional")
_SCATTERING = ("none", "add", "mul", "max", "min")
_COORDINATES = """align_corners asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel tf_crop_and_resize
    tf_half_pixel_for_nn""".split()  # noqa: SIM905
# The words that an attribute may hold, in any opset. ONNX's schemas give them only in prose.
_WORDS: dict[tuple[str, str], Sequence[str]] = {
    ("BitShift", "direction"): ("LEFT", "RIGHT"),
    ("DepthToSpace", "mode"): ("DCR", "CRD"),
    ("Gelu", "approximate"): ("none", "tanh"),
    ("GridSample", "mode"): ("nearest", "linear", "cubic", "bilinear", "bicubic"),
    ("GridSample", "padding_mode"): ("zeros", "border", "reflection"),
    ("GRU", "direction"): _DIRECTIONS,
    ("LSTM", "direction"): _DIRECTIONS,
    ("Pad", "mode"): ("constant", "reflect", "edge", "wrap"),
    ("Resize", "coordinate_transformation_mode"): _COORDINATES,
    ("Resize", "keep_aspect_ratio_policy"): ("stretch", "not_larger", "not_smaller"),
    ("Resize", "mode"): ("nearest", "linear", "cubic"),
    ("Resize", "nearest_mode"): ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    ("RNN", "direction"): _DIRECTIONS,
    ("RoiAlign", "coordinate_transformation_mode"): ("half_pixel", "output_half_pixel"),
    ("RoiAlign", "mode"): ("avg", "max"),
    ("ScatterElements", "reduction"): _SCATTERING,
    ("ScatterND", "reduction"): _SCATTERING,
}
_ANY_NUMBER = frozenset({("GroupedMatMul", "transB")})  # flags whose definition lets all but 0 mean true
_FIRST_OPSET_OF_SCATTERED_MEANS = 29


def check_form(node: ir.Node, operands: Sequence[object], attributes: Mapping[str, Any], version: int) -> None:
    """Against the operator's definition in the source's own opset."""
    if not onnx.defs.has(node.op_type, version):
        raise UnsupportedError(f"opset {version} has no operator {node.op_type}; export the model without it")
    schema: Any = onnx.defs.get_schema(node.op_type, version)
    required = [each.option != each.option.Optional for each in schema.inputs]
    required += required[-1:] * (len(operands) - len(required))  # the last may be variadic
    is_missing = any(operand is None and needed for operand, needed in zip(operands, required, strict=False))
    if is_missing or not schema.min_input <= len(operands) <= schema.max_input:
        raise InvalidModelError(f"it cannot have these {len(operands)} inputs")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise InvalidModelError(f"it cannot have {len(node.outputs)} outputs")
    for name, known in schema.attributes.items():
        if known.required and name not in attributes:
            raise InvalidModelError(f"its attribute {name} is missing")
        if name in attributes and int(node.attributes[name].type) != int(known.type):
            raise InvalidModelError(f"its attribute {name} must be of the type {known.type.name}")
        if name == "reduction" and _is_scattered_mean(node.op_type, attributes, version):
            raise UnsupportedError("bridge has no scatter that averages; scatter sums and counts, and divide them")
        if name in attributes and (words := _WORDS.get((node.op_type, name))) and attributes[name] not in words:
            raise InvalidModelError(f"its attribute {name} is {attributes[name]!r}, and not one of {', '.join(words)}")
        if name in _FLAGS and (node.op_type, name) not in _ANY_NUMBER and attributes.get(name, 0) not in (0, 1):
            raise InvalidModelError(f"its attribute {name} is {attributes[name]}, and not 0 or 1")
    if unknown := sorted(node.attributes.keys() - schema.attributes.keys()):
        raise InvalidModelError(f"opset {version} gives it no attribute {unknown[0]}")


def _is_scattered_mean(kind: str, attributes: Mapping[str, Any], version: int) -> bool:
    is_scatter = kind in ("ScatterElements", "ScatterND")
    return is_scatter and version >= _FIRST_OPSET_OF_SCATTERED_MEANS and attributes.get("reduction") == "mean"
