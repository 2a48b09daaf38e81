import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import log_of, split_of
from ruleagent import InputError
from ruleagent.logs.events import Pairs
from ruleagent.logs.splits import TEST, TRAIN, VALID, split_events

KINDS = ["time", "cutoff", "random"]


def with_parts(frame, kind, **wanted):
    return frame.assign(part=split_events(Pairs(log_of(frame).events()), kind, 0, **wanted))


@pytest.mark.parametrize("kind", KINDS)
def test_shares(ratings, kind):
    def shares(**wanted):
        return np.bincount(with_parts(ratings, kind, **wanted).part, minlength=3) / len(ratings)

    np.testing.assert_allclose(shares(), [0.7, 0.1, 0.2], atol=0.01)
    np.testing.assert_allclose(shares(test=False), [7 / 8, 1 / 8, 0], atol=0.01)
    np.testing.assert_allclose(shares(valid=False), [7 / 9, 0, 2 / 9], atol=0.01)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 12)), min_size=1),
    st.sampled_from(KINDS),
)
def test_order_ties_and_repeats(rows, kind):
    frame = with_parts(pd.DataFrame(rows, columns=["user", "item", "time"]), kind)
    if kind == "random":
        assert frame.groupby(["user", "item"]).part.nunique().max() == 1
        return
    for _, group in frame.groupby("user") if kind == "time" else [(None, frame)]:
        times, parts = zip(*sorted(set(zip(group.time, group.part, strict=True))), strict=True)
        assert len(set(times)) == len(times)
        assert list(parts) == sorted(parts)
        assert parts[0] == TRAIN


def test_a_late_repeat_stays_out_of_training_signals_and_is_not_scored():
    frame = pd.DataFrame({"user": "a", "item": [*range(10), 0], "time": range(11)})
    assert with_parts(frame, "time").part.tolist() == [TRAIN] * 7 + [VALID] + [TEST] * 3
    split = split_of(frame, split="time")
    assert split.train.event_counts.max() == split.train_and_valid.event_counts.max() == 1
    assert split.test[0].holdout.left_out["already_in_training"] == 1


def test_a_split_by_time_needs_time(ratings):
    with pytest.raises(InputError, match="needs a time column"):
        with_parts(ratings.drop(columns="timestamp"), "time")
