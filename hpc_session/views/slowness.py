"""Why a cell's ranks are slow, from where their time goes. Pure. The live monitor and `profile` use the same rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, median

from hpc_session.protocol.traces import StepMetrics
from hpc_session.snapshot import Finding
from hpc_session.util.wording import name_ranks, ranks_do

_DATA, _HELD_UP, _COMMUNICATION = 0.4, 0.3, 0.6  # shares of the time
_ASLEEP = 35  # percent of a core, for a rank and its workers
UNDER_RANK_0 = "Check that the work is not under `if rank == 0`: every rank must run the training loop."
ALONE_AT_THE_END = "That is usual while one rank saves or evaluates. A long evaluation can be split among the ranks."
_MORE_WORKERS = "Raise the DataLoader's num_workers"


@dataclass
class Runner:
    """What is known of one rank."""

    data: float
    wait: float
    metrics: StepMetrics
    cpu: float | None = None  # percent of one core
    cpu_share: float = 100
    load: float | None = None  # its GPU's


def find(runners: Mapping[int, Runner], world_size: int) -> list[Finding]:
    """At most one finding: the first cause explains what the others would show."""
    for rule in (_on_the_cpu, _input, _straggler, _communication):
        if runners and (finding := rule(runners, world_size)):
            return [finding]
    return []


def _percent(shares: Sequence[float]) -> str:
    return f"{round(mean(shares) * 20) * 5}%"  # a finer figure would only flicker


def _subject(ranks: Sequence[int], world_size: int, singular: str, plural: str) -> str:
    return f"All ranks {plural}" if len(ranks) == world_size > 1 else ranks_do(ranks, singular, plural).capitalize()


def _on_the_cpu(runners: Mapping[int, Runner], world_size: int) -> Finding | None:
    if not (ranks := [rank for rank, each in runners.items() if each.metrics.trains_on_cpu and (each.load or 0) < 20]):
        return None
    text = f"{_subject(ranks, world_size, 'trains', 'train')} on the CPU, not on the GPU"
    return Finding("cpu", ranks, text, "Move the model and each batch there, with `.to(device)`.")


def _input(runners: Mapping[int, Runner], world_size: int) -> Finding | None:
    most = max(each.data for each in runners.values())
    if most < _DATA:
        return None
    ranks = [rank for rank, each in runners.items() if each.data >= 0.6 * most]
    starved, others = [runners[rank] for rank in ranks], [e.wait for r, e in runners.items() if r not in ranks]
    text = f"{_subject(ranks, world_size, 'waits', 'wait')} for data {_percent([e.data for e in starved])} of the time"
    if others and median(others) >= _HELD_UP:
        text += f", and hold{'s' * (len(ranks) == 1)} the others up"
    return Finding("input", ranks, text, _about_the_loader(starved, is_everywhere=not others))


def _about_the_loader(starved: Sequence[Runner], is_everywhere: bool) -> str:
    cpus = [each.cpu for each in starved if each.cpu is not None]
    if cpus and mean(cpus) < _ASLEEP:
        hint = (
            f"The loader uses little CPU, so it waits for a disk or the network. {_MORE_WORKERS}, or copy the data to "
            "a local disk."
        )
    elif not any(each.metrics.workers for each in starved):
        hint = "The loader works in the rank's own process, between the steps. Give the DataLoader num_workers=4."
    elif cpus and mean(cpus) > 0.85 * mean(each.cpu_share for each in starved):
        hint = "The loader's workers fill the CPUs. Raise --cpus-per-gpu, or prepare the samples ahead."
    else:
        hint = f"{_MORE_WORKERS}, or prepare the samples ahead."
    return hint if is_everywhere else f"{hint} Check what differs in that rank's data or node."


def _straggler(runners: Mapping[int, Runner], world_size: int) -> Finding | None:
    """The rank that the others wait for is the one that seldom waits itself."""
    waits = sorted(each.wait for each in runners.values())
    usual = waits[len(waits) // 2]
    slow = [rank for rank, each in runners.items() if each.wait < usual / 3]
    if usual < _HELD_UP + 0.1 or not slow or any(each.metrics.waits < 3 for each in runners.values()):
        return None
    share = _percent([each.wait for rank, each in runners.items() if rank not in slow])
    return straggler(slow, f"the others wait for {'it' if len(slow) == 1 else 'them'} {share} of the time")


def straggler(slow: list[int], evidence: str) -> Finding:
    hint = (
        "Give all ranks equal work, as with batches of like length. Between cells, `%hpc_ddp check` shows whether a "
        "GPU is slow."
    )
    return Finding(
        "straggler", slow, f"{name_ranks(slow).capitalize()} {'is' if len(slow) == 1 else 'are'} slow: {evidence}", hint
    )


def _communication(runners: Mapping[int, Runner], world_size: int) -> Finding | None:
    waits = [each.wait for each in runners.values()]
    if len(runners) < 2 or min(waits) < _COMMUNICATION or any(each.metrics.waits < 3 for each in runners.values()):
        return None
    hint = (
        "Do more work between collectives: use a larger batch, or accumulate gradients under `no_sync()`. Between "
        "cells, `%hpc_ddp check` measures the network."
    )
    return Finding("communication", list(runners), f"Communication takes {_percent(waits)} of the time", hint)
