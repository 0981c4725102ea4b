"""The agent's end of one rank."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import tempfile

from hpc_session.protocol import messages
from hpc_session.protocol.channel import Channel

_LAST_OUTPUT = 2000


class RankHandle:
    def __init__(self, spec: messages.EngineSpec) -> None:
        self.spec = spec
        self.pid: int | None = None
        self.uuid = spec.uuid
        self.probed = False  # a rank that holds the GIL answers nothing, so probes must not pile up
        self.stack_due: float | None = None
        self.signalled = False
        self._tail = ""
        ours, self._theirs = socket.socketpair()
        self.channel = Channel(ours, messages.RankEvent)
        # The rank reads its own output back. We hold the reading ends too, for its last words.
        self._pipes = [os.pipe(), os.pipe()]
        for reader, _ in self._pipes:
            os.set_blocking(reader, False)
            with contextlib.suppress(OSError, AttributeError):
                fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._stacks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def descriptors(self) -> list[int]:
        return [self._theirs.fileno(), *self._pipes[0], *self._pipes[1], self._stacks.fileno()]

    def handed_over(self) -> None:
        self._theirs.close()

    def receive(self) -> list[messages.RankEvent] | None:
        events = self.channel.receive()
        for event in events or []:
            if isinstance(event, messages.Log):
                self._tail = (self._tail + event.text[-_LAST_OUTPUT:])[-_LAST_OUTPUT:]
            elif isinstance(event, messages.Finished):
                self._tail = ""
            elif isinstance(event, messages.Traced):
                self.probed = False
            elif isinstance(event, messages.Stack):
                self.stack_due = None
            elif isinstance(event, messages.Progress) and event.uuid:
                self.uuid = event.uuid
        return events

    def order(self, order: messages.Order, now: float) -> None:
        if isinstance(order, messages.Probe):
            if self.probed:
                return
            self.probed = True
        elif isinstance(order, messages.DumpStack):
            self.stack_due, self.signalled = now + 0.5, False
        if _ready(self.channel, select.POLLOUT):  # never block on a frozen rank
            self.channel.send(order)

    def overdue_stack(self, now: float) -> messages.Stack | None:
        """A rank that holds the GIL still writes its stack from a signal handler."""
        if self.stack_due is None or now < self.stack_due or not self.pid:
            return None
        if not self.signalled:
            self._stacks.truncate(0)
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGURG)
            self.stack_due, self.signalled = now + 0.2, True
            return None
        self.stack_due = None
        threads = os.pread(self._stacks.fileno(), 1 << 20, 0).decode(errors="replace").strip().split("\n\n")
        frames = threads[-1].splitlines()[1:]  # the main thread comes last, innermost frame first
        outer = next((index for index, line in enumerate(frames) if "interactiveshell.py" in line), len(frames))
        return messages.Stack("\n".join([*reversed(frames[:outer]), "  (it holds Python's lock, or is stopped)"]))

    def last_events(self, code: int) -> list[messages.RankEvent]:
        events: list[messages.RankEvent] = []
        while _ready(self.channel, select.POLLIN) and (more := self.receive()) is not None:
            events += more
        unread = ""
        for reader, _ in self._pipes:
            with contextlib.suppress(BlockingIOError):
                unread += os.read(reader, 1 << 20).decode(errors="replace")
        cause = f"exit status {code}"
        with contextlib.suppress(ValueError):
            cause = signal.Signals(-code).name
        lines = (self._tail + unread)[-_LAST_OUTPUT:].strip().splitlines()[-12:]
        return [*events, messages.Log(unread), messages.Died(cause, "\n".join(lines))]

    def close(self) -> None:
        self.channel.socket.close()
        self._stacks.close()
        for descriptor in (*self._pipes[0], *self._pipes[1]):
            os.close(descriptor)


def _ready(channel: Channel, event: int) -> bool:
    poller = select.poll()  # select() fails on descriptors past 1023
    poller.register(channel, event)
    return bool(poller.poll(0))
