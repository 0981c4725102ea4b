"""All that knows private names of torch and the frameworks: one module for each capability.

A module looks a private name up only when it is called. Its `prove` uses each of them on a group of one CPU rank, and
raises unless the effect is right. `engine.proofs` runs those in a process of its own.
"""

import importlib
from typing import Any


def require(is_so: object, otherwise: str) -> None:
    if not is_so:
        raise RuntimeError(otherwise)


def find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
