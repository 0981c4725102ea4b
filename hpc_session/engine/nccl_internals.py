"""The uses of torch's private API that only ranks on GPUs need."""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from hpc_session import wire
from hpc_session.engine.internals import backend_of, c10d, wrap

_FAILURES: dict[str, wire.Failure] = {"COMM_ERROR": "network", "REMOTE_ERROR": "network", "TIMEOUT": "timeout"}


def communicators() -> list[Any]:
    """The NCCL side of every group."""
    return [backend for group in list(c10d._world.pg_names) if (backend := backend_of(group, "nccl"))]


def failure() -> wire.Failure | None:
    """What torch's watchdog has found. Before torch 2.7, only the flight recorder shows it."""
    errors = [backend.get_error().name for backend in communicators() if hasattr(backend, "get_error")]
    return next((_FAILURES[error] for error in errors if error in _FAILURES), None)


def rename_backend(group: Any, name: str) -> None:
    """Sets what `get_backend` answers. Libraries compare that with "nccl"."""
    c10d._world.pg_map[group] = name, c10d._world.pg_map[group][1]


def keep_objects_on_nccl(applies: Callable[[], bool]) -> None:
    """torch would take all_gather_object to gloo, where a mismatch with other collectives can't be seen."""

    def choose(original: Any, group: Any = None) -> Any:
        named, _ = c10d._world.pg_map.get(group or dist.group.WORLD, ("", None))
        return "cuda" if named == "nccl" and applies() else original(group)

    wrap(c10d, "_get_object_coll_device", choose)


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

    wrap(c10d, "_get_split_source", lambda *_: None)
    for module in (dist, c10d, device_mesh):
        wrap(module, "split_group", adapt)


def wait_for_gpu_without_gil() -> None:
    """torch.save, torch.load and pickle hold the GIL while they wait for the GPU, which silences the side thread."""

    def synchronized(original: Any, *args: Any, **kwargs: Any) -> Any:
        for storage in args[:2]:
            if isinstance(storage, torch.UntypedStorage) and storage.is_cuda:
                torch.cuda.current_stream(storage.device).synchronize()
        return original(*args, **kwargs)

    for name in ("copy_", "_write_file", "_set_from_file"):
        wrap(torch.UntypedStorage, name, synchronized)


def is_closing_batch(stack: Iterable[FrameType]) -> bool:
    """An exception there would leave the batch half closed."""
    codes = (frame.f_code for frame in stack)
    return any(code.co_filename == __file__ and code.co_name in ("manage_batch", "end_batch") for code in codes)


def close_failed_batches() -> None:
    """torch leaves a batch, such as batch_isend_irecv's, open if it raises. No later collective would be launched."""

    @contextlib.contextmanager
    def manage_batch(original: Any, group: Any = None, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        with original(group, device, *args, **kwargs) as batch:
            try:
                yield batch
            except BaseException:
                group = group or dist.group.WORLD
                c10d._world.pg_coalesce_state.pop(group, None)
                if device:
                    with contextlib.suppress(dist.DistBackendError):  # the first error is the one to show
                        group._end_coalescing(device)
                raise

    def end_batch(original: Any, group: Any, *args: Any) -> Any:
        try:
            return original(group, *args)
        except dist.DistBackendError:
            # NCCL has closed the batch, but torch still counts it as open. Open one in NCCL alone, and close both.
            if start := getattr(ctypes.CDLL(None), "ncclGroupStart", None):
                start()
                backend_of(group, "nccl")._group_end()
            raise

    for module in (dist, c10d):
        wrap(module, "_coalescing_manager", manage_batch)
    wrap(dist.ProcessGroup, "_end_coalescing", end_batch)
