"""The workers and helper processes that torch will need again after the stop button, or a pause."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import psutil
from torch.utils.data import DataLoader

from hpc_session.engine import patches
from hpc_session.engine.compat import find, require

_left_running: list[Any] = []


def on_workers(note: Callable[[int, tuple[int, ...]], None]) -> None:
    """`note` gets a key for the loader's iterator, and its workers' process ids."""

    def around(original: Any, loader: int, pids: tuple[int, ...]) -> Any:
        note(loader, pids)
        return original(loader, pids)

    patches.wrap(find("torch.utils.data._utils", "signal_handling"), "_set_worker_pids", around)


def set_aside(loader: Any) -> Callable[[], None]:
    """Returns what undoes it. With persistent workers, a second loop over it would rewind the first one's iterator."""
    iterator = vars(loader).get("_iterator")
    if iterator is not None:
        loader._iterator = None

    def undo() -> None:
        if iterator is not None:
            loader._iterator = iterator

    return undo


def is_helper(pid: int) -> bool:
    """Shared memory's manager, the process of `async_save`, or Inductor's pool, which is never made again."""
    saver = sys.modules.get("torch.distributed.checkpoint._async_process_executor")
    if pid == getattr(getattr(getattr(saver, "_CHECKPOINT_PROCESS", None), "_save_process", None), "pid", None):
        return True
    with contextlib.suppress(psutil.Error):  # it has just ended
        process = psutil.Process(pid)
        return process.name().startswith("torch_shm") or any("/compile_worker/" in word for word in process.cmdline())
    return False


def prove() -> None:
    seen: list[int] = []
    on_workers(lambda _, pids: seen.extend(pids))
    loader: Any = DataLoader([1], num_workers=1, multiprocessing_context="fork", persistent_workers=True)  # type: ignore[arg-type]
    batches = iter(loader)
    require(seen == [child.pid for child in psutil.Process().children()], "a loader's worker was not seen")
    _left_running.append(batches)  # it ends with the proofs' process group. An orderly end would be slow
    set_aside(loader)
    require(all(each is not batches for each in vars(loader).values()), "a loader's iterator was not found")
