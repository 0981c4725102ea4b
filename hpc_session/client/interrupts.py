"""Takes the stop button over for a while."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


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
