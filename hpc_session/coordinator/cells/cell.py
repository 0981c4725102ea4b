"""Supervises one cell: finds the root cause of a failure, frees whoever waits, and has the group repaired. Pure."""

from collections.abc import Iterable, Sequence

from hpc_session.coordinator.cells import deadlock, explain
from hpc_session.coordinator.cells.deadlock import STILL, WAITING_AFTER, Wait
from hpc_session.coordinator.cells.silence import Silence
from hpc_session.coordinator.cells.stop_button import StopButton
from hpc_session.coordinator.roster import Rank
from hpc_session.protocol import messages, timeouts

ANNOUNCE_WAIT = 5.0
ANNOUNCE_STALL = 60.0
ANNOUNCE_FAILURE = 1.0
UNFREEABLE = 30.0  # after a cut
REGROUP_DEADLINE = 30.0  # on gloo
MEND_DEADLINE = 600.0  # it may copy a large model
LONG_CELL = 30.0


class Cell:
    def __init__(
        self, number: int, ranks: Sequence[Rank], targets: Iterable[int], stall: float | None, now: float, broken: str
    ) -> None:
        self.number, self.ranks, self.targets, self.began = number, ranks, set(targets), now
        self.broken = self.broken_before = broken  # why the session's group is beyond repair, if it is
        self.orders: list[tuple[list[int] | None, messages.Order]] = []
        self.notices: list[messages.Notice] = []
        self.outcome: messages.Outcome | None = None
        self.waits: list[Wait] = []
        self.stalled = ""
        self.running = set(self.targets)
        self.mending: set[int] | None = None
        self._stall_timeout = stall
        self._slack = 0.03 * len(ranks)  # large sessions share few cores in rehearsals
        self._finished: dict[int, messages.Finished] = {}
        self._deaths: dict[int, str] = {}
        self._diagnosis = ""
        self._culprits: list[int] = []
        self._remarks: list[str] = []
        self._cut: dict[int, float] = {}
        self._announced: set[str] = set()
        self._peer_ops = self._count_peer_ops()
        self._failed_at: float | None = None
        self._on_nccl = any(rank.on_nccl for rank in ranks)
        self._stop: StopButton | None = None
        self._silence = Silence(ranks, now)
        self._lost_before = self._dead
        self._transport_error = ""
        self._disconnected: set[int] = set()  # the ranks that reported it
        self._settling_since: float | None = None
        self._probed_at = self._cut_at = self._mend_began = now
        self._forming: set[int] = set()
        for rank in ranks:
            rank.begin_cell()

    @property
    def is_troubled(self) -> bool:
        return self._failed_at is not None

    def _fail(self, now: float) -> None:
        self._failed_at = now if self._failed_at is None else self._failed_at

    def _remark(self, notes: Iterable[str]) -> None:
        self._remarks += [note for note in notes if note not in self._remarks]

    def hear(self, rank: int, event: messages.RankEvent, now: float) -> None:
        match event:
            case messages.Finished() if event.cell == self.number and rank in self.running:
                self.running.remove(rank)
                self._finished[rank] = event
                if event.kind != "ok":
                    self._fail(now)
            case messages.Died():
                self.running.discard(rank)
                self._deaths[rank] = explain.death(self.ranks[rank], event)
                self._fail(now)
            case messages.Stack(text):
                self._silence.hear(rank, text)
            case messages.Regrouped(aborted_work):
                self._forming.discard(rank)
                self._remark([explain.ABORTED] if aborted_work else [])
            case messages.Recovered(_, notes) if self.mending is not None:
                self.mending.discard(rank)
                self._remark(notes)
            case messages.Failed(text) if self.mending is not None:
                self._give_up(f"the process group could not be rebuilt: {self.ranks[rank].label}: {text}")

    def interrupt(self, now: float, only_unstarted: bool = False) -> None:
        self.orders.append((sorted(self.running), messages.Interrupt(self.number, only_unstarted)))
        if only_unstarted:
            return
        if self._stop:
            self._stop.press_again(now)
        elif self.mending is None and (self.running or self._is_draining(now)):
            self._stop = StopButton(self.number, self.ranks, now)
            self._fail(now)

    def repair(self, now: float) -> None:
        """For a cell without targets, that only stands for a repair."""
        self._fail(now)
        self._mend(True, now)

    def tick(self, now: float) -> None:
        if self.outcome:
            return
        if self.mending is not None:
            self._watch_mending(now)
            return
        self._notice_failures(now)
        if self.running or not self._settle(now):
            self._watch(now)

    # While ranks run

    def _watch(self, now: float) -> None:
        self._probe(now)
        is_draining = self._is_draining(now)
        self.waits = self._find_waits(now, WAITING_AFTER, is_draining)
        # Once the cell is lost, ranks that have only just begun to wait count too.
        is_lost = self.is_troubled or any(wait.is_deadlock for wait in self.waits)
        waits = self._find_waits(now, STILL, is_draining) if is_lost else self.waits
        deadlocks = [wait for wait in waits if wait.is_deadlock]
        if deadlocks and not self.is_troubled:
            self._diagnose(explain.deadlocked(deadlocks), [r for w in deadlocks for r in w.finished or w.ranks], now)
        waiting = {rank for wait in self.waits for rank in wait.ranks}
        computing = {rank for rank, trace in self._traces(now).items() if deadlock.has_queued_work(trace)}
        all_wait = bool(self.running) and self.running | computing <= waiting
        self._watch_stall(all_wait, now)
        doomed = {rank for wait in deadlocks for rank in wait.ranks}
        doomed |= self._failures(now).keys()  # their work looks finished, but their GPUs spin on
        if self._disconnected:
            doomed |= {rank for wait in waits for rank in wait.ranks}
        if self.is_troubled and all_wait and not is_draining:
            doomed |= self.running
        if self._stop and is_draining:
            self._stop.wait_for_gpus(now)
        elif self._stop:
            doomed |= self._stop.blocked(self.running, waits, now)
        self._free(doomed, now)
        self._announce(is_draining, now)
        self._watch_the_silent(waiting, now)
        self._abandon_the_stuck(doomed, now)

    def _probe(self, now: float) -> None:
        events = self._failed_at, self._stop.pressed_at if self._stop else None, self._cut_at if self._cut else None
        urgent = any(moment is not None and now - moment < 3 for moment in events)
        if now - self._probed_at >= (0.07 if urgent else 0.25) + self._slack / 50:
            self._probed_at = now
            self.orders.append((None, messages.Probe(closely=self.is_troubled or not self.running)))

    @property
    def _dead(self) -> set[int]:
        return {rank.rank for rank in self.ranks if rank.lost}  # a broken CUDA context completes nothing either

    @property
    def _done(self) -> set[int]:
        return {rank.rank for rank in self.ranks if rank.stuck_in is None} - self._dead - self.running

    def _traces(self, now: float) -> dict[int, messages.Trace]:
        done, recent = self._done, max(self.began, now - 1.5 - self._slack)
        return {r.rank: r.trace for r in self.ranks if r.trace and (r.rank in done or r.traced_at > recent)}

    def _find_waits(self, now: float, after: float, is_draining: bool) -> list[Wait]:
        waits = deadlock.find_waits(self._traces(now), len(self.ranks), self._done, self._dead, after)
        return [w for w in waits if not w.queued or ((w.is_deadlock or self.is_troubled) and not is_draining)]

    def _is_draining(self, now: float) -> bool:
        if not self._on_nccl or self._cut or self._disconnected or (self._stop and self._stop.is_insistent):
            return False
        traces = self._traces(now)
        if self._stall_timeout and all(trace.still > self._stall_timeout for trace in traces.values()):
            return False  # the queue is stuck behind something that leaves no record
        return deadlock.is_draining(traces, len(self.ranks), self._dead)

    def _failures(self, now: float) -> dict[int, messages.Failure]:
        traces = self._traces(now) if self._on_nccl else {}
        return {rank: trace.failure for rank, trace in traces.items() if trace.failure}

    def _notice_failures(self, now: float) -> None:
        for number in self._dead - self._lost_before - self._deaths.keys() - self.running if self._on_nccl else ():
            rank, ending = self.ranks[number], self._finished.get(number)
            if rank.trace and not self._diagnosis and not (ending and ending.kind == "fatal"):
                self._diagnose(explain.late_cuda_error(rank, rank.trace.cuda_error), [number], now)
        is_echo = self._cut or self._dead or self.broken or self._disconnected  # each of these breaks connections
        if not is_echo and (failures := self._failures(now)):
            self._disconnected = set(failures)
            self._transport_error = explain.failure(min(failures.values()), [self.ranks[rank] for rank in failures])
            self._fail(now)

    def _diagnose(self, text: str, culprits: list[int], now: float) -> None:
        self._diagnosis, self._culprits = text, sorted(set(culprits))
        self._fail(now)

    def _watch_stall(self, all_wait: bool, now: float) -> None:
        self.stalled = ""
        if not all_wait or self.is_troubled:
            return
        seconds, limit = min(wait.seconds for wait in self.waits), self._stall_timeout or float("inf")
        if seconds >= min(ANNOUNCE_STALL, limit / 2):
            self.stalled = explain.stall(self.waits, self.ranks)
            self._say(self.stalled + explain.stall_deadline(self._stall_timeout))
        if seconds >= limit:
            self._diagnose(self.stalled, sorted(self.running), now)

    def _watch_the_silent(self, waiting: set[int], now: float) -> None:
        if unasked := self._silence.update(self.running, self._slack, now):
            self.orders.append((unasked, messages.DumpStack()))
        stacks = self._silence.stacks
        if not stacks or not self.running <= waiting | stacks.keys():  # a rank at work may yet set them free
            return
        text = explain.silent(stacks, self.waits, self._done)
        seconds = min(self._silence.seconds(rank, now) for rank in stacks)
        if self.is_troubled:
            if self.running <= stacks.keys():
                self._remark([text])
                self._abandon()
        elif seconds >= (self._stall_timeout or float("inf")):
            self._diagnose("No rank can go on.", list(stacks), now)
        elif len(stacks) < len(self.ranks) or seconds >= ANNOUNCE_STALL:
            self.stalled = text.partition("\n")[0]
            self._say(text + ("\n" + explain.stall_deadline(self._stall_timeout).strip()).rstrip())
        if self.stalled or self.is_troubled:
            self.waits = [
                *self.waits,
                Wait(sorted(stacks), messages.Op(0, "a call that holds Python's lock"), "", seconds),
            ]

    def _free(self, doomed: set[int], now: float) -> None:
        if doomed and (doomed - self._cut.keys() or now - self._cut_at > 2):
            # NCCL's abort needs the idle members too. Ranks at their own work are left alone.
            targets = doomed | (set(range(len(self.ranks))) - self.running)
            self.orders.append((sorted(targets), messages.Cut(self.number)))
            self._cut, self._cut_at = dict.fromkeys(targets, now) | self._cut, now

    def _announce(self, is_draining: bool, now: float) -> None:
        if self._failed_at is None:
            if slow := [wait for wait in self.waits if wait.seconds >= ANNOUNCE_WAIT and wait.absent]:
                self._say(f"{deadlock.describe(slow)}.")
        elif now - self._failed_at >= ANNOUNCE_FAILURE and (self.running or is_draining):
            if cause := self._root_cause():
                self._say(f"{cause}\n{explain.still_running(self.running)}", urgent=True)
            if self._stop and now - self._stop.pressed_at >= ANNOUNCE_FAILURE:
                if is_draining:
                    self._say(explain.DRAINING, urgent=True)
                elif cleaning := self._stop.cleaning_up(self.running):
                    self._say(explain.cleaning_up(cleaning), urgent=True)

    def _say(self, text: str, urgent: bool = False) -> None:
        if text not in self._announced and len(self._announced) < (40 if urgent else 10):
            self._announced.add(text)
            self.notices.append(messages.Notice(self.number, text, urgent))

    def _abandon_the_stuck(self, doomed: set[int], now: float) -> None:
        late = self._stop and self._stop.is_overdue(self.running, self._slack, now)
        overdue = any(now - self._cut[rank] > UNFREEABLE for rank in doomed & self.running)
        if self.running and (late or overdue) and not self.outcome:
            self._abandon()

    def _abandon(self) -> None:
        for rank in self.running:
            self.ranks[rank].stuck_in = self.number
        self._remarks.append(explain.stuck([self.ranks[rank] for rank in sorted(self.running)]))
        self._end()

    # Once all have finished

    def _settle(self, now: float) -> bool:
        """False while GPUs finish sound work that a repair would abort, or while ranks may yet come into step."""
        if self.broken or any(rank.lost or rank.stuck_in is not None for rank in self.ranks):
            self._end()
            return True
        traces = {rank.rank: rank.trace for rank in self.ranks if rank.trace}
        intact = all(trace.intact for trace in traces.values())
        difference = deadlock.out_of_step({rank: trace for rank, trace in traces.items() if trace.intact})
        self._settling_since = now if self._settling_since is None else self._settling_since
        if (self.is_troubled or not intact) and self._is_draining(now):
            return False
        if difference and not self.is_troubled:
            if now - self._settling_since < WAITING_AFTER + 0.6:
                return False
            if not self._has_communicating_thread(traces):
                self._diagnose(explain.out_of_step(difference), [], now)
                return False
            difference = ""
        # A send or receive that a failure left unmatched would pair with a later one.
        unmatched = self._count_peer_ops() != self._peer_ops or any(trace.peer_wait for trace in traces.values())
        unknown = any(group.enqueued is None for trace in traces.values() for group in trace.groups or [])
        unfinished = any(trace.unfinished for trace in traces.values())
        regroup = bool(
            difference or self._cut or not intact or (self.is_troubled and (unmatched or unknown or unfinished))
        )
        if regroup or (self.is_troubled and len(self.targets) == len(self.ranks)):
            self._mend(regroup, now)
        else:
            self._end()
        return True

    def _has_communicating_thread(self, traces: dict[int, messages.Trace]) -> bool:
        if not self._on_nccl:
            return any(trace.still < 1 for trace in traces.values())
        # Queued work goes on completing after the cell, so here only a new call shows a thread.
        return any(_calls(traces[rank]) != _calls(event.trace) for rank, event in self._finished.items())

    def _count_peer_ops(self) -> int:
        return sum(rank.trace.peer_ops for rank in self.ranks if rank.trace)

    def _mend(self, regroup: bool, now: float) -> None:
        self.waits, self.stalled, self._mend_began = [], "", now
        self.mending, self._forming = set(range(len(self.ranks))), set(range(len(self.ranks)))
        self.orders.append(
            (None, messages.Recover(self.number if regroup else None, compare_replicas=self.is_troubled))
        )
        if regroup:
            self._remarks.append(explain.RENEWED if self.is_troubled else explain.REPLACED)

    def _watch_mending(self, now: float) -> None:
        elapsed = now - self._mend_began
        if self._deaths or not self.mending:
            self._end()
        elif self._forming and elapsed > self._regroup_deadline:
            self._give_up(explain.not_rebuilt([self.ranks[rank] for rank in sorted(self._forming)]))
        elif not self._forming and elapsed > MEND_DEADLINE:
            self._give_up("comparing the replicas did not finish")

    @property
    def _regroup_deadline(self) -> float:
        if self._on_nccl:
            return timeouts.TO_ABORT + timeouts.to_connect(len(self.ranks))
        return REGROUP_DEADLINE + 10 * self._slack

    def _give_up(self, reason: str) -> None:
        if not self.outcome:
            self.broken = reason
            self._diagnosis = self._diagnosis if self._root_cause() else "The ranks were left without a process group."
            self._remarks = [f"Then {reason}. {explain.RESTART}"]
            self._end()

    def _root_cause(self) -> str:
        errors = {rank: event for rank, event in self._finished.items() if event.kind in ("error", "fatal")}
        # A death also breaks its connections, and that news may come first.
        parts = [*(list(self._deaths.values())[:3] or [self._transport_error]), self._diagnosis, explain.errors(errors)]
        return "\n".join(filter(None, parts))

    def _end(self) -> None:
        text = self._root_cause()
        errors = [rank for rank, event in self._finished.items() if event.kind in ("error", "fatal")]
        if not text and not self._stop:  # nothing explains the secondary errors, so they are the news
            secondary = {rank: event for rank, event in self._finished.items() if event.kind != "ok"}
            text, errors = explain.errors(secondary), list(secondary)
            self._remarks += [f"The session is broken: {self.broken}."] if text and self.broken else []
        if self._deaths or self._dead - self._lost_before or any(e.kind == "fatal" for e in self._finished.values()):
            self._remarks = [explain.survivors(self.ranks)]
        elif not (self.broken or self.running):
            self._remark([event.advice for event in self._finished.values() if event.advice][:1])
        outcome = messages.Outcome(
            self.number, "error" if text else "ok", sorted(self._finished), text, [], self._remarks
        )
        outcome.culprits = sorted({*(self._deaths or self._disconnected), *errors, *self._culprits})
        if self._stop:
            outcome.status = "interrupted"
        self.outcome = outcome


def _calls(trace: messages.Trace) -> list[object]:
    return [(group.enqueued, group.sent, group.received) for group in trace.groups or []]
