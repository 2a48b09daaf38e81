import numpy as np
import pytest
from scipy.stats import ttest_1samp

from ruleagent.backtest.verdict import Margin, Verdict, decide_verdict, strongest_arm, verdict_sentence


@pytest.mark.parametrize(
    ("plain", "shuffled", "verdict", "words"),
    [
        ((0.01, 0.03), (0.01, 0.03), "helped", "helped: test NDCG@20 went from 0.2000 to 0.2200, +10.0%"),
        ((0.01, 0.03), (-0.01, 0.03), "inconclusive", "margin over shuffled weights"),
        ((-0.01, 0.03), (0.01, 0.03), "inconclusive", "could be chance"),
        ((-0.03, -0.01), (0.01, 0.03), "hurt", "hurt"),
    ],
)
def test_verdicts(plain, shuffled, verdict, words):
    margins = {
        name: Margin(sum(ends) / 2, *ends, 0.2) for name, ends in (("plain", plain), ("shuffled", shuffled))
    }
    assert decide_verdict(margins, has_rules=True) == verdict
    assert words in verdict_sentence(decide_verdict(margins, has_rules=True), margins, searched=True)
    assert decide_verdict(margins, has_rules=False) == "no_rules"


def margins_over(cleaned, spread=0.01, **others):
    return {
        name: Margin(cleaned - base, cleaned - base - spread, cleaned - base + spread, base)
        for name, base in others.items()
    }


@pytest.mark.parametrize(
    ("others", "best", "ending"),
    [
        ({"recipe": 0.25, "target_only": 0.22}, "recipe", "recipe of weights, the margin is +20.0% (95% in"),
        ({"recipe": 0.25, "current": 0.4}, "current", "your current rules, the margin is -25.0% (95% in"),
        ({"popular": 0.1}, "plain", "did better than the model with no weights. The weights helped"),
        ({"popular": 0.4}, "popular", "A most-popular list beats the model, 0.4000 to 0.3000."),
        ({"popular": 0.305}, "popular", "0.3050 to 0.3000, though that could be chance."),
        ({"popular": 0.4, "recipe": 0.5}, "recipe", "+55.0%). A most-popular list beats the model"),
        ({"popular": 0.35, "buy_again": 0.4}, "buy_again", "A buy-again list beats the model, 0.4000 to"),
    ],
)
def test_the_strongest_alternative_is_named_and_does_not_change_the_verdict(others, best, ending):
    margins = margins_over(0.3, plain=0.2, shuffled=0.2, **others)
    assert (decide_verdict(margins, has_rules=True), strongest_arm(margins)) == ("helped", best)
    assert ending in verdict_sentence(Verdict.HELPED, margins, searched=True)


def test_a_search_that_found_nothing_still_names_what_does_better():
    text = verdict_sentence(Verdict.NO_RULES, margins_over(0.2, plain=0.2, popular=0.25), True, trending=True)
    assert text == (
        "Against the strongest alternative, a trending list, the margin is -20.0% (95% interval -24.0% to "
        "-16.0%). No rule earned its place, so all pairs count alike. Test NDCG@20 is 0.2000. "
        "A trending list beats the model, 0.2500 to 0.2000."
    )


@pytest.mark.parametrize(("own_seeds", "other_seeds"), [(1, 1), (4, 1), (3, 3)])
def test_where_seeds_show_no_spread_the_interval_is_students_over_users(own_seeds, other_seeds):
    own, other = np.random.default_rng(0).random((2, 50))
    margin = Margin.between(np.tile(own, (own_seeds, 1)), np.tile(other, (other_seeds, 1)))
    assert (margin.low, margin.high) == pytest.approx(
        tuple(ttest_1samp(own - other, 0).confidence_interval())
    )


def test_a_user_in_several_windows_counts_once():
    own = np.random.default_rng(100).random((1, 50))
    once = Margin.between(own, 0 * own)
    thrice = Margin.between(
        np.tile(own, 3), np.zeros((1, 150)), np.tile(np.arange(50), 3), np.arange(150) // 50
    )
    assert (thrice.low, thrice.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize(("gains", "is_clear"), [((0.2, 0.3), True), ((-0.1, 0.6), False)])
def test_two_windows_show_a_clear_gain_only_if_they_roughly_agree(gains, is_clear):
    own = np.repeat(gains, 500) + np.random.default_rng(100).normal(0, 0.1, (1, 1000))
    assert (Margin.between(own, 0 * own, np.arange(1000), np.arange(1000) // 500).low > 0) == is_clear


@pytest.mark.parametrize(
    ("windows", "spread", "least"),
    [(2, 0, 0.93), (2, 0.1, 0.87), (2, 0.5, 0.75), (4, 0.2, 0.89), (15, 0.2, 0.92)],
)
def test_coverage_where_windows_differ_and_users_recur(windows, spread, least):
    random, covered, window = np.random.default_rng(100), [], np.arange(100 * windows) // 100
    for _ in range(600):
        users = np.concatenate([random.choice(200, 100, replace=False) for _ in range(windows)])
        own = random.normal(0, 0.6, 200)[users] + random.normal(0, spread, windows)[window]
        margin = Margin.between(own + random.normal(0, 0.8, (1, len(own))), np.zeros((1, 1)), users, window)
        covered.append(margin.low < 0 < margin.high)
    assert least < np.mean(covered) < 0.985


def test_against_a_list_the_models_own_seeds_still_widen_the_interval():
    own, listed = np.random.default_rng(0).random((2, 1, 50))
    steady, unsteady = (Margin.between(own + np.c_[[-shift, shift]], listed) for shift in (0, 0.1))
    assert unsteady.difference == pytest.approx(steady.difference)
    assert unsteady.low < steady.low < steady.high < unsteady.high
