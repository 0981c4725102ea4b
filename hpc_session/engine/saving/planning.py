"""Decides, from all ranks' reports, what a save holds and who writes which part. Pure.

A variable is *shared* if a rank without one of its own may take it: in a world of another size, or in place of a rank
that was lost. That needs proof. Equal values on the survivors are none, since `rank == 0` is false on all of them.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from msgspec import Struct, msgpack

from hpc_session.protocol.save_format import (
    TRAINING_KINDS,
    Contents,
    GroupSpec,
    MeshSpec,
    Omission,
    SavedVariable,
    VariableKind,
)

# How a variable compared with that of the lost ranks, while they lived. A counter has moved on since.
Evidence = Literal["equal", "counter", "differs", "absent"]
_ORDER = {kind: index for index, kind in enumerate(get_args(VariableKind))}
_THE_SAME_ON_ALL = ("settings", "import", "definition")
_SMALL = 1 << 16  # bytes. Such variables go with the models, since counters are among them


class RankReport(Struct):
    rank: int
    variables: list[SavedVariable]
    sizes: dict[str, int]  # by key
    left_out: list[Omission] = []
    groups: list[GroupSpec] = []
    meshes: list[MeshSpec] = []
    progress: tuple[bool, int, int] = (True, 0, 0)  # whether its last step is whole; its steps; its schedulers'
    evidence: dict[str, Evidence] = {}
    has_lost_gpu: bool = False
    is_after_step: bool = False  # its cell was broken off before the next iteration began
    of_own_trial: set[str] = set()  # as in a sweep. No other rank's can take their place, or depends on them


@dataclass
class Merged:
    ranks: list[dict[str, SavedVariable]]
    shared: dict[str, SavedVariable] = field(default_factory=dict)
    unknown: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    left_out: dict[str, Omission] = field(default_factory=dict)
    doubt: str = ""
    step: int | None = None
    is_after_step: bool = False


def merge(
    reports: Sequence[RankReport], world_size: int, is_broken: bool, of_the_lost: Mapping[int, list[str]]
) -> Merged:
    """`of_the_lost` has the names of the variables that those ranks had."""
    by_rank = {report.rank: report for report in reports}
    lead = max(reports, key=lambda report: (not report.has_lost_gpu, report.progress, -report.rank))
    behind = {rank for rank, report in by_rank.items() if is_broken and report.progress != lead.progress}
    absent = set(range(world_size)) - by_rank.keys()
    holders: dict[str, dict[int, SavedVariable]] = defaultdict(dict)
    failed: dict[str, set[int]] = defaultdict(set)  # for their lost GPU
    merged = Merged([{} for _ in range(world_size)], is_after_step=is_broken and lead.is_after_step)
    for report in (lead, *reports):
        for variable in report.variables:
            holders[variable.name][report.rank] = variable
        for each in report.left_out:
            if each.cause == "rank_lost":
                failed[each.name].add(report.rank)
            if each.cause != "rank_lost" or each.name not in holders:
                merged.left_out.setdefault(each.name, each)
    for name, held in holders.items():
        evidence = by_rank[next(iter(held))].evidence.get(name)
        unknown = failed[name] | (set() if evidence == "absent" else absent)
        if unknown | behind and any(name in report.of_own_trial for report in reports):
            _place_apart(merged, name, held, unknown)
        else:
            _place(merged, held, unknown, behind, evidence)
    for rank in absent:
        merged.unknown[rank] += [
            name for name in of_the_lost.get(rank, ()) if name not in holders and name not in merged.left_out
        ]
    trained = [each for each in merged.ranks[lead.rank].values() if each.kind in ("optimizer", "trainer")]
    merged.step = max((each.steps for each in trained), default=0) or None
    if not lead.progress[0] and any(each.kind == "model" for each in merged.ranks[lead.rank].values()):
        merged.doubt = "the optimizer was broken off in the middle of a step"
    return merged


def _place_apart(merged: Merged, name: str, held: dict[int, SavedVariable], unknown: set[int]) -> None:
    for rank, variable in held.items():
        merged.ranks[rank][name] = variable
    for rank in unknown - held.keys():
        merged.unknown[rank].append(name)


def _place(
    merged: Merged, held: dict[int, SavedVariable], unknown: set[int], behind: set[int], evidence: Evidence | None
) -> None:
    """`unknown` are the ranks that couldn't say what they have."""
    best = next(iter(held.values()))
    is_on_all = len(held.keys() | unknown) == len(merged.ranks)
    if is_sharded := any(each.shards for each in held.values()):
        if unknown and not _covers(held.values()):
            problem = "it was sharded, and a lost rank held a part of it"
            merged.left_out[best.name] = Omission(
                best.name, "rank_lost", problem, best.cell, best.kind in TRAINING_KINDS
            )
            return
        if behind and best.kind in TRAINING_KINDS:
            merged.doubt = f"the ranks' shards of {best.name} are not of the same step"
    is_replica = best.is_replica and (best.kind != "helper" or evidence != "differs")
    is_code = best.kind in _THE_SAME_ON_ALL and evidence != "differs"
    is_known = is_replica or is_code or evidence in ("equal", "counter")
    replaced = behind if is_known and is_on_all and not is_sharded else set()
    level = [each for rank, each in held.items() if rank not in replaced] or [best]
    is_equal = is_on_all and len({each.checksum for each in level}) == 1 and not _conflict(level)
    is_shared = is_equal and (not unknown or is_known or is_sharded or (evidence is None and len(level) > 1))
    if is_shared:
        merged.shared[best.name] = best
    for rank in held.keys() | unknown:
        if is_shared and (rank in unknown or rank in replaced):
            merged.ranks[rank][best.name] = best
        elif rank in held:
            merged.ranks[rank][best.name] = held[rank]
        else:
            merged.unknown[rank].append(best.name)
            if best.kind == "optimizer":  # as in a pipeline. A model without one only follows the training
                problem = "each rank had its own, and a lost rank's is gone"
                merged.left_out[best.name] = Omission(best.name, "rank_lost", problem, best.cell, True)


