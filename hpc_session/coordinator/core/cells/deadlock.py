"""Who waits for whom, and whether that can ever end.

A rank is waiting when its group's oldest pending collective has not changed for a while. That alone is no fault.
A deadlock needs proof: a member finished or died without enqueuing that collective, or enqueued a different one.
On NCCL a collective may also be *queued* behind other work on its GPU. That rank is computing, and not waiting yet.
A rank has not finished for good while one of its background threads may yet join the collective.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from hpc_session.protocol.traces import UNSEEN, GroupTrace, Op, PeerWait, Trace
from hpc_session.util.wording import name_ranks, ranks_do

WAITING_AFTER = 2.0
STILL = 0.25  # aborting gloo in mid-transfer strands ranks, so they must have stood still this long
LONGEST_TRANSFER = 10.0  # after this, a collective that all have started is no longer trusted to finish


@dataclass
class Wait:
    ranks: list[int]
    op: Op
    place: str
    seconds: float
    absent: list[int] = field(default_factory=list)  # still running, and not there yet
    finished: list[int] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)
    different: dict[Op, list[int]] = field(default_factory=dict)
    queued: bool = False
    mixes_devices: bool = False
    in_background: bool = False
    called: Op | None = None  # the name of an unseen `op`, where another member's differs

    @property
    def is_deadlock(self) -> bool:
        return bool(self.finished or self.dead or self.different)

    @property
    def where(self) -> str:
        return f"{_name(self.called or self.op, self.different)}{f' at {self.place}' if self.place else ''}"


def find_waits(
    traces: Mapping[int, Trace], world_size: int, done: Set[int], dead: Set[int], after: float = WAITING_AFTER
) -> list[Wait]:
    """`done` are the live ranks that run no cell any more. A rank without a trace is taken to be at work."""
    groups = _by_name(traces)
    waits: dict[object, Wait] = {}
    for rank, trace in sorted(traces.items()):
        if rank in dead:
            continue
        for group in groups[rank].values():
            if group.pending and group.pending_for >= after:
                called = group.called[-1] if group.called else group.pending
                key: object = (group.name, group.members, called, trace.place, group.queued, group.in_background)
                if key not in waits:
                    waits[key] = Wait([], group.pending, trace.place, group.pending_for, queued=group.queued)
                    gone = {other for other in done if not _may_join(traces.get(other), group)}
                    _judge(waits[key], group, group.members or range(world_size), groups, gone, dead)
                    if group.gpu_side:
                        _judge_sides(waits[key], groups[rank][group.gpu_side], groups)
                waits[key].ranks.append(rank)
                waits[key].in_background = group.in_background
                waits[key].seconds = min(waits[key].seconds, group.pending_for)
        if (peer := trace.peer_wait) and peer.pending_for >= after:
            wait = Wait([], Op(0, peer.name), trace.place, peer.pending_for, queued=peer.queued)
            if peer.group in groups[rank]:
                _judge_unmatched(wait, _unmatched_peers(rank, groups[rank][peer.group], groups), done, dead)
            else:
                gone = {other for other in done if not _may_join(traces.get(other), GroupTrace(""))}
                _judge_peer(wait, peer, set(range(world_size)) - {rank}, gone, dead)
            key = (peer.name, trace.place, peer.queued, *map(tuple, (wait.absent, wait.finished, wait.dead)))
            waits.setdefault(key, wait).ranks.append(rank)
    return [wait for wait in waits.values() if wait.is_deadlock or not wait.in_background]


def _may_join(trace: Trace | None, call: GroupTrace) -> bool:
    """Whether a thread of that rank may yet make this call. Any thread may answer a thread."""
    return trace is not None and (trace.threads == "communicating" or (trace.threads == "busy" and call.in_background))


def is_draining(traces: Mapping[int, Trace], world_size: int, dead: Set[int]) -> bool:
    """Whether GPUs are getting through work that every member has enqueued. An abort would spoil that."""
    waits = find_waits(traces, world_size, set(range(world_size)), dead, after=0)
    # What is behind a deadlock can't finish either, and an unseen one may have any of the work behind it.
    if any(wait.is_deadlock and (not wait.queued or wait.op.name == UNSEEN) for wait in waits):
        return False
    return any(not wait.is_deadlock and (wait.queued or wait.seconds < LONGEST_TRANSFER) for wait in waits)


def unseen(waits: Iterable[Wait]) -> list[Wait]:
    """Of ranks whose CUDA doesn't answer. They may be computing, but hardly for as long as a stall takes."""
    return [wait for wait in waits if wait.op.name == UNSEEN]


def has_queued_work(trace: Trace) -> bool:
    return any(group.queued for group in trace.groups or []) or bool(trace.peer_wait and trace.peer_wait.queued)


def _by_name(traces: Mapping[int, Trace]) -> dict[int, dict[str, GroupTrace]]:
    return {rank: {group.name: group for group in trace.groups or []} for rank, trace in traces.items()}


def _judge(
    wait: Wait,
    own: GroupTrace,
    members: Sequence[int],
    groups: Mapping[int, Mapping[str, GroupTrace]],
    done: Set[int],
    dead: Set[int],
) -> None:
    mine = next((op for op in own.called if op.number == wait.op.number), wait.op)
    for member in members:
        theirs = groups.get(member, {}).get(own.name)
        if member in dead:
            wait.dead.append(member)
        elif own.enqueued is None or not groups.get(member) or (theirs and theirs.enqueued is None):
            wait.absent += [] if theirs and theirs.pending else [member]
        elif theirs is None or (theirs.enqueued or 0) < wait.op.number:
            (wait.finished if member in done else wait.absent).append(member)
        else:
            known = (*theirs.called, theirs.pending, *theirs.recent)
            op = next((op for op in known if op and op.number == wait.op.number), mine)
            if op != mine and UNSEEN not in (op.name, mine.name):
                wait.different.setdefault(op, []).append(member)
                wait.called = mine
            elif theirs.queued and theirs.pending and theirs.pending.number <= op.number:
                wait.absent.append(member)


