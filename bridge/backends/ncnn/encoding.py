"""The .param and .bin files."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bridge.backends.ncnn.net import Layer, Net, Param, Weights
from bridge.hub.values import LARGEST_FLOAT32

_MAGIC = 7767517
_FLOAT32_TAG, _TABLE_TAG, _FLOAT16_TAG = 0, 1, 0x01306B47
_TABLE_ENTRIES = 256
_ARRAY_IDS = -23300  # an array's id is written as this, minus its own
# Parameter 31 turns options off for one layer: fp16 arithmetic, fp16 storage, bf16 storage and Winograd.
_STRICT_FP32 = {31: 1 | 2 | 4 | 64}
_LONGEST_NAME = 200  # bytes; ncnn reads 255, and a number may follow


def clean_name(name: str) -> str:
    """Whitespace ends a name in a .param file."""
    return re.sub(r"[\s\x00-\x1f\x7f]", "_", name).encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore")


def write_param(net: Net, path: Path) -> None:
    lines = [str(_MAGIC), f"{len(net.layers)} {sum(len(layer.outputs) for layer in net.layers)}"]
    lines += [_line(layer, net.needs_fp32) for layer in net.layers]
    path.write_text("\n".join(lines) + "\n", "utf-8", newline="\n")


def _line(layer: Layer, strict: bool) -> str:
    params = sorted(({**layer.params, **_STRICT_FP32} if strict else layer.params).items())
    words = [f"{layer.kind:<24} {layer.name:<24} {len(layer.inputs)} {len(layer.outputs)}"]
    words += [blob.name for blob in layer.inputs + layer.outputs]
    return " ".join(words + [_param(key, value) for key, value in params])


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
