"""Expresses the hub in an older opset of ONNX. ONNX's own definitions decide what an opset has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.builder import Builder
from bridge.hub.editing import Rewrite, rewrite, set_attributes, set_inputs, walk
from bridge.hub.inference import schema_of
from bridge.hub.model import Hub
from bridge.hub.refusals import blocker, refuse
from bridge.hub.values import (
    attributes_of,
    axes_of,
    constant,
    data_of,
    dtype_of,
    either_order,
    input_at,
    inputs_of,
    rank_of,
    scalar_of,
    shape_of,
)
from bridge.options import OPSETS
from bridge.passes.decompose import decompose

# Where an opset lacks these, or the form that a node has, simpler operators take their place.
_DECOMPOSED = frozenset(
    """AveragePool CenterCropPad DequantizeLinear Gelu GroupNormalization IsInf LpPool Mish Pad QuantizeLinear
    RMSNormalization""".split()  # noqa: SIM905
)
# The schemas do not list the values that an attribute may have. These came with the opset given.
_NEW_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(kind, "reduction", value): 18 for kind in ("ScatterElements", "ScatterND") for value in ("max", "min")},
}


class _Form(NamedTuple):
    """A node's operands and attributes in one opset."""

    inputs: Sequence[ir.Value | None]
    attributes: Mapping[str, Any]


def replace_newer_operators(hub: Hub, opset: int) -> None:
    """What takes their place may hold composites, and types that onnxruntime has no kernel for."""
    decompose(hub, _DECOMPOSED, keep=lambda node: _form_in(node, opset) is not None or _is_plain_pad(node))
    for since, rewrites in _WORKAROUNDS.items():
        if opset < since:
            rewrite(hub.graph, rewrites)


def _is_plain_pad(node: ir.Node) -> bool:
    return node.op_type == "Pad" and node.attributes.get_string("mode") != "wrap"


def use_older_forms(hub: Hub, opset: int) -> None:
    """Gives each node the form that it has in this opset, and refuses those that have none."""
    blockers = []
    for node in walk(hub.graph):
        if (form := _form_in(node, opset)) is None:
            needed = next((later for later in range(opset, hub.opset) if _form_in(node, later)), hub.opset)
            blockers.append(blocker(node, f"its {node.op_type} needs opset {needed}; {_remedy(needed)}"))
        else:
            set_inputs(node, form.inputs)
            node.attributes.clear()
            set_attributes(node, **form.attributes)
    refuse(blockers, f"ONNX opset {opset}")
    hub.opset = opset


def _remedy(needed: int) -> str:
    return f"use --opset {needed}" if needed in OPSETS else "leave out --opset"


def _form_in(node: ir.Node, opset: int) -> _Form | None:
    if not onnx.defs.has(node.op_type, opset):
        return None
    since, older = _OLDER_FORMS.get(node.op_type, (0, _as_it_is))
    form, schema = (older if opset < since else _as_it_is)(node), onnx.defs.get_schema(node.op_type, opset)
    if form is None or schema.deprecated or len(form.inputs) > schema.max_input:
        return None
    needed = {name: value for name, value in form.attributes.items() if name in schema.attributes}
    if not all(_is_idle(node, name, value) for name, value in form.attributes.items() if name not in needed):
        return None
    texts = ((node.op_type, name, value) for name, value in needed.items() if isinstance(value, str))
    if any(_NEW_VALUES.get(text, 0) > opset for text in texts):
        return None
    takes_types = _takes(schema.inputs, form.inputs) and _takes(schema.outputs, node.outputs)
    return _Form(form.inputs, needed) if takes_types else None


def _takes(parameters: Sequence[Any], values: Sequence[ir.Value | None]) -> bool:
    """Whether a schema allows the types of these values. Its last parameter may be variadic."""
    return all(
        f"tensor({value.dtype.name.lower()})" in parameters[min(index, len(parameters) - 1)].types
        for index, value in enumerate(values)
        if value is not None and value.dtype is not None
    )


def _is_idle(node: ir.Node, name: str, value: Any) -> bool:
    """Whether the node does the same without this attribute."""
    if name == "dilations":
        return set(value) <= {1}
    if name in ("saturate", "round_mode"):  # of 8-bit floats, which are checked as types
        return True
    if name == "output_dtype" and node.op_type == "QuantizeLinear":
        return input_at(node, 2) is not None or dtype_of(node.outputs[0]) == np.uint8
    known = schema_of(node.op_type).attributes.get(name)
    if known is None or not known.default_value.name:
        return False
    return value == ir.serde.deserialize_attribute(known.default_value).value


def _as_it_is(node: ir.Node) -> _Form | None:
    return _Form(node.inputs, attributes_of(node))


