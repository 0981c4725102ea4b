"""Each way in which a cell can fail gives its own kind, and the right culprits."""

from typing import get_args

import pytest
from simulation import NOTEBOOK, Simulation

from hpc_session.coordinator.core.states import RankState
from hpc_session.errors import CellErrorKind
from hpc_session.protocol import client_link, rank_link
from hpc_session.protocol.request import Request
from hpc_session.protocol.traces import GroupTrace, Op, Trace


def after(collectives=0, **more):
    return Trace([GroupTrace("0", enqueued=collectives)], still=20, **more)


WAITING = Trace([GroupTrace("0", None, 1, True, Op(1, "all_reduce"), 20)], still=20)


class Cell(Simulation):
    """On two ranks, unless `ranks` says otherwise."""

    def __init__(self, ranks=None):
        super().__init__(1, 2, Request(stall_timeout=10))
        self.register()
        self.submit(ranks)

    def submit(self, ranks):
        self.send(NOTEBOOK, client_link.BeginCell(ranks, 1, client_link.UserAction("code", "train()")))
        self.kept = self.session.transcripts.last

    def finish(self, rank, kind="ok", trace=None, **more):
        self.tell(rank, rank_link.Finished(self.session.cell.number, trace or after(), kind=kind, **more))
        return self

    def report(self, seconds, *traces):
        self.run(seconds, trace=lambda rank: traces[rank])
        return self

    def hears(self, rank, event):
        self.tell(rank, event)
        return self

    def asked(self, request):
        self.ask(request)
        return self

    def ends(self, recovery=None):
        """Ranks that still run are freed, and all answer an order to recover."""
        roster = self.session.roster
        for rank in sorted(roster.within(RankState.RUNNING)) if self.session.cell else ():
            self.finish(rank, "secondary")
        self.run(4)
        for rank in sorted(roster.within(RankState.RECOVERING)):
            self.tell(rank, recovery or rank_link.Recovered(after(), []))
        self.run(0.25)
        return self.kept.head.outcome


def never_arrives():
    cell = Cell()
    cell.session.roster[1].cell = 0
    return cell.report(12, after(), after()).ends()


def uses_a_broken_group():
    cell = Cell().hears(1, rank_link.Died("SIGKILL", ""))
    cell.ends()
    cell.submit([0])
    return cell.ends()


CASES = [
    ("exception", [1], lambda: Cell().finish(1, "error").ends()),
    ("out_of_memory", [1], lambda: Cell().finish(1, "error", memory_advice="Less.").ends()),
    ("cuda_error", [1], lambda: Cell().finish(1, "fatal").ends()),
    ("cuda_error", [1], lambda: Cell().finish(1).report(1, after(), after(cuda_error="an assert")).ends()),
    ("died", [1], lambda: Cell().report(1, after(failure="network"), after()).hears(1, rank_link.Died("", "")).ends()),
    ("deadlock", [1], lambda: Cell().finish(1).report(1, WAITING, after()).ends()),
    ("left_out", [0], lambda: Cell([0]).report(1, WAITING, after()).ends()),
    ("out_of_step", [], lambda: Cell().finish(0, trace=after(1)).finish(1).ends()),
    ("stalled", [0, 1], lambda: Cell().report(11, WAITING, WAITING).ends()),
    ("network", [1], lambda: Cell().report(1, WAITING, after(1, failure="network")).ends()),
    ("timeout", [1], lambda: Cell().report(1, WAITING, after(1, failure="timeout")).ends()),
    ("never_arrived", [1], never_arrives),
    ("recovery_failed", [], lambda: Cell().finish(0, trace=after(intact=False)).finish(1).ends(rank_link.Failed("no"))),
    ("other_world", [1], lambda: Cell().finish(1, "error", refusal="other_world").ends()),
    ("broken", [0], uses_a_broken_group),
    ("restarted", [], lambda: Cell().asked(client_link.Restart()).ends()),
    ("session_ended", [], lambda: Cell().asked(client_link.Stop(now=True)).ends()),
]


@pytest.mark.parametrize(("kind", "culprits", "play"), CASES, ids=[case[0] for case in CASES])
def test_a_failure_has_its_kind(kind, culprits, play):
    outcome = play()
    assert (outcome.status, outcome.kind, outcome.culprits) == ("error", kind, culprits)


def test_each_kind_has_a_case():
    assert set(get_args(CellErrorKind)) - {case[0] for case in CASES} == {"unknown"}  # which only a client gives


def test_a_cell_that_goes_well_or_is_stopped_has_none():
    well = Cell().finish(0).finish(1).ends()
    stopped = Cell().asked(client_link.InterruptCell()).finish(0, "interrupted").finish(1, "interrupted").ends()
    assert [(each.status, each.kind) for each in (well, stopped)] == [("ok", None), ("interrupted", None)]
