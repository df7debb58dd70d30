"""The `.ncnn.json` file: how the source's tensors map to ncnn's blobs. docs/ncnn.md describes the format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub.model import Port, Probe

VERSION = 1
_FLOAT32 = np.dtype(np.float32)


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
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise UnsupportedError(f"{path}: manifest version {document['version']!r} needs a newer bridge")
            states = [
                StateBlobs(s["input"], s["output"], tuple(s["blob_shape"]), np.array(s["initial"], np.float32))
                for s in document.get("state", [])
            ]
            return cls([*map(_blob, document["inputs"])], [*map(_blob, document["outputs"])], states)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidModelError(f"{path}: this is not a manifest that bridge wrote: {error!r}") from error


def companions(param: Path) -> tuple[Path, Path]:
    """The weights and the manifest that go with a .param file. A plain NAME.json is too often another file."""
    stem = param.stem if param.suffix.lower() == ".param" else param.name
    ending = ".json" if stem.lower().endswith(".ncnn") else ".ncnn.json"
    return param.with_name(f"{stem}.bin"), param.with_name(stem + ending)


def _describe(blob: Probe) -> dict[str, Any]:
    port = blob.port
    mapping = {"perm": port.order, "blob_shape": blob.shape, "scale": float(port.scale), "zero_point": port.zero_point}
    return {"name": port.name, "blob": blob.name, "dtype": port.dtype.name, "shape": port.shape} | mapping


def _blob(entry: dict[str, Any]) -> Probe:
    mapping = {"perm": tuple(entry["perm"]), "scale": entry["scale"], "zero_point": entry["zero_point"]}
    is_scaled = (entry["scale"], entry["zero_point"]) != (1, 0)
    mapping["quantization"] = (float(entry["scale"]), int(entry["zero_point"])) if is_scaled else None
    port = Port(entry["name"], np.dtype(entry["dtype"]), tuple(entry["shape"]), **mapping)
    return Probe(port, entry["blob"], _FLOAT32, tuple(entry["blob_shape"]))
