"""The arms of a run, and what each part of the rules adds."""

from dataclasses import replace

import pytest

import ruleagent
from helpers import TARGET
from ruleagent import RuleSet
from ruleagent.core.cache import digest
from ruleagent.core.errors import DivergedError
from ruleagent.backtest import arms
from ruleagent.workflow.execute import execute
from ruleagent.workflow.request import request_for
from ruleagent.workflow.search import measure_given_rules

OPTIONS = {"model": "ease", "target": TARGET}
LOW = "{id: low, when: rating <= 2, weight: 0.1}"
# Time says nothing in this log.
AGE = "{id: age, kind: stale, by: age_days, curve: [[0, 1], [20, 0.9]]}"


def rules_of(*rules):
    return RuleSet.from_yaml(f"format_version: 2\nrules: [{', '.join(rules)}]")


def by_id(summary, key):
    return {rule["id"]: rule[key] for rule in summary["rules"]}


def with_recipe(log, rules):
    def search(prepared):
        found = measure_given_rules(prepared)
        return replace(found, rules=rules.rules, recipe=rules_of(LOW).rules)

    return execute(request_for("check", (log, None, None), rules_of(LOW), None, OPTIONS), search).summary


@pytest.fixture
def fits(monkeypatch):
    """The settings of each fit that is scored on test, after a digest of all that it depends on."""
    made, fit = [], arms.fit_scorer

    def counted(data, weights, settings, key):
        made.append((digest(weights, settings, key), settings))
        return fit(data, weights, settings, key)

    monkeypatch.setattr(arms, "fit_scorer", counted)
    return made


def test_the_recipe_is_tuned_and_scored_just_as_rules_are(ratings, fits):
    summary = with_recipe(ratings, rules_of(LOW))
    assert list(summary["test"]) == ["plain", "cleaned", "shuffled", "target_only", "recipe", "popular"]
    assert summary["arms"]["recipe"] == summary["arms"]["cleaned"]
    assert summary["test"]["recipe"] == summary["test"]["cleaned"]
    assert len(fits) == len(dict(fits))


def test_the_alternatives_are_compared_where_no_rule_was_found(ratings):
    summary = with_recipe(ratings, rules_of())
    assert (summary["verdict"], summary["gain_by_kind"]) == ("no_rules", {})
    assert list(summary["interval"]) == ["plain", "target_only", "recipe", "popular"]
    assert summary["interval"]["recipe"]["high"] < 0
    assert summary["best_baseline"]["base"] == max(each["base"] for each in summary["interval"].values())


def test_the_gain_goes_to_the_kind_and_the_rule_that_made_it(ratings):
    summary = ruleagent.check(rules_of(LOW, AGE), ratings, **OPTIONS).summary
    noisy, stale = (summary["gain_by_kind"][kind] for kind in ("noisy", "stale"))
    assert noisy["low"] > 0
    assert noisy["difference"] == pytest.approx(summary["interval"]["plain"]["difference"], rel=0.2)
    assert stale["low"] < 0 < stale["high"]
    assert by_id(summary, "standing") == {"low": "it earns its place", "age": "no clear effect"}
    assert by_id(summary, "worth")["low"]["ndcg_gain"] == pytest.approx(noisy["difference"])
    assert by_id(summary, "kind") == {"low": "noisy", "age": "stale"}
    assert by_id(summary, "by") == {"low": None, "age": "age_days"}
    assert by_id(summary, "curve") == {"low": None, "age": [[0, 1], [20, 0.9]]}


def test_without_the_only_rule_the_plain_arm_is_left(ratings, fits):
    summary = ruleagent.check(rules_of(LOW), ratings, model="ease").summary
    assert summary["gain_by_kind"] == {"noisy": summary["interval"]["plain"]}
    worth = by_id(summary, "worth")["low"]
    assert worth["ndcg_gain"] == pytest.approx(summary["interval"]["plain"]["difference"])
    # Plain, cleaned, a shuffle for each seed, and the recipe unless it came to nothing.
    assert (
        len(fits)
        == 2 + (summary["test"]["recipe"] != summary["test"]["plain"]) + summary["arms"]["shuffled"]["seeds"]
    )


