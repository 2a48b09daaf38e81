"""Nothing after a window's cutoff reaches its model, and nothing in the test windows reaches the rules."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import ruleagent
from crowd import crowd
from helpers import QUICK, TARGET, prepared_for, rated_log, split_of
from ruleagent import RuleSet
from ruleagent.models.base import changed
from ruleagent.models.trainer import als_models
from ruleagent.rules.editing import without_findings
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.parser import parse_term
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.runs.steps.prepare import tune_plain_model
from searches import actions_of, search

LOG = crowd(users=150, items=300).assign(price=lambda log: log.index % 13)
OPTIONS = {"horizon": "22d", "target": TARGET, "effort": "light", "threads": 1}
RULES = RuleSet.from_yaml("""
format_version: 3
rules:
  - {id: a, when: price > p70 or vs_item(rating) < -1, weight: 0.3}
  - {id: b, by: age_days, half_life: 30}
  - {id: c, by: item_pairs, curve: [[1, 1], [40, 0.3]]}
  - {id: d, when: regularity_suspicion() > 0.5, weight: 0}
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
        {"item": [f"i{item}" for item in range(300)], "timestamp": cutoff + 60 * np.arange(1, 301)}
    )
    return pd.concat([LOG.drop(later.index), other, script.assign(user="u7", rating=5, price=1)])


@cache
def prepared_with(other_future_from=None):
    return prepared_for(with_another_future(other_future_from) if other_future_from else LOG, **OPTIONS)


def windows_of(prepared):
    """The flagged accounts; and by its cutoff, each window's signals, weights and factors."""
    plain = tune_plain_model(prepared)
    # A few epochs show as well as many which rows the losses come from.
    plain = replace(plain, reference=changed(plain.reference, epochs=10))
    folds = plain.with_model_signals([*prepared.split.validation, *prepared.split.test])
    weights = [weights_of(RULES, fold.matcher) for fold in folds]
    models = als_models([fold.holdout for fold in folds], weights, prepared.spaces[0].start, 0)
    terms, windows = [*folds[0].matcher.signals.searchable(()), *map(parse_term, NOT_SEARCHED)], {}
    for fold, own, model in zip(folds, weights, models, strict=True):
        signals = {write_term(term): fold.matcher.numbers(term) for term in terms}
        trained = {"weights": own, "users": model.users, "items": model.items, "sweeps": model.sweeps}
        windows[fold.holdout.period[0] // 10**6] = signals | trained
    return prepared.cleaner.audit.accounts.flagged_ids.to_pylist(), dict(sorted(windows.items()))


@pytest.fixture(scope="module")
def as_it_was():
    return windows_of(prepared_with())


@pytest.mark.parametrize("place", [2, -1], ids=["validation", "test"])
def test_rows_after_a_cutoff_change_no_signal_weight_or_model_of_that_window(as_it_was, place):
    flagged, windows = as_it_was
    cutoff = list(windows)[place]
    now_flagged, other = windows_of(prepared_with(cutoff))
    assert set(now_flagged) - set(flagged) == {"u7"}
    assert windows[cutoff]["sweeps"] > windows[min(windows)]["sweeps"], "It should have started warm."
    assert {"item_age_days", "gap_after", "item_mean(rating)"} < set(windows[cutoff])
    for start, window in windows.items():
        same = {name for name in window if np.array_equal(window[name], other[start][name], equal_nan=True)}
        assert same == set(window) if start <= cutoff else not same & {"weights", "users", "items"}


def test_an_account_that_only_the_test_windows_give_away_is_still_scored_in_validation():
    def scored(split):
        return [
            {user for fold in folds for user in fold.pairs.user_ids.take(fold.holdout.users).to_pylist()}
            for folds in (split.validation, split.test)
        ]

    cutoff = prepared_with().split.test[0].holdout.period[0] // 10**6
    (before, _), (after, in_test) = scored(prepared_with().split), scored(prepared_with(cutoff).split)
    assert after == before
    assert "u7" in after - in_test


def with_other_targets(log, cutoff):
    """After the cutoff, in seconds, both the ratings and the items are others."""
    later = log.timestamp > cutoff
    other = {"rating": 6 - log.rating, "item_id": np.roll(log.item_id, 1)}
    return log.assign(**{column: log[column].mask(later, values) for column, values in other.items()})


def test_the_targets_of_the_test_windows_change_the_verdict_and_not_the_rules(run, ratings):
    cutoff = pd.Timestamp(run.summary["windows"][0]["cutoff"]).timestamp()
    again = ruleagent.discover(with_other_targets(ratings, cutoff), target=TARGET, threads=1, **QUICK)
    assert without_findings(again.rules.rules) == without_findings(run.rules.rules) != ()
    assert again.actions == run.actions
    assert again.summary["test"]["cleaned"]["ndcg@20"] < run.summary["test"]["cleaned"]["ndcg@20"] / 2


def test_nor_do_they_change_the_rules_under_a_given_horizon():
    ratings, options = rated_log(130), {"horizon": "2d", "target": TARGET}
    cutoff = split_of(ratings, **options).test[0].holdout.period[0] // 10**6
    first, again = (search(log, **options, **QUICK) for log in (ratings, with_other_targets(ratings, cutoff)))
    assert again.rules == first.rules != ()
    assert actions_of(again) == actions_of(first)
