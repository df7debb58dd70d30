"""The user's own inputs: arrays, or .npy and .npz files, or a folder of those."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checking.runner import Sample
from bridge.errors import UsageError
from bridge.hub.model import Port, compatible, show
from bridge.hub.values import is_float

Arrays = Mapping[str, np.ndarray]


def samples_from(given: Any, ports: Sequence[Port]) -> list[Sample]:
    if isinstance(given, str | os.PathLike):
        sets = _read(Path(given), ports)
    elif isinstance(given, Mapping):
        sets = {"the given inputs": {name: np.asarray(array) for name, array in given.items()}}
    else:
        arrays = [given] if isinstance(given, np.ndarray) else given
        sets = {"the given inputs": {f"arr_{index}": np.asarray(array) for index, array in enumerate(arrays)}}
    samples = []
    for place, arrays in sets.items():
        try:
            samples += _split(_assigned(arrays, ports), ports)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
    return samples


def save_samples(path: Path, ports: Sequence[Port], samples: Sequence[Sample]) -> None:
    """As `samples_from` reads them back: by position, since a tensor's name need not suit a zip file."""
    alike = [sample for sample in samples if [x.shape for x in sample] == [x.shape for x in samples[0]]]
    with path.open("wb") as file:
        np.savez(file, *(storable(np.stack([sample[index] for sample in alike])) for index in range(len(ports))))


def storable(array: np.ndarray) -> np.ndarray:
    """.npy has no names for bfloat16 and the 8-bit floats."""
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _read(path: Path, ports: Sequence[Port]) -> dict[str, Arrays]:
    files = sorted(p for p in path.iterdir() if p.suffix.lower() in (".npy", ".npz")) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} holds no .npy or .npz file")
    sets = {str(file): _load(file) for file in files}
    if len(ports) > 1 and all(file.suffix.lower() == ".npy" for file in files):  # a file for each input
        return {str(path): {name: array for arrays in sets.values() for name, array in arrays.items()}}
    return sets


def _load(file: Path) -> Arrays:
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream)
            return {file.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(f"{file}: cannot read it: {error.strerror or error}") from error
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{file}: this is no .npy or .npz file of plain numbers") from error


def _assigned(arrays: Arrays, ports: Sequence[Port]) -> list[np.ndarray]:
    """By name, else by position, else the one array of each input's type and shape."""
    if all(port.name in arrays for port in ports):
        return [arrays[port.name] for port in ports]
    if len(arrays) == len(ports) and (len(ports) == 1 or all(name.startswith("arr_") for name in arrays)):
        return list(arrays.values())
    fitting = [
        [k for k, x in arrays.items() if x.dtype == port.dtype and _stacked(x, port) is not None] for port in ports
    ]
    if any(len(names) != 1 for names in fitting) or len({names[0] for names in fitting}) < len(ports):
        wanted, found = (", ".join(map(repr, names)) for names in ([port.name for port in ports], arrays))
        raise UsageError(f"name the arrays as the inputs, {wanted}; they are {found}")
    return [arrays[names[0]] for names in fitting]


def _stacked(array: np.ndarray, port: Port) -> np.ndarray | None:
    """With a first axis for the samples. It may be missing, or stand in the place of a batch of 1."""
    options = [array[None], array]
    if port.shape[:1] == (1,) and array.ndim:
        options += [array[:, None], array[None, None]]
    return next((option for option in options if option.ndim and compatible(port.shape, option.shape[1:])), None)


def _split(arrays: Sequence[np.ndarray], ports: Sequence[Port]) -> list[Sample]:
    columns = []
    for array, port in zip(arrays, ports, strict=True):
        if (stacked := _stacked(array, port)) is None or not len(stacked):
            raise UsageError(f"input {port.name!r} is {show(port.shape)}, and its array is {show(array.shape)}")
        columns.append(_typed(stacked, port))
    if len(counts := {len(column) for column in columns}) > 1:
        raise UsageError(f"the inputs have different numbers of samples: {sorted(counts)}")
    return [[np.asarray(column[index]) for column in columns] for index in range(min(counts, default=1))]


def _typed(array: np.ndarray, port: Port) -> np.ndarray:
    """Floats for an input with a scale are real values."""
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise UsageError(f"the array for input {port.name!r} holds {array.dtype}, not numbers")
    if port.quantization is not None and is_float(array.dtype) and not is_float(port.dtype):
        return port.codes_of(array)
    with np.errstate(invalid="ignore"):
        typed = port.typed(array).astype(port.dtype)
    if not is_float(port.dtype) and not np.array_equal(typed, port.typed(array)):
        raise UsageError(f"input {port.name!r} is {port.dtype}, which cannot hold the values of its array")
    return typed