def test_a_parent_is_worth_its_own_weight_and_a_rule_that_never_decides_can_earn_its_place(ratings):
    parent = (
        "{id: all, when: rating <= 2, weight: 0.9, children: [{id: each, when: rating < 3, weight: 0.7}]}"
    )
    second = "{id: again, when: rating <= 2, weight: 0.75}"
    summary = ruleagent.check(rules_of(parent, second), ratings, **OPTIONS).summary
    assert by_id(summary, "rows_decided")["again"] == 0
    assert by_id(summary, "standing") == {
        "all": "it sets no weight",
        "each": "it earns its place",
        "again": "it earns its place",
    }


def test_worth_is_measured_on_the_test_rows(ratings):
    log, test = ratings[:3500], ratings[3500:]
    standings = [
        by_id(ruleagent.check(rules_of(LOW), log, test=held, **OPTIONS).summary, "standing")["low"]
        for held in (test, test.assign(rating=6 - test.rating))
    ]
    assert standings == ["it earns its place", "it does harm"]


def test_a_gradient_model_spends_one_fit_on_each_part_at_light_effort(ratings, fits):
    options = {"model": "mf", "target": TARGET, "effort": "light", "threads": 1}
    summary = ruleagent.check(rules_of(LOW, AGE), ratings, **options).summary
    weighted = [arm for name, arm in summary["arms"].items() if name != "popular"]
    # Each rule is the only one of its kind, so the two share a fit.
    assert len(fits) == sum(arm["seeds"] for arm in weighted) + 2
    for (_, settings), nearest in zip(fits[-2:], ("plain", "cleaned"), strict=True):
        assert settings.model_dump(exclude_none=True).items() <= summary["arms"][nearest].items()
    assert summary["gain_by_kind"]["noisy"]["low"] > 0


def test_train_gives_the_gain_by_kind_but_measures_no_single_rule(ratings):
    summary = ruleagent.train(ratings, rules=rules_of(LOW, AGE), **OPTIONS).summary
    assert list(summary["gain_by_kind"]) == ["noisy", "stale"]
    assert by_id(summary, "worth") == by_id(summary, "standing") == {"low": None, "age": None}


def test_a_part_without_which_training_diverges_is_left_unmeasured(ratings, monkeypatch):
    fit = arms.fit_scorer

    def fragile(data, weights, settings, key):
        if weights.min() == pytest.approx(0.9):
            raise DivergedError("Training diverged.")
        return fit(data, weights, settings, key)

    monkeypatch.setattr(arms, "fit_scorer", fragile)
    summary = ruleagent.check(rules_of(LOW, AGE), ratings, **OPTIONS).summary
    assert list(summary["gain_by_kind"]) == ["stale"]
    assert by_id(summary, "standing") == {"low": None, "age": "no clear effect"}


def test_confidence_follows_noise_and_fit_and_records_no_loss_history(ratings, monkeypatch):
    monkeypatch.setattr("ruleagent.workflow.prepare.loss_history", lambda *_: pytest.fail("It recorded one."))
    old = "{id: old, kind: stale, when: age_days > 15, weight: 0.1}"
    odd = "{id: odd, kind: balance, when: fit < 0.5, weight: 0.9}"
    scores = ruleagent.check(rules_of(LOW, old, odd), ratings, **OPTIONS).scores
    assert ((scores.ra_confidence < 0.5) == (scores.rating <= 2)).all()
    liked = scores[scores.rating > 2].groupby("ra_weight").ra_confidence
    assert max(liked.max()[[0.1 * 0.9, 0.9]]) < min(liked.min()[[0.1, 1]])
