"""Says at once when the user's code sets a variable that torch, CUDA or NCCL has read already."""

import os
import shlex
import sys
import traceback
from collections.abc import Callable

from hpc_session.engine import frames, patches
from hpc_session.protocol import messages
from hpc_session.settings import env_sync

CHOOSING_GPUS = (
    "To choose among this machine's, set it in the notebook, and then `%hpc_ddp stop` and `%hpc_ddp start`. On a "
    "cluster, the scheduler chooses."
)
_BETWEEN = ("os", "collections.abc", "_collections_abc", patches.__name__, __name__)


def watch() -> None:
    at_start, pid = dict(os.environ), os.getpid()

    def put(original: Callable[[bytes, bytes], None], key: bytes, value: bytes) -> None:
        original(key, value)
        name, text = os.fsdecode(key), os.fsdecode(value)
        is_late = env_sync.is_too_late_on_a_rank(name) and text != at_start.get(name)
        if is_late and os.getpid() == pid and _is_by_user():
            os.write(2, messages.printable(f"{name} is set too late: {_advice(name, text)}\n").encode())

    patches.wrap(os, "putenv", put)


def _is_by_user() -> bool:
    """A library that sets one knows when it is read."""
    caller = next(f for f, _ in traceback.walk_stack(sys._getframe()) if f.f_globals.get("__name__") not in _BETWEEN)
    return frames.is_users(caller) or caller.f_globals.get("__name__") == "IPython.core.magics.osm"


def _advice(name: str, value: str) -> str:
    if name.endswith("_VISIBLE_DEVICES"):
        return f"each rank has its GPU already, as `device`. {CHOOSING_GPUS}"
    return (
        "the ranks have started torch and their group already. To make it count, start them with "
        f"`%hpc_ddp start --env {shlex.quote(f'{name}={value}')}`."
    )
