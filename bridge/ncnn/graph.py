"""An ncnn network: layers, and the shape of every blob, since ncnn itself checks none."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bridge.hub.shapes import Sizes

MAX_RANK = 4

Param = int | float | Sequence[int] | Sequence[float]
Params = dict[int, Param]  # by id; ncnn's docs/developer-guide/operators.md lists them for each layer

# The layers that can apply an activation themselves, and the parameter that names it.
_HOSTS = "Convolution", "Deconvolution", "InnerProduct"
_ACTIVATION_ID = 9


@dataclass(eq=False)
class Blob:
    shape: Sizes
    layer: "Layer"
    name: str = ""  # wanted at first, and unique once the network is finished

    def __post_init__(self) -> None:
        assert 1 <= len(self.shape) <= MAX_RANK and self.size, f"ncnn has no blob of the shape {self.shape}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Weights:
    """An array of the .bin file. One with a tag may be stored in fewer bytes."""

    data: np.ndarray
    tagged: bool = False
    halvable: bool = True  # whether --fp16 may round it


@dataclass(eq=False)
class Layer:
    kind: str
    name: str
    inputs: list[Blob]
    params: Params
    weights: Sequence[Weights] = ()
    outputs: list[Blob] = field(default_factory=list)
    activation: Params | None = None  # how a layer before it would say the same, if this is an activation
    may_overflow: bool = False  # its huge results are meant as infinities, so half precision does them no harm


@dataclass
class Net:
    layers: list[Layer] = field(default_factory=list)

    def add(self, layer: Layer, *shapes: Sequence[int]) -> list[Blob]:
        layer.outputs = [Blob(tuple(shape), layer) for shape in shapes]
        self.layers.append(layer)
        return layer.outputs

    def prune(self, outputs: Sequence[Blob]) -> None:
        needed = {blob.layer for blob in outputs} | {layer for layer in self.layers if layer.kind == "Input"}
        for layer in reversed(self.layers):
            if layer in needed:
                needed.update(blob.layer for blob in layer.inputs)
        self.layers = [layer for layer in self.layers if layer in needed]

    def fuse_activations(self, kept: set[Blob]) -> None:
        """Blobs in `kept` must keep their values."""
        readers = Counter(blob for layer in self.layers for blob in layer.inputs)
        fused = set()
        for layer in self.layers:
            if layer.activation is None:
                continue
            blob, host = layer.inputs[0], layer.inputs[0].layer
            has_room = host.kind.startswith(_HOSTS) and _ACTIVATION_ID not in host.params
            if has_room and readers[blob] == 1 and blob not in kept:
                host.params |= layer.activation
                host.outputs, layer.outputs[0].layer = layer.outputs, host
                fused.add(layer)
        self.layers = [layer for layer in self.layers if layer not in fused]

    def split(self, outputs: Sequence[Blob]) -> list[Blob]:
        """Gives each reader of a blob a copy of its own, as ncnn demands. Returns those of the outputs."""
        ends = Layer("", "", list(outputs), {})  # the caller reads the outputs, as a layer would
        readers: dict[Blob, list[tuple[Layer, int]]] = {}
        for layer in [*self.layers, ends]:
            for index, blob in enumerate(layer.inputs):
                readers.setdefault(blob, []).append((layer, index))
        layers, self.layers = self.layers, []
        for layer in layers:
            self.layers.append(layer)
            for blob in layer.outputs:
                places = readers.get(blob, [])
                if len(places) > 1 or (layer.kind == "Input" and places and places[0][0] is ends):
                    copies = self.add(Layer("Split", f"{layer.name}/split", [blob], {}), *[blob.shape] * len(places))
                    for (reader, index), copy in zip(places, copies, strict=True):
                        reader.inputs[index] = copy
        return ends.inputs


def natural(shape: Sequence[int]) -> Sizes:
    """How ncnn holds a tensor: without a batch axis of 1. Past four axes, those of size 1 go, then the first merge."""
    sizes = list(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape)
    while len(sizes) > MAX_RANK and 1 in sizes:
        sizes.remove(1)
    if len(sizes) > MAX_RANK:
        sizes[: 1 - MAX_RANK] = [math.prod(sizes[: 1 - MAX_RANK])]
    return tuple(sizes) or (1,)


def shape_params(shape: Sequence[int]) -> Params:
    """For Input, MemoryData and Reshape: width, height, depth and channels."""
    ids = {1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}[len(shape)]
    return dict(zip(ids, shape, strict=True))
