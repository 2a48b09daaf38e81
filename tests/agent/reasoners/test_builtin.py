"""What the built-in reasoner proposes, and in which order, when the test decides what is kept."""

from dataclasses import replace

import pytest

from helpers import TARGET, prepared_for, rated_log
from ruleagent import RuleSet
from ruleagent.agent.memory import ActionMemory, Memory, RuleMemory, Trial
from ruleagent.agent.reasoners.builtin import BuiltinReasoner, RecipeReasoner
from ruleagent.backtest.gate import ChangeKind
from ruleagent.backtest.trials import Weighting
from ruleagent.rules.editing import OUTRANKED
from ruleagent.rules.reviews import Review, Reviews
from ruleagent.runs.steps.search import SearchContext


@pytest.fixture(scope="module")
def ground():
    log = rated_log(130)
    return SearchContext.build(
        prepared_for(log.assign(a=log.index % 10), target=TARGET, effort="light", threads=1)
    )


def rounds(ground, rules="[]", reasoner=BuiltinReasoner, outranked=(), **profile):
    """Every proposal is refused, but for those that once lose their turn."""
    tree, reasoner = RuleSet.from_yaml(f"format_version: 3\nrules: {rules}").rules, reasoner()
    ground.trials.start_from(Weighting(tree))
    memory = Memory(None, RuleMemory(tree), ActionMemory())
    while proposals := reasoner.propose(replace(ground.profile, **profile), memory, ground.learner):
        yield proposals
        waits = () if memory.rules.trials else outranked
        memory.rules.trials += [
            Trial(proposal, tree, OUTRANKED if proposal.change in waits else "no") for proposal in proposals
        ]


def changes(found):
    return [proposal.change for proposals in found for proposal in proposals]


def test_the_recipe_goes_first_and_when_it_is_refused_the_gradient_has_its_turn(ground):
    [recipe], *_ = found = list(rounds(ground))
    assert recipe.change.startswith("add the recipe: rating < 4")
    assert recipe.kind is ChangeKind.LEARNED
    assert any(text.startswith("add further rules") and "rating" in text for text in changes(found))
    assert len(set(changes(found))) == len(changes(found))


def test_signals_on_time_that_have_not_beaten_their_shadows_must_show_as_much_as_any_idea(ground):
    [recipe], [recency], *_ = rounds(ground)
    assert "age_days" not in recipe.change
    assert (recency.change.partition(":")[0], recency.kind) == ("add recency", ChangeKind.NEW_RULE)


def test_reviews_that_are_kept_after_the_recipe_stay_in_the_recency_proposal(ground):
    found = rounds(ground)
    next(found)
    reviews = Reviews((Review("0000", "i1", 0.0, "It looks like noise.", "tiny"),))
    ground.trials.start_from(Weighting(reviews=reviews))
    [recency] = next(found)
    assert recency.change.startswith("add recency")
    assert recency.weighting.reviews is reviews


def test_the_recipe_reasoner_proposes_nothing_else(ground):
    [change] = changes(rounds(ground, reasoner=RecipeReasoner))
    assert change.startswith("add the recipe")


def test_a_given_rule_is_first_retired_or_shortened_and_what_only_lost_its_turn_comes_again(ground):
    when = "a <= 3 and rating < 4"
    found = rounds(
        ground, f"[{{id: '1', when: {when}, weight: 0.5}}]", outranked=[f"shorten {when} to a <= 3"]
    )
    first, second = next(found), next(found)
    assert [[rule.when for rule in proposal.rules] for proposal in first] == [[], ["rating < 4"], ["a <= 3"]]
    assert {proposal.kind for proposal in first} == {ChangeKind.SIMPLIFICATION}
    assert changes([second]) == [first[2].change]


def test_where_one_of_two_rules_that_say_the_same_is_retired_the_other_covers_for_it(ground):
    twins = "[{id: '1', when: rating < 4, weight: 0.5}, {id: '2', when: rating <= 2, weight: 0.4}]"
    left = [[(rule.when, rule.weight) for rule in proposal.rules] for proposal in next(rounds(ground, twins))]
    assert left == [[("rating <= 2", 0.2)], [("rating < 4", 0.2)]]


def test_only_noise_that_is_nearly_removed_is_tried_at_weight_0(ground):
    rules = """[{id: '1', when: a <= 1, weight: 0.1}, {id: '2', by: rating, curve: [[1, 0.2], [5, 1]]},
      {id: '3', kind: stale, when: a > 8, weight: 0.1}, {id: '4', when: a = 5, weight: 0.5}]"""
    # With no room for more rules, the learner is not run.
    *_, last = rounds(ground, rules, max_rules=0)
    assert changes([last]) == ["remove the pairs with a <= 1", "take a curve on rating down to 0"]
    assert (last[0].rules[0].weight, last[1].rules[1].curve) == (0, ((1, 0), (5, 1)))


@pytest.mark.parametrize("trains_als", [True, False])
def test_only_another_model_than_als_has_spare_rules_and_other_strengths_tried(ground, trains_als):
    given = "[{id: '1', when: a <= 3, weight: 0.5}]"
    found = changes(rounds(ground, given, RecipeReasoner, trains_als=trains_als))
    extra = {"add rating < 4", "weaken a <= 3", "strengthen a <= 3"}
    assert extra & set(found) == (set() if trains_als else extra)
