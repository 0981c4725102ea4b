"""Keeps DDP models training after a failure: on the new group, and equal on all ranks.

Theory of operation. DDP never compares weights. It relies on every rank applying the same gradients to the same start,
and a cell that fails between two ranks' steps breaks that without a sign. So models, optimizers and schedules are noted
as they are made, and a recovery does two things with them.

- *Regroup* points each model, and each of torch's objects that held the old default group, at the new one.
- *Repair* has DDP forget a half-done backward pass. After a failure it compares checksums of each model's weights and
  state among the ranks, and copies the commonest finite replica over the others. What the failed cell didn't write
  is left alone, since the user may have made it differ on purpose.

Repair is collective, so every rank must take the same branches. Each decision is therefore made on values that all
ranks have gathered, and only objects that every rank has take part.
"""

import gc
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hpc_session.engine import patches, torch_private
from hpc_session.engine.recovery.group import Group
from hpc_session.wording import name_ranks

_PART = 16 << 20  # elements; measuring a part takes temporaries of up to 8 bytes for each
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Report(NamedTuple):
    finite: bool
    untouched: bool  # by this cell
    wrote_gradients: bool
    weights: int  # these three are checksums
    states: int
    gradients: int

    @property
    def replica(self) -> tuple[int, int]:
        return self.weights, self.states


class Replicas:
    def __init__(self, group: Group, cell: Callable[[], int]) -> None:
        self.group = group
        # In order of creation, with the cell that made each: ranks match their objects by that.
        self._made: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._orphans: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writes_before: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._gradients_before: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

        def note(original: Any, instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            self._made.setdefault(instance, cell())
            return result

        group.after_replacing = self._adopt_world
        torch_private.on_ddp_creation(note)
        patches.wrap(Optimizer, "__init__", note)
        patches.wrap(LRScheduler, "__init__", note)

    def _all(self, kind: Any) -> list[Any]:
        return [item for item in list(self._made) if isinstance(item, kind)]

    def begin_cell(self) -> None:
        for model in self._all(torch.nn.parallel.DistributedDataParallel):
            self._writes_before[model] = torch_private.count_writes(model)
            self._gradients_before[model] = torch_private.gradient_marks(model)

    def regroup(self, generation: int) -> list[str]:
        notes = self.group.regroup(generation)
        if any(type(item).__name__ == "FullyShardedDataParallel" for item in self._adopt_world()):
            notes.append("Models in the older FullyShardedDataParallel can't be kept: build and wrap them again.")
        return notes

    def _adopt_world(self) -> list[Any]:
        """Returns the objects of torch's that it has looked into."""
        size, world = self.group.spec.world_size, dist.group.WORLD
        for model in self._all(torch.nn.parallel.DistributedDataParallel):
            if model.process_group.size() == size:
                model.process_group = world
                torch_private.rebind(model, world)
            else:
                self._orphans.add(model)
        items = _instances("torch.distributed", "torch.nn.modules.batchnorm")
        for holder in _holders(items):
            for key, value in list(holder.items()):
                if isinstance(value, dist.ProcessGroup) and value.group_desc == "default_pg":
                    holder[key] = world
        return items

    def repair(self, compare: bool) -> list[str]:
        """Collective. Forgets half-done iterations and, with `compare`, copies one rank's state over any other."""
        _reset_fsdp()
        if not any(self._gather(bool(self._made))):
            return []
        gc.collect()  # so that all ranks have dropped the same dead models
        models = [m for m in self._all(torch.nn.parallel.DistributedDataParallel) if m not in self._orphans]
        for model in models:
            torch_private.rebind(model, model.process_group)
        notes = []
        on_world = [model for model in models if model.process_group is dist.group.WORLD]
        for model in self._common(on_world, lambda model: [tuple(p.shape) for p in model.parameters()]):
            # DDP regroups its gradients in the second iteration; a failure there can leave ranks disagreeing.
            regrouped, shapes = zip(*self._gather(torch_private.bucket_layout(model)), strict=True)
            if len(set(shapes) - {""}) > 1 or ("" in shapes and len(set(regrouped)) > 1):
                if lacking := self._lacking_memory(partial(torch_private.rebuild_reducer, model)):
                    notes.append(
                        f"{lacking} to repair {type(model.module).__name__}. Free some, and wrap it in DDP again."
                    )
                    self._orphans.add(model)
                    continue
                notes.append("DDP's gradient buckets were rebuilt; register any communication hook again.")
            notes += self._equalize(model) if compare else []
        return notes

    def _gather(self, value: Any) -> list[Any]:
        """Ranks mostly agree. One small all_reduce shows that, where gloo's all_gather sends size² messages."""
        digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])
        values = [value] * self.group.spec.world_size
        if sum(self.group.reduce(digest, -digest, dist.ReduceOp.MAX)):
            dist.all_gather_object(values, value)
        return values

    def _lacking_memory(self, action: Callable[[], object]) -> str:
        """Collective. Runs the action, and names the ranks whose GPU was too full for it."""
        try:
            action()
            is_full = False
        except torch.OutOfMemoryError:
            is_full = True
        full = [rank for rank, lacks in enumerate(self._gather(is_full)) if lacks]
        return f"There was not enough GPU memory on {name_ranks(full)}" if full else ""

    def _common(self, items: list[Any], signature: Callable[[Any], object]) -> list[Any]:
        """The items that every rank has, in the same order everywhere."""
        keyed, seen = {}, Counter[str]()
        for item in items:
            key = repr((self._made[item], type(item).__name__, signature(item)))
            keyed[key, seen[key]] = item
            seen[key] += 1
        return [keyed[key] for key in sorted(set(keyed).intersection(*self._gather(sorted(keyed))))]

    def _equalize(self, model: Any) -> list[str]:
        weights = [p for name, p in model.module.named_parameters() if name not in model.parameters_to_ignore]
        weights = [p for p in weights if type(p) in (torch.nn.Parameter, torch.Tensor)]
        positions = {id(p): index for index, p in enumerate(weights)}

        def covered(optimizer: Any) -> list[int]:
            return [positions[id(p)] for g in optimizer.param_groups for p in g["params"] if id(p) in positions]

        # Optimizers from torch.distributed shard their state on purpose.
        own = [o for o in self._all(Optimizer) if covered(o) and not type(o).__module__.startswith("torch.distributed")]
        optimizers = self._common(own, covered)
        schedules = [s for s in self._all(LRScheduler) if s.optimizer in optimizers]
        stateful = optimizers + self._common(schedules, lambda schedule: covered(schedule.optimizer))
        finite = all(_measure(lambda part: bool(part.isfinite().all()), p, all) for p in weights)
        untouched = finite and torch_private.count_writes(model) == self._writes_before.get(model)
        sums = (
            _checksum(weights),
            _checksum([item.state_dict() for item in stateful]),
            _checksum([p.grad for p in weights]),
        )
        reports = self._gather(_Report(finite, untouched, self._wrote_gradients(model), *sums))
        name, notes = type(model.module).__name__, []
        # Those that earlier cells have accumulated under no_sync differ too.
        if any(report.wrote_gradients for report in reports) and len({report.gradients for report in reports}) > 1:
            model.zero_grad()
            notes.append(f"The gradients of {name} were half reduced, and have been cleared.")
        # Such as a checkpoint that the user has loaded on one rank.
        if all(report.untouched for report in reports) and len({report.weights for report in reports}) > 1:
            return [*notes, f"The replicas of {name} differ, but not through this cell, so they were left as they are."]
        sound = Counter(report.replica for report in reports if report.finite)
        if not sound:
            return [*notes, f"The weights of {name} are not finite on any rank. Load a checkpoint."]
        best = sound.most_common(1)[0][0]
        if differing := [rank for rank, report in enumerate(reports) if report.replica != best]:
            source = next(rank for rank, report in enumerate(reports) if report.replica == best)
            if lacking := self._copy(weights, stateful, source, differing):
                problem = f"{lacking} to copy the optimizer's state from rank {source}"
                return [*notes, f"{problem}, so the replicas of {name} will drift apart. Make a new optimizer."]
            notes.append(
                f"The replicas of {name} differed, so its parameters and optimizer state were copied from "
                f"rank {source} to {name_ranks(differing)}."
            )
        return notes

    def _wrote_gradients(self, model: Any) -> bool:
        before, after = self._gradients_before.get(model, []), torch_private.gradient_marks(model)
        return [(id(ref()), writes) for ref, writes in before] != [(id(ref()), writes) for ref, writes in after]

    def _copy(self, weights: list[Any], stateful: list[Any], source: int, differing: list[int]) -> str:
        """Takes no GPU memory, but for an optimizer's new state. Returns who lacked that."""
        for weight in weights:
            # In the order of its memory, a channels-last weight is contiguous too.
            weight = weight.detach().permute(sorted(range(weight.dim()), key=weight.stride, reverse=True))
            value = weight.to(self.group.device).contiguous()
            self.group.finish(dist.broadcast(value, source, async_op=True))
            weight.copy_(value)
        for item in stateful:
            box = [_on_cpu(item.state_dict()) if self.group.spec.rank == source else None]
            dist.broadcast_object_list(box, source)
            if lacking := self._lacking_memory(partial(_load, item, box[0], self.group.spec.rank in differing)):
                return lacking
        return ""


