"""The paper's set-up."""

import ruleagent
from chat_server import choosing, prompt_of, rules
from helpers import TARGET, rated_log


def test_the_preset_tries_only_removal_by_loss_on_a_random_split():
    run = ruleagent.discover(rated_log(pushed=True), target=TARGET, preset="paper", max_actions=6)
    changes = [trial["change"] for step in run.actions for trial in step["trials"]]
    assert len(changes) > 3
    for change in changes:
        assert change.endswith("at weight 0")
        assert all(clause.startswith("loss_") for clause in change.removeprefix("add ").split(" and "))
    assert run.summary["data"]["split"]["kind"] == "random"
    plain = run.summary["arms"]["plain"]
    assert (plain["optimiser"], plain["batch_size"], plain["learning_rate"]) == ("adam", 512, 0.001)
    assert run.summary["test"]["plain"]["recall@20"] > 0.8


def test_the_preset_binds_a_language_model_too(server, tmp_path, ratings):
    server.script["plan"] = choosing("training", "rule_reflection")
    server.script["rules"] = rules(("rating <= 1", 0), ("loss_last > p90", 0.5))
    run = ruleagent.discover(
        ratings, preset="paper", llm="tiny", base_url=server.url, llm_cache=tmp_path, max_actions=5
    )
    fates = {trial["change"]: trial for step in run.actions for trial in step["trials"]}
    assert fates["add rating <= 1 at weight 0"]["why"] == "only loss signals may be used"
    assert fates["add loss_last > p90 at weight 0"]["tried"]
    assert "rating" not in prompt_of(server.asked("rules")[0])
