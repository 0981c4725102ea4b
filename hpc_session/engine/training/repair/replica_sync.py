"""Decides what becomes of one optimizer's state after a failure. Pure.

Equal checksums show that ranks agree, but never who is right, so there is no vote. State is
copied only where its history says which rank is right:

- It is replicated by construction: DDP on all ranks reduces its gradients, and the optimizer keeps no shard.
- The replicas were equal after the latest step that all ranks finished. Otherwise they may differ on purpose.
- The source is the rank that got furthest. It is at most one step ahead, and finished that step, on gradients that all
  ranks contributed to. All ranks that got as far agree with it.

Anything else is left alone, and named.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hpc_session.protocol.outcomes import Remark
from hpc_session.util.wording import join, name_ranks, ranks_do

WEIGHTS, OPTIMIZER = "weights", "optimizer"  # the keys of two parts; a helper's is its key in the registry


@dataclass(frozen=True)
class Part:
    """The weights, the optimizer, or a helper: a scheduler, a scaler or an average."""

    variable: str | None
    kind: str  # what to call it if it has no variable
    checksum: int = 0
    ticks: int = 0  # how far a helper has got
    is_optional: bool = False  # an average, which is often kept on one rank only
    has_missed_step: bool = False  # a scheduler that has followed each step but the latest

    @property
    def name(self) -> str:
        return self.variable or self.kind


@dataclass
class ReplicaReport:
    """One rank's, of one optimizer."""

    parts: dict[str, Part]
    steps: int  # in this cell
    total: int
    is_half_updated: bool
    has_raised: bool
    first: int | None = None  # how many of the cell's steps came before its first
    is_replicated: bool = False
    has_hidden_state: bool = False  # which a copy would miss
    has_own_weights: bool = False  # besides the replicated ones
    fingerprints: dict[int, int] = field(default_factory=dict)  # after so many steps
    was_reduced: bool = False  # its latest step
    is_unchanged: bool = False  # its weights are as that step left them
    backwards: int = 0  # those of this cell that are known to have sent their gradients
    backwards_at_step: int = 0
    non_finite: int = 0
    may_hold_garbage: bool = False  # it has stepped without the guard, on work that was aborted

    @property
    def doubts(self) -> tuple[bool, int, bool]:
        return self.may_hold_garbage, self.non_finite, self.is_half_updated

    @property
    def progress(self) -> tuple[int, bool, int]:
        return self.steps, not self.is_half_updated, sum(part.ticks for part in self.parts.values())


@dataclass
class Verdict:
    notes: list[Remark] = field(default_factory=list)
    source: int | None = None
    parts: list[str] = field(default_factory=list)  # to copy
    total: int = 0
    if_refused: Remark | None = None  # what to say if the copy fails
    advised: int | None = None  # the rank to go on from, where that need not be the furthest


def leaders(reports: Mapping[int, ReplicaReport]) -> list[int]:
    """The ranks that got furthest. One that raised may have done so in the middle of a helper's update."""
    furthest = max(report.progress for report in reports.values())
    ranks = [rank for rank, report in reports.items() if report.progress == furthest]
    return [rank for rank in ranks if not reports[rank].has_raised] or ranks


def judge(reports: Mapping[int, ReplicaReport], may_copy: bool) -> Verdict:
    reports = _without_own_averages(reports)
    source = leaders(reports)[0]
    lead = reports[source]
    if not all(report.is_replicated for report in reports.values()):
        return Verdict(_of_unshared(reports, source))
    common = [key for key in lead.parts if all(key in report.parts for report in reports.values())]
    differing = {
        key: ranks
        for key in common
        if (ranks := [rank for rank, each in reports.items() if each.parts[key].checksum != lead.parts[key].checksum])
    }
    if lead.is_half_updated:
        return Verdict([_half_updated(reports)])
    if not differing:
        return Verdict(missed_steps(lead), total=lead.total)
    names = [lead.parts[key] for key in differing]
    if lead.has_hidden_state:
        unnamed = [replace(part, variable=None, kind=part.name) for part in names]  # sync can't copy it either
        return Verdict([_left_alone(reports, unnamed, "the optimizer keeps state of its own kind", source)])
    if obstacle := _obstacle(reports, differing, may_copy):
        cleanest = min(reports, key=lambda rank: (reports[rank].doubts, rank != source))
        return Verdict([_left_alone(reports, names, obstacle, cleanest)], advised=cleanest)
    behind = {rank for ranks in differing.values() for rank in ranks}
    notes = [
        Remark(
            "state_copied",
            f"{join(_names(names))} {'were' if len(_names(names)) > 1 else 'was'} copied from rank {source}, which had "
            f"finished step {lead.total}, to {name_ranks(behind)}.",
            step=lead.total,
        )
    ]
    if missed := [rank for rank, each in reports.items() if each.has_own_weights and each.steps < lead.steps]:
        notes.append(
            Remark(
                "own_weights_behind",
                f"{lead.parts[OPTIMIZER].name} also trains parameters outside DDP. Those were left alone, so on "
                f"{name_ranks(missed)} they have missed step {lead.total}.",
            )
        )
    return Verdict(
        notes + missed_steps(lead), source, list(differing), lead.total, _left_alone(reports, names, "{}", source)
    )


