"""Keeps supervision alive when the tracer fails, as it may with a new torch.

The user is told once. Traces then say only that the main thread has stood still in what may be a collective. That
proves no deadlock, but it is enough for the stall timeout, and for freeing the other ranks once one has failed.
"""

import contextlib
import threading
import time
from collections.abc import Callable

import torch

from hpc_session.engine import faults
from hpc_session.engine.kernel import frames
from hpc_session.engine.recovery.group import Group
from hpc_session.engine.tracing.tracer import Tracer
from hpc_session.protocol import messages

_PART = "tracer"
_BLIND = "A deadlock is no longer explained, and ends only by --stall-timeout or the stop button."
_FROM_STACKS = "torch's flight recorder is off or has changed, so deadlocks are explained less well."


class FailSafeTracer:
    def __init__(self, group: Group) -> None:
        self._group, self._tracer = group, Tracer(group)
        self._is_trusted, self._failures = True, 0
        self._place: object = None
        self._moved = self._looked = time.monotonic()
        group.before_forming = self._guarded(self._tracer.forget)
        group.before_destroying = self._guarded(self._tracer.remember)

    def _guarded(self, action: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            try:
                action()
            except Exception as error:
                self._distrust(error)

        return run

    def _distrust(self, error: Exception) -> None:
        self._is_trusted = False
        faults.report(_PART, _BLIND, error)

    def prove(self) -> None:
        """Right after the start's all_reduce, which a tracer that works must have seen."""
        self._guarded(self._prove)()

    def _prove(self) -> None:
        if self._tracer.has_seen("all_reduce"):
            return
        if self._group.on_gpu:
            raise RuntimeError("torch's flight recorder does not show the start's all_reduce")
        self._tracer.go_by_stacks()
        faults.report("flight recorder", _FROM_STACKS)

    def begin_cell(self) -> None:
        self._tracer.begin_cell()

    def trace(self, closely: bool) -> messages.Trace:
        if self._is_trusted:
            try:
                trace, self._failures = self._tracer.trace(closely), 0
                return trace
            except Exception as error:
                self._failures += 1  # a side thread can catch torch in the middle of a change, once
                if self._failures > 1 or threading.current_thread() is threading.main_thread():
                    faults.report(_PART, _BLIND, error)
        return self._blind_trace()

    def _blind_trace(self) -> messages.Trace:
        now, place = time.monotonic(), [(id(frame), frame.f_lasti) for frame in frames.main_stack()]
        if place != self._place or now - self._looked > 1.5 or not self._may_wait():
            self._moved = now
        self._place, self._looked = place, now
        trace = messages.Trace([messages.GroupTrace("unknown", enqueued=None)], still=now - self._moved)
        trace.place, trace.intact, trace.cuda_error = frames.place(), self._group.intact, self._group.cuda_error()
        if trace.still:
            trace.peer_wait = messages.PeerWait("a call of torch's", None, trace.still)
        return trace

    def _may_wait(self) -> bool:
        if self._group.on_gpu and not self._group.is_aborted:
            with self._group.graphs.lock, contextlib.suppress(RuntimeError):  # a broken context has its own report
                if not (self._group.graphs.is_capturing or torch.cuda.default_stream(self._group.device).query()):
                    return bool(frames.place())
        return frames.is_in_torch()
