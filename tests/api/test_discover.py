import numpy as np
import pandas as pd

import ruleagent
from helpers import QUICK, TARGET, rated_log
from pages import without_charts, without_recipe
from ruleagent import RuleSet

RESULTS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason", "ra_issue"]
CHEAPEST = {"split": "random", "effort": "light", "model": "ease"}
DROP_LOW = RuleSet.from_yaml(
    "rules: [{id: '1', label: Low, when: rating <= 2 or user_id = '0001', weight: 0}]"
)


def test_it_finds_the_planted_cause_and_says_that_it_helped(run):
    scores = run.scores.to_pandas()
    assert scores[scores.rating <= 2].ra_weight.mean() < 0.3
    assert scores[scores.rating >= 4].ra_weight.mean() > 0.9
    assert run.verdict == "helped"
    assert list(run.summary["test"])[:4] == ["plain", "cleaned", "shuffled", "target_only"]
    assert run.summary["interval"]["plain"]["low"] > 0


@without_charts()
def test_a_seed_gives_the_same_bytes_on_one_and_two_threads(ratings_file, run_folder, tmp_path):
    ruleagent.discover(ratings_file, target=TARGET, threads=1, **QUICK).save(tmp_path / "run")
    assert "when:" in (run_folder / "rules.yaml").read_text()
    for name in ("rules.yaml", "scores.parquet", "actions.jsonl", "model/user_factors.npy"):
        assert (tmp_path / "run" / name).read_bytes() == (run_folder / name).read_bytes()


@without_recipe()
@without_charts()
def test_the_test_file_changes_the_verdict_alone(ratings, tmp_path):
    log, test = ratings[:3500], ratings[3500:]
    strangers = pd.DataFrame({"user_id": ["!"], "item_id": ["!"], "rating": [99], "timestamp": [2e9]})
    for name, held in (("a", test), ("b", pd.concat([test.assign(rating=6 - test.rating), strangers]))):
        held.to_csv(tmp_path / f"{name}.csv", index=False)
        options = {"target": "rating >= p60", "split": "time", "effort": "light", "max_actions": 4}
        ruleagent.discover(log, test=tmp_path / f"{name}.csv", **options).save(tmp_path / name)
    assert "when:" in (tmp_path / "a" / "rules.yaml").read_text()
    for name in ("rules.yaml", "scores.parquet", "model/item_factors.npy"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert [ruleagent.load(tmp_path / name).verdict for name in "ab"] == ["helped", "hurt"]


@without_recipe()
def test_it_finds_no_noise_and_claims_no_gain_on_a_log_without_any():
    liked = rated_log(users=300).query("rating >= 4")
    frame = liked.assign(decoy=np.random.default_rng(0).random(len(liked)))
    run = ruleagent.discover(frame, split="random")
    # On so few pairs, luck lets a curve that balances users or items through the gate with some seeds.
    assert {rule.kind for rule in run.rules.rules} <= {"balance"} and not run.rules.drop
    assert run.verdict in ("no_rules", "inconclusive")

    run = ruleagent.discover(frame, split="random", max_actions=1)
    assert run.verdict == "no_rules"
    assert run.clean.drop(columns="ra_weight").equals(frame)
    assert run.summary["test"]["cleaned"] == run.summary["test"]["plain"]
    assert any('--target "rating >= 5"' in note for note in run.summary["notes"])


def test_every_input_row_comes_back_in_order(ratings, tmp_path):
    lines = ratings.to_csv(index=False).splitlines()
    odd = [
        ",i1,5,1700000000",
        "0003,i1",
        '0003,"=a,""b""",4.50,1700000000',
        "0003,skip,5,1700000000",
        "0003,i2,5,",
    ]
    lines[3:3] = odd
    (tmp_path / "log.csv").write_text("\n".join([*lines, lines[1]]))
    run = ruleagent.train(tmp_path / "log.csv", rules=DROP_LOW, keep="item_id != 'skip'", **CHEAPEST)
    run.save(tmp_path / "run")

    scores = pd.read_parquet(tmp_path / "run" / "scores.parquet")
    given = pd.read_csv(tmp_path / "log.csv", dtype=str, keep_default_na=False).fillna("")
    assert list(scores.columns) == [*given.columns, *RESULTS]
    assert scores[["user_id", "item_id"]].values.tolist() == given[["user_id", "item_id"]].values.tolist()
    assert scores.ra_reason[2:7].tolist() == [
        "Skipped: no user (line 4)",
        "Skipped: wrong number of cells (line 5)",
        'Odd item: =a,"b" has an unusual ID, where most look like i54. No rule applies',
        "Skipped: not kept (line 7)",
        "Skipped: no time (line 8)",
    ]
    assert scores.ra_weight.isna().sum() == run.summary["data"]["skipped_rows"] == 4
    assert (scores.ra_weight.iloc[-1], scores.ra_issue.iloc[-1]) == (scores.ra_weight.iloc[0], "duplicate")
    clean = pd.read_csv(tmp_path / "run" / "clean.csv", dtype=str).drop(columns="ra_weight")
    assert clean.values.tolist() == given[scores.ra_weight > 0].values.tolist()


def test_saved_rules_reproduce_the_runs_weights():
    rules = RuleSet.from_yaml(
        "derive: [half = rating / 2]\nrules: [{id: '1', when: loss_mean > p80 and half < 2, weight: 0.1}]"
    )
    log = rated_log(users=60)
    first = ruleagent.train(log, rules=rules, **CHEAPEST)
    second = ruleagent.train(log, rules=RuleSet.from_yaml(first.rules.to_yaml()), seed=5, **CHEAPEST)
    assert first.scores.ra_weight.nunique() == 2
    assert first.scores.equals(second.scores)
