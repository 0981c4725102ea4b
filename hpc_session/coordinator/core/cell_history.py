"""The output and the outcomes of the latest cells, for a notebook that was away. Pure.

The ranks' messages are kept as they came, with their times, so that a client merges them as it would have at once.
"""

import itertools

from msgspec.structs import replace

from hpc_session.protocol import cell_link, messages

KEPT = 3  # so that a client can read a cell to its end while the next ones run
MAX_BYTES = 32 << 20  # for each cell
_PAGE = 4 << 20
_ENTRY_COST = 200


class Transcript:
    def __init__(self, cell: int, title: str, ranks: list[int] | None, show: list[int] | None, world_size: int) -> None:
        shown, is_labelled = cell_link.shown_ranks(ranks, show, world_size)
        self.head = messages.Transcript(cell=cell, title=title, shown=shown, is_labelled=is_labelled)
        self.latest = 0  # entry's number
        self._entries: dict[int, messages.Entry] = {}
        self._replaceable: dict[tuple[int | None, str], int] = {}
        self._size = self._cleared = 0
        self._oldest = 1

    def add(self, rank: int | None, kind: str, content: str, replaces: str, now: float) -> None:
        self.latest += 1
        self._entries[self.latest] = messages.Entry(self.latest, now, rank, kind, content)
        self._size += len(content) + _ENTRY_COST
        if replaces:
            self._drop(self._replaceable.get((rank, replaces), 0))
            self._replaceable[rank, replaces] = self.latest
        if kind == "clear_output" and [rank] == self.head.shown[:1]:
            # Only up to the one before: other ranks may be ahead of this one.
            while self._oldest < self._cleared:
                self._drop_oldest()
            self._cleared = self.latest
        while self._size > MAX_BYTES:
            self.head.is_shortened = True
            self._drop_oldest()

    def _drop(self, number: int) -> None:
        if entry := self._entries.pop(number, None):
            self._size -= len(entry.content) + _ENTRY_COST

    def _drop_oldest(self) -> None:
        self._drop(self._oldest)
        self._oldest += 1

    def whole(self, now: float, is_final: bool) -> messages.Transcript:
        return replace(self.head, entries=list(self._entries.values()), time=now, is_final=is_final)

    def page(self, after: int, now: float) -> messages.Transcript:
        unread = list(itertools.takewhile(lambda entry: entry.number > after, reversed(self._entries.values())))
        entries, size = [], 0
        while unread and size < _PAGE:
            entries.append(unread.pop())
            size += len(entries[-1].content) + _ENTRY_COST
        return replace(self.head, entries=entries, has_more=bool(unread), time=now)


class Transcripts:
    def __init__(self) -> None:
        self.before_end: Transcript | None = None
        self._users: dict[int, Transcript] = {}

    @property
    def last(self) -> Transcript | None:
        return next(reversed(self._users.values()), None)

    def get(self, cell: int) -> Transcript | None:
        return self.before_end if self.before_end and self.before_end.head.cell == cell else self._users.get(cell)

    def begin(self, cell: int, begin: messages.Begin, world_size: int) -> None:
        """Calls of our own, such as a pull's, don't count as cells here."""
        if begin.deed and begin.deed.kind in ("code", "script"):
            self._users[cell] = Transcript(cell, _title(begin.deed), begin.ranks, begin.show, world_size)
            self._users = dict(list(self._users.items())[-KEPT:])

    def hear(self, rank: int, shown: messages.Shown, now: float) -> None:
        if (transcript := self.get(shown.cell)) and not transcript.head.outcome:
            transcript.add(rank, shown.kind, shown.content, shown.replaces, now)

    def note(self, cell: int, text: str, now: float) -> None:
        if transcript := self.get(cell):
            transcript.add(None, "", text, "", now)

    def conclude(self, outcome: messages.Outcome) -> None:
        if transcript := self.get(outcome.cell):
            transcript.head.outcome = outcome


def _title(deed: messages.Deed) -> str:
    first = deed.text.strip().partition("\n")[0]
    return ("%hpc_ddp run " if deed.kind == "script" else "") + first[:80]
