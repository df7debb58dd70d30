"""The sizes for which a file with open sizes holds. ncnn checks no shapes, so at others it may give any numbers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bridge.errors import UsageError
from bridge.files import ModelFile
from bridge.hub.shapes import Shape
from bridge.hub.tensors import Port
from bridge.ncnn.manifest import Manifest
from bridge.ncnn.reader import ParamFile


@dataclass(frozen=True)
class SizeBounds:
    """Equal names have equal sizes, each is within the bounds of its name, and only a cache may be empty."""

    ports: Sequence[Port]  # the inputs, with the names of their sizes
    limits: Mapping[str, int]
    least_sizes: Mapping[str, int]
    caches: Collection[int] = ()  # the inputs that may be empty

    def limit_at(self, index: int, axis: int) -> int | None:
        """The limit of one axis of one input."""
        names = self.ports[index].size_names
        return self.limits.get(names[axis] or "") if names else None

    def least_at(self, index: int, axis: int) -> int:
        """The least size of one axis of one input that is not empty."""
        names = self.ports[index].size_names
        return self.least_sizes.get(names[axis] or "", 1) if names else 1

    def allow(self, shapes: Sequence[Shape]) -> bool:
        return not any(self._problems(shapes))

    def require(self, shapes: Sequence[Shape]) -> None:
        """Raises a UsageError for shapes that the file does not hold for. Sizes that are still open pass."""
        if problem := next(self._problems(shapes), None):
            raise UsageError(problem)

    def _problems(self, shapes: Sequence[Shape]) -> Iterator[str]:
        first: dict[str, tuple[int, str]] = {}  # the size of each name, and the input that has it
        for index, (port, shape) in enumerate(zip(self.ports, shapes, strict=True)):
            if 0 in shape and index not in self.caches:
                yield f"input {port.name!r} is empty, and ncnn has no empty blobs; give each axis at least one entry"
            for name, size in zip(port.size_names, shape, strict=False):
                if name is None or size is None:
                    continue
                found = f"input {port.name!r} has {name} = {size}"
                if size > self.limits.get(name, size):
                    yield f"{found}, and the ncnn file holds only up to {self.limits[name]}; give a smaller one"
                if size < self.least_sizes.get(name, size):
                    yield f"{found}, and the ncnn file needs at least {self.least_sizes[name]}; give a larger one"
                other_size, other = first.setdefault(name, (size, port.name))
                if size != other_size:
                    yield f"{found}, and {other!r} has {name} = {other_size}; the ncnn file needs them equal"


def bounds_of(manifest: Manifest, param: ModelFile) -> list[SizeBounds]:
    """The bounds of an ncnn file; none if all its sizes are fixed."""
    ports = [blob.port for blob in manifest.inputs]
    if all(None not in port.shape for port in ports):
        return []
    constants = ParamFile(param).constants
    caches = {index for index, blob in enumerate(manifest.inputs) if blob.name in constants}
    return [SizeBounds(ports, manifest.size_limits, manifest.least_sizes, caches)]
