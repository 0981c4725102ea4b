"""The latest moves and orders of a session, which `logs` shows. Pure."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from hpc_session.util.wording import name_ranks

KEPT = 500


@dataclass
class _Entry:
    at: float
    text: str
    ranks: set[int]


class EventLog:
    def __init__(self) -> None:
        self.now = 0.0  # set with each event
        self.changes = 0
        self._entries: deque[_Entry] = deque(maxlen=KEPT)

    def add(self, text: str, ranks: Iterable[int] = ()) -> None:
        """What happens to several ranks in a row is one entry."""
        self.changes += 1
        ranks, last = set(ranks), self._entries[-1] if self._entries else None
        if ranks and last and last.ranks and last.text == text and last.ranks.isdisjoint(ranks):
            last.ranks |= ranks
        else:
            self._entries.append(_Entry(self.now, text[:300], ranks))

    def render(self, wall_time: float) -> str:
        """`wall_time` is the time of day at the latest event."""
        lines = []
        for entry in self._entries:
            at = wall_time - (self.now - entry.at)
            who = f"{name_ranks(entry.ranks)}: " if entry.ranks else ""
            lines.append(f"{time.strftime('%F %T', time.localtime(at))}.{int(at % 1 * 1000):03} {who}{entry.text}\n")
        return "".join(lines)