def _without_own_averages(reports: Mapping[int, ReplicaReport]) -> dict[int, ReplicaReport]:
    """An average is shared if no rank has updated it more often than its steps explain."""
    most_steps, own = max(report.steps for report in reports.values()), set()
    for key in {key for report in reports.values() for key, part in report.parts.items() if part.is_optional}:
        ticks = {rank: report.parts[key].ticks if key in report.parts else 0 for rank, report in reports.items()}
        furthest = max(count for rank, count in ticks.items() if reports[rank].steps == most_steps)
        if not all(count in (furthest - 1, furthest) for count in ticks.values()):
            own.add(key)
    return {
        rank: replace(report, parts={key: part for key, part in report.parts.items() if key not in own})
        for rank, report in reports.items()
    }


def _obstacle(reports: Mapping[int, ReplicaReport], differing: Mapping[str, list[int]], may_copy: bool) -> str:
    """Why no rank is known to be right, or nothing."""
    lead, base = reports[leaders(reports)[0]], min(report.steps for report in reports.values())
    known = {report.fingerprints.get(base) for report in reports.values()}
    is_whole_and_level = {rank for rank, report in reports.items() if report.progress[:2] == lead.progress[:2]}
    if len(known - {None}) > 1 or is_whole_and_level.intersection(differing.get(WEIGHTS, ())):
        return "they may differ on purpose"
    if lead.non_finite > min(report.non_finite for report in reports.values()):
        return f"step {lead.total} made weights infinite or NaN"
    has_agreement = not set(leaders(reports)).intersection(differing.get(OPTIMIZER, ()))
    is_joint = lead.was_reduced and all(report.backwards >= lead.backwards_at_step for report in reports.values())
    is_near = lead.steps == base or (lead.steps == base + 1 and is_joint)
    is_intact = lead.is_unchanged or WEIGHTS not in differing
    if not (may_copy and has_agreement and is_near and is_intact) or None in known:
        return "no rank is known to be right"
    return ""


def _left_alone(reports: Mapping[int, ReplicaReport], parts: Sequence[Part], reason: str, source: int) -> Remark:
    names = _names(parts)
    text = f"{join(names)} {'differ' if len(names) > 1 else 'differs'} among the ranks"
    text += f": {_positions(reports)}" if len({each.progress[:2] for each in reports.values()}) > 1 else ""
    return _with_advice(f"{text}. Nothing was copied, since {reason}.", parts, source)


def _with_advice(text: str, parts: Sequence[Part], source: int) -> Remark:
    if not all(part.variable for part in parts):
        return Remark("state_differs", f"{text} Load a checkpoint.", names=tuple(_names(parts)))
    command = f"%hpc_ddp sync {' '.join(_names(parts))} --from {source}"
    return Remark(
        "state_differs",
        f"{text} To go on from rank {source}, run `{command}`, or load a checkpoint.",
        command,
        names=tuple(_names(parts)),
    )


def _of_unshared(reports: Mapping[int, ReplicaReport], source: int) -> list[Remark]:
    """Shards, a pipeline's stages, or a model for each rank."""
    lead = reports[source]
    if len({each.progress[:2] for each in reports.values()}) > 1:
        return [
            Remark(
                "steps_differ",
                f"The ranks are not on the same step of {lead.parts[OPTIMIZER].name}: {_positions(reports)}. Its state "
                "is sharded, or each rank's own, so nothing was copied. If the ranks train one model, load a "
                "checkpoint.",
                names=(lead.parts[OPTIMIZER].name,),
            )
        ]
    if lead.is_half_updated:
        return [_half_updated(reports)]
    lagging = [
        part
        for key, part in lead.parts.items()
        if any(key in each.parts and each.parts[key].ticks != part.ticks for each in reports.values())
    ]
    if lagging:
        return [_with_advice(f"{join(_names(lagging))} has not got equally far on all ranks.", lagging, source)]
    return missed_steps(lead)


def _half_updated(reports: Mapping[int, ReplicaReport]) -> Remark:
    name = next(iter(reports.values())).parts[OPTIMIZER].name
    return Remark(
        "half_updated",
        (
            f"{name} was broken off while it updated the weights: {_positions(reports)}. Some of them may have been "
            "updated and others not. Load a checkpoint, or make the model and the optimizer again."
        ),
        names=(name,),
    )


def missed_steps(report: ReplicaReport) -> list[Remark]:
    if names := _names([part for part in report.parts.values() if part.has_missed_step]):
        text = f"{join(names)} has not yet followed step {report.total}. Call its step() once before you train on."
        return [Remark("scheduler_behind", text, step=report.total, names=tuple(names))]
    return []


def untracked(progress: Sequence[tuple[int, bool]]) -> list[Remark]:
    """For steps of an optimizer that some ranks no longer have. It takes each rank's steps, and if one is half done."""
    if len(set(progress)) == 1 and not progress[0][1]:
        return []
    return [
        Remark(
            "steps_differ",
            f"The ranks are not on the same step. Counted from the cell's start, "
            f"{_describe(dict(enumerate(progress)))}. Not all have the same optimizer, so nothing was copied. If they "
            "train one sharded model, load a checkpoint.",
        )
    ]


def _positions(reports: Mapping[int, ReplicaReport]) -> str:
    return _describe({rank: (report.total, report.is_half_updated) for rank, report in reports.items()})


def _describe(positions: Mapping[int, tuple[int, bool]]) -> str:
    ranks = defaultdict(list)
    for rank, position in positions.items():
        ranks[position].append(rank)
    return "; ".join(
        f"{ranks_do(those, 'was', 'were')} in the middle of step {total + 1}"
        if is_half_updated
        else f"{name_ranks(those)} finished step {total}"
        for (total, is_half_updated), those in list(ranks.items())[:4]
    )


def _names(parts: Sequence[Part]) -> list[str]:
    return list(dict.fromkeys(part.name for part in parts))
