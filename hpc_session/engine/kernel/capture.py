"""A rank's standard output and error, from Python, C and subprocesses alike: all to the log, some to the cell."""

import codecs
import contextlib
import os
import re
import select
import sys
import threading
import time
from collections.abc import Callable

from hpc_session.engine.kernel import noise
from hpc_session.engine.recovery.rendezvous import NAMELESS
from hpc_session.protocol import cells, messages
from hpc_session.protocol.channel import Channel, Reader

LONGEST_LINE = 100_000
_BATCH = 0.04
_NESTED_BAR = re.compile(r"(?<!\n)\n++(\r[^\n]*?)(?:\x1b\[A)+")  # without the guards, blank lines cost n²


def _last_frame(line: str) -> str:
    """A line that redraws itself keeps its last state, after a carriage return that marks it as a progress bar."""
    return "\r" + line.rstrip("\r ").rpartition("\r")[2] if "\r" in line.rstrip("\r") else line


def _reopen(name: str, descriptor: int) -> None:
    setattr(sys, name, open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))  # noqa: SIM115


def replace_closed_streams() -> None:
    """A cell may leave a closed file in their place, and the kernel's own code would fail on that."""
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        if getattr(getattr(sys, name), "closed", False) is True:
            _reopen(name, descriptor)


class _Pipe:
    def __init__(self, name: str, reader: int) -> None:
        self.name, self.reader = name, reader
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.partial = ""

    def split(self, text: str) -> list[str]:
        text = (self.partial + text).replace("\r\n", "\n")
        if "\x1b[A" in text:
            text = _NESTED_BAR.sub(r"\1", text).replace("\x1b[A", "")
        lines = text.split("\n")
        if "\r" in text:
            lines = [*map(_last_frame, lines[:-1]), _last_frame(lines[-1]) + "\r" * lines[-1].endswith("\r")]
        self.partial = lines.pop()
        return lines + self.rest() if len(self.partial) > LONGEST_LINE else lines

    def rest(self) -> list[str]:
        rest, self.partial = self.partial.rstrip("\r"), ""
        return [rest] if rest else []


class Capture:
    def __init__(self, channel: Channel, pipes: dict[str, tuple[int, int]]) -> None:
        self.publish: Callable[[cells.FromRank], None] = lambda _: None
        self.muted = True
        self._channel = channel
        self._lock = threading.RLock()
        self._reader = Reader(1 << 20)
        self._budget = self._left = 0
        self._streams = [_Pipe(name, reader) for name, (reader, _) in pipes.items()]
        for number, (name, (_, writer)) in enumerate(pipes.items(), start=1):
            os.dup2(writer, number)
            os.close(writer)
            _reopen(name, number)
        threading.Thread(target=self._watch, name="hpc-output", daemon=True).start()

    def _watch(self) -> None:
        readers = [stream.reader for stream in self._streams]
        while True:
            select.select(readers, [], [])
            time.sleep(_BATCH)
            while self._drain() >= 1 << 16:
                pass

    def begin(self, budget: int) -> None:
        """A budget of 0 hides this rank."""
        with self._lock:
            self.flush()
            self._budget = self._left = budget
            self.muted = not budget

    def cleared(self) -> None:
        self._left = self._budget

    def spend(self, size: int) -> bool:
        """Whether so much more text may be shown."""
        with self._lock:
            if self.muted or self._left <= 0:
                return False
            self._left -= size
            if self._left <= 0:
                self.publish(cells.Flood())
            return True

    def flush(self) -> None:
        """Sends all that was written so far, ending any unfinished line."""
        for file in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # users replace and close them
                file.flush()
        with self._lock:
            self._drain()
            for stream in self._streams:
                if rest := stream.rest():
                    self._channel.send(messages.Log("\n"))
                    self._show(stream, rest)

    def _drain(self) -> int:
        total = 0
        with self._lock:
            for stream in self._streams:
                with contextlib.suppress(BlockingIOError):
                    data = self._reader.read(stream.reader)
                    total += len(data)
                    text = NAMELESS.sub("", stream.decode(data))
                    self._channel.send(messages.Log(text))
                    self._show(stream, stream.split(noise.without_torch_logs(text)))
        return total

    def _show(self, stream: _Pipe, lines: list[str]) -> None:
        if self.muted or self._left <= 0:
            return
        shown, size = [], 0
        for line in lines:
            if size >= self._left:
                break
            shown.append(line[: self._left - size])
            size += len(line) + 1
        self.publish(cells.Text(stream.name, shown, stream.partial[-500:]))
        self.spend(size)
