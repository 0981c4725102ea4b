"""The coordinator's core under any order of cells, faults, interrupts, and lost, late or repeated messages."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import NOTEBOOK, Simulation

from hpc_session.coordinator.core import events, exit_reasons
from hpc_session.coordinator.core.states import RankState, SessionState, ShutdownState
from hpc_session.protocol import agent_link, client_link, rank_link, traces
from hpc_session.protocol.outcomes import Outcome, Remark
from hpc_session.protocol.request import Request
from hpc_session.schedulers.status import VANISHED, JobStatus
from hpc_session.transport.stream import Stream

SIZE = 4
any_rank = st.integers(0, SIZE - 1)
ENDS = [
    events.Requested(b"shell", b"1", client_link.Stop()),
    events.Requested(b"shell", b"1", client_link.Stop(now=True)),
    exit_reasons.Ending("helper_died", "a fault", is_failure=True),
    agent_link.Signalled("SIGTERM"),
]
# Those above, a first start that fails, and a network that stays bad. No passing fault and no timeout is among them.
END_KINDS = {"stopped", "helper_died", "signal", "start_failed", "node_lost"}
any_steps = st.tuples(*[st.sampled_from(["ok", "ok", "error", "wait", "wait", "deaf", "work"])] * SIZE)


@dataclass
class Rank:
    cell: int = 0
    is_busy: bool = False
    waits_since: float | None = None
    collectives: int = 0
    is_aborted: bool = False
    is_deaf: bool = False  # as in a long call into C
    is_dead: bool = False
    recovers: str = "well"
    steps: int | None = None  # in this cell, if it trains


class World(Simulation):
    """Ranks that obey orders, behind a network that holds packets back while it is bad."""

    def __init__(self):
        self.is_network_bad, self.in_flight, self.unplugged = False, [], set()
        self.ranks, self.epochs, self.notebook = [Rank() for _ in range(SIZE)], {}, NOTEBOOK
        self.heard, self.remarks, self.ends = defaultdict(list), [], defaultdict(dict)
        self.saves, self.has_deaths = set(), False
        self.to_ranks = defaultdict(lambda: (Stream(), Stream()))  # both ends, by notebook, epoch and rank
        self.asked, self.targets, self.starts, self.loses_cells = [], {}, "well", False
        super().__init__(2, SIZE // 2, Request(stall_timeout=20, end_margin=20))
        self.pass_time(1)

    def carry(self, peer, packet, to_coordinator):
        if peer in self.unplugged:
            return None if to_coordinator else self.handle(events.Unreachable(peer))
        if self.is_network_bad:
            return self.in_flight.append((peer, packet, to_coordinator))
        return super().carry(peer, packet, to_coordinator)

    def deliver(self, flight):
        if flight[0] not in self.unplugged:
            super().carry(*flight)

    def tell(self, number, event):
        agent = self.hosts[2 * number // SIZE].encode()
        self.send(agent, agent_link.Events(self.epochs[agent], [(number, event)]))

    def hear(self, peer, message):
        self.heard[peer].append(message)
        match message:
            case agent_link.Spawn(epoch, specs):
                self.epochs[peer] = epoch
                self.send(peer, agent_link.RanksEnded())
                for number in self._ranks_of(peer):
                    self.ranks[number] = Rank(is_dead=not specs)
                for spec in specs:
                    if self.starts != "never":
                        self.tell(
                            spec.rank, rank_link.Progress("ready") if self.starts == "well" else rank_link.Failed("no")
                        )
            case agent_link.Orders(numbers, order):
                for number in numbers or self._ranks_of(peer):
                    if not self.ranks[number].is_dead:
                        self._obey(number, self.ranks[number], order)
            case client_link.CellAccepted(cell):
                self.targets[cell] = begin = self.asked.pop(0)
                for number in begin.ranks or range(SIZE):
                    link = peer, begin.epoch, number
                    self._relay(link, self.to_ranks[link][0].send(cell))
            case client_link.Refused():
                self.asked.pop(0)

    def _ranks_of(self, agent):
        return range(first := self.hosts.index(agent.decode()) * SIZE // 2, first + SIZE // 2)

    def _relay(self, link, packet):
        """A cell goes by its notebook's own stream, which repeats it for as long as that notebook lives."""
        (_, epoch, number), (ours, theirs) = link, self.to_ranks[link]
        rank = self.ranks[number]
        is_gone = rank.is_dead or epoch != self.epochs[self.hosts[2 * number // SIZE].encode()]
        if self.loses_cells or self.is_network_bad or is_gone:
            return
        cell, replies = theirs.answer(packet, self.now)
        if cell and cell > rank.cell:
            rank.cell, rank.is_busy, rank.steps = cell, True, None
        for reply in replies:
            for repeated in ours.receive(reply, self.now)[1]:
                self._relay(link, repeated)

    def _trace(self, rank):
        group, still = traces.GroupTrace("0", enqueued=rank.collectives), 5.0
        if rank.waits_since is not None:
            group.pending = traces.Op(rank.collectives, "all_reduce")
            group.pending_for = still = self.now - rank.waits_since
        return traces.Trace([group], still=still, intact=not rank.is_aborted, cell=rank.cell)

    def finish(self, number, kind):
        rank = self.ranks[number]
        if rank.is_busy and not rank.is_dead:
            rank.is_busy, rank.waits_since, rank.is_deaf = False, None, False
            training = None if rank.steps is None else traces.Training(rank.steps)
            self.ends[rank.cell][number] = kind
            self.tell(number, rank_link.Finished(rank.cell, self._trace(rank), "", kind, kind, training=training))

    def ended(self, cell, kind):
        return {number for number, end in self.ends[cell].items() if end == kind}

    def _obey(self, number, rank, order):
        match order:
            case rank_link.Probe():
                self.tell(number, rank_link.Traced(self._trace(rank)))
            case rank_link.Interrupt(cell) if cell > rank.cell:
                rank.cell, rank.is_busy = cell, True
                self.finish(number, "interrupted")
            case rank_link.Interrupt(rank.cell, on_step=True) if rank.is_busy and rank.steps is not None:
                self.tell(number, rank_link.StopOffer(rank.cell, rank.steps + 1, rank.steps + 1))
            case rank_link.StopAtStep(rank.cell, step) if rank.is_busy:
                assert step is None or step > rank.steps, "a rank can't go back to an earlier step"
                self.tell(number, rank_link.StopOffer(rank.cell))  # it has landed, or given that up
                self._obey(number, rank, rank_link.Interrupt(rank.cell))
            case rank_link.Interrupt(rank.cell, only_unstarted=False) if not rank.is_deaf and rank.waits_since is None:
                self.finish(number, "interrupted")
            case rank_link.Signal(name):
                self.tell(number, rank_link.SignalAck(name, rank.is_deaf))
            case rank_link.RunBeforeEnd(cell):
                assert not rank.is_busy, "the before-end cell must not queue behind another"
                self.saves.add(cell)
                rank.cell, rank.is_busy, rank.steps = cell, True, None
            case rank_link.PrepareAbort(cell) if not rank.is_deaf:
                self.tell(number, rank_link.AbortPrepared(cell))
            case rank_link.Abort():
                rank.is_aborted = True
                if rank.waits_since is not None and not rank.is_deaf:
                    self.finish(number, "secondary")
            case rank_link.Recover() if rank.recovers == "raising":
                self.tell(number, rank_link.Failed("no"))
            case rank_link.Recover(generation) if rank.recovers == "well":
                if generation is not None:
                    rank.collectives, rank.is_aborted = 0, False
                self.remarks.append(remark := f"remark {len(self.remarks)}.")
                self.tell(number, rank_link.Regrouped())
                self.tell(number, rank_link.Recovered(self._trace(rank), [Remark("state_differs", remark)]))

    def pass_time(self, seconds):
        for _ in range(2 * seconds):
            self.now += 0.5
            for peer in [*(host.encode() for host in self.hosts), self.notebook]:
                self.carry(peer, self.streams[peer].heartbeat(), to_coordinator=True)
            for link, (ours, _) in list(self.to_ranks.items()):
                if link[0] == self.notebook and ours.unacknowledged:
                    self._relay(link, ours.heartbeat())
            self.handle(events.Tick(self.now))


class Supervision(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.notebooks = World(), itertools.count()

    @rule(
        ranks=st.sampled_from([None, None, None, [0], [1, 3]]),
        arrives=st.sampled_from([True, True, False]),
        own_world=st.sampled_from([None, None, 1]),
    )
    def submit(self, ranks, arrives, own_world=None):
        world, action = self.world, client_link.UserAction("code", "x")
        world.asked.append(begin := client_link.BeginCell(ranks, world.session.launcher.epoch, action, world=own_world))
        world.loses_cells = not arrives
        world.send(world.notebook, begin)
        world.loses_cells = False

    @precondition(lambda self: self.world.session.cell)
    @rule(steps=any_steps)
    def ranks_go_on(self, steps):
        for number, (rank, step) in enumerate(zip(self.world.ranks, steps, strict=False)):
            if step == "deaf":
                rank.is_deaf = rank.is_busy
            elif step == "wait" and rank.is_aborted:
                self.world.finish(number, "secondary")
            elif rank.is_busy and rank.waits_since is None and step == "wait":
                rank.collectives, rank.waits_since = rank.collectives + 1, self.world.now
            elif rank.waits_since is None and step not in ("work", "wait"):
                self.world.finish(number, step)
        self.world.pass_time(1)

    @initialize(steps=any_steps, is_stopped=st.booleans(), is_network_bad=st.booleans())
    def the_first_cell(self, steps, is_stopped, is_network_bad):
        """So that every run gets deep into a cell's life."""
        self.submit(None, True)
        self.world.is_network_bad = is_network_bad
        self.ranks_go_on(steps)
        if is_stopped:
            self.press_stop(6)

    @precondition(lambda self: self.world.session.roster.within(RankState.STUCK))
    @rule()
    def stuck_ranks_return(self):
        for number in list(self.world.session.roster.within(RankState.STUCK)):
            self.world.finish(number, "interrupted")

    @precondition(lambda self: self.world.session.cell and not self.world.session.cell.is_troubled)
    @rule(steps=st.lists(st.sampled_from([None, 3, 4, 500]), min_size=SIZE, max_size=SIZE))
    def press_stop_while_ranks_train(self, steps):
        for rank, done in zip(self.world.ranks, steps, strict=True):
            rank.steps = done if rank.steps is None else rank.steps
        self.press_stop(1)

    @precondition(lambda self: self.world.session.cell)
    @rule(seconds=st.sampled_from([0, 6]))
    def press_stop(self, seconds):
        self.world.send(self.world.notebook, client_link.InterruptCell())
        self.world.pass_time(seconds)

    @rule(number=any_rank, how=st.sampled_from(["dies", "fatal", "raising", "never"]))
    def a_rank_goes_bad(self, number, how):
        rank = self.world.ranks[number]
        if how == "fatal":
            self.world.finish(number, how)
        elif how != "dies":
            rank.recovers = how
        elif not rank.is_dead:
            rank.is_dead = self.world.has_deaths = True
            self.world.tell(number, rank_link.Died("SIGKILL", ""))

    @rule(how=st.sampled_from(["well", "well", "raising", "never"]))
    def restart(self, how):
        world, had_ended = self.world, self.world.releases()
        world.starts = how
        world.ask(client_link.Restart())
        assert world.releases() == had_ended, "a failed restart must keep the allocation"

    @rule(seconds=st.sampled_from([1, 3, 8, 30]))
    def time_passes(self, seconds):
        self.world.pass_time(seconds)

    @rule()
    def the_network_changes(self):
        self.world.is_network_bad = not self.world.is_network_bad

    @precondition(lambda self: self.world.in_flight)
    @rule(fates=st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["lost", "late", "repeated"])), max_size=20))
    def packets_meet_their_fate(self, fates):
        flights = self.world.in_flight
        for index, fate in fates:
            if flights:
                flight = flights[index % len(flights)] if fate == "repeated" else flights.pop(index % len(flights))
                if fate != "lost":
                    self.world.deliver(flight)

    @rule(comes_back=st.booleans())
    def the_notebook_disconnects(self, comes_back):
        world = self.world
        world.unplugged.add(world.notebook)
        world.pass_time(2)
        if comes_back:
            world.unplugged.clear()
            world.unplugged.update(
                peer for peer in world.streams if peer.startswith(NOTEBOOK) and peer != world.notebook
            )
        else:
            world.notebook, world.asked = NOTEBOOK + str(next(self.notebooks)).encode(), []
            world.ask(client_link.Attach(), world.notebook)

    @precondition(lambda self: self.world.session.has_started and not self.world.is_network_bad)
    @rule(fault=st.sampled_from(["an empty reply", "a closed connection"]))
    def a_passing_fault_ends_nothing(self, fault):
        world = self.world
        world.pass_time(2)
        if world.session.shutdown or world.releases() or not world.session.nodes.all_answer(world.now):
            return
        if fault == "an empty reply":
            world.handle(VANISHED)
            world.handle(JobStatus("running", hosts=tuple(world.hosts)))
        else:
            world.unplugged.add(b"gpu02")
            world.pass_time(6)
            world.unplugged.discard(b"gpu02")
        world.pass_time(2)
        endings = [world.session.shutdown.ending] if world.session.shutdown else world.releases()
        assert world.session.nodes.all_answer(world.now)
        assert not {ending.kind for ending in endings} & {"job_ended", "agent_lost", "node_lost"}

    @rule(ranks=st.sampled_from([None, [0]]))
    def register_a_before_end_cell(self, ranks):
        self.world.ask(rank_link.BeforeEnd("save()", ranks=ranks))

    @precondition(lambda self: self.world.now > 10)
    @rule(event=st.sampled_from(ENDS))
    def the_session_is_ended(self, event):
        self.world.handle(event)

    @invariant()
    def states_move_by_their_tables(self):
        session = self.world.session
        assert not self.world.core.event_log.unexpected
        assert session.state is not SessionState.READY or len(session.roster.within(RankState.IDLE)) == SIZE
        assert len(self.world.releases()) == (session.state is SessionState.ENDED)
        assert not session.notes, "the monitor has failed"

    def teardown(self):
        self.stuck_ranks_return()
        world, session = self.world, self.world.session
        world.is_network_bad = False  # what is still in flight is lost
        for _ in range(100):
            for number, rank in enumerate(world.ranks):
                if rank.waits_since is None or rank.is_deaf:
                    world.finish(number, "ok")
            world.pass_time(4)
            is_calm = session.has_started and not (session.is_busy or session.shutdown or world.asked)
            if session.state is SessionState.ENDED or is_calm:
                break
        world.pass_time(4)
        has_ended = session.state is SessionState.ENDED
        assert has_ended or (session.has_started and not session.cell and not world.asked), "it hangs"
        world.ask(client_link.Stop())
        world.ask(client_link.Stop())
        for _ in range(15):  # within the margin and what follows it, although a before-end cell never finishes
            world.pass_time(0 if world.releases() else 4)
        (ending,) = world.releases()
        assert ending.kind in END_KINDS
        assert not world.core.event_log.unexpected
        assert len(world.saves) <= 1
        epilogue, code = {remark.kind for remark in ending.epilogue}, session.limits.before_end
        if code:
            assert len(epilogue & {"before_end_ran", "before_end_failed"}) == 1
        if code and "before_end_ran" in epilogue:
            assert world.ended(max(world.saves), "ok") == set(code.ranks or range(SIZE))
        self._check_outcomes(has_ended)
        said = [effect.text for effect in world.effects if isinstance(effect, events.WriteLog)] + [repr(world.heard)]
        assert [remark for remark in world.remarks if not any(remark in text for text in said)] == []

    def _check_outcomes(self, has_ended):
        world, outcomes = self.world, defaultdict(list)
        for heard in world.heard.values():
            own = [message for message in heard if isinstance(message, Outcome)]
            assert max(Counter(outcome.cell for outcome in own).values(), default=1) == 1
            for outcome in own:
                outcomes[outcome.cell].append(outcome)
        assert all(each == found[0] for found in outcomes.values() for each in found)
        missing = world.targets.keys() - outcomes.keys()
        assert not missing or (has_ended and missing == {max(world.targets)})  # that notebook learns of the end instead
        for cell, begin in world.targets.items():
            if outcomes[cell]:
                self._check_kind(outcomes[cell][0], set(begin.ranks or range(SIZE)))

    def _check_kind(self, outcome, targets):
        """It must be true of what the ranks have done."""
        world, cell = self.world, outcome.cell
        if outcome.status == "ok":
            assert (outcome.kind, world.ended(cell, "ok")) == (None, targets)
        assert outcome.kind or outcome.status != "error"
        match outcome.kind:
            case "exception":
                assert set() < set(outcome.culprits) <= world.ended(cell, "error") | world.ended(cell, "fatal")
            case "cuda_error":
                assert world.ended(cell, "fatal") & set(outcome.culprits)
            case "died":
                assert world.has_deaths and outcome.culprits
            case "left_out":
                assert len(targets) < SIZE
            case kind:  # no rank here runs out of memory, or has a network error
                assert kind not in ("out_of_memory", "network", "timeout", "unknown")


