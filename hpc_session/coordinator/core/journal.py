"""The cells that the present ranks have run, with their outcomes. It outlasts a kernel's restart. Pure."""

from collections import deque

from msgspec.structs import replace

from hpc_session.protocol import messages

MAX_BYTES = 16 << 20
MAX_ENTRIES = 10_000


class JournalKeeper:
    def __init__(self, before_restart: int = 0) -> None:
        self._before_restart = before_restart
        self.used_cpu_side = False
        self._entries: deque[tuple[messages.JournalEntry, int]] = deque()  # each with its size
        self._size = self._dropped = 0

    def add(self, deed: messages.Deed, ranks: list[int] | None, outcome: messages.Outcome) -> None:
        entry = messages.JournalEntry(deed, ranks, replace(outcome, finished=[], glance=None))
        self._entries.append((entry, size := len(messages.encode(entry))))
        self._size += size
        while self._size > MAX_BYTES or len(self._entries) > MAX_ENTRIES:
            self._size -= self._entries.popleft()[1]
            self._dropped += 1

    def for_fresh_ranks(self) -> "JournalKeeper":
        ran = sum(entry.deed.kind == "code" for entry, _ in self._entries)
        return JournalKeeper(self._before_restart + self._dropped + ran)

    def read(self, has_before_end: bool) -> messages.Journal:
        entries = [entry for entry, _ in self._entries]
        return messages.Journal(entries, self._dropped, self._before_restart, self.used_cpu_side, has_before_end)
