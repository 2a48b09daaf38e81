"""Logs in which the chance that a pair is noise is known."""

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import matcher_of
from ruleagent import Rule
from ruleagent.learning.writing import kind_for
from ruleagent.rules.curves import interpolate_curve
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import conditions_in

USERS, PAIRS_PER_USER, TASTES, ITEMS_OF_A_TASTE = 700, 24, 10, 30


def planted(chance_of_noise):
    """A real pair is of its user's taste. Noise is of another taste, and is never what the user wanted."""
    random, count = np.random.default_rng(0), USERS * PAIRS_PER_USER
    user = np.repeat(np.arange(USERS), PAIRS_PER_USER)
    log = pd.DataFrame({"user": user, "seconds": random.uniform(0, 60, count).round(1)})
    log["source"] = random.choice(["autoplay", "search"], count)
    log["by_row"], log["by_user"] = random.random(count), random.random(USERS)[user]
    noise = random.random(count) < chance_of_noise(log)
    taste = np.where(noise, random.integers(0, TASTES, USERS)[user], user % TASTES)
    log["item"] = taste * ITEMS_OF_A_TASTE + random.integers(0, ITEMS_OF_A_TASTE, count)
    log["by_item"] = random.random(TASTES * ITEMS_OF_A_TASTE)[log["item"]]
    log["wanted"] = ~noise
    return log.drop_duplicates(["user", "item"])


def discovered(log, items=None):
    options = {"target": "wanted = true", "ignore": ["wanted"], "effort": "light", "threads": 1}
    return ruleagent.discover(log, items=items, **options)


@pytest.fixture(scope="module")
def on_a_curve():
    return discovered(planted(lambda log: np.interp(log.seconds, [0, 40], [1, 0])))


@pytest.fixture(scope="module")
def on_a_conjunction():
    log = planted(lambda log: (log.source == "autoplay") & (log.seconds < 30))
    return log, discovered(log)


def test_a_planted_curve_is_recovered(on_a_curve):
    [rule] = (rule for rule in on_a_curve.rules.rules if rule.by == "seconds")
    early, middle, later, late, last = interpolate_curve(rule.curve, np.array([2.0, 20, 30, 45, 58]))
    assert early < middle < later < late <= last
    assert early < 0.15 and late > 0.7
    assert len(rule.curve) <= 5
    assert on_a_curve.verdict == "helped"
    assert "second" in rule.label


def test_a_planted_conjunction_is_recovered(on_a_conjunction):
    log, run = on_a_conjunction
    [rule] = (rule for rule in run.rules.rules if " and " in (rule.when or "") and "source" in rule.when)
    assert "seconds <= 30" in rule.when
    assert rule.weight <= 0.2
    assert (run.scores["ra_confidence"][~log["wanted"]] < 0.5).all()


def test_only_the_planted_rows_are_called_noise(on_a_conjunction):
    log, run = on_a_conjunction
    assert ((run.scores["ra_confidence"].to_numpy() >= 0.5) == log["wanted"].to_numpy()).mean() > 0.95


def test_no_rule_uses_a_random_or_ignored_column(on_a_curve, on_a_conjunction):
    for run in (on_a_curve, on_a_conjunction[1]):
        used = " ".join(map(str, conditions_in(run.rules.rules)))
        assert "by_" not in used and "wanted" not in used


def test_the_rules_beat_the_recipe_which_knows_no_column(on_a_curve):
    assert on_a_curve.summary["interval"]["recipe"]["low"] > 0


def test_a_label_in_an_item_tables_lists_is_named_and_the_other_labels_are_not():
    genres = np.array(["Action", "Comedy", "Crime", "Drama", "Horror", "Musical", "War"])
    has = np.random.default_rng(1).random((TASTES * ITEMS_OF_A_TASTE, len(genres))) < 0.3
    items = pd.DataFrame({"item": range(len(has)), "genres": ["|".join(genres[row]) for row in has]})
    log = planted(lambda log: 0)[["user", "item"]]
    rules = discovered(log.assign(wanted=~has[log["item"], 4]), items).rules
    assert [rule.when for rule in rules.walk() if "genres" in str(rule.when)] == ["genres contains 'Horror'"]


def test_each_fold_alone_keeps_the_planted_curves_rise(on_a_curve):
    [rule] = (rule for rule in on_a_curve.rules.rules if rule.by == "seconds")
    band = on_a_curve._evidence["bands"][rule.id]
    assert band["folds"] > 1
    assert all(low < high or high == 0 for low, high in zip(band["low"], band["high"], strict=True))
    assert band["high"][0] < band["low"][-1] / 3


def test_noise_is_told_from_a_real_choice_that_says_less():
    log = planted(lambda log: log.source == "autoplay")
    matcher = matcher_of(log.assign(viewed=log.wanted & (log.by_row < 0.5)))
    kinds = {
        when: kind_for(
            Rule(id="1", when=when, weight=0.2), matcher, parse_condition("viewed = true or wanted = false")
        )
        for when in ("source = 'autoplay'", "viewed = true", "by_user < 0.3")
    }
    assert list(kinds.values()) == ["noisy", "weak", "weak"]
    # The same pairs are a second interest if users want them as much as any.
    assert (
        kind_for(
            Rule(id="1", when="source = 'autoplay'", weight=0.2),
            matcher,
            parse_condition("source = 'autoplay' and by_row < 0.3"),
        )
        == "weak"
    )
