from dataclasses import replace

import pytest

import ruleagent
from helpers import QUICK, TARGET, blocks, rated_log
from ruleagent.core.resources import Workers
from ruleagent.models import tuning
from ruleagent.models.ease import EASE_SPACE
from ruleagent.models.mf import MF_SPACE
from ruleagent.models.tuning import FULL, LIGHT, effort_for


def test_effort_follows_the_size_of_the_log_unless_it_is_named():
    assert (effort_for(None, 100_000), effort_for(None, 100_001)) == (FULL, LIGHT)
    assert (effort_for("light", 10), effort_for("full", 10**9)) == (LIGHT, FULL)


@pytest.mark.parametrize(
    ("effort", "space", "folds", "runs"),
    [
        (FULL, MF_SPACE, 3, 4),
        (FULL, EASE_SPACE, 3, 3),
        (replace(LIGHT, enough_users=10), MF_SPACE, 6, 2),
        (replace(LIGHT, enough_users=150), MF_SPACE, 6, 3),
        (LIGHT, MF_SPACE, 6, 4),
    ],
    ids=["further seeds", "no seed", "one of each half", "until enough", "never enough"],
)
def test_a_costly_model_is_judged_on_no_more_runs_than_tell_something(effort, space, folds, runs):
    assert effort.runs_on([blocks()] * folds, space) == runs


def test_light_tuning_trains_only_two_settings_to_the_end(monkeypatch):
    lengths, validate = [], tuning.validate

    def counted(holdouts, weights, settings, *rest, **options):
        lengths.append(settings.epochs)
        return validate(holdouts, weights, settings, *rest, **options)

    monkeypatch.setattr(tuning, "validate", counted)
    holdout = blocks()
    weightings = [[(holdout.train.users < users).astype(float)] for users in (4, 8, 16, 32, 60)]
    assert tuning.tune([holdout], weightings, MF_SPACE, 0, Workers(2), LIGHT).weighting == 4
    assert set(lengths) == {60, 360}
    assert lengths.count(360) == 2


def test_a_light_search_finds_the_rule_whatever_the_threads(monkeypatch):
    ratings = rated_log(users=100).drop(columns="timestamp")
    monkeypatch.setattr(tuning, "LIGHT", replace(LIGHT, trial_users=20))
    one, two = (
        ruleagent.discover(ratings, target=TARGET, effort="light", threads=n, **QUICK) for n in (1, 2)
    )
    assert (one.verdict, one.summary["effort"]) == ("helped", "light")
    assert one.actions == two.actions
    assert one.summary["test"] == two.summary["test"]
    weights = one.scores["ra_weight"]
    assert weights[ratings.rating < 4].mean() < 0.2 * weights[ratings.rating >= 4].mean()


def test_a_lone_arm_with_one_seed_has_a_finite_summary():
    summary = ruleagent.train(rated_log(users=40), effort="light").summary
    assert summary["arms"]["plain"]["seeds"] == 1
    base = pytest.approx(summary["test"]["plain"]["ndcg@20"])
    assert summary["interval"]["plain"] == {"difference": 0, "low": 0, "high": 0, "base": base}
