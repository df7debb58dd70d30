"""A .param file that can be written again with more layers in fp32."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bridge.backends.ncnn.precision import LARGEST_HALF, NORMS, fp32_layers
from bridge.hub.model import Written
from bridge.ncnn import writer
from bridge.ncnn.graph import Blob, Layer, Net

_HEADROOM = 2  # other inputs reach further than those that were tried


@dataclass
class ParamWriter:
    net: Net
    whole_inputs: Mapping[Blob, float]
    path: Path
    fp32: set[Layer] = field(default_factory=set)

    @property
    def half_layers(self) -> list[Layer]:
        return [layer for layer in self.net.layers if layer not in self.fp32 and layer.inputs]

    def write(self, required: Collection[Layer] = ()) -> None:
        self.fp32 = fp32_layers(self.net, self.whole_inputs, {*self.fp32, *required})
        writer.write_param(writer.lines_of(self.net, self.fp32), self.path)

    def overflowing(self, peaks: Mapping[str, float]) -> list[Layer]:
        """The half-precision layers that meet too large a value, given the largest magnitude in each blob."""
        found = []
        for layer in self.half_layers:
            # The gate of a select is meant to be infinite.
            sizes = [0.0 if blob.layer.may_overflow else peaks[blob.name] for blob in layer.inputs + layer.outputs]
            if max(sizes) > LARGEST_HALF / _HEADROOM or (layer.kind in NORMS and sizes[0] ** 2 > LARGEST_HALF):
                found.append(layer)
        return found


@dataclass(frozen=True)
class NcnnWritten(Written):
    param_writer: ParamWriter = field(kw_only=True)  # verification may find more layers that need fp32
