"""gloo before torch 2.8 has no flight recorder. The main thread's stack then shows the collective that blocks it."""

import threading
import time
from types import CodeType

import torch

from hpc_session.engine import frames
from hpc_session.engine.compat import groups
from hpc_session.engine.compat.names import IN_DDP
from hpc_session.engine.groups.point_to_point import Peers
from hpc_session.engine.groups.tracing import flight_recorder
from hpc_session.protocol import traces

_COMMUNICATING = (*torch.distributed.__path__, *torch.nn.parallel.__path__)


class Unrecorded:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._spent, self._is_asleep = 0.0, False
        self._codes: list[CodeType] = []

    def summarize(self, group: groups.KnownGroup) -> flight_recorder.GroupSummary:
        if self._peers.calls:  # sequence numbers count sends and receives too, and then prove nothing
            return flight_recorder.GroupSummary(comparable=False)
        summary = flight_recorder.GroupSummary(enqueued=group.sequence)
        if len(groups.known()) == 1 and (name := self._blocked_in()):  # a stack doesn't say in which group
            summary.pending = flight_recorder.Pending(traces.Op(group.sequence, name), since=0, queued=False)
        return summary

    def look(self) -> None:
        """Once for each trace."""
        self._codes = [frame.f_code for frame in frames.main_stack()[-2:]]
        before = self._spent
        if hasattr(time, "pthread_getcpuclockid"):
            self._spent = time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
        self._is_asleep = self._spent == before != 0

    @property
    def is_blocked(self) -> bool:
        """In any call that may communicate, such as DDP's constructor."""
        inner = self._codes[-1]
        may_communicate = inner.co_name in IN_DDP or inner.co_filename.startswith(_COMMUNICATING)
        return inner.co_name == "wait_for_work" or (may_communicate and self._is_asleep)

    def _blocked_in(self) -> str | None:
        caller, inner = self._codes
        if inner.co_name == "wait_for_work":
            return caller.co_name if caller.co_filename == groups.c10d.__file__ else None
        return "all_reduce" if inner.co_name in IN_DDP and self._is_asleep else None
