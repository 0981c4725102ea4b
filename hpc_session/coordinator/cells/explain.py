"""The words in which a failed cell is explained."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from hpc_session.coordinator.cells import deadlock
from hpc_session.coordinator.cells.deadlock import Wait
from hpc_session.coordinator.roster import Rank
from hpc_session.protocol import messages
from hpc_session.units import format_bytes, format_duration
from hpc_session.wording import name_ranks, ranks_do, some, span

RENEWED = "The process group is new and in step, and your variables are kept."
REPLACED = "The cell destroyed or replaced the process group, so the session has made a new one."
RESTART = "`%hpc_ddp restart` gives fresh ranks in the same allocation."
NETWORK_REMEDIES = (
    "Try `--interface NAME` with the network that connects the nodes, `--env NCCL_P2P_DISABLE=1` or "
    "`--env NCCL_NVLS_ENABLE=0`; `--env NCCL_DEBUG=INFO` shows NCCL's own log."
)
ABORTED = (
    "Pending NCCL work was aborted: tensors and files written since it began may be corrupt, weights included. "
    "If an optimizer stepped meanwhile, load a checkpoint."
)
DRAINING = "The GPUs are finishing work that was already queued. Press stop again to abort it."
_EVERY_RANK = "Every rank must call the same collectives, in the same order."
_CAUSES = {
    "SIGKILL": " That usually means that the node or the job ran out of memory.",
    "SIGSEGV": " Compiled code crashed.",
    "SIGABRT": " Compiled code gave up.",
}
_GLOO_ABORTS = " gloo does so when ranks pass tensors of different sizes."


def agents_ended(statuses: Mapping[str, str]) -> str:
    return f"the agent on {some(statuses)} ended with status {next(iter(statuses.values()))}"


def short_death(rank: Rank, event: messages.Died) -> str:
    return f"{rank.label} died ({event.cause})"


def broken_context(rank: Rank) -> str:
    return f"the CUDA context of {rank.label} is broken"


def late_cuda_error(rank: Rank, error: str) -> str:
    return (
        f"{rank.label}: {error}, in work that was still queued after its last line. The CUDA context there is broken, "
        "and cannot be used again. Start with `--env CUDA_LAUNCH_BLOCKING=1` to find the line."
    )


def death(rank: Rank, event: messages.Died) -> str:
    output = "".join(f"\n  {line}" for line in event.last_output.splitlines())
    cause = _CAUSES.get(event.cause, "") + (_GLOO_ABORTS if event.cause == "SIGABRT" and not rank.on_nccl else "")
    return f"{short_death(rank, event)}.{cause}{f' Its last output:{output}' if output else ''}"


def errors(finished: Mapping[int, messages.Finished]) -> str:
    """Equal tracebacks are shown once, the earliest first."""
    ranks_by_error = defaultdict(list)
    for rank, event in finished.items():
        ranks_by_error[event.summary, event.error, event.kind].append(rank)
    parts = []
    for index, ((summary, traceback, kind), ranks) in enumerate(list(ranks_by_error.items())[:12]):
        parts.append(f"{name_ranks(ranks)}: {summary or 'the cell did not run to its end'}")
        parts += [traceback] if traceback and index < 3 else []
        parts += ["The CUDA context there is broken, and cannot be used again."] if kind == "fatal" else []
    if len(ranks_by_error) > 12:
        parts.append("Other ranks failed too; `%hpc_ddp logs --rank N` has each traceback.")
    return "\n".join(parts)


def deadlocked(waits: Sequence[Wait]) -> str:
    mixed = " Some passed a tensor on the CPU, and others one on the GPU: is a `.to(device)` missing?"
    return f"{deadlock.describe(waits)}. {_EVERY_RANK}" + (mixed if any(wait.mixes_devices for wait in waits) else "")


def out_of_step(difference: str) -> str:
    return f"{difference}. Results of these collectives may be wrong. {_EVERY_RANK}"


def stall(waits: Sequence[Wait], ranks: Sequence[Rank]) -> str:
    if any(wait.absent for wait in waits):
        return f"No rank can go on: {deadlock.describe(waits)}. {_EVERY_RANK}"
    hosts = some(dict.fromkeys(ranks[rank].host for wait in waits for rank in wait.ranks))
    return (
        f"Stalled transport: {deadlock.describe(waits)}, which all have entered and none completes. "
        f"Hosts: {hosts}. Check that all pass the same arguments, such as src. If they do: {NETWORK_REMEDIES}"
    )


def failure(kind: messages.Failure, failed: Sequence[Rank]) -> str:
    who, log = some(rank.label for rank in failed), f"`%hpc_ddp logs --rank {failed[0].rank}` has NCCL's own words."
    if kind == "timeout":
        return f"A collective on {who} outlasted the timeout that its group was made with. Raise that timeout. {log}"
    return (
        f"Transport error: NCCL lost a connection of {who}. {log} Run the cell again; if this recurs, tell the "
        f"site's administrators. {NETWORK_REMEDIES}"
    )


def silent(stacks: Mapping[int, str], others: Sequence[Wait], finished: Collection[int]) -> str:
    evidence = [deadlock.describe(others)] if others else []
    evidence += [f"{ranks_do(finished, 'has', 'have')} left the cell"] if finished else []
    return (
        f"{ranks_do(stacks, 'holds', 'hold')} Python's lock and can't be asked, while the GPU is busy"
        f"{''.join(f'; {part}' for part in evidence)}. That line probably waits behind a collective that another "
        "rank never joined, and nothing can free it there. Put `torch.cuda.synchronize()` before it."
        f"\n{next(iter(stacks.values()))}"
    )


def cleaning_up(ranks: Iterable[int]) -> str:
    return f"{ranks_do(ranks, 'is', 'are')} handling the interrupt. Press stop again to break that off."


def stall_deadline(timeout: float | None) -> str:
    return f" The cell fails after {format_duration(timeout)} of this (--stall-timeout)." if timeout else ""


def still_running(ranks: Collection[int]) -> str:
    if not ranks:
        return "The cell ends when the GPUs have finished the work that was already queued."
    return f"The cell ends when {ranks_do(ranks, 'has', 'have')} finished; the stop button ends it now."


def stuck(ranks: Sequence[Rank]) -> str:
    where = some(dict.fromkeys(rank.trace.place for rank in ranks if rank.trace and rank.trace.place), 3)
    return (
        f"{some(rank.label for rank in ranks)} could not be freed{f', at {where}' if where else ''}. "
        f"If that ends by itself, the session recovers. Otherwise {RESTART}"
    )


def not_rebuilt(ranks: Sequence[Rank]) -> str:
    hosts = some(dict.fromkeys(rank.host for rank in ranks))
    return f"the process group could not be rebuilt in time, by {name_ranks(r.rank for r in ranks)} on {hosts}"


def survivors(ranks: Sequence[Rank]) -> str:
    alive = [rank.rank for rank in ranks if not rank.lost and rank.stuck_in is None]
    if not alive:
        return RESTART
    is_spoilt = any((trace := ranks[number].trace) and trace.unfinished for number in alive)
    return (
        f"{ranks_do(alive, 'keeps its', 'keep their')} variables: save them in a `%%ddp --ranks {span(alive)}` cell, "
        f"or use `%hpc_ddp pull NAME --rank {alive[0]}`. Then {RESTART}"
    ) + (f"\n{ABORTED}" if is_spoilt else "")


def usage(ranks: Sequence[Rank], seconds: float) -> str:
    """One line for the end of a long cell."""
    means = {rank.rank: rank.cell_loads[0] / rank.cell_loads[1] for rank in ranks if rank.cell_loads[1]}
    if not means:
        return ""
    on_gpus = any(rank.has_gpu for rank in ranks)
    head = f"{format_duration(seconds)}. Mean {'GPU utilization and peak memory' if on_gpus else 'CPU use'}"

    def entry(number: int) -> str:
        peak = ranks[number].cell_peak
        return f"[{number}] {means[number]:.0f}%" + (f" {format_bytes(peak)}" if peak is not None else "")

    if len(means) <= 16:
        return f"{head}: {', '.join(map(entry, means))}"
    ordered = sorted(means, key=means.__getitem__)
    lowest = ", ".join(map(entry, ordered[:3]))
    return f"{head}: lowest {lowest}; median {entry(ordered[len(ordered) // 2])}; highest {entry(ordered[-1])}"
