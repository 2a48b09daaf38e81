"""The arms of a run, and what each part of the rules adds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, rated_log
from pages import quick_check, without_charts, without_recipe, words_of
from ruleagent import RuleSet
from ruleagent.backtest import arms
from ruleagent.core.cache import digest
from ruleagent.core.errors import DivergedError
from ruleagent.models.trainer import loss_history
from ruleagent.runs.steps.execute import execute
from ruleagent.runs.steps.inputs import build_request
from ruleagent.runs.steps.search import measure_given_rules

OPTIONS = {"model": "ease", "target": TARGET, "split": "time", "threads": 1, "effort": "light"}
LOW = "{id: low, when: rating <= 2, weight: 0.1}"
# Time says nothing in this log.
AGE = "{id: age, kind: stale, by: age_days, curve: [[0, 1], [20, 0.9]]}"


def rules_of(*rules):
    return RuleSet.from_yaml(f"format_version: 2\nrules: [{', '.join(rules)}]")


def by_id(summary, key):
    return {rule["id"]: rule[key] for rule in summary["rules"]}


@without_recipe()
def with_recipe(log, rules):
    def search(prepared):
        found = measure_given_rules(prepared)
        return replace(found, rules=rules.rules, recipe=rules_of(LOW).rules)

    return execute(build_request("check", (log, None, None), rules_of(LOW), None, OPTIONS), search).summary


@pytest.fixture
def fits(monkeypatch):
    """The settings of each fit that is scored on test, after a digest of all that it depends on."""
    made, fit = [], arms.fit_and_score

    def counted(data, weights, settings, key, score):
        made.append((digest(*weights, settings, key), settings))
        return fit(data, weights, settings, key, score)

    monkeypatch.setattr(arms, "fit_and_score", counted)
    return made


def test_the_recipe_is_tuned_and_scored_just_as_rules_are(ratings, fits):
    summary = with_recipe(ratings, rules_of(LOW))
    assert list(summary["test"]) == [
        "plain",
        "cleaned",
        "shuffled",
        "target_only",
        "recipe",
        "popular",
        "served",
    ]
    assert summary["arms"]["recipe"] == summary["arms"]["cleaned"]
    assert summary["test"]["recipe"] == summary["test"]["cleaned"]
    assert len(fits) == len(dict(fits))


def test_the_alternatives_are_compared_where_no_rule_was_found(ratings):
    summary = with_recipe(ratings, rules_of())
    assert (summary["verdict"], summary["gain_by_kind"]) == ("no_rules", {})
    assert list(summary["interval"]) == ["plain", "target_only", "recipe", "popular"]
    assert summary["interval"]["recipe"]["high"] < 0
    assert summary["best_baseline"]["base"] == max(margin["base"] for margin in summary["interval"].values())


def test_the_gain_goes_to_the_kind_and_the_rule_that_made_it(ratings):
    summary = quick_check(rules_of(LOW, AGE), ratings, **OPTIONS).summary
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
    summary = ruleagent.check(rules_of(LOW), ratings, model="ease", split="time", effort="light").summary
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
    summary = quick_check(rules_of(parent, second), ratings, **OPTIONS).summary
    assert by_id(summary, "rows_decided")["again"] == 0
    assert by_id(summary, "standing") == {
        "all": "it sets no weight",
        "each": "it earns its place",
        "again": "it earns its place",
    }


@pytest.mark.parametrize("model", ["als", "ease"])
def test_the_windows_add_up_to_the_pooled_figures(ratings, model):
    summary = quick_check(rules_of(LOW), ratings, model=model, target=TARGET, horizon="3d").summary
    windows = summary["windows"]
    assert len(windows) > 1 and [window["end"] for window in windows[:-1]] == [
        window["cutoff"] for window in windows[1:]
    ]
    users = [window["scored_users"] for window in windows]
    for arm, metrics in summary["test"].items():
        pooled = np.average([window["ndcg@20"][arm] for window in windows], weights=users)
        assert pooled == pytest.approx(metrics["ndcg@20"])
    assert all(window["gain"] > 0 for window in windows)
    assert summary["sentence"].startswith("Against the strongest alternative")
    assert "served" not in summary["interval"]


def test_the_test_windows_choose_no_setting_list_or_share():
    ratings = rated_log(users=100)
    options = {"target": TARGET, "horizon": "1d", "threads": 1, "effort": "light"}
    first = ruleagent.check(rules_of(LOW), ratings, **options).summary
    in_test = ratings.timestamp > pd.Timestamp(first["windows"][0]["cutoff"]).timestamp()
    flipped = ratings.assign(rating=ratings.rating.mask(in_test, 6 - ratings.rating))
    second = ruleagent.check(rules_of(LOW), flipped, **options).summary
    assert first["arms"] == second["arms"]
    assert first["test"] != second["test"]


@without_charts()
def test_the_sentence_opens_with_a_split_that_stood_in_for_a_backtest():
    log = rated_log(users=60)
    log["timestamp"] = 1_700_000_000 + log.user_id.astype(int) * 86_400 + log.index
    run = quick_check(rules_of(LOW), log, target=TARGET)
    opening = run.summary["sentence"].partition(". ")[0]
    assert opening.startswith("The log is too short") and opening.endswith("overstate gains")
    assert opening in words_of(run.report(), "verdict")
    assert run.summary["windows"] == []


def test_worth_is_measured_on_the_test_rows(ratings):
    log, test = ratings[:3500], ratings[3500:]
    standings = [
        by_id(quick_check(rules_of(LOW), log, test=held, **OPTIONS).summary, "standing")["low"]
        for held in (test, test.assign(rating=6 - test.rating))
    ]
    assert standings == ["it earns its place", "it does harm"]


def test_a_gradient_model_spends_one_fit_on_each_part_at_light_effort(ratings, fits):
    options = {"model": "mf", "target": TARGET, "effort": "light", "threads": 1, "split": "time"}
    summary = quick_check(rules_of(LOW, AGE), ratings, **options).summary
    weighted = [arm for name, arm in summary["arms"].items() if name not in ("popular", "served")]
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
    fit = arms.fit_and_score

    def fragile(data, weights, settings, key, score):
        if weights[0].min() == pytest.approx(0.9):
            raise DivergedError("Training diverged.")
        return fit(data, weights, settings, key, score)

    monkeypatch.setattr(arms, "fit_and_score", fragile)
    summary = quick_check(rules_of(LOW, AGE), ratings, **OPTIONS).summary
    assert list(summary["gain_by_kind"]) == ["stale"]
    assert by_id(summary, "standing") == {"low": None, "age": "no clear effect"}


def test_confidence_follows_noise_and_fit_and_records_no_loss_history(ratings, monkeypatch):
    monkeypatch.setattr(
        "ruleagent.runs.steps.prepare.loss_history", lambda *_: pytest.fail("It recorded one.")
    )
    old = "{id: old, kind: stale, when: age_days > 15, weight: 0.1}"
    odd = "{id: odd, kind: balance, when: fit < 0.5, weight: 0.9}"
    scores = quick_check(rules_of(LOW, old, odd), ratings, **OPTIONS).scores
    assert ((scores.ra_confidence < 0.5) == (scores.rating <= 2)).all()
    liked = scores[scores.rating > 2].groupby("ra_weight").ra_confidence
    assert max(liked.max()[[0.1 * 0.9, 0.9]]) < min(liked.min()[[0.1, 1]])


def test_the_rows_and_the_report_share_one_loss_history(ratings, monkeypatch):
    recorded = []

    def record(pairs, *rest):
        recorded.append(pairs)
        return loss_history(pairs, *rest)

    monkeypatch.setattr("ruleagent.runs.steps.prepare.loss_history", record)
    quick_check(rules_of("{id: hard, when: loss_mean > p90, weight: 0.5}"), ratings, **OPTIONS)
    assert len(recorded) == len(set(recorded)) > 0
