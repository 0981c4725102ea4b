"""Supervises one cell: finds the root cause of a failure, frees whoever waits, and has the ranks recover. Pure.

Theory of operation. A rank that waits in a collective can't tell a slow partner from one that will never come, and
NCCL would let it wait for ever. Only something that sees all ranks can tell. So while the cell runs, each rank's side
thread is probed for a trace of its collectives, and `deadlock` works out who waits for whom.

- RUNNING. Waiting alone is no fault: a rank may be saving a checkpoint. It is announced, and nothing more. The cell
  fails when a rank raises or dies, when a wait is proved endless, or when all ranks have waited for the stall timeout.
- FAILING, and STOPPING after the stop button. Ranks at their own work may finish it, and a training loop lands on a
  step. Ranks that wait in vain are cut: their process group is broken, which makes the collective raise. The errors
  that follow are secondary, and aren't shown. No cut is made while GPUs are getting through sound work, since an abort
  would spoil that. A rank that even a cut doesn't free is left behind as stuck, and the cell ends without it.
- CHECKING. All ranks have finished without an error. Their last traces must agree, or the cell fails after all.
- RECOVERING. See `recovery`.

While a rank waits for the user's keyboard, the cell is *paused*: the others' waits are neither announced nor timed.

Every path ends in `_end`, which makes the one outcome.
"""

from collections.abc import Iterable, Set

from hpc_session.coordinator.core import queries
from hpc_session.coordinator.core.cells import causes, deadlock, explain, landing
from hpc_session.coordinator.core.cells.aborts import Cuts
from hpc_session.coordinator.core.cells.aftermath import Aftermath, count_peer_ops
from hpc_session.coordinator.core.cells.cell_recovery import Recovery
from hpc_session.coordinator.core.cells.deadlock import STILL, WAITING_AFTER, Wait
from hpc_session.coordinator.core.cells.delivery import Delivery
from hpc_session.coordinator.core.cells.failure import Postmortem
from hpc_session.coordinator.core.cells.silence import Silence
from hpc_session.coordinator.core.cells.stop_button import StopButton
from hpc_session.coordinator.core.cells.trace_view import Evidence
from hpc_session.coordinator.core.event_log import EventLog
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.notebook_peer import Notebook
from hpc_session.coordinator.core.states import CellState, Machine, RankState
from hpc_session.protocol import messages

ANNOUNCE_WAIT = 5.0
ANNOUNCE_STALL = 60.0
ANNOUNCE_FAILURE = 1.0
# Seconds between probes. Each takes time from the ranks, and a deadlock is seen up to one of them late.
PROBE_CALM, PROBE_ALERT, PROBE_URGENT = 0.75, 0.25, 0.07


