"""The session's state machine. Pure: events and the time come in, and `effects` go out."""

from dataclasses import dataclass

from hpc_session import placement
from hpc_session.coordinator import startup
from hpc_session.coordinator.cells import explain
from hpc_session.coordinator.cells.cell import LONG_CELL, Cell
from hpc_session.coordinator.lifetime import Lifetime
from hpc_session.coordinator.roster import Rank
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages, timeouts
from hpc_session.schedulers import base, lsf
from hpc_session.schedulers.plan import Plan
from hpc_session.units import format_duration
from hpc_session.wording import some

PING = 1.0
SILENCE = timeouts.long(40)  # outlasts a network pause of 20 s and TCP's back-off after it
UNREACHABLE = 2.5


@dataclass
class Send:
    peer: bytes
    message: messages.Message
    request: bytes = b""


@dataclass
class WriteLog:
    rank: int | None  # None: the session's own log
    text: str


@dataclass
class NodeAppeared:
    """The first one: time to start the controller, and to ask about the job."""


@dataclass
class Release:
    reason: str
    hosts: list[str] | None = None  # whose logs explain it; None for an orderly end


Effect = Send | WriteLog | NodeAppeared | Release


@dataclass
class Agent:
    host: str
    heard: float
    report: messages.NodeReport | None = None
    unreachable_since: float | None = None


