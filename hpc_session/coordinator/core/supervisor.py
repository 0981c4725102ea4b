"""The session's state machine: its start, its cells, what breaks it, and its end. Pure.

`states` has the moves, `core` the one entry, and `closing` the way to the end. This class is the only one that moves
the session. A rank's events first update the roster here, and then go to whatever supervises the ranks at that moment:
a cell, a recovery without a cell, or nothing. Decisions that need time to pass, or the whole of a batch of events, are
made in `tick`.
"""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator

from hpc_session.coordinator.core import exit_reasons
from hpc_session.coordinator.core.cell_history import Transcripts
from hpc_session.coordinator.core.cells import causes, explain
from hpc_session.coordinator.core.cells.cell import Cell
from hpc_session.coordinator.core.cells.cell_recovery import Recovery, remarks_in
from hpc_session.coordinator.core.drift_report import Drift
from hpc_session.coordinator.core.events import Ending, Release, WriteLog
from hpc_session.coordinator.core.journal import JournalKeeper
from hpc_session.coordinator.core.membership import layout
from hpc_session.coordinator.core.membership.launcher import Launcher
from hpc_session.coordinator.core.membership.nodes import Nodes
from hpc_session.coordinator.core.membership.roster import Rank, Roster
from hpc_session.coordinator.core.monitor.summary import Summary
from hpc_session.coordinator.core.notebook_peer import Notebook
from hpc_session.coordinator.core.outbox import Outbox
from hpc_session.coordinator.core.queries import Queries
from hpc_session.coordinator.core.shutdown import Closing, epilogue
from hpc_session.coordinator.core.states import CellState, Machine, RankState, SessionState
from hpc_session.coordinator.core.suspension import Suspension
from hpc_session.coordinator.core.terms import Terms
from hpc_session.coordinator.core.time_limits import Lifetime
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.protocol.capabilities import CAPABILITIES
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.replies import VANISHED, JobStatus
from hpc_session.util.wording import some

_TO_BELIEVE_VANISHED = 300.0  # while all of the job's nodes answer


