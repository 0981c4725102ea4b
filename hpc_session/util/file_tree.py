"""The user's own files under a folder."""

import os
from collections.abc import Callable, Iterator

import psutil

_NOT_THE_USERS = ("__pycache__", "node_modules", "lost+found")
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def walk(top: str, is_skipped: Callable[[os.DirEntry[str]], bool] = lambda _: False) -> Iterator[os.DirEntry[str]]:
    """Leaves out what is hidden or can't be read, Python's environments, and other file systems."""
    folders, seen = [top], {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    seen.add(os.path.realpath(top))
    while folders:
        try:
            with os.scandir(folder := folders.pop()) as entries:
                if folder != top and any(os.path.exists(f"{folder}/{name}") for name in _OF_AN_ENVIRONMENT):
                    continue
                for entry in entries:
                    if entry.name.startswith(".") or entry.name in _NOT_THE_USERS or is_skipped(entry):
                        continue
                    if entry.is_file():
                        yield entry
                    elif entry.is_dir() and (real := os.path.realpath(entry)) not in seen:
                        seen |= {real} if entry.is_symlink() else set()  # or a link could lead in circles
                        folders.append(entry.path)
        except OSError:  # it has just been deleted, or is another user's
            continue
