"""The one way in which a rank changes other libraries. `docs/architecture.md` lists each change.

Setting an attribute that has been renamed raises nothing, and does nothing. So a missing target is reported.
"""

import functools
from collections.abc import Callable
from typing import Any

from hpc_session.engine import faults

applied: set[str] = set()


def replace(owner: Any, name: str, value: Any, *, optional: bool = False) -> None:
    """`optional`: some supported versions lack it, and need no change."""
    if _is_there(owner, name, optional):
        setattr(owner, name, value)


def wrap(owner: Any, name: str, around: Callable[..., Any], *, optional: bool = False) -> None:
    """Replaces a function by `around(original, *arguments)`."""
    if _is_there(owner, name, optional):
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)


def _is_there(owner: Any, name: str, optional: bool) -> bool:
    if is_there := hasattr(owner, name):
        applied.add(name)
    elif not optional:
        target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        faults.report(f"change to {target}", "This version lacks it, so diagnoses and recovery may be incomplete.")
    return is_there
