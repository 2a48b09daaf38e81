"""What a change must show, and on which folds."""

from dataclasses import replace

import numpy as np
import pytest

from helpers import TARGET, prepared_for
from ruleagent import Rule
from ruleagent.backtest.gate import ChangeKind, Effect, gate, is_hopeless, kind_of, pass_mark
from ruleagent.backtest.trials import Weighting
from ruleagent.core.resources import Workers
from ruleagent.learning.learner import Learner
from ruleagent.models.base import changed
from ruleagent.models.ease import EaseSettings
from ruleagent.rules.editing import renumbered
from ruleagent.runs.steps.search import SearchContext

LEARNED, ADJUSTMENT, NEW_RULE, SIMPLIFICATION = ChangeKind


def effect(z, gain=0.02, ndcg_z=0):
    return Effect(gain, z, ndcg_z / 1000, ndcg_z, 1000)


def tree(*conditions, weight=0.1):
    return renumbered(tuple(Rule(id="new", when=when, weight=weight) for when in conditions))


@pytest.mark.parametrize(
    ("z", "passing"),
    [
        (0, {SIMPLIFICATION}),
        (1.4, {SIMPLIFICATION, LEARNED}),
        (1.9, {SIMPLIFICATION, LEARNED, ADJUSTMENT}),
        (2.1, set(ChangeKind)),
    ],
)
def test_the_freer_the_choice_of_a_change_the_more_it_must_show(z, passing):
    assert {kind for kind in ChangeKind if gate(kind, 1, effect(z)) is None} == passing


def test_only_the_mark_for_a_new_rule_rises_with_the_tries():
    assert gate(NEW_RULE, 5, effect(3)) is None
    assert "short of 4.2" in gate(NEW_RULE, 100, effect(3))
    assert pass_mark(NEW_RULE, 5, 10) > pass_mark(NEW_RULE, 5, 1000)
    for kind in (LEARNED, ADJUSTMENT, SIMPLIFICATION):
        assert pass_mark(kind, 100, 1000) == pass_mark(kind, 1, 1000)


@pytest.mark.parametrize("kind", [LEARNED, ADJUSTMENT, NEW_RULE])
def test_a_sure_but_tiny_gain_is_not_worth_a_change(kind):
    assert "that a change must earn" in gate(kind, 1, effect(9, gain=0.0001))


@pytest.mark.parametrize("kind", ChangeKind)
def test_a_clear_fall_in_ndcg_vetoes_any_change_and_a_slight_one_none(kind):
    assert gate(kind, 1, effect(9, ndcg_z=-4)) == "NDCG@20 fell by 0.0040"
    assert gate(kind, 1, effect(9, ndcg_z=-0.5)) is None


@pytest.mark.parametrize(
    ("z", "gain", "passes"),
    [(-0.3, -0.004, True), (-9, -0.0001, True), (-3, -0.005, False), (-0.3, -0.05, False)],
    ids=["in doubt", "sure but tiny", "sure", "in doubt but large"],
)
def test_a_simplification_may_lose_only_what_cannot_be_measured(z, gain, passes):
    assert (gate(SIMPLIFICATION, 1, effect(z, gain)) is None) is passes


@pytest.mark.parametrize(
    ("proposed", "kind"),
    [
        (tree("a < 1 and b < 1"), SIMPLIFICATION),
        (tree("a < 1", "c < 1"), SIMPLIFICATION),
        (tree("d < 1"), NEW_RULE),
        (tree("a < 1 and b < 1", "c < 1", weight=0.5), NEW_RULE),
    ],
)
def test_a_change_simplifies_if_it_is_shorter_and_brings_in_no_signal(proposed, kind):
    assert kind_of(proposed, tree("a < 1 and b < 1", "c < 1")) is kind


@pytest.mark.parametrize("kind", ChangeKind)
def test_a_change_that_is_given_up_early_is_refused(kind):
    barely = effect(-2.01, gain=-0.0051)
    assert is_hopeless(barely) and gate(kind, 1, barely)
    assert not is_hopeless(effect(-1.9, gain=-0.2)) and not is_hopeless(effect(-9, gain=-0.001))


def test_a_model_that_trains_from_scratch_spends_one_fit_on_a_change_that_clearly_harms(ratings, monkeypatch):
    trials = SearchContext.build(prepared_for(ratings, target=TARGET, model="ease")).trials
    assert trials.metrics
    fits, fit = [], EaseSettings.fit
    monkeypatch.setattr(EaseSettings, "fit", lambda *given: fits.append(1) or fit(*given))
    assert trials.judge(Weighting(tree("rating >= 4")), ADJUSTMENT, 1)[1] and len(fits) == 1
    assert not trials.judge(Weighting(tree("rating < 4")), ADJUSTMENT, 1)[1] and len(fits) == 1 + 4


@pytest.fixture(scope="module")
def ground(ratings):
    return SearchContext.build(prepared_for(ratings, target=TARGET, effort="light"))


def with_few_users_in(parity, ground):
    folds = [
        replace(fold, holdout=fold.holdout.sample_users(2, 0)) if number % 2 == parity else fold
        for number, fold in enumerate(ground.trials.folds)
    ]
    # Workers of its own, as the others remember what was learned.
    return replace(ground.plain, workers=Workers(1)).trials_on(folds)


@pytest.mark.parametrize("parity", [0, 1])
def test_a_folds_hits_have_no_say_in_the_numbers_that_it_gets(ground, parity):
    start = Weighting(als=changed(ground.trials.plain_als, confidence=10))
    only_the_target = replace(ground.learner.scope, terms=())
    whole, thinned = (
        Learner(trials, only_the_target).recipe(start, 8, decay=False)
        for trials in (ground.trials, with_few_users_in(parity, ground))
    )
    assert whole.for_fold(parity).rules[0].when == "rating < 4"
    assert whole.for_fold(parity) == thinned.for_fold(parity)
    assert whole.for_fold(parity + 1) != thinned.for_fold(parity + 1)


@pytest.mark.parametrize("parity", [0, 1])
def test_a_fold_is_judged_under_the_numbers_of_the_other_half(ground, parity):
    trials = with_few_users_in(1 - parity, ground)
    helps, harms = Weighting(tree("rating < 4")), Weighting(tree("rating >= 4"))

    def gain(fitted_here, fitted_elsewhere):
        halves = tuple(np.roll([fitted_here, fitted_elsewhere], parity))
        return trials.effect(replace(fitted_here, halves=halves), Weighting()).log_rank_gain

    assert gain(harms, helps) > 0 > gain(helps, harms)
