import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import TARGET, split_of

KINDS = ["time", "cutoff", "random"]


def named(pairs):
    known = pairs.interactions
    return set(
        zip(
            pairs.user_ids.take(known.users).to_pylist(),
            pairs.item_ids.take(known.items).to_pylist(),
            strict=True,
        )
    )


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 12)), min_size=1),
    st.sampled_from(KINDS),
)
@settings(max_examples=60)
def test_every_pair_starts_in_exactly_one_part(rows, kind):
    frame = pd.DataFrame(rows, columns=["user", "item", "time"])
    split = split_of(frame, split=kind)
    train, seen, everything = map(named, (split.train, split.train_and_valid, split.all_pairs))
    assert train <= seen <= everything == {(str(user), str(item)) for user, item, _ in rows}
    for [fold], new in ((split.validation, seen - train), (split.test, everything - seen)):
        assert len(fold.holdout.relevant) + fold.holdout.left_out["unknown_user_or_item"] == len(new)


@pytest.mark.parametrize("kind", KINDS)
def test_inner_folds_come_from_training_pairs_only(ratings, kind):
    split = split_of(ratings, split=kind, target=TARGET)
    training, folds = named(split.train), split.search_folds()[1:]
    assert len(folds) == (4 if kind == "random" else 2)
    for pairs, holdout in ((fold.pairs, fold.holdout) for fold in folds):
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
    [validation], [test] = split.validation, split.test
    assert [len(split.train), len(validation.holdout.relevant), len(test.holdout.relevant)] == kept
    assert len(split.all_pairs) == kept[0] + kept[1]
    # The search divides the users of the validation file, and cuts no fold from the log.
    folds = split.search_folds()
    assert {fold.pairs for fold in folds} == {split.train}
    assert sorted(user for fold in folds for user in fold.holdout.users) == list(validation.holdout.users)
