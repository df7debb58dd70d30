"""A lock on a folder, between processes and threads. It leaves no file behind, even if its holder is killed."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_PATIENCE, _PAUSE = 60, 0.01  # seconds; bridge holds it only for a few renames


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as release:
        while not _try_lock(folder, release):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another program keeps the folder {folder} locked; end it, or write elsewhere")
            time.sleep(_PAUSE)
        yield


if sys.platform == "win32":

    def _try_lock(folder: Path, release: contextlib.ExitStack) -> bool:
        """Windows deletes a temporary file when its last handle closes."""
        try:
            release.callback(os.close, os.open(folder / ".bridge-lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
        except (FileExistsError, PermissionError):  # the second while it is being deleted
            return False
        return True

else:
    import fcntl

    def _try_lock(folder: Path, release: contextlib.ExitStack) -> bool:
        with contextlib.ExitStack() as attempt:
            try:
                attempt.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:  # some network file systems have no locks, and must still be written to
                return True
            release.push(attempt.pop_all())
        return True
