"""`logs -f`: the ranks' text as it is written, merged as in a cell, with the session's own log among it."""

import codecs
import time
from pathlib import Path

from hpc_session.client import frontend
from hpc_session.client.output.merge import Merger
from hpc_session.storage import records
from hpc_session.util.terminal_text import last_frame
from hpc_session.util.wording import span

MOST_RANKS = 64
_LINES_BEFORE = 10
_POLL = 0.25
_BAR_EVERY = 5.0  # a progress bar's line may not end for hours


class _Log:
    def __init__(self, path: Path) -> None:
        self._path, self._partial, self._shown_at = path, "", 0.0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._offset = max(0, (path.stat().st_size if path.exists() else 0) - 1000 * _LINES_BEFORE)
        self._is_new = True

    def read(self, now: float) -> list[str]:
        """The lines since the last call. At first, the last few."""
        try:
            with self._path.open("rb") as file:
                self._offset = self._offset if self._offset <= file.seek(0, 2) else 0  # it has been begun anew
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            data = b""
        self._offset += len(data)
        *lines, self._partial = (self._partial + self._decode(data)).split("\n")
        if "\r" in self._partial.rstrip("\r"):
            self._partial = "\r" + last_frame(self._partial)
            if data and now - self._shown_at >= _BAR_EVERY:
                lines, self._shown_at = [*lines, self._partial], now
        lines, self._is_new = lines[-_LINES_BEFORE:] if self._is_new else lines, False
        return [last_frame(line) for line in lines]


def follow(record: records.Record, rank: int | None, world_size: int) -> None:
    """Until the session has ended."""
    folder = records.folder((records.reload(record) or record).name)
    ranks = list(range(min(world_size, MOST_RANKS))) if rank is None else [rank]
    if rank is None and world_size > MOST_RANKS:
        frontend.say(f"Following the first {MOST_RANKS} ranks. --rank chooses another.", "stderr")
    logs, own = {number: _Log(folder / f"rank-{number}.log") for number in ranks}, _Log(folder / "session.log")
    merger: Merger[str] = Merger(ranks)
    while True:
        is_last, now = not _goes_on(record), time.monotonic()
        for number, log in logs.items():
            merger.add(number, log.read(now), now)
        merged = merger.ready(float("inf") if is_last else now)
        lines = [f"[{span(numbers)}] {line}" if len(ranks) > 1 else line for line, numbers in merged]
        if lines := lines + own.read(now):
            frontend.say("\n".join(lines))
        if is_last:
            return
        time.sleep(_POLL)


def _goes_on(record: records.Record) -> bool:
    if record.process.is_here:
        return record.process.is_alive
    return (current := records.reload(record)) is not None and current.ended is None
