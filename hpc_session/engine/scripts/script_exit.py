"""Ends a script as Python's exit would: threads and processes finish, exit handlers run, and files are flushed."""

import atexit
import contextlib
import ctypes
import multiprocessing
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from hpc_session.engine import finalization, frames, patches, sources, user_threads

Handler = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@contextlib.contextmanager
def as_at_exit() -> Iterator[None]:
    handlers: list[Handler] = []
    real, earlier = (atexit.register, atexit.unregister), user_threads.awaited_at_exit()
    is_running = True

    def register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_running or _is_for_a_library(function):
            return real[0](function, *args, **kwargs)
        handlers.append((function, args, kwargs))
        return function

    def unregister(function: Callable[..., Any], /) -> None:
        handlers[:] = [handler for handler in handlers if handler[0] != function]
        real[1](function)

    patches.replace(atexit, "register", register)
    patches.replace(atexit, "unregister", unregister)
    try:
        yield
        finalization.join_threads(earlier)  # not after a failure, when they may wait for other ranks
    finally:
        try:
            _run(handlers)
        finally:
            is_running = False
            atexit.register, atexit.unregister = real
            finalization.finish_files(close=False)


@contextlib.contextmanager
def ending_helpers() -> Iterator[None]:
    """The processes and daemon threads that the script's own code has started. A library's may serve the next run."""
    real, started, earlier = BaseProcess.start, list[BaseProcess](), user_threads.in_users_code()

    def start(process: BaseProcess) -> None:
        real(process)
        started.extend([process] if frames.is_users(sys._getframe(1)) else [])

    patches.replace(BaseProcess, "start", start)
    try:
        yield
        for process in started:
            if not process.daemon and process in multiprocessing.active_children():
                process.join()
    finally:
        patches.replace(BaseProcess, "start", real)
        for process in set(started).intersection(multiprocessing.active_children()):
            process.terminate()
        for thread in user_threads.in_users_code() - earlier:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


def _is_for_a_library(function: object) -> bool:
    """What a library sets up as it is imported must last, since it won't be imported again."""
    if getattr(function, "__self__", None) is weakref.finalize:
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            return frame.f_globals.get("__name__") != "__main__" and sources.is_library(frame.f_code.co_filename)
    return False


def _run(handlers: list[Handler]) -> None:
    while handlers:
        function, args, kwargs = handlers.pop()
        try:
            function(*args, **kwargs)
        except SystemExit:
            continue
        except Exception as error:
            shown = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
            print("An exit handler failed:\n", *shown, sep="", end="", file=sys.stderr)
