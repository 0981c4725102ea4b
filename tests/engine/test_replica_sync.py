"""The pure rules of a repair, and the checksums that they rest on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.engine.training import damage
from hpc_session.engine.training.objects import checksums
from hpc_session.engine.training.repair import replica_sync
from hpc_session.engine.training.repair.replica_sync import OPTIMIZER, WEIGHTS, Part, ReplicaReport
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
    assert "model and optimizer differ" in verdict.notes[0]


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
        assert "optimizer" in verdict.notes[0]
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
