"""Nothing after a window's cutoff reaches its model, and nothing in the test windows reaches the rules."""

import numpy as np
import pandas as pd
import pytest

import ruleagent
from crowd import crowd
from helpers import QUICK, TARGET, prepared_for, split_of
from ruleagent import RuleSet
from ruleagent.models.trainer import als_models
from ruleagent.rules.editing import without_findings
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.parser import parse_term
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.runs.steps.prepare import tune_plain_model

LOG = crowd(users=150, items=300).assign(price=lambda log: log.index % 13)
OPTIONS = {"horizon": "22d", "target": TARGET, "effort": "light"}
RULES = RuleSet.from_yaml("""
format_version: 3
rules:
  - {id: a, when: price > p70 or vs_item(rating) < -1, weight: 0.3}
  - {id: b, by: age_days, half_life: 30}
  - {id: c, by: item_pairs, curve: [[1, 1], [40, 0.3]]}
  - {id: d, when: speed_suspicion() > 0.5, weight: 0}
""").rules
NOT_SEARCHED = ("fit", "loss_mean", "speed_suspicion()", "regularity_suspicion()", "ring_suspicion(rating)")


def with_another_future(cutoff):
    """Every later row has other values, and a user who was there all along turns into a script."""
    random, later = np.random.default_rng(1), LOG[LOG.timestamp > cutoff]
    other = later.assign(
        user=random.permutation(later.user),
        item=[f"i{item}" for item in random.integers(0, 400, len(later))],
        rating=6 - later.rating,
        price=later.price + 100,
    )
    script = pd.DataFrame(
        {"item": [f"i{item}" for item in range(300)], "timestamp": cutoff + 1 + np.arange(300)}
    )
    return pd.concat([LOG.drop(later.index), other, script.assign(user="u7", rating=5, price=1)])


def windows_of(log):
    """The flagged accounts; and by its cutoff, each window's signals, weights and factors."""
    prepared = prepared_for(log, **OPTIONS)
    folds = tune_plain_model(prepared).ready([*prepared.split.validation, *prepared.split.test])
    weights = [weights_of(RULES, fold.matcher) for fold in folds]
    models = als_models([fold.holdout for fold in folds], weights, prepared.spaces[0].start, 0)
    terms, windows = [*folds[0].matcher.signals.searchable(()), *map(parse_term, NOT_SEARCHED)], {}
    for fold, own, model in zip(folds, weights, models, strict=True):
        signals = {write_term(term): fold.matcher.numbers(term) for term in terms}
        trained = {"weights": own, "users": model.users, "items": model.items, "sweeps": model.sweeps}
        windows[fold.holdout.period[0] // 10**6] = signals | trained
    return prepared.accounts.flagged_ids.to_pylist(), dict(sorted(windows.items()))


@pytest.fixture(scope="module")
def as_it_was():
    return windows_of(LOG)


@pytest.mark.parametrize("place", [2, -1], ids=["validation", "test"])
def test_rows_after_a_cutoff_change_no_signal_weight_or_model_of_that_window(as_it_was, place):
    flagged, windows = as_it_was
    cutoff = list(windows)[place]
    now_flagged, changed = windows_of(with_another_future(cutoff))
    assert set(now_flagged) - set(flagged) == {"u7"}
    assert windows[cutoff]["sweeps"] > windows[min(windows)]["sweeps"], "It should have started warm."
    assert {"item_age_days", "gap_after", "item_mean(rating)"} < set(windows[cutoff])
    for each, window in windows.items():
        same = {name for name in window if np.array_equal(window[name], changed[each][name], equal_nan=True)}
        assert same == set(window) if each <= cutoff else not same & {"weights", "users", "items"}


def test_an_account_that_only_the_test_windows_give_away_is_still_scored_in_validation():
    def scored(log):
        split = prepared_for(log, **OPTIONS).split
        return [
            {user for fold in folds for user in fold.pairs.user_ids.take(fold.holdout.users).to_pylist()}
            for folds in (split.validation, split.test)
        ]

    cutoff = split_of(LOG, **OPTIONS).test[0].holdout.period[0] // 10**6
    (before, _), (after, in_test) = scored(LOG), scored(with_another_future(cutoff))
    assert after == before
    assert "u7" in after - in_test


@pytest.fixture(scope="module", params=[{}, {"horizon": "2d", "effort": "light"}], ids=["default", "2d"])
def first(request, run, ratings):
    options = request.param | QUICK | {"target": TARGET}
    return options, ruleagent.discover(ratings, **options) if request.param else run


@pytest.mark.parametrize("column", ["rating", "item_id"])
def test_the_targets_of_the_test_windows_change_the_verdict_and_not_the_rules(first, ratings, column):
    options, run = first
    later = ratings.timestamp > pd.Timestamp(run.summary["windows"][0]["cutoff"]).timestamp()
    other = {"rating": 6 - ratings.rating, "item_id": np.roll(ratings.item_id, 1)}[column]
    again = ruleagent.discover(ratings.assign(**{column: ratings[column].mask(later, other)}), **options)
    assert without_findings(again.rules.rules) == without_findings(run.rules.rules) != ()
    assert again.actions == run.actions
    assert again.summary["test"]["cleaned"]["ndcg@20"] < run.summary["test"]["cleaned"]["ndcg@20"] / 2