def _pieces(variables: Iterable[SavedVariable]) -> dict[str, dict[tuple[tuple[int, ...], ...], set[str]]]:
    """For each sharded tensor: by each shard's whole shape, offset and own shape, the keys that ranks hold for it."""
    found: dict[str, dict[tuple[tuple[int, ...], ...], set[str]]] = defaultdict(lambda: defaultdict(set))
    for variable in variables:
        for name, shard in variable.shards.items():
            found[name][shard.whole or (), shard.offset, shard.shape].add(shard.key)
    return found


def _covers(variables: Iterable[SavedVariable]) -> bool:
    return all(
        sum(math.prod(shape) for _, _, shape in pieces) == math.prod(next(iter(pieces))[0])
        for pieces in _pieces(variables).values()
    )


def _conflict(variables: Iterable[SavedVariable]) -> bool:
    """Whether two ranks hold different values for the same part of a tensor."""
    return any(len(keys) > 1 for pieces in _pieces(variables).values() for keys in pieces.values())


class Planner:
    """A save has two rounds. The first writes the training's state, so that it is safe if time or space runs out."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._planned: set[str] = set()  # keys
        self.files: dict[str, list[str]] = {}

    def assign(self, merged: Merged, reports: Sequence[RankReport], is_last: bool) -> dict[int, list[str]]:
        """The keys that each rank must write. What doesn't fit is taken out of `merged`."""
        sizes = {key: size for report in reports for key, size in report.sizes.items()}
        variants: dict[str, dict[int, SavedVariable]] = defaultdict(dict)
        for variables in merged.ranks:
            for name, variable in variables.items():
                variants[name][id(variable)] = variable
        needed = {name: {key for each in found.values() for key in each.keys} for name, found in variants.items()}
        totals = {name: sum(sizes[key] for key in keys) for name, keys in needed.items()}
        first = {name: next(iter(found.values())) for name, found in variants.items()}

        def priority(name: str) -> tuple[int, int]:
            is_large_value = first[name].kind == "value" and totals[name] > _SMALL * len(merged.ranks)
            return (len(_ORDER), totals[name]) if is_large_value else (_ORDER[first[name].kind], 0)

        fresh: list[str] = []
        for name in sorted(variants, key=lambda name: (priority(name), name)):
            keys = sorted(needed[name] - self._planned)
            size, variable = sum(sizes[key] for key in keys), first[name]
            if size <= self._room and (is_last or priority(name)[0] < len(_ORDER)):
                self._room -= size
                self._planned.update(keys)
                fresh += keys
                continue
            cause: Literal["no_space", "unfinished"] = "no_space" if size > self._room else "unfinished"
            merged.left_out[name] = Omission(name, cause, "", variable.cell, variable.kind in TRAINING_KINDS)
            for variables in (*merged.ranks, merged.shared):
                variables.pop(name, None)
        return _share_out(fresh, sizes, reports)

    def contents(self, merged: Merged, reports: Sequence[RankReport]) -> Contents:
        contents, indices, by_identity = Contents(files=self.files, unknown=dict(merged.unknown)), {}, {}

        def index(variable: SavedVariable) -> int:
            if id(variable) not in by_identity:
                if (encoded := msgpack.encode(variable)) not in indices:
                    indices[encoded] = len(contents.variables)
                    contents.variables.append(variable)
                by_identity[id(variable)] = indices[encoded]
            return by_identity[id(variable)]

        def in_order(variables: Mapping[str, SavedVariable]) -> list[int]:
            return [index(each) for each in sorted(variables.values(), key=lambda each: _ORDER[each.kind])]

        contents.ranks, contents.shared = list(map(in_order, merged.ranks)), in_order(merged.shared)
        contents.groups = sorted({group for report in reports for group in report.groups})
        contents.meshes = sorted({mesh for report in reports for mesh in report.meshes})
        return contents


def _share_out(keys: list[str], sizes: Mapping[str, int], reports: Sequence[RankReport]) -> dict[int, list[str]]:
    """Each key goes to the rank that has least to write, among those that hold it."""
    assigned: dict[int, list[str]] = {report.rank: [] for report in reports}
    loads, held = [(0, report.rank) for report in reports], {report.rank: report.sizes for report in reports}
    for key in sorted(keys, key=lambda key: -sizes[key]):
        passed = []
        while key not in held[(least := heapq.heappop(loads))[1]]:
            passed.append(least)
        assigned[least[1]].append(key)
        for load in (*passed, (least[0] + sizes[key], least[1])):
            heapq.heappush(loads, load)
    return assigned
