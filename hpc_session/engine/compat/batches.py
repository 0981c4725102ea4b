"""A batch of NCCL calls that an error has left open. Until it is closed, later calls are collected, and never run."""

import ctypes
import functools

import torch
import torch.distributed as dist

from hpc_session.engine.compat import groups, libraries, require
from hpc_session.engine.compat.groups import c10d


@functools.cache
def _open_in_nccl() -> ctypes.c_uint64:
    """The older backend's count, on the thread that first asks. The newer one closes NCCL's batch by itself."""
    if not any(each.name() == "nccl" for each in groups.communicators()):
        return ctypes.c_uint64(0)
    return ctypes.c_uint64.in_dll(libraries.of_torch(), "_ZN4c10d16ProcessGroupNCCL23ncclActiveGroupCounter_E")


def close() -> bool:
    """Returns whether the main thread had left one open. The groups must then be made again.

    torch opens a batch for batch_isend_irecv and for an uneven all_gather, and doesn't close it if a call inside
    raises. If the closing itself raises, NCCL has closed it and torch still counts it, so torch's own call won't do.
    """
    count = _open_in_nccl()
    was_open = bool(count.value or c10d._world.pg_coalesce_state)
    while count.value:
        libraries.function("ncclGroupEnd")()  # harmless if none is open
        count.value -= 1
    return was_open


def prove() -> None:
    c10d._world.pg_coalesce_state[dist.group.WORLD] = collected = []  # type: ignore[var-annotated]
    try:
        dist.all_reduce(torch.ones(1))
        require(collected and close(), "an open batch was not seen")
    finally:
        c10d._world.pg_coalesce_state.clear()


def prove_on_gpu() -> None:
    require(not close(), "a batch counts as open")
