"""The .param and .bin files."""

import re
import struct
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.hub.names import Names
from bridge.hub.values import LARGEST_FLOAT32
from bridge.ncnn.graph import Layer, Net, Param, Params, Weights

_MAGIC = 7767517
_FLOAT32_TAG, _TABLE_TAG, _FLOAT16_TAG = 0, 1, 0x01306B47
_TABLE_ENTRIES = 256
_ARRAY_IDS = -23300  # an array's id is written as this, minus its own
# Parameter 31 turns options off for one layer. A shader that is told to leave out fp16 still gets halves, and reads
# them as floats, so an fp32 layer also stays on the CPU.
_NO_FP16, _NO_BF16, _NO_GPU, _NO_WINOGRAD = 1 | 2, 4, 16, 64
_FP32 = {31: _NO_FP16 | _NO_BF16 | _NO_GPU | _NO_WINOGRAD}
_LONGEST_NAME = 200  # bytes; ncnn reads 255, and a number may follow


def clean_name(name: str) -> str:
    """Whitespace ends a name in a .param file."""
    return re.sub(r"[\s\x00-\x1f\x7f]", "_", name).encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore")


class Line(NamedTuple):
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: Params


def lines_of(net: Net, fp32: Collection[Layer]) -> list[Line]:
    """ncnn hands an fp32 layer the halves of the layer before it as they are. A DeepCopy in between widens them."""
    names = Names(name for layer in net.layers for name in (layer.name, *(blob.name for blob in layer.outputs)))
    lines = []
    for layer in net.layers:
        inputs = [blob.name for blob in layer.inputs]
        for index, blob in enumerate(layer.inputs if layer in fp32 else ()):
            if blob.layer not in fp32 and blob.layer.kind != "Input":
                inputs[index] = names.claim(f"{blob.name}/fp32")
                lines.append(Line("DeepCopy", inputs[index], [blob.name], [inputs[index]], {31: _NO_GPU}))
        params = layer.params | _FP32 if layer in fp32 else layer.params
        lines.append(Line(layer.kind, layer.name, inputs, [blob.name for blob in layer.outputs], params))
    return lines


def write_param(lines: Sequence[Line], path: Path) -> None:
    head = [str(_MAGIC), f"{len(lines)} {sum(len(line.outputs) for line in lines)}"]
    path.write_text("\n".join([*head, *map(_text, lines)]) + "\n", "utf-8", newline="\n")


def _text(line: Line) -> str:
    start = f"{line.kind:<24} {line.name:<24} {len(line.inputs)} {len(line.outputs)}"
    return " ".join([start, *line.inputs, *line.outputs, *(_param(*each) for each in sorted(line.params.items()))])


def _param(key: int, value: Param) -> str:
    if isinstance(value, Sequence):
        return f"{_ARRAY_IDS - key}={len(value)},{','.join(map(_number, value))}"
    return f"{key}={_number(value)}"


def _number(value: float) -> str:
    """Nine digits bring any float32 back exactly. ncnn reads no infinities."""
    if isinstance(value, int | np.integer):
        return str(int(value))
    assert not np.isnan(value), "ncnn would silently take the default"
    return f"{np.float32(min(max(value, -LARGEST_FLOAT32), LARGEST_FLOAT32)):.8e}"


def write_weights(net: Net, path: Path, *, fp16: bool) -> bool:
    """Returns whether some weights were rounded."""
    rounded = False
    with path.open("wb") as file:
        for weights in (weights for layer in net.layers for weights in layer.weights):
            parts, lossy = _encode(weights, fp16)
            file.writelines(parts)
            file.write(bytes(-file.tell() % 4))
            rounded |= lossy
    return rounded


def _encode(weights: Weights, fp16: bool) -> tuple[list[bytes | memoryview], bool]:
    """In the fewest bytes that lose nothing, unless `fp16` allows it."""
    data = np.ascontiguousarray(weights.data, "<f4").ravel()
    if not weights.tagged:
        return [data.data], False
    is_whole = all(np.array_equal(part, np.rint(part)) for part in (data[:64], data))  # most fail on the first few
    if is_whole and data.size > 4 * _TABLE_ENTRIES and np.ptp(data) < _TABLE_ENTRIES:
        table = (data.min() + np.arange(_TABLE_ENTRIES)).astype("<f4")
        return [_tag(_TABLE_TAG), table.data, (data - data.min()).astype(np.uint8).data], False
    may_round = fp16 and weights.halvable and not is_whole
    if (is_whole or may_round) and max(data.max(), -data.min()) <= np.finfo(np.float16).max:
        halves = data.astype("<f2")
        if (is_exact := np.array_equal(halves, data)) or may_round:
            return [_tag(_FLOAT16_TAG), halves.data], not is_exact
    return [_tag(_FLOAT32_TAG), data.data], False


def _tag(value: int) -> bytes:
    return struct.pack("<I", value)
