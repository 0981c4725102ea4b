"""Where output goes: a notebook, or a terminal."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol import messages
from hpc_session.protocol.outcomes import Remark
from hpc_session.util.wording import for_session

_slot = contextvars.ContextVar("slot", default="")


@contextlib.contextmanager
def about(slot: str) -> Iterator[None]:
    """The commands in what is said or raised meanwhile are for this one of the notebook's sessions."""
    token = _slot.set(slot)
    try:
        yield
    except (HpcSessionError, Interrupted) as error:
        error.args = (for_session(str(error), slot),)
        raise
    finally:
        _slot.reset(token)


def worded(text: str) -> str:
    return messages.printable(for_session(text, _slot.get()))


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def kernel() -> Any:
    return getattr(shell(), "kernel", None)


def say(text: str, stream: str = "stdout") -> None:
    # Flushing keeps the two streams in order.
    print(worded(text) + "\n", end="", file=getattr(sys, stream), flush=True)


def tell(remarks: Iterable[Remark]) -> None:
    for remark in remarks:
        say(remark.text, "stderr")


def publish(data: dict[str, Any], metadata: Any = None, display_id: str | None = None, update: bool = False) -> None:
    if kernel():
        transient = {"display_id": display_id} if display_id else None
        shell().display_pub.publish(data, metadata or {}, transient=transient, update=update)
    elif data.get("text/plain") and not update:
        say(data["text/plain"])


class Screen:
    """Where a cell's output appears: under the cell that is running, or on the terminal."""

    @property
    def is_rich(self) -> bool:
        """Whether it can show displays, and change them."""
        return bool(kernel())

    def can_redraw(self, stream: str) -> bool:
        return self.is_rich or getattr(sys, stream).isatty()

    def parent(self) -> dict[str, Any]:
        """The front end's request that the output belongs to."""
        return kernel().get_parent() if kernel() else {}

    def write(self, text: str, stream: str) -> None:
        getattr(sys, stream).write(text)

    def flush(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    def say(self, text: str, stream: str = "stdout") -> None:
        self.write(worded(text) + "\n", stream)
        self.flush()

    def publish(self, data: dict[str, Any], metadata: Any, display_id: str | None, update: bool = False) -> None:
        publish(data, metadata, display_id, update)

    def clear(self, wait: bool) -> None:
        if kernel():
            shell().display_pub.clear_output(wait=wait)


class EarlierCell(Screen):
    """Under the notebook's cell that runs now, also when others have run since."""

    def __init__(self, parent: dict[str, Any] | None = None) -> None:
        self._parent = parent or super().parent()

    def parent(self) -> dict[str, Any]:
        return self._parent

    def _send(self, kind: str, **content: Any) -> None:
        kernel().session.send(kernel().iopub_socket, kind, content, parent=self._parent)

    def write(self, text: str, stream: str) -> None:
        self._send("stream", name=stream, text=text)

    def flush(self) -> None:
        pass

    def publish(self, data: dict[str, Any], metadata: Any, display_id: str | None, update: bool = False) -> None:
        kind, transient = "update_display_data" if update else "display_data", {"display_id": display_id}
        self._send(kind, data=data, metadata=metadata or {}, transient=transient if display_id else {})

    def clear(self, wait: bool) -> None:
        self._send("clear_output", wait=wait)


class StatusLine:
    """A last line that is drawn again in place, where that is possible."""

    def __init__(self, screen: Screen | None = None) -> None:
        self._screen = screen or Screen()
        self._text, self._stream, self._drawn = "", "stdout", 0.0

    def draw(self, text: str, stream: str = "stdout", every: float = 0.2) -> None:
        if text == self._text or time.monotonic() - self._drawn < every or not self._screen.can_redraw(stream):
            return
        if stream != self._stream:
            self.erase()
        self._screen.write("\r" + text.ljust(len(self._text)), stream)
        self._screen.flush()
        self._text, self._stream, self._drawn = text, stream, time.monotonic()

    def erase(self) -> None:
        if self._text:
            self._screen.write("\r" + " " * len(self._text) + "\r", self._stream)
            self._screen.flush()
            self._text = ""
