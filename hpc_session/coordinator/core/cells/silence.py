"""Ranks that wait for their GPU while they hold Python's lock. Pure.

A few of torch's calls do that, such as indexing with a tensor on the GPU. Behind a stuck collective, the rank's side
thread can then neither report nor abort. All that shows is that the rank doesn't answer while its GPU is busy, and its
stack, which its agent gets through a signal.
"""

from collections.abc import Iterable

from hpc_session.coordinator.core.membership.roster import Roster

SILENT_AFTER = 4.0
_BUSY = 50  # percent


class Silence:
    def __init__(self, ranks: Roster, began: float) -> None:
        self._ranks, self._began = ranks, began
        self.stacks: dict[int, str] = {}  # of the ranks that are silent now
        self._asked: set[int] = set()

    def seconds(self, rank: int, now: float) -> float:
        return now - max(self._ranks[rank].traced_at, self._began)

    def update(self, running: Iterable[int], now: float) -> list[int]:
        """Returns the ranks to ask for their stacks."""
        limit = SILENT_AFTER + self._ranks.slack
        silent = {rank for rank in running if self.seconds(rank, now) > limit and self._spins(rank, now)}
        self.stacks = {rank: stack for rank, stack in self.stacks.items() if rank in silent}
        new, self._asked = silent - self._asked, silent
        return sorted(new)

    def hear(self, rank: int, stack: str) -> None:
        if rank in self._asked:
            self.stacks[rank] = stack

    def _spins(self, number: int, now: float) -> bool:
        rank = self._ranks[number]
        if not rank.on_nccl or len(self._ranks) == 1 or rank.is_stale(now):
            return False
        return (load := rank.load(now)) is None or load >= _BUSY
