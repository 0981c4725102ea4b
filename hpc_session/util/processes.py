"""Finds and ends the processes that one of ours has started."""

import contextlib
import getpass
import os
import signal
from collections.abc import Callable, Iterable
from types import FrameType

import psutil


def descendants(pid: int) -> list[int]:
    """Cheaper than psutil's, which reads every process on the machine."""
    try:
        if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        children = [child for thread in os.listdir(f"/proc/{pid}/task") for child in _children(pid, thread)]
    except (OSError, psutil.Error):
        return []
    return children + [grandchild for child in children for grandchild in descendants(child)]


def own_descendants() -> list[int]:
    """Quick where there are none."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return descendants(os.getpid())


def _children(pid: int, thread: str) -> list[int]:
    try:
        with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
            return [int(word) for word in file.read().split()]
    except OSError:  # the thread has just ended
        return []


def has_exited(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return True


def signal_group(leader: int, number: int = signal.SIGKILL) -> None:
    """Does nothing if there is no such group."""
    with contextlib.suppress(OSError):
        os.killpg(leader, number)


def kill(*pids: int) -> None:
    """Kills each process, and its group if it leads one."""
    for pid in pids:
        signal_group(pid)
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    kill(*descendants(pid), pid)


def user_name() -> str:
    """A container's user may have only a number."""
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())


def handle_signals(names: Iterable[str], handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> None:
    for name in names:
        signal.signal(signal.Signals[name], handler)