def _judge_sides(wait: Wait, own: GroupTrace, groups: Mapping[int, Mapping[str, GroupTrace]]) -> None:
    """A member that went on to the group's next NCCL collective has left out this one on the CPU."""
    for member in wait.absent + wait.finished:
        theirs = groups.get(member, {}).get(own.name)
        if theirs and theirs.pending and own.enqueued is not None and theirs.pending.number > own.enqueued:
            wait.different.setdefault(theirs.pending, []).append(member)
            wait.mixes_devices = True


def _unmatched_peers(rank: int, own: GroupTrace, groups: Mapping[int, Mapping[str, GroupTrace]]) -> dict[int, str]:
    """Those that have not posted the other half of one of this rank's calls, and that call's name."""
    found = {}
    for peer in {*own.sent, *own.received}:
        theirs = groups.get(peer, {}).get(own.name) or GroupTrace(own.name)
        if own.received.get(peer, 0) > theirs.sent.get(rank, 0):
            found[peer] = "recv"
        elif own.sent.get(peer, 0) > theirs.received.get(rank, 0):
            found[peer] = "send"
    return found


def _judge_unmatched(wait: Wait, peers: Iterable[int], done: Set[int], dead: Set[int]) -> None:
    for peer in sorted(peers):
        (wait.dead if peer in dead else wait.finished if peer in done else wait.absent).append(peer)


def _judge_peer(wait: Wait, peer: PeerWait, others: Set[int], done: Set[int], dead: Set[int]) -> None:
    candidates = others if peer.peer is None else {peer.peer}
    if peer.members:
        wait.dead, wait.finished = sorted(dead & set(peer.members)), sorted(done & set(peer.members))
    elif candidates <= dead or (peer.blocking and candidates <= done | dead):
        wait.dead, wait.finished = sorted(candidates & dead), sorted(candidates & done)
    elif peer.peer is not None:
        wait.absent = [peer.peer]


def _name(op: Op, others: Mapping[Op, object]) -> str:
    same_name = any(other.name == op.name and other != op for other in others)
    return f"{op.name} of {op.size} elements" if same_name else op.name


def describe(waits: Sequence[Wait]) -> str:
    """Such as "ranks 0, 1, 3 wait in all_reduce at line 7; rank 2 finished the cell without it"."""
    parts, waiting = [], {rank for wait in waits[:4] for rank in wait.ranks}
    for wait in waits[:4]:
        whom = f" for {name_ranks(wait.absent)}" if wait.absent and not wait.is_deadlock else ""
        parts.append(f"{ranks_do(wait.ranks, 'waits', 'wait')}{whom} in {wait.where}")
        if wait.finished:
            parts.append(f"{name_ranks(wait.finished)} finished the cell without it")
        if wait.dead:
            parts.append(f"{name_ranks(wait.dead)} died")
        for op, ranks in wait.different.items():
            if not waiting.issuperset(ranks):
                parts.append(f"{name_ranks(ranks)} called {_name(op, {wait.op: None})} instead")
    return "; ".join(parts)


def has_mispaired(traces: Mapping[int, Trace]) -> bool:
    """Whether a collective has completed although the members had called different ones. Its result is garbage."""
    calls, completed = defaultdict(set), set()
    for trace in traces.values():
        for group in trace.groups or []:
            for op in group.recent:
                calls[group.name, op.number].add(op)
                if not group.pending or op.number < group.pending.number:
                    completed.add((group.name, op.number))
    return any(len(calls[call]) > 1 for call in completed)


def out_of_step(traces: Mapping[int, Trace]) -> str:
    """For ranks that have all finished: how their collectives differ, or nothing. Pending work alone is fine."""
    first, *others = [trace.groups or [] for trace in traces.values()] or [[]]
    if all(groups == first for groups in others) and not any(group.sent or group.received for group in first):
        return ""
    counts: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    calls: dict[tuple[str, int], dict[Op, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, trace in sorted(traces.items()):
        for group in trace.groups or []:
            if group.enqueued is not None and group.exact:
                counts[group.name][group.enqueued].append(rank)
            for op in group.recent:
                calls[group.name, op.number][op].append(rank)
    for ops in calls.values():
        if len(ops) > 1:
            return "; ".join(f"{name_ranks(ranks)} called {_name(op, ops)}" for op, ranks in ops.items())
    groups = _by_name(traces)
    for name, by_count in counts.items():
        most, least = max(by_count), min(by_count)
        latest = groups[by_count[most][0]][name]
        if not all(_may_join(traces[rank], latest) for count in by_count if count < most for rank in by_count[count]):
            extra = next(iter(calls.get((name, least + 1), ())), None)
            what = extra.name if extra else "new_group" if name == "new_group" else "a collective"
            ahead, behind = name_ranks(by_count[most]), name_ranks(by_count[least])
            return f"{ahead} called {what}; {behind} finished the cell without it"
    for rank, own in groups.items():
        for group in own.values():
            for peer, name in _unmatched_peers(rank, group, groups).items():
                if groups.get(peer):
                    return f"rank {rank} called {name}; rank {peer} finished the cell without it"
    return ""
