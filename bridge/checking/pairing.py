"""Which input or output of one model is which of another, and how to turn the one's tensors into the other's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bridge.checking.matching import Perm, layouts_of
from bridge.errors import UsageError
from bridge.hub.model import Port, Shape, compatible, inverse, merge, show
from bridge.hub.values import is_float

LAYOUT_HINT = "--layout same, nchw or nhwc says how the second model holds its images"


@dataclass(frozen=True)
class Pair:
    """`theirs` is `ours`, transposed by `perm`, and perhaps in another type."""

    ours: Port
    theirs: Port
    index: int  # among the candidate's
    perm: Perm
    is_assumed: bool = False  # the shapes allow another layout too

    @property
    def shape(self) -> Shape:
        """Ours, with the sizes that only the candidate fixes."""
        if len(self.theirs.shape) != len(self.perm):
            return self.ours.shape
        return merge(self.ours.shape, tuple(self.theirs.shape[axis] for axis in inverse(self.perm)))

    def forward(self, tensor: np.ndarray) -> np.ndarray:
        tensor = _converted(self.ours.typed(tensor), self.ours, self.theirs).transpose(self.perm)
        return tensor if None in self.theirs.shape else tensor.reshape([size or 0 for size in self.theirs.shape])

    def backward(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """In the `shape` of our tensor, if it has that many elements."""
        tensor = _converted(self.theirs.typed(tensor), self.theirs, self.ours, rounded=False)
        if tensor.size != math.prod(shape) or len(shape) != len(self.perm):
            return tensor
        return tensor.reshape([shape[axis] for axis in self.perm]).transpose(inverse(self.perm))


def _converted(tensor: np.ndarray, old: Port, new: Port, *, rounded: bool = True) -> np.ndarray:
    """Through real values where both sides say what their numbers mean. TOSA's integers do not, and have no sign."""
    has_meaning = all(port.quantization or is_float(port.dtype) for port in (old, new))
    if not has_meaning or old.quantization == new.quantization or (is_float(old.dtype) and is_float(new.dtype)):
        return new.typed(tensor).astype(new.dtype) if rounded else new.typed(tensor)
    if old.quantization and not is_float(old.dtype):
        tensor = (tensor.astype(np.float64) - old.quantization[1]) * old.quantization[0]
    if not new.quantization or is_float(new.dtype):
        return tensor.astype(new.dtype)
    return new.codes_of(tensor) if rounded else tensor / new.quantization[0] + new.quantization[1]


def partners(ours: Sequence[Port], theirs: Sequence[Port], side: str) -> dict[int, int]:
    """By name, and the rest by order. Of outputs, one model may have only some."""
    places = {port.name: index for index, port in enumerate(theirs)}
    found = {index: places[port.name] for index, port in enumerate(ours) if port.name in places}
    if len(ours) == len(theirs):
        spare = iter(index for index in range(len(theirs)) if index not in found.values())
        return {index: found[index] if index in found else next(spare) for index in range(len(ours))}
    if side == "input" or not found:
        first, second = (", ".join(repr(port.name) for port in ports) or "none" for ports in (ours, theirs))
        raise UsageError(f"the models have different {side}s: one has {first}, and the other {second}")
    return found


def _fits(shape: Shape, other: Shape) -> bool:
    if len(shape) != len(other):  # ncnn has no batch axis, and exporters differ on axes of size 1
        shape, other = (tuple(size for size in each if size != 1) for each in (shape, other))
    return compatible(shape, other)


def _order(shape: Shape, perm: Perm) -> Perm:
    return tuple(axis for axis in perm if shape[axis] != 1)


def pair(ours: Port, theirs: Port, index: int, layout: str | None) -> Pair | None:
    """None if no reading of the shapes makes them the same tensor."""
    same, *turned = layouts_of(ours.shape)
    if turned and layout in ("nchw", "nhwc"):
        preferred = [turned[0 if layout == "nchw" else -1], same]
    else:
        preferred = [same] if layout == "same" else [same, *turned]
    fitting = [perm for perm in preferred if _fits(tuple(ours.shape[axis] for axis in perm), theirs.shape)]
    if not fitting:
        sizes = [math.prod(size or 0 for size in port.shape) for port in (ours, theirs)]
        return Pair(ours, theirs, index, same) if sizes[0] == sizes[1] != 0 else None
    is_open = layout is None and len({_order(ours.shape, perm) for perm in fitting}) > 1
    if is_open and fitting[0] != same:
        raise UsageError(f"{ours.name!r} {show(ours.shape)} fits {show(theirs.shape)} in two ways; {LAYOUT_HINT}")
    return Pair(ours, theirs, index, fitting[0], is_open and len(ours.shape) > 3)
