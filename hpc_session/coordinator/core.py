"""The coordinator's decisions, behind one entry: an event and the time go in, and effects come out. Pure.

Nothing behind `handle` reads a clock, a socket or a file. So tests drive it through hours of a large session in
seconds, with messages in any order. `loop` makes the events, and carries out the effects.
"""

from hpc_session.coordinator import events
from hpc_session.coordinator.monitor.view import View
from hpc_session.coordinator.outbox import Outbox
from hpc_session.coordinator.requests import Requests
from hpc_session.coordinator.states import SessionState
from hpc_session.coordinator.supervisor import Supervisor
from hpc_session.protocol import messages
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.replies import JobStatus


class Coordinator:
    def __init__(self, name: str, plan: Plan, secret: str, now: float) -> None:
        self._outbox = Outbox()
        self.event_log = self._outbox.events
        self.event_log.now = now
        self.session = Supervisor(plan, secret, self._outbox, now)
        self.view = View(name, self.session)
        self._requests = Requests(self.session, self.view)

    @property
    def interval(self) -> float:
        """The longest time until the next `Tick`."""
        if self.session.state is SessionState.RECOVERING or (self.session.cell and self.session.cell.is_troubled):
            return 0.03
        return 0.125 if self.session.cell else 0.5

    def handle(self, event: events.Event, now: float) -> list[events.Effect]:
        session, self.event_log.now = self.session, now
        match event:
            case events.AgentPacket(peer, packet):
                session.on_agent(peer, packet, now)
            case events.Tick(wall_time):
                session.tick(now)
                self.view.observe(now, wall_time)
            case events.NotebookPacket():
                self._requests.on_notebook(event, now)
            case events.Requested():
                self._requests.on_request(event, now)
            case events.Unreachable(peer) if peer == session.notebook.peer and session.notebook.is_connected:
                session.notebook.on_unreachable()
                session.lifetime.alone_since = now
            case events.Unreachable(peer):
                session.nodes.on_unreachable(peer, now)
            case events.JobSubmitted(job_id):
                self.view.job_id = job_id
            case JobStatus():
                session.on_job(event, now)
            case events.ControllerStarted(connection):
                session.launcher.controller = connection
                session.advance(now)
            case messages.Fault():
                session.on_fault(event)
            case events.Ending():
                session.end(event, now)
        return self._outbox.take()
