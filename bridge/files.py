"""Reading a model file, and making output files appear together or not at all."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bridge.errors import InvalidModelError, UsageError
from bridge.interruption import stop_if_asked, uninterrupted
from bridge.locking import locked
from bridge.options import PathLike

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<!doctype html": "an HTML page; download the raw file instead",
    b"<html": "an HTML page; download the raw file instead",
    b"pk\x03\x04": "a zip archive (or a PyTorch or Keras file); unpack or export the model first",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\xfd7zxz": "an xz archive; unpack it first",
    b"bzh": "a bzip2 archive; unpack it first",
    b"(\xb5/\xfd": "a zstd archive; unpack it first",
    b"7z\xbc\xaf": "a 7z archive; unpack it first",
    b"7767517": "ncnn's .param file, which bridge writes, runs and compares, but cannot convert",
    b"\x89hdf": "an HDF5 (Keras) file; export it as TFLite first",
}


@dataclass(frozen=True)
class ModelFile:
    path: Path
    data: mmap.mmap  # weights are views of it, and keep it open
    others: list[Path] = field(default_factory=list)  # its other files, as they are found

    def size(self) -> int:
        return len(self.data) + sum(path.stat().st_size for path in self.others if path.is_file())

    def is_at(self, path: Path) -> bool:
        return any(_is_same(path, own) for own in (self.path, *self.others))

    def impostor(self) -> str | None:
        """What the file is, if it is one of the things that are often saved in a model's place."""
        start = self.data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if self.data[257:262] == b"ustar":
            return "a tar archive; unpack it first"
        return next((what for magic, what in _IMPOSTORS.items() if start.startswith(magic)), None)


def open_model(source: PathLike) -> ModelFile:
    path = Path(source)
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise InvalidModelError(f"{path}: the file is empty")
            return ModelFile(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InvalidModelError(f"{path}: cannot read it: {error.strerror}") from error


@contextlib.contextmanager
def scratch(prefix: str = "bridge-", parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder that no signal leaves behind. One that comes between these steps is met by its finalizer."""
    with uninterrupted():
        folder = tempfile.TemporaryDirectory(prefix=prefix, dir=parent)
    try:
        yield Path(folder.name)
    finally:
        with uninterrupted():
            folder.cleanup()


@contextlib.contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A scratch folder beside `output`, so that its files can be renamed into place."""
    try:
        with scratch(".bridge-", output.parent) as folder:
            yield folder.resolve()
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror or error}") from error


@contextlib.contextmanager
def writing(output: Path) -> Iterator[Path]:
    """Where to write one file, which then takes the place of `output`."""
    with staging(output) as folder:
        yield folder / output.name
        publish([folder / output.name], output.parent)


def _is_same(first: PathLike, second: PathLike) -> bool:
    try:
        return Path(first).samefile(second)
    except OSError:  # one does not exist yet
        return os.path.realpath(first) == os.path.realpath(second)


def spare(sources: Sequence[ModelFile], outputs: Sequence[PathLike | None], inputs: object = None) -> None:
    """No output may replace a file that was read, or another output."""
    places = [Path(output) for output in outputs if output is not None]
    for index, place in enumerate(places):
        if source := next((source for source in sources if source.is_at(place)), None):
            raise UsageError(f"{place} would replace a file of the source, {source.path}; choose another name")
        others = [*places[:index], *([inputs] if isinstance(inputs, str | os.PathLike) else [])]
        if any(_is_same(place, other) for other in others):
            raise UsageError(f"{place} is named for two purposes; choose another name")


def publish(files: Sequence[Path], folder: Path) -> list[Path]:
    """Moves staged files into `folder`. If that fails, what was there before comes back.

    The older files all go before a new one comes, and the first file comes last, so the folder never holds a mixed set.
    """
    places = [folder / file.name for file in files]
    older = Path(tempfile.mkdtemp(dir=files[0].parent))  # it goes with the staging folder
    stop_if_asked()
    with locked(folder), uninterrupted(), contextlib.ExitStack() as undo:
        if blocked := [place for place in places if place.exists() and not place.is_file()]:
            raise UsageError(f"cannot write {blocked[0]}: it is a folder, a device or a pipe")
        for place in filter(Path.exists, places):
            undo.callback(_restore, older / place.name, place)
            place.replace(older / place.name)
        for file, place in reversed(list(zip(files, places, strict=True))):
            undo.callback(place.unlink, missing_ok=True)
            file.replace(place)
        undo.pop_all()
    return places


def _restore(saved: Path, place: Path) -> None:
    if saved.exists():
        saved.replace(place)
