"""Takes one cell to its ranks, and checks that all of their messages have come back. On the connection's thread.

ipyparallel may drop a message in either direction. The coordinator sees a cell that didn't arrive, and a rank's last
message says how many it sent. Sending the cell again makes up for the first loss, and that of a result.
No rank runs a cell twice.
"""

from collections import Counter
from collections.abc import Iterable

from hpc_session.client.cells.cell_run import CellRun, Completion
from hpc_session.client.engines import Engines, Event
from hpc_session.protocol import cell_link, messages

_GRACE = 2.5  # for output after the outcome, which takes a shorter way


class Dispatch:
    def __init__(self, run: CellRun, cell: int, engines: Engines) -> None:
        self.run, self.cell, self._engines = run, cell, engines
        self.has_outcome = self.is_complete = False
        self.interrupts = 0  # passed on so far
        self._completion = Completion(messages.Outcome(cell, "error", []))
        self._unsent = set(run.submission.budgets)
        self._received: Counter[int] = Counter()
        self._done: set[int] = set()
        self._pause, self._greet_at = 0.02, 0.0
        self._quiet_since, self._has_asked_again = 0.0, False

    @property
    def is_greeting(self) -> bool:
        return bool(self._unsent) and not self.has_outcome

    def send(self, ranks: Iterable[int]) -> None:
        submission = self.run.submission
        on_all_ranks = len(submission.budgets) == len(self._engines.identities)
        for rank in sorted(self._engines.greeted.intersection(ranks)):
            budget, shows_widgets = submission.budgets[rank], rank in submission.widgets_of
            request = cell_link.Run(
                self.cell,
                submission.work,
                on_all_ranks,
                budget,
                shows_widgets,
                submission.has_keyboard,
                submission.following,
            )
            self._engines.send(rank, cell_link.REQUEST, request, submission.buffers)
            self._unsent.discard(rank)
        if not self._unsent:
            self.run.is_sent.set()

    def take(self, event: Event, now: float) -> None:
        self._quiet_since = now
        if isinstance(event.own, cell_link.Result):
            self._completion.results[event.rank] = event.own.value, event.buffers
            return
        if not isinstance(event.own, cell_link.OutputEnd):
            self._received[event.rank] += 1
        elif event.rank not in self._done:
            self._done.add(event.rank)
            self._completion.incomplete += [event.rank] if self._received[event.rank] < event.own.messages else []
        self.run.inbox.put(event)

    def conclude(self, outcome: messages.Outcome, now: float) -> None:
        self._completion.outcome, self.has_outcome, self._quiet_since = outcome, True, now
        self._done.update(outcome.quiet)
        self.run.has_outcome = True

    def tick(self, now: float) -> None:
        if self.is_greeting:
            self._greet(now)
        elif self.has_outcome and not self.is_complete:
            self._await_output(now)

    def _greet(self, now: float) -> None:
        self.send(self._unsent)
        if now >= self._greet_at:
            self._pause = min(1, self._pause * 1.5)
            self._greet_at = now + self._pause
            for rank in self._unsent:
                self._engines.send(rank, cell_link.REQUEST, cell_link.Greet())

    def _await_output(self, now: float) -> None:
        completion = self._completion
        has_results = completion.outcome.status == "ok" and not isinstance(self.run.submission.work, cell_link.Code)
        heard = self._done & completion.results.keys() if has_results else self._done
        missing = set(completion.outcome.finished) - self._unsent - heard
        if missing and now - self._quiet_since < _GRACE:
            return
        if missing and not self._has_asked_again:
            self._has_asked_again, self._quiet_since = True, now
            return self.send(missing)
        completion.incomplete, self.is_complete = sorted({*completion.incomplete, *missing}), True
        self.run.inbox.put(completion)
