"""The pure verdict on what torch's flight recorder really said on NCCL: see `lab/record_nccl.py`."""

import json
import subprocess
import sys

import pytest
from harness import TESTS
from hypothesis import given
from hypothesis import strategies as st

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.engine.groups.tracing.flight_recorder import summarize
from hpc_session.engine.groups.tracing.tracer import USES_HOOKS
from hpc_session.protocol.traces import GroupTrace, PeerWait, Trace

SCENES = json.loads((TESTS / "data" / "nccl-records.json").read_text())
# For each rank: the oldest pending collective, and the oldest pending send or receive.
PENDING = {
    "in step": [(None, None)] * 2,
    "skipped": [("all_reduce", None), (None, None)],
    "different": [("all_reduce", None), ("broadcast", None)],
    "different sizes": [("all_reduce", None)] * 2,
    "slow gpu": [("all_reduce", None), ("queued all_reduce", None)],
    "first collective": [("all_reduce", None), (None, None)],
    "first recv": [(None, "recv"), (None, None)],
    "numbers coincide": [("all_reduce", None), (None, None)],
    "batch": [(None, None)] * 2,
    "unmatched batch": [(None, "batch_isend_irecv"), (None, None)],
    "uneven all_gather": [(None, None)] * 2,
    "refused": [(None, None)] * 2,
    "network error": [(None, None), ("all_reduce", None)],
}


def summary_of(record):
    return summarize(record["entries"], record["status"], on_gpu=True, in_torch=record["blocked"])


def trace_of(record, age=9.0, members=None):
    summary = summary_of(record)
    group = GroupTrace("0", members, summary.enqueued or 0, recent=summary.recent)
    if summary.pending:
        group.pending, group.pending_for, group.queued = summary.pending.op, age, summary.pending.queued
    return Trace([group])


def scene(name, **options):
    return [trace_of(record, **options) for record in SCENES[name]]


def trace(enqueued, completed, age):
    """A longer run, made of the recorded entries for completed, started and queued work."""
    done, started, queued = SCENES["skipped"][0]["entries"]
    states = [*[done] * completed, started, *[queued] * enqueued][:enqueued]
    same = {"profiling_name": done["profiling_name"]}
    entries = [entry | same | {"collective_seq_id": number} for number, entry in enumerate(states, start=1)]
    return trace_of({"entries": entries, "status": None, "blocked": False}, age)


def waits(traces, done=(), dead=()):
    return deadlock.find_waits(dict(enumerate(traces)), len(traces), set(done), set(dead))


@given(st.integers(0, 30), st.data())
def test_ranks_that_run_the_same_program_never_look_deadlocked(length, data):
    enqueued = data.draw(st.lists(st.integers(0, length), min_size=2, max_size=6))
    traces = [
        trace(count, data.draw(st.integers(0, min(enqueued))), data.draw(st.floats(0, 999))) for count in enqueued
    ]
    done = [rank for rank, count in enumerate(enqueued) if count == length and data.draw(st.booleans())]
    assert not any(wait.is_deadlock for wait in waits(traces, done))
    assert len(done) < len(traces) or deadlock.out_of_step(dict(enumerate(traces))) == ""


def understood(scenes):
    """What is pending in each scene, and the scenes in which work has failed."""

    def name(pending):
        return pending and ("queued " if pending.queued else "") + pending.op.name

    summaries = {title: list(map(summary_of, scenes[title])) for title in PENDING}
    pending = {title: [(name(s.pending), name(s.peer_op)) for s in both] for title, both in summaries.items()}
    return pending, [title for title, both in summaries.items() if any(s.failed for s in both)]


def test_each_recorded_scene_is_understood():
    assert understood(SCENES) == (PENDING, ["network error"])


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.timeout(400)
@pytest.mark.skipif(USES_HOOKS, reason="this torch's flight recorder is not read")
def test_the_installed_torch_records_the_scenes_alike(place):
    path = place.folder / "records.json"
    for seconds in ("1", "3", "9"):  # longer, if a busy machine kept a scene from coming to rest
        argv = [sys.executable, TESTS / "lab" / "record_nccl.py", path, seconds]
        subprocess.run(argv, env=place.env, check=True, timeout=240)
        if (found := understood(json.loads(path.read_text()))) == understood(SCENES):
            break
    assert found == understood(SCENES)


