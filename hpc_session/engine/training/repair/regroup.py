"""A rank's side of a recovery: regroup where the coordinator says so, and repair after a failure."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hpc_session.engine import switches
from hpc_session.engine.compat import ddp, groups, recovery
from hpc_session.engine.groups import handles
from hpc_session.engine.groups.exchange import Exchange
from hpc_session.engine.groups.group import Group
from hpc_session.engine.groups.worlds import Worlds
from hpc_session.engine.training.objects.object_registry import ObjectRegistry
from hpc_session.engine.training.observer import Observer
from hpc_session.engine.training.repair.repairer import Repair
from hpc_session.protocol import rank_link
from hpc_session.protocol.outcomes import Remark
from hpc_session.transport.channel import Channel

Subgroup = tuple[str, tuple[int, ...]]  # its name and its members
_OLDER_FSDP = Remark(
    "cannot_reset", "Models in the older FullyShardedDataParallel can't be kept: build and wrap them again."
)


class Regrouper:
    def __init__(self, group: Group, worlds: Worlds, known: ObjectRegistry, exchange: Exchange) -> None:
        self._group, self._registry, self._exchange = group, known, exchange
        group.after_replacing = lambda: self._hand_over(weakref.WeakKeyDictionary())
        worlds.hand_over = lambda old, new: self._replace(dict.fromkeys(old, new))
        switches.install("ddp", ddp.expose_hook_states)

    def regroup(self, generation: int, on_formed: Callable[[], None]) -> list[Remark]:
        """Returns what the user must know of it."""
        recipes = {(recipe.name, recipe.members): recipe for recipe in self._subgroups()}
        old = {subgroup: weakref.ref(groups.named(subgroup[0])) for subgroup in recipes}
        notes = self._group.regroup(generation)
        on_formed()
        successors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        whole = self._exchange.decide(list(recipes), _held_by_all_members, (list[Subgroup], list[Subgroup]))
        for subgroup in filter(recipes.__contains__, whole):  # in one order on all ranks, or they could wait in a ring
            new = self._group.creation.make_again(recipes[subgroup], self._group.store)
            if (handle := old[subgroup]()) is not None:
                successors[handle] = new
        numbers = [int(name) for name, _ in whole if not groups.is_private_name(name)]
        if switches.is_on("recovery"):
            recovery.set_next_group_number(max(numbers, default=0) + 1)
        self._hand_over(successors)
        return notes + ([_OLDER_FSDP] if self._registry.older_fsdp_models() else [])

    def _subgroups(self) -> list[groups.Recipe]:
        return self._group.creation.subgroups() if switches.is_on("recovery") else []

    def _hand_over(self, successors: weakref.WeakKeyDictionary[Any, Any]) -> None:
        world: Any = dist.group.WORLD
        successors.update(dict.fromkeys([old for old in self._group.worlds if old is not world], world))
        for model in self._registry.all(DistributedDataParallel):
            is_orphan = model.process_group not in successors and not groups.world_of(model.process_group)
            if is_orphan and model.process_group.size() == world.size():  # the user has destroyed its subgroup
                ddp.rebind(model, world)
        self._replace(successors)

    def _replace(self, successors: Mapping[Any, Any]) -> None:
        for model in self._registry.all(DistributedDataParallel):
            if model.process_group in successors:
                ddp.rebind(model, successors[model.process_group])
        # Most sessions have no other holder. Their old groups are gone by now, and nothing needs to be searched.
        pairs = list(successors.items())
        handles.replace_everywhere(pairs)


def _held_by_all_members(reports: list[list[Subgroup]]) -> list[Subgroup]:
    """Not one that a failure has left half made, or that some members have destroyed."""
    holders = Counter(subgroup for report in reports for subgroup in report)
    return [subgroup for subgroup, count in holders.items() if count == len(subgroup[1])]


class Recoverer:
    def __init__(self, group: Group, observer: Observer, channel: Channel) -> None:
        self._group, self._observer, self._channel = group, observer, channel
        self._exchange = Exchange(group)
        self._regrouper = Regrouper(group, observer.worlds, observer.registry, self._exchange)

    def recover(
        self, order: rank_link.Recover, latest: rank_link.Finished | None, has_aborted_work: bool
    ) -> list[Remark]:
        """`latest` is how this rank's latest cell ended. Returns what the user must know."""

        def report_regrouped() -> None:
            self._channel.send(rank_link.Regrouped(has_aborted_work, self._observer.is_guarded))

        notes = []
        if order.generation is None:
            report_regrouped()
        else:
            notes += self._regrouper.regroup(order.generation, report_regrouped)
        if order.cell is not None:
            self._observer.drift.forget()  # the repair has the last word on this cell
            ending = latest if latest and latest.cell >= order.cell else None
            notes += Repair(order, self._group, self._observer, self._exchange).run(ending, has_aborted_work)
        self._observer.release()
        return notes
