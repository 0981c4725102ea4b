"""Gives the user's code its chance to save, before a session that has ranks ends.

Whatever the reason for the end, a session goes through these states, and skips those with nothing to do. Each has a
deadline, so that the GPUs are always given back.

- SIGNAL_HANDLERS. Only after a signal, or at the time limit. The ranks get SIGTERM. Code with a handler of its own
  knows best how to end, so it is left alone, unless it just trains on while a save waits.
- STOPPING. The running cell is stopped as by the stop button, so a training loop ends on a step. If the ranks' own
  clean-up takes too long, the button is pressed again.
- BEFORE_END. The before-end cell runs, as a cell like any other, on the ranks that are sound.
- SAVING. The variables are saved, for as long as that gets on.
- EXITING. The ranks exit as kernels do. Their agents hold them to the deadline for that.
- FETCHING. Files that would go with the nodes are copied here. Only each piece has a deadline.

A scheduler may kill the job in any state. `epilogue` says how far it got.
"""

from collections.abc import Set
from typing import Literal

from msgspec.structs import replace

from hpc_session.coordinator.core import exit_reasons
from hpc_session.coordinator.core.cells import explain
from hpc_session.coordinator.core.cells.cell import Cell
from hpc_session.coordinator.core.event_log import EventLog
from hpc_session.coordinator.core.exit_reasons import Ending
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import Machine, RankState, ShutdownState, Trigger
from hpc_session.coordinator.core.time_limits import TimeLimits
from hpc_session.protocol import agent_link, client_link, rank_link, signals, timeouts
from hpc_session.protocol.outcomes import Outcome, Remark
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.status import JobEnd, JobStatus
from hpc_session.util.units import format_duration
from hpc_session.util.wording import join, name_ranks

_TO_ANSWER = 1.0
_FOR_HANDLERS = 8.0  # a step after this shows that a handler won't end the training. Hugging Face's Trainer waits 3 s
_LONGEST_SAVE = 60.0  # between two steps, that a stop waits for
_PRESS_EVERY = 2.0
_TO_GIVE_UP = 10.0  # on a cell that is past its deadline, or on an agent
_FILES_LOST = Remark("files_lost", "What the ranks wrote on their nodes, and was not fetched, is gone with those.")
Step = Literal["abandon_cell", "run_before_end", "save", "end_ranks", "fetch_files", "end"]

_BEGINS_WITH: dict[ShutdownState, Step] = {
    ShutdownState.BEFORE_END: "run_before_end",
    ShutdownState.SAVING: "save",
    ShutdownState.EXITING: "end_ranks",
}


