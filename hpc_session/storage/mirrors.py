"""On a node that lacks the notebook's folder: where that folder is made instead."""

import os

from hpc_session.storage import records


def _substitute(path: str) -> str:
    return f"{records.root().with_name('folders')}{path}"


def make(folder: str) -> str:
    """At the same path if that is allowed, so that absolute paths work too."""
    try:
        os.makedirs(found := find(folder), exist_ok=True)
    except OSError:
        os.makedirs(found := _substitute(folder), exist_ok=True)
    return found


def find(path: str) -> str:
    """What one of the notebook's paths is on this node."""
    if not os.path.isabs(path) or not os.path.exists(other := _substitute(path)):
        return path
    return path if (os.path.isdir if os.path.isdir(other) else os.path.exists)(path) else other
