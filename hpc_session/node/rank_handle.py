"""The agent's end of its ranks."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from hpc_session.protocol import agent_link, rank_link, timeouts
from hpc_session.transport.channel import Channel
from hpc_session.util.processes import kill_tree

_LAST_OUTPUT, _TAIL = 2000, 30_000
_CRASH_REPORT = re.compile(r"^(?=Fatal Python error)", re.MULTILINE)
_TO_ANSWER = 3.0  # a rank that holds Python's lock can run no handler either
_TO_VANISH = 60.0  # until a killed rank is gone, a new one would find its GPU full, or in exclusive use


class RankHandle:
    def __init__(self, spec: agent_link.EngineSpec) -> None:
        self.spec = spec
        self.pid: int | None = None
        self.uuid = spec.uuid
        self.probed = False  # a rank that holds the GIL answers nothing, so probes must not pile up
        self.is_closed = False  # by the rank
        self.is_ready = self.is_exiting = self.is_gone = False
        self.exit_status = 0
        self.finished = 0  # the latest cell
        self._orders: deque[rank_link.Order] = deque()  # those that a frozen rank has no room for
        self._stack_queries: set[int] = set()
        self._stack_due, self._signalled = 0.0, False
        self._tail = ""
        ours, self._theirs = socket.socketpair()
        self.channel, self.descriptor = Channel(ours, rank_link.RankEvent), ours.fileno()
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

    @property
    def has_pending_orders(self) -> bool:
        return bool(self._orders or self._stack_queries)

    def receive(self) -> list[rank_link.RankEvent]:
        events = self.channel.receive()
        self.is_closed = events is None
        for event in events or []:
            if isinstance(event, rank_link.Log) and not event.is_own:
                self._tail = (self._tail + event.text[-_TAIL:])[-_TAIL:]
            elif isinstance(event, rank_link.Finished):
                self._tail, self.finished = "", event.cell
            elif isinstance(event, rank_link.Traced):
                self.probed = False
            elif isinstance(event, rank_link.Answer):
                self._stack_queries.discard(event.query)
            elif isinstance(event, rank_link.Progress):
                self.uuid, self.is_ready = event.uuid or self.uuid, event.stage == "ready"
            elif isinstance(event, rank_link.Exiting):
                self.is_exiting = True
        return events or []

    def order(self, order: rank_link.Order, now: float) -> None:
        if isinstance(order, rank_link.Probe):
            if self.probed:
                return
            self.probed = True
        elif isinstance(order, rank_link.Query) and isinstance(order.question, rank_link.GetStack):
            if not self._stack_queries:
                self._stack_due, self._signalled = now + 0.5, False
            self._stack_queries.add(order.number)
        if order not in self._orders:
            self._orders.append(order)
        self.pass_orders_on()

    def pass_orders_on(self) -> None:
        while self._orders and _ready(self.channel, select.POLLOUT):  # never block on a frozen rank
            self.channel.send(self._orders.popleft())

    def overdue_stacks(self, now: float) -> list[rank_link.Answer]:
        """A rank that holds the GIL still writes its stack from a signal handler."""
        if not self._stack_queries or now < self._stack_due or not self.pid:
            return []
        if not self._signalled:
            self._stacks.truncate(0)
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGURG)
            self._stack_due, self._signalled = now + 0.2, True
            return []
        queries, self._stack_queries = self._stack_queries, set()
        threads = os.pread(self._stacks.fileno(), 1 << 20, 0).decode(errors="replace").strip().split("\n\n")
        frames = threads[-1].splitlines()[1:]  # the main thread comes last, innermost frame first
        outer = next((index for index, line in enumerate(frames) if "interactiveshell.py" in line), len(frames))
        text = "\n".join([*reversed(frames[:outer]), "  (it holds Python's lock, or is stopped)"])
        return [rank_link.Answer(query, text) for query in queries]

    def last_events(self, code: int) -> list[rank_link.RankEvent]:
        self.exit_status = code
        events: list[rank_link.RankEvent] = []
        while not self.is_closed and _ready(self.channel, select.POLLIN):
            events += self.receive()
        unread = ""
        for reader, _ in self._pipes:
            with contextlib.suppress(BlockingIOError):
                unread += os.read(reader, 1 << 20).decode(errors="replace")
        cause = f"exit status {code}"
        with contextlib.suppress(ValueError):
            cause = signal.Signals(-code).name
        return [*events, rank_link.Log(unread), rank_link.Died(cause, _last_output(self._tail + unread))]

    def close(self) -> None:
        self.is_gone = True
        self.channel.socket.close()
        self._stacks.close()
        for descriptor in (*self._pipes[0], *self._pipes[1]):
            os.close(descriptor)


def await_all(ranks: Iterable[RankHandle], seconds: float) -> None:
    """Until each has something to say. That is cheaper than a turn of the agent's loop for each."""
    deadline = time.monotonic() + seconds
    for rank in ranks:
        _ready(rank.channel, select.POLLIN, max(0, deadline - time.monotonic()))


def _ready(channel: Channel, event: int, patience: float = 0) -> bool:
    poller = select.poll()  # select() fails on descriptors past 1023
    poller.register(channel, event)
    return bool(poller.poll(1000 * patience))


def _last_output(text: str) -> str:
    """Python's report of a crash is long, and would crowd out the cause. Of it, the user's innermost frames stay."""
    output, *reports = _CRASH_REPORT.split(text)
    report = reports[-1].splitlines() if reports else []
    frames = takewhile(lambda line: "/IPython/" not in line, (line for line in report if line.startswith("  File ")))
    own = [frame for frame in frames if "/hpc_session/" not in frame]
    return "\n".join([*output[-_LAST_OUTPUT:].strip().splitlines()[-12:], *report[:1], *own[:5]])


class RankShutdown:
    """Gives a node's ranks time to exit by themselves, and kills those that don't."""

    def __init__(self, ranks: Iterable[RankHandle], first: agent_link.IfAlone, now: float) -> None:
        before_end = first.before_end
        self._killed: set[int] = set()
        self._ranks = list(ranks)
        self._spared = [rank for rank in self._ranks if rank.is_ready]
        self._answer_by = now + _TO_ANSWER + 0.03 * len(self._ranks)
        self._exit_by = now + timeouts.TO_EXIT + first.seconds * (bool(before_end) + bool(first.save))
        for rank in self._ranks:
            is_meant = before_end and (before_end.ranks is None or rank.spec.rank in before_end.ranks)
            if rank.is_ready:
                cell = rank_link.RunBeforeEnd(None, before_end) if before_end and is_meant else None
                rank.order(rank_link.ExitRank(cell, first.save, first.seconds), now)
            elif rank.pid:
                kill_tree(rank.pid)

    @property
    def unfinished(self) -> list[int]:
        return sorted(
            self._killed.union(rank.spec.rank for rank in self._ranks if rank.is_exiting and rank.exit_status)
        )

    def is_over(self, now: float) -> bool:
        for rank in [rank for rank in self._spared if now > (self._exit_by if rank.is_exiting else self._answer_by)]:
            self._spared.remove(rank)
            if rank.pid and not rank.is_gone:
                self._killed.add(rank.spec.rank)
                kill_tree(rank.pid)
        return all(rank.is_gone for rank in self._ranks) or now > self._exit_by + _TO_VANISH