def _reduction(node: ir.Node) -> _Form | None:
    if (axes := axes_of(node)) is None or (not axes and rank_of(inputs_of(node)[0])):
        return None
    return _Form(node.inputs[:1], {"keepdims": node.attributes.get_int("keepdims"), "axes": axes or None})


def _split(node: ir.Node) -> _Form | None:
    axis = node.attributes.get_int("axis", 0)
    sizes = [shape_of(part)[axis] for part in node.outputs]
    if input_at(node, 1) is not None:
        return _Form(node.inputs, {"axis": axis})
    return None if None in sizes else _Form([node.inputs[0], constant(sizes, np.int64)], {"axis": axis})


def _resize(node: ir.Node) -> _Form | None:
    """Its scales or sizes name every axis."""
    attributes, x = attributes_of(node), inputs_of(node)[0]
    if (axes := attributes.pop("axes", None)) is None:
        return _as_it_is(node)
    has_scales = input_at(node, 2) is not None
    given = data_of(node.inputs[2 if has_scales else 3])
    if given is None or input_at(node, 1) is not None:
        return None
    full = [1] * rank_of(x) if has_scales else [*shape_of(x)]
    for axis, number in zip(axes, given.tolist(), strict=True):
        full[axis] = number
    if None in full:
        return None
    target = constant(full, given.dtype)
    return _Form([x, None, target] if has_scales else [x, None, None, target], attributes)


def _grid_sample(node: ir.Node) -> _Form | None:
    mode = node.attributes.get_string("mode", "linear")
    attributes = attributes_of(node) | {"mode": mode if mode == "nearest" else f"bi{mode}"}
    return _Form(node.inputs, attributes) if rank_of(node.outputs[0]) == 4 else None


def _dft(node: ir.Node) -> _Form | None:
    axis = -2 if input_at(node, 2) is None else scalar_of(node.inputs[2])
    if axis is None:
        return None
    return _Form(node.inputs[:2], attributes_of(node) | {"axis": int(axis) % rank_of(node.outputs[0])})


# The opset in which an operator took the hub's form, and how it was said before.
_OLDER_FORMS: dict[str, tuple[int, Callable[[ir.Node], _Form | None]]] = {
    **dict.fromkeys(kinds.REDUCTIONS - {"ReduceSum"}, (18, _reduction)),
    "DFT": (20, _dft),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, lambda node: None),  # it had one factor for each group
    "Resize": (18, _resize),
    "Split": (18, _split),
}


def _complement(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    return b.op("Sub", ~dtype_of(x).type(0), x)


def _with_mask(node: ir.Node) -> tuple[ir.Value | None, int]:
    for x, y in either_order(node):
        if (mask := scalar_of(y)) is not None and shape_of(x) == shape_of(node.outputs[0]):
            return x, int(mask)
    return None, 0


def _low_bits(b: Builder, node: ir.Node) -> ir.Value | None:
    """A mask of the lowest bits gives a remainder."""
    x, mask = _with_mask(node)
    is_low = x is not None and 0 <= mask < np.iinfo(dtype_of(x)).max and not mask & (mask + 1)
    return b.op("Mod", x, mask + 1) if is_low else None


def _top_bit(b: Builder, node: ir.Node) -> ir.Value | None:
    """Integer convolutions flip it to read int8 as uint8. The carry of a sum goes nowhere."""
    x, mask = _with_mask(node)
    if x is None or dtype_of(x).itemsize > 2 or abs(mask) != 1 << (8 * dtype_of(x).itemsize - 1):
        return None
    return b.cast(b.op("Add", b.cast(x, np.int32), mask), dtype_of(x))


def _pad_every_axis(b: Builder, node: ir.Node) -> ir.Value | None:
    (x, amounts), axes = inputs_of(node)[:2], data_of(input_at(node, 3))
    if axes is None:
        return None
    places = np.full((2, rank_of(x)), 2 * axes.size, np.int64)  # of a zero that follows the amounts
    places[:, axes] = np.arange(2 * axes.size).reshape(2, -1)
    amounts = b.op("Gather", b.op("Concat", amounts, [0], axis=0), places.ravel())
    return b.in_type(node, [x, amounts, node.inputs[2]], dtype_of(x))[0]


def _any_or_all(b: Builder, node: ir.Node) -> ir.Value | None:
    x = inputs_of(node)[0]
    if dtype_of(x) != np.bool_:
        return None
    found = b.again(node, b.cast(x, np.int32))
    return b.op("Greater", found, 0)  # of no elements, it is the least or the largest number


# For the opsets before each of these.
_WORKAROUNDS: dict[int, dict[str, Sequence[Rewrite]]] = {
    18: {"BitwiseAnd": [_low_bits], "BitwiseNot": [_complement], "BitwiseXor": [_top_bit], "Pad": [_pad_every_axis]},
    20: {"ReduceMax": [_any_or_all], "ReduceMin": [_any_or_all]},
}
