"""A language model under the paper's preset, driven through the real client by a scripted server."""

from types import SimpleNamespace

import pytest

import ruleagent
from chat_server import ChatServer, choosing, pairs_in, prompt_of, rules, says
from helpers import TARGET, rated_log
from ruleagent import Rule
from ruleagent.agent.memory import Proposal, Trial
from ruleagent.agent.reasoners.llm.paper import trial_lines
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.backtest.gate import Effect
from ruleagent.core.cache import ResultCache
from ruleagent.rules.editing import OUTRANKED
from searches import actions_of, search, sharing_trainings, trials_by_change

LOG = rated_log(users=130, pushed=True)
CODE = "__import__('pathlib').Path('{}').touch()"
GIVEN = ruleagent.RuleSet(rules=(Rule(id="1", when="loss_mean > p80", weight=0.0, label="Old words"),))
TRAININGS = ResultCache()


def options_for(server, folder):
    model = {"llm": "tiny", "base_url": server.url, "llm_cache": folder}
    return model | {"preset": "paper", "target": TARGET, "effort": "light", "threads": 1}


def search_with(server, folder, **options):
    return search(LOG, cache=TRAININGS, **options_for(server, folder), **options)


def fates(found):
    return trials_by_change(actions_of(found))


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    with ChatServer() as server:
        server.script["plan"] = choosing("training", "confidence_reflection", "rule_reflection")
        server.script["rules"] = [
            rules(
                "rating <= 1",
                CODE.format(folder / "pwned"),
                "loss_last > p10",
                "loss_last > p90",
                {"id": "9", "when": "loss_last > p96"},
            ),
            rules(*({"when": f"loss_{name} > p98", "parent": "High loss"} for name in ("last", "early"))),
        ]
        yield SimpleNamespace(server=server, folder=folder, found=search_with(server, folder, max_actions=16))


def test_planning_records_the_models_three_views_and_its_reason(scenario):
    step = actions_of(scenario.found)[1]
    assert [view["reason"] for view in step["views"].values()] == [
        f"The {view} view." for view in ("confidence", "rules", "history")
    ]
    assert (step["action"], step["reason"]) == ("training", "The decision view.")
    assert not scenario.server.asked("tools")


def test_only_removal_by_loss_is_tried_and_the_next_prompt_says_why(scenario):
    first, second, *_ = map(prompt_of, scenario.server.asked("rules"))
    for refusal in (
        "rating <= 1: refused, as A rule cannot use rating here: only loss signals may be used",
        "there is no signal '__import__'",
        "add loss_last > p10 at weight 0: refused, as it removes 90% of the pairs, and the limit is 30%",
        "No rule in force has the id '9'",
    ):
        assert refusal not in first
        assert refusal in second
    assert "rating" not in first
    assert "loss_mean: pair's mean loss" in first
    assert fates(scenario.found)["add loss_last > p90 at weight 0"]["tried"]
    assert not (scenario.folder / "pwned").exists()


def test_a_hierarchy_is_tried_whole_and_each_change_alone(scenario):
    changes = [f"add loss_{name} > p98 at weight 0" for name in ("last", "early")]
    proposed = {
        own.proposal.change: own.proposal for step in scenario.found.steps for own in step.outcome.trials
    }
    assert set(changes) <= set(proposed)
    heading = proposed["; ".join(changes)].rules[-1]
    assert (heading.label, [rule.kind for rule in heading.children]) == ("High loss", ["noisy"] * 2)
    assert [rule.id for rule in heading.children] == [f"{heading.id}.1", f"{heading.id}.2"]


def test_30_pairs_are_reviewed_and_rolled_back_when_that_does_not_pay(scenario):
    assert sorted(len(pairs_in(request)) for request in scenario.server.asked("review")[:2]) == [14, 16]
    assert any(change.startswith("apply 30 reviews") for change in fates(scenario.found))
    assert not scenario.found.reviews


def test_every_prompt_and_its_reply_fit_a_4k_context(scenario):
    for request in scenario.server.requests:
        sent = sum(count_tokens(message["content"]) for message in request["messages"])
        assert sent + request["max_tokens"] <= 4096


def test_new_labels_for_the_same_rules_are_kept_and_a_larger_context_shows_more(scenario, server, tmp_path):
    reply = rules({"id": "1", "when": "loss_mean > p80"})
    server.script |= {"plan": choosing("training", "rule_reflection"), "rules": reply}
    found = search_with(server, tmp_path, rules=GIVEN, max_actions=3, llm_context=16384)
    assert [(rule.label, rule.why) for rule in found.rules] == [("Label 1", "Why 1.")]
    small, large = (prompt_of(chat.asked("rules")[0]) for chat in (scenario.server, server))
    assert large.count("A pair with losses") > 1.5 * small.count("A pair with losses") > 0


def test_unusable_replies_cost_their_step_alone(server, tmp_path):
    server.script |= {"plan": "Hmm.", "rules": says(None, refusal="No."), "review": {"reviews": []}}
    with sharing_trainings(TRAININGS):
        run = ruleagent.discover(LOG, **options_for(server, tmp_path), max_actions=5)
    fallbacks = [step["builtin_stood_in"] for step in run.actions if step["builtin_stood_in"]]
    assert {fallback.split()[0] for step in fallbacks for fallback in step} == {"planning:", "review", "rule"}
    assert run.summary["llm"]["steps_by_builtin"] == len(fallbacks)


def test_the_call_budget_ends_the_search_but_what_was_proposed_is_tried(server, tmp_path):
    server.script |= {"plan": choosing("training", "rule_reflection"), "rules": rules("loss_last > p90")}
    found = search_with(server, tmp_path, max_llm_calls=4)
    assert (len(server.requests), found.stopped_by) == (4, "call_budget")
    assert fates(found)["add loss_last > p90 at weight 0"]["tried"]


def test_past_trials_are_told_apart_and_a_rule_in_force_is_not_called_worth_proposing():
    one, two, three = (Rule(id=str(n), when=f"loss_mean > p9{n}", weight=0.0) for n in (1, 2, 3))
    effect, start = Effect(0.1, 4, 0.1, 4, 100), "all at once: " + "add loss_mean > p90; " * 20
    trials = [
        Trial(Proposal((one, two), f"{start}add two"), (), "", effect, kept=True),
        Trial(Proposal((one, three), f"{start}add three"), (), "", effect),
        Trial(Proposal((one,), "add one"), (), OUTRANKED, effect),
        Trial(Proposal((three,), "add three"), (), OUTRANKED, effect),
    ]
    steps = SimpleNamespace(steps=[SimpleNamespace(outcome=SimpleNamespace(trials=trials))])
    lines = trial_lines(SimpleNamespace(actions=steps, rules=SimpleNamespace(in_force=(one, two))))
    assert [line.removeprefix(start).removesuffix(" (z 4.0)") for line in lines] == [
        "add two: KEPT",
        "add three: did not pay",
        "add one: now in force",
        "add three: promising, worth proposing again",
    ]
