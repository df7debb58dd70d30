"""Writes the hub after each pass, for --dump-passes."""

from pathlib import Path

from bridge.errors import UsageError
from bridge.hub.model import Hub
from bridge.hub.printing import hub_text

_HEADING = "# bridge's hub after: "


class Dumper:
    """An observer for `run_passes`. It writes 00-source.hub.txt, 01-to_integer.hub.txt and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def __call__(self, after: str, hub: Hub) -> None:
        try:
            if not self._count:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._remove_older_dump()
            with (self._folder / f"{self._count:02}-{after}.hub.txt").open("x", encoding="utf-8") as file:
                file.write(f"{_HEADING}{after}\n{hub_text(hub)}")
        except OSError as error:
            raise UsageError(
                f"--dump-passes cannot write to {error.filename or self._folder}: {error.strerror}"
            ) from error
        self._count += 1

    def _remove_older_dump(self) -> None:
        """Its files would pass for those of this run. Files that bridge did not write stay."""
        for path in self._folder.glob("[0-9][0-9]-*.hub.txt"):
            with path.open("rb") as file:
                is_ours = file.read(len(_HEADING)) == _HEADING.encode()
            if is_ours:
                path.unlink()
