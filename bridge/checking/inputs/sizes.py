"""Sizes for a model's dynamic dimensions: one for each name, different for each, and such that the model takes them.

For ids [batch, new], a cache [batch, 2, past, 16] and a mask [batch, total], it offers in turn

    new 64, past 96, total 128    which a decoder rejects
    new 64, past 96, total 160    the mask as long as the others together
"""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bridge.checking.inputs.bounds import SizeBounds
from bridge.checking.inputs.roles import Role
from bridge.hub.model import Hub
from bridge.hub.tensors import Port
from bridge.hub.values import is_float

Shapes = tuple[tuple[int, ...], ...]  # one for each input

# The size of the first name, and how much larger each next one is. They suit, in turn: strided networks, short
# sequences, audio, windows of 7, patches of 14, and whatever takes little.
_EVEN = ((64, 32), (12, 4), (4000, 320), (224, 224), (56, 28), (512, 64), (16000, 320), (2, 2), (1, 0))
_ODD = ((45, 14), (63, 32), (9, 4), (4001, 2), (225, 2), (3, 2))
_MOST_SHRINKING = 8
_SMALL = ((1, 0), (2, 1), (4, 4), (8, 8), (32, 0))
_LARGEST_LIMIT_TRIED = 1024  # attention takes the square of it
_MOST_LIMITS_TRIED = 2
_LONG = 4000  # a signal starts there
_MOST_OPEN_ELEMENTS = 2**19  # the product of the open sizes of one input
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_LONGEST_FORMULA = 100


@dataclass(frozen=True)
class _Dimension:
    """An open dimension, at the first place where its name stands."""

    port: Port
    axis: int
    is_mask: bool

    @property
    def likeness(self) -> tuple[object, ...]:
        """A key that is equal for the keys and values of a cache, whatever the exporter called their lengths."""
        return self.port.shape, self.axis, is_float(self.port.dtype), self.is_mask


