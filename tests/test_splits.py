import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import TARGET, log_of, split_of
from ruleagent import InputError
from ruleagent.data.events import Pairs
from ruleagent.data.splits import TEST, TRAIN, VALID, split_events
from ruleagent.workflow.splitting import inner_folds

KINDS = ["time", "cutoff", "random"]


def with_parts(frame, kind, **wanted):
    return frame.assign(part=split_events(Pairs(log_of(frame).events()), kind, 0, **wanted))


def named(pairs):
    known = pairs.interactions
    return set(
        zip(
            pairs.user_ids.take(known.users).to_pylist(),
            pairs.item_ids.take(known.items).to_pylist(),
            strict=True,
        )
    )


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
        assert group.groupby("time").part.nunique().max() == 1
        assert group.sort_values("time").part.is_monotonic_increasing
        assert group.part.min() == TRAIN


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 12)), min_size=1),
    st.sampled_from(KINDS),
)
@settings(max_examples=60)
def test_every_pair_starts_in_exactly_one_part(rows, kind):
    frame = pd.DataFrame(rows, columns=["user", "item", "time"])
    split = split_of(frame, split=kind)
    train, seen, everything = map(named, (split.train, split.train_and_valid, split.everything))
    assert train <= seen <= everything == {(str(user), str(item)) for user, item, _ in rows}
    for holdout, new in ((split.validation, seen - train), (split.test, everything - seen)):
        assert len(holdout.relevant) + holdout.left_out["unknown_user_or_item"] == len(new)


def test_a_late_repeat_stays_out_of_training_signals_and_is_not_scored():
    frame = pd.DataFrame({"user": "a", "item": [*range(10), 0], "time": range(11)})
    assert with_parts(frame, "time").part.tolist() == [TRAIN] * 7 + [VALID] + [TEST] * 3
    split = split_of(frame)
    assert split.train.event_counts.max() == split.train_and_valid.event_counts.max() == 1
    assert split.test.left_out["already_in_training"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_inner_folds_come_from_training_pairs_only(ratings, kind):
    split = split_of(ratings, split=kind, target=TARGET)
    training, folds = named(split.train), inner_folds(split)
    assert len(folds) == (3 if kind == "random" else 1)
    for pairs, holdout in folds:
        users, items = (
            pairs.user_ids.take(holdout.relevant.users),
            pairs.item_ids.take(holdout.relevant.items),
        )
        held = set(zip(users.to_pylist(), items.to_pylist(), strict=True))
        assert held
        assert held <= training - named(pairs)
        assert named(pairs) < training


def test_ready_made_parts_are_used_as_given(ratings):
    log, valid, test = ratings[:3000], ratings[3000:3500], ratings[3500:]
    split = split_of(log, valid, test, keep="rating != 1")
    kept = [int((part.rating != 1).sum()) for part in (log, valid, test)]
    assert [len(split.train), len(split.validation.relevant), len(split.test.relevant)] == kept
    assert len(split.everything) == kept[0] + kept[1]
    assert inner_folds(split) == []


def test_a_split_by_time_needs_time(ratings):
    with pytest.raises(InputError, match="needs a time column"):
        with_parts(ratings.drop(columns="timestamp"), "time")
