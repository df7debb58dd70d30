"""The text of a .param file: a header, and then one line for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from bridge.hub.values import LARGEST_FLOAT32
from bridge.ncnn.graph import Params
from bridge.ncnn.layers import param_id

MAGIC = "7767517"
_ARRAY_IDS = -23300  # an array's id is written as this, minus its own


@dataclass(frozen=True)
class Line:
    """One layer of a .param file, such as `ReLU relu1 1 1 in0 out0 0=1.00000001e-01`."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: dict[str, str]  # as written: the text on both sides of each "="

    @classmethod
    def of(cls, kind: str, name: str, inputs: list[str], outputs: list[str], params: Params) -> "Line":
        """From parameters by name."""
        written = {}
        for key, value in sorted((param_id(kind, key), value) for key, value in params.items()):
            if isinstance(value, str):
                written[str(key)] = f'"{value}"'
            elif isinstance(value, Sequence):
                numbers = cast(Sequence[float], value)
                written[str(_ARRAY_IDS - key)] = f"{len(numbers)},{','.join(map(_number, numbers))}"
            else:
                written[str(key)] = _number(value)
        return cls(kind, name, inputs, outputs, written)

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Line":
        """Raises a ValueError if the words are no layer."""
        kind, name, input_count, output_count, *rest = words
        first_output = int(input_count)
        first_param = first_output + int(output_count)
        if not 0 <= first_output <= first_param <= len(rest):
            raise ValueError(f"the layer {name!r} miscounts its blobs")
        params = dict(word.split("=", 1) for word in rest[first_param:])
        return cls(kind, name, rest[:first_output], rest[first_output:first_param], params)

    def __str__(self) -> str:
        start = f"{self.kind:<24} {self.name:<24} {len(self.inputs)} {len(self.outputs)}"
        return " ".join([start, *self.inputs, *self.outputs, *(f"{key}={text}" for key, text in self.params.items())])

    def number(self, name: str, default: int = 0) -> int:
        """The parameter of this name, or `default` unless it is written as a whole number of 0 or more."""
        text = self.params.get(str(param_id(self.kind, name)), "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else default


def param_text(lines: Sequence[Line]) -> str:
    """A whole .param file."""
    blob_count = sum(len(line.outputs) for line in lines)
    return "\n".join([MAGIC, f"{len(lines)} {blob_count}", *map(str, lines), ""])


def _number(value: float) -> str:
    """Nine digits bring any float32 back exactly. ncnn reads no infinities."""
    if isinstance(value, int | np.integer):
        return str(int(value))
    assert not np.isnan(value), "ncnn would silently take the default"
    return f"{np.float32(min(max(value, -LARGEST_FLOAT32), LARGEST_FLOAT32)):.8e}"
