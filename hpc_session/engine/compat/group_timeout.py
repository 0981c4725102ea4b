"""torch's default timeout for a new group."""

from datetime import timedelta

import torch.distributed as dist

from hpc_session.engine import patches
from hpc_session.engine.compat import require
from hpc_session.engine.compat.groups import c10d


def set_default(timeout: timedelta) -> None:
    patches.wrap(c10d, "_get_default_timeout", lambda *_, **__: timeout)


def prove() -> None:
    set_default("no time")  # type: ignore[arg-type]
    try:
        dist.new_group(backend="gloo")
    except TypeError:  # torch has used it
        return
    require(False, "a new group takes its timeout from elsewhere")
