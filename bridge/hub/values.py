"""Questions about the hub's values and nodes.

A constant is a value with data and no producer. It belongs to no graph until the hub is exported.
A symbolic constant is one whose entries are expressions of open sizes. Only the passes for ncnn make those.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import ml_dtypes
import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub.marks import mark_of
from bridge.hub.origin import Origin
from bridge.hub.shapes import Shape
from bridge.hub.symbols import Dim, Dims, Size, are_known, unknown_size

FIX_THE_INPUTS = "fix the inputs with --input-shape"  # the way out of a refusal that a dynamic size causes
FLOAT32 = np.dtype(np.float32)
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def new_value(dtype: np.dtype | type, shape: Shape | Dims, name: str | None = None) -> ir.Value:
    value = ir.Value(name=name)
    retype(value, dtype, shape)
    return value


def retype(value: ir.Value, dtype: np.dtype | type, shape: Shape | Dims) -> None:
    value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    if any(isinstance(size, Dim) for size in shape):
        value.meta["dims"] = tuple(unknown_size() if size is None else size for size in shape)
        shape = as_shape(shape)
    elif value.shape is not None:
        value.meta.pop("dims", None)
    value.shape = ir.Shape(cast(Shape, shape))


def as_shape(dims: Shape | Dims) -> Shape:
    return tuple(None if isinstance(size, Dim) else size for size in dims)


def constant(data: Any, dtype: np.dtype | type | None = None, name: str | None = None) -> ir.Value:
    """Wraps an array without copying it."""
    array = np.asarray(data, dtype)
    value = new_value(array.dtype, array.shape, name)
    value.const_value = ir.Tensor(array)
    return value


def symbolic_constant(entries: Any, dtype: np.dtype | type = np.int64) -> ir.Value:
    """A tensor of sizes. It is a plain constant if none of them is open."""
    array = np.array(entries, object)
    if not any(isinstance(entry, Dim) for entry in array.flat):
        return constant(entries, dtype)
    value = new_value(dtype, array.shape)
    value.meta["entries"] = array
    return value


def is_symbolic_constant(value: ir.Value | None) -> bool:
    return value is not None and value.producer() is None and "entries" in value.meta


def noted_entries(value: ir.Value) -> np.ndarray | None:
    """What `sizes.followed` has found of a computed value's entries, or those of a symbolic constant."""
    return value.meta.get("entries")


def listed_sizes(value: ir.Value | None) -> list[Size] | None:
    """The entries of a constant or a symbolic one, flattened. None unless each is a whole number or an expression."""
    entries = None if value is None else data_of(value) if value.const_value is not None else noted_entries(value)
    if entries is None:
        return None
    sizes = [int(each) if isinstance(each, float) and each.is_integer() else each for each in entries.ravel().tolist()]
    return sizes if all(isinstance(size, int | Dim) for size in sizes) else None


