"""The user's own files under a folder."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

import psutil

_NOT_THE_USERS = ("__pycache__", "node_modules", "lost+found", ".cache", ".git")
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def walk(top: str, is_skipped: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
    """Leaves out what can't be read, Python's environments, and other file systems."""
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    folders = [(top, [os.path.realpath(top)])]  # each with the way to it, since a link could lead in circles
    while folders:
        folder, way = folders.pop()
        if folder != top and any(os.path.exists(f"{folder}/{name}") for name in _OF_AN_ENVIRONMENT):
            continue
        with contextlib.suppress(OSError), os.scandir(folder) as entries:  # it has just been deleted, or is another's
            for entry in entries:
                with contextlib.suppress(OSError):  # a broken link
                    if entry.name in _NOT_THE_USERS or is_skipped(entry):
                        continue
                    if entry.is_file():
                        yield entry
                    elif entry.is_dir() and (real := os.path.realpath(entry)) not in way and real not in mounts:
                        folders.append((entry.path, [*way, real]))


def back_up(path: str) -> str:
    """Moves a file out of the way, to a name as `cp --backup` makes them. Returns that."""
    names = (f"{path}.~{number}~" for number in itertools.count(1))
    os.rename(path, backup := next(name for name in names if not os.path.lexists(name)))
    return backup
