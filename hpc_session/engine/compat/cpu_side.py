"""Makes an NCCL group that also has gloo act as a plain NCCL group does."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine import patches
from hpc_session.engine.compat import require
from hpc_session.engine.compat.groups import c10d


def rename_backend(group: Any, name: str) -> None:
    """Sets what `get_backend` answers. Libraries compare that with "nccl"."""
    c10d._world.pg_map[group] = name, *c10d._world.pg_map[group][1:]


def prefer_gpu(for_objects: Callable[[], bool]) -> None:
    """Where a group has both backends, torch picks the CPU."""

    def is_nccl(group: Any) -> bool:
        return bool(c10d._world.pg_map.get(group or dist.group.WORLD, [""])[0] == "nccl")

    def object_device(original: Any, group: Any = None) -> Any:
        return "cuda" if is_nccl(group) and for_objects() else original(group)

    def default_device(original: Any, group: Any = None) -> Any:  # where a checkpoint is loaded into meta tensors
        return torch.device("cuda") if is_nccl(group) else original(group)

    patches.wrap(c10d, "_get_object_coll_device", object_device)
    for module in (c10d, sys.modules.get("torch.distributed.fsdp._optim_utils")):
        patches.wrap(module, "_get_pg_default_device", default_device, optional=module is not c10d)


def prove() -> None:
    asked: list[None] = []
    prefer_gpu(lambda: bool(asked.append(None)))  # type: ignore[func-returns-value]
    with warnings.catch_warnings(action="ignore"):  # it is deprecated, which would fill the job's log
        require(c10d._get_pg_default_device(dist.group.WORLD).type == "cpu", "a gloo group has another device")
    rename_backend(group := dist.new_group(backend="gloo"), "nccl")
    dist.all_gather_object([None], 1, group)
    require(dist.get_backend(group) == "nccl" and asked, "a group's device is chosen in another way")
