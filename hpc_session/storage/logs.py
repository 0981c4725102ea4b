"""One limit for the logs of all of a user's sessions, so that they don't fill the disk that saves need too."""

import contextlib
import os
from pathlib import Path

from hpc_session.storage import records

LIMIT = 256 << 20
_NOTE = b"[Earlier lines were dropped, since the logs of all sessions had reached their limit.]\n"
_TAIL = 64 << 10


def enforce_limit(own: str, limit: int = LIMIT) -> None:
    """Shortens ended sessions' logs first, oldest first, and then the `own` session's. Each log keeps its end."""
    sessions = records.load_all()[0]
    sizes: dict[Path, int] = {}
    for path in [*records.root().glob("*/*.log"), *records.root().glob("*/*.log.1")]:
        with contextlib.suppress(FileNotFoundError):  # another session has just deleted it
            sizes[path] = path.stat().st_size
    excess = sum(sizes.values()) - limit
    for name in [*(record.name for record in sessions if records.is_over(record)), own]:
        paths = [path for path in sizes if path.parent.name == name and sizes[path] > 2 * _TAIL]
        for path in sorted(paths, key=lambda path: (path.suffix != ".1", -sizes[path])):
            if excess <= 0:
                return
            with contextlib.suppress(FileNotFoundError):
                excess -= sizes[path] - _shorten(path)


def _shorten(path: Path) -> int:
    """In place, since a node may hold it open. Returns its new size."""
    if path.suffix == ".1":
        path.unlink()
        return 0
    with path.open("r+b") as file:
        file.seek(-min(_TAIL, path.stat().st_size), os.SEEK_END)
        tail = _NOTE + file.read().partition(b"\n")[2]
        file.seek(0)
        file.write(tail)
        return file.truncate()
