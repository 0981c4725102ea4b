"""Puts a client's question to the ranks' side threads, and gathers their answers. Pure."""

import itertools
from dataclasses import dataclass, field

from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.outbox import Outbox
from hpc_session.coordinator.core.states import RankState
from hpc_session.protocol import messages

OWN = 0  # the number of the queries that supervision makes itself


@dataclass
class _Open:
    peer: bytes
    request: bytes
    deadline: float
    awaited: set[int]
    answers: messages.Answers = field(default_factory=lambda: messages.Answers({}, {}))


class Queries:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._numbers = itertools.count(OWN + 1)
        self._open: dict[int, _Open] = {}

    def ask(self, ask: messages.Ask, peer: bytes, request: bytes, roster: Roster, now: float) -> None:
        number, everyone = next(self._numbers), set(range(len(roster)))
        targets = everyone if ask.ranks is None else everyone.intersection(ask.ranks)
        self._open[number] = _Open(peer, request, now + ask.seconds, targets)
        roster.order(targets, messages.Query(number, ask.question))

    def hear(self, rank: int, answer: messages.Answer) -> None:
        if (query := self._open.get(answer.query)) and rank in query.awaited:
            query.awaited.remove(rank)
            if answer.error:
                query.answers.missing[rank] = answer.error
            else:
                query.answers.values[rank] = answer.value

    def tick(self, roster: Roster, now: float) -> None:
        dead = roster.within(RankState.DEAD)
        for number, query in list(self._open.items()):
            if now > query.deadline or query.awaited <= dead:
                query.answers.missing |= {rank: "dead" if rank in dead else "no answer" for rank in query.awaited}
                self._outbox.send(query.peer, query.answers, query.request)
                del self._open[number]
