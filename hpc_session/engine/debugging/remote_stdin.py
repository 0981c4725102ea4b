"""A rank's end of the notebook's keyboard. `client.stdin` decides which rank gets it."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator

from hpc_session.protocol import messages, rank_link, traces

_NO_KEYBOARD = (
    "input() and breakpoint() cannot work here, since there is no keyboard: {}. Ask in a local cell and "
    "`%hpc_ddp push` the answer. To skip every breakpoint(), set PYTHONBREAKPOINT=0."
)
_UNATTENDED = "this cell runs in the background, or with nobody at the notebook, as under papermill"


class RemoteStdin:
    def __init__(self, rank: int, is_stopping: Callable[[], bool]) -> None:
        self.publish: Callable[[rank_link.Prompt], None] = lambda _: None
        self.pause: traces.Pause | None = None
        self._rank, self._is_stopping, self._pid = rank, is_stopping, os.getpid()
        self._cell = self._number = 0
        self._why_absent = "no cell is running"
        self._turn = threading.RLock()  # a hook may stop on one of autograd's threads
        self._typed: queue.SimpleQueue[rank_link.InputReply] = queue.SimpleQueue()

    def begin_cell(self, cell: int, is_there: bool) -> None:
        self._cell, self._why_absent = cell, "" if is_there else _UNATTENDED

    def end_cell(self) -> None:
        self._why_absent = "no cell is running"

    def handle(self, typed: rank_link.InputReply) -> None:
        """On the control thread."""
        if typed.cell == self._cell and typed.line is None:
            self._why_absent = self._why_absent or "the notebook has gone"
        self._typed.put(typed)

    def require(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(_NO_KEYBOARD.format("this is a worker process. Give the DataLoader num_workers=0"))
        if self._why_absent:
            raise RuntimeError(_NO_KEYBOARD.format(self._why_absent))

    @contextlib.contextmanager
    def pausing(self, pause: traces.Pause) -> Iterator[None]:
        """Meanwhile the coordinator lets the other ranks wait."""
        self.require()
        with self._turn:
            outer, self.pause = self.pause, pause
            try:
                yield
            finally:
                self.pause = outer

    def read_line(self, prompt: str, said: str = "") -> str:
        assert self.pause
        self._number += 1
        self.require()
        text, said = messages.printable(prompt), messages.printable(said)
        self.publish(rank_link.Prompt(self._cell, self._number, self.pause, text, said))
        while True:
            self.require()
            if self._is_stopping() and threading.current_thread() is not threading.main_thread():
                raise KeyboardInterrupt  # the signal reaches only the main thread
            with contextlib.suppress(queue.Empty):
                typed = self._typed.get(timeout=0.25)
                if typed.line is not None and typed.prompts.get(self._rank) == self._number:
                    return typed.line
