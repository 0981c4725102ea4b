"""Aborts NCCL's communicators, which is the only thing that frees a GPU from a collective that can't finish."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from hpc_session.engine.compat import gil, groups, recovery
from hpc_session.engine.groups.graphs import Graphs
from hpc_session.protocol import timeouts

_LEAVE_REPLAY = 0.2  # for the freed main thread, which may be inside a graph


class NcclAbort(threading.Thread):
    """A thread, since an abort can hang. It leaves torch's list of groups alone: the cell may still be using that."""

    def __init__(self, device: torch.device, graphs: Graphs) -> None:
        super().__init__(name="hpc-abort", daemon=True)
        self._device, self._graphs = device, graphs
        self._communicators = groups.communicators()
        self._error: Exception | None = None
        self.start()

    def run(self) -> None:
        # All at once: an abort waits for the whole GPU, and so also for another group's stuck collective.
        try:
            recovery.set_abort_flags(self._communicators)
            with ThreadPoolExecutor(len(self._communicators) or 1, "hpc-abort") as pool:
                aborts = pool.map(self._abort, self._communicators)
                if self._graphs.hold_collectives:  # an abort also waits until those are gone
                    time.sleep(_LEAVE_REPLAY)
                    self._graphs.release()
                list(aborts)
        except Exception as error:
            self._error = error
        self._communicators = []

    def _abort(self, communicator: Any) -> None:
        if communicator.name() != "nccl":  # the older backend has set no flag yet, and aborts on a thread of its own
            gil.set_device(self._device)
        communicator.abort()

    def wait(self) -> None:
        self.join(timeouts.TO_ABORT)
        if self.is_alive():
            raise RuntimeError(f"NCCL did not abort within {timeouts.TO_ABORT} s")
        if self._error:
            raise self._error
