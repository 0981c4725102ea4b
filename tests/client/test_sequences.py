"""Splitting and joining, against slicing in one process."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc_session.errors import HpcSessionError
from hpc_session.values.sequences import concatenate, part_of


def joined(*parts):
    return concatenate("x", dict(enumerate(parts)))


@given(st.integers(0, 30), st.integers(1, 9), st.sampled_from([list, tuple, numpy.array]))
def test_parts_are_even_and_join_in_the_original_order(length, ranks, kind):
    whole = kind(range(length))
    parts = [part_of("x", whole, rank, ranks) for rank in range(ranks)]
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert type(back := joined(*parts)) is type(whole) and list(back) == list(whole)


def test_dicts_are_columns_or_have_their_own_keys():
    columns = {"ids": [1, 2, 3], "mask": [4, 5, 6]}
    assert joined(*(part_of("x", columns, rank, 4) for rank in range(4))) == columns
    assert joined({"a": 1}, {}, {"b": 2}) == {"a": 1, "b": 2}
    assert joined([], numpy.ones(2), numpy.zeros(1)).tolist() == [1, 1, 0]


@pytest.mark.packages("pandas")
def test_frames_keep_their_labels_unless_each_rank_has_counted_from_0():
    import pandas

    whole = pandas.DataFrame({"n": range(5)})
    parts = [part_of("x", whole, rank, 2) for rank in range(2)]
    assert joined(*parts).equals(whole) and joined(*(part.reset_index(drop=True) for part in parts)).equals(whole)
    assert joined(*(part[part.n % 2 == 0] for part in parts)).equals(whole[whole.n % 2 == 0])


@pytest.mark.parametrize(
    "parts",
    [(1, 2), ("a", "b"), ([1], (2,)), ({"a": [1]}, {"a": [1], "b": [2]}), (numpy.ones((1, 2)), numpy.ones((1, 3)))],
)
def test_what_cannot_be_joined_is_refused(parts):
    with pytest.raises(HpcSessionError):
        joined(*parts)
