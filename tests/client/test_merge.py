from hypothesis import given
from hypothesis import strategies as st

from hpc_session.client.output.merge import HOLD, Merger


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.floats(0, HOLD))))
def test_every_rank_keeps_all_of_its_lines_in_order(arrivals):
    merger, shown, now = Merger(range(4)), [], 0.0
    for rank, line, pause in arrivals:
        merger.add(rank, [line], now := now + pause)
        shown += merger.ready(now)
    shown += merger.ready(float("inf"))
    for rank in range(4):
        assert [line for line, ranks in shown if rank in ranks] == [line for r, line, _ in arrivals if r == rank]


def test_a_line_that_all_print_is_shown_at_once_and_a_lone_one_after_a_moment():
    merger = Merger(range(2))
    merger.add(0, ["all", "last"], 0)
    merger.add(1, ["all", "lone", "last"], 0)
    assert list(merger.ready(0)) == [("all", [0, 1])]
    assert list(merger.ready(HOLD)) == [("lone", [1]), ("last", [0, 1])]


def test_what_most_ranks_have_waits_longer_for_the_rest():
    merger = Merger(range(3))
    for rank in (0, 1):
        merger.add(rank, ["common"], 0)
    assert list(merger.ready(2)) == []
    merger.add(2, ["common"], 2)
    assert list(merger.ready(2)) == [("common", [0, 1, 2])]
