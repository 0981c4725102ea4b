"""Carries out the steps that a `Shutdown` asks for."""

from hpc_session.coordinator.core.events import CopyFiles
from hpc_session.coordinator.core.shutdown import Shutdown, Step
from hpc_session.coordinator.core.states import ShutdownState
from hpc_session.coordinator.core.supervisor import Supervisor
from hpc_session.protocol import client_link, rank_link
from hpc_session.protocol.outcomes import Remark


def advance(session: Supervisor, now: float) -> None:
    """As far as it goes without waiting."""
    while (shutdown := session.shutdown) and session.has_started:
        is_busy = bool(session.cell or session.recovery)
        if session.saves.run and not is_busy:  # a save has its own deadline
            return
        if shutdown.state is ShutdownState.STOPPING:  # a cell in the pause had to end first
            session.stop_paused(now)
        step = shutdown.next_step(session.cell, bool(session.cell or session.recovery), session.nodes.live, now)
        if not step:
            return
        _take(step, session, shutdown, now)


def _take(step: Step, session: Supervisor, shutdown: Shutdown, now: float) -> None:
    launcher = session.launcher
    match step:
        case "abandon_cell":
            session.abandon_cell(now)
        case "run_before_end" if not session.saves.doubt and (code := shutdown.before_end()):
            if shutdown.has_stopped_a_cell:
                session.notebook.say(Remark("before_end_began", "Running the before-end cell."))
            number = session.begin_cell(client_link.BeginCell(code.ranks, launcher.epoch), now, is_from_notebook=False)
            session.transcripts.begin_before_end(number, code.ranks, code.show, len(session.roster))
            session.roster.order(code.ranks, rank_link.RunBeforeEnd(number, code))
        case "save" if session.wants_final_save(shutdown.ending):
            shutdown.save = session.saves.begin("end")
            session.tick_saves(now)
        case "end_ranks":
            launcher.end_ranks()
        case "fetch_files":
            meant = shutdown.with_files | (session.nodes.by_peer.keys() - session.nodes.live)  # so that a loss is named
            nodes = [node for node, agent in enumerate(launcher.agents) if agent in meant]
            session.outbox.add(CopyFiles(session.job_id or "", launcher.host_names, nodes))
        case "end":
            session.end(shutdown.ending, now)