TestSupervision = Supervision.TestCase
# Shrinking takes many minutes here, and 30 steps are few enough to read.
TestSupervision.settings = settings(max_examples=400, stateful_step_count=30, phases=[Phase.generate])


def test_without_a_scheduler_a_signal_handler_that_never_ends_its_cell_gets_only_the_margin():
    world = World()
    assert not world.session.plan.is_in_a_job
    world.session.limits.set_limit(8 * 3600, world.now)
    world.asked.append(begin := client_link.BeginCell(None, world.session.launcher.epoch))
    world.send(world.notebook, begin)
    for rank in world.ranks:
        rank.is_deaf = True  # these say that they have a handler
    world.send(b"gpu01", agent_link.Signalled("SIGTERM"))
    world.pass_time(15)
    assert world.session.shutdown.state is ShutdownState.SIGNAL_HANDLERS
    world.pass_time(100)
    assert [ending.kind for ending in world.releases()] == ["signal"]


@pytest.mark.parametrize(("notebook_lives", "expected"), [(True, ("ok", None)), (False, ("error", "never_arrived"))])
def test_a_lost_cell_comes_again_while_its_notebook_lives_and_is_given_up_otherwise(notebook_lives, expected):
    machine = Supervision()
    machine.submit(None, arrives=False)
    world = machine.world
    assert not any(rank.is_busy for rank in world.ranks)
    if not notebook_lives:
        world.unplugged.add(world.notebook)
        world.notebook = b"notebook, not attached"
    world.pass_time(5)
    machine.ranks_go_on(["ok"] * SIZE)
    assert (world.session.last_outcome.status, world.session.last_outcome.kind) == expected
