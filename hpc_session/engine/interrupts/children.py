"""Passes the stop button on to the programs that the running cell has started, as a terminal's Ctrl-C would."""

import contextlib
import os
import signal

import psutil

from hpc_session.engine import switches
from hpc_session.engine.compat import loaders
from hpc_session.util.processes import descendants, own_descendants


class Children:
    def __init__(self) -> None:
        self._earlier: set[int] = set()
        self._told: set[int] = set()
        self._workers: dict[int, tuple[int, ...]] = {}  # of each data loader
        switches.install("loaders", lambda: loaders.on_workers(self._note_workers))

    def _note_workers(self, loader: int, pids: tuple[int, ...]) -> None:
        self._workers = {key: old for key, old in self._workers.items() if any(map(psutil.pid_exists, old))}
        self._workers[loader] = pids

    def begin_cell(self) -> None:
        self._earlier, self._told = set(own_descendants()), set()

    def interrupt(self, again: bool = True) -> None:
        """Those that torch will need after the stop are spared."""
        children = set(own_descendants())
        spared = {*self._earlier, *(pid for pids in list(self._workers.values()) for pid in pids)}
        spared.update(filter(loaders.is_helper, children - spared))
        spared.update(*map(descendants, list(spared)), () if again else self._told)
        for pid in children - spared:
            with contextlib.suppress(OSError):  # it has just ended
                if os.getpgid(pid) == os.getpgid(0):
                    os.kill(pid, signal.SIGINT)
                    self._told.add(pid)
