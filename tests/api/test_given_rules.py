"""Rules that someone wrote: checking them, searching on from them, and carrying them to a larger log."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import QUICK, TARGET, invoke
from pages import without_charts, without_recipe
from ruleagent import InputError, RuleSet

CHEAP = {"split": "random", "effort": "light"}
BY_HAND = """
format_version: 2
target: rating >= 4
rules:
  - {id: disliked, when: rating <= 2, weight: 0.1}
  - {id: loved, when: rating >= 4 and gap_after > p25, weight: 0.01}
  - {id: never, when: rating > 9, weight: 0.5}
"""


@without_recipe()
@without_charts()
def test_check_tells_a_good_rule_from_a_harmful_and_an_idle_one(ratings_file, tmp_path):
    (tmp_path / "rules.yaml").write_text(BY_HAND)
    result = invoke(
        "check", tmp_path / "rules.yaml", ratings_file, "--out", tmp_path / "run", "--model", "ease"
    )
    assert result.exit_code == 0
    assert "It does harm" in result.stdout
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert {rule["id"]: rule["standing"] for rule in summary["rules"]} == {
        "disliked": "it earns its place",
        "loved": "it does harm",
        "never": "it sets no weight",
    }
    assert set(summary["test"]) >= {"plain", "cleaned", "shuffled", "target_only", "popular"}
    assert "It does harm" in (tmp_path / "run" / "report.html").read_text("utf-8")


def test_check_gives_discovered_rules_the_worth_and_the_verdict_that_they_had(run, ratings_file):
    checked = ruleagent.check(run.rules, ratings_file)
    assert checked.rules == run.rules
    for key in ("rules", "test", "sentence"):
        assert checked.summary[key] == run.summary[key]


@without_recipe()
def test_a_search_from_given_rules_keeps_what_pays_and_drops_what_harms(ratings):
    run = ruleagent.discover(ratings, rules=RuleSet.from_yaml(BY_HAND), effort="light", max_actions=14)
    assert "given rules" in run.actions[0]["outcome"]
    weights = run.scores["ra_weight"]
    assert weights[ratings.rating <= 2].mean() < 0.2
    assert weights[ratings.rating == 5].mean() > 0.3


def test_a_search_cannot_start_beyond_its_own_limits(ratings):
    with pytest.raises(InputError, match="it has 3 rules, and the limit is 2"):
        ruleagent.discover(ratings, rules=RuleSet.from_yaml(BY_HAND), max_rules=2, **CHEAP)


def test_sample_takes_all_rows_of_the_users_with_the_most_items(tmp_path):
    rows = (
        [("repeats", "a")] * 9
        + [("007", item) for item in "abc"]
        + [(user, item) for user in "yx" for item in "ab"]
    )
    pd.DataFrame(rows, columns=["user", "item"]).to_csv(tmp_path / "log.csv", index=False)
    printed = invoke("sample", tmp_path / "log.csv", "--top-users", 2).stdout
    assert pd.read_csv(io.StringIO(printed), dtype=str).user.tolist() == ["007"] * 3 + ["x"] * 2


@without_recipe()
def test_rules_found_on_a_sample_weight_the_training_on_the_whole_log(ratings, ratings_file, tmp_path):
    ruleagent.sample(ratings_file, top_users=150, out=tmp_path / "dense.csv")
    found = ruleagent.discover(tmp_path / "dense.csv", target=TARGET, **CHEAP, **QUICK)
    full = ruleagent.train(ratings, rules=found.rules, **CHEAP)
    assert (found.summary["data"]["users"], full.summary["data"]["users"]) == (150, 240)
    assert full.verdict == "helped"
    assert np.array_equal(full.scores["ra_weight"], ruleagent.apply(found.rules, ratings)["ra_weight"])
