"""`profile`: asks the ranks where their time goes, and joins their traces into one."""

import gzip
import json
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hpc_session.client import frontend, link, registry
from hpc_session.client.attachment import Attachment, CellRequest, NeverStarted
from hpc_session.errors import CellError, HpcSessionError, Interrupted
from hpc_session.protocol import cell_link, client_link, rank_link
from hpc_session.protocol.timeouts import LONGEST_PROFILE, LONGEST_TRACE, MOST_TRACED_STEPS
from hpc_session.snapshot import Snapshot
from hpc_session.storage.records import Record
from hpc_session.util.units import format_bytes, format_duration, parse_duration
from hpc_session.util.wording import name_ranks
from hpc_session.views import profile

T = TypeVar("T")
SECONDS = 5
_FOR_A_STEP, _TO_END, _TO_EXPORT = 30, 60, 300  # seconds
_IDS_PER_RANK = 100


def sample(record: Record, seconds: object, trace: Path | None) -> None:
    """Profiles the cell that is running."""
    duration = _duration(seconds)
    require_writable(trace)
    snapshot = registry.snapshot(record)
    if not (ranks := [rank.rank for rank in snapshot.ranks if rank.activity in ("running", "waiting")]):
        raise HpcSessionError(
            "No cell is running, so there is nothing to sample. Begin a cell with `%%ddp --profile`, or run one with "
            "`%%ddp --background` first.",
            "no_cell",
        )
    if not (ranks := list(_ask(record, rank_link.BeginProfile(bool(trace)), ranks, type(None)))):
        raise HpcSessionError("No rank could be profiled. Try again.", "no_answer")
    line, end = frontend.StatusLine(), time.monotonic() + duration
    try:
        while (left := end - time.monotonic()) > 0 and registry.snapshot(record).cell == snapshot.cell:
            line.draw(f"Sampling for {left:.0f} s more")
            time.sleep(min(left, 0.5))
    except KeyboardInterrupt:
        frontend.say("Sampling was cut short. The cell goes on.", "stderr")
    finally:
        line.erase()
    report(record, ranks, trace)


def _duration(seconds: object) -> float:
    try:
        duration = float(text) if (text := str(seconds)).replace(".", "", 1).isdecimal() else parse_duration(text)
    except ValueError:
        duration = 0
    if not 0 < duration <= LONGEST_PROFILE:
        raise HpcSessionError(
            f"--seconds {seconds!s:.100}: expected a number of seconds, up to {LONGEST_PROFILE}.", "usage"
        )
    return duration


def require_writable(trace: Path | None) -> None:
    """Before the time is spent."""
    if trace and (not trace.name.endswith((".json", ".json.gz")) or trace.is_dir() or not trace.parent.is_dir()):
        raise HpcSessionError(f"--trace {trace}: name a .json or .json.gz file, in a folder that exists.", "usage")


def report(record: Record, ranks: list[int] | None, trace: Path | None) -> None:
    snapshot = registry.snapshot(record)
    profiles = _ask(record, rank_link.EndProfile(), ranks, rank_link.Profile, _TO_END)
    latest = max((each.cell for each in profiles.values()), default=0)
    if not (profiles := {rank: each for rank, each in profiles.items() if each.cell == latest > 0}):
        raise HpcSessionError("No rank has a profile to give. `%hpc_ddp status` shows how they are.", "no_cell")
    summary = profile.summarize(profiles, snapshot)
    frontend.publish({"text/plain": profile.plain(summary), "text/html": profile.render(summary)})
    if trace:
        _write_trace(record, profiles, snapshot, trace)


def _ask(
    record: Record, question: rank_link.Question, ranks: list[int] | None, kind: type[T], seconds: float = 10
) -> dict[int, T]:
    answers = link.ask(record, client_link.Ask(question, ranks, seconds), client_link.Answers, seconds + 10)
    for why in dict.fromkeys(answers.missing.values()):
        absent = name_ranks(rank for rank, reason in answers.missing.items() if reason == why)
        frontend.say(f"The profile lacks {absent}: {why[1]}.", "stderr")
    return {rank: msgspec.convert(value, kind) for rank, value in sorted(answers.values.items())}


