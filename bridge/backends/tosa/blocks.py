"""Builds one TOSA block. Rearrangements of constants are done at once, and runs of rearrangements are merged."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.passes.simplify import moves_data
from bridge.tosa.graph import Block, DType, Operator, Tensor
from bridge.tosa.levels import HIGHEST_RANK, LONGEST_LIST
from bridge.tosa.operators import OPERATORS
from bridge.tosa.shapes import infer_shapes

Operand = Tensor | float  # a number takes the type of the other operand

NARROW = (DType.INT8, DType.INT16)
FP8 = (DType.FP8E4M3, DType.FP8E5M2)
_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")
_SHARED_CONSTANT_BYTES = 64


def dims(tensor: Tensor) -> tuple[int, ...]:
    return cast(tuple[int, ...], tensor.shape)


def is_zero(tensor: Tensor) -> bool:
    return tensor.data is not None and not tensor.data.any()


class BlockBuilder:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.nan_mode = "PROPAGATE"  # for each new operator that has one
        self._producers: dict[Tensor, Operator] = {}
        self._made: dict[Hashable, Tensor] = {}

    def block(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Block:
        """Leaves out the operators that nothing needs."""
        needed, kept = set(outputs), []
        for op in reversed(self.operators):
            if not op.outputs or not needed.isdisjoint(op.outputs):
                kept.append(op)
                needed.update(op.inputs)
        return Block(name, list(inputs), list(outputs), kept[::-1])

    def producer(self, tensor: Tensor, *kinds: str) -> Operator | None:
        op = self._producers.get(tensor)
        return op if op is not None and op.kind in kinds else None

    def before(self, tensor: Tensor, kind: str) -> Tensor:
        """The first operand of the operator that makes `tensor`, if that is of this kind; else `tensor` itself."""
        op = self.producer(tensor, kind)
        return tensor if op is None else op.inputs[0]

    def once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """What `make` gives, or gave for the same key before."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def const(self, values: Any, dtype: DType, name: str = "") -> Tensor:
        data = np.asarray(values).astype(dtype.numpy, copy=False)
        tensor = Tensor(name, dtype, data.shape, data)
        if data.nbytes > _SHARED_CONSTANT_BYTES:
            return tensor
        return self.once((dtype, data.shape, data.tobytes()), lambda: tensor)

    def shape(self, sizes: Sequence[int]) -> Tensor:
        return self.const(sizes, DType.SHAPE)

    def zero_point(self, value: int, like: Tensor) -> Tensor:
        return self.const([value], like.dtype)

    def add(self, op: Operator) -> list[Tensor]:
        self.operators.append(op)
        self._producers.update(dict.fromkeys(op.outputs, op))
        return op.outputs

    def many(self, kind: str, inputs: Sequence[Tensor], dtypes: Sequence[DType], **attributes: Any) -> list[Tensor]:
        """An operator with a result for each of `dtypes`."""
        if "nan_mode" in OPERATORS[kind].attributes:
            attributes["nan_mode"] = self.nan_mode
        op = Operator(kind, list(inputs), [], attributes)
        try:
            op.outputs = [Tensor("", *result) for result in zip(dtypes, infer_shapes(op), strict=True)]
        except InvalidModelError as error:
            raise UnsupportedError(f"it is beyond what TOSA allows for {error}") from error
        return self.add(op)

    def op(self, kind: str, *inputs: Tensor, to: DType | None = None, **attributes: Any) -> Tensor:
        return self.many(kind, inputs, [to or inputs[0].dtype], **attributes)[0]

    def aligned(self, *operands: Operand) -> list[Tensor]:
        """TOSA broadcasts only among operands of one rank."""
        tensors = [each for each in operands if isinstance(each, Tensor)]
        rank = max(len(tensor.shape) for tensor in tensors)
        tensors = [each if isinstance(each, Tensor) else self.const(each, tensors[-1].dtype) for each in operands]
        return [self.reshape(tensor, (1,) * (rank - len(tensor.shape)) + dims(tensor)) for tensor in tensors]

    def binary(self, kind: str, x: Operand, y: Operand, **attributes: Any) -> Tensor:
        return self.op(kind, *self.aligned(x, y), to=DType.BOOL if kind in _COMPARISONS else None, **attributes)

    def combine(self, kind: str, operands: Sequence[Tensor]) -> Tensor:
        """Any number of operands, by an operator that takes two."""
        return functools.reduce(functools.partial(self.binary, kind), operands)

    def offset(self, x: Tensor, amount: float) -> Tensor:
        return self.binary("ADD", x, amount) if amount else x

    def mul(self, x: Tensor, y: Operand, shift: int = 0) -> Tensor:
        to = x.dtype if x.dtype.is_float else DType.INT32
        return self.op("MUL", *self.aligned(x, y), self.const([shift], DType.INT8), to=to)

    def negate(self, x: Tensor, input_zp: int = 0, output_zp: int = 0) -> Tensor:
        return self.op("NEGATE", x, self.zero_point(input_zp, x), self.zero_point(output_zp, x))

    def select(self, condition: Tensor, x: Operand, y: Operand) -> Tensor:
        condition, first, second = self.aligned(condition, *self.aligned(x, y))
        return self.op("SELECT", condition, first, second, to=first.dtype)

    def cast(self, x: Tensor, to: DType) -> Tensor:
        """As TOSA's CAST: floats round to the nearest integer and saturate, and integers wrap."""
        if x.dtype is to:
            return x
        source = self.before(x, "CAST")
        if source.dtype is to and _holds(x.dtype, to):
            return source
        if x.data is not None and (to.is_float or not x.dtype.is_float):
            return self.once((x, to), functools.partial(self.const, x.data, to, x.name))
        if (x.dtype, to) not in OPERATORS["CAST"].modes and DType.INT48 not in (x.dtype, to):  # go by a third type
            if to is DType.BOOL and x.dtype.is_float:
                return self.op("LOGICAL_NOT", self.binary("EQUAL", self.cast(x, DType.FP32), 0))
            if DType.INT4 not in (x.dtype, to):
                x = self.cast(x, DType.INT8 if x.dtype is DType.BOOL else DType.FP32)
        return self.once((x, to), lambda: self.op("CAST", x, to=to))

    def storable(self, x: Tensor) -> Tensor:
        """`x` in a type that GATHER and SCATTER take, which bool is not."""
        return self.cast(x, DType.INT8) if x.dtype is DType.BOOL else x

    def without_fp8(self, x: Tensor) -> Tensor:
        """`x`, as fp32 if it has 8-bit floats: no elementwise operator or reduction takes those."""
        return self.cast(x, DType.FP32) if x.dtype in FP8 else x

    def widened(self, x: Tensor) -> Tensor:
        """`x` in a type that TOSA adds and compares in."""
        return self.cast(x, DType.INT32) if x.dtype in (*NARROW, DType.BOOL) else self.without_fp8(x)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if -1 in shape:
            shape = [math.prod(dims(x)) // -math.prod(shape) if size == -1 else size for size in shape]
        sizes = tuple(shape)
        if x.shape != sizes:
            x = self.before(x, "RESHAPE")
        if x.shape == sizes:
            return x

        def make() -> Tensor:
            if x.data is None:
                return self.op("RESHAPE", x, self.shape(sizes))
            return self.const(x.data.reshape(sizes), x.dtype, x.name)

        return self.once((x, "RESHAPE", sizes), make)

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        if (first := self.producer(x, "TRANSPOSE")) is not None:
            x, perm = first.inputs[0], [first.attributes["perms"][axis] for axis in perm]
        if not moves_data(x.shape, perm):
            return self.reshape(x, [dims(x)[axis] for axis in perm])

        def make() -> Tensor:
            if x.data is not None:
                return self.const(x.data.transpose(perm), x.dtype, x.name)
            return (
                self._transpose_in_parts(x, perm)
                if len(perm) > HIGHEST_RANK
                else self.op("TRANSPOSE", x, perms=tuple(perm))
            )

        return self.once((x, "TRANSPOSE", tuple(perm)), make)

    def _transpose_in_parts(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        """Transposes too many axes for one TRANSPOSE. Each puts a few more in their places, and merges the others."""
        sizes = dims(x)
        order = [axis for axis, size in enumerate(sizes) if size > 1]
        target = [axis for axis in perm if sizes[axis] > 1]
        while order != target:
            goal = _next_order(order, target)
            runs = _runs(order, goal)
            x = self.reshape(x, [math.prod(sizes[axis] for axis in run) for run in runs])
            x = self.transpose(x, sorted(range(len(runs)), key=lambda index: goal.index(runs[index][0])))
            order = goal
        return self.reshape(x, [sizes[axis] for axis in perm])

    def slice(self, x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
        if tuple(sizes) == x.shape:
            return x
        if x.data is not None:
            return self.const(x.data[tuple(map(slice, starts, np.add(starts, sizes)))], x.dtype, x.name)
        return self.op("SLICE", x, self.shape(starts), self.shape(sizes))

    def part(self, x: Tensor, axis: int, start: int, size: int) -> Tensor:
        starts, sizes = [0] * len(x.shape), list(dims(x))
        starts[axis], sizes[axis] = start, size
        return self.slice(x, starts, sizes)

    def pad(self, x: Tensor, pairs: Sequence[Sequence[int]], filler: Tensor | None = None) -> Tensor:
        if not np.any(pairs):
            return x
        filler = self.const([0], x.dtype) if filler is None else self.reshape(filler, [1])
        return self.op("PAD", x, self.shape(np.ravel(pairs).tolist()), filler)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) > LONGEST_LIST:
            starts = range(0, len(parts), LONGEST_LIST)
            return self.concat([self.concat(parts[start : start + LONGEST_LIST], axis) for start in starts], axis)
        return parts[0] if len(parts) == 1 else self.op("CONCAT", *parts, axis=axis)

    def tile(self, x: Tensor, multiples: Sequence[int]) -> Tensor:
        return x if math.prod(multiples) == 1 else self.op("TILE", x, self.shape(multiples))

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + dims(x))
        return self.tile(x, [new // old for old, new in zip(dims(x), shape, strict=True)])


def _next_order(order: list[int], target: list[int]) -> list[int]:
    """The order that starts with as much of `target` as one TRANSPOSE of merged axes can reach."""
    heads = (target[:count] for count in range(len(order), 0, -1))
    goals = (head + [axis for axis in order if axis not in head] for head in heads)
    return next(goal for goal in goals if len(_runs(order, goal)) <= HIGHEST_RANK)


def _runs(old: Sequence[int], new: Sequence[int]) -> list[list[int]]:
    """`old`, cut wherever two neighbours are no longer so in `new`."""
    groups = itertools.groupby(old, key=lambda axis: new.index(axis) - old.index(axis))
    return [list(run) for _, run in groups]


def _holds(wider: DType, narrow: DType) -> bool:
    """Whether a cast to `wider` and back changes nothing."""
    return wider.is_float == narrow.is_float and wider.numpy.itemsize > narrow.numpy.itemsize