class Sizes:
    def __init__(
        self, ports: Sequence[Port], roles: Sequence[Role], hub: Hub | None, bounds: Sequence[SizeBounds] = ()
    ) -> None:
        self._ports, self._bounds = ports, bounds
        self._are_checked = hub is not None  # ncnn does not reject sizes that do not fit each other
        self._tried: set[Shapes] = set()
        self._names = [_names(port, hub, index) for index, port in enumerate(ports)]
        if bounds:  # to an ncnn file, two axes of one input are never one size
            self._names = [
                [f"{x} {k}" if x and names.count(x) > 1 else x for k, x in enumerate(names)] for names in self._names
            ]
        self._fixed: dict[str, int] = {}  # by the other of two models
        dimensions: dict[str, _Dimension] = {}
        for port, role, names in zip(ports, roles, self._names, strict=True):
            for axis, (name, size) in enumerate(zip(names, port.shape, strict=True)):
                if size is None:
                    is_mask = (role.is_mask or role.may_be_mask) and axis == len(names) - 1
                    dimensions.setdefault(name, _Dimension(port, axis, is_mask))
                elif name:
                    self._fixed[name] = size
        plain = dict.fromkeys([*dimensions, *self._fixed], 1000)
        self._formulas = [name for name in dimensions if not name.isidentifier() and _evaluate(name, plain) is not None]
        free = {name: each for name, each in dimensions.items() if name not in (*self._fixed, *self._formulas)}
        self._batches = [name for name in free if "batch" in name.lower()]
        self._batches = self._batches or [name for name, each in free.items() if not each.axis and each.port.shape[1:]]
        self._free = {name: each for name, each in free.items() if name not in self._batches}
        self.are_open = bool(dimensions if bounds else free)

    def find(self, accepts: Callable[[Shapes], bool], count: int) -> list[Shapes]:
        """Up to `count` sets of shapes that the model accepts, 1 or 2. The second is odd if the model takes that."""
        self._tried = set()
        is_signal = any(is_float(x.port.dtype) and set(x.port.shape[1:-1]) <= {1} for x in self._free.values())

        def first_accepted(starts: Sequence[tuple[int, int]], batch: int) -> list[Shapes]:
            starts = sorted(starts, key=lambda each: is_signal and each[0] < _LONG)
            return self._first_accepted(
                self._shapes(x for start in starts for x in self._choices(*start, batch)), accepts
            )

        found = first_accepted(_EVEN, 2)
        if count > len(found):
            # Far below the first sizes, a network with strides takes whatever shrinks to one pixel.
            sizes = self._free_sizes(found[0]).values() if found else ()
            found += first_accepted([each for each in _ODD if _MOST_SHRINKING * each[0] >= min(sizes, default=0)], 3)
        if count > len(found):
            found += first_accepted([(first + increment, increment) for first, increment in _EVEN], 4)
        if count > len(found):
            found += first_accepted(_ODD, 3)
        return found

    def extremes(self, accepts: Callable[[Shapes], bool], usual: Shapes) -> list[Shapes]:
        """Shapes that the model accepts: the smallest, a first step, and the `usual` ones with a size at its limit."""
        small = (self._raised(sizes) for start in _SMALL for sizes in self._choices(*start, batch=1))
        found = self._first_accepted(self._shapes(small), accepts)
        found += self._first_accepted(self._shapes(self._first_steps()), accepts)
        limits: dict[str, int] = {}
        sizes = self._free_sizes(usual) | dict.fromkeys(self._batches, 1)
        for index, names in enumerate(self._names):
            for axis, name in enumerate(names):
                if name in sizes:
                    for limit in filter(None, (each.limit_at(index, axis) for each in self._bounds)):
                        limits[name] = min(limit, limits.get(name, limit))
        low = [(name, limit) for name, limit in limits.items() if limit <= _LARGEST_LIMIT_TRIED]
        for name, limit in low[:_MOST_LIMITS_TRIED]:
            found += self._first_accepted(self._shapes([sizes | {name: limit}]), accepts)
        return found

    def _raised(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """`sizes`, with none below the least that the file takes."""
        raised = dict(sizes)
        for index, names in enumerate(self._names):
            for axis, name in enumerate(names):
                if name in raised:
                    raised[name] = max([raised[name], *(each.least_at(index, axis) for each in self._bounds)])
        return raised

    def _free_sizes(self, shapes: Shapes) -> dict[str, int]:
        named = zip(itertools.chain(*self._names), itertools.chain(*shapes), strict=True)
        return {name: size for name, size in named if name in self._free}

    def _first_steps(self) -> Iterator[dict[str, int]]:
        """Sizes with empty caches, and with masks that are as long as the new tokens."""
        caches = {name for each in self._bounds for index in each.caches for name in self._names[index]}
        empty = dict.fromkeys(caches & self._free.keys(), 0)
        for new in (3, 1) if empty else ():
            yield dict.fromkeys(self._batches, 1) | dict.fromkeys(self._free, new) | empty
            beside = {name: self._fixed_beside(each) or new for name, each in self._free.items()}
            yield dict.fromkeys(self._batches, 1) | beside | empty

    def _first_accepted(self, proposals: Iterable[Shapes], accepts: Callable[[Shapes], bool]) -> list[Shapes]:
        for shapes in proposals:
            is_new = shapes not in self._tried
            self._tried.add(shapes)
            if is_new and accepts(shapes):
                return [shapes]
        return []

    def _choices(self, first: int, increment: int, batch: int) -> list[dict[str, int]]:
        batches = [dict(zip(self._batches, itertools.count(batch, 2)))]
        batches += [dict.fromkeys(self._batches, size) for size in (batch, 1)]
        everything = [dict.fromkeys([*self._batches, *self._free], first)] if self._free else []
        return [*(a | b for a in self._assignments(first, increment) for b in batches), *everything]

    def _shapes(self, assignments: Iterable[dict[str, int]]) -> Iterator[Shapes]:
        """The shapes for each choice of the free sizes, unless they are too large or out of bounds."""
        for sizes in assignments:
            sizes |= self._fixed
            sizes = {name: _evaluate(name, sizes) or 0 for name in self._formulas} | sizes
            open_sizes = [
                [sizes[name] for name, size in zip(names, port.shape, strict=True) if size is None]
                for port, names in zip(self._ports, self._names, strict=True)
            ]
            least = 0 if any(each.caches for each in self._bounds) else 1
            if all(min(each, default=1) >= least and math.prod(each) <= _MOST_OPEN_ELEMENTS for each in open_sizes):
                shapes = tuple(map(_filled, self._ports, open_sizes))
                if all(each.allow(shapes) for each in self._bounds):
                    yield shapes

    def _assignments(self, first: int, increment: int) -> Iterator[dict[str, int]]:
        """A size for each name: from those that show the most, all different, to those that the most models take."""
        free = self._free
        if self._are_checked:
            yield dict(zip(free, itertools.count(first, increment)))
        likenesses = dict.fromkeys(each.likeness for each in free.values() if not each.is_mask)
        by_likeness = dict(zip(likenesses, itertools.count(first, increment)))
        alike = {name: by_likeness.get(each.likeness, first) for name, each in free.items()}
        if masks := [name for name, each in free.items() if each.is_mask]:
            past = max((alike[name] for name, each in free.items() if is_float(each.port.dtype)), default=0)
            tokens = [name for name, each in free.items() if not (is_float(each.port.dtype) or each.is_mask)]
            new = alike[tokens[0]] if tokens else self._fixed_beside(free[masks[0]]) or 1
            for sizes in (alike | dict.fromkeys(masks, past + new), alike | dict.fromkeys(masks, past + 1)):
                yield sizes | dict.fromkeys(tokens, sizes[masks[0]] - past)
            yield alike | dict.fromkeys(masks, sum(by_likeness.values()))
        yield alike
        yield {name: self._fixed_beside(each) or first for name, each in free.items()}
        yield dict.fromkeys(free, first)

    def _fixed_beside(self, dimension: _Dimension) -> int | None:
        """The size that another input of the same rank has on that axis."""
        shapes = (port.shape for port in self._ports if len(port.shape) == len(dimension.port.shape))
        return next((size for shape in shapes if (size := shape[dimension.axis])), None)


def _filled(port: Port, open_sizes: Sequence[int]) -> tuple[int, ...]:
    remaining = iter(open_sizes)
    return tuple(next(remaining) if size is None else size for size in port.shape)


def _names(port: Port, hub: Hub | None, index: int) -> list[str]:
    """The name of each dimension. An open one without a name shares one with that axis of the other inputs."""
    shape = hub.graph.inputs[index].shape if hub else None
    stated = [getattr(size, "value", None) for size in shape.dims] if shape else port.size_names
    stated = stated or [None] * len(port.shape)
    return [
        name if name and name != "?" else f"axis {axis}" if size is None else ""
        for axis, (name, size) in enumerate(zip(stated, port.shape, strict=True))
    ]


def _evaluate(formula: str, sizes: Mapping[str, int]) -> int | None:
    """The size for a name such as "past + 1" or "2*s0"; None if it is no sum or product of the other names."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.BinOp(left, operation, right):
                return _OPERATIONS[type(operation)](value(left), value(right))
        raise KeyError(node)

    try:
        return value(ast.parse(formula, mode="eval").body) if len(formula) <= _LONGEST_FORMULA else None
    except (KeyError, SyntaxError, ValueError, ZeroDivisionError):
        return None
