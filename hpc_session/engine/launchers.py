"""A leftover `mp.spawn` or `notebook_launcher` runs its function once on each rank, since those exist already."""

import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import DataLoader

from hpc_session.engine import patches
from hpc_session.engine.compat import require
from hpc_session.engine.compat.frameworks import set_accelerate_aside

_BETWEEN_PROCESSES = re.compile(r"(torch\.)?multiprocessing\.(queue|managers|shared|connection|synchronize)")
_RESULTS = 1 << 20  # elements. A larger tensor is taken for data, and not copied to see whether it changes
_NOT_SHARED = (
    "{} runs its function on the ranks, and each has its own copy of the arguments, so results can't be collected in "
    "{}. Keep them in a global variable, and use `%hpc_ddp pull NAME --rank all`, or dist.all_gather_object."
)


def adapt_torch(on_all_ranks: Callable[[], bool]) -> None:
    def spawn(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = _arguments(original, args, kwargs)
        is_for_one_node = call["nprocs"] == int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        _require_fit("mp.spawn", None if is_for_one_node else call["nprocs"], on_all_ranks())
        if not call["join"]:
            raise RuntimeError("mp.spawn runs its function on this rank, and so can't have join=False. Leave that out.")
        _call("mp.spawn", call["fn"], (int(os.environ["LOCAL_RANK" if is_for_one_node else "RANK"]), *call["args"]))

    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        for name in ("spawn", "start_processes"):
            patches.wrap(module, name, spawn)


def prove() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    adapt_torch(lambda: True)
    torch.multiprocessing.spawn((calls := list[int]()).append)
    require(calls == [0], "its function was not called here")


def adapt_accelerate(on_all_ranks: Callable[[], bool], module: Any) -> None:
    def launch(original: Any, *args: Any, **kwargs: Any) -> None:
        call = _arguments(original, args, kwargs)
        each = call["num_processes"]
        _require_fit(original.__name__, each and each * call.get("num_nodes", 1), on_all_ranks())
        precision = call.get("mixed_precision", "no").lower()
        restore = set_accelerate_aside()
        try:
            with module.patch_environment(**({} if precision == "no" else {"accelerate_mixed_precision": precision})):
                _call(original.__name__, call["function"], call["args"])
        finally:
            restore()

    for name in ("notebook_launcher", "debug_launcher"):
        patches.wrap(module, name, launch)


def _call(launcher: str, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    """Real processes would share queues and tensors with their parent. Here each rank has made its own."""
    given, is_alone = list(_parts((arguments, _bound_to(function)))), os.environ["WORLD_SIZE"] == "1"
    tensors = [
        each for each in given if isinstance(each, torch.Tensor) and each.is_cpu and each.layout == torch.strided
    ]
    is_shared = any(_BETWEEN_PROCESSES.match(type(each).__module__) for each in (*given, *_used_by(function)))
    if not is_alone and (is_shared or any(tensor.is_shared() for tensor in tensors)):
        raise RuntimeError(_NOT_SHARED.format(launcher, "a queue, a shared tensor or the like"))
    watched = tensors if launcher == "mp.spawn" else []  # which shares all tensors that it is given
    before = [(each, each.clone()) for each in watched if type(each) is torch.Tensor and each.numel() <= _RESULTS]
    if not dist.is_initialized():
        dist.init_process_group()
    dist.barrier()  # if only some ranks make this call, the cell fails instead of doing a part of the work
    function(*arguments)
    if not is_alone and not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in before):
        raise RuntimeError(_NOT_SHARED.format(launcher, "a tensor that its function has written to"))


def _bound_to(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values()]
    return [function.__self__] if inspect.ismethod(function) else []


def _used_by(function: Any) -> list[Any]:
    """Its globals and its closure, which a forked process would inherit."""
    if not inspect.isfunction(function):
        return []
    found = inspect.getclosurevars(function)
    return [*found.globals.values(), *found.nonlocals.values()]


def _parts(value: Any, depth: int = 5) -> Iterator[Any]:
    yield value
    if isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif depth and not isinstance(value, torch.Tensor | type | ModuleType | DataLoader | torch.optim.Optimizer):
        inner = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        for part in itertools.islice(inner.values() if isinstance(inner, dict) else inner, 100):
            yield from _parts(part, depth - 1)


def _arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _require_fit(launcher: str, processes: int | None, is_on_all_ranks: bool) -> None:
    size = int(os.environ["WORLD_SIZE"])
    if not is_on_all_ranks:
        raise RuntimeError(f"{launcher} needs all ranks, and this cell runs on some only. Leave --ranks out.")
    if processes not in (None, size):
        raise RuntimeError(
            f"{launcher} asks for {processes} processes, but the session's {size} ranks are running already. Ask for "
            f"{size}, or call the function directly: it then runs once on each rank."
        )
