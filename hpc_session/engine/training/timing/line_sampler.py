"""Samples the main thread's stack, to find the lines of the user's that take the time."""

import linecache
import os
import threading
import time
from collections import Counter

from hpc_session.engine import frames
from hpc_session.protocol import messages

_EVERY = 0.005
_KEPT = 30


class LineSampler(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="hpc-profile", daemon=True)
        self._seconds: dict[tuple[str, int], float] = {}
        self._is_over = threading.Event()

    def run(self) -> None:
        then = time.monotonic()
        while not self._is_over.wait(_EVERY):
            # By the time that has passed, since a thread that holds Python's lock makes a sample late.
            now, line = time.monotonic(), _users_line()
            if line:
                self._seconds[line] = self._seconds.get(line, 0) + now - then
            then = now

    def finish(self) -> list[tuple[str, str, float]]:
        self._is_over.set()
        self.join()
        found = []
        for (file, number), seconds in Counter(self._seconds).most_common(_KEPT):
            name = (
                file.strip("<>")
                if file.startswith("<")
                else "/".join(file.removeprefix(f"{os.getcwd()}/").split("/")[-2:])
            )
            code = linecache.getline(file, number).strip()[:200]
            found.append((messages.printable(f"{name}, line {number}"), messages.printable(code), float(seconds)))
        return found


def _users_line() -> tuple[str, int] | None:
    """The innermost, in a cell, a script or a module that no library has brought."""
    for frame in reversed(frames.main_stack()):
        if frames.is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno or 0
    return None
