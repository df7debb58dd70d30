"""The `.ncnn.json` file: how the source's tensors map to ncnn's blobs. docs/ncnn.md describes the format."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub.model import Probe
from bridge.hub.tensors import Encoding, Port
from bridge.ncnn.fields import Fields

VERSION = 1
_FLOAT32 = np.dtype(np.float32)
_NO_NUMBERS = ("UNDEFINED", "STRING", "COMPLEX64", "COMPLEX128")
_DTYPES = {each.numpy().name: each.numpy() for each in ir.DataType if each.name not in _NO_NUMBERS}
_RANKS, _BLOB_RANKS = range(33), range(1, 5)
_MOST_ELEMENTS = 2**31 - 1  # ncnn counts them in an int


@dataclass(frozen=True)
class StateBlobs:
    """The caller feeds `output` back into `input`."""

    input: str
    output: str
    shape: tuple[int, ...]
    initial: np.ndarray  # of that shape, or one number

    @property
    def result(self) -> Probe:
        return Probe(Port(self.output, _FLOAT32, self.shape), self.output, _FLOAT32, self.shape)


@dataclass(frozen=True)
class Manifest:
    inputs: list[Probe]
    outputs: list[Probe]
    states: list[StateBlobs]
    oldest_ncnn: str | None = None  # the oldest release that computes the file rightly
    metadata: dict[str, str] = field(default_factory=dict)  # the source's

    def save(self, path: Path) -> None:
        sections = {
            "inputs": [_describe(blob) for blob in self.inputs],
            "outputs": [_describe(blob) for blob in self.outputs],
            "state": [
                {"input": s.input, "output": s.output, "blob_shape": s.shape, "initial": s.initial.tolist()}
                for s in self.states
            ],
        }
        lists = {key: ",".join(f"\n  {json.dumps(entry)}" for entry in entries) for key, entries in sections.items()}
        body = "".join(f',\n "{key}": [{entries}]' for key, entries in lists.items())
        extras = {"oldest_ncnn": self.oldest_ncnn, "metadata": self.metadata}
        body += "".join(f',\n "{key}": {json.dumps(value)}' for key, value in extras.items() if value)
        path.write_text(f'{{"version": {VERSION}{body}}}\n', "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        try:
            document = Fields(json.loads(path.read_bytes()), "")
            if (version := document.number("version")) > VERSION and isinstance(version, int):
                raise UnsupportedError(f"{path}: manifest version {version} needs a newer bridge")
            document.require("version", version == VERSION, f"be {VERSION}")
            document.require("outputs", bool(document.entries("outputs")), "not be empty")
            return cls(
                [*map(_blob, document.entries("inputs"))],
                [*map(_blob, document.entries("outputs"))],
                [*map(_state, document.entries("state"))] if "state" in document.fields else [],
                document.text("oldest_ncnn") if "oldest_ncnn" in document.fields else None,
                document.texts("metadata") if "metadata" in document.fields else {},
            )
        except OSError as error:
            raise InvalidModelError(f"{path}: cannot read it: {error.strerror}") from error
        except (RecursionError, ValueError) as error:
            raise InvalidModelError(
                f"{path}: this is not a manifest that bridge wrote: {error}; mend it, or convert the model again"
            ) from error


def companions(param: Path) -> tuple[Path, Path]:
    """The weights and the manifest that go with a .param file. A plain NAME.json is too often another file."""
    stem = param.stem if param.suffix.lower() == ".param" else param.name
    ending = ".json" if stem.lower().endswith(".ncnn") else ".ncnn.json"
    return param.with_name(f"{stem}.bin"), param.with_name(stem + ending)


def _describe(blob: Probe) -> dict[str, Any]:
    port = blob.port
    mapping = {"perm": port.order, "blob_shape": blob.shape, "scale": float(port.scale), "zero_point": port.zero_point}
    return {"name": port.name, "blob": blob.name, "dtype": port.dtype.name, "shape": port.shape} | mapping


def _blob(entry: Fields) -> Probe:
    shape, blob_shape = _shape(entry, "shape", _RANKS), _shape(entry, "blob_shape", _BLOB_RANKS)
    entry.require("blob_shape", math.prod(blob_shape) == math.prod(shape), f"hold as many elements as {list(shape)}")
    perm = entry.wholes("perm")
    entry.require("perm", sorted(perm) == list(range(len(shape))), f"name each axis of {list(shape)} once")
    entry.require("dtype", entry.text("dtype") in _DTYPES, "be NumPy's name for a type of real numbers")
    scale, zero_point = float(entry.number("scale")), entry.number("zero_point")
    entry.require("scale", scale != 0, "not be 0")
    quantization = (scale, int(zero_point)) if (scale, zero_point) != (1, 0) else None
    name, dtype = entry.text("name"), _DTYPES[entry.text("dtype")]
    port = Port(name, dtype, shape, quantization=quantization, encoding=Encoding(perm, scale, zero_point))
    return Probe(port, entry.text("blob"), _FLOAT32, blob_shape)


def _state(entry: Fields) -> StateBlobs:
    shape = _shape(entry, "blob_shape", _BLOB_RANKS)
    initial = entry.array("initial")
    entry.require("initial", initial.shape in ((), shape), f"be one number, or have the shape {list(shape)}")
    return StateBlobs(entry.text("input"), entry.text("output"), shape, initial)


def _shape(entry: Fields, key: str, ranks: range) -> tuple[int, ...]:
    sizes = entry.wholes(key)
    entry.require(key, len(sizes) in ranks and all(sizes), f"have {ranks[0]} to {ranks[-1]} positive sizes")
    entry.require(key, math.prod(sizes) <= _MOST_ELEMENTS, f"have at most {_MOST_ELEMENTS} elements")
    return sizes
