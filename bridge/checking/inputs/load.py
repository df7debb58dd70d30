"""The user's own inputs: arrays, .npy and .npz files, ONNX tensors and pictures, alone or in lists and folders."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checking.inputs import images
from bridge.checking.runtimes.base import Sample
from bridge.errors import UsageError
from bridge.hub.shapes import compatible, show
from bridge.hub.tensors import Port
from bridge.hub.values import is_float

Item = np.ndarray | Path  # for one input; a path is a picture
Items = Mapping[str, Item]

_SUFFIXES = (".npy", ".npz", ".pb", *images.SUFFIXES)
_SAMPLE_KEY = re.compile(r"(sample_\d+)/(arr_\d+)")
_GIVEN = "the given inputs"


def load_samples(
    given: Any, ports: Sequence[Port], input_range: tuple[float, float] | None = None, multiple: int = 1
) -> tuple[list[Sample], list[str]]:
    """The user's samples, and notes on how they were read. `input_range` and `multiple` are for pictures."""
    samples: list[Sample] = []
    notes: list[str] = []
    for place, items in _sets(given, ports):
        try:
            arrays = []
            for item, port in zip(_assigned(items, ports), ports, strict=True):
                if isinstance(item, Path):
                    item, note = images.fit_image(item, port, input_range, multiple)
                    notes.append(note)
                arrays.append(_typed(_stacked(item, port, notes), port, notes))
            samples += _split(arrays)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
    if not samples:
        raise UsageError(f"{_GIVEN} hold no sample")
    return samples, list(dict.fromkeys(notes))


def save_samples(path: Path, ports: Sequence[Port], samples: Sequence[Sample]) -> None:
    """Saves samples for `load_samples`: by position, since a tensor's name need not suit a zip file."""
    arrays: dict[str, Any]
    if len({tuple(x.shape for x in sample) for sample in samples}) == 1:
        arrays = {f"arr_{index}": np.stack([sample[index] for sample in samples]) for index in range(len(ports))}
    else:
        arrays = {f"sample_{k}/arr_{index}": x for k, sample in enumerate(samples) for index, x in enumerate(sample)}
    with path.open("wb") as file:
        np.savez(file, **{key: storable(x) for key, x in arrays.items()})


def storable(array: np.ndarray) -> np.ndarray:
    """`array` in a type that .npy can hold, which has no names for bfloat16 and the 8-bit floats."""
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _sets(given: Any, ports: Sequence[Port]) -> Iterator[tuple[str, Items]]:
    """Each set of items, one for every input, with the place that it comes from."""
    if _is_path(given):
        yield from _read(Path(given), ports)
    elif isinstance(given, Mapping):
        yield _GIVEN, {name: _item(each) for name, each in given.items()}
    elif not isinstance(given, Sequence):
        yield _GIVEN, {"arr_0": _item(given)}
    elif len(given) == len(ports) and not any(_is_sample(each, ports) for each in given):
        yield _GIVEN, {f"arr_{index}": _item(each) for index, each in enumerate(given)}
    elif len(ports) == 1 or all(_is_sample(each, ports) or _is_path(each) for each in given):
        for each in given:
            yield from _sets(each if _is_sample(each, ports) or _is_path(each) else [each], ports)
    else:
        raise UsageError(f"{_GIVEN} are {len(given)} arrays, and the model has {len(ports)} inputs")


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_sample(given: Any, ports: Sequence[Port]) -> bool:
    """Whether `given` is a whole sample, and not the array for one input."""
    if _is_path(given):
        return len(ports) == 1 or Path(given).suffix.lower() == ".npz" or Path(given).is_dir()
    is_row = isinstance(given, list | tuple) and len(given) == len(ports)
    return isinstance(given, Mapping) or (is_row and any(isinstance(each, np.ndarray) for each in given))


def _item(given: Any) -> Item:
    if _is_path(given) and Path(given).suffix.lower() in set(_SUFFIXES) - {".npz"}:
        return next(iter(_load(Path(given)).values()))
    try:
        return np.asarray(given)
    except ValueError as error:
        raise UsageError(f"{_GIVEN} hold a list that is no array: {error}") from error


def _read(path: Path, ports: Sequence[Port]) -> Iterator[tuple[str, Items]]:
    if not path.is_dir():
        items = _load(path)
        keys = [_SAMPLE_KEY.fullmatch(name) for name in items]
        samples: dict[str, dict[str, Item]] = {}
        for key in filter(None, keys):
            samples.setdefault(key[1], {})[key[2]] = items[key[0]]
        yield from ((str(path), each) for each in (samples.values() if keys and all(keys) else [items]))
        return
    entries = sorted((each for each in path.iterdir() if not each.name.startswith(".")), key=_natural_order)
    files = [each for each in entries if each.suffix.lower() in _SUFFIXES and each.is_file()]
    files = [each for each in files if each.suffix.lower() != ".pb" or each.name.lower().startswith("input_")]
    data_sets = [each for each in entries if each.name.startswith("test_data_set") and each.is_dir()]
    suffixes = {each.suffix.lower() for each in files}
    if not (files or data_sets):
        raise UsageError(f"{path} holds no .npy, .npz, .png, .jpg or input_N.pb file, and no test_data_set folder")
    if data_sets or ".npz" in suffixes or (len(ports) == 1 and suffixes != {".pb"}):
        for each in data_sets or files:
            yield from _read(each, ports)
    else:  # a file for each input
        loaded = [entry for file in files for entry in _load(file).items()]
        is_named = suffixes != {".pb"} or {name for name, _ in loaded} >= {port.name for port in ports}
        yield str(path), {name if is_named else f"arr_{index}": x for index, (name, x) in enumerate(loaded)}


