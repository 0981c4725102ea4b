"""Turns the session's state into the snapshot. Pure."""

from hpc_session.coordinator.monitor import findings
from hpc_session.coordinator.monitor.history import History
from hpc_session.coordinator.roster import Rank
from hpc_session.coordinator.state import State
from hpc_session.snapshot import Activity, Finding, Level, RankStatus, Snapshot
from hpc_session.snapshot import State as Phase
from hpc_session.wording import count


class View:
    def __init__(self, name: str, state: State) -> None:
        self.name, self.state = name, state
        self.job_id = state.plan.job_id
        self.history = History()
        self._findings = findings.Findings()
        self._found: list[Finding] = []
        self._observed = float("-inf")

    def observe(self, now: float, wall_time: float) -> None:
        """Findings and history must follow the session even while nobody looks."""
        if self.state.ready and now - self._observed >= 0.5:
            self._observed = now
            self._found = self._findings.update(self.state.ranks, self.state.cell, now)
            if self.history.is_due(wall_time):
                self.history.add(wall_time, self._ranks(now))

    def snapshot(self, now: float) -> Snapshot:
        state, in_cell = self.state, self.state.cell is not None
        on_gpus = any(rank.has_gpu for rank in state.ranks) if state.ranks else not state.request.cpu_ranks
        unit = "GPU" if on_gpus else "CPU rank"
        phase, reason, verdict, level = self._phase(unit, now)
        release, idle_since = state.lifetime.release(in_cell), state.lifetime.idle_since
        return Snapshot(
            name=self.name,
            scheduler=state.plan.scheduler,
            job_id=self.job_id,
            backend=state.request.backend,
            world_size=len(state.ranks) or state.request.world_size,
            seconds_left=state.lifetime.seconds_left(now),
            state=phase,
            reason=reason,
            verdict=verdict,
            level=level,
            unit=unit,
            attached=state.owner is not None,
            idle_seconds=None if idle_since is None else round(now - idle_since),
            release_in=release and max(0, round(release[0] - now)),
            warning=state.lifetime.warning(in_cell, now) if state.ready else "",
            notes=state.notes,
            findings=self._found if state.ready else [],
            ranks=self._ranks(now),
        )

    def _phase(self, unit: str, now: float) -> tuple[Phase, str, str, Level]:
        state, cell = self.state, self.state.cell
        if state.began is None:
            reason = state.queue_reason
            return "queued", reason, "Queued" + (f": {reason}" if reason else ""), "neutral"
        if not state.ready:
            reported = sum(agent.report is not None for agent in state.agents.values())
            progress = f"nodes {reported}/{len(state.hosts) or state.request.nodes or (1 if state.plan.here else '?')}"
            if state.ranks:
                progress += f", ranks {sum(rank.stage == 'ready' for rank in state.ranks)}/{len(state.ranks)}"
            return "starting", progress, f"Starting: {progress}", "neutral"
        if broken := state.broken:
            return "broken", broken, f"Broken: {broken}. Save what you need, then restart", "bad"
        if cell and (cell.is_troubled or cell.mending is not None):
            reason = "rebuilding the process group" if cell.mending is not None else "waiting for ranks to finish"
            return "recovering", reason, f"Recovering: {reason}", "warning"
        if cell:
            return "running", "", *findings.running_verdict(state.ranks, cell, unit, now)
        return "ready", "", f"Ready: {count(len(state.ranks), unit)} verified, no cell is running", "neutral"

    def _ranks(self, now: float) -> list[RankStatus]:
        waiting = findings.waiting_ranks(self.state.cell)
        return [
            RankStatus(
                rank=rank.rank,
                local_rank=rank.local_rank,
                host=rank.host,
                pid=rank.pid,
                activity=self._activity(rank, waiting),
                active=findings.is_active(rank, waiting, now),
                cpu_percent=rank.reading.cpu_percent
                if rank.reading and not (rank.is_stale(now) or rank.is_dead)
                else None,
                gpu=rank.gpu(now),
                stale=rank.is_stale(now) and not rank.is_dead,
                history=list(rank.history),
            )
            for rank in self.state.ranks
        ]

    def _activity(self, rank: Rank, waiting: set[int]) -> Activity:
        if rank.is_dead:
            return "dead"
        if rank.rank in waiting:
            return "waiting"
        cell = self.state.cell
        return "running" if rank.stuck_in is not None or (cell and rank.rank in cell.running) else "idle"
