"""Kinds of fault that users have reported against similar tools, each from the outside."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, interactions, rated_log, split_of
from ruleagent import RuleSet
from ruleagent.models.base import Embeddings
from ruleagent.models.ranking import Ranking, top_k

ODD_IDS = ["16777216", "16777217", "007", "7"]


@pytest.fixture(scope="module")
def awkward():
    log = rated_log(users=60)
    log = log.assign(item_id=log.item_id.replace(dict(zip(["i0", "i1", "i2", "i3"], ODD_IDS, strict=True))))
    glutton = log.drop_duplicates("item_id").assign(user_id="glutton", rating=5)
    test = pd.concat([rated_log(users=60, seed=1), log[:1].assign(user_id="stranger")])
    rules = RuleSet.from_yaml("rules: [{id: '1', when: rating < 3 or user_id = '0001', weight: 0}]")
    log = pd.concat([log, glutton])
    return log, test, ruleagent.train(log, test=test, rules=rules, effort="light")


def test_a_user_with_every_item_gets_an_empty_list_and_breaks_no_other(awkward):
    *_, run = awkward
    assert run.recommend("glutton", k=2).empty
    assert run.recommend_all(k=2).user.value_counts().to_dict() == {f"{user:04d}": 2 for user in range(60)}


def test_a_user_whose_rows_were_all_dropped_gets_a_marked_fallback(awkward):
    assert awkward[-1].recommend("0001", k=2).fallback.tolist() == [True, True]


def test_ids_that_look_like_numbers_come_back_apart(awkward):
    assert set(ODD_IDS) <= set(awkward[-1].recommend("0002", k=200).item)


def test_a_user_seen_only_in_test_is_left_out_and_counted(awkward):
    log, test, run = awkward
    unknown = ~test.user_id.isin(log.user_id) | ~test.item_id.isin(log.item_id)
    assert unknown.iloc[-1]
    assert run.summary["data"]["split"]["test"]["unknown_user_or_item"] == unknown.sum()


def test_every_arm_is_scored_on_the_rows_that_the_rules_would_drop_too(ratings, monkeypatch):
    scored, reported = [], Ranking.reported
    monkeypatch.setattr(Ranking, "reported", lambda self: scored.append(len(self.ranks)) or reported(self))
    rules = RuleSet.from_yaml("rules: [{id: '1', when: rating = 4, weight: 0}]")
    run = ruleagent.train(ratings, rules=rules, target=TARGET, model="ease")
    assert set(run.summary["test"]) == {"plain", "cleaned", "shuffled", "target_only", "popular", "served"}
    assert set(scored) == {ruleagent.inspect(ratings, target=TARGET)["split"]["test"]["scored_pairs"]}


@pytest.mark.parametrize("kind", ["time", "cutoff", "random"])
def test_a_pair_that_repeats_is_never_both_trained_on_and_scored(ratings, kind):
    log = pd.concat(ratings[:900].assign(timestamp=ratings.timestamp[:900] + 10**5 * n) for n in range(10))
    split = split_of(log, split=kind)
    for holdout in (fold.holdout for fold in (*split.validation, *split.test)):
        trained, scored = (
            {*zip(data.users, data.items, strict=True)} for data in (holdout.train, holdout.relevant)
        )
        assert scored
        assert not trained & scored


def test_ranking_a_huge_catalogue_takes_little_memory():
    size, random = 100_000, np.random.default_rng(0)
    model = Embeddings(*random.standard_normal((2, size, 2), np.float32))
    seen, users = interactions([(0, 0)], size, size), np.arange(0, size, 40)
    expected = top_k(model, seen, users[:50], 5, block=7)[0]
    tracemalloc.start()
    best = top_k(model, seen, users, 5)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6 < 4 * size * len(users) / 5
    assert np.array_equal(best[:50], expected)


def test_one_relevant_item_found_first_scores_one():
    ranking = Ranking(np.array([0]), np.array([1]))
    assert set(ranking.reported().values()) == {1}
