"""Watches over the making of every process group, so that a rank which waits there can be seen and freed.

Nothing can free a rank that waits inside NCCL's start for a rank that never comes. So on GPUs the members first meet in
the store, whose connection can be closed, and enter NCCL only once all are there. No group is split from another,
since a split also waits for the ranks outside it, and crashes torch 2.13 and older after a recovery.

Each subgroup's recipe is kept, so that a recovery can make it again under the same name.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hpc_session.engine import switches
from hpc_session.engine.compat import cpu_side, groups, recovery
from hpc_session.engine.compat.groups import Recipe
from hpc_session.engine.groups import gloo_sockets, group_memory
from hpc_session.engine.groups.gloo_sockets import Descriptor
from hpc_session.util import backends, versions

_MANY_GROUPS = 32
_PILED_UP = (
    "This rank now has {} NCCL groups. Each holds GPU memory, and makes a recovery slower. A cell that calls new_group "
    "or init_device_mesh adds more each time it runs: make them once, or end old ones with destroy_process_group."
)


class Underway(NamedTuple):
    members: tuple[int, ...] | None  # None: the default group
    private_name: str | None  # set where not all ranks make the call
    since: float


class Creation:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self.underway: Underway | None = None
        self.made = 0  # by calls that every rank must make, the default group's included
        self.made_privately: set[str] = set()
        self.sockets: set[Descriptor] = set()  # gloo's sockets
        self._journal: dict[str, Recipe] = {}  # of the subgroups that this rank is a member of
        self.world: int | None = None  # the size of the one that groups are made in, unless it is the session's
        self.on_made: Callable[[Any], None] = lambda _: None
        self.memory = group_memory.CommunicatorMemory(device)
        switches.install("groups", lambda: groups.on_creation(self._create))
        if device.type == "cuda":
            switches.install("recovery", lambda: recovery.replace_splits(_split_by_new_group))

    def forget(self) -> None:
        self.made, self.made_privately, self.sockets, self._journal = 0, set(), set(), {}

    def drop_subgroups(self) -> bool:
        """The next recovery won't make them again. Returns whether there were any."""
        had_any, self._journal = bool(self.subgroups()), {}
        return had_any

    def subgroups(self) -> list[Recipe]:
        """Those that the user has not destroyed."""
        self._journal = {name: recipe for name, recipe in self._journal.items() if groups.named(name)}
        return list(self._journal.values())

    def make_again(self, recipe: Recipe, store: Any) -> Any:
        """All members must, but unlike with `new_group`, no one else."""
        recipe = self._journal[recipe.name] = replace(recipe, store=store)
        _meet(recipe)  # or a short timeout of the group's could end while a member makes another group
        group, _ = self._connect(recipe)
        recovery.set_members(group, recipe.members)
        return group

    def _create(self, recipe: Recipe) -> Any:
        if self.world:
            groups.small_worlds[recipe.name] = self.world
        if self.world == 1:
            return self._make(recipe)
        if is_private := recipe.is_private or bool(self.world):
            self.made_privately = self.made_privately | {recipe.name}
        else:
            self.made += 1
        if recipe.members and self._rank not in recipe.members:
            return recipe.create(recipe.backend, recipe.store)
        members = recipe.members or tuple(range(self.world or 0))
        self.underway = Underway(members or None, recipe.name if is_private else None, time.monotonic())
        try:
            if self._uses_nccl(recipe):
                if recipe.members and recipe.size > 1:
                    self.memory.make_room()
                if recipe.members and len(groups.communicators()) == _MANY_GROUPS - 1:
                    print(_PILED_UP.format(_MANY_GROUPS), file=sys.stderr)
                _meet(recipe)
                self.memory.begin_measuring()
            made = self._connect(recipe)
        finally:
            self.underway = None
        is_new = made[0].group_name == recipe.name  # a tag may have found a group that exists
        if recipe.members and is_new and not self.world:
            self._journal[recipe.name] = recipe
        return made

    def _uses_nccl(self, recipe: Recipe) -> bool:
        return self._device.type == "cuda" and ("nccl" in recipe.backend or recipe.backend == "undefined")

    def _backend(self, recipe: Recipe) -> str:
        may_extend = self._uses_nccl(recipe) and switches.is_on("cpu_side") and not recipe.is_compilers
        return backends.extended(recipe.backend, recipe.size) if may_extend else recipe.backend

    def _make(self, recipe: Recipe) -> Any:
        made = recipe.create(backend := self._backend(recipe), recipe.store)
        if backend != recipe.backend:
            cpu_side.rename_backend(made[0], recipe.backend)
        return made

    def _connect(self, recipe: Recipe) -> Any:
        before, backend = gloo_sockets.open_sockets(), self._backend(recipe)
        group, store = made = self._make(recipe)
        if group.group_name == recipe.name:
            self.on_made(group)
        is_checked = dist.get_debug_level() == dist.DebugLevel.DETAIL  # through a gloo group of its own
        if store is not None and ("gloo" in backend or backend == "undefined" or is_checked):
            fresh = gloo_sockets.open_sockets() - before
            store.set(f"listeners/{group.rank()}", " ".join(gloo_sockets.listening(fresh)) + " ")
            everyone = b"".join(store.multi_get([f"listeners/{rank}" for rank in range(group.size())]))
            self.sockets = self.sockets | gloo_sockets.connected(fresh, set(everyone.decode().split()))
        return made


def _meet(recipe: Recipe) -> None:
    key = f"meeting/{recipe.name}"
    turn, place = divmod(recipe.store.add(key, 1) - 1, recipe.size)  # a private name can be used again
    if place == recipe.size - 1:
        recipe.store.set(f"{key}/{turn}", "met")
    recipe.store.wait([f"{key}/{turn}"])


def _split_by_new_group(parent: Any, teams: Sequence[Sequence[int]], options: dict[str, Any]) -> Any:
    """What `split_group` returns: this rank's part of the parent."""
    members = dist.get_process_group_ranks(parent)
    own = dist.GroupMember.NON_GROUP_MEMBER if versions.release(torch.__version__) >= (2, 14) else None
    for team in teams:
        ranks = [members[index] for index in team]
        group = dist.new_group(ranks, use_local_synchronization=parent is not dist.group.WORLD, **options)
        if dist.get_rank() in ranks:
            own = group
    return own
