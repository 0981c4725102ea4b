"""Answers clients' requests. Pure."""

from hpc_session.coordinator.cells import explain
from hpc_session.coordinator.monitor.view import View
from hpc_session.coordinator.state import State
from hpc_session.protocol import messages

STACKS_DEADLINE = 2.5


class Requests:
    def __init__(self, state: State, view: View) -> None:
        self.state, self.view = state, view
        self._stacks: dict[int, str] = {}
        self._wanting_stacks: list[tuple[bytes, bytes]] = []
        self._stacks_due = 0.0

    def on_client(self, peer: bytes, request: bytes, message: messages.FromClient, now: float) -> None:
        # While the session ends, clients wait for the process to exit, and then read why in its record.
        if not self.state.ending and (reply := self._answer(peer, request, message, now)):
            self.state.send(peer, reply, request)

    def _answer(self, peer: bytes, request: bytes, message: messages.FromClient, now: float) -> messages.Message | None:
        state = self.state
        match message:
            case messages.GetSnapshot():
                return messages.Status(self.view.snapshot(now))
            case messages.GetHistory():
                return messages.Samples(self.view.history.samples())
            case messages.Attach() if state.owner not in (None, peer):
                state.send(state.owner, messages.Ping())  # reveals a connection that has just closed
                return messages.Refused("Another running notebook uses this session.", "busy")
            case messages.Attach():
                state.owner, state.lifetime.alone_since = peer, None
            case messages.Stop(reason):
                state.end(reason)
            case messages.Begin(_, epoch) if epoch != state.epoch:
                return messages.Refused("The ranks were restarted.", "restarted")
            case _ if not state.ready and not (isinstance(message, messages.Restart) and state.epoch):
                return messages.Refused(
                    "The session has not started yet. `%hpc_ddp status` shows how far it is.", "busy"
                )
            case messages.GetEngines():
                identities = [None if rank.is_dead else rank.identity for rank in state.ranks]
                return messages.EngineList(state.epoch, identities, state.controller or {})
            case messages.Begin():
                return self._begin(peer, message, now)
            case messages.InterruptCell():
                if state.cell:
                    state.cell.interrupt(now)
                for rank in state.ranks:
                    if rank.stuck_in is not None:
                        state.order([rank.rank], messages.Interrupt(rank.stuck_in))
            case messages.Restart():
                state.spawn(now)
            case messages.GetStacks():
                if not self._wanting_stacks:
                    self._stacks, self._stacks_due = {}, now + STACKS_DEADLINE
                    state.order(None, messages.DumpStack())
                self._wanting_stacks.append((peer, request))
                return None
        return messages.Done()

    def _begin(self, peer: bytes, message: messages.Begin, now: float) -> messages.Message:
        state = self.state
        if peer != state.owner:
            return messages.Refused("This notebook is no longer attached to the session. Use `%hpc_ddp attach`.")
        if state.cell:
            return messages.Refused("The ranks are still running an earlier cell.", "busy")
        targets = list(range(len(state.ranks))) if message.ranks is None else message.ranks
        unable = any(state.ranks[rank].is_dead or state.ranks[rank].stuck_in is not None for rank in targets)
        if unable or (state.broken and message.ranks is None):
            return messages.Refused(f"The session is broken: {state.broken}.\n{explain.survivors(state.ranks)}")
        return messages.Begun(state.begin_cell(targets, now).number)

    def on_events(self, events: messages.Events) -> None:
        if self._wanting_stacks:
            self._stacks |= {rank: event.text for rank, event in events.events if isinstance(event, messages.Stack)}

    def step(self, now: float) -> None:
        if not self._wanting_stacks:
            return
        ranks = self.state.ranks
        if now > self._stacks_due or all(rank.is_dead or rank.rank in self._stacks for rank in ranks):
            stacks = {r.rank: self._stacks.get(r.rank, "  (dead)" if r.is_dead else "  (no answer)") for r in ranks}
            for peer, request in self._wanting_stacks:
                self.state.send(peer, messages.Stacks(stacks), request)
            self._wanting_stacks = []
