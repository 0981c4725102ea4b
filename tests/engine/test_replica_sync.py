"""The pure rules of a stop and a repair, and the checksums that they rest on."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulation import Simulation

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.engine.training import damage, step_boundary
from hpc_session.engine.training.objects import checksums
from hpc_session.engine.training.repair import replica_sync, user_state_diff
from hpc_session.engine.training.repair.replica_sync import OPTIMIZER, WEIGHTS, Part, ReplicaReport
from hpc_session.engine.training.steps import Steps
from hpc_session.protocol import client_link, outcomes, rank_link
from hpc_session.protocol.traces import GroupTrace, Op, Trace


def report(steps, state, is_half_updated=False, has_raised=False, **more):
    parts = {WEIGHTS: Part("model", "", state), OPTIMIZER: Part("optimizer", "", state)}
    facts = {
        "is_replicated": True,
        "is_unchanged": True,
        "was_reduced": True,
        "fingerprints": {step: step for step in range(steps + 1)},
    }
    return ReplicaReport(parts, steps, steps, is_half_updated, has_raised, **facts | more)


def test_one_rank_that_finished_the_step_outweighs_any_number_that_did_not():
    verdict = replica_sync.judge({0: report(4, 40), 1: report(4, 40), 2: report(5, 50)}, may_copy=True)
    assert (verdict.source, verdict.total) == (2, 5)


def test_ranks_that_got_equally_far_and_disagree_are_not_put_to_a_vote():
    verdict = replica_sync.judge({0: report(5, 50), 1: report(5, 50), 2: report(5, 51)}, may_copy=True)
    assert verdict.source is None
    assert [(note.kind, note.command) for note in verdict.notes] == [
        ("state_differs", "%hpc_ddp sync model optimizer --from 0")
    ]


@pytest.mark.parametrize(
    ("ahead", "words"),
    [
        ({}, "model and optimizer were copied from rank 1, which had finished step 5, to rank 0"),
        ({"fingerprints": {4: 0}}, "since they may differ on purpose"),
        ({"was_reduced": False}, "rank 0 finished step 4; rank 1 finished step 5. Nothing was copied, since no rank"),
        ({"non_finite": 1}, "since step 5 made weights infinite or NaN. To go on from rank 0"),
        ({"has_hidden_state": True}, "since the optimizer keeps state of its own kind. Load a checkpoint."),
        ({"is_replicated": False}, "not on the same step of optimizer: rank 0 finished step 4; rank 1 finished step 5"),
    ],
)
def test_the_words_of_a_verdict(ahead, words):
    assert words in replica_sync.judge({0: report(4, 40), 1: report(5, 50, **ahead)}, may_copy=True).notes[0].text


def test_the_words_for_what_was_left_behind():
    _, own = replica_sync.judge({0: report(4, 40, has_own_weights=True), 1: report(5, 50)}, may_copy=True).notes
    assert "on rank 0 they have missed step 5" in own.text
    (remark,) = user_state_diff.describe([{"done": 3, "mean": "a"}, {"done": 2, "mean": "b"}], sources=[0, 1])
    assert "done (3 on rank 0, but 2 on rank 1); mean." in remark.text
    assert "`%hpc_ddp sync done mean --from RANK`" in remark.text


ranks = st.builds(
    report,
    steps=st.integers(3, 5),
    state=st.integers(0, 2),
    is_half_updated=st.booleans(),
    has_raised=st.booleans(),
    was_reduced=st.booleans(),
    non_finite=st.sampled_from([0, 0, 0, 1]),
)


@given(st.lists(ranks, min_size=2, max_size=3), st.sampled_from([True, True, False]))
def test_a_source_has_finished_the_latest_step_and_every_difference_is_mended_or_named(reports, may_copy):
    verdict = replica_sync.judge(dict(enumerate(reports)), may_copy)
    if len({each.parts[WEIGHTS].checksum for each in reports}) > 1:
        assert verdict.notes[0].kind in (
            ("state_differs", "half_updated") if verdict.source is None else ("state_copied",)
        )
    if verdict.source is not None:
        source = reports[verdict.source]
        assert may_copy
        assert not source.is_half_updated
        assert all(source.steps - each.steps in ((0, 1) if source.was_reduced else (0,)) for each in reports)
        assert source.non_finite == min(each.non_finite for each in reports)


def test_ranks_that_failed_alike_between_two_calls_are_not_damaged():
    model = damage.Model(True, False, False, (True, "shapes"), True)
    position = damage.Position((0, 2, 1), "NameError", is_accumulating=True, written=["m"], models={"m": model})
    found = damage.assess([position, position], was_aborted=False)
    assert (found.is_uneven, found.gradients_to_clear, found.models_to_reset) == (False, set(), set())
    found = damage.assess([position, position], was_aborted=True)
    assert (found.gradients_to_clear, found.models_to_reset) == ({"m"}, {"m"})


@pytest.mark.parametrize(("pending", "expected"), [(7, False), (8, True)])
def test_only_different_collectives_that_have_completed_count_as_mispaired(pending, expected):
    def trace(name):
        recent = [Op(7, name), Op(8, "barrier")]
        return Trace([GroupTrace("0", enqueued=8, pending=recent[pending - 7], recent=recent)])

    assert deadlock.has_mispaired({0: trace("broadcast"), 1: trace("all_reduce")}) == expected


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float64", "complex64", "float8_e4m3fn"])
def test_a_checksum_follows_values_and_their_places_but_not_the_layout(dtype):
    values = torch.eye(3)[:2].to(getattr(torch, dtype))
    others = [torch.eye(3)[[1, 0]], torch.eye(3)[1:], torch.eye(3)[:2].reshape(3, 2)]
    assert checksums.of_tensor(values) == checksums.of_tensor(values.t().contiguous().t())
    assert checksums.of_tensor(values) not in [checksums.of_tensor(other.to(values.dtype)) for other in others]


def test_two_flipped_signs_do_not_cancel_in_a_checksum():
    values = torch.ones(2, dtype=torch.float64)
    assert checksums.of_tensor(values) != checksums.of_tensor(-values)


@pytest.mark.parametrize("period", [0.1, 30])
def test_a_stop_waits_for_its_step_by_the_time_that_steps_take(monkeypatch, period):
    clock, steps, optimizer = SimpleNamespace(now=0.0), Steps(), torch.nn.Identity()
    monkeypatch.setattr(step_boundary, "time", SimpleNamespace(monotonic=lambda: clock.now))
    stop = (boundary := step_boundary.StepBoundary(steps, None, None)).stop
    for _ in range(3):
        clock.now, steps.backwards = clock.now + period, steps.backwards + 1
        boundary.after_step(optimizer)
    clock.now += 2 * period
    assert (stop.offer(1, patience=0).step, stop.is_overdue(False)) == (4, False)
    clock.now += period + 2.5
    assert not stop.is_overdue(is_another_saving=True)
    clock.now += 2.5
    assert stop.is_overdue(False)
    stop.cancel()
    assert stop.offer(1, patience=0).step is None


def notices(simulation):
    return {notice.remark.kind for notice in simulation.sent(client_link.Notice)}


@pytest.mark.parametrize("presses", [1, 2], ids=["at once", "instead of finishing a step"])
@pytest.mark.parametrize("is_cleaning_up", [True, False])
def test_a_clean_up_gets_any_time_but_a_rank_that_does_not_react_is_left_behind(presses, is_cleaning_up):
    simulation = Simulation(1, 1).register()
    simulation.begin()
    simulation.run(1, trace=lambda _: Trace([]))
    cell = simulation.session.cell.number
    for press in range(presses):
        simulation.session.interrupt(cell, simulation.now)
        simulation.tell(0, rank_link.StopOffer(cell, 1 if press < presses - 1 else None))
    simulation.run(30, trace=lambda _: Trace([], interrupted_in=cell * is_cleaning_up))
    said = [remark.kind for outcome in simulation.sent(outcomes.Outcome) for remark in outcome.remarks]
    assert (said, notices(simulation)) == (([], {"cleaning_up"}) if is_cleaning_up else (["stuck"], set()))


def test_a_long_wait_for_a_rank_at_work_is_announced_and_never_ended():
    def trace(rank):
        waiting = GroupTrace("0", enqueued=1, pending=Op(1, "barrier"), pending_for=simulation.now)
        return Trace([GroupTrace("0")]) if rank else Trace([waiting], place="line 4")

    simulation = Simulation(1, 2).register()
    simulation.begin()
    assert simulation.run(120, trace=trace).state == "running"
    (notice,) = simulation.sent(client_link.Notice)
    assert notice.remark.kind == "waiting"
    assert all(value in notice.remark.text for value in ("rank 1", "barrier", "line 4"))
