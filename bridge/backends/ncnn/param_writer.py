"""A .param file that can be written again with more layers in fp32."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bridge.backends.ncnn import encoding
from bridge.backends.ncnn.net import Blob, Layer, Net
from bridge.backends.ncnn.precision import LARGEST_HALF, NORMS, fp32_layers
from bridge.hub.model import Written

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
        encoding.write_param(encoding.lines_of(self.net, self.fp32), self.path)

    def overflowing(self, peaks: Mapping[str, float]) -> list[Layer]:
        """The half-precision layers that meet too large a value, given the largest magnitude in each blob."""
        found = []
        for layer in self.half_layers:
            # The gate of a select is meant to be infinite.
            sizes = [0.0 if blob.layer.may_overflow else peaks[blob.name] for blob in layer.inputs + layer.outputs]
            if max(sizes) > LARGEST_HALF / _HEADROOM or (layer.kind in NORMS and sizes[0] ** 2 > LARGEST_HALF):
                found.append(layer)
        return found

    def simulation(self) -> list[encoding.Line]:
        """The network with a Cast to half precision and back wherever a device would store a half."""
        lines = []
        for layer in self.net.layers:
            is_half = layer not in self.fp32 and bool(layer.inputs)
            inputs = [blob.name for blob in layer.inputs]
            for index, blob in enumerate(layer.inputs if is_half else ()):
                if blob.layer in self.fp32 or not blob.layer.inputs:
                    inputs[index] = f"{blob.name}\x01read"
                    lines += _through_a_half(blob.name, inputs[index])
            outputs = [f"{blob.name}\x01computed" if is_half else blob.name for blob in layer.outputs]
            lines.append(encoding.Line(layer.kind, layer.name, inputs, outputs, layer.params))
            for computed, blob in zip(outputs if is_half else (), layer.outputs, strict=False):
                lines += _through_a_half(computed, blob.name)
        return lines


@dataclass(frozen=True)
class NcnnWritten(Written):
    param_writer: ParamWriter = field(kw_only=True)  # verification may find more layers that need fp32


def _through_a_half(source: str, result: str) -> list[encoding.Line]:
    half, float32, float16 = f"{source}\x01half", 1, 2
    return [
        encoding.Line("Cast", half, [source], [half], {0: float32, 1: float16}),
        encoding.Line("Cast", f"{source}\x01back", [half], [result], {0: float16, 1: float32}),
    ]
