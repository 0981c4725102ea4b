"""What makes a session end, and the warnings that come before: the scheduler, signals, lost nodes and timeouts."""

from dataclasses import replace

from hpc_session.coordinator.core import exit_reasons
from hpc_session.coordinator.core.events import PollJob
from hpc_session.coordinator.core.exit_reasons import Ending
from hpc_session.coordinator.core.supervisor import Supervisor
from hpc_session.protocol import rank_link, signals
from hpc_session.protocol.outcomes import Remark
from hpc_session.schedulers.status import JobEnd, JobStatus, NodeLog

_TO_BELIEVE_VANISHED = 300.0  # while all of the job's nodes answer
_NO_LIMIT = "--signal has no effect, since this session has no time limit. Start it with --time."


class EndTriggers:
    def __init__(self, session: Supervisor) -> None:
        self._session = session
        self._warned: dict[str, float] = {}  # when each signal was last passed on
        self._vanished_at: float | None = None  # since when the scheduler has not known the job

    def on_job(self, status: JobStatus, now: float) -> None:
        session = self._session
        since = now if self._vanished_at is None else self._vanished_at
        self._vanished_at = since if status.has_vanished else None
        session.on_job(status, now)
        ending, all_answer = exit_reasons.of_the_job(status), session.nodes.all_answer(now)
        is_over = status.state == "ended" or (status.state == "ending" and status.advice and not session.has_started)
        if status.state == "never":
            session.end(Ending("never_starts", f"The job can't start. {ending.reason}.", status.advice), now)
        elif status.has_vanished and all_answer:  # one reply may be empty by mistake
            if now - since > _TO_BELIEVE_VANISHED:
                session.close(ending, now)
        elif is_over and not (session.shutdown and all_answer):  # the ranks may be saving
            reason = ending.reason + ("" if session.launcher.epoch else " before the ranks started")
            session.end(replace(ending, reason=reason, unreported=session.launcher.unreported), now)

    def on_exits(self, logs: list[NodeLog], now: float) -> None:
        if ending := exit_reasons.of_exits(logs, is_starting=not self._session.roster):
            self._session.close(ending, now)

    def on_signal(self, name: str, host: str | None, now: float) -> None:
        """`host` is the agent's that has got it. None is the coordinator."""
        session = self._session
        if name in signals.ENDINGS:
            if session.plan.is_in_a_job and session.has_started and not session.shutdown:
                session.outbox.add(PollJob(after_signal=True))
            who = "the job" if session.plan.is_in_a_job else f"hpc_session's process on {host}" if host else "it"
            session.close(Ending("signal", f"{who} got {name}", "", bool(host), [host] if host else []), now)
        elif self._warn(name, now):
            text = f"The job got {name}, which was passed on to the ranks' own handlers, if any."
            session.notebook.warn(Remark("signal", text))

    def _warn(self, name: str, now: float) -> bool:
        """Returns whether it is news. All nodes' ranks get it, whichever nodes the scheduler has told."""
        if is_new := now - self._warned.get(name, float("-inf")) >= signals.ECHO:
            self._warned[name] = now
            self._session.roster.order(None, rank_link.Signal(name))
        return is_new

    def tick(self, now: float) -> None:
        session = self._session
        if loss := session.nodes.loss(now, is_ending=bool(session.shutdown)):
            session.on_nodes_lost(loss, now)
        elif not session.shutdown:
            self._check_limits(now)

    def _check_limits(self, now: float) -> None:
        session, limits = self._session, self._session.limits
        if session.has_started:
            self._send_own_signal(now)
        if (
            limits.closes_in(now) == 0
            if session.has_started
            else limits.seconds_left(now) == 0 and not session.plan.submits
        ):
            reason = JobEnd.TIME_LIMIT.value if session.plan.submits else "it reached its time limit"
            session.close(Ending("time_limit", reason), now)
        elif ending := limits.expired(session.is_at_work, now):
            session.close(ending, now)
        elif session.has_started and (text := limits.announcement(session.is_at_work, now)):
            session.notebook.warn(Remark("ending_soon", text))

    def _send_own_signal(self, now: float) -> None:
        session, limits = self._session, self._session.limits
        is_known = session.launcher.hosts or not session.plan.submits
        if limits.request.signal and limits.ends_at is None and is_known:
            session.on_fault(rank_link.Fault("--signal", _NO_LIMIT))
        if name := limits.due_signal(now):
            self._warn(name, now)
            text = f"The time limit is near, so the ranks' own handlers get {name} (--signal)."
            session.notebook.warn(Remark("signal", text))
