"""A model on its way from one format to another, and how its values relate to the source's tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from bridge.hub.documentation import Documentation

if TYPE_CHECKING:
    import onnx_ir as ir

OPSET = 21
COMPOSITE_DOMAIN = "bridge"

Shape = tuple[int | None, ...]  # None is a dynamic dimension


@dataclass(frozen=True)
class Origin:
    """The source operator that a hub node came from."""

    kind: str
    name: str
    location: str = ""
    extras: Mapping[str, Any] = field(default_factory=dict, compare=False)  # what ONNX cannot say, such as nan_mode

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}" + (f" ({self.location})" if self.location else "")


@dataclass(frozen=True)
class Port:
    """A tensor of the source, and how a converted model carries it.

    `carried = ((tensor - zero_point) * scale).transpose(perm)`, in any shape of the same size.
    """

    name: str
    dtype: np.dtype
    shape: Shape
    origin: Origin | None = None
    quantization: tuple[float, int] | None = None  # the source's own per-tensor scale and zero point
    bits: int | None = None  # of int4 and int48, which travel in wider types
    perm: tuple[int, ...] | None = None
    scale: float = 1.0
    zero_point: float = 0
    codes: np.dtype | None = None  # a float tensor is carried as integers of this type, rounded with `quantization`
    # A declared approximation: how far the tensor may be off when the layer that makes it is given the right inputs.
    steps: float = 0.0
    share: float = 1.0  # of the elements, how many may be off by a whole step
    relative: float = 0.0  # of the tensor's largest value

    @property
    def order(self) -> tuple[int, ...]:
        return self.perm or tuple(range(len(self.shape)))

    @property
    def carried_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def carried_dtype(self) -> np.dtype:
        return self.dtype if self.codes is None else self.codes

    @property
    def is_approximate(self) -> bool:
        return bool(self.steps or self.relative)

    def to_dict(self) -> dict[str, Any]:
        mapping = {"perm": list(self.order), "scale": self.scale, "zero_point": self.zero_point}
        if self.codes is not None and self.quantization:
            scale, zero_point = self.quantization
            mapping["codes"] = {"dtype": self.codes.name, "scale": scale, "zero_point": zero_point}
        return {"name": self.name, "dtype": self.dtype.name, "shape": list(self.shape)} | mapping

    def __str__(self) -> str:
        parts = [f"{self.name!r}: {self.dtype.name} {show(self.shape)}"]
        if self.zero_point:
            parts.append(f"{'minus' if self.zero_point > 0 else 'plus'} {abs(self.zero_point):g}")
        if self.scale != 1:
            parts.append(f"times {self.scale:g}")
        if (self.scale, self.zero_point) != (1, 0):
            parts.append("as float32")
        if self.codes is not None and self.quantization:
            scale, zero_point = self.quantization
            parts.append(f"as {self.codes.name} with scale {scale:.9g} and zero point {zero_point}")
        if self.order != tuple(sorted(self.order)):
            parts.append(f"transposed to {show(self.carried_shape)}")
        return ", ".join(parts)

    def transposed(self, perm: Sequence[int]) -> "Port":
        return replace(self, perm=tuple(self.order[axis] for axis in perm))

    def typed(self, tensor: np.ndarray) -> np.ndarray:
        """Reads the bits of a signless source tensor as this port does."""
        same_bits = {tensor.dtype.kind, self.dtype.kind} == {"i", "u"} and tensor.itemsize == self.dtype.itemsize
        return tensor.view(self.dtype) if same_bits else tensor

    def codes_of(self, real: np.ndarray) -> np.ndarray:
        assert self.quantization is not None
        return nearest_codes(real, *self.quantization, self.dtype)

    def encode(self, tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
        tensor = self.typed(tensor)
        if self.codes is not None and self.quantization:
            tensor = nearest_codes(tensor, *self.quantization, self.codes)
        if (self.scale, self.zero_point) != (1, 0):
            tensor = (tensor.astype(np.float64) - self.zero_point) * self.scale
        return np.asarray(tensor.transpose(self.perm) if self.perm else tensor, dtype, order="C")

    def decode(self, carried: np.ndarray) -> np.ndarray:
        """The tensor in the source's units and layout, not yet rounded to its type."""
        sizes = [size for size in self.carried_shape if size is not None]
        if len(sizes) == len(self.shape) and math.prod(sizes) == carried.size:
            carried = carried.reshape(sizes)
        tensor = carried.transpose(inverse(self.order)) if carried.ndim == len(self.shape) else carried
        if self.codes is not None and self.quantization:
            scale, zero_point = self.quantization
            return (tensor.astype(self.codes).astype(np.float32) - zero_point) * np.float32(scale)
        if (self.scale, self.zero_point) != (1, 0):
            return tensor.astype(np.float64) / self.scale + self.zero_point
        return self.typed(tensor)


@dataclass(frozen=True)
class State:
    """A tensor that lives from one run to the next."""

    name: str
    initial: np.ndarray
    steps: float = 0.0  # how far its new value may be off, as for a Port

    @property
    def port(self) -> Port:
        return Port(self.name, self.initial.dtype, self.initial.shape)


@dataclass
class Hub:
    """The graph's inputs are `inputs` and then `states`; its outputs are `outputs` and then the new `states`."""

    graph: "ir.Graph"
    inputs: list[Port]
    outputs: list[Port]
    states: list[State] = field(default_factory=list)
    opset: int = OPSET
    notes: list[str] = field(default_factory=list)
    documentation: Documentation = field(default_factory=Documentation)
    needs_fp32: bool = False  # it holds whole numbers as floats, and any narrower arithmetic would change them

    @property
    def metadata(self) -> dict[str, str]:
        """The source's, such as class names, and its doc strings."""
        return self.documentation.flattened()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Probe:
    """A place inside a written model where a source tensor can be read, or overwritten."""

    port: Port
    name: str
    dtype: np.dtype
    shape: Shape


@dataclass(frozen=True)
class Written:
    """What a backend wrote. The first file is the model; probes are in the order in which it computes them."""

    files: list[Path]
    probes: list[Probe]
    summary: str
    has_half_weights: bool = False  # writing rounded some weights to half precision


def nearest_codes(real: np.ndarray, scale: npt.ArrayLike, zero_point: npt.ArrayLike, dtype: np.dtype) -> np.ndarray:
    """As QuantizeLinear: in float32 at the least, with ties to even, and saturated."""
    limits = np.iinfo(dtype)
    with np.errstate(all="ignore"):
        codes = np.rint(real / np.asarray(scale, np.float32)).astype(np.float64) + zero_point
        return np.asarray(np.clip(codes, limits.min, limits.max)).astype(dtype)


def show(shape: Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def compatible(first: Shape, second: Shape) -> bool:
    """Whether both may describe one tensor."""
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))


def merge(first: Shape, second: Shape) -> Shape:
    """All that two compatible shapes say."""
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
