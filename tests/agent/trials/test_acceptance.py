from helpers import matcher_of, one_pair_a_row
from ruleagent import Rule
from ruleagent.agent.trials.acceptance import ChangeKind, confirming_mark, placebo
from ruleagent.rules.editing import renumbered
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.reviews import NO_REVIEWS


def rule(when, weight, *children):
    return Rule(id="new", when=when, weight=weight, children=children)


def test_the_pass_mark_rises_with_the_number_of_trials():
    few, many = (confirming_mark(ChangeKind.GROWS, trials, 1000).z for trials in (5, 5000))
    assert few == 3
    assert many > 4


def test_a_placebo_shuffles_one_clause_within_its_parent():
    matcher = matcher_of(one_pair_a_row(x=list(range(100))))
    rules = renumbered((rule("x < 50", 0.5, rule("x < 20", 0)),))
    weights = placebo(rules, NO_REVIEWS, parse_condition("x < 20"), 0, matcher)
    assert (weights[50:] == 1).all()
    assert sorted(weights[:50]) == [0] * 20 + [0.5] * 30
    assert weights[:20].any()
