"""Says where a rank stands in its collectives, without ever waiting for the GPU.

The control thread is probed once or more a second while a cell runs, so a trace comes in two depths.

- A *quick look* reads only counters: how many collectives each group has begun and completed. While they move, all is
  well, and the trace says no more. `still` is the time since they last moved.
- A *close look* follows after a second of stillness, and at the end of a cell. It reads the recorder's entries,
  and gives for each group how many collectives were enqueued, the oldest that is pending, and the latest few.
  One that has found all work over holds until the rank communicates again.

The coordinator compares these among ranks, so counts must mean the same on all. Where they might not, `enqueued` is
None: a missed alarm is better than a false one. What the recorder lacks is traced as if it were one more group: the
making of groups, and replays of CUDA graphs. On gloo, sends and receives show only in the main thread's stack.

While CUDA doesn't answer, a trace is made of the host's counts alone. It can prove a deadlock, but
doesn't know which of its collectives are over.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from hpc_session.engine import frames, switches, user_threads
from hpc_session.engine.compat import groups as all_groups
from hpc_session.engine.compat import recovery, require
from hpc_session.engine.compat.groups import KnownGroup
from hpc_session.engine.groups import gloo_sockets, group_memory
from hpc_session.engine.groups.group import Group
from hpc_session.engine.groups.point_to_point import Peers
from hpc_session.engine.groups.tracing import flight_recorder
from hpc_session.engine.groups.tracing.flight_reader import FlightReader
from hpc_session.engine.groups.tracing.flight_recorder import GroupCounters
from hpc_session.engine.groups.tracing.from_stacks import Unrecorded
from hpc_session.engine.groups.tracing.hook_recorder import HookRecorder
from hpc_session.protocol import traces
from hpc_session.util import versions

LOOK_CLOSER_AFTER = 1.0
_REREAD_AFTER = 0.5  # the dump is long, and its counters show nearly every change
_TORCH = versions.release(torch.__version__)
USES_HOOKS = _TORCH >= (2, 15) and hasattr(dist.ProcessGroup, "register_pre_hook")
_CAPTURING = GroupCounters(None, False, None)  # a query would spoil the capture
_RECORDS_GLOO = _TORCH >= (2, 8)


def _recorder(device: torch.device, is_aborted: Callable[[], bool]) -> HookRecorder | FlightReader:
    if USES_HOOKS:
        return HookRecorder(device, is_aborted)
    return FlightReader(["gloo"] * _RECORDS_GLOO + ["nccl"] * (device.type == "cuda"))


def prove() -> None:
    recorder, peers = _recorder(torch.device("cpu"), bool), Peers()
    peers.watch()
    recorder.forget()
    recorder.watch(group := dist.new_group(backend="gloo"))
    dist.all_reduce(torch.ones(3), group=group)
    recorder.counters()
    summary = recorder.summarize(all_groups.known()).get(f"{group.group_name} gloo")
    is_seen = summary and summary.recent == [traces.Op(1, "all_reduce", 3)]
    require(is_seen or not _RECORDS_GLOO, "an all_reduce was not recorded")


class Tracer:
    def __init__(self, group: Group, cache: group_memory.Cache) -> None:
        self.group, self._cache = group, cache
        self._recorder = _recorder(group.device, lambda: group.is_aborted)
        self._lock = threading.Lock()
        self._progress: tuple[object, int | None] = None, None
        self._progressed = self._read_when = time.monotonic()
        self._traffic = gloo_sockets.Traffic()
        self._read_at: object = None
        self._summaries: dict[str, flight_recorder.GroupSummary] = {}  # this and the next two go by the group's key
        self._counted: dict[str, tuple[int, int]] = {}  # collectives, and the sequence number then
        self._incomparable: set[str] = set()
        self._destroyed: dict[str, traces.GroupTrace] = {}  # in this cell
        self._peers = group.peers
        self._unrecorded = None if _RECORDS_GLOO else Unrecorded(self._peers)
        self._at_rest: tuple[object, traces.Trace] | None = None  # a close look, and the calls before it
        self._began: dict[flight_recorder.Pending, float] = {}  # by the monotonic clock

    def has_seen(self, name: str) -> bool:
        """Whether a recent collective had this name. Stacks show no past, so there any collective counts."""
        groups = self.trace(closely=True).groups or []
        if self._unrecorded and not self.group.on_gpu:
            return any(group.enqueued for group in groups)
        return any(op.name == name for group in groups for op in group.recent)

    def go_by_stacks(self) -> None:
        self._unrecorded = Unrecorded(self._peers)

    def watch(self, group: Any) -> None:
        self._recorder.watch(group)

    def begin_cell(self) -> None:
        self._destroyed = {}

    def remember(self) -> None:
        """A rank that has destroyed a group must not seem to have skipped its last collective."""
        traces = [self._outline(group) for group in all_groups.known()]
        self._destroyed = self._destroyed | {trace.name: trace for trace in traces}

    def forget(self) -> None:
        """A new default group reuses the old groups' names."""
        with self._lock:
            self._read_at, self._summaries, self._counted, self._incomparable = None, {}, {}, set()
            self._at_rest = None
            self._peers.forget()
            self.group.graphs.replays.clear()
            self._recorder.forget()

    def trace(self, closely: bool) -> traces.Trace:
        with self._lock, self.group.graphs.lock:
            now, groups = time.monotonic(), all_groups.known()
            calls = self._calls(groups) if closely or self._at_rest or self._is_still(now) else None
            if calls and self._at_rest and self._at_rest[0] == calls and not self.group.cuda_error():
                trace = replace(self._at_rest[1], still=now - self._progressed)
                trace.place = frames.place() if self.group.in_cell else ""
            else:
                trace = self._look(closely, groups, now)
                self._at_rest = (calls, replace(trace)) if _is_at_rest(trace) else None
            if self.group.on_gpu and not trace.cuda_error:
                self._add_gpu_facts(trace)
            return trace

    def _is_still(self, now: float) -> bool:
        return now - self._progressed >= LOOK_CLOSER_AFTER

    def _calls(self, groups: list[KnownGroup]) -> object:
        """Changes with every call that communicates. None where counters alone can't tell."""
        group, creation = self.group, self.group.creation
        if self._unrecorded or self._destroyed or not group.intact or creation.underway:
            return None
        if group.graphs.replays or group.graphs.is_capturing or user_threads.activity() != "none":
            return None
        if threading.current_thread() is not threading.main_thread() and frames.is_in_torch():  # a call may be new
            return None
        return groups, self._peers.calls, creation.made, creation.made_privately

    def _look(self, closely: bool, groups: list[KnownGroup], now: float) -> traces.Trace:
        if error := self.group.cuda_error():  # nothing more can be asked of CUDA
            return traces.Trace([], place=frames.place(), intact=self.group.intact, cuda_error=error)
        counters = _CAPTURING if self.group.graphs.is_capturing else self._recorder.counters()
        trace = traces.Trace(still=self._stillness(groups, counters, now), place=frames.place())
        trace.intact, trace.in_collective = self.group.intact, counters.in_collective
        if self._unrecorded:
            self._unrecorded.look()
            trace.in_collective |= self._unrecorded.is_blocked and not self.group.on_gpu
        if (closely or trace.still >= LOOK_CLOSER_AFTER) and not self.group.graphs.is_capturing:
            self._look_closer(trace, groups, counters, now)
        return trace

    def trace_without_cuda(self, seconds: float) -> traces.Trace:
        """CUDA has not answered for so long. This takes no lock, since the thread that asked it holds ours."""
        trace = traces.Trace([], still=seconds, place=frames.place(), intact=self.group.intact, unfinished=True)
        found = []
        for group in all_groups.known():
            found.append(result := self._counts(group))
            if group.backend == "nccl" and result.enqueued and not self.group.is_nccl_aborted:
                result.pending, result.pending_for = traces.Op(result.enqueued, traces.UNSEEN), seconds
                result.called = self._recorder.recent(group)
                result.queued = True  # or it may be: the GPU can be busy with anything before it
            if result.sent or result.received:
                trace.peer_wait = traces.PeerWait(traces.UNSEEN, None, seconds, group=result.name, queued=True)
        trace.groups = found + self._creations(time.monotonic())
        return trace

    def _look_closer(self, trace: traces.Trace, groups: list[KnownGroup], counters: GroupCounters, now: float) -> None:
        for replays in self.group.graphs.replays.values():
            replays.drop_finished()
        before = self._pending() if now - self._read_when < LOOK_CLOSER_AFTER else set()
        self._read(groups, counters, now)
        if before - self._pending():  # NCCL's counters lag behind its entries
            self._progressed, trace.still = now, 0
        trace.threads = user_threads.activity()
        trace.groups = [self._describe(group, trace) for group in groups]
        self._note_blocked_side(groups, trace.groups)
        live = {group.name for group in trace.groups}
        trace.groups += [group for name, group in self._destroyed.items() if name not in live]
        trace.groups += self._replays(groups, trace) + self._creations(now)
        trace.peer_wait = trace.peer_wait or self._gloo_peer_wait(trace)

    def _stillness(self, groups: list[KnownGroup], counters: GroupCounters, now: float) -> float:
        progress = (
            [group.sequence for group in groups if group.backend == "gloo"],
            counters.progress,
            [replays.finished for replays in self.group.graphs.replays.values()],
        )
        # Bytes tell a long transfer from a stuck one. They cost more to read, so only when all else is still.
        unchanged = self._progress[0] == progress
        moved = self._progress[1] if unchanged else None
        if unchanged and threading.current_thread() is not threading.main_thread():  # that one is past its transfers
            moved = self._traffic.total(self.group.creation.sockets)
        if not unchanged or self._progress[1] not in (None, moved):
            self._progressed = now
        self._progress = progress, moved
        return now - self._progressed

    def _pending(self) -> set[flight_recorder.Pending]:
        return {op for summary in self._summaries.values() for op in (summary.pending, summary.peer_op) if op}

    def _read(self, groups: list[KnownGroup], counters: GroupCounters, now: float) -> None:
        is_fresh = now - self._read_when < _REREAD_AFTER
        state = groups, counters, self._peers.calls
        if state != self._read_at or (self._pending() and not is_fresh):
            self._read_at, self._read_when, self._summaries = state, now, self._recorder.summarize(groups)

    def _members(self, group: KnownGroup) -> tuple[int, ...] | None:
        return None if len(group.members) == self.group.spec.world_size else group.members

    def _outline(self, group: KnownGroup) -> traces.GroupTrace:
        """What is known without the recorder."""
        result = traces.GroupTrace(f"{self.group.turn}/{group.key}", self._members(group), group.sequence, exact=False)
        if group.backend == "nccl":
            result.sent = _by_global_rank(self._peers.sent.get(group.name), group)
            result.received = _by_global_rank(self._peers.received.get(group.name), group)
        return result

    def _counts(self, group: KnownGroup) -> traces.GroupTrace:
        """Where the recorder has not shown a group's latest calls, its sequence number still bounds their count."""
        result, (collectives, sequence) = self._outline(group), self._counted.get(group.key, (0, 0))
        result.enqueued = None if group.key in self._incomparable else collectives + group.sequence - sequence
        result.exact = group.sequence == sequence
        return result

    def _describe(self, group: KnownGroup, trace: traces.Trace) -> traces.GroupTrace:
        summary = self._summaries.get(group.key, flight_recorder.GroupSummary(comparable=False))
        if self._unrecorded and group.backend == "gloo":
            summary = self._unrecorded.summarize(group)
        if summary.enqueued is not None:
            self._counted[group.key] = summary.enqueued, group.sequence
        if not summary.comparable:
            self._incomparable.add(group.key)
        result = self._counts(group)
        result.recent = [] if result.enqueued is None else summary.recent
        result.in_background = trace.threads != "none" and summary.thread in user_threads.identities()
        collectives, sequence = self._counted.get(group.key, (0, 0))
        if group.backend == "gloo":
            trace.peer_ops += sequence - collectives
        elif self.group.is_nccl_aborted:
            return result
        else:
            trace.unfinished |= bool(summary.pending or summary.peer_op)
        if pending := summary.pending:
            result.pending, result.queued = pending.op, pending.queued
            result.pending_for = self._age(pending, trace.still)
        if (pending := summary.peer_op) and (trace.peer_wait is None or trace.peer_wait.queued):
            waited = self._age(pending, trace.still)
            trace.peer_wait = traces.PeerWait(pending.op.name, None, waited, group=result.name, queued=pending.queued)
        return result

    def _age(self, pending: flight_recorder.Pending, still: float) -> float:
        """The recorder goes by the time of day, which can step. So its time is read only at first sight."""
        now = time.monotonic()
        if pending not in self._began:
            self._began = {op: at for op, at in self._began.items() if op in self._pending()}
            self._began[pending] = now - max(0, time.time() - pending.since)
        return min(still, now - self._began[pending])

    def _note_blocked_side(self, groups: list[KnownGroup], traces: list[traces.GroupTrace]) -> None:
        by_side = {(group.name, group.backend): trace for group, trace in zip(groups, traces, strict=True)}
        pending = [side for side, trace in by_side.items() if trace.pending]
        if len(pending) == 1 and pending[0][1] == "gloo" and (other := by_side.get((pending[0][0], "nccl"))):
            is_blocked = frames.main_stack()[-1].f_code.co_name == "wait_for_work"
            by_side[pending[0]].gpu_side = other.name if is_blocked else None

    def _replays(self, groups: list[KnownGroup], trace: traces.Trace) -> list[traces.GroupTrace]:
        """Replays are traced like one more group's collectives. A graph also computes, so they count as queued."""
        found = []
        for group in groups:
            if group.backend == "nccl" and (replays := self.group.graphs.replays.get(group.name)):
                found.append(traces.GroupTrace(f"{group.key} graphs", self._members(group), replays.launched))
                if replays.unfinished and not self.group.is_nccl_aborted:
                    found[-1].pending = traces.Op(replays.finished + 1, "the replay of a CUDA graph")
                    found[-1].pending_for, found[-1].queued, trace.unfinished = trace.still, True, True
        return found

    def _creations(self, now: float) -> list[traces.GroupTrace]:
        """Every rank must call new_group, so those calls are traced like one more group's collectives."""
        creation = self.group.creation
        common = traces.GroupTrace("new_group", enqueued=self.group.turn * 10**6 + creation.made)
        private = {name: traces.GroupTrace(f"new_group {name}", enqueued=1) for name in creation.made_privately}
        if underway := creation.underway:
            result = private.get(underway.private_name or "", common)
            result.members, result.pending_for = underway.members, now - underway.since
            result.pending = traces.Op(result.enqueued or 0, "new_group" if underway.members else "init_process_group")
        return [common, *private.values()]

    def _add_gpu_facts(self, trace: traces.Trace) -> None:
        if not self.group.is_aborted:
            has_failed = any(summary.failed for summary in self._summaries.values())
            trace.failure = (recovery.failure() if switches.is_on("recovery") else None) or (
                "network" if has_failed else None
            )
            trace.unfinished |= bool(trace.failure)
        if threading.current_thread() is threading.main_thread():
            self._cache.sample(at_rest=True)
        elif trace.groups is not None and not trace.unfinished:
            self._cache.sample()
        trace.spare_cache = self._cache.spare

    def _gloo_peer_wait(self, trace: traces.Trace) -> traces.PeerWait | None:
        stack = frames.main_stack()
        innermost = stack[-1].f_code.co_name if stack else ""
        if any(group.pending for group in trace.groups or []):
            return None
        if innermost not in ("wait_for_work", "monitored_barrier"):
            is_blocked = self._unrecorded and self._unrecorded.is_blocked  # which proves nothing, but is a wait
            # With DETAIL, each call first waits in a gloo group that the flight recorder doesn't show.
            is_checked = not USES_HOOKS and dist.get_debug_level() == dist.DebugLevel.DETAIL
            is_in_call = any(frame.f_code.co_filename == all_groups.c10d.__file__ for frame in stack)
            is_blocked = is_blocked or (is_checked and is_in_call)
            return traces.PeerWait(innermost, None, trace.still) if is_blocked else None
        if innermost == "monitored_barrier":  # it is made of sends and receives
            members = all_groups.members_of(stack[-1].f_locals.get("group"))
            return traces.PeerWait(innermost, None, trace.still, blocking=True, members=members)
        name, peer = "wait()", None
        if stack[-2].f_code.co_filename == all_groups.c10d.__file__:
            name = stack[-2].f_code.co_name
            with contextlib.suppress(TypeError, ValueError):
                peer = int(stack[-2].f_locals.get({"send": "dst", "recv": "src"}.get(name, ""), ""))
        return traces.PeerWait(name, peer, trace.still, blocking=True)


def _is_at_rest(trace: traces.Trace) -> bool:
    """Whether it was a close look, and found all work over."""
    is_busy = trace.peer_wait or trace.unfinished or trace.cuda_error or trace.threads != "none"
    return trace.groups is not None and not is_busy and not any(group.pending for group in trace.groups)


def _by_global_rank(counts: dict[int, int] | None, group: KnownGroup) -> dict[int, int]:
    return {group.members[peer]: count for peer, count in dict(counts or {}).items() if count}
