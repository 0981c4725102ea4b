"""Reads the entries of torch's flight recorder. Pure, so that NCCL's records can be tested without a GPU.

An entry is made when a call begins, and *retired* once its work is over. On NCCL, with timing on, its state tells
where the work is: "scheduled" behind other kernels, "started" on the GPU, or "completed". Three cases are less plain:

- A call that blocks on the host, to connect, has no events yet, and reads "completed" although it is not retired. So
  does a call that raised. Only the rank's stack tells them apart.
- Work that failed is retired without being "completed", while its kernel spins on.
- The parts of a batch are never retired. The batch's own entry follows them under the same numbers, and speaks for all.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from hpc_session.engine.compat.names import COLLECTIVES
from hpc_session.protocol.traces import Op

Entry = Mapping[str, Any]
Status = Mapping[str, int]
RECENT = 16
SAME_SIZE = ("all_reduce", "broadcast")


class GroupCounters(NamedTuple):
    """What a recorder can say cheaply."""

    progress: object  # changes when a collective begins or ends
    in_collective: bool
    calls: object  # changes when one is enqueued


@dataclass(frozen=True)
class Pending:
    op: Op
    since: float
    queued: bool  # behind other work on the GPU, so not yet waiting for anyone


@dataclass
class GroupSummary:
    """One group's entries."""

    enqueued: int | None = None  # None: it has no collective on record
    comparable: bool = True
    pending: Pending | None = None  # the oldest collective
    peer_op: Pending | None = None  # the oldest send or receive
    recent: list[Op] = field(default_factory=list)
    failed: bool = False
    thread: str = ""  # the one that made the pending collective, or else the latest


def summarize(entries: Sequence[Entry], status: Status | None, on_gpu: bool, in_torch: bool = False) -> GroupSummary:
    """`in_torch`: whether the rank's main thread is inside one of torch's calls."""
    summary = GroupSummary()
    # Some versions count a batch of sends as a collective, on the ranks that take part only.
    summary.comparable = not any(
        _is_peer_op(after) and after["collective_seq_id"] != before["collective_seq_id"]
        for before, after in pairwise(entries)
    )
    if on_gpu:
        entries = list({(entry["collective_seq_id"], entry["p2p_seq_id"]): entry for entry in entries}.values())
        summary.failed = any(entry["retired"] and entry["state"] != "completed" for entry in entries)
    collectives = [entry for entry in entries if not _is_peer_op(entry)]
    if collectives:
        summary.enqueued, summary.thread = collectives[-1]["collective_seq_id"], collectives[-1].get("thread_id", "")
        summary.recent = list({op.number: op for op in map(_op, collectives[-RECENT:])}.values())
    if on_gpu:
        is_behind = bool(status and status["last_enqueued_collective"] != status["last_completed_collective"])
        unfinished = _unfinished_on_gpu(entries, may_hide=in_torch or is_behind)
    else:
        unfinished = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    for entry in reversed(unfinished):
        pending = Pending(_op(entry), entry["time_created_ns"] / 1e9, on_gpu and entry["state"] == "scheduled")
        if _is_peer_op(entry):
            summary.peer_op = pending
        else:
            summary.pending, summary.thread = pending, entry.get("thread_id", "")
    return summary


def is_in_collective(status: Status, on_gpu: bool) -> bool:
    """On NCCL the host runs ahead, so only work that the GPU has started counts."""
    if on_gpu:  # sends have numbers of their own here, so a larger gap means nothing
        return status["last_started_collective"] == status["last_completed_collective"] + 1
    return status["last_enqueued_collective"] > status["last_completed_collective"]


def _unfinished_on_gpu(entries: Sequence[Entry], may_hide: bool) -> list[Entry]:
    """A communicator works in order, so all before its last retired entry is over."""
    start = max((index + 1 for index, entry in enumerate(entries) if entry["retired"]), default=0)
    unretired = entries[start:]
    return [entry for entry in unretired if entry["state"] != "completed" or (may_hide and entry is unretired[-1])]


def _is_peer_op(entry: Entry) -> bool:
    # A batch's own entry is not always marked as one of sends; treating it as such can only miss an alarm.
    return bool(entry.get("is_p2p")) or entry["profiling_name"].endswith(":coalesced")


def _op(entry: Entry) -> Op:
    name = entry["profiling_name"].partition(":")[2].partition(" ")[0]
    name = COLLECTIVES.get(name, name)
    size = sum(map(math.prod, entry["input_sizes"])) if name in SAME_SIZE else None
    return Op(entry["collective_seq_id"], name, size)
