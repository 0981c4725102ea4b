"""Gives a node's ranks time to exit by themselves, and kills those that don't."""

from collections.abc import Iterable

from hpc_session.node.rank_handle import RankHandle
from hpc_session.protocol import rank_link, timeouts
from hpc_session.util.processes import kill_tree

_TO_ANSWER = 3.0  # a rank that holds Python's lock can run no handler either
_TO_VANISH = 60.0  # until a killed rank is gone, a new one would find its GPU full, or in exclusive use


class RankShutdown:
    def __init__(self, ranks: Iterable[RankHandle], before_end: rank_link.BeforeEnd | None, now: float) -> None:
        self._killed: set[int] = set()
        self._ranks = list(ranks)
        self._spared = [rank for rank in self._ranks if rank.is_ready]
        self._answer_by = now + _TO_ANSWER + 0.03 * len(self._ranks)
        self._exit_by = now + timeouts.TO_EXIT + (before_end.seconds if before_end else 0)
        for rank in self._ranks:
            is_meant = before_end and (before_end.ranks is None or rank.spec.rank in before_end.ranks)
            if rank.is_ready:
                rank.order(
                    rank_link.ExitRank(rank_link.RunBeforeEnd(None, before_end) if before_end and is_meant else None),
                    now,
                )
            elif rank.pid:
                kill_tree(rank.pid)

    @property
    def unfinished(self) -> list[int]:
        return sorted(
            self._killed.union(rank.spec.rank for rank in self._ranks if rank.is_exiting and rank.exit_status)
        )

    def is_over(self, now: float) -> bool:
        for rank in [rank for rank in self._spared if now > (self._exit_by if rank.is_exiting else self._answer_by)]:
            self._spared.remove(rank)
            if rank.pid and not rank.is_gone:
                self._killed.add(rank.spec.rank)
                kill_tree(rank.pid)
        return all(rank.is_gone for rank in self._ranks) or now > self._exit_by + _TO_VANISH
