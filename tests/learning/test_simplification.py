import numpy as np
import pytest

from helpers import matcher_of, one_pair_a_row
from ruleagent.learning.candidates import SearchSpace
from ruleagent.learning.factors import Axis, Factor, PairFeatures, Parameters, knots_of, roundest, sum_by_knot
from ruleagent.learning.simplification import isotonic_fit, prune_factors
from ruleagent.learning.writing import as_rules, kind_for, rounded
from ruleagent.rules.judgement import judge
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.signals.terms import Column, Signal

RANDOM = np.random.default_rng(0)
X, COUNT = RANDOM.uniform(0, 100, 900).round(1), 900
MATCHER = matcher_of(
    one_pair_a_row(
        x=X, twin=2 * X, other=RANDOM.random(COUNT), gappy=np.where(X < 30, np.nan, RANDOM.random(COUNT))
    )
)
FEATURES, EVEN = PairFeatures(MATCHER, np.ones(COUNT)), np.full(COUNT, 1 / COUNT)


def axis_on(name, matcher):
    return SearchSpace((), None).axis(Column(name), matcher)


def curve(name, heights):
    axis = axis_on(name, MATCHER)
    return Factor(axis, np.log(heights(np.array(axis.knots))))


def written(*factors):
    return tuple(rounded(as_rules([factor], FEATURES, EVEN)[0]) for factor in factors)


def kept_of(factors, most):
    return prune_factors([Parameters(1, 1, factors)], FEATURES, most)[0].factors


def made_monotone(heights, may_turn=False):
    factor = curve("x", heights)
    return isotonic_fit(
        factor, sum_by_knot(FEATURES.positions(factor.axis), EVEN, len(factor.logs)), may_turn
    )


def distance(rules, factors):
    return np.log(judge(rules, MATCHER).weights / FEATURES.weights(factors)).std()


@pytest.mark.parametrize(
    ("value", "low", "high", "expected"),
    [(28.7, 25, 33, 30), (0.0371, 0.034, 0.039, 0.035), (3, -1, 5, 0), (7, 7, 7, 7)],
)
def test_the_roundest_number(value, low, high, expected):
    assert roundest(value, low, high) == expected


def test_knots_are_round_and_rise():
    knots = knots_of(RANDOM.lognormal(3, 1.5, 5000))
    assert (np.diff(knots) > 0).all()
    assert all(float(f"{knot:.2g}") == knot for knot in knots)


def test_no_knot_of_a_count_is_rounded_to_zero():
    assert knots_of(np.array([1.0] * 300 + list(range(12, 712)), float))[0] == 1


def test_a_smooth_curve_keeps_its_weights_with_five_points_at_most():
    decay = curve("x", lambda x: np.exp(-x / 30))
    [rule] = written(decay)
    assert 2 < len(rule.curve) <= 5
    assert max(factor for _, factor in rule.curve) == 1
    assert distance((rule,), (decay,)) < 0.12


def test_a_step_is_written_as_one():
    jump = Factor(Axis(Column("x"), (0, 39, 41, 100)), np.log([0.2, 0.2, 1, 1]))
    [rule] = written(jump)
    assert (rule.when, rule.weight) == ("x <= 40", 0.2)


def test_a_spike_on_a_few_pairs_does_not_lower_all_the_others():
    spiked = Factor(Axis(Column("x"), (0, 30, 99, 100)), np.log([0.1, 1, 1, 2]))
    [rule] = written(spiked)
    assert (judge((rule,), MATCHER).weights[X > 30] > 0.9).all()


def test_a_wiggle_is_straightened_and_a_hump_is_told_from_it():
    wiggle, small = made_monotone(lambda x: 1 + x / 20 + np.sin(x) / 2)
    assert (np.diff(wiggle.logs) >= 0).all()
    assert small < 0.01 < made_monotone(lambda x: np.exp(-(((x - 50) / 30) ** 2)))[1]


def test_a_curve_may_turn_once_but_no_more():
    turned, _ = made_monotone(lambda x: 2 + np.sin(x / 8), may_turn=True)
    slopes = np.diff(turned.logs)
    assert np.count_nonzero(np.diff(np.sign(slopes[slopes != 0]))) == 1


def test_pruning_lets_one_twin_cover_for_the_other_and_drops_what_does_nothing():
    factors = (
        curve("x", lambda x: np.exp(-x / 80)),
        curve("twin", lambda x: np.exp(-x / 160)),
        curve("other", lambda x: 1 + x / 20),
    )
    kept = kept_of(factors, 8)
    assert len(kept) == 1
    assert np.log(FEATURES.weights(kept) / FEATURES.weights(factors)).std() < 0.06


def test_the_limit_on_rules_keeps_the_strongest():
    weak, strong = curve("other", lambda x: 1 + x), curve("x", lambda x: np.exp(-x / 30))
    assert [factor.axis for factor in kept_of((weak, strong), 1)] == [strong.axis]


def test_missing_values_keep_their_weight_beside_a_curve():
    factors = (curve("gappy", lambda x: 2 + 3 * x),)
    assert distance(written(*kept_of(factors, 8)), factors) < 0.06


def test_a_rule_that_lowers_most_good_pairs_is_not_called_noise():
    [rule] = written(Factor(Axis(parse_condition("x > 80")), np.log([1, 5])))
    assert (rule.when, rule.weight) == ("x <= 80", 0.2)
    kinds = [kind_for(rule, MATCHER, parse_condition(off_target)) for off_target in ("x <= 75", "x <= 10")]
    assert kinds == ["weak", "balance"]


@pytest.mark.parametrize("floor", [None, 0.1])
def test_an_exponential_decay_with_age_is_written_as_a_half_life(floor):
    matcher = matcher_of(one_pair_a_row(time=1_700_000_000 + np.arange(COUNT) * 5760))
    axis = Axis(Signal("age_days"), tuple(np.arange(0.0, 61, 2)))
    decay = Factor(axis, np.log(np.maximum(0.5 ** (np.array(axis.knots) / 10), floor or 0)))
    [rule] = map(rounded, as_rules([decay], PairFeatures(matcher, np.ones(COUNT)), EVEN))
    assert (rule.by, rule.half_life, rule.floor, rule.curve) == ("age_days", 10, floor, None)


def test_a_step_on_a_signal_with_one_odd_value_gets_a_round_threshold():
    values = np.where(np.arange(COUNT) % 2, 0.00010971064, 7.0)
    features = PairFeatures(matcher_of(one_pair_a_row(x=values)), np.ones(COUNT))
    factor = Factor(axis_on("x", features.matcher), np.array([0.0, -1.0]))
    assert as_rules([factor], features, EVEN)[0].when == "x > 0.00011"
