"""What a .param file says of its blobs. It has no shapes, unless its writer chose to give those of the inputs."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bridge.errors import InvalidModelError
from bridge.files import ModelFile
from bridge.hub.shapes import Shape

_MAGIC = b"7767517"
_NUMBERED = re.compile("out[0-9]+")
_FLOAT16_TAG = 0x01306B47
_MASK_ID, _NO_FP16_STORAGE, _INT8_ID = "31", 2, "8"
_SHAPE_IDS = "2", "11", "1", "0"  # channels, depth, height and width
_KERNEL_IDS = {"1D": ("1",), "": ("1", "11"), "3D": ("1", "11", "21")}


@dataclass(frozen=True)
class Line:
    kind: str
    inputs: list[str]
    outputs: list[str]
    params: dict[str, str]

    def __str__(self) -> str:
        """The layer is named after its first result."""
        start = [self.kind, *self.outputs[:1], str(len(self.inputs)), str(len(self.outputs))]
        return " ".join([*start, *self.inputs, *self.outputs, *(f"{key}={text}" for key, text in self.params.items())])

    @property
    def stores_halves(self) -> bool:
        """On a device that has them. DeepCopy only widens those of another layer."""
        return bool(self.inputs) and self.kind != "DeepCopy" and not self.number(_MASK_ID) & _NO_FP16_STORAGE

    @property
    def has_integers(self) -> bool:
        is_int8 = self.kind.startswith(("Convolution", "InnerProduct")) and bool(self.number(_INT8_ID))
        return is_int8 or self.kind in ("Cast", "Dequantize", "Embed", "Quantize", "Requantize")

    def number(self, key: str, default: int = 0) -> int:
        text = self.params.get(key, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else default


def is_param(file: ModelFile) -> bool:
    return file.data[:32].removeprefix(b"\xef\xbb\xbf").split()[:1] == [_MAGIC]


class ParamFile:
    def __init__(self, file: ModelFile) -> None:
        try:
            rows = [row.split() for row in file.data[:].decode("utf-8-sig").split("\n") if row.strip()]
            self.layers = [_line(*row) for row in rows[2:]]
            is_whole = int(rows[1][0]) == len(self.layers)
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidModelError(f"{file.path}: this ncnn file is damaged") from error
        if not is_whole:
            raise InvalidModelError(f"{file.path}: this ncnn file is truncated, or miscounts its layers")
        self._readers = {blob: layer for layer in self.layers for blob in layer.inputs}
        self.inputs = {blob: layer for layer in self.layers if layer.kind == "Input" for blob in layer.outputs}
        self.outputs = self._outputs()

    def _outputs(self) -> list[str]:
        """The blobs that no layer reads, with out0, out1, ... first."""
        computing = [layer for layer in self.layers if layer.kind != "Input"]
        ends = {blob: layer for layer in computing for blob in layer.outputs if blob not in self._readers}
        numbered = sorted(filter(_NUMBERED.fullmatch, ends), key=lambda blob: (len(blob), blob))
        others = [blob for blob in ends if not _NUMBERED.fullmatch(blob)]
        if numbered:  # its writer names the outputs, and has left the unused results of a Slice or an LSTM dangling
            others = [blob for blob in others if blob.startswith("out") or not _has_spare_results(ends[blob])]
        return numbered + others

    @property
    def inner(self) -> dict[str, str]:
        """The kind of layer that computes each blob."""
        computing = (layer for layer in self.layers if layer.kind not in ("Input", "MemoryData", "Split"))
        return {blob: layer.kind for layer in computing for blob in layer.outputs}

    def with_halves(self) -> str:
        """The file, with a Cast to half precision and back wherever a device would store a half."""
        lines: list[Line] = []
        rounded: set[str] = set()
        for layer in self.layers:
            if not layer.stores_halves:
                lines.append(layer)
                continue
            inputs = [blob if blob in rounded else f"{blob}\x01read{len(lines)}" for blob in layer.inputs]
            outputs = [f"{blob}\x01computed" for blob in layer.outputs]
            for old, new in dict(zip(layer.inputs, inputs, strict=True)).items():
                lines += _through_a_half(old, new) if new != old else []
            lines.append(replace(layer, inputs=inputs, outputs=outputs))
            for old, new in zip(outputs, layer.outputs, strict=True):
                lines += _through_a_half(old, new)
            rounded.update(layer.outputs)
        counts = f"{len(lines)} {sum(len(line.outputs) for line in lines)}"
        return "\n".join([_MAGIC.decode(), counts, *map(str, lines), ""])

    def stated_shape(self, blob: str) -> Shape | None:
        """Of an input; failing that, what the first convolution expects of it."""
        if shape := tuple(size for key in _SHAPE_IDS if (size := self.inputs[blob].number(key))):
            return shape
        for _ in self.layers:
            if (layer := self._readers.get(blob)) is None or not layer.outputs:
                break
            suffix = layer.kind.removeprefix("Convolution").removeprefix("DepthWise")
            if layer.kind.startswith("Convolution") and suffix in _KERNEL_IDS:
                window = math.prod(layer.number(key, layer.number("1")) for key in _KERNEL_IDS[suffix])
                channels = layer.number("6") * layer.number("7", 1) // max(window * layer.number("0"), 1)
                return (channels or None, *[None] * len(_KERNEL_IDS[suffix]))
            if layer.kind not in ("BinaryOp", "Split"):
                break
            blob = layer.outputs[0]
        return None


def _through_a_half(source: str, result: str) -> list[Line]:
    half, float32, float16 = f"{result}\x01half", "1", "2"
    return [
        Line("Cast", [source], [half], {"0": float32, "1": float16}),
        Line("Cast", [half], [result], {"0": float16, "1": float32}),
    ]


def _has_spare_results(layer: Line) -> bool:
    return len(layer.outputs) > 1 and layer.kind != "Split"


def has_rounded_weights(weights: Path) -> bool:
    """Whether a .bin file has arrays in half precision, other than those of whole numbers, which lose nothing there.

    An array starts with its tag, on a multiple of four bytes. As a float32, that tag is 3e-38, which no weight is.
    """
    if not (count := weights.stat().st_size // 4):
        return False
    words = np.memmap(weights, "<u4", "r", shape=(count,))
    first_pairs = words[1:][words[:-1] == _FLOAT16_TAG].view("<f2")
    return not np.array_equal(first_pairs, np.rint(first_pairs))


def _line(kind: str, name: str, input_count: str, output_count: str, *words: str) -> Line:
    first, second = int(input_count), int(input_count) + int(output_count)
    if not 0 <= first <= second <= len(words):
        raise ValueError(name)
    return Line(kind, list(words[:first]), list(words[first:second]), dict(w.split("=", 1) for w in words[second:]))
