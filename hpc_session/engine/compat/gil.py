"""Asks CUDA, and waits for the GPU, without Python's lock. A thread that held it would silence the whole rank.

Even a query can wait. A kernel is loaded at its first launch, which holds the context's lock until the GPU has finished
its work, and that may be a stuck collective. torch's own queries keep Python's lock meanwhile.
"""

import ctypes
import io
from collections.abc import Callable
from typing import Any

import torch

from hpc_session.engine import patches, switches
from hpc_session.engine.compat import find, libraries, require

_NOT_READY = 600


def _call(name: str, *arguments: Any) -> bool:
    """False if the work is not ready. An error raises, in torch's words."""
    if status := libraries.function(name)(*arguments):
        libraries.function("cudaGetLastError")()  # or torch's next call on this thread would raise it
    if status not in (0, _NOT_READY):
        describe = libraries.function("cudaGetErrorString")
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA error: {describe(status).decode()}")
    return not status


def has_passed(event: Any) -> bool:
    if not switches.is_on("gil"):
        return bool(event.query())
    return _call("cudaEventQuery", ctypes.c_void_p(event.cuda_event))


def is_idle(stream: Any) -> bool:
    if not switches.is_on("gil"):
        return bool(stream.query())
    return _call("cudaStreamQuery", ctypes.c_void_p(stream.cuda_stream))


def seconds_between(first: Any, second: Any) -> float:
    if not switches.is_on("gil"):
        return float(first.elapsed_time(second)) / 1000
    milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(each.cuda_event) for each in (first, second))
    _call("cudaEventElapsedTime", ctypes.byref(milliseconds), *events)
    return milliseconds.value / 1000


def set_device(device: torch.device) -> None:
    if switches.is_on("gil"):
        _call("cudaSetDevice", device.index)
    else:
        torch.cuda.set_device(device)


def _synchronize(data: Any) -> None:
    if data.is_cuda:
        torch.cuda.current_stream(data.device).synchronize()


def before_blocking_copies(prepare: Callable[[Any], None] = _synchronize) -> None:
    """torch.save, torch.load, pickle and DTensor wait for the GPU with the lock. `synchronize` doesn't."""
    distributed = find("torch.distributed.tensor", "DTensor")

    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        for data in () if torch.compiler.is_compiling() else args[:2]:
            if isinstance(data, torch.UntypedStorage | distributed):
                prepare(data)
        return original(*args, **kwargs)

    for name in ("copy_", "_write_file", "_set_from_file"):
        patches.wrap(torch.UntypedStorage, name, around)
    for name in ("item", "cpu", "__bool__", "__float__", "__int__"):
        patches.wrap(distributed, name, around)


def prove() -> None:
    seen: list[Any] = []
    before_blocking_copies(seen.append)
    torch.save(torch.ones(1), file := io.BytesIO(), _use_new_zipfile_serialization=False)  # as pickle does
    saved = len(seen)
    torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    require(0 < saved < len(seen), "saving and loading copy in another way")


def prove_on_gpu(device: torch.device) -> None:
    set_device(device)
    stream = torch.cuda.default_stream(device)
    first, second = (stream.record_event(torch.cuda.Event(enable_timing=True)) for _ in range(2))
    stream.synchronize()
    require(has_passed(second) and is_idle(stream), "CUDA's queries give other answers than torch's")
    require(abs(seconds_between(first, second) - first.elapsed_time(second) / 1000) < 1e-6, "CUDA's times differ")
