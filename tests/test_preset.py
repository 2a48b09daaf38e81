"""The paper's set-up, and its optimiser."""

import numpy as np

import ruleagent
from chat_server import choosing, prompt_of, rules
from helpers import TARGET
from ruleagent.models.adam import Adam, add_gradient


def test_the_preset_tries_only_removal_by_loss_on_a_random_split(ratings):
    run = ruleagent.discover(ratings, target=TARGET, preset="paper", max_actions=6)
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


def test_the_batch_gradient_matches_finite_differences():
    random = np.random.default_rng(0)
    table = random.standard_normal((7, 4))
    users, positives, negatives = np.array([[0, 0, 1, 2], [0, 1, 1, 2], [2, 3, 0, 3]], np.int32)
    weights, scales = np.array([[1, 0.3, 2, 0], [1, 0.4, 1, 1]], np.float32)

    def loss(table):
        u, i, j = table[users], table[3 + positives], table[3 + negatives]
        margin = (u * (i - scales[:, None] * j)).sum(axis=1)
        penalty = 0.1 / 2 * (u**2 + i**2 + j**2).sum(axis=1)
        return (weights * np.logaddexp(0, -margin) + (weights > 0) * penalty).mean()

    single, gradient = table.astype(np.float32), np.zeros((7, 4), np.float32)
    triples = (np.arange(4, dtype=np.int32), users, positives, negatives)
    add_gradient(single[:3], single[3:], gradient[:3], gradient[3:], *triples, weights, scales, 0.1)
    nudges = 1e-5 * np.eye(28).reshape(28, 7, 4)
    expected = [(loss(table + nudge) - loss(table - nudge)) / 2e-5 for nudge in nudges]
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-5)


def test_adam_follows_its_formula_for_idle_rows_too():
    adam = Adam(np.zeros((1, 2), np.float32), 0.1)
    values = mean = square = np.zeros(2)
    for step, gradient in enumerate(np.array([[1, -2], [0.5, 0], [-3, 0]]), 1):
        adam.gradient += gradient
        adam.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        values = values - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(adam.table[0], values, rtol=1e-5)