def test_pending_work_is_waiting_only_after_two_seconds():
    assert waits(scene("skipped", age=1.9)) == []
    (wait,) = waits(scene("skipped"))
    assert (wait.ranks, wait.op.name, wait.absent) == ([0], "all_reduce", [1])


@pytest.mark.parametrize("name", ["skipped", "first collective", "numbers coincide"])
def test_a_waiting_rank_may_have_finished_its_cell(name):
    (wait,) = waits(scene(name), done=[0])
    assert not wait.is_deadlock
    (wait,) = waits(scene(name), done=[0, 1])
    assert (wait.ranks, wait.op.name, wait.finished) == ([0], "all_reduce", [1])


def test_death_and_a_different_collective_are_proof():
    assert waits(scene("slow gpu"), dead=[1])[0].dead == [1]
    for name in ("different", "different sizes"):
        first, second = waits(scene(name))
        assert (first.different, second.different) == ({second.op: [1]}, {first.op: [0]})


def test_the_words_for_waits_and_for_ranks_out_of_step():
    assert deadlock.describe(waits(scene("skipped"))) == "rank 0 waits for rank 1 in all_reduce"
    ended = waits(scene("skipped"), done=[0, 1])
    assert deadlock.describe(ended) == "rank 0 waits in all_reduce; rank 1 finished the cell without it"
    different = scene("different")
    assert deadlock.describe(waits(different)) == "rank 0 waits in all_reduce; rank 1 waits in broadcast"
    assert deadlock.out_of_step(dict(enumerate(different))) == "rank 0 called all_reduce; rank 1 called broadcast"
    assert "all_reduce of 8 elements" in deadlock.describe(waits(scene("different sizes")))
    unanswered = {0: Trace([GroupTrace("0", sent={1: 1})]), 1: Trace([GroupTrace("0")])}
    assert deadlock.out_of_step(unanswered) == "rank 0 called send; rank 1 finished the cell without it"


def test_a_slow_gpu_is_waited_for_although_its_host_has_finished():
    started, queued = waits(scene("slow gpu"), done=[0, 1])
    assert (started.absent, started.is_deadlock, queued.queued) == ([1], False, True)


@pytest.mark.parametrize(("name", "expected"), [("slow gpu", True), ("skipped", False), ("different", False)])
def test_only_work_that_all_have_enqueued_is_left_to_finish(name, expected):
    assert deadlock.is_draining(dict(enumerate(scene(name))), 2, set()) == expected


def test_collectives_are_compared_at_the_end():
    assert deadlock.out_of_step(dict(enumerate(scene("different"))))
    assert deadlock.out_of_step(dict(enumerate(scene("uneven all_gather")))) == ""


def test_a_batch_that_is_still_being_enqueued_is_no_different_collective():
    whole, other = SCENES["uneven all_gather"]
    begun = other | {"entries": other["entries"][:1]}
    assert deadlock.out_of_step({0: trace_of(whole), 1: trace_of(begun)}) == ""


def test_ranks_outside_a_subgroup_prove_nothing():
    (wait,) = waits([*scene("skipped", members=(0, 1)), Trace([])], done=[2])
    assert (wait.absent, wait.is_deadlock) == ([1], False)


@pytest.mark.parametrize(("sent", "is_deadlock"), [(2, True), (3, False)])
def test_a_receive_is_a_deadlock_only_if_its_send_was_never_posted(sent, is_deadlock):
    receiver = Trace([GroupTrace("0", received={1: 3})], PeerWait("recv", None, 9, group="0"))
    sender = Trace([GroupTrace("0", sent={0: sent})])
    assert waits([receiver, sender], done=[1])[0].is_deadlock == is_deadlock
    assert not waits([receiver, sender])[0].is_deadlock
    assert bool(deadlock.out_of_step({0: receiver, 1: sender})) == is_deadlock


def test_a_batch_that_counts_as_a_collective_stops_comparisons():
    record = SCENES["batch"][0]
    assert summary_of(record).comparable
    first, *batch = record["entries"]
    counted = [first, *(entry | {"collective_seq_id": 2} for entry in batch)]  # as torch 2.6 numbers it
    assert not summary_of(record | {"entries": counted}).comparable
