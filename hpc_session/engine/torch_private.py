"""The uses of torch's private API. Each is looked up when called, and one that has gone is reported."""

import contextlib
import importlib
import pickle
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hpc_session.engine import faults, patches
from hpc_session.engine.patches import wrap

c10d: Any = dist.distributed_c10d
_bindings: Any = torch._C._distributed_c10d
_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_HASH_LENGTH = 40
SOURCE = c10d.__file__


@dataclass(frozen=True)
class KnownGroup:
    """One backend's side of a process group."""

    name: str
    members: tuple[int, ...]
    backend: str
    sequence: int  # on gloo, sends and receives count too

    @property
    def key(self) -> str:
        return f"{self.name} {self.backend}"


@dataclass(frozen=True)
class Recipe:
    """A group that torch is about to make."""

    name: str
    size: int
    members: tuple[int, ...]  # none for the default group
    backend: str
    store: Any
    create: Callable[[str], Any]  # takes the backend, and returns the group and its store

    @property
    def is_private(self) -> bool:
        """With `use_local_synchronization`, only the members make the call, and the name is a hash."""
        return len(self.name) >= _HASH_LENGTH


def missing(backend: str) -> list[str]:
    """What recovery needs and this torch lacks."""
    needs = [(c10d, "_world"), (c10d, "_new_process_group_helper"), (DistributedDataParallel, "_update_process_group")]
    needs += [(c10d.ProcessGroupNCCL, "abort"), (c10d, "_get_split_source")] if backend == "nccl" else []
    return [name for owner, name in needs if not hasattr(owner, name)]


def preload() -> None:
    """The first optimizer imports these, which takes seconds. Before the fork, that is paid once."""
    for name in ("torch._dynamo", "torch.distributed.tensor"):
        with faults.guard(f"early import of {name}", "The first cell that needs it is slower, or fails."):
            importlib.import_module(name)


def on_group_creation(around: Callable[[Recipe], Any]) -> None:
    def adapt(original: Any, size: int, rank: int, members: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        def create(chosen: str) -> Any:
            return original(size, rank, members, chosen, *args, **kwargs)

        store, name = args[:2]
        return around(Recipe(name, size, tuple(members), backend, store, create))

    wrap(c10d, "_new_process_group_helper", adapt)


def on_ddp_creation(around: Callable[..., Any]) -> None:
    wrap(DistributedDataParallel, "_ddp_init_helper", around)  # copies and unpickled models pass through it too


def set_default_timeout(timeout: timedelta) -> None:
    wrap(c10d, "_get_default_timeout", lambda *_: timeout)


def show_waits_in_stacks() -> None:
    """gloo records no sends or receives, so a Python frame is the only sign of waiting for one."""
    original = dist.Work.wait

    def wait_for_work(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    patches.replace(dist.Work, "wait", wait_for_work)


def has_recorder(backend: str) -> bool:
    return hasattr(_bindings, _RECORDERS[backend])


def backend_of(group: Any, name: str) -> Any:
    """The group's "nccl" or "gloo" side, or None."""
    with contextlib.suppress(RuntimeError):  # it has nothing for that device
        backend = group._get_backend(torch.device("cuda" if name == "nccl" else "cpu"))
        backend = getattr(backend, "wrapped_pg", backend)  # with TORCH_DISTRIBUTED_DEBUG=DETAIL
        return backend if backend.name() == name else None
    return None


def backends_of(group: Any) -> set[str]:
    return {name for name in _RECORDERS if backend_of(group, name)}


def groups() -> list[KnownGroup]:
    found = []
    with faults.guard("list of process groups", "Deadlocks are no longer found.", AttributeError):
        for group, name in list(c10d._world.pg_names.items()):
            with contextlib.suppress(KeyError):  # being made or destroyed
                members = tuple(c10d._world.pg_group_ranks[group])
                for kind in _RECORDERS:
                    if backend := backend_of(group, kind):
                        found.append(KnownGroup(name, members, kind, backend._get_sequence_number_for_group()))
    return found


def members_of(group: Any) -> tuple[int, ...]:
    return tuple(c10d._world.pg_group_ranks.get(group or dist.group.WORLD, ()))


def has_subgroups() -> bool:
    return len({group.name for group in groups()}) > 1


def forget_groups_made() -> None:
    """Ranks find each other's groups by number, and an init_process_group that failed has used one up."""
    c10d._world.group_count = 0


def flight_dump(backend: str, entries: bool) -> dict[str, Any] | None:
    """Never with stack traces, which take seconds."""
    dump = getattr(_bindings, _RECORDERS[backend], None)
    return pickle.loads(dump(entries, False, False)) if dump else None


def rebind(model: Any, group: Any) -> None:
    """Also forgets a backward pass that was left half done."""
    model._update_process_group(group)


def count_writes(model: Any) -> int:
    """Grows whenever a parameter is changed in place."""
    consequence = "After a failure, replicas that you made differ on purpose are made equal too."
    with faults.guard("watch over the weights", consequence, AttributeError), contextlib.suppress(RuntimeError):
        return sum(parameter._version for parameter in model._module_parameters)
    return time.monotonic_ns()  # unknown, so never the same


def gradient_marks(model: Any) -> list[tuple[weakref.ref[Any], int]]:
    """Each gradient, and how often it has been changed in place."""
    return [(weakref.ref(p.grad), p.grad._version) for p in model.parameters() if p.grad is not None]


def bucket_layout(model: Any) -> tuple[bool, str]:
    """Whether DDP has regrouped its buckets, and their shapes. Those take a copy of the buckets, so may be unknown."""
    shapes, regrouped = "", False
    consequence = "After a failure in a model's second step, wrap it in DDP again."
    with faults.guard("look at DDP's buckets", consequence, AttributeError), contextlib.suppress(RuntimeError):
        regrouped = model._has_rebuilt_buckets
        shapes = str([[tuple(p.shape) for p in b.parameters()] for b in model.reducer._get_zeros_like_grad_buckets()])
    return regrouped, shapes


def rebuild_reducer(model: Any) -> None:
    model._remove_autograd_hooks()
    model.__setstate__(model.__getstate__())


def reset_fsdp(module: Any) -> None:
    if module._get_fsdp_state()._is_root:
        module.reset_iter_state()
