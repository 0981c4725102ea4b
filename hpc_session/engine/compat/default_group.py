"""Puts another group in the place of torch's default one, and destroys neither."""

from typing import Any

import torch.distributed as dist

from hpc_session.engine.compat import require

c10d: Any = dist.distributed_c10d


def swap(group: Any, next_number: int) -> tuple[Any, int]:
    """`next_number` names the next new group. Returns the two that it replaces."""
    before = dist.group.WORLD, c10d._world.group_count
    c10d._update_default_pg(group)
    c10d._world.group_count = next_number
    return before


def prove() -> None:
    before = swap(None, 90)
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    finally:
        other, _ = swap(*before)
    require(other.group_name == "90" and dist.group.WORLD is before[0], "the default group was not swapped")
