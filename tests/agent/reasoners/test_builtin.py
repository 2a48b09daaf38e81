"""What the built-in reasoner proposes when the influence of each pair is known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from helpers import matcher_of, one_pair_a_row
from ruleagent import RuleSet
from ruleagent.agent.memory import ActionMemory, Effect, Memory, Proposal, RuleMemory, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.trials.cuts import cuts_of
from ruleagent.agent.trials.screening import Screen
from ruleagent.rules.judgement import judge
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import paths

RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(0, 10, (2, 900))
MATCHER = matcher_of(one_pair_a_row(a=A, b=B), RANDOM.random((900, 8)))
PROFILE = Profile(900, 1, 900, None, None, (), 0.3, 8, gradient_model=True)


def tree_of(rules):
    return RuleSet.from_yaml(f"format_version: 2\nrules: {rules}").rules


def proposals(harmful, rules="[]", trials=(), learned=(), profile=PROFILE):
    tree = tree_of(rules)
    influence = MATCHER.mask(parse_condition(harmful)) + np.random.default_rng(1).normal(0, 0.2, 900)
    terms = MATCHER.signals.searchable(())
    screen = Screen(
        MATCHER, judge(tree, MATCHER), terms, lambda term: list(cuts_of(term, MATCHER)), lambda: influence
    )
    learner = SimpleNamespace(propose=lambda _, recipe_only=False: [] if recipe_only else list(learned))
    return BuiltinReasoner().propose(
        profile, Memory(None, RuleMemory(tree, trials=list(trials)), ActionMemory()), screen, learner
    )


def shapes(found):
    return [[(path[-1].id, path[-1].when, path[-1].weight) for path in paths(each.rules)] for each in found]


def test_the_learner_goes_first_once_and_never_under_the_papers_set_up():
    learned = Proposal(tree_of("[{id: '1', when: a <= 3, weight: 0.5}]"), "learned", learned=True)
    assert proposals("loss_mean > p70", learned=[learned]) == [learned]
    refused = [Trial(learned, (), False, "no")]
    assert learned not in proposals("loss_mean > p70", trials=refused, learned=[learned])
    paper = replace(PROFILE, removal_only=True, loss_signals_only=True)
    found = shapes(proposals("loss_mean > p80", learned=[learned], profile=paper))
    assert found[0] == [("1", "loss_mean > p80", 0)]
    assert {shape[0][2] for shape in found} == {0}


def test_learned_rules_are_only_tried_at_weight_0():
    rules = """[{id: '1', when: a <= 1, weight: 0.1}, {id: '2', by: b, curve: [[0, 0.2], [9, 1]]},
      {id: '3', kind: stale, when: a > 8, weight: 0.1}, {id: '4', when: b = 5, weight: 0.5}]"""
    kept = [Trial(Proposal(tree_of(rules), "learned", learned=True), (), True, "yes")]
    found = proposals("a <= 3", rules, kept, profile=replace(PROFILE, gradient_model=False))
    assert [each.change for each in found] == ["remove the pairs with a <= 1", "take the curve on b to 0"]
    assert (found[0].rules[0].weight, found[1].rules[1].curve) == (0, ((0, 0), (9, 1)))


def test_it_finds_a_threshold_on_loss_for_a_gradient_model_alone():
    found = shapes(proposals("loss_mean > p70"))
    assert found[:2] == [[("1", "loss_mean > p70", 0.5)], [("1", "loss_mean > p70", 0.25)]]
    assert proposals("loss_mean > p70", profile=replace(PROFILE, gradient_model=False)) == []


def test_it_finds_a_conjunction_or_narrows_a_rule_to_it():
    both = "loss_mean > p50 and loss_var > p50"
    whens = {shape[0][1] for shape in shapes(proposals(both))}
    assert whens & {both, "loss_var > p50 and loss_mean > p50"}
    rules = "[{id: '1', when: loss_mean > p50, weight: 0.5}]"
    kept = [Trial(Proposal(tree_of(rules), "add"), (), True, "yes")]
    assert [("1", both, 0.35)] in shapes(proposals(both, rules, kept))


def test_a_given_rule_is_first_retired_or_shortened_and_then_reweighted_or_moved():
    given = "[{id: '1', when: a <= 3 and b > 2, weight: 0.5}]"
    first = proposals("a <= 3", given)
    assert shapes(first) == [[], [("1", "b > 2", 0.5)], [("1", "a <= 3", 0.5)]]
    found = shapes(proposals("a <= 3", given, [Trial(each, tree_of(given), False, "no") for each in first]))
    assert [("1", "a <= 3 and b > 2", 0.35)] in found
    assert [("1", "a <= 4 and b > 2", 0.5)] in found


def test_it_merges_rules_that_say_much_the_same():
    rules = "[{id: '1', when: a <= 3, weight: 0.5}, {id: '2', when: a <= 4 and b > 0, weight: 0.5}]"
    assert [("1", "a <= 3 or (a <= 4 and b > 0)", 0.5)] in shapes(proposals("a <= 3", rules))


def test_merged_thresholds_on_one_signal_become_the_broader():
    rules = "[{id: '1', when: a <= 3, weight: 0.2}, {id: '2', when: a <= 4, weight: 0.5}]"
    found = shapes(proposals("a <= 3", rules))
    assert [("1", "a <= 4", 0.2)] in found
    assert " or " not in str(found)


def test_it_does_not_repeat_a_failed_trial():
    first = proposals("loss_mean > p70")[0]
    assert first not in proposals(
        "loss_mean > p70", trials=[Trial(first, (), False, "no", Effect(0, 0.5, 0, 0))]
    )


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
