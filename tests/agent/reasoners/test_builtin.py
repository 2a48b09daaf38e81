"""What the search proposes when the influence of each pair is known."""

import numpy as np

from helpers import matcher_of, one_pair_a_row
from ruleagent import RuleSet
from ruleagent.agent.memory import Effect, Memory, RuleMemory, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.trials.cuts import cuts_of
from ruleagent.agent.trials.screening import Screen
from ruleagent.rules.judgement import judge
from ruleagent.rules.schema import paths
from ruleagent.signals.terms import Column

RANDOM = np.random.default_rng(0)
A, B, KIND = RANDOM.integers(0, 10, 900), RANDOM.integers(0, 10, 900), RANDOM.choice(list("xyz"), 900)
MATCHER = matcher_of(one_pair_a_row(a=A, b=B, kind=KIND))
PROFILE = Profile(900, 1, 900, None, None, (), 0.3, 8)


def proposals(harmful, rules="[]", trials=()):
    tree = RuleSet.from_yaml(f"rules: {rules}").rules
    cuts = [each for name in ("a", "b", "kind") for each in cuts_of(Column(name), MATCHER)]
    screen = Screen(
        MATCHER, judge(tree, MATCHER), cuts, harmful + np.random.default_rng(1).normal(0, 0.2, 900)
    )
    return BuiltinReasoner().propose(
        PROFILE, Memory(None, RuleMemory(tree, trials=list(trials)), None), screen
    )


def shapes(found):
    return [[(path[-1].id, path[-1].when, path[-1].weight) for path in paths(each.rules)] for each in found]


def test_it_finds_the_threshold_or_category_and_tries_several_weights():
    assert shapes(proposals(A <= 3))[:2] == [[("1", "a <= 3", 0.5)], [("1", "a <= 3", 0.25)]]
    assert shapes(proposals(KIND == "y"))[0] == [("1", "kind = 'y'", 0.5)]


def test_it_finds_a_conjunction():
    whens = {shape[0][1] for shape in shapes(proposals((A <= 3) & (B > 5)))}
    assert whens & {"a <= 3 and b > 5", "b > 5 and a <= 3"}


def test_it_refines_reweights_moves_and_retires():
    found = shapes(proposals((A <= 3) & (B > 5), "[{id: '1', when: a <= 3, weight: 0.5}]"))
    assert [("1", "a <= 3", 0.5), ("1.1", "b > 5", 0.15)] in found
    assert [("1", "a <= 3 and b > 5", 0.35)] in found
    assert [("1", "a <= 3", 0.35)] in found
    assert [("1", "a <= 4", 0.5)] in found
    assert [] in found


def test_a_second_cause_also_acts_within_the_first():
    found = shapes(proposals(B > 5, "[{id: '1', when: a <= 3, weight: 0.5}]"))
    assert [("1", "a <= 3", 0.5), ("1.1", "b > 5", 0.25), ("2", "b > 5", 0.5)] in found


def test_a_broader_threshold_adopts_the_stricter_one():
    found = shapes(proposals(A <= 5, "[{id: '1', when: a <= 1, weight: 0.1}]"))
    assert [("1", "a <= 5", 0.5), ("1.1", "a <= 1", 0.1)] in found


def test_it_merges_rules_that_say_much_the_same():
    rules = "[{id: '1', when: a <= 3, weight: 0.5}, {id: '2', when: a <= 4 and b > 0, weight: 0.5}]"
    assert [("1", "a <= 3 or (a <= 4 and b > 0)", 0.5)] in shapes(proposals(A <= 3, rules))


def test_merged_thresholds_on_one_signal_become_the_broader():
    rules = "[{id: '1', when: a <= 3, weight: 0.2}, {id: '2', when: a <= 4, weight: 0.5}]"
    found = shapes(proposals(A <= 3, rules))
    assert [("1", "a <= 4", 0.2)] in found
    assert " or " not in str(found)


def test_it_does_not_repeat_a_failed_trial():
    first = proposals(A <= 3)[0]
    assert first not in proposals(A <= 3, trials=[Trial(first, (), False, "no", Effect(0, 0.5, 0, 0))])


def test_the_binned_sums_agree_with_the_conditions_they_stand_for():
    log = {
        "user": RANDOM.integers(0, 40, 500),
        "item": RANDOM.integers(0, 30, 500),
        "time": RANDOM.integers(0, 5000, 500),
        "dwell": np.where(RANDOM.random(500) < 0.1, np.nan, RANDOM.exponential(9, 500)),
        "event": RANDOM.choice(["view", "buy", None], 500),
        "flag": RANDOM.random(500) < 0.3,
    }
    count = len(matcher_of(log).signals)
    matcher = matcher_of(log, RANDOM.random((count, 8)))
    checked = 0
    for term in matcher.signals.searchable(()):
        for cuts in cuts_of(term, matcher):
            for condition, total in zip(cuts.conditions, cuts.sums(np.arange(count)), strict=True):
                assert total == matcher.mask(condition).sum(), condition
                checked += 1
    assert checked > 500
