"""The paper's set-up."""

import ruleagent
from helpers import TARGET, rated_log


def test_the_preset_tries_only_removal_by_loss_on_a_random_split():
    run = ruleagent.discover(
        rated_log(pushed=True), target=TARGET, preset="paper", max_actions=6, effort="light"
    )
    changes = [trial["change"] for step in run.actions for trial in step["trials"]]
    assert len(changes) > 3
    for change in changes:
        assert change.endswith("at weight 0")
        assert all(clause.startswith("loss_") for clause in change.removeprefix("add ").split(" and "))
    assert run.summary["data"]["split"]["kind"] == "random"
    plain = run.summary["arms"]["plain"]
    assert (plain["optimiser"], plain["batch_size"], plain["learning_rate"]) == ("adam", 512, 0.001)
    assert run.summary["test"]["plain"]["recall@20"] > 0.8
