"""Gives the user's code its chance to save, before a session that has ranks ends. Pure.

Theory of operation. Whatever the reason for the end, a session goes through these stages, and skips those with nothing
to do. Each has a deadline, so that the GPUs are always given back.

- HEEDING. Only after a signal, or at the time limit. The ranks get SIGTERM. Code with a handler of its own knows best
  how to end, so it is left alone, unless it just trains on while a before-end cell waits.
- STOPPING. The running cell is stopped as by the stop button, so a training loop ends on a step. If the ranks' own
  clean-up takes too long, the button is pressed again.
- SAVING. The before-end cell runs, as a cell like any other, on the ranks that are sound.
- LEAVING. The ranks exit as kernels do. Their agents hold them to the deadline for that.

A scheduler may kill the job at any stage. `epilogue` says how far it got.
"""

import enum
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpc_session.coordinator.core.cell_history import Transcript
from hpc_session.coordinator.core.cells import explain
from hpc_session.coordinator.core.cells.cell import Cell
from hpc_session.coordinator.core.events import Ending
from hpc_session.coordinator.core.states import RankState
from hpc_session.protocol import messages, signals, timeouts
from hpc_session.schedulers.replies import JobEnd
from hpc_session.util.units import format_duration
from hpc_session.util.wording import name_ranks

if TYPE_CHECKING:
    from hpc_session.coordinator.core.supervisor import Supervisor

_TO_ANSWER = 1.0
_TO_HEED = 8.0  # a step after this shows that a handler won't end the training. Hugging Face's Trainer waits 3 s
_LONGEST_SAVE = 60.0  # between two steps, that a stop waits for
_PRESS_EVERY = 2.0
_TO_GIVE_UP = 10.0  # on a cell that is past its deadline, or on an agent
_TITLE, _NEVER_RAN = "the before-end cell", -1


class Stage(enum.Enum):
    HEEDING = "waiting for the ranks' own signal handlers"
    STOPPING = "stopping the running cell"
    SAVING = "running the before-end cell"
    LEAVING = "the ranks are exiting"