def dtype_of(value: ir.Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def shape_of(value: ir.Value) -> Shape:
    assert value.shape is not None
    return tuple(size if isinstance(size, int) else None for size in value.shape.dims)


def dims_of(value: ir.Value) -> Dims:
    """The shape with an expression for each dynamic size. One that nothing is known of equals no other size."""
    shape = shape_of(value)
    if None not in shape:
        return cast(Dims, shape)
    if "dims" not in value.meta:
        value.meta["dims"] = tuple(unknown_size() if size is None else size for size in shape)
    return value.meta["dims"]


def has_known_dims(value: ir.Value) -> bool:
    """Whether each size is static, or an expression of the inputs' open sizes."""
    return is_static(value) or ("dims" in value.meta and are_known(value.meta["dims"]))


def known_dims(value: ir.Value) -> Dims:
    """For code that handles open sizes."""
    return dims_of(value) if has_known_dims(value) else static_shape(value)


def rank_of(value: ir.Value) -> int:
    assert value.shape is not None
    return len(value.shape)


def is_static(value: ir.Value) -> bool:
    return None not in shape_of(value)


def static_sizes(shape: Sequence[Size | None]) -> tuple[int, ...]:
    """For the part of a shape that must be known, where the other axes may be dynamic."""
    if any(size is None or isinstance(size, Dim) for size in shape):
        raise UnsupportedError(f"it needs a static shape; {FIX_THE_INPUTS}")
    return cast(tuple[int, ...], tuple(shape))


def static_shape(value: ir.Value) -> tuple[int, ...]:
    return static_sizes(shape_of(value))


def size_of(value: ir.Value) -> int:
    return math.prod(static_shape(value))


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or "float" in dtype.name


def limits_of(dtype: np.dtype) -> tuple[int, int]:
    """The least and the largest number of an integer type. A boolean is 0 or 1."""
    if dtype == np.bool_:
        return 0, 1
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def data_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def required_data(value: ir.Value | None, what: str) -> np.ndarray:
    if is_symbolic_constant(value):
        raise UnsupportedError(f"its {what} must be constant; {FIX_THE_INPUTS}")
    if (data := data_of(value)) is None:
        raise UnsupportedError(f"its {what} must be constant; freeze it when exporting")
    return data


def required_ints(value: ir.Value | None, what: str) -> list[int]:
    return required_data(value, what).ravel().tolist()


def scalar_of(value: ir.Value | None) -> float | None:
    """The number that fills a constant, if it holds only one."""
    data = data_of(value)
    if data is None or data.size == 0 or data.flat[0] != data.flat[-1] or not (data == data.flat[0]).all():
        return None
    return data.flat[0].item()


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    if node.op_type not in ("If", "Loop"):
        return []
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node, and those of the nodes in its branches and bodies."""
    nodes = [node]
    for outer in nodes:
        nodes += [inner for graph in subgraphs_of(outer) for inner in graph]
    return [value for each in nodes for value in inputs_of(each)]


def origin_of(node: ir.Node) -> Origin:
    return node.meta["origin"]


def producer(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and (not kinds or node.op_type in kinds) else None


def sole_consumer(value: ir.Value, *kinds: str) -> ir.Node | None:
    """The one node that reads `value`, where fusing the two may make the value vanish.

    Approximate tensors must stay: verification corrects them before their error can spread.
    """
    uses, mark = value.uses(), mark_of(value)
    if len(uses) != 1 or value.is_graph_output() or (mark is not None and mark.bound.is_approximate):
        return None
    node = next(iter(uses)).node
    return node if node.graph is value.graph and (not kinds or node.op_type in kinds) else None


def private_producer(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The node that makes `value`, if nothing but one consumer needs it."""
    node = producer(value, *kinds)
    return node if node is not None and value is not None and sole_consumer(value) else None


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative node, both ways round."""
    operands = inputs_of(node)
    if len(operands) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def axes_of(node: ir.Node) -> list[int] | None:
    """The axes of a reduction, sorted, non-negative and each once; None if they are not constant."""
    rank, operand = rank_of(inputs_of(node)[0]), input_at(node, 1)
    data = np.array([]) if operand is None else data_of(operand)
    if data is None:
        return None
    if data.size == 0:
        return [] if node.attributes.get_int("noop_with_empty_axes", 0) else list(range(rank))
    return sorted({axis % rank for axis in data.ravel().tolist()})


def clip_limits(node: ir.Node) -> tuple[float, float] | None:
    """Of a Relu, or of a Clip with constant limits; None for any other node. An absent limit is that of the type."""
    if node.op_type not in ("Clip", "Relu"):
        return None
    dtype = dtype_of(node.outputs[0])
    least, most = (-math.inf, math.inf) if is_float(dtype) else limits_of(dtype)
    if node.op_type == "Relu":
        return 0.0, float(most)
    low = least if input_at(node, 1) is None else scalar_of(node.inputs[1])
    high = most if input_at(node, 2) is None else scalar_of(node.inputs[2])
    return None if low is None or high is None else (float(low), float(high))


def slices_of(node: ir.Node) -> list[range] | None:
    """The indices that a Slice keeps on each axis; None unless all of it is static."""
    x, *operands = (*node.inputs, None, None)[:5]
    if x is None or not is_static(x) or any(v is not None and data_of(v) is None for v in operands):
        return None
    starts, ends, axes, steps = (None if v is None else required_ints(v, "range") for v in operands)
    assert starts is not None and ends is not None
    kept = [range(size) for size in static_shape(x)]
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(ends), strict=True):
        kept[axis] = kept[axis][max(start, -len(kept[axis])) : end : step]
    return kept


def pads_of(node: ir.Node) -> list[tuple[int, int]] | None:
    """What a Pad adds before and after each axis; None if that is not constant."""
    amounts, axes, rank = data_of(node.inputs[1]), input_at(node, 3), rank_of(inputs_of(node)[0])
    if amounts is None or (axes is not None and data_of(axes) is None):
        return None
    pads = [(0, 0)] * rank
    for axis, pair in zip(
        range(rank) if axes is None else required_ints(axes, "axes"), amounts.reshape(2, -1).T.tolist(), strict=True
    ):
        pads[axis] = tuple(pair)
    return pads


def perm_of(node: ir.Node) -> list[int]:
    return list(node.attributes.get_ints("perm", range(rank_of(node.outputs[0]))[::-1]))
