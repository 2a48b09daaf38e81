"""The learner within the limits that a user sets, and on columns that are out of the ordinary."""

import re
import sys

import numpy as np
import pytest

import ruleagent
from helpers import TARGET, prepared_for, random_pairs, rated_log, trials_of
from ruleagent import Rule, RuleSet
from ruleagent.agent.actions import Actions
from ruleagent.agent.loop import run_agent
from ruleagent.agent.memory import ActionMemory
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.learning.learner import Learner
from ruleagent.learning.shadows import shuffle_units
from ruleagent.runs.steps.search import SearchContext

# Without times, the recipe is fitted once and not twice.
LOG = rated_log(60).drop(columns="timestamp")
DISLIKED, RANDOM = LOG.rating < 4, np.random.default_rng(0)
OPTIONS = {"target": TARGET, "split": "random", "effort": "light", "threads": 1}


def searched_rules(log, **options):
    """The rules that the agent finds, without the cost of a verdict."""
    ground = SearchContext.build(prepared_for(log, **OPTIONS, **options))
    run_agent(Actions(ground.profile, BuiltinReasoner(), ground.learner, ActionMemory()))
    return ground.trials.in_force.rules


def test_with_room_for_one_rule_a_column_with_gaps_still_gives_one():
    x = np.where(RANDOM.random(len(LOG)) < 0.3, np.nan, ~DISLIKED + RANDOM.random(len(LOG)))
    [rule] = searched_rules(LOG.assign(x=x), ignore=["rating"], max_rules=1)
    assert "x" in (rule.by or rule.when)


def test_a_whole_number_with_few_values_is_also_read_as_a_code():
    surface = np.where(DISLIKED, 9, RANDOM.choice([code for code in range(20) if code != 9], len(LOG)))
    rules = searched_rules(LOG.assign(surface=surface), ignore=["rating"])
    assert "surface = 9" in [rule.when for rule in rules]


def test_noise_is_called_noise_though_the_targets_column_is_ignored_and_another_is_huge():
    log = LOG.assign(
        source=np.where(DISLIKED, "auto", "click"),
        odd=np.where(RANDOM.random(len(LOG)) < 0.1, sys.float_info.max, RANDOM.random(len(LOG))),
    )
    run = ruleagent.discover(log, ignore="rating", **OPTIONS)
    assert (run.rules.rules[0].when, run.rules.rules[0].kind) == ("source = 'auto'", "noisy")
    assert (run.scores.ra_confidence[DISLIKED] < 0.5).all()


def test_a_given_curve_that_harms_is_retired_and_not_made_up_for():
    backwards = RuleSet(rules=(Rule(id="1", by="rating", curve=((1, 1), (5, 0.2))),))
    run = ruleagent.discover(LOG, rules=backwards, **OPTIONS)
    kept = [trial["change"] for trial in trials_of(run) if trial["kept"]]
    assert kept[0] == "retire a curve on rating"
    assert run.verdict == "helped"


def test_it_says_so_when_given_rules_leave_no_room():
    given = RuleSet(rules=(Rule(id="1", when="rating < 4", weight=0.1, label="Dislikes count less"),))
    notes = ruleagent.discover(LOG, rules=given, max_rules=1, max_actions=1, **OPTIONS).summary["notes"]
    assert sum("leave no room" in note for note in notes) == 1


@pytest.mark.parametrize("seed", [0, 1])
def test_a_learned_rule_gets_no_credit_for_settings_that_suit_the_given_ones(monkeypatch, seed):
    def with_an_idle_rule(learner, in_force, *_, **__):
        idle = Rule(id="2", when="junk < 0.02", weight=0.9)
        return learner.trials.tuned(in_force.with_rules((*in_force.rules, idle)))

    monkeypatch.setattr(Learner, "recipe", with_an_idle_rule)
    given = RuleSet(rules=(Rule(id="1", when="rating < 4", weight=0.02),))
    log = LOG.assign(junk=np.random.default_rng(seed).random(len(LOG)))
    run = ruleagent.discover(log, rules=given, seed=seed, **OPTIONS)
    assert "junk" in str(run.actions)
    assert "junk" not in run.rules.to_yaml()


def test_two_copies_of_one_column_give_one_rule():
    x = ~DISLIKED + RANDOM.random(len(LOG)) * 1.5
    rules = searched_rules(LOG.assign(left=x, right=x), ignore=["rating"])
    assert len([rule for rule in rules if re.search("left|right", f"{rule.by} {rule.when}")]) == 1


def test_a_learner_that_finds_nothing_is_asked_once_for_each_kind_of_idea_and_leaves_no_step(monkeypatch):
    calls = []
    for name in ("recipe", "growth"):
        monkeypatch.setattr(Learner, name, lambda *_, name=name, **__: calls.append(name))
    run = ruleagent.discover(rated_log(60), **OPTIONS)
    assert (run.verdict, [step["action"] for step in run.actions]) == ("no_rules", ["initialisation"])
    # The recipe is asked for alone, with recency, and for the verdict's arm.
    assert calls == ["recipe", "recipe", "growth", "recipe"]


def test_a_signal_that_describes_items_but_for_a_few_pairs_is_shuffled_among_items():
    data = random_pairs(300, 50, 3000)
    of_items, by_chance = data.items % 3 == 0, np.random.default_rng(0).random(len(data)) < 0.01
    assert shuffle_units(of_items ^ by_chance, data) is data.items
    assert len(set(shuffle_units(by_chance, data))) == len(data)
