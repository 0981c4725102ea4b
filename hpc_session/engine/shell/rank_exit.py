"""Ends a rank as a kernel ends: threads finish, exit handlers run, variables are released, and files are flushed.

Python's own finalization would go on to destroy the process groups, which can hang or abort while other ranks are
leaving. So its steps that matter to the user are taken here, and then the process just exits.
"""

import atexit
import gc
import os
import threading
import time
import traceback
from collections.abc import Callable

from hpc_session.engine import faults, finalization, frames
from hpc_session.engine.shell.executor import Executor
from hpc_session.protocol import rank_link
from hpc_session.protocol.timeouts import TO_EXIT

# Since the order. What is left of `TO_EXIT` after the last of these is for the exit handlers.
_FOR_A_SAVE, _FOR_THE_CELL, _FOR_THREADS = 0.4 * TO_EXIT, 0.5 * TO_EXIT, 0.6 * TO_EXIT
_TO_REACT = 1.0


def _wait(condition: Callable[[], object], deadline: float) -> bool:
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


class RankExit(threading.Thread):
    def __init__(self, executor: Executor, order: rank_link.ExitRank) -> None:
        super().__init__(name="hpc-leave", daemon=True)
        self._executor, self._first, self._save, self._seconds = executor, order.first, order.save, order.seconds
        self._began = time.monotonic()
        self._claim = threading.Lock()  # whichever thread takes it, exits
        self._has_incomplete_save = False

    def run(self) -> None:
        self._executor.channel.send(rank_link.Exiting())
        if self._first and self._executor.has_begun_before_end:  # the coordinator has died since it ordered that
            _wait(lambda: not self._executor.busy, self._began + self._seconds)
            self._first, self._began = None, time.monotonic()
        is_free = False
        with faults.guard("end of the running cell", "Exit handlers run all the same."):
            is_free = self._end_cell()
        self._executor.on_main_thread(self._on_main_thread)
        _wait(self._claim.locked, self._began + _FOR_THE_CELL if is_free else 0)
        if self._claim.acquire(blocking=False):  # the main thread is stuck
            self._exit()

    def _end_cell(self) -> bool:
        """Returns whether the main thread can be expected back."""
        executor = self._executor
        if not executor.busy:
            return True

        def has_reacted() -> bool:
            return not executor.busy or executor.was_interrupted

        self._has_incomplete_save = not _wait(lambda: not frames.is_saving(), self._began + _FOR_A_SAVE)
        executor.interrupt(rank_link.Interrupt(executor.number))
        # Nobody brings the ranks back into step, so the before-end cell's collectives must fail, not pair up wrongly.
        if not _wait(has_reacted, time.monotonic() + _TO_REACT) or self._first or self._save:
            executor.abort(executor.number)
        return _wait(has_reacted, time.monotonic() + _TO_REACT)

    def _on_main_thread(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        if self._first:
            self._executor.run_before_end(self._first)
            self._began = time.monotonic()
        self._exit()

    def _exit(self) -> None:
        if self._save:
            self._executor.saves.save_alone(self._save)
            self._began = time.monotonic()
        joiner = threading.Thread(target=_join_threads, name="hpc-join", daemon=True)
        joiner.start()
        joiner.join(max(0.1, self._began + _FOR_THREADS - time.monotonic()))
        # IPython's handler, which comes after the user's, releases the variables.
        for step in (
            atexit._run_exitfuncs,
            gc.collect,
            lambda: finalization.finish_files(close=True),
            self._executor.output.flush,
        ):
            try:
                step()
            except BaseException:
                faults.log(traceback.format_exc())
        os._exit(
            int(self._has_incomplete_save or joiner.is_alive())
        )  # which tells the user that files may be incomplete


def _join_threads() -> None:
    for end_pool in reversed(getattr(threading, "_threading_atexits", ())):
        end_pool()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join()
