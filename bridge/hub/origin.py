"""Where a hub node came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The source operator that a hub node came from. Messages and layer names use it."""

    kind: str
    name: str
    location: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}" + (f" ({self.location})" if self.location else "")