class Cell:
    def __init__(
        self,
        number: int,
        begin: messages.Begin,
        roster: Roster,
        notebook: Notebook,
        events: EventLog,
        *,
        stall_timeout: float | None,
        is_guarded: bool,
        has_group: bool,
        is_from_notebook: bool,
        now: float,
    ) -> None:
        self.number, self.begin, self.began, self.has_group = number, begin, now, has_group
        self.targets = set(range(len(roster)) if begin.ranks is None else begin.ranks)
        self.waits: list[Wait] = []  # this and the next are for the monitor
        self.stall: causes.Stall | causes.SilentRanks | None = None
        self.recovery: Recovery | None = None
        self.outcome: messages.Outcome | None = None
        self.stall_timeout, self.is_from_notebook = stall_timeout, is_from_notebook
        self.resumed = float("-inf")  # after a suspension or a pause, which the ranks count as waiting
        self._roster, self._notebook = roster, notebook
        self._keyboard = notebook.peer
        self._is_script = bool(begin.deed and begin.deed.kind == "script")
        self.is_measured = not self._is_script  # a script gets no remark on the GPUs' use, and a pause spoils the mean
        self._machine = Machine(f"cell {number}", CellState.RUNNING, events)
        self._entered = self._probed = now  # its state, and the latest probe
        self.probe_due, self._has_news = now + PROBE_ALERT, False
        self._last_success = float("-inf")  # when a rank last finished without an error
        self._postmortem, self._cuts, self._silence = Postmortem(), Cuts(number, roster), Silence(roster, now)
        self._delivery = Delivery(number, notebook, roster.slack, now) if is_from_notebook else None
        self._stop: StopButton | None = None
        self._is_guarded = is_guarded
        self._said: set[str] = set()
        self._lost_before, self._peer_ops_before = set(roster.lost), count_peer_ops(roster)
        events.add(f"cell {number} begins")
        roster.move(self.targets, RankState.RUNNING)
        for rank in roster:
            rank.reset_summaries()
            rank.cell = number if rank.rank in self.targets else rank.cell

    @property
    def state(self) -> CellState:
        return self._machine.state

    @property
    def is_troubled(self) -> bool:
        return self.state in (CellState.FAILING, CellState.STOPPING)

    @property
    def is_stopping(self) -> bool:
        return self._stop is not None

    @property
    def running(self) -> Set[int]:
        return self._roster.within(RankState.RUNNING)

    @property
    def pauses(self) -> dict[int, messages.Pause]:
        traces = ((rank.rank, rank.trace) for rank in self._roster.pick(self.running))
        return {rank: trace.pause for rank, trace in traces if trace and trace.pause}

    def _evidence(self, now: float) -> Evidence:
        return Evidence(self._roster, self.began, self._last_success, now)

    def _move(self, new: CellState, now: float) -> None:
        self._machine.move(new)
        self._entered = now

    def _fail(self, now: float) -> None:
        if self.state in (CellState.RUNNING, CellState.CHECKING):
            self._move(CellState.FAILING, now)

    def _diagnose(self, diagnosis: causes.Diagnosis, suspects: Iterable[int], now: float) -> None:
        suspects = set(suspects)
        is_partial = len(self.targets) < len(self._roster)
        if is_partial and isinstance(diagnosis, causes.Deadlock) and not suspects & self.targets:
            diagnosis, suspects = causes.LeftOut(diagnosis.waits, self.targets), self.targets
        self._postmortem.diagnosis, self._postmortem.suspects = diagnosis, sorted(suspects)
        self._fail(now)

    # Events

    def hear(self, rank: int, event: messages.RankEvent, now: float) -> None:
        self._has_news |= not isinstance(event, messages.Finished)
        match event:
            case messages.Finished() if event.cell == self.number and rank in self.running:
                self._roster.move([rank], RankState.IDLE)
                self._postmortem.finished[rank] = event
                if event.kind == "ok":
                    self._last_success = now
                else:
                    self._fail(now)
            case messages.Landing() if event.cell == self.number and self._stop:
                self._stop.landing.hear(rank, event)
            case messages.Braced() if event.cell == self.number and not self.recovery:  # or it would cut the new group
                self._cuts.hear_braced(rank, now)
            case messages.Died():
                self._postmortem.deaths.append(self._roster[rank])
                self._fail(now)
            case messages.Answer(queries.OWN, str(stack)):
                self._silence.hear(rank, stack)
        if self.recovery:
            self.recovery.hear(rank, event)

    def interrupt(self, now: float, patience: float = 0) -> None:
        if self._stop:
            self._stop.press_again(self.running, now)
        elif not self.recovery and (self.running or self._is_draining(self._evidence(now))):
            # With a rank at a breakpoint, no step can be finished.
            self._stop = StopButton(self.number, self._roster, self.running, None if self.pauses else patience, now)
            self._move(CellState.STOPPING, now)

    def break_off(self, reason: str, now: float) -> None:
        """Its ranks are being ended."""
        self._postmortem.remark(self.recovery.remarks if self.recovery else [])
        self.outcome = messages.Outcome(self.number, "error", [], reason, [], self._postmortem.remarks)
        self._move(CellState.ENDED, now)

    def tick(self, now: float) -> None:
        if self.recovery:
            self.recovery.tick(now)
            if self.recovery.is_over:
                self._end(now)
            return
        if self.state is CellState.RUNNING and self.running and now < self.probe_due and not self._has_news:
            return
        evidence, self._has_news = self._evidence(now), False
        self._notice_failures(evidence, now)
        if self._stop:
            self._stop.tick(self.running, now)
        if self.state is CellState.RUNNING and not self.running:
            self._move(CellState.CHECKING, now)
        if self.running or not self._settle(evidence, now):
            self._watch(evidence, now)

    # While ranks run

    def _watch(self, evidence: Evidence, now: float) -> None:
        self._probe(evidence, now)
        lacking = evidence.without(self.number)
        if self._delivery and self._delivery.is_hopeless(lacking, self.stall_timeout, now):
            self._roster.order(lacking, messages.Interrupt(self.number, only_unstarted=True))
            if not self.is_troubled:
                self._diagnose(causes.NeverArrived(lacking), lacking, now)
        is_draining = self._is_draining(evidence)
        self.waits = self._find_waits(evidence, WAITING_AFTER, is_draining)
        # Once the cell is lost, ranks that have only just begun to wait count too.
        is_lost = self.is_troubled or any(wait.is_deadlock for wait in self.waits)
        waits = self._find_waits(evidence, STILL, is_draining) if is_lost else self.waits
        if not self.is_troubled and (deadlocks := [wait for wait in waits if wait.is_deadlock]):
            self._diagnose(causes.Deadlock(deadlocks), (r for w in deadlocks for r in w.finished or w.ranks), now)
        waiting = {rank for wait in self.waits for rank in wait.ranks}
        is_paused = self._watch_pauses(now)
        all_wait = bool(self.running) and not is_paused and self.running | evidence.computing() <= waiting
        stalled = [*self.waits, *deadlock.unseen(evidence.waits(WAITING_AFTER))]
        is_still = self.running | evidence.computing() <= {rank for wait in stalled for rank in wait.ranks}
        self._watch_stall(stalled if self.running and is_still and not is_paused else [], now)
        doomed = self._doomed(evidence, waits, all_wait, is_draining, now)
        self._cuts.cut(doomed, evidence.traces, now)
        if is_paused and not self.is_troubled:
            return
        self._announce(is_draining, now)
        may_give_up = not is_paused and not self._cuts.need_time(now)
        is_overdue = self._stop and may_give_up and self._stop.is_overdue(self.running, now)
        if self._watch_the_silent(evidence, waiting, now) or (
            self.running and (is_overdue or self._cuts.have_failed(doomed, now))
        ):
            self._cuts.send(now)
            self._roster.move(self.running, RankState.STUCK)
            self._end(now)

    def _watch_pauses(self, now: float) -> bool:
        if pauses := self.pauses:
            self.resumed, self.is_measured = now, False
            if not self._notebook.is_connected or self._notebook.peer != self._keyboard:
                self._roster.order(pauses, messages.Typed(self.number, {}, None))
        return bool(pauses)

    def _probe(self, evidence: Evidence, now: float) -> None:
        period = self._probe_period(evidence, now) + self._roster.slack / 50
        if now - self._probed >= period:
            self._probed = now
            self._roster.order(None, messages.Probe(closely=not self._is_training_on(now)))
        self.probe_due = self._probed + period

    def _probe_period(self, evidence: Evidence, now: float) -> float:
        pressed = self._stop.pressed_at if self._stop else None
        moments = self._entered if self.is_troubled else None, pressed, self._cuts.latest
        if self._is_training_on(now):
            return PROBE_ALERT if now - self.began < 1 or self.pauses or evidence.may_wait() else PROBE_CALM
        return PROBE_URGENT if any(moment is not None and now - moment < 3 for moment in moments) else PROBE_ALERT

    def _is_training_on(self, now: float) -> bool:
        """Also up to the step that all ranks stop on, which close looks would only delay."""
        if self._stop and not self._postmortem.has_root_cause and not self._cuts:
            return self._stop.is_landing(self.running, now)
        return self.state is CellState.RUNNING

    def _find_waits(self, evidence: Evidence, after: float, is_draining: bool) -> list[Wait]:
        waits = evidence.waits(after)
        return [w for w in waits if not w.queued or ((w.is_deadlock or self.is_troubled) and not is_draining)]

    def _is_draining(self, evidence: Evidence) -> bool:
        is_past_saving = self._cuts or self._postmortem.transport or (self._stop and self._stop.is_insistent)
        return not is_past_saving and evidence.is_draining(self.stall_timeout)

    def _notice_failures(self, evidence: Evidence, now: float) -> None:
        found = self._postmortem
        for rank in self._roster.pick(self._roster.lost - self._lost_before - self.running):
            end = found.finished.get(rank.rank)
            if rank.trace and not (rank.is_dead or found.diagnosis or (end and end.kind == "fatal")):
                self._diagnose(causes.LateCudaError(rank, rank.trace.cuda_error), [rank.rank], now)
        is_echo = self._cuts or self._roster.lost or not self.has_group or found.transport  # each breaks connections
        if not is_echo and (failures := evidence.failures()):
            found.transport = causes.TransportError(min(failures.values()), self._roster.pick(failures))
            self._fail(now)

    def _doomed(self, evidence: Evidence, waits: list[Wait], all_wait: bool, is_draining: bool, now: float) -> set[int]:
        """The ranks to cut."""
        doomed = {rank for wait in waits if wait.is_deadlock or self._postmortem.transport for rank in wait.ranks}
        doomed |= evidence.failures().keys()  # their work looks finished, but their GPUs spin on
        if self._stop and self._stop.is_patient(self.running, now):
            return doomed
        if self.is_troubled and all_wait and not is_draining:
            doomed |= self.running
        if self._stop and is_draining:
            self._stop.wait_for_gpus(now)
        elif self._stop:
            doomed |= self._stop.blocked(self.running, waits, now)
        return doomed

    def _watch_stall(self, waits: list[Wait], now: float) -> None:
        """`waits` are those of all ranks, or none."""
        self.stall = None
        if not waits or self.is_troubled:
            return
        seconds = min(now - self.resumed, *(wait.seconds for wait in waits))
        limit = self.stall_timeout or float("inf")
        if seconds >= min(ANNOUNCE_STALL, limit / 2):
            hosts = dict.fromkeys(self._roster[rank].host for wait in waits for rank in wait.ranks)
            self.stall = causes.Stall(waits, list(hosts))
            self._say(explain.diagnosis(self.stall) + explain.stall_deadline(self.stall_timeout))
            if seconds >= limit:
                self._diagnose(self.stall, self.running, now)

    def _watch_the_silent(self, evidence: Evidence, waiting: set[int], now: float) -> bool:
        """Returns whether they are all that is left of a cell that has failed."""
        self._roster.order(self._silence.update(self.running, now), messages.Query(queries.OWN, messages.Stack()))
        stacks = self._silence.stacks
        if not stacks or not self.running <= waiting | stacks.keys():  # a rank at work may yet set them free
            return False
        silent = causes.SilentRanks(stacks, self.waits, evidence.done)
        seconds = min(now - self.resumed, *(self._silence.seconds(rank, now) for rank in stacks))
        if self.is_troubled:
            if self.running <= stacks.keys():
                self._postmortem.remark([explain.silent(silent)])
                return True
        elif seconds >= (self.stall_timeout or float("inf")):
            self._diagnose(causes.NoProgress(), stacks, now)
        elif len(stacks) < len(self._roster) or seconds >= ANNOUNCE_STALL:
            self.stall = silent
            self._say(f"{explain.silent(silent)}\n{explain.stall_deadline(self.stall_timeout).strip()}".rstrip())
        if self.stall or self.is_troubled:
            holding = Wait(sorted(stacks), messages.Op(0, "a call that holds Python's lock"), "", seconds)
            self.waits = [*self.waits, holding]
        return False

    def _announce(self, is_draining: bool, now: float) -> None:
        if not self.is_troubled:
            slow = [wait for wait in self.waits if wait.seconds >= ANNOUNCE_WAIT and wait.absent]
            if slow and now - self.resumed >= ANNOUNCE_WAIT:
                self._say(f"{deadlock.describe(slow)}.")
        elif now - self._entered >= ANNOUNCE_FAILURE and (self.running or is_draining):
            if self._postmortem.has_root_cause:
                self._say(f"{self._postmortem.root_cause()}\n{explain.still_running(self.running)}", urgent=True)
            if self._stop and now - self._stop.pressed_at >= ANNOUNCE_FAILURE:
                if (step := self._stop.landing.number) and self._stop.landing.under_way(self.running):
                    self._say(explain.finishing(step), urgent=True)
                elif is_draining:
                    self._say(explain.DRAINING, urgent=True)
                elif cleaning := self._stop.cleaning_up(self.running):
                    self._say(explain.cleaning_up(cleaning), urgent=True)

    def _say(self, text: str, urgent: bool = False) -> None:
        """Only so many: the monitor shows later waits, and the outcome has the last word."""
        if text not in self._said and len(self._said) < (40 if urgent else 10):
            self._said.add(text)
            self._notebook.say(text, self.number, urgent)

    # Once all have finished

    def _settle(self, evidence: Evidence, now: float) -> bool:
        """False while GPUs finish sound work that a recovery would abort, or while ranks may yet come into step."""
        if not self.has_group or self._roster.lost:
            self._end(now)
            return True
        after = Aftermath(self._roster)
        if (self.is_troubled or not after.is_intact) and self._is_draining(evidence):
            return False
        if after.difference and self.state is CellState.CHECKING:
            if now - self._entered < WAITING_AFTER + 0.6:
                return False
            if not after.has_communicating_thread(self._postmortem.finished):
                self._diagnose(causes.OutOfStep(after.difference), [], now)
                return False
        self._conclude(after, evidence, now)
        return True

    def _conclude(self, after: Aftermath, evidence: Evidence, now: float) -> None:
        """Ends the cell, or begins the recovery that it needs. Without damage there is none."""
        found = self._postmortem
        step = landing.common_step(found.finished) if self._stop and not self._cuts else None
        has_failed = self.is_troubled and step is None
        is_spoilt = self.is_troubled and (
            after.difference or (has_failed and after.may_have_leftovers(self._peer_ops_before, found.finished))
        )
        regroup = bool(is_spoilt or self._cuts or not after.is_intact)
        has_trained = any(end.training for end in found.finished.values())
        is_on_all = len(self.targets) == len(self._roster)
        if regroup:
            self._cuts.look(evidence.traces)
        if step is not None:
            found.remark([explain.landed(step, len(self.targets))])
        elif self._stop and (last := landing.last_step(found.finished)):
            found.remark([explain.not_landed(last)])
        found.remark([explain.MISPAIRED] if self._cuts.has_mispaired and has_trained else [])
        found.remark([explain.BACKGROUND_CUT] if self._cuts.has_background_work else [])
        if regroup or (has_failed and has_trained and is_on_all):
            self.waits, self.stall, failed_cell = [], None, self.number if self.is_troubled else None
            self._move(CellState.RECOVERING, now)
            may_copy = is_on_all and not self._cuts.has_mispaired
            self.recovery = Recovery(self._roster, regroup, failed_cell, may_copy, now)
        else:
            self._end(now)

    def _end(self, now: float) -> None:
        found, roster = self._postmortem, self._roster
        stuck = [rank for rank in roster.pick(roster.within(RankState.STUCK)) if rank.cell == self.number]
        remarks = self.recovery.remarks if self.recovery else []
        found.remark(text for text in remarks if not (self._is_script and text == explain.REPLACED))
        if self.recovery and self.recovery.breakage:
            found.diagnosis = found.diagnosis if found.has_root_cause else causes.NoGroup()
        elif roster.lost - self._lost_before or found.deaths or any(e.kind == "fatal" for e in found.finished.values()):
            found.remark([explain.survivors(roster, self._is_guarded)])
        elif stuck:
            found.remark([explain.stuck(stuck)])
        elif self.has_group:
            found.remark([end.advice for end in found.finished.values() if end.advice][:1])
        self.outcome = found.outcome(self.number, was_stopped=self.is_stopping)
        self._move(CellState.ENDED, now)

    @property
    def is_unexplained(self) -> bool:
        """Whether it failed with nothing but the errors that a broken group causes."""
        return bool(self.outcome and self.outcome.status == "error" and not self._postmortem.has_root_cause)
