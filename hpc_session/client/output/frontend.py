"""Where output goes: a notebook, or a terminal."""

import os
import sys
import time
from typing import Any

from hpc_session.protocol import messages


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def kernel() -> Any:
    return getattr(shell(), "kernel", None)


def notebook_identity() -> str | None:
    """The same after a kernel restart."""
    if not kernel():
        return None
    from ipykernel.connect import get_connection_file

    try:
        connection = get_connection_file()
    except (RuntimeError, OSError):
        connection = ""
    return messages.printable(os.environ.get("JPY_SESSION_NAME") or connection) or None


def say(text: str, stream: str = "stdout") -> None:
    # Flushing keeps the two streams in order.
    print(messages.printable(text) + "\n", end="", file=getattr(sys, stream), flush=True)


def publish(data: dict[str, Any], metadata: Any = None, display_id: str | None = None, update: bool = False) -> None:
    if kernel():
        transient = {"display_id": display_id} if display_id else None
        shell().display_pub.publish(data, metadata or {}, transient=transient, update=update)
    elif data.get("text/plain") and not update:
        say(data["text/plain"])


class StatusLine:
    """A last line that is drawn again in place, where that is possible."""

    def __init__(self) -> None:
        self._text, self._stream, self._drawn = "", "stdout", 0.0

    def draw(self, text: str, stream: str = "stdout", every: float = 0.2) -> None:
        file = getattr(sys, stream)
        if text == self._text or time.monotonic() - self._drawn < every or not (kernel() or file.isatty()):
            return
        if stream != self._stream:
            self.erase()
        file.write("\r" + text.ljust(len(self._text)))
        file.flush()
        self._text, self._stream, self._drawn = text, stream, time.monotonic()

    def erase(self) -> None:
        if self._text:
            getattr(sys, self._stream).write("\r" + " " * len(self._text) + "\r")
            getattr(sys, self._stream).flush()
            self._text = ""
