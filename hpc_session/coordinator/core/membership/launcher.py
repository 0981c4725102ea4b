"""Follows the job and the agents until there is all that ranks need, and starts them.

Ranks need three things, which come in any order: every node's report, the rendezvous store, and the controller.
"""

from collections.abc import Mapping

from hpc_session.coordinator.core.exit_reasons import Ending
from hpc_session.coordinator.core.membership import layout
from hpc_session.coordinator.core.membership.nodes import Nodes
from hpc_session.coordinator.core.membership.roster import Rank, Roster
from hpc_session.protocol import agent_link, environment, timeouts
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.status import Grant
from hpc_session.util.units import format_duration
from hpc_session.util.wording import some


class Launcher:
    def __init__(self, plan: Plan, nodes: Nodes, secret: str) -> None:
        self.hosts = list(plan.hosts)
        self.grants: Mapping[str, Grant] = plan.grants
        self.controller: dict[str, object] | None = None
        self.store_port: int | None = None
        self.epoch = 0  # counts the start and the restarts
        self.env: dict[str, environment.Variable] = {}  # what has changed in the notebook
        self.is_reloading = False  # a node imports torch again
        self._plan, self._nodes, self._secret = plan, nodes, secret
        self._layout: layout.Layout | None = None

    @property
    def can_spawn(self) -> bool:
        return bool(self.controller and self.store_port)

    @property
    def unreported(self) -> list[str]:
        return layout.missing_hosts(list(self._nodes.reports.values()), self.hosts)

    @property
    def agents(self) -> list[bytes]:
        """Of the nodes that have ranks, by the nodes' numbers."""
        return self._layout.agents if self._layout else []

    @property
    def host_names(self) -> list[str]:
        return [self._nodes.by_peer[agent].host for agent in self.agents]

    @property
    def awaits_nodes(self) -> bool:
        """Pods begin one by one, so the job is still queued while some of its known hosts are missing."""
        return self._plan.submits and len(self._nodes.by_peer) < len(self.hosts)

    def lay_out(self) -> list[str]:
        """Places the ranks once all nodes have reported. Returns notes for the user, or raises why it can't be done."""
        if self._layout or not layout.is_complete(self._plan, list(self._nodes.reports.values()), self.hosts):
            return []
        self._layout = layout.Layout(self._plan, self._nodes.reports, self.grants)
        self._nodes.send(self._layout.agents[0], agent_link.OpenStore(self._layout.store_address))
        return self._layout.notes()

    def spawn(self) -> list[Rank]:
        assert self._layout and self.controller and self.store_port
        self.epoch, self.is_reloading = self.epoch + 1, False
        ranks, orders = self._layout.spawn(self.epoch, self.store_port, self._secret, self.controller)
        for agent, order in orders.items():
            order.env = self.env
            self._nodes.send(agent, order)
        return ranks

    def check(self, roster: Roster) -> list[str]:
        assert self._layout
        return self._layout.check(roster)

    def end_ranks(self) -> None:
        for agent in self.agents:
            self._nodes.send(agent, agent_link.Spawn(self.epoch, [], {}))

    def patience(self, ranks: int) -> float | None:
        """For ranks to become ready. The default timeout allows for pulling images, which ranks don't need."""
        request = self._plan.request
        is_default = not request.start_timeout_given and request.start_timeout == type(request)().start_timeout
        return round(timeouts.to_connect(ranks)) if is_default and not self.is_reloading else request.start_timeout

    def overdue(self, seconds: float) -> Ending | None:
        """`seconds` since the nodes became ours."""
        if self.epoch or seconds <= (limit := self._plan.request.start_timeout or float("inf")):
            return None
        missing = self.unreported or [node.host for node in self._nodes.by_peer.values() if not node.report]
        if not missing and not self.hosts and self._nodes.reports:
            return Ending(
                "start_timeout",
                "The scheduler did not say which nodes and GPUs the job holds. Try again later.",
                is_failure=True,
            )
        reason = (
            f"{some(missing) or 'The nodes'} did not report within {format_duration(limit)}. Check the log, "
            "or raise --start-timeout if loading the environment is that slow."
        )
        return Ending("start_timeout", reason, is_failure=True, blamed=missing)