class Supervisor:
    def __init__(self, plan: Plan, secret: str, outbox: Outbox, now: float) -> None:
        self.plan, self.outbox = plan, outbox
        self.transcripts, self.suspension = Transcripts(), Suspension()
        self.nodes, self.notebook, self.queries = Nodes(outbox), Notebook(outbox, self.transcripts), Queries(outbox)
        self.launcher = Launcher(plan, self.nodes, secret)
        self.lifetime = Lifetime(plan.request, plan.is_in_a_job, now)
        self.terms = Terms(self)
        self.closing: Closing | None = None
        self.last_outcome: messages.Outcome | None = None  # of the user's latest cell on the present ranks
        self.roster, self.journal = Roster([], outbox.events, self.nodes.send), JournalKeeper()
        self.cell: Cell | None = None
        self.summary: Summary | None = None  # of that cell, if it is the user's
        self.recovery: Recovery | None = None  # one that no cell has started
        self.breakage: causes.Breakage | None = None
        self.queued: JobStatus | None = None  # the scheduler's latest word before the job ran
        self.notes = list(map(messages.printable, plan.notes))
        self._machine = Machine("session", SessionState.QUEUED, outbox.events)
        self._faulty: set[str] = set()
        self._vanished_at: float | None = None  # since when the scheduler has not known the job
        self._cells = self._broken_by = 0
        self.drift = Drift()
        self._starting_since = now
        if not plan.submits:
            self._on_allocation(plan.seconds_left, now)

    @property
    def state(self) -> SessionState:
        return self._machine.state

    @property
    def has_started(self) -> bool:
        return self.state in (SessionState.READY, SessionState.RUNNING, SessionState.RECOVERING, SessionState.BROKEN)

    @property
    def is_busy(self) -> bool:
        return bool(self.cell or self.recovery)

    @property
    def is_at_work(self) -> bool:
        """A post-mortem debugger that is left open must not keep the GPUs."""
        return self.is_busy and not (self.cell and self.cell.begin.is_post_mortem)

    @property
    def why_broken(self) -> str:
        return explain.broken(self.roster, self.breakage)

    @property
    def is_guarded(self) -> bool:
        request = self.plan.request
        return request.step_guard and request.training_hooks and "training" not in self.roster.off

    def say(self, text: str) -> None:
        """Under the running cell, if there is one."""
        self.notebook.say(text, self.cell.number if self.cell else 0)

    def close(self, ending: Ending, now: float) -> None:
        """Ends the session once the ranks have had their chance to save."""
        if not self.has_started or self.suspension.is_on:
            self.end(ending, now)
        elif not self.closing:
            self.closing = Closing(self, ending, now)

    def end(self, ending: Ending, now: float) -> None:
        """Ends it at once."""
        if self.state is SessionState.ENDED:
            return
        if self.closing and not (self.closing.ending.is_failure and ending.cause):
            ending = self.closing.ending
        self._machine.move(SessionState.ENDED)
        self.nodes.send_all(messages.Exit())
        self.outbox.add(release := Release(ending))  # first, so that no fault below can keep the GPUs
        self._break_off("The session has ended.", now)
        remarks = self.closing.remarks if self.closing else []
        release.ending = dataclasses.replace(ending, epilogue=epilogue(self, remarks))

    # Faults of our own

    def on_fault(self, fault: messages.Fault, where: str = "") -> None:
        if fault.part in self._faulty or fault.part in self.roster.off:
            return
        if fault.part in CAPABILITIES:  # until a restart, which may bring another torch
            self.roster.off[fault.part] = text = fault.text
        else:
            self._faulty.add(fault.part)
            self.notes.append(text := messages.printable(f"{where}: {fault.text}" if where else fault.text))
        self.outbox.events.add(f"fault in {fault.part}")
        if not self.has_started:
            self.outbox.log(text)  # a client shows the notes once the session is ready
        else:
            self.notebook.say(text, lasting=True)

    @contextlib.contextmanager
    def sparing_the_job(self) -> Iterator[None]:
        """For the monitor's code: a fault in what only looks on must not end anyone's training."""
        try:
            yield
        except Exception as error:
            if "monitor" not in self._faulty:
                self.outbox.log(traceback.format_exc())
            text = f"The monitor failed ({error!r:.200}), so it may show less. Cells go on. `%hpc_ddp logs` has more."
            self.on_fault(messages.Fault("monitor", text))

    # The job and the start

    def on_job(self, status: JobStatus, now: float) -> None:
        reason = status.cause.value if status.cause else status.reason
        if status.cause and self.closing and self.closing.ending.kind == "signal":
            self.closing.ending = Ending(reason, cause=status.cause, kind="signal")
        since = now if self._vanished_at is None else self._vanished_at
        self._vanished_at = since if status.reason == VANISHED else None
        if status.state == "queued":
            self.queued = status
        elif status.state == "running":
            self._on_allocation(status.seconds_left if self.plan.submits else None, now)
            self.launcher.hosts, self.launcher.grants = list(status.hosts), status.grants
            self.advance(now)
        elif status.state == "suspended":
            self.suspension.remark = status.reason
            if status.seconds_left is not None and self.plan.submits:
                self.lifetime.set_limit(status.seconds_left, now)
        elif status.state == "never":
            self.end(Ending(f"The job can never start. {reason}.\nAsk for less, or for another partition."), now)
        elif status.reason == VANISHED and self.nodes.all_answer(now):  # one reply may be empty by mistake
            if now - since > _TO_BELIEVE_VANISHED:
                self.close(Ending(reason, True, cause=status.cause), now)
        elif status.state == "ended" and not (self.closing and self.nodes.all_answer(now)):  # the ranks may be saving
            reason += "" if self.launcher.epoch else " before the ranks started"
            self.end(Ending(reason, True, unreported=self.launcher.unreported, cause=status.cause), now)
        elif status.state == "unknown":  # a scheduler that is down does not end a healthy session
            self.queued = JobStatus("unknown", f"the scheduler's reply was not understood: {reason}")
            self.outbox.log(self.queued.reason)

    def _on_allocation(self, seconds_left: int | None, now: float) -> None:
        if self.state is SessionState.QUEUED:
            self._machine.move(SessionState.STARTING)
            self._starting_since = now
        if seconds_left is not None:
            self.lifetime.set_limit(seconds_left, now)

    def advance(self, now: float) -> None:
        if self.state is not SessionState.STARTING:
            return
        try:
            self.notes += self.launcher.lay_out()
        except HpcSessionError as error:
            return self.end(Ending(str(error)), now)
        if not self.launcher.epoch and self.launcher.can_spawn:
            self.spawn(now)

    def spawn(self, now: float) -> None:
        """Starts the ranks, or replaces them."""
        if self.has_started:
            self._machine.move(SessionState.RESTARTING)
        self._break_off("The ranks were restarted.", now)
        self.roster = Roster(self.launcher.spawn(), self.outbox.events, self.nodes.send)
        self.journal = self.journal.for_fresh_ranks()
        self.breakage, self._starting_since, self.lifetime.idle_since, self.drift = None, now, None, Drift()
        if self.lifetime.before_end:  # it could overwrite a checkpoint with a model that is untrained
            self.notebook.say("The before-end cell went with the old ranks. Register it again.", lasting=True)
        self.lifetime.before_end = self.last_outcome = None
        self.outbox.log(f"starting {len(self.roster)} ranks on {some(dict.fromkeys(r.host for r in self.roster))}")

    def _watch_start(self, now: float) -> None:
        seconds, limit = now - self._starting_since, self.launcher.patience(len(self.roster))
        if overdue := self.launcher.overdue(seconds):
            self.end(overdue, now)
        elif self.roster and not self.roster.within(RankState.STARTING):
            try:
                self.notes += [note for note in self.launcher.check(self.roster) if note not in self.notes]
            except HpcSessionError as error:
                return self._fail_start(str(error), now)
            self._rest(now)
            self.outbox.log(f"ready: an all_reduce over {len(self.roster)} ranks gave the right result")
            self.roster.order(None, messages.Probe(closely=True))
        elif self.roster and limit is not None and seconds > limit:
            self._fail_start(layout.unproven(self.roster, limit), now)

    def _fail_start(self, problem: str, now: float) -> None:
        if self.state is SessionState.STARTING:
            return self.end(Ending(problem), now)
        self.launcher.end_ranks()  # the job may have queued for hours, so it is kept
        self.roster.move((rank.rank for rank in self.roster if not rank.is_dead), RankState.DEAD)
        self.roster.lost.clear()  # the problem says more than the deaths
        self.breakage, self.lifetime.idle_since = causes.RestartFailed(problem), now
        self._machine.move(SessionState.BROKEN)
        self.outbox.log(self.why_broken)

    # Agents and ranks

    def on_agent(self, peer: bytes, packet: messages.Packet[messages.FromAgent], now: float) -> None:
        message, host = self.nodes.receive(peer, packet, now), self.nodes.by_peer[peer].host
        match message:
            case messages.Hello() if self.state is SessionState.ENDED:
                self.nodes.send(peer, messages.Exit())
            case messages.Hello():
                self._on_allocation(None, now)
            case messages.NodeReport():
                self.advance(now)
            case messages.StoreOpen(port):
                self.launcher.store_port = port
                self.advance(now)
            case messages.Readings(readings):
                with self.sparing_the_job():
                    for reading in readings:
                        self.roster[reading.rank].note_reading(reading, now)
            case messages.Events(epoch, events):
                for number, event in events:
                    self._on_rank(self.roster[number], event, epoch, now)
            case messages.Fault():
                self.on_fault(message, host)
            case messages.Disabled(job, status):
                self.close(Ending(exit_reasons.helper_lost(host, job, status), True, [host]), now)
            case messages.Signalled(name):
                self.terms.on_signal(name, host, now)
            case messages.Reloading():
                self.launcher.is_reloading = True
            case messages.RanksEnded() if self.closing:
                self.closing.hear(peer, message)
            case messages.RanksEnded(killed) if killed:
                self.notebook.say(explain.killed(killed), lasting=True)

    def _on_rank(self, rank: Rank, event: messages.RankEvent, epoch: int, now: float) -> None:
        if isinstance(event, messages.Log):
            return self.outbox.add(WriteLog(rank.rank, event.text))
        if isinstance(event, messages.Shown):
            return self.transcripts.hear(rank.rank, event, now)
        if epoch != self.launcher.epoch or rank.is_dead or self.state is SessionState.ENDED:
            for remark in remarks_in(event):
                self.outbox.log(remark)
            return
        self._update_roster(rank, event, now)
        if not self.has_started:
            if isinstance(event, messages.Failed):
                self._fail_start(layout.failed(rank, event.text), now)
            elif isinstance(event, messages.Died):
                self._fail_start(f"While starting, {explain.death(rank)}", now)
            return
        was_sound = self.state is not SessionState.BROKEN
        if self.roster.lost:
            self._machine.move(SessionState.BROKEN)
        if self.cell:
            self.cell.hear(rank.rank, event, now)
        elif self.recovery:
            self.recovery.hear(rank.rank, event)
        if not self.recovery and not (self.cell and self.cell.recovery):  # the rest of a recovery that was given up
            for remark in remarks_in(event):
                self.notebook.say(remark)
        if isinstance(event, messages.Died) and self.cell:
            self.outbox.log(explain.death(rank))
        elif not self.cell and (isinstance(event, messages.Died) or (was_sound and self.roster.lost)):
            self.roster.order(None, messages.Cut(0))
            what = explain.death(rank) if rank.is_dead else f"The session is broken: {self.why_broken}."
            if not self.closing:
                self.notebook.say(f"{what}\n{explain.survivors(self.roster, self.is_guarded)}")

    def _update_roster(self, rank: Rank, event: messages.RankEvent, now: float) -> None:
        match event:
            case messages.Spawned(pid):
                rank.pid, rank.read_at = pid, now
            case messages.Progress(stage, uuid, cpus):
                rank.stage, rank.uuid, rank.cpus = stage, uuid or rank.uuid, cpus
                if stage == "ready":
                    self.roster.move([rank.rank], RankState.IDLE)
            case messages.Traced(trace) | messages.Recovered(trace) | messages.Finished(_, trace):
                # A glance that was under way when the cell ended must not replace the close look taken then.
                if trace.groups is not None or rank.state is RankState.RUNNING:
                    rank.note_trace(trace, now)
                if trace.cuda_error:
                    self.roster.lost.add(rank.rank)
            case messages.Fingerprints():
                self.drift.hear(rank.rank, event, now)
            case messages.Answer():
                self.queries.hear(rank.rank, event)
            case messages.Heeded(name, is_handling):
                rank.heeds[name] = now if is_handling else None
            case messages.Fault():
                self.on_fault(event, rank.label)
            case messages.Died():
                rank.death = event
                self.roster.lost.add(rank.rank)
                self.roster.move([rank.rank], RankState.DEAD)
        if isinstance(event, messages.Finished):
            rank.holdings = rank.holdings if event.holdings is None else event.holdings
            self.journal.used_cpu_side |= event.used_cpu_side
            self.roster.lost |= {rank.rank} if event.kind == "fatal" else set()
            if rank.state is RankState.STUCK and event.cell == rank.cell:
                self.roster.move([rank.rank], RankState.IDLE)

    # Cells

    def begin_cell(self, begin: messages.Begin, now: float, is_from_notebook: bool = True) -> int:
        self._cells += 1
        self.transcripts.begin(self._cells, begin, len(self.roster))
        if has_group := self.state is SessionState.READY:
            self._machine.move(SessionState.RUNNING)
        self.cell = Cell(
            self._cells,
            begin,
            self.roster,
            self.notebook,
            self.outbox.events,
            stall_timeout=self.lifetime.request.stall_timeout,
            is_guarded=self.is_guarded,
            has_group=has_group,
            is_from_notebook=is_from_notebook,
            now=now,
        )
        self.summary = Summary(self.roster, self.cell) if self.transcripts.get(self._cells) else None
        self.lifetime.idle_since = None if self.is_at_work else now
        return self._cells

    def on_typed(self, typed: messages.Typed, now: float) -> None:
        if self.cell and self.cell.number == typed.cell:
            self.roster.order(self.cell.running & typed.prompts.keys(), typed)
            self.lifetime.idle_since = None if self.is_at_work else now

    def interrupt(self, number: int | None, now: float) -> None:
        if self.cell and number in (None, self.cell.number):
            self.cell.interrupt(now)
        for rank in self.roster.pick(self.roster.within(RankState.STUCK)):
            if number in (None, rank.cell):
                self.roster.order([rank.rank], messages.Interrupt(rank.cell))

    def _watch_cell(self, cell: Cell, now: float) -> None:
        cell.tick(now)
        if self.state is SessionState.RUNNING and (cell.is_troubled or cell.state is CellState.RECOVERING):
            self._machine.move(SessionState.RECOVERING)
        if not (outcome := cell.outcome):
            return
        if not cell.has_group and cell.is_unexplained:
            outcome.remarks.append(f"The session is broken: {self.why_broken}.")
        if self.summary:
            with self.sparing_the_job():
                outcome.glance = self.summary.glance(outcome.status, now)
        self._tell_drift(now, patience=0)
        self._conclude(cell, outcome)
        if cell.has_group:
            self._broken_by = cell.number
            self.breakage = cell.recovery.breakage if cell.recovery else None
            self._rest(now)
        self.lifetime.idle_since = now

    def _tell_drift(self, now: float, patience: float) -> None:
        for text in self.drift.news(now, patience):
            self.notebook.say(text, lasting=True)

    def _conclude(self, cell: Cell, outcome: messages.Outcome) -> None:
        self.cell = None
        outcome = self.closing.amend(cell, outcome) if self.closing else outcome
        self.transcripts.conclude(outcome)
        self.last_outcome = outcome if self.transcripts.get(cell.number) else self.last_outcome
        if cell.begin.deed:
            self.journal.add(cell.begin.deed, cell.begin.ranks, outcome)
        if outcome.status != "ok" or outcome.remarks:
            self.outbox.log(
                "\n".join(filter(None, [f"a cell ended as {outcome.status}", outcome.text, *outcome.remarks]))
            )
        is_cut_short = self.state is SessionState.ENDED or (self.closing and outcome.status != "ok")
        if cell.is_from_notebook and not is_cut_short:  # or the notebook reads a better reason in the record
            self.notebook.tell(outcome)

    def _rest(self, now: float) -> None:
        """After work that began with a sound group."""
        self.lifetime.idle_since = now
        if self.breakage or self.roster.lost or self.roster.within(RankState.STUCK):
            self.breakage = self.breakage or causes.GroupIsCut()
            self.roster.order(None, messages.Cut(0))  # so that a collective on the survivors fails instead of hanging
            self._machine.move(SessionState.BROKEN)
        else:
            self._machine.move(SessionState.READY)

    def abandon_cell(self, reason: str, now: float) -> None:
        """While the session ends: leaves behind the ranks that are still busy."""
        self._break_off(reason, now)
        self.roster.move(self.roster.within(RankState.RUNNING), RankState.STUCK)
        self.roster.move(self.roster.within(RankState.RECOVERING), RankState.IDLE)
        self.breakage = causes.GroupIsCut()
        self._rest(now)

    def _break_off(self, reason: str, now: float) -> None:
        if cell := self.cell:
            cell.break_off(reason, now)
            assert cell.outcome
            self._conclude(cell, cell.outcome)
        for remark in self.recovery.remarks if self.recovery else ():
            self.outbox.log(remark)
        self.recovery = None

    def _watch_late_recovery(self, now: float) -> None:
        if self.recovery:
            self.recovery.tick(now)
            if self.recovery.is_over:
                news = [] if self.roster.lost else ["The stuck ranks have come back."]
                if text := "\n".join([*news, *self.recovery.remarks]):
                    self.notebook.say(text, lasting=True)
                self.breakage, self.recovery = self.recovery.breakage, None
                self._rest(now)
        elif isinstance(self.breakage, causes.GroupIsCut) and not (
            self.roster.lost | self.roster.within(RankState.STUCK) or self.closing
        ):
            self._machine.move(SessionState.RECOVERING)
            self.recovery = Recovery(self.roster, regroup=True, failed_cell=self._broken_by, may_copy=False, now=now)
            self.breakage = self.lifetime.idle_since = None

    # Time

    def tick(self, now: float) -> None:
        if self.state in (SessionState.STARTING, SessionState.RESTARTING):
            self._watch_start(now)
        if self.cell:
            self._watch_cell(self.cell, now)
        if self.has_started and not self.cell:
            self._watch_late_recovery(now)
        self._tell_drift(now, patience=0.5 + self.roster.slack)
        self.queries.tick(self.roster, now)
        if self.closing and self.has_started and self.closing.is_over(now):
            self.end(self.closing.ending, now)

    def watch_lifetime(self, now: float) -> None:
        if loss := self.nodes.loss(now, is_ending=bool(self.closing)):
            self.close(loss, now)
            live = self.nodes.live
            for rank in [rank for rank in self.roster if rank.agent not in live]:
                self._on_rank(rank, messages.Died("its node is gone", ""), self.launcher.epoch, now)
        elif not self.closing:
            self.terms.tick(now)
