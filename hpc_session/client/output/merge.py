"""Merges the ranks' output: what several ranks produce appears once, and each rank's order is kept. Pure."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hpc_session.protocol import messages

T = TypeVar("T", bound=Hashable)
HOLD = 0.6  # how long an item waits for the other ranks to produce it too
HOLD_COMMON = 3.0  # once most ranks have it, the rest are probably only late


@dataclass
class Shared:
    """One display in the notebook, and each rank's latest content for it."""

    display_id: str = ""  # empty until it is shown
    owner: int = -1
    is_cleared: bool = False
    is_bar: bool = False
    contents: dict[int, dict[str, Any]] = field(default_factory=dict)

    def versions(self) -> list[tuple[list[int], dict[str, Any]]]:
        """The contents that differ, each with its ranks; the owner's first. One progress bar is enough."""
        by_data = defaultdict(list)
        for rank in sorted(self.contents, key=lambda rank: (rank != self.owner, rank)):
            by_data[messages.encode(self.contents[rank]["data"])].append(rank)
        if self.is_bar and not any(b"<table" in data for data in by_data):  # a Trainer's has its losses
            return []
        return [(sorted(ranks), self.contents[ranks[0]]) for ranks in by_data.values()]


class Updates:
    """Displays that the ranks update. Those that begin alike are shown as one, which follows one of the ranks."""

    def __init__(self) -> None:
        self._by_beginning: dict[tuple[str | bytes, int], Shared] = {}
        self._by_id: dict[tuple[int, str], Shared] = {}
        self._counts: Counter[tuple[int, str | bytes]] = Counter()

    def begin(self, rank: int, display_id: str, text: str | bytes, content: dict[str, Any]) -> Shared:
        self._counts[rank, text] += 1
        shared = self._by_beginning.setdefault((text, self._counts[rank, text]), Shared())
        self._by_id[rank, display_id], shared.contents[rank] = shared, content
        return shared

    def find(self, rank: int, display_id: str | None) -> Shared | None:
        return self._by_id.get((rank, display_id or ""))

    def forget_shown(self) -> None:
        """They have been cleared."""
        for shared in self.shown():
            shared.is_cleared = True

    def shown(self) -> list[Shared]:
        return [shared for shared in self._by_beginning.values() if shared.display_id and not shared.is_cleared]


class Merger(Generic[T]):
    def __init__(self, ranks: Iterable[int]) -> None:
        self._open = set(ranks)
        self._queues: dict[int, deque[tuple[T, float]]] = {}  # only the ranks with something queued
        self._counts: dict[int, Counter[T]] = {rank: Counter() for rank in self._open}

    def add(self, rank: int, items: Iterable[T], now: float) -> None:
        for item in items:
            self._queues.setdefault(rank, deque()).append((item, now))
            self._counts[rank][item] += 1

    def close(self, rank: int) -> None:
        self._open.discard(rank)

    def ready(self, now: float) -> Iterator[tuple[T, list[int]]]:
        """Items with the ranks that produced them. An infinite `now` gives all that is queued."""
        while self._queues:
            rank = min(self._queues)
            if now - self._queues[rank][0][1] < HOLD:
                oldest = min(self._queues, key=lambda other: self._queues[other][0][1])
                rank = oldest if now - self._queues[oldest][0][1] >= HOLD else rank
            waited = now - self._queues[rank][0][1]
            item = self._next(rank)
            ranks = sorted(other for other, queue in self._queues.items() if queue[0][0] == item)
            hold = HOLD_COMMON if 2 * len(ranks) > len(self._counts) else HOLD
            if waited < hold and not self._open.issubset(ranks):
                return
            for other in ranks:
                self._queues[other].popleft()
                self._counts[other][item] -= 1
                if not self._counts[other][item]:
                    del self._counts[other][item]
                if not self._queues[other]:
                    del self._queues[other]
            yield item, ranks

    def _next(self, rank: int) -> T:
        """This rank's first item, unless another rank has that further back, behind something of its own."""
        item = self._queues[rank][0][0]
        for other, queue in self._queues.items():
            if (theirs := queue[0][0]) != item and item in self._counts[other] and theirs not in self._counts[rank]:
                return theirs
        return item


class Repeats:
    """Recognizes an item that comes too late to be merged. What a rank itself repeats is no such item."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, Counter[int]] = {}

    def is_behind(self, key: Hashable, ranks: Iterable[int]) -> bool:
        """Whether these ranks produce the item too, and another has done so more often."""
        counts = self._counts.get(key, Counter())
        return all(0 < counts[rank] < max(counts.values(), default=0) for rank in ranks)

    def is_late(self, key: Hashable, ranks: Iterable[int]) -> bool:
        counts = self._counts.setdefault(key, Counter())
        shown = max(counts.values(), default=0)
        counts.update(ranks)
        return max(counts.values()) == shown
