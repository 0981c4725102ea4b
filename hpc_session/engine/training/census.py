"""The models, optimizers and their helpers that exist on this rank, however they were made."""

import functools
import itertools
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from hpc_session.engine import patches, torch_private, training_private
from hpc_session.engine.training_private import FSDPState

Key = str  # names one object on all ranks
# Each kind, and an attribute that shows that its constructor didn't fail.
_KINDS: dict[type, str] = {
    Optimizer: "param_groups",
    LRScheduler: "optimizer",
    torch.amp.GradScaler: "_enabled",
    AveragedModel: "use_buffers",
    FSDPState: "_modules",
    FullyShardedDataParallel: "process_group",
}


class Census:
    def __init__(self, cell: Callable[[], int]) -> None:
        self._cell, self._serial = cell, itertools.count()
        self._made: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
        training_private.on_ddp_creation(self._note_once)
        self._proofs: dict[type, str] = {DistributedDataParallel: "reducer"}
        for kind, proof in _KINDS.items():
            self.watch(kind, proof)

    def watch(self, kind: Any, proof: str) -> None:
        """Through `__new__`, since an object that came by push has never run its `__init__`."""
        self._proofs[kind] = proof

        @functools.wraps(kind.__init__)  # libraries read the class's signature
        def new(cls: Any, *_: Any, **__: Any) -> Any:
            instance = self._made[self._cell(), next(self._serial)] = super(kind, cls).__new__(cls)
            return instance

        patches.replace(kind, "__new__", staticmethod(new))

    def _note_once(self, model: Any) -> None:
        if not any(model is known for known in self._made.values()):
            self._made[self._cell(), next(self._serial)] = model

    def _entries(self, kind: type) -> list[tuple[int, Any]]:
        proof = self._proofs[kind]
        return [
            (cell, item) for (cell, _), item in self._made.items() if isinstance(item, kind) and proof in vars(item)
        ]

    def all(self, kind: type) -> list[Any]:
        return [item for _, item in self._entries(kind)]

    def everything(self) -> list[object]:
        return list(self._made.values())

    def keyed(self, kind: type) -> dict[Key, Any]:
        """Ranks match objects by the cell that made them, their class and their shape.

        Among equals the newest counts first, so that one which only some ranks have collected changes nothing.
        """
        found, seen = {}, Counter[str]()
        for cell, item in reversed(self._entries(kind)):
            likeness = f"{cell} {type(item).__name__} {zlib.crc32(repr(self._shape(item)).encode())}"
            found[f"{likeness} {seen[likeness]}"] = item
            seen[likeness] += 1
        return found

    def _shape(self, item: Any) -> object:
        if isinstance(item, DistributedDataParallel):
            return members(item), [p.shape for p in training_private.reduced_parameters(item)]
        if isinstance(item, Optimizer):
            return [(members(model), [p.shape for p in own]) for model, own in self.replicas_in(item)]
        if isinstance(item, LRScheduler) and isinstance(item.optimizer, Optimizer):
            return self._shape(item.optimizer)
        return None

    def replicas_in(self, optimizer: Any) -> list[tuple[Any, list[Any]]]:
        """The DDP models that it trains, each with those of its parameters."""
        unclaimed, found = {id(p) for p in parameters_of(optimizer)}, []
        for model in reversed(self.all(DistributedDataParallel)):  # a module may have been wrapped again
            if own := [p for p in training_private.reduced_parameters(model) if id(p) in unclaimed]:
                unclaimed -= set(map(id, own))
                found.append((model, own))
        return found

    def schedulers_of(self, optimizer: Any) -> dict[Key, Any]:
        """Also those that drive it through a wrapper, as in Accelerate and Lightning."""
        return {key: item for key, item in self.keyed(LRScheduler).items() if drives(item, optimizer)}


def drives(scheduler: Any, optimizer: Any) -> bool:
    return getattr(scheduler.optimizer, "param_groups", None) is optimizer.param_groups


def parameters_of(optimizer: Any) -> list[Any]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def members(model: Any) -> tuple[int, ...]:
    return torch_private.members_of(model.process_group)


def is_on_all_ranks(model: Any) -> bool:
    return dist.is_initialized() and len(members(model)) == dist.get_world_size()