def _natural_order(path: Path) -> list[str | int]:
    """input_2 before input_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.name))]


def _load(file: Path) -> Items:
    if file.suffix.lower() in images.SUFFIXES:
        return {file.stem: file}
    if file.suffix.lower() == ".pb":
        return _onnx_tensor(file)
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream)
            return {file.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(f"{file}: cannot read it: {error.strerror or error}") from error
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{file}: this is no .npy or .npz file of plain numbers, and no .png or .jpg") from error


def _onnx_tensor(file: Path) -> Items:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return {tensor.name or file.stem: onnx.numpy_helper.to_array(tensor)}
    except (DecodeError, KeyError, OSError, TypeError, ValueError) as error:
        raise UsageError(f"{file}: cannot read it as an ONNX tensor: {error}") from error


def _assigned(items: Items, ports: Sequence[Port]) -> list[Item]:
    """The item for each input: by name, else by position, else the one array of each input's type and shape."""
    if all(port.name in items for port in ports):
        return [items[port.name] for port in ports]
    if len(items) == len(ports) and (len(ports) == 1 or all(name.startswith("arr_") for name in items)):
        return list(items.values())
    arrays = {name: x for name, x in items.items() if isinstance(x, np.ndarray)}
    fitting = [
        [k for k, x in arrays.items() if x.dtype == port.dtype and _fitted(x, port) is not None] for port in ports
    ]
    if any(len(names) != 1 for names in fitting) or len({names[0] for names in fitting}) < len(ports):
        expected, found = (", ".join(map(repr, names)) for names in ([port.name for port in ports], items))
        raise UsageError(f"name the arrays as the inputs, {expected}; they are {found}")
    return [arrays[names[0]] for names in fitting]


def _fitted(array: np.ndarray, port: Port) -> np.ndarray | None:
    """`array` with a first axis for the samples, if it fits. That axis may be missing, or replace a batch of 1."""
    options = [array[None], array]
    if port.shape[:1] in ((1,), (None,)) and array.ndim:
        options += [array[:, None], array[None, None]]
    return next((option for option in options if option.ndim and compatible(port.shape, option.shape[1:])), None)


def _stacked(array: np.ndarray, port: Port, notes: list[str]) -> np.ndarray:
    stacked = _fitted(array, port)
    is_channels_first = len(port.shape) in (3, 4) and port.shape[-3] in (1, 3, 4)
    if stacked is None and is_channels_first and array.ndim >= 3 and array.shape[-1] == port.shape[-3]:
        stacked = _fitted(np.moveaxis(array, -1, -3), port)
        notes.append(f"the arrays for input {port.name!r} have their channels last, and were turned channels first")
    if stacked is None or not len(stacked):
        raise UsageError(f"input {port.name!r} is {show(port.shape)}, and its array is {show(array.shape)}")
    return stacked


def _split(columns: Sequence[np.ndarray]) -> list[Sample]:
    if len(counts := {len(column) for column in columns}) > 1:
        raise UsageError(f"the inputs have different numbers of samples: {sorted(counts)}")
    return [[np.array(column[index], order="C") for column in columns] for index in range(min(counts, default=1))]


def _typed(array: np.ndarray, port: Port, notes: list[str]) -> np.ndarray:
    """`array` in the input's type. Floats for an input with a scale are real values, and are quantized."""
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise UsageError(f"the array for input {port.name!r} holds {array.dtype}, not numbers")
    is_rounded = is_float(array.dtype) and not is_float(port.dtype)
    if is_rounded and port.quantization is not None:
        return _quantized(array, port, notes)
    with np.errstate(invalid="ignore", over="ignore"):
        typed = port.typed(array).astype(port.dtype)
    if not is_float(port.dtype) and not np.array_equal(typed, port.typed(array)):
        raise UsageError(f"input {port.name!r} is {port.dtype}, which cannot hold the values of its array")
    if is_rounded and port.dtype.kind in "iu" and port.dtype.itemsize <= 2:
        notes.append(f"input {port.name!r} states no scale, so its floats were read as {port.dtype} values")
    return typed


def _quantized(real: np.ndarray, port: Port, notes: list[str]) -> np.ndarray:
    assert port.quantization is not None
    if np.isnan(real.astype(np.float32)).any():
        raise UsageError(f"input {port.name!r} is {port.dtype}, which cannot hold the NaN in its array")
    (scale, zero_point), info = port.quantization, np.iinfo(port.dtype)
    low, high = ((end - zero_point) * scale for end in (info.min, info.max))
    is_clipped = bool(((real < low - scale) | (real > high + scale)).any())
    notes.append(
        f"the floats for input {port.name!r} were read as real values, and quantized with scale {scale:.6g} and zero "
        f"point {zero_point}" + (f"; some lie outside its range, {low:.4g} to {high:.4g}" if is_clipped else "")
    )
    return port.quantize(real)
