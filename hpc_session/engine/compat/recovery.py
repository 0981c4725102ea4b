"""Aborting NCCL's communicators, and making a group again under its old name."""

import ctypes
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine import patches
from hpc_session.engine.compat import groups, libraries, require
from hpc_session.engine.compat.groups import c10d
from hpc_session.protocol import traces

_FAILURES: dict[str, traces.Failure] = {"COMM_ERROR": "network", "REMOTE_ERROR": "network", "TIMEOUT": "timeout"}


def set_members(group: Any, members: tuple[int, ...]) -> None:
    c10d._world.pg_group_ranks[group] = {member: index for index, member in enumerate(members)}


def set_next_group_number(number: int) -> None:
    """Ranks find each other's groups by number, and a call that failed, or that only some made, has used one up."""
    c10d._world.group_count = number


def forget_workspaces() -> bool:
    """Symmetric memory keeps them by group name, and the new groups have the old names. Says if there were any."""
    module = sys.modules.get("torch.distributed._symmetric_memory")
    workspaces = getattr(module, "_group_name_to_workspace_tensor", {})
    had_any = bool(workspaces)
    workspaces.clear()
    return had_any


def replace_splits(split: Callable[[Any, Sequence[Sequence[int]], dict[str, Any]], Any]) -> None:
    """`split(parent, teams, options)` stands in for `split_group`. The options are `new_group`'s."""

    def adapt(original: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        parent, teams = options.pop("parent_pg", None) or dist.group.WORLD, options.pop("split_ranks", None)
        if not teams:
            return original(*args, **kwargs)  # which says what is wrong
        if "sort_ranks" in inspect.signature(dist.new_group).parameters:
            options["sort_ranks"] = False
        return split(parent, teams, options)

    patches.wrap(c10d, "_get_split_source", lambda *_, **__: None)
    for module in (dist, c10d, dist.device_mesh):
        patches.wrap(module, "split_group", adapt, optional=module is dist.device_mesh)


def failure() -> traces.Failure | None:
    """What torch's watchdog has found. Before torch 2.7, only the flight recorder shows it."""
    errors = [backend.get_error().name for backend in groups.communicators() if hasattr(backend, "get_error")]
    return next((_FAILURES[error] for error in errors if error in _FAILURES), None)


def _handles(communicators: list[Any]) -> list[ctypes.c_void_p]:
    """NCCL's own, for the backend that is the default since torch 2.15. An aborted one has none."""
    return [ctypes.c_void_p(at) for each in communicators if each.name() == "nccl2" and (at := each.comm_ptr)]


def set_abort_flags(communicators: list[Any]) -> None:
    """Ends their kernels, and the calls that wait on the host, without a call to CUDA. `abort` must follow.

    The newer backend's `abort` first joins its watchdog, which may wait for CUDA, and then takes a mutex, which a call
    that is connecting holds. Inside an NCCL group, ncclCommAbort only sets the flag, and leaves the freeing to the
    group's end. That never comes, since a group belongs to its thread. ncclCommRevoke would clear the flag again.
    """

    def set_flags() -> None:
        libraries.function("ncclGroupStart")()
        for handle in handles:
            libraries.function("ncclCommAbort")(handle)

    if handles := _handles(communicators):
        thread = threading.Thread(target=set_flags, name="hpc-abort", daemon=True)
        thread.start()
        thread.join()


def prove() -> None:
    recipes = groups.note_creations()
    replace_splits(lambda *_: None)
    set_next_group_number(70)
    dist.destroy_process_group(dist.new_group([0], backend="gloo"))
    require(recipes[0].name == "70", "groups are numbered in another way")
    again, _ = recipes[0].create("gloo", dist.HashStore())
    set_members(again, (0,))
    require(dist.get_process_group_ranks(again) == [0], "a group could not be made again")
    dist.all_reduce(torch.ones(1), group=again)


def prove_on_gpu() -> None:
    """With the default group. An abort itself would cost each start a second communicator."""
    communicators, size = groups.communicators(), ctypes.c_int()
    require(communicators and all(callable(each.abort) for each in communicators), "no NCCL group was found")
    require(failure() is None, "a sound group counts as failed")
    for handle in _handles(communicators):
        libraries.function("ncclCommCount")(handle, ctypes.byref(size))
        require(size.value == dist.get_world_size(), "NCCL doesn't know torch's communicator")
