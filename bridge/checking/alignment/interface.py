"""Which input or output of one model is which of another, and how to turn the one's tensors into the other's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bridge.errors import UsageError
from bridge.hub.shapes import Shape, compatible, inverse, merge, show
from bridge.hub.tensors import Port
from bridge.hub.values import is_float

LAYOUT_HINT = "--layout same, nchw or nhwc says how the second model holds its images"

Perm = tuple[int, ...]


@dataclass(frozen=True)
class Pair:
    """An input or output of both models: `candidate` is `reference` transposed by `perm`, perhaps in another type."""

    reference: Port
    candidate: Port
    index: int  # among the candidate's
    perm: Perm
    is_assumed: bool = False  # the shapes allow another layout too

    @property
    def shape(self) -> Shape:
        """The reference's shape, with the sizes that only the candidate fixes."""
        if len(self.candidate.shape) != len(self.perm):
            return self.reference.shape
        return merge(self.reference.shape, tuple(self.candidate.shape[axis] for axis in inverse(self.perm)))

    def forward(self, tensor: np.ndarray) -> np.ndarray:
        """A tensor of the reference as the candidate takes it."""
        tensor = _converted(self.reference.typed(tensor), self.reference, self.candidate).transpose(self.perm)
        return tensor if None in self.candidate.shape else tensor.reshape([size or 0 for size in self.candidate.shape])

    def backward(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A tensor of the candidate in the reference's units, and in its `shape` if it has that many elements."""
        tensor = _converted(self.candidate.typed(tensor), self.candidate, self.reference, rounded=False)
        if tensor.size != math.prod(shape) or len(shape) != len(self.perm):
            return tensor
        return tensor.reshape([shape[axis] for axis in self.perm]).transpose(inverse(self.perm))


def _converted(tensor: np.ndarray, old: Port, new: Port, *, rounded: bool = True) -> np.ndarray:
    """A tensor of `old` in the type and the units of `new`.

    It is dequantized on the way if both say what their numbers mean. TOSA's integers do not, and have no sign.
    """
    has_meaning = all(port.quantization or is_float(port.dtype) for port in (old, new))
    if not has_meaning or old.quantization == new.quantization or (is_float(old.dtype) and is_float(new.dtype)):
        return new.typed(tensor).astype(new.dtype) if rounded else new.typed(tensor)
    if old.quantization and not is_float(old.dtype):
        tensor = (tensor.astype(np.float64) - old.quantization[1]) * old.quantization[0]
    if not new.quantization or is_float(new.dtype):
        return tensor.astype(new.dtype)
    return new.quantize(tensor) if rounded else tensor / new.quantization[0] + new.quantization[1]


def partners(reference: Sequence[Port], candidate: Sequence[Port], side: str) -> dict[int, int]:
    """For each index in `reference`, the one in `candidate`: matched by name, and the rest by order.

    Of outputs, one model may have only some.
    """
    places = {port.name: index for index, port in enumerate(candidate)}
    found = {index: places[port.name] for index, port in enumerate(reference) if port.name in places}
    if len(reference) == len(candidate):
        spare = iter(sorted(set(range(len(candidate))) - set(found.values())))
        return {index: found[index] if index in found else next(spare) for index in range(len(reference))}
    if side == "output" and not found:  # ncnn's out0, out1, ... stand for the other model's outputs in their order
        counts = [sum(port.name == f"out{k}" for k, port in enumerate(ports)) for ports in (candidate, reference)]
        if counts[0] == len(reference) or counts[1] == len(candidate):
            found = {index: index for index in range(min(len(reference), len(candidate)))}
    if side == "input" or not found:
        first, second = (", ".join(repr(port.name) for port in ports) or "none" for ports in (reference, candidate))
        raise UsageError(f"the models have different {side}s: one has {first}, and the other {second}")
    return found


def layouts_of(shape: Sequence[int | None]) -> list[Perm]:
    """The permutations that keep a tensor as it is, turn it channels first, and turn it channels last."""
    rank = len(shape)
    turned = [(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)] if rank > 2 else []
    return list(dict.fromkeys([tuple(range(rank)), *turned]))


def _agreement(shape: Shape, other: Shape) -> int:
    """On how many axes both state the same size. An open size fits anything, and is no sign of a layout."""
    if len(shape) != len(other):
        return 0
    return sum(a == b and a not in (None, 1) for a, b in zip(shape, other, strict=True))


def _fits(shape: Shape, other: Shape) -> bool:
    if len(shape) != len(other):  # ncnn has no batch axis, and exporters differ on axes of size 1
        shape, other = (tuple(size for size in each if size != 1) for each in (shape, other))
    return compatible(shape, other)


def _order(shape: Shape, perm: Perm) -> Perm:
    return tuple(axis for axis in perm if shape[axis] != 1)


def pair(reference: Port, candidate: Port, index: int, layout: str | None) -> Pair | None:
    """Pairs two ports in the layout that their shapes suggest; None if no layout makes them the same tensor."""
    same, *turned = layouts_of(reference.shape)
    if turned and layout in ("nchw", "nhwc"):
        preferred = [turned[0 if layout == "nchw" else -1], same]
    else:
        preferred = [same] if layout == "same" else [same, *turned]
    fitting = [perm for perm in preferred if _fits(tuple(reference.shape[axis] for axis in perm), candidate.shape)]
    if not fitting:
        sizes = [math.prod(size or 0 for size in port.shape) for port in (reference, candidate)]
        return Pair(reference, candidate, index, same) if sizes[0] == sizes[1] != 0 else None
    if layout is None:
        agreements = {perm: _agreement(tuple(reference.shape[a] for a in perm), candidate.shape) for perm in fitting}
        fitting = [perm for perm in fitting if agreements[perm] == max(agreements.values())]
    is_open = layout is None and len({_order(reference.shape, perm) for perm in fitting}) > 1
    if is_open and fitting[0] != same:
        raise UsageError(
            f"{reference.name!r} {show(reference.shape)} fits {show(candidate.shape)} in two ways; {LAYOUT_HINT}"
        )
    return Pair(reference, candidate, index, fitting[0], is_open and len(reference.shape) > 3)
