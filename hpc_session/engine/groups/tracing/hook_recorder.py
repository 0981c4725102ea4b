"""Records a rank's collectives through the public hooks that groups have since torch 2.15.

The flight recorder of those versions can't serve. It doesn't say whether a GPU has begun a collective, learns of its
end a second late, numbers a group's two backends together, and keeps a call that raised pending for ever.

On a GPU, a call has *begun* once an event before it in the caller's stream has passed, and is *over* once an event
behind it has, or its result is known. No tensor is kept alive, except by the latest call that runs beside that stream.
"""

import bisect
import functools
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine import frames, switches
from hpc_session.engine.compat import gil, groups, tracing
from hpc_session.engine.compat.groups import KnownGroup
from hpc_session.engine.groups.tracing.flight_recorder import RECENT, SAME_SIZE, GroupCounters, GroupSummary, Pending
from hpc_session.engine.threads import stacks_of
from hpc_session.protocol.traces import Op

_HOOK = 0x485043  # an id that no other hook is likely to have
_MOST_UNFINISHED = 4096  # more than a GPU's queue holds
_NO_COLLECTIVES = ("split", "new_window", "reconfigure", "unknown")
_BATCH = "batch_isend_irecv"
_PEER_CALLS = ("send", "recv", _BATCH)
_SPELLINGS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_FAULTS = (AttributeError, TypeError, LookupError)  # a RuntimeError is CUDA's, and the call would raise it too


@dataclass(slots=True)
class _Call:
    name: str
    size: int | None
    since: float
    thread: int
    caller: tuple[int, int] | None  # the frame's id and instruction; none on autograd's threads
    before: Any = None  # the event
    number: int = 0
    is_over: Callable[[], bool] = bool


class _Side:
    """One backend's side of a group."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.collectives = self.issued = 0  # the second counts sends and receives too
        self.recent: deque[Op] = deque(maxlen=RECENT)
        self.thread = 0  # the one that made the latest call
        self.unfinished: dict[int, _Call] = {}  # by their place among those issued
        self.latest: tuple[_Call, Any] | None = None  # with its work
        self.entering: _Call | None = None  # it may be connecting, or have raised

    def add(self, call: _Call) -> None:
        self.collectives += call.name not in _PEER_CALLS
        self.issued, self.thread, call.number = self.issued + 1, call.thread, self.collectives
        self.unfinished[self.issued] = call
        self.unfinished.pop(self.issued - _MOST_UNFINISHED, None)
        if call.name not in _PEER_CALLS:
            self.recent.append(Op(call.number, call.name, call.size))

    def drop_finished(self) -> None:
        calls = list(self.unfinished.items())
        if not self.on_gpu:
            over = [place for place, call in calls if call.is_over()]
        elif calls and self._is_over(calls[-1][1]):
            over = [place for place, _ in calls]
        else:  # a communicator works in order
            count = bisect.bisect_left(calls[:-1], True, key=lambda item: not self._is_over(item[1]))
            over = [place for place, _ in calls[:count]]
        for place in over:
            self.unfinished.pop(place, None)
        if not self.unfinished:
            self.latest = None

    def _is_over(self, call: _Call) -> bool:
        """torch looks for results once a second. Asking the work holds Python's lock, so CUDA must answer first."""
        latest = self.latest
        is_over = latest[1].is_completed if latest and latest[0] is call else call.is_over
        return bool(gil.has_passed(call.before) and is_over())

    def waiting(self) -> list[tuple[_Call, bool]]:
        """The unfinished calls, oldest first, and whether each is only queued. Just the first can have begun."""
        calls = list(self.unfinished.values())
        has_begun = bool(calls) and (not self.on_gpu or gil.has_passed(calls[0].before))
        return [(call, self.on_gpu and not (has_begun and call is calls[0])) for call in calls]


