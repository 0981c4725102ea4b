"""One cell's run, from the notebook's side: sends it, shows its output, and waits for the coordinator's outcome."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import zmq

from hpc_session.client.engines import Engines, Event
from hpc_session.client.link import Link
from hpc_session.client.output import frontend
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.output.widgets import Widgets
from hpc_session.errors import CellError, Interrupted
from hpc_session.protocol import messages

_OUTPUT_GRACE = 5.0
_INSISTENT = 5  # so many interrupts leave the cell to itself


class Execution:
    def __init__(self, link: Link, engines: Engines, widgets: Widgets, output: CellOutput, targets: list[int]) -> None:
        self.link, self.engines, self.widgets, self.output, self.targets = link, engines, widgets, output, targets
        self.results: dict[int, tuple[Any, list[bytes]]] = {}
        self.used_cpu_side = False
        self._cell = 0
        self._done: set[int] = set()
        self._outcome: messages.Outcome | None = None
        self._interrupts = self._forwarded = 0
        self._poller = zmq.Poller()
        for socket in (link.socket, engines.output):
            self._poller.register(socket, zmq.POLLIN)

    def run(
        self, begin: messages.Begin, request: dict[str, Any], buffers: Sequence[Any], widgets_of: list[int]
    ) -> None:
        with self._deferring_interrupts():
            self._cell = self.link.ask(begin, messages.Begun).cell
            self.widgets.begin_cell()
            try:
                self._greet()
                request = request | {"cell": self._cell, "all": len(self.targets) == len(self.engines.identities)}
                for rank in self.targets:
                    own = {"budget": self.output.budget(rank), "widgets": rank in widgets_of}
                    self.engines.send(rank, messages.RUN, request | own, buffers)
                outcome = self._wait()
            except BaseException:
                self.link.send(messages.InterruptCell())
                raise
            finally:
                self.output.finish()
        self._conclude(outcome)

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """The stop button is passed on to the ranks, instead of abandoning them."""

        def note(*_: object) -> None:
            self._interrupts += 1
            if self._interrupts >= _INSISTENT:
                raise Interrupted("No longer waiting for the ranks. `%hpc_ddp status` shows what they do.")

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _greet(self) -> None:
        pause, due = 0.02, 0.0
        while not self._outcome and (strangers := set(self.targets) - self.engines.greeted):
            if time.monotonic() >= due:
                pause = min(1, pause * 1.5)
                due = time.monotonic() + pause
                for rank in strangers:
                    self.engines.send(rank, messages.RUN, {})
            self._turn(20)

    def _wait(self) -> messages.Outcome:
        while not self._outcome:
            self._turn(200)  # messages wake it at once; this only bounds how late held lines and interrupts go out
        deadline = time.monotonic() + _OUTPUT_GRACE
        while not self._done.issuperset(self._outcome.finished) and time.monotonic() < deadline:
            if self._turn(50):
                deadline = time.monotonic() + _OUTPUT_GRACE
        return self._outcome

    def _turn(self, milliseconds: int) -> bool:
        """Returns whether output arrived."""
        if self._interrupts > self._forwarded:
            self._forwarded = self._interrupts
            self.link.send(messages.InterruptCell())
        if not self.link.pushed and not self._poller.poll(milliseconds):
            self.link.require_alive()
        events = list(self.engines.receive())
        for event in events:
            self._take(event)
        self.link.collect()
        while self.link.pushed:
            message = self.link.pushed.popleft()
            if isinstance(message, messages.Notice) and message.cell in (0, self._cell):
                self.output.notice(message)
            elif isinstance(message, messages.Outcome) and message.cell == self._cell:
                self._outcome = message
        self.output.show()
        return bool(events)

    def _take(self, event: Event) -> None:
        kind = event.content.get("kind") if event.kind == messages.EVENT else None
        if kind == "pong":
            self.engines.greeted.add(event.rank)
        elif event.kind.startswith("comm_"):
            if self.widgets.switches_capture(event):
                self.output.show(everything=True)
                sys.stdout.flush()
                sys.stderr.flush()
            self.widgets.take(event)
        elif event.metadata.get("cell") == self._cell:
            if kind == "result":
                self.results[event.rank] = event.content["value"], event.buffers
            elif kind == "done":
                self._done.add(event.rank)
                self.used_cpu_side |= bool(event.content.get("cpu_side"))
            self.output.take(event)

    def _conclude(self, outcome: messages.Outcome) -> None:
        text = "\n".join(filter(None, [outcome.text, *outcome.remarks]))
        if outcome.status == "interrupted" or self._interrupts:
            raise Interrupted(f"The cell was interrupted.\n{text}".strip())
        if outcome.status == "error":
            raise CellError(text, outcome.culprits)
        if text:
            frontend.say(text)
