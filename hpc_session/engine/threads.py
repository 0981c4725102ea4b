"""Reads threads' stacks."""

import gc
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

_lock = threading.RLock()


def stacks_of(threads: Iterable[int | None]) -> dict[int, list[FrameType]]:
    """Innermost first. Python 3.11 can deadlock or crash if it collects garbage meanwhile (CPython's gh-106883)."""
    with _lock:
        must_pause = sys.version_info < (3, 12) and gc.isenabled()
        if must_pause:
            gc.disable()
        try:
            current = sys._current_frames()
            if threading.get_ident() in current:  # or a cycle would keep all frames, and their tensors, alive
                current[threading.get_ident()] = sys._getframe(1)
            return {ident: list(callers(current[ident])) for ident in threads if ident in current}
        finally:
            if must_pause:
                gc.enable()


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one outwards. Unlike `traceback.walk_stack`, it works out no line numbers."""
    while frame:
        yield frame
        frame = frame.f_back


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
