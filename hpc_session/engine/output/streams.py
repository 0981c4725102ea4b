"""`sys.stdout` and `sys.stderr`. They go into two pipes, which by themselves would lose the order between them."""

import io
import os
import sys
from collections.abc import Callable
from typing import ClassVar


class PipeStream(io.TextIOWrapper):
    """The standard output's pipe is read first, so only a write there can overtake an earlier one."""

    drain: ClassVar[Callable[[], object]] = staticmethod(lambda: None)
    has_unread_error: ClassVar[bool] = False

    def __init__(self, descriptor: int) -> None:
        super().__init__(open(descriptor, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
        self._is_error, self._pid, self.mode = descriptor == 2, os.getpid(), "w"  # type: ignore[misc]

    def write(self, text: str) -> int:
        if self._is_error:
            PipeStream.has_unread_error = True
        elif PipeStream.has_unread_error and os.getpid() == self._pid:
            PipeStream.has_unread_error = False
            PipeStream.drain()
        return super().write(text)


def reopen(name: str, descriptor: int) -> None:
    setattr(sys, name, PipeStream(descriptor))


def replace_closed() -> None:
    """A cell may leave a closed file in their place, and the kernel's own code would fail on that."""
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        if getattr(getattr(sys, name), "closed", False) is True:
            reopen(name, descriptor)