class Shutdown:
    def __init__(
        self,
        ending: Ending,
        plan: Plan,
        limits: TimeLimits,
        roster: Roster,
        cell: Cell | None,
        saves: bool,
        log: EventLog,
        now: float,
    ) -> None:
        self.ending, self.remarks = ending, list[Remark]()
        self.save: client_link.SaveStatus | None = None
        self._plan, self._limits, self._roster, self._stopped_cell = plan, limits, roster, cell
        self._cause = ending.kind  # as first seen; the scheduler may explain a signal later
        self._code, self._margin = limits.before_end, limits.margin
        self._keeps_time = saves or bool(self._code)  # for what comes after the running cell
        if self._keeps_time and ending.kind == "time_limit":
            self._margin = round(limits.lead) or self._margin
        self._began = self._entered = self._pressed = self._seen_saving = now
        self._deadline = now + self._margin
        self._steps: int | None = None
        self._left_out: list[int] = []  # of the before-end cell
        self._is_overdue = False
        self._awaited: set[bytes] = set()
        self.with_files: set[bytes] = set()  # the agents that may have some to fetch
        self.has_fetched = False
        self._machine = Machine("shutdown", ShutdownState.SIGNAL_HANDLERS, log)
        if ending.kind in ("signal", "time_limit") and not ending.job_end:
            roster.order(None, signals.for_ranks("SIGTERM"))
        else:
            self.hurry(cell, now)

    @property
    def state(self) -> ShutdownState:
        return self._machine.state

    @property
    def has_stopped_a_cell(self) -> bool:
        return self._stopped_cell is not None

    @property
    def _room(self) -> float:
        """From the beginning until a likely kill."""
        plan, limits = self._plan, self._limits
        if self._cause == "signal" and plan.is_in_a_job:
            is_known = self.ending.job_end is JobEnd.PREEMPTED and plan.submits and limits.ends_at
            return min(self._margin, (limits.ends_at or 0) - self._began if is_known else plan.grace)
        return (self._cause == "time_limit" and limits.lead) or self._margin

    def _fire(self, trigger: Trigger, now: float) -> bool:
        if has_moved := self._machine.fire(trigger):
            self._entered = now
        return has_moved

    def on_job(self, status: JobStatus) -> None:
        if status.cause and self._cause == "signal":
            self.ending = exit_reasons.of_the_job(status, is_failure=False)

    def on_ranks_ended(self, agent: bytes, ended: agent_link.RanksEnded) -> None:
        self._awaited.discard(agent)
        self.with_files |= {agent} if ended.may_have_files else set()
        self.remarks += [explain.killed(ended.killed)] if ended.killed else []

    def on_files_copied(self, remarks: list[Remark]) -> None:
        self.remarks += remarks
        self.has_fetched = True

    def hurry(self, cell: Cell | None, now: float) -> None:
        """Waits no longer for the ranks' own handlers."""
        if self._fire(Trigger.STOP, now):
            self._deadline, self._pressed = max(self._deadline, now + self._margin / 2), now
            if cell and not cell.is_stopping:  # or this would be the second press
                cell.interrupt(now, patience=min(_LONGEST_SAVE, max(_TO_ANSWER, self._room / 4)))

    def next_step(self, cell: Cell | None, is_busy: bool, live_agents: Set[bytes], now: float) -> Step | None:
        """What the supervisor must do now. Ask again once that is done."""
        if self.state is ShutdownState.EXITING:
            self._awaited &= live_agents
            if self._awaited and now <= self._entered + timeouts.TO_EXIT + _TO_GIVE_UP:
                return None
            return "fetch_files" if self.with_files and self._fire(Trigger.DONE, now) else "end"
        if self.state is ShutdownState.FETCHING:
            return "end" if self.has_fetched else None
        if self.state is ShutdownState.SIGNAL_HANDLERS:
            if self._awaits_handlers(cell, now):
                return None
            self.hurry(cell, now)
        is_stopping = self.state is ShutdownState.STOPPING
        limit = self._limit_for_stopping(cell, now) if is_stopping else self._deadline
        if not is_busy:
            self._fire(Trigger.DONE, now)
            self._awaited = {rank.agent for rank in self._roster}
            return _BEGINS_WITH[self.state]
        self._is_overdue |= not is_stopping and now > limit
        if now > limit + _TO_GIVE_UP:
            return "abandon_cell"
        if cell and now > limit and now - self._pressed >= _PRESS_EVERY:
            self._pressed = now
            cell.interrupt(now)
        return None

    def _awaits_handlers(self, cell: Cell | None, now: float) -> bool:
        waited, ranks = now - self._began, [rank for rank in self._roster if not rank.is_dead]
        if waited < _TO_ANSWER + self._roster.slack and any("SIGTERM" not in rank.signal_acks for rank in ranks):
            return True
        if self._stopped_cell and not cell:
            return False
        if all(rank.signal_acks.get("SIGTERM") is None for rank in ranks):  # a warning's handler may have only begun
            warned = [since for rank in ranks for since in rank.signal_acks.values() if since is not None]
            return bool(warned) and now < max(warned) + min(_FOR_HANDLERS, self._room / 4)
        if self._keeps_time:
            steps = max(rank.trace.steps if rank.trace else 0 for rank in ranks)
            self._steps = steps if self._steps is None or waited < _FOR_HANDLERS else self._steps
            return steps <= self._steps and waited < self._room / 2
        has_grace = self._cause == "signal" and self._plan.is_in_a_job  # which may be longer than our margin
        return now < max(self._deadline, (has_grace and self._limits.ends_at) or 0)

    def _limit_for_stopping(self, cell: Cell | None, now: float) -> float:
        """The before-end cell and the save keep half of the time, unless a checkpoint is being written already."""
        ranks = self._roster.pick(cell.running if cell else ())
        if saving := [rank.rank for rank in ranks if rank.trace and rank.trace.is_saving]:
            self._seen_saving = now
            if now > self._deadline and (remark := explain.incomplete_save(saving)) not in self.remarks:
                self.remarks.append(remark)
        if not self._keeps_time:
            return self._deadline
        after_save = min(self._deadline, self._seen_saving + _PRESS_EVERY)
        return max(self._began + self._room / 2, self._entered + self._room / 4, after_save)

    def before_end(self) -> rank_link.BeforeEnd | None:
        """For those of its ranks that can run it, if there are any."""
        if not (code := self._code):
            return None
        meant = set(range(len(self._roster)) if code.ranks is None else code.ranks)
        able = sorted(meant & self._roster.within(RankState.IDLE) - self._roster.lost)
        self._left_out = sorted(meant.difference(able))
        return replace(code, ranks=able if self._left_out else code.ranks) if able else None

    def amend(self, cell: Cell, outcome: Outcome, why_broken: str) -> Outcome:
        """Says what the session's end had to do with it."""
        outcome = replace(outcome, remarks=[remark for remark in outcome.remarks if remark.kind != "regrouped"])
        if cell is self._stopped_cell:
            if outcome.status == "ok":
                outcome.remarks.append(Remark("ending", f"The session was ending meanwhile: {self.ending.headline}."))
                return outcome
            self.remarks += outcome.remarks if outcome.status == "interrupted" else []
            problems = [f"The cell did not finish, since the session was ending: {self.ending.headline}."]
        else:
            problems = [f"It could not run on {name_ranks(self._left_out)}: {why_broken}."] if self._left_out else []
            if self._is_overdue and outcome.status != "ok":
                problems.append(f"It was stopped after {format_duration(self._margin)}. Raise --end-margin.")
            if not problems:
                return outcome
        text = "\n".join(filter(None, [*problems, outcome.text]))
        return replace(outcome, status="error", text=text, kind="broken" if self._left_out else "session_ended")


