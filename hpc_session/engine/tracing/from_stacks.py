"""gloo before torch 2.8 has no flight recorder. The main thread's stack then shows the collective that blocks it."""

import threading
import time

from hpc_session.engine import torch_private
from hpc_session.engine.kernel import frames
from hpc_session.engine.tracing import flight_recorder
from hpc_session.engine.tracing.peers import Peers
from hpc_session.protocol import messages

_IN_DDP = ("_engine_run_backward", "_distributed_broadcast_coalesced", "_pre_forward")


class Unrecorded:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._spent = 0.0

    def summarize(self, group: torch_private.KnownGroup) -> flight_recorder.Summary:
        if self._peers.calls:  # sequence numbers count sends and receives too, and then prove nothing
            return flight_recorder.Summary(comparable=False)
        summary = flight_recorder.Summary(enqueued=group.sequence)
        if len(torch_private.groups()) == 1 and (name := self._blocked_in()):  # a stack doesn't say in which group
            summary.pending = flight_recorder.Pending(messages.Op(group.sequence, name), since=0, queued=False)
        return summary

    def _blocked_in(self) -> str | None:
        *_, caller, inner = (frame.f_code for frame in frames.main_stack())
        if inner.co_name == "wait_for_work":
            return caller.co_name if caller.co_filename == torch_private.SOURCE else None
        if inner.co_name not in _IN_DDP or not hasattr(time, "pthread_getcpuclockid"):
            return None
        clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        before, self._spent = self._spent, time.clock_gettime(clock)
        return "all_reduce" if self._spent == before else None
