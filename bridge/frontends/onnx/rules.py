"""What makes a node invalid. ONNX's own inference checks types and little else, and runtimes check the rest late."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub.inference import Result
from bridge.hub.model import Shape, compatible, show
from bridge.hub.values import shape_of

# These count their axis in the result, or may name the place after the last one.
_ONE_MORE_AXIS = frozenset({"Flatten", "OneHot"})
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
        if name in attributes and (words := _WORDS.get((node.op_type, name))) and attributes[name] not in words:
            raise InvalidModelError(f"its attribute {name} is {attributes[name]!r}, and not one of {', '.join(words)}")
    if unknown := sorted(node.attributes.keys() - schema.attributes.keys()):
        raise InvalidModelError(f"opset {version} gives it no attribute {unknown[0]}")


def check_shapes(
    kind: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], results: Sequence[Result]
) -> None:
    shapes, result = [shape_of(value) for value in inputs if value is not None], results[0][1]
    if any((size or 0) < 0 for _, shape in results for size in shape):
        raise InvalidModelError(f"its result would have the shape {show(result)}")
    rank = len(shapes[0]) + (kind in _ONE_MORE_AXIS) if shapes else 0
    if "axis" in attributes and not kind.endswith("Linear") and not -rank <= attributes["axis"] < rank:
        raise InvalidModelError(f"its input has no axis {attributes['axis']}")
    if kind in _FITS and not _FITS[kind](attributes, result, *shapes):
        raise InvalidModelError(f"its attributes and its operands, {', '.join(map(show, shapes))}, do not fit")


def _conv_fits(given: Mapping[str, Any], result: Shape, x: Shape, weight: Shape, bias: Shape = (None,)) -> bool:
    if len(weight) != len(x) or min(given.get("pads", [0])) < 0:
        return False
    groups = given.get("group", 1)
    filters, depth, *kernel = weight
    channels_fit = compatible(x[1:2], (depth and depth * groups,)) and (filters or 0) % groups == 0
    return (
        channels_fit
        and compatible(tuple(kernel), tuple(given.get("kernel_shape", kernel)))
        and compatible(bias, result[1:2])
    )


def _transposed_fits(given: Mapping[str, Any], result: Shape, x: Shape, weight: Shape, bias: Shape = (None,)) -> bool:
    return compatible(x[1:2], weight[:1]) and compatible(bias, result[1:2])


def _per_channel(given: Mapping[str, Any], result: Shape, x: Shape, *vectors: Shape) -> bool:
    return all(compatible(vector, x[1:2] or (1,)) for vector in vectors)


# Each takes the attributes, and the shapes of the result and of the operands.
_FITS: dict[str, Any] = {
    "BatchNormalization": _per_channel,
    "Conv": _conv_fits,
    "ConvTranspose": _transposed_fits,
    "InstanceNormalization": _per_channel,
    "Transpose": lambda given, result, x: len(result) == len(x),
}