def _load(item: Any, state: Any, differs: bool) -> None:
    if differs:
        if isinstance(item, Optimizer):
            item.state.clear()  # or the GPU would hold the old state and the new at once
        item.load_state_dict(state)


def _instances(*prefixes: str) -> list[Any]:
    return [item for item in gc.get_objects() if str(getattr(type(item), "__module__", "")).startswith(prefixes)]


def _holders(items: list[Any]) -> Iterator[dict[Any, Any]]:
    """Where torch's own objects, such as device meshes and FSDP's state, keep a process group."""
    for item in items:
        attributes = getattr(item, "__dict__", None)
        if isinstance(attributes, dict) and not isinstance(item, type):
            yield attributes
            yield from (value for value in list(attributes.values()) if type(value) is dict)


def _reset_fsdp() -> None:
    for module in _instances("torch.distributed.fsdp"):
        if isinstance(module, torch.nn.Module) and hasattr(module, "reset_iter_state"):
            torch_private.reset_fsdp(module)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if type(value) is dict:
        return {key: _on_cpu(item) for key, item in value.items()}
    return list(map(_on_cpu, value)) if type(value) is list else value


def _measure(of_part: Callable[[Any], Any], tensor: Any, combine: Callable[[Iterable[Any]], Any]) -> Any:
    """A part at a time, and on the CPU if the GPU has no room even for that."""

    def measure(whole: Any) -> Any:
        return combine(map(of_part, whole.to_dense().reshape(-1).split(_PART)))

    try:
        return measure(tensor.detach())
    except torch.OutOfMemoryError:
        return measure(tensor.detach().cpu())


def _checksum(value: Any) -> int:
    """Of the exact bits. Anything but tensors and numbers is left out."""
    if isinstance(value, torch.Tensor):
        bits = _INTEGERS[min(8, value.element_size())]
        return int(_measure(lambda part: int(part.view(bits).sum(dtype=torch.int64)), value, sum) % 2**64)
    if isinstance(value, dict | list | tuple):
        return hash(tuple(map(_checksum, value.values() if isinstance(value, dict) else value)))
    return hash(value) if isinstance(value, int | float) and value == value else 0
