"""A .param file that can be written again with more layers in fp32."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bridge.backends.ncnn.precision import LARGEST_HALF, NORMS, fp32_layers
from bridge.hub.model import Written
from bridge.ncnn import writer
from bridge.ncnn.graph import Blob, Layer, Net
from bridge.text import counted

_HEADROOM = 2  # other inputs reach further than those that were tried


@dataclass
class ParamWriter:
    """Writes the .param file of `net` to `path`, and remembers which layers it has put in fp32."""

    net: Net
    whole_inputs: Mapping[Blob, float]
    path: Path
    fp32: set[Layer] = field(default_factory=set)

    @property
    def half_layers(self) -> list[Layer]:
        return [layer for layer in self.net.layers if layer not in self.fp32 and layer.inputs]

    @property
    def summary(self) -> str:
        """How many layers the file has as it was last written, and how many of them stay in fp32."""
        count = counted(len(writer.lines_of(self.net, self.fp32)), "layer")
        if not self.fp32:
            return count
        return f"{count}, {len(self.fp32) if self.half_layers else 'all'} in fp32 on the CPU"

    def write(self, required: Collection[Layer] = ()) -> None:
        self.fp32 = fp32_layers(self.net, self.whole_inputs, {*self.fp32, *required})
        writer.write_param(writer.lines_of(self.net, self.fp32), self.path)

    def overflowing(self, peaks: Mapping[str, float]) -> list[Layer]:
        """The half-precision layers that meet too large a value, given the largest magnitude in each blob."""
        found = []
        for layer in self.half_layers:
            # The gate of a select is meant to be infinite.
            sizes = [0.0 if blob.layer.may_overflow else peaks[blob.name] for blob in layer.operands + layer.outputs]
            if max(sizes) > LARGEST_HALF / _HEADROOM or (layer.kind in NORMS and sizes[0] ** 2 > LARGEST_HALF):
                found.append(layer)
        return found


@dataclass(frozen=True)
class NcnnWritten(Written):
    param_writer: ParamWriter = field(kw_only=True)  # verification may find more layers that need fp32

    def final_summary(self) -> str:
        return self.param_writer.summary