class State:
    def __init__(self, plan: Plan, secret: str, now: float) -> None:
        self.plan, self.request, self.secret = plan, plan.request, secret
        self.effects: list[Effect] = []
        self.lifetime = Lifetime(plan.request, now)
        self.notes = list(plan.notes)
        self.hosts = list(plan.hosts)
        self.queue_reason = ""
        self.began: float | None = None  # when the nodes became ours
        self.agents: dict[bytes, Agent] = {}
        self.layout: startup.Layout | None = None
        self.controller: dict[str, object] | None = None
        self.ranks: list[Rank] = []
        self.epoch = self.cells = 0
        self.ready = False
        self.cell: Cell | None = None
        self.owner: bytes | None = None
        self.ending: str | None = None
        self._unrepaired = ""
        self._store_port: int | None = None
        self._spawned_at = self._pinged = now
        if not plan.submit:
            self._begin(now, plan.seconds_left)

    def send(self, peer: bytes | None, message: messages.Message, request: bytes = b"") -> None:
        if peer:
            self.effects.append(Send(peer, message, request))

    def log(self, text: str) -> None:
        self.effects.append(WriteLog(None, text))

    def end(self, reason: str, hosts: list[str] | None = None) -> None:
        if self.ending is None:
            self.ending = reason
            for agent in self.agents:
                self.send(agent, messages.Exit())
            self.effects.append(Release(reason, hosts))

    @property
    def broken(self) -> str:
        """Why cells cannot run on all ranks, or nothing."""
        stuck = [f"{rank.label} could not be freed" for rank in self.ranks if rank.stuck_in is not None]
        return some([rank.lost for rank in self.ranks if rank.lost] + stuck, 3) or self._unrepaired

    # The job

    def on_job(self, status: base.JobStatus, now: float) -> None:
        if status.state == "queued":
            self.queue_reason = status.reason
        elif status.state == "running":
            self._begin(now, status.seconds_left)
            self.hosts = list(status.hosts[1:] if lsf.has_launch_node(self.request) else status.hosts)
            self._advance(now)
        elif status.state == "never":
            self.end(f"The job can never start. {status.reason}.")
        elif status.state == "ended":
            self.end(status.reason + ("" if self.epoch else " before the ranks started"), self._unreported())
        elif status.state == "unknown":  # a scheduler that is down does not end a healthy session
            self.queue_reason = f"the scheduler's reply was not understood: {status.reason}"
            self.log(self.queue_reason)

    def _begin(self, now: float, seconds_left: int | None) -> None:
        self.began = now if self.began is None else self.began
        if seconds_left is not None:
            self.lifetime.ends_at = now + seconds_left

    def _reports(self) -> dict[bytes, messages.NodeReport]:
        return {peer: agent.report for peer, agent in self.agents.items() if agent.report}

    def _unreported(self) -> list[str]:
        return startup.missing_hosts(list(self._reports().values()), self.hosts)

    # Starting

    def on_controller(self, info: dict[str, object], now: float) -> None:
        self.controller = info
        self._advance(now)

    def _advance(self, now: float) -> None:
        if self.ending:
            return
        reports = self._reports()
        if not self.layout and startup.is_complete(self.plan, list(reports.values()), self.hosts):
            try:
                self.layout = startup.Layout(self.plan, reports)
            except HpcSessionError as error:
                return self.end(str(error))
            self.notes += self.layout.notes()
            self.send(self.layout.agents[0], messages.OpenStore(self.layout.store_address))
        if not self.epoch and self.controller and self._store_port:
            self.spawn(now)

    def spawn(self, now: float) -> None:
        assert self.layout and self.controller and self._store_port
        if self.cell:
            self.send(self.owner, messages.Outcome(self.cell.number, "error", [], "The ranks were restarted."))
        self.epoch += 1
        self.ready, self.cell, self._unrepaired, self._spawned_at = False, None, "", now
        self.lifetime.idle_since = None
        self.ranks, orders = self.layout.spawn(self.epoch, self._store_port, self.secret, self.controller)
        self.log(f"starting {len(self.ranks)} ranks on {some(dict.fromkeys(rank.host for rank in self.ranks))}")
        for agent, order in orders.items():
            self.send(agent, order)

    def _verify(self, now: float) -> None:
        try:
            placement.require_distinct((rank.uuid, rank.host) for rank in self.ranks)
        except HpcSessionError as error:
            return self.end(str(error))
        self.ready, self.lifetime.idle_since = True, now
        self.log(f"ready: an all_reduce over {len(self.ranks)} ranks gave the right result")
        self.order(None, messages.Probe(closely=True))

    # Agents

    def on_agent(self, peer: bytes, message: messages.FromAgent, now: float) -> None:
        if isinstance(message, messages.Hello) and peer not in self.agents:
            self.effects += [] if self.agents else [NodeAppeared()]
            self.agents[peer] = Agent(message.host, now)
            self._begin(now, None)
            self.send(peer, messages.Exit() if self.ending else messages.Ping())
        if not (agent := self.agents.get(peer)):
            return
        agent.heard, agent.unreachable_since = now, None
        match message:
            case messages.NodeReport():
                agent.report, agent.host = message, message.alias or message.host
                self._advance(now)
            case messages.StoreOpen(port):
                self._store_port = port
                self._advance(now)
            case messages.Readings(readings):
                for reading in readings:
                    self.ranks[reading.rank].note_reading(reading, now)
            case messages.Events(epoch, events) if epoch == self.epoch:
                for number, event in events:
                    self._on_rank(self.ranks[number], event, now)
            case messages.Goodbye(reason):
                self.end(f"the agent on {agent.host} {reason}", [agent.host])

    def _on_rank(self, rank: Rank, event: messages.RankEvent, now: float) -> None:
        match event:
            case messages.Log(text):
                self.effects.append(WriteLog(rank.rank, text))
            case messages.Spawned(pid):
                rank.pid, rank.read_at = pid, now
            case messages.Progress(stage, uuid):
                rank.stage, rank.uuid = stage, uuid or rank.uuid
            case messages.Traced(trace) | messages.Recovered(trace) | messages.Finished(_, trace):
                # A glance that was under way when the cell ended must not replace the close look taken then.
                if trace.groups is not None or (self.cell and rank.rank in self.cell.running):
                    rank.note_trace(trace, now)
                if trace.cuda_error:
                    rank.lost = explain.broken_context(rank)
            case messages.Failed(text) if not self.ready:
                self.end(startup.failed(rank, text))
            case messages.Died() if not self.ready:
                self.end(f"While starting, {explain.death(rank, event)}")
            case messages.Died():
                rank.is_dead, rank.lost, rank.stuck_in = True, explain.short_death(rank, event), None
                self.log(explain.death(rank, event))
        if isinstance(event, messages.Finished):
            rank.stuck_in = None if event.cell == rank.stuck_in else rank.stuck_in
            rank.lost = explain.broken_context(rank) if event.kind == "fatal" else rank.lost
        if self.cell:
            self.cell.hear(rank.rank, event, now)
        elif isinstance(event, messages.Died) and self.ready:
            self.order(None, messages.Cut(0))
            self.send(self.owner, messages.Notice(0, f"{explain.death(rank, event)}\n{explain.survivors(self.ranks)}"))

    def order(self, targets: list[int] | None, order: messages.Order) -> None:
        assert self.layout
        by_agent: dict[bytes, list[int]] = {}
        for number in targets or []:
            by_agent.setdefault(self.ranks[number].agent, []).append(number)
        for agent in self.layout.agents if targets is None else by_agent:
            self.send(agent, messages.Orders(by_agent.get(agent), order))

    def on_unreachable(self, peer: bytes, now: float) -> None:
        if peer == self.owner:
            self.owner, self.lifetime.alone_since = None, now
            self.log("the notebook has disconnected")
            if self.cell:  # it may have died between announcing the cell and sending it
                self.cell.interrupt(now, only_unstarted=True)
        elif (agent := self.agents.get(peer)) and agent.unreachable_since is None:
            agent.unreachable_since = now

    # Cells

    def begin_cell(self, targets: list[int], now: float) -> Cell:
        self.cells += 1
        self.cell = Cell(self.cells, self.ranks, targets, self.request.stall_timeout, now, self.broken)
        self.lifetime.idle_since = None
        return self.cell

    def _supervise(self, cell: Cell, now: float) -> None:
        cell.tick(now)
        for targets, order in cell.orders:
            self.order(targets, order)
        for notice in cell.notices:
            self.send(self.owner, notice)
            self.log(notice.text)
        cell.orders, cell.notices = [], []
        if not (outcome := cell.outcome):
            return
        self.cell, self.lifetime.idle_since = None, now
        if cell.mending is not None:
            self._unrepaired = cell.broken
        if self.broken and not cell.broken_before:
            self.order(None, messages.Cut(0))  # so that a collective on the survivors fails instead of hanging
            self._unrepaired = self._unrepaired or _AWAITING_REPAIR
        if outcome.status == "ok" and now - cell.began > LONG_CELL:
            outcome.remarks += filter(None, [explain.usage(self.ranks, now - cell.began)])
        if outcome.status != "ok":
            self.log("\n".join([f"a cell ended as {outcome.status}", outcome.text, *outcome.remarks]))
        self.send(self.owner, outcome)

    # Time

    def step(self, now: float) -> None:
        """After each batch of events, and at least every `interval` seconds."""
        if self.ending:
            return
        if not self.ready and self.ranks and all(rank.stage == "ready" for rank in self.ranks):
            self._verify(now)
        if not self.cell and self._unrepaired == _AWAITING_REPAIR == self.broken:  # the stuck ranks have come back
            self._unrepaired = ""
            self.begin_cell([], now).repair(now)
        if self.cell:
            self._supervise(self.cell, now)
        if now - self._pinged >= PING:
            self._pinged = now
            self._check(now)

    @property
    def interval(self) -> float:
        return 0.5 if not self.cell else 0.03 if self.cell.is_troubled else 0.125

    def _check(self, now: float) -> None:
        for peer in (*self.agents, self.owner):
            self.send(peer, messages.Ping())
        agents, in_cell = self.agents.values(), self.cell is not None
        if gone := [
            a.host for a in agents if a.unreachable_since is not None and now - a.unreachable_since > UNREACHABLE
        ]:
            self.end(f"the agent on {some(gone)} died, or lost its connection", gone)
        elif silent := [agent.host for agent in agents if now - agent.heard > SILENCE]:
            self.end(f"{base.NODE_LOST}: {some(silent)} has not answered for {SILENCE:.0f} s", silent)
        elif not self.ready:
            self._check_start(now)
        if self.lifetime.seconds_left(now) == 0 and not self.plan.submit:
            self.end("it reached its time limit")
        elif reason := self.lifetime.expired(in_cell, now):
            self.end(reason)
        elif self.ready and (text := self.lifetime.announcement(in_cell, now)):
            self.send(self.owner, messages.Notice(0, text))
            self.log(text)

    def _check_start(self, now: float) -> None:
        if (limit := self.request.start_timeout) is None or self.began is None:
            return
        if self.ranks:
            if limit == type(self.request)().start_timeout:  # the default allows for pulling images; ranks need less
                limit = round(timeouts.to_connect(len(self.ranks)))
            if now - self._spawned_at > limit:
                self.end(startup.unproven(self.ranks, limit))
        elif now - self.began > limit:
            missing = self._unreported() or [agent.host for agent in self.agents.values() if not agent.report]
            self.end(
                f"{some(missing) or 'The nodes'} did not report within {format_duration(limit)}. Check the log, "
                "or raise --start-timeout if loading the environment is that slow.",
                missing,
            )


_AWAITING_REPAIR = "the process group was cut"