def _write_trace(record: Record, profiles: dict[int, rank_link.Profile], snapshot: Snapshot, path: Path) -> None:
    deadline = time.monotonic() + _FOR_A_STEP
    while (
        pending := [rank for rank, each in profiles.items() if each.trace == "pending"]
    ) and time.monotonic() < deadline:
        time.sleep(0.2)
        profiles |= _ask(record, rank_link.EndProfile(), pending, rank_link.Profile, _TO_END)
    ranks = [rank for rank, each in profiles.items() if each.trace in ("ready", "shortened")]
    if lacking := sorted(profiles.keys() - ranks):
        why = profiles[lacking[0]].problem or "no step came at which it could end"
        problem = f"There is no trace of {name_ranks(lacking)}: {why}. `%%ddp --profile --trace FILE` traces any cell."
        if not ranks:
            raise HpcSessionError(problem, "failed")
        frontend.say(problem, "stderr")
    hosts = {rank: snapshot.ranks[rank].host for rank in ranks}
    leaders = sorted({host: rank for rank, host in reversed(hosts.items())}.values())
    offsets = (
        _ask(record, rank_link.CompareClocks(leaders, secrets.token_hex(8)), leaders, int, 30) if leaders[1:] else {}
    )
    ahead = {hosts[rank]: nanoseconds for rank, nanoseconds in offsets.items()}
    origin, separator = None, ""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
            for rank in ranks:
                own = _fetch(record, rank)
                base = own.get("baseTimeNanoseconds", 0)
                origin = base if origin is None else origin
                shift = (base - origin - ahead.get(hosts[rank], 0)) / 1000
                for event in relabelled(own["traceEvents"], rank, hosts[rank], shift):
                    file.write(separator + json.dumps(event))
                    separator = ",\n"
            file.write("\n]}\n")
    except OSError as error:
        raise HpcSessionError(f"Cannot write {path}: {error.strerror}. Choose another file.", "file") from None
    is_shortened = any(each.trace == "shortened" for each in profiles.values())
    part = f" It ends after {MOST_TRACED_STEPS} steps or {format_duration(LONGEST_TRACE)}." if is_shortened else ""
    size = format_bytes(written) if (written := path.stat().st_size) >> 20 else "under 1 MiB"
    frontend.say(f"Wrote {path} ({size}), a trace of {name_ranks(ranks)}.{part} Open it at https://ui.perfetto.dev.")


def _fetch(record: Record, rank: int) -> Any:
    data = bytearray()
    while (part := _ask(record, rank_link.ReadTrace(len(data)), [rank], bytes, _TO_EXPORT).get(rank)) != b"":
        if part is None:
            raise HpcSessionError(
                f"The trace of rank {rank} could not be fetched, so the file is incomplete. Try again.", "no_answer"
            )
        data += part
    return json.loads(gzip.decompress(data).decode(errors="replace"), strict=False)


def relabelled(events: list[dict[str, Any]], rank: int, host: str, shift: float) -> Iterator[dict[str, Any]]:
    """One rank's events, moved by `shift` microseconds, with ids that no other rank's have."""
    pids: dict[object, int] = {}
    labels = {e["pid"]: e["args"]["labels"] for e in events if e.get("name") == "process_labels"}
    for event in events:
        if event.get("name") in ("process_name", "process_labels", "process_sort_index") or not isinstance(
            event.get("pid"), int
        ):
            continue  # besides these, the profiler's notes on itself
        if event["ph"] != "M" and event["pid"] not in pids:
            pid = pids[event["pid"]] = (rank + 1) * _IDS_PER_RANK + len(pids)
            name = f"rank {rank} ({host}) {labels.get(event['pid'], '')}".strip()
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
    threads: dict[tuple[object, object], int] = {}
    for event in events:
        if event.get("pid") in pids and not str(event.get("name")).startswith("process_"):
            # Perfetto knows a thread by its id alone, and hosts and GPUs reuse theirs.
            tid = threads.setdefault((event["pid"], event.get("tid")), (rank + 1) * 100_000 + len(threads))
            changed = {"pid": pids[event["pid"]], "tid": tid, "ts": round(event.get("ts", 0) + shift, 3)}
            yield event | changed | ({"id": (rank << 40) + event["id"]} if isinstance(event.get("id"), int) else {})


def run_profiled(session: Attachment, order: CellRequest, trace: Path | None) -> None:
    """The profile also follows a cell that was stopped, or has failed."""
    assert isinstance(order.work, cell_link.Code)
    require_writable(trace)
    order.work.profile = "with trace" if trace else "on"
    try:
        session.run(order)
    except (CellError, Interrupted) as error:
        if not isinstance(error, NeverStarted):
            try:
                report(session.record, order.ranks, trace)
            except HpcSessionError as problem:  # the cell's own error matters more
                frontend.say(str(problem), "stderr")
        raise
    report(session.record, order.ranks, trace)
