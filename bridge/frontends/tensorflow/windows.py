"""SAME, VALID and explicit padding, as the attributes of ONNX's convolutions and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.tensorflow.checks import require
from bridge.hub.builder import Builder
from bridge.hub.values import dtype_of, shape_of

Pair = tuple[int, int]  # before and after


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis. `padding` is "SAME", "VALID" or the amounts."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: str | Sequence[Pair]

    def __post_init__(self) -> None:
        sizes = [*self.kernel, *self.strides, *self.dilations]
        require(all(0 < size < 2**31 for size in sizes), "its kernel, strides and dilations should be positive")
        if isinstance(self.padding, str):
            require(self.padding in ("SAME", "VALID"), f"it has the unknown padding {self.padding!r}")
        else:
            require(all(0 <= n < 2**31 for pair in self.padding for n in pair), "its padding should not be negative")

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def pads(self, sizes: Sequence[int | None]) -> list[Pair] | None:
        """The padding for an image of these sizes. None if they depend on one that is dynamic."""
        if self.padding != "SAME":
            return [(0, 0)] * len(sizes) if isinstance(self.padding, str) else list(self.padding)
        pairs = []
        for size, extent, stride in zip(sizes, self.extents, self.strides, strict=True):
            if size is None and stride > 1 and extent > 1:
                return None
            left = (size or 0) % stride or stride  # from the start of the last window to the end of the image
            total = max(extent - left, 0)
            pairs.append((total // 2, total - total // 2))
        return pairs

    def attributes(self, x: ir.Value) -> dict[str, Any]:
        """The attributes for a Conv, MaxPool or AveragePool of `x`."""
        sizes = shape_of(x)[2:]
        found: dict[str, Any] = {"kernel_shape": list(self.kernel), "strides": list(self.strides)}
        if max(self.dilations) > 1:
            found["dilations"] = list(self.dilations)
        if (pads := self.pads(sizes)) is not None:
            for size, extent, pair in zip(sizes, self.extents, pads, strict=True):
                require(size is None or size + sum(pair) >= extent, "its kernel is larger than its padded input")
            return found | {"pads": [pair[end] for end in (0, 1) for pair in pads]}
        # For these two, ONNX's runtimes do not take auto_pad as TensorFlow takes SAME.
        if "dilations" in found or any(k < s for k, s in zip(self.kernel, self.strides, strict=True)):
            raise UnsupportedError("this SAME padding needs a static image size; fix the inputs with --input-shape")
        return found | {"auto_pad": "SAME_UPPER"}

    def transposed_attributes(self, x: ir.Value, sizes: Sequence[int]) -> dict[str, Any]:
        """The attributes for the ConvTranspose of `x` that undoes this window on an image of these sizes."""
        pads, crops = self.pads(sizes) or [], []
        axes = zip(sizes, self.extents, self.strides, pads, shape_of(x)[2:], strict=True)
        for size, extent, stride, pair, given in axes:
            moves, unread = divmod(size + sum(pair) - extent, stride)
            require(moves >= 0 and given in (None, moves + 1), f"its input does not fit an output of {list(sizes)}")
            crops.append(pair[1] - unread)
        return {
            "strides": list(self.strides),
            "dilations": list(self.dilations),
            "pads": [pair[0] for pair in pads] + [max(crop, 0) for crop in crops],
            "output_padding": [max(-crop, 0) for crop in crops],
        }

    @property
    def uncut_attributes(self) -> dict[str, Any]:
        """The attributes for a ConvTranspose whose result is as large as any image that gives its input."""
        spare = [stride - 1 for stride in self.strides]
        return {"strides": list(self.strides), "dilations": list(self.dilations), "output_padding": spare}


def cut_at_run_time(b: Builder, full: ir.Value, window: Window, sizes: ir.Value) -> ir.Value:
    """The result of a ConvTranspose with `uncut_attributes`, cut down to spatial `sizes` that are not constant."""
    spare, axes = [stride - 1 for stride in window.strides], list(range(2, 2 + len(window.strides)))
    sizes = b.cast(sizes, np.int64)
    starts: ir.Value | list[int] = [pair[0] for pair in window.pads([None] * len(axes)) or []]
    if window.padding == "SAME":
        reached = b.op("Sub", b.op("Slice", b.shape(full), [2], [2 + len(axes)]), spare)
        starts = b.op("Div", b.op("Max", b.op("Sub", reached, sizes), 0), 2)
    result = dtype_of(full), (*shape_of(full)[:2], *[None] * len(axes))
    return b.node("Slice", [full, starts, b.op("Add", sizes, starts), axes], [result], {})[0]
