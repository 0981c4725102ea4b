"""The threads that the user's code has started, such as that of `async_save`. They may outlive their cell."""

import os
import threading
from types import FrameType
from typing import Literal

import torch.distributed as dist

from hpc_session.engine import frames
from hpc_session.engine.threads import stacks_of

_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_COLLECTIVES = ("all_", "barrier", "broadcast", "reduce", "gather", "scatter", "send", "recv", "isend", "irecv")
_NEVER_COMMUNICATE = ("TMonitor", "_DummyThread")  # tqdm's; and autograd's, which works for the main thread
_ours: set[threading.Thread] = set()


def begin() -> None:
    """All threads that exist now are the engine's."""
    _ours.update(threading.enumerate())


def _stacks() -> dict[int, list[FrameType]]:
    """Innermost first, by each thread's id."""
    others = []
    for thread in threading.enumerate() if _ours else ():
        is_own = thread in _ours or thread.name.startswith("hpc-") or type(thread).__name__ in _NEVER_COMMUNICATE
        if not is_own and thread is not threading.current_thread():
            others.append(thread.ident)
    # A pool's thread with nothing to do is in `_worker`.
    return {ident: stack for ident, stack in stacks_of(others).items() if stack[0].f_code.co_name != "_worker"}


def identities() -> set[str]:
    """As the flight recorder writes them."""
    return set(map(str, _stacks()))


def awaited_at_exit() -> set[int]:
    """Those that are at work, and that Python's exit would wait for."""
    # The thread that manages a pool of processes is ended by the exit, once the pool's work is done.
    awaited = [each for each in threading.enumerate() if not each.daemon and getattr(each, "pending_work_items", True)]
    return _stacks().keys() & {thread.ident or 0 for thread in awaited}


def in_users_code() -> set[int]:
    return {ident for ident, stack in _stacks().items() if any(map(frames.is_users, stack))}


def activity() -> Literal["none", "busy", "communicating"]:
    """Communicating: one is inside torch.distributed, or in a function of the user's that names a collective."""
    stacks = _stacks().values()
    if any(_may_communicate(frame) for stack in stacks for frame in stack):
        return "communicating"
    return "busy" if stacks else "none"


def _may_communicate(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename in frames.user_files:
        named = [frame.f_globals.get(name) for name in code.co_names]
        calls = [vars(dist)[name] for name in code.co_names if name.startswith(_COLLECTIVES) and name in vars(dist)]
        return any("distributed" in code.co_names or each is dist or each is call for each in named for call in calls)
    return code.co_filename.startswith(_DISTRIBUTED)
