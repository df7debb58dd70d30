"""What an input is for, told from its name and from the first operators that read it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bridge.hub import kinds
from bridge.hub.tensors import Port
from bridge.hub.values import data_of, dtype_of, inputs_of, is_float, scalar_of, shape_of

_PASSING_ON = kinds.MOVES | {"Cast"}
_MASK_NAME = re.compile(r"mask|padding", re.IGNORECASE)
_POSITION_NAME = re.compile(r"position|(?<![a-z])pos(?![a-z])", re.IGNORECASE)
_MOST_LANDMARKS = 4


@dataclass(frozen=True)
class Role:
    """What the values of one input must be like to mean something to the model."""

    indices: tuple[int, int] | None = None  # the least and the largest valid index or shift
    is_distinct: bool = False  # along the last axis
    is_position: bool = False  # it counts up along the last axis
    is_mask: bool = False  # 1 for data and 0 for padding
    is_added: bool = False  # as a mask, it then has 0 for data and a huge negative number for padding
    may_be_mask: bool = False  # it is read as one, but may hold other numbers
    is_read_as_uint8: bool = False  # though its type is int8
    is_divisor: bool = False
    is_radicand: bool = False  # a root, a logarithm or a fractional power is taken of it
    domain: tuple[int, int] | None = None  # where a Rescale of it is defined
    landmarks: tuple[float, ...] = ()  # the constants that it is compared with


def role_of(port: Port, value: ir.Value | None) -> Role:
    """The role of an input. `value` is that input in the hub, if the model has one."""
    role = Role(may_be_mask=port.dtype == np.bool_)
    for node, index, offset in _readers(value) if value is not None else ():
        role = _with_reader(role, node, index, offset)
    role = replace(role, is_read_as_uint8=role.is_read_as_uint8 and port.dtype == np.int8 and not port.quantization)
    if port.quantization is not None or not port.shape:
        return replace(role, may_be_mask=False)
    is_position = port.dtype.kind in "iu" and bool(_POSITION_NAME.search(port.name))
    is_mask = role.indices is None and len(port.shape) > 1 and bool(_MASK_NAME.search(port.name))
    role = replace(role, is_added=role.is_added and is_mask and is_float(port.dtype) and not role.may_be_mask)
    return replace(role, is_position=is_position, is_mask=is_mask, may_be_mask=role.may_be_mask and not role.indices)


def _readers(start: ir.Value) -> Iterator[tuple[ir.Node, int, int]]:
    """Each operator that reads the input's values, as which operand, and what whole number was added on the way."""
    pending, seen = [(start, 0)], {start}
    while pending:
        value, offset = pending.pop()
        for node, index in value.uses():
            yield node, index, offset
            is_data = index == 0 or node.op_type == "Concat"
            if node.op_type in _PASSING_ON and is_data and dtype_of(node.outputs[0]) != np.bool_:
                added = 0
            elif node.op_type == "Add" and dtype_of(value).kind == "i" and scalar_of(node.inputs[1 - index]):
                added = int(scalar_of(node.inputs[1 - index]) or 0)
            elif node.op_type == "Where" and index and dtype_of(value).kind == "i":
                added = 0
            else:
                continue
            pending += [(result, offset + added) for result in node.outputs if result not in seen]
            seen.update(node.outputs)


def _with_reader(role: Role, node: ir.Node, index: int, offset: int) -> Role:
    if (count := _valid_indices(node, index)) is not None:
        # A negative index is made positive by adding the size; that branch is for no index that is generated.
        highest = min(count - 1 - offset if offset < count else count - 1, (role.indices or (0, math.inf))[1])
        return replace(role, indices=(0, int(highest)), is_distinct=role.is_distinct or node.op_type == "ScatterRows")
    other = scalar_of(node.inputs[1 - index]) if len(node.inputs) == 2 else None
    match node.op_type, index:
        case ("Div" | "Mod", 1) | ("Reciprocal", 0):
            return replace(role, is_divisor=True)
        case "Log" | "Sqrt", 0:
            return replace(role, is_radicand=True)
        case "Pow", 0:
            exponent = data_of(node.inputs[1])
            is_whole = exponent is not None and np.array_equal(exponent, np.rint(exponent.astype(np.float64)))
            is_negative = exponent is None or bool((exponent <= 0).any())
            return replace(
                role, is_radicand=role.is_radicand or not is_whole, is_divisor=role.is_divisor or is_negative
            )
        case "Rescale", 0 if (shifts := data_of(node.inputs[2])) is not None:
            centre, reach = node.attributes.get_int("input_zp", 0), 2 ** max(int(shifts.min()) - 1, 0)
            return replace(role, domain=(centre - reach, centre + reach - 1))
        case ("Add", _) | ("Attention", 3) if other is None and is_float(dtype_of(node.outputs[0])):
            return replace(role, is_added=True)
        case ("BitwiseAnd", _) | ("Cast", 0) if other == 255 or dtype_of(node.outputs[0]) == np.uint8:
            return replace(role, is_read_as_uint8=True)
        case "Sub", 1 if other == 1:
            return replace(role, may_be_mask=True)
        case "Cast", 0 if dtype_of(node.outputs[0]) == np.bool_:
            return replace(role, may_be_mask=True)
    if node.op_type in kinds.COMPARISONS and other is not None and math.isfinite(other):
        landmarks = tuple(dict.fromkeys((*role.landmarks, other - offset)))[:_MOST_LANDMARKS]
        is_flag = node.op_type == "Equal" and other in (0, 1) and not is_float(dtype_of(inputs_of(node)[0]))
        return replace(role, landmarks=landmarks, may_be_mask=role.may_be_mask or is_flag)
    return role


def _valid_indices(node: ir.Node, index: int) -> int | None:
    """How many values the operand may take, if it is an index or a shift."""
    if index != 1 or node.inputs[0] is None:
        return None
    sizes = [size or 1 for size in shape_of(node.inputs[0])]
    match node.op_type:
        case "Gather" | "GatherElements" | "ScatterElements":
            return sizes[node.attributes.get_int("axis", 0)]
        case "GatherND" | "ScatterND":
            start, depth = node.attributes.get_int("batch_dims", 0), shape_of(inputs_of(node)[1])[-1] or 1
            return min(sizes[start : start + depth], default=1)
        case "ReverseSequence":
            return sizes[node.attributes.get_int("time_axis", 0)] + 1
        case "ScatterRows":
            return sizes[1]
        case "ShiftLeft" | "ShiftRight" | "BitShift":
            return 8 * dtype_of(node.inputs[0]).itemsize
    return None
