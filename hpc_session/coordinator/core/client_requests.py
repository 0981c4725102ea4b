"""Answers clients' requests, and the notebook's wish to begin a cell. Pure."""

from hpc_session.coordinator.core.cells import explain
from hpc_session.coordinator.core.events import Ending, NotebookPacket, Requested, SaveOwner
from hpc_session.coordinator.core.monitor.view import View
from hpc_session.coordinator.core.states import RankState, SessionState
from hpc_session.coordinator.core.supervisor import Supervisor
from hpc_session.protocol import messages

_NOT_STARTED = messages.Refused("The session has not started yet. `%hpc_ddp status` shows how far it is.", "busy")
_ENDING = messages.Refused("The session is ending.", "busy")
_SUSPENDED = messages.Refused("The scheduler has suspended the job, so the ranks can do nothing for now.", "busy")
_CANNOT_SAVE = messages.Refused(
    "The job is suspended, so its before-end cell can't run. Stop it when it has resumed, or use `stop --now`."
)
_TAKEN = "Another running notebook uses this session. Work there, or shut its kernel down and attach again."
_REPLACED = messages.Refused("This notebook is no longer attached to the session. Use `%hpc_ddp attach`.")


class Requests:
    def __init__(self, session: Supervisor, view: View) -> None:
        self.session, self.view = session, view

    def on_request(self, event: Requested, now: float) -> None:
        # While the session ends, clients wait for the process to exit, and then read why in its record.
        if self.session.state is not SessionState.ENDED and (reply := self._answer(event, now)):
            self.session.outbox.send(event.peer, reply, event.request)

    def _answer(self, event: Requested, now: float) -> messages.ToClient | None:
        session = self.session
        match message := event.message:
            case messages.GetSnapshot():
                return messages.Status(self.view.snapshot(now), session.queued.reason if session.queued else "")
            case messages.GetHistory():
                with session.sparing_the_job():
                    return messages.Samples(self.view.history.samples())
                return messages.Refused("The monitor failed, so there is no history. `%hpc_ddp logs` has more.")
            case messages.GetJournal():
                return session.journal.read(bool(session.lifetime.before_end))
            case messages.GetTranscript(cell, after):
                transcript = session.transcripts.last if cell is None else session.transcripts.get(cell)
                return transcript.page(after, now) if transcript else messages.Transcript()
            case messages.Attach() if event.peer == session.notebook.peer:
                pass
            case messages.Attach() if session.notebook.is_connected:
                session.notebook.beat()  # reveals a connection that has just closed
                return messages.Refused(_TAKEN, "busy")
            case messages.Attach(is_fresh, owner):
                session.outbox.send(event.peer, messages.Done(), event.request)  # it hears no news before this
                session.notebook.attach(event.peer, is_fresh)
                session.lifetime.alone_since = None
                if owner:
                    session.outbox.add(SaveOwner(owner))
                return None
            case messages.Stop():
                return self._stop(message, now)
            case messages.SetTimeouts() | messages.BeforeEnd() | messages.Restart() if session.closing:
                return _ENDING
            case messages.SetTimeouts(changes):
                return session.terms.set_timeouts(changes, now)
            case messages.Restart() | messages.Ask() if session.suspension.is_on:
                return _SUSPENDED
            case messages.Restart(env) if session.launcher.epoch:
                session.launcher.env = session.launcher.env if env is None else env
                session.spawn(now)
            case _ if not session.has_started:
                return _NOT_STARTED
            case messages.GetEngines():
                identities = [None if rank.is_dead else rank.identity for rank in session.roster]
                return messages.EngineList(session.launcher.epoch, identities, session.launcher.controller or {})
            case messages.BeforeEnd():
                return session.terms.register(message, now)
            case messages.InterruptCell(cell):
                session.interrupt(cell, now)
            case messages.Ask():
                session.queries.ask(message, event.peer, event.request, session.roster, now)
                return None
        return messages.Done()

    def _stop(self, stop: messages.Stop, now: float) -> messages.Done | messages.Refused:
        session = self.session
        if stop.now:
            session.lifetime.before_end = None
            session.end(Ending(stop.reason), now)
        elif session.suspension.is_on and session.lifetime.before_end:
            return _CANNOT_SAVE
        else:
            session.close(Ending(stop.reason), now)
            if session.closing and session.has_started:
                session.closing.hurry(now)
        return messages.Done()

    def on_notebook(self, event: NotebookPacket, now: float) -> None:
        session = self.session
        if event.peer != session.notebook.peer:
            return session.outbox.send(event.peer, _REPLACED)
        message, session.lifetime.alone_since = session.notebook.receive(event.packet, now), None
        if isinstance(message, messages.InterruptCell):
            session.interrupt(message.cell, now)
        elif isinstance(message, messages.Typed):
            session.on_typed(message, now)
        elif message and session.state is not SessionState.ENDED:
            session.notebook.tell(self._refusal(message) or messages.Begun(session.begin_cell(message, now)))

    def _refusal(self, begin: messages.Begin) -> messages.Refused | None:
        session, roster = self.session, self.session.roster
        if begin.epoch != session.launcher.epoch:
            return messages.Refused("The ranks were restarted.", "restarted")
        if not session.has_started:
            return _NOT_STARTED
        if session.closing or session.suspension.is_on:
            return _ENDING if session.closing else _SUSPENDED
        if session.is_busy:
            doing = "running" if session.cell else "recovering from"
            return messages.Refused(
                f"The ranks are still {doing} an earlier cell; `%hpc_ddp interrupt` would end it.", "busy"
            )
        if session.state is SessionState.BROKEN and (
            begin.ranks is None or not set(begin.ranks) <= roster.within(RankState.IDLE)
        ):
            advice = explain.survivors(roster, session.is_guarded)
            return messages.Refused(f"The session is broken: {session.why_broken}.\n{advice}")
        return None