def epilogue(shutdown: Shutdown | None, before_end: Outcome | None, lacks_save: bool, has_files: bool) -> list[Remark]:
    """`has_files`: the ranks have written some that would go with their nodes."""
    remarks = list(shutdown.remarks) if shutdown else []
    remarks += [_of_before_end(before_end)] if before_end else []
    remarks += [_unsaved(shutdown.save if shutdown else None)] if lacks_save else []
    return remarks + ([_FILES_LOST] if has_files and not (shutdown and shutdown.has_fetched) else [])


def _of_before_end(before_end: Outcome) -> Remark:
    if before_end.status == "ok":
        return Remark("before_end_ran", "The before-end cell has run.")
    return Remark("before_end_failed", f"The before-end cell failed. {explain.headline(before_end)}.")


def _unsaved(save: client_link.SaveStatus | None) -> Remark:
    problem = save.problem.rstrip(".") if save else "the ranks were gone first"
    if save and save.manifest:
        return Remark("save_failed", f"The save could not be finished: {problem}.")
    return Remark("save_failed", f"The variables could not be saved at the end: {problem}.")


def files_written(names: list[str], host: str) -> Remark:
    return Remark(
        "files_written",
        f"The ranks have written files that are only on {host}, such as {join(names)}. `%hpc_ddp fetch PATH` copies "
        "them here. Those in the notebook's folder and your home are also copied when the session ends, but a crash or "
        "`stop --now` would lose them.",
        names=tuple(names),
    )
