"""torch's profiler, of which a process can run only one."""

from collections.abc import Callable
from typing import Any

import torch

from hpc_session.engine import patches
from hpc_session.engine.compat import require


def before_any_starts(note: Callable[[Any], None]) -> None:
    def around(original: Any, profiler: Any, *args: Any, **kwargs: Any) -> Any:
        note(profiler)
        return original(profiler, *args, **kwargs)

    patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", around)


def is_running() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


class _Seen(Exception):
    pass


def prove() -> None:
    """No profiler starts here, since on a CUDA build that loads CUPTI."""

    def refuse(_: Any) -> None:
        raise _Seen

    require(not is_running(), "a profiler counts as running")
    before_any_starts(refuse)
    try:
        with torch.autograd.profiler.profile():
            require(False, "a profiler's start was not seen")
    except _Seen:
        return