class HookRecorder:
    def __init__(self, device: torch.device, is_aborted: Callable[[], bool]) -> None:
        self._device, self._is_aborted = device, is_aborted
        self._sides: dict[str, _Side] = {}  # by a group's key
        self._calls = 0
        self._batch: list[tuple[_Side, _Call]] | None = None  # while calls are being coalesced
        tracing.around_batches(self._begin_batch, self._end_batch)

    def watch(self, group: Any) -> None:
        sides = {kind: _Side(kind == "nccl") for kind in groups.backends_of(group)}
        self._sides = self._sides | {f"{group.group_name} {kind}": side for kind, side in sides.items()}
        begun: dict[int, tuple[int, _Side, _Call]] = {}  # by thread
        if sides:
            group.register_pre_hook(_HOOK, torch.compiler.disable(functools.partial(self._before, sides, begun)))
            group.register_post_hook(_HOOK, torch.compiler.disable(functools.partial(self._after, begun)))

    def forget(self) -> None:
        self._sides, self._batch = {}, None

    # On the thread that makes the call

    def _before(self, sides: dict[str, _Side], begun: dict[int, tuple[int, _Side, _Call]], args: Any) -> None:
        with switches.guard("tracing", _FAULTS):
            name, tensors = _name(args.name), args.input_tensors or args.output_tensors
            side = sides.get("gloo" if tensors and not tensors[0].is_cuda else "nccl") or sides.get("gloo")
            # gloo's sends and receives end only in their `wait`, so the stack shows those.
            if not side or name in _NO_COLLECTIVES or (name in _PEER_CALLS and not side.on_gpu):
                return
            size = sum(tensor.numel() for tensor in tensors) if name in SAME_SIZE else None
            frame = sys._getframe(1).f_back  # beyond the wrapper that keeps torch.compile out
            call = _Call(name, size, time.time(), threading.get_ident(), frame and (id(frame), frame.f_lasti))
            if side.on_gpu and self._is_aborted():  # torch could let it in while the communicator is being freed
                raise dist.DistBackendError("NCCL communicator was aborted")
            if side.on_gpu:
                with torch.cuda.device(self._device):  # a thread of the user's begins on GPU 0
                    if not torch.cuda.is_current_stream_capturing():
                        call.before = torch.cuda.current_stream().record_event()
            if self._batch is not None and name in _PEER_CALLS:  # all are issued at its end, as one
                call.name, call.caller, self._batch[:] = _BATCH, None, [(side, call)]
            else:
                begun[call.thread] = args.op_id, side, call
            side.entering, self._calls = call, self._calls + 1

    def _after(self, begun: dict[int, tuple[int, _Side, _Call]], args: Any) -> None:
        with switches.guard("tracing", _FAULTS):
            if (found := begun.pop(threading.get_ident(), None)) and found[0] == args.op_id:
                # A barrier of two backends may have gone to either.
                self._issue(*found[1:], args.work, is_in_stream=not args.async_op and found[2].name != "barrier")

    def _begin_batch(self) -> None:
        self._batch = []

    def _end_batch(self, end: Callable[[], Any]) -> Any:
        batch, self._batch = self._batch or [], None
        try:
            work = end()
        finally:
            for side, _ in batch:
                side.entering = None
        for side, call in batch:
            self._issue(side, call, work, is_in_stream=False)
        return work

    def _issue(self, side: _Side, call: _Call, work: Any, is_in_stream: bool) -> None:
        if not side.on_gpu:
            side.drop_finished()  # their works hold their tensors
            call.is_over = work.is_completed if work else lambda: True
        elif call.before and (is_in_stream or not work):
            call.is_over = functools.partial(gil.has_passed, torch.cuda.current_stream(self._device).record_event())
        elif call.before:
            call.is_over, side.latest = work.get_future_result().done, (call, work)
        side.add(call)
        if side.on_gpu and not call.before:  # captured, and so not run yet
            side.unfinished.pop(side.issued, None)
        side.entering, self._calls = None, self._calls + 1

    # On the thread that traces

    def counters(self) -> GroupCounters:
        progress, in_collective = [], False
        for side in self._sides.values():
            side.drop_finished()
            has_begun = any(not is_queued for _, is_queued in side.waiting()[:1])
            progress.append((side.issued - len(side.unfinished), has_begun and side.on_gpu))
            in_collective |= has_begun
        return GroupCounters(progress, in_collective, self._calls)

    def recent(self, group: KnownGroup) -> list[Op]:
        """Its latest collectives, without asking CUDA."""
        return list(side.recent) if (side := self._sides.get(group.key)) else []

    def summarize(self, known: list[KnownGroup]) -> dict[str, GroupSummary]:
        return {group.key: _summarize(side) for group in known if (side := self._sides.get(group.key))}


def _summarize(side: _Side) -> GroupSummary:
    entering, issued = side.entering, side.issued
    summary = GroupSummary(side.collectives, recent=list(side.recent), thread=str(side.thread))
    waiting = [(call, call.number, is_queued) for call, is_queued in side.waiting()]
    if entering and side.on_gpu and _is_still_inside(entering) and side.issued == issued:
        summary.enqueued = side.collectives + (entering.name not in _PEER_CALLS)
        waiting.append((entering, summary.enqueued, bool(waiting)))
    for call, number, is_queued in reversed(waiting):
        pending = Pending(Op(number, call.name, call.size), call.since, is_queued)
        if call.name in _PEER_CALLS:
            summary.peer_op = pending
        else:
            summary.pending, summary.thread = pending, str(call.thread)
    return summary


def _is_still_inside(call: _Call) -> bool:
    """Only the stack tells a call that blocks on the host, to connect, from one that has raised."""
    if call.caller is None:
        return frames.is_in_torch()
    stack = stacks_of([call.thread]).get(call.thread, [])
    return call.thread != threading.get_ident() and call.caller in [(id(frame), frame.f_lasti) for frame in stack]


@functools.cache
def _name(operation: Any) -> str:
    """Such as "all_gather" for ALLGATHER_INTO_TENSOR_COALESCED."""
    name = re.sub(r"(_into)?(_tensor)?(_base|_coalesced)$", "", operation.name.lower())
    return _SPELLINGS.get(name, name)
