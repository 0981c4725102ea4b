"""Puts a client's question to the ranks' control threads or to the agents, and gathers their answers."""

from dataclasses import dataclass, field

from hpc_session.coordinator.core.events import Outbox
from hpc_session.coordinator.core.membership.nodes import Nodes
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import RankState
from hpc_session.protocol import agent_link, client_link, rank_link

OWN = 0  # the number of the queries that supervision makes itself


@dataclass
class _OpenQuery:
    peer: bytes
    request: bytes
    deadline: float
    awaited: set[int]
    agents: list[bytes] | None = None  # by their numbers, if it is for nodes
    answers: client_link.Answers = field(default_factory=lambda: client_link.Answers({}, {}))


class Queries:
    def __init__(self, outbox: Outbox, nodes: Nodes) -> None:
        self._outbox, self._nodes = outbox, nodes
        self._latest = OWN
        self._open: dict[int, _OpenQuery] = {}

    def ask(self, ask: client_link.Ask, peer: bytes, request: bytes, roster: Roster, now: float) -> None:
        self._latest += 1
        number, everyone = self._latest, set(range(len(roster)))
        targets = everyone if ask.ranks is None else everyone.intersection(ask.ranks)
        self._open[number] = _OpenQuery(peer, request, now + ask.seconds, targets)
        roster.order(targets, rank_link.Query(number, ask.question))

    def ask_nodes(
        self, ask: client_link.AskNodes, peer: bytes, request: bytes, agents: list[bytes], now: float
    ) -> None:
        self._latest += 1
        targets = set(range(len(agents))).intersection(ask.nodes)
        self._open[self._latest] = _OpenQuery(peer, request, now + ask.seconds, targets, agents)
        for node in targets:
            self._nodes.send(agents[node], agent_link.FileQuery(self._latest, node, ask.question))

    def handle(self, rank: int, answer: rank_link.Answer) -> None:
        if (query := self._open.get(answer.query)) and rank in query.awaited:
            query.awaited.remove(rank)
            if answer.error:
                query.answers.missing[rank] = answer.kind, answer.error
            else:
                query.answers.values[rank] = answer.value

    def tick(self, roster: Roster, now: float) -> None:
        for number, query in list(self._open.items()):
            if query.agents is None:
                dead = roster.within(RankState.DEAD)
            else:
                dead = {node for node in query.awaited if self._nodes.by_peer[query.agents[node]].is_lost}
            if now > query.deadline or query.awaited <= dead:
                query.answers.missing |= {
                    rank: ("died", "dead" if query.agents is None else "the node is lost")
                    if rank in dead
                    else ("no_answer", "no answer")
                    for rank in query.awaited
                }
                self._outbox.send(query.peer, query.answers, query.request)
                del self._open[number]