class Closing:
    def __init__(self, session: "Supervisor", ending: Ending, now: float) -> None:
        self.ending, self._session = ending, session
        self._code, self._margin = session.lifetime.before_end, session.lifetime.margin
        self._began = self._entered = self._pressed = self._seen_saving = now
        self._deadline = now + self._margin
        self._stopped_cell = session.cell
        self._steps: int | None = None
        self.remarks: list[str] = []
        self._left_out: list[int] = []  # of the before-end cell
        self._is_overdue = False
        self._awaited: set[bytes] = set()
        self.stage = Stage.HEEDING
        session.outbox.events.add("the session begins to end")
        if ending.kind in ("signal", "time limit"):
            session.roster.order(None, signals.for_ranks("SIGTERM"))
        else:
            self.hurry(now)
        if session.cell:
            session.say(f"The session is ending: {self.headline}.")

    @property
    def headline(self) -> str:
        return self.ending.reason.partition("\n")[0].rstrip(".")

    @property
    def _room(self) -> float:
        """From the beginning until a likely kill."""
        plan, lifetime = self._session.plan, self._session.lifetime
        if self.ending.kind == "signal" and plan.is_in_a_job:
            is_known = self.ending.cause is JobEnd.PREEMPTED and plan.submits and lifetime.ends_at
            return min(self._margin, (lifetime.ends_at or 0) - self._began if is_known else plan.grace)
        return (self.ending.kind == "time limit" and lifetime.lead) or self._margin

    def _enter(self, stage: Stage, now: float) -> None:
        self.stage, self._entered = stage, now
        self._session.outbox.events.add(stage.value)

    def hurry(self, now: float) -> None:
        """Waits no longer for the ranks' own handlers."""
        if self.stage is Stage.HEEDING:
            self._enter(Stage.STOPPING, now)
            self._deadline, self._pressed = max(self._deadline, now + self._margin / 2), now
            patience = min(_LONGEST_SAVE, max(_TO_ANSWER, self._room / 4))
            if (cell := self._session.cell) and not cell.is_stopping:  # or this would be the second press
                cell.interrupt(now, patience)

    def is_over(self, now: float) -> bool:
        """Moves on, as far as it can."""
        session = self._session
        if self.stage is Stage.HEEDING and not self._is_heeding(now):
            self.hurry(now)
        if self.stage is Stage.STOPPING and self._has_rested(self._limit_for_stopping(now), now):
            self._save(now)
        if self.stage is Stage.SAVING:
            self._is_overdue |= session.is_busy and now > self._deadline
            if self._has_rested(self._deadline, now):
                self._leave(now)
        if self.stage is not Stage.LEAVING:
            return False
        self._awaited &= session.nodes.live
        return not self._awaited or now > self._entered + timeouts.TO_EXIT + _TO_GIVE_UP

    def _is_heeding(self, now: float) -> bool:
        session, waited = self._session, now - self._began
        ranks = [rank for rank in session.roster if not rank.is_dead]
        if waited < _TO_ANSWER + session.roster.slack and any("SIGTERM" not in rank.heeds for rank in ranks):
            return True
        if self._stopped_cell and not session.cell:
            return False
        if all(rank.heeds.get("SIGTERM") is None for rank in ranks):  # a warning's handler may have only just begun
            warned = [since for rank in ranks for since in rank.heeds.values() if since is not None]
            return bool(warned) and now < max(warned) + min(_TO_HEED, self._room / 4)
        if self._code:
            steps = max(rank.trace.steps if rank.trace else 0 for rank in ranks)
            self._steps = steps if self._steps is None or waited < _TO_HEED else self._steps
            return steps <= self._steps and waited < self._room / 2
        has_grace = self.ending.kind == "signal" and session.plan.is_in_a_job  # which may be longer than our margin
        return now < max(self._deadline, (has_grace and session.lifetime.ends_at) or 0)

    def _limit_for_stopping(self, now: float) -> float:
        """The before-end cell keeps half of the time, unless a checkpoint is being written already."""
        ranks = self._session.roster.pick(self._session.cell.running if self._session.cell else ())
        if saving := [rank.rank for rank in ranks if rank.trace and rank.trace.is_saving]:
            self._seen_saving = now
            if now > self._deadline and (torn := explain.torn_save(saving)) not in self.remarks:
                self.remarks.append(torn)
        if not self._code:
            return self._deadline
        after_save = min(self._deadline, self._seen_saving + _PRESS_EVERY)
        return max(self._began + self._room / 2, self._entered + self._room / 4, after_save)

    def _has_rested(self, limit: float, now: float) -> bool:
        session = self._session
        if session.is_busy and now > limit + _TO_GIVE_UP:
            session.abandon_cell("It did not react to the interrupt.", now)
        elif session.cell and now > limit and now - self._pressed >= _PRESS_EVERY:
            self._pressed = now
            session.cell.interrupt(now)
        return not session.is_busy

    def _save(self, now: float) -> None:
        session, roster = self._session, self._session.roster
        self._enter(Stage.SAVING, now)
        if not (code := self._code):
            return
        meant = set(range(len(roster)) if code.ranks is None else code.ranks)
        able = sorted(meant & roster.within(RankState.IDLE) - roster.lost)
        self._left_out = sorted(meant.difference(able))
        if not able:
            return
        if session.cell is None and self._stopped_cell:
            session.say("Running the before-end cell.")
        ranks = able if self._left_out else code.ranks
        number = session.begin_cell(messages.Begin(ranks, session.launcher.epoch), now, is_from_notebook=False)
        session.transcripts.before_end = Transcript(number, _TITLE, ranks, code.show, len(roster))
        roster.order(able, messages.RunBeforeEnd(number, replace(code, ranks=ranks)))

    def _leave(self, now: float) -> None:
        self._enter(Stage.LEAVING, now)
        self._awaited = {rank.agent for rank in self._session.roster}
        self._session.launcher.end_ranks()

    def hear(self, agent: bytes, ended: messages.RanksEnded) -> None:
        self._awaited.discard(agent)
        self.remarks += [explain.killed(ended.killed)] if ended.killed else []

    def amend(self, cell: Cell, outcome: messages.Outcome) -> messages.Outcome:
        """Says what the session's end had to do with it."""
        remarks = [remark for remark in outcome.remarks if remark != explain.RENEWED]
        if cell is self._stopped_cell:
            if outcome.status == "ok":
                return replace(outcome, remarks=[*remarks, f"The session was ending meanwhile: {self.headline}."])
            self.remarks += remarks if outcome.status == "interrupted" else []
            problems = [f"The cell did not finish, since the session was ending: {self.headline}."]
        else:
            problems = (
                [f"It could not run on {name_ranks(self._left_out)}: {self._session.why_broken}."]
                if self._left_out
                else []
            )
            if self._is_overdue and outcome.status != "ok":
                problems.append(f"It was stopped after {format_duration(self._margin)}. Raise --end-margin.")
            if not problems:
                return replace(outcome, remarks=remarks)
        text = "\n".join(filter(None, [*problems, outcome.text]))
        return replace(outcome, status="error", text=text, remarks=remarks)


def epilogue(session: "Supervisor", remarks: list[str]) -> str:
    """Once the session has ended. A before-end cell that never ran gets a transcript that says so."""
    transcripts = session.transcripts
    if session.lifetime.before_end and not transcripts.before_end:
        transcripts.before_end = Transcript(_NEVER_RAN, _TITLE, [], None, 0)
        why = f"It could not run: {session.why_broken or 'the ranks were gone first'}."
        transcripts.conclude(messages.Outcome(_NEVER_RAN, "error", [], why))
    if outcome := transcripts.before_end and transcripts.before_end.head.outcome:
        result = "has run" if outcome.status == "ok" else f"failed. {explain.headline(outcome)}"
        remarks = [*remarks, f"The before-end cell {result}."]
    return "\n".join(remarks)
