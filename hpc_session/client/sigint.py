"""Takes the stop button over for a while."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

_LOOK_EVERY = 0.1


@contextlib.contextmanager
def handled_by(handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no interrupt comes here
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """An interrupt is raised only after the block."""
    pressed = threading.Event()
    with handled_by(pressed.set):
        yield
    if pressed.is_set():
        raise KeyboardInterrupt


def wait_for(event: threading.Event, timeout: float | None = None, announce: Callable[[], None] = lambda: None) -> bool:
    """As `event.wait`, which misses a press that comes just before it blocks, or that another thread receives.

    A press during `announce` counts too. Raised there, it could be swallowed by a finalizer.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    presses: list[None] = []
    with handled_by(lambda: presses.append(None)):
        announce()
        while not (presses or event.is_set()) and (left := deadline - time.monotonic()) > 0:
            event.wait(min(left, _LOOK_EVERY))
    if presses:
        raise KeyboardInterrupt
    return event.is_set()
