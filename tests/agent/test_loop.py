"""The loop, on the default path and driven by scripted reasoners."""

import re
from itertools import pairwise

import numpy as np
import pytest

from helpers import TARGET, rated_log
from ruleagent import Rule
from ruleagent.agent.memory import Action, Plan, Proposal, View
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.rules.editing import renumbered
from ruleagent.rules.schema import conditions_in
from searches import actions_of, search, trials_by_change


def rule(when, weight, *children):
    return Rule(id="new", when=when, weight=weight, children=children)


class Scripted(BuiltinReasoner):
    """Proposes one list of trees at each reflection, and then nothing."""

    def __init__(self, *rounds):
        self.rounds = list(rounds)
        self.samples = []

    def propose(self, profile, memory, learner):
        self.samples.append(memory.confidence.sample(0))
        trees = self.rounds.pop(0) if self.rounds else {}
        return [Proposal(renumbered(tuple(tree)), name) for name, tree in trees.items()]


def search_with(reasoner, frame, **options):
    return search(frame, reasoner=reasoner, target=TARGET, split="random", model="mf", **options)


@pytest.fixture(scope="module")
def scripted(ratings):
    frame = ratings.assign(decoy=np.random.default_rng(0).random(len(ratings)), secret=ratings.rating)
    reasoner = Scripted(
        {
            "drops most": [rule("rating <= 4", 0)],
            "unknown": [rule("mood < 3", 0.5)],
            "ignored": [rule("secret < 3", 0.1)],
            "too many": [rule(f"rating = {value}", 0.5) for value in range(9)],
            "backwards": [rule("rating >= 4", 0.1)],
            "mild": [rule("rating <= 2", 0.7)],
        },
        {"decoy child": [rule("rating <= 2", 0.7, rule("decoy < 0.01", 0.5))]},
        {"stronger": [rule("rating <= 2", 0.05)]},
    )
    return reasoner, search_with(reasoner, frame, ignore=["secret"])


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("drops most", "the limit is 30%"),
        ("unknown", "no column 'mood'"),
        ("ignored", "ignored column 'secret'"),
        ("too many", "the limit is 8"),
        ("backwards", "NDCG@20 fell"),
        ("decoy child", "short of"),
    ],
)
def test_bad_proposals_are_refused_and_remembered(scripted, change, why):
    trial = trials_by_change(actions_of(scripted[1]))[change]
    assert not trial["kept"]
    assert why in trial["why"]


def test_changes_that_pay_are_kept(scripted):
    found = scripted[1]
    trials = trials_by_change(actions_of(found))
    assert [name for name, trial in trials.items() if trial["kept"]] == ["mild", "stronger"]
    assert [(kept.when, kept.weight, kept.children) for kept in found.rules] == [("rating <= 2", 0.05, ())]


def test_it_starts_from_the_papers_rule_and_stops_after_five_rounds_that_keep_nothing(scripted):
    actions = actions_of(scripted[1])
    assert actions[0]["action"] == "initialisation"
    assert next(iter(trials_by_change(actions))) == "add loss_mean > p95 at weight 0"
    last_kept = max(step["step"] for step in actions if step["outcome"].startswith("Kept"))
    after = [step["action"] for step in actions[last_kept + 1 :]]
    assert after == ["confidence_reflection", *["rule_reflection"] * 5]
    assert scripted[1].stopped_by == "no_improvement"


def test_every_step_has_three_views_and_all_four_actions_occur(scripted):
    steps = actions_of(scripted[1])[1:]
    assert {step["action"] for step in steps} == set(Action) - {Action.INITIALISATION}
    assert all(list(step["views"]) == ["confidence", "rules", "history"] for step in steps)


def test_confidence_memory_follows_the_rules_in_force(scripted):
    first, *_, last = scripted[0].samples
    assert len(last) == 1000
    assert min(entry.confidence for entry in first) >= 0.5
    assert {(entry.confidence < 0.5, entry.reason.startswith("Rule 1")) for entry in last} == {
        (True, True),
        (False, False),
    }


def test_any_order_of_actions_is_safe_and_the_action_budget_holds():
    class Erratic(Scripted):
        def plan(self, profile, memory):
            order = [
                "evaluation",
                "training",
                "training",
                "confidence_reflection",
                "rule_reflection",
                "evaluation",
            ]
            view = View(Action(order[len(memory.actions.steps) - 1]), "scripted")
            return Plan(view, view, view, view)

    erratic = Erratic({"never trained": [rule("rating <= 2", 0.1)]})
    found = search_with(erratic, rated_log(130), max_actions=6)
    assert (found.stopped_by, len(found.steps), found.rules) == ("action_budget", 7, ())


def test_the_time_budget_stops_the_search():
    assert search(rated_log(130), split="random", max_seconds=1e-6).stopped_by == "time_budget"


@pytest.fixture(scope="module")
def by_default(ratings):
    """Its times are dealt at random."""
    return search(ratings, target=TARGET)


def test_on_the_default_path_all_four_actions_occur_until_nothing_is_left(by_default):
    assert {step.action for step in by_default.steps} == set(Action)
    assert by_default.stopped_by == "nothing_left"
    assert "window(s)" in by_default.steps[0].outcome.text


def test_every_step_of_the_default_path_records_work(by_default):
    steps = actions_of(by_default)
    for before, step in pairwise(steps):
        if step["action"] == "rule_reflection":
            assert step["outcome"].startswith("Proposed to ") or step["trials"]
        elif step["action"] == "training":
            assert before["outcome"].startswith("Proposed to ")
            assert re.match(r"Trained warm .* \d+ window.* for [1-9]\d* proposal", step["outcome"])
        elif step["action"] == "evaluation":
            assert before["action"] == "training"
            assert step["trials"] and all(trial["confirmed"] for trial in step["trials"])
        else:
            assert before["outcome"].startswith("Kept") and step["outcome"].startswith("Scored")


def test_times_that_are_dealt_at_random_give_no_rule_on_time(by_default):
    used = " ".join(map(str, conditions_in(by_default.rules)))
    assert "rating" in used
    assert not re.search("_days|recent|later_pairs|gap_", used)
