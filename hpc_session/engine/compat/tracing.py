"""torch's flight recorder, and for `hook_recorder`, which takes its place since torch 2.15, a batch's ends."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from hpc_session.engine import patches

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


def dump(backend: str, entries: bool) -> dict[str, Any]:
    """Never with stack traces, which take seconds. With entries, NCCL's asks CUDA while it holds Python's lock."""
    return dict(pickle.loads(getattr(torch._C._distributed_c10d, _DUMPS[backend])(entries, False, False)))


def around_batches(begin: Callable[[], None], end: Callable[[Callable[[], Any]], Any]) -> None:
    """Sends and receives in between are launched together at the end. `end` gets the call that does so."""

    def start(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        begin()
        return result

    def finish(original: Any, *args: Any, **kwargs: Any) -> Any:
        return end(functools.partial(original, *args, **kwargs))

    patches.wrap(torch.distributed.ProcessGroup, "_start_coalescing", start)
    patches.wrap(torch.distributed.ProcessGroup, "_end_coalescing", finish)
