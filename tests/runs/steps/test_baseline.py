"""The user's current rules, as an arm of the verdict."""

import html
import json

import pytest

import ruleagent
from helpers import TARGET, invoke, split_of
from pages import without_charts, without_recipe
from ruleagent import InputError, RuleSet
from ruleagent.runs.rows import Rows

LOW = "rules: [{id: low, when: rating <= 2, weight: 0.1}]"
OPTIONS = {"model": "ease", "target": TARGET, "effort": "light", "split": "time"}


def arms_of(log, rules, baseline, **options):
    given = {"rules": RuleSet.from_yaml(rules), "baseline": RuleSet.from_yaml(baseline)}
    return ruleagent.train(log, **given, **OPTIONS | options).summary


@pytest.mark.parametrize(
    ("rules", "baseline"),
    [
        (LOW, "format_version: 2\nrules: [{id: a, by: rating, curve: [[2, 0.1], [4, 1]]}]"),
        (LOW, "rules: [{id: a, when: rating <= 2, weight: 0.1}, {id: b, when: rating <= 1, weight: 0.5}]"),
        (LOW, "derive: [half = rating / 2]\nrules: [{id: a, when: half <= 1, weight: 0.1}]"),
        (
            "derive: [x = rating * 10]\nrules: [{id: a, when: x <= 20, weight: 0.1}]",
            "derive: [x = rating / 2]\nrules: [{id: a, when: x <= 1, weight: 0.1}]",
        ),
        ("rules: [{id: a, when: rating <= 2, weight: 0}]", "keep: rating > 2\nrules: []"),
        (f"keep: rating > p10\n{LOW}", f"keep: rating > p10\n{LOW}"),
        *(
            (f"format_version: 2\nrules: [{{id: a, when: {when}, weight: 0.1}}]",) * 2
            for when in ("loss_mean > p70", "fit < 0.3")
        ),
    ],
    ids=["curve", "format 1", "derive", "derive of one name", "keep", "the same keep", "losses", "fit"],
)
def test_a_baseline_that_means_the_same_as_the_rules_ties_with_them(ratings, rules, baseline):
    summary = arms_of(ratings, rules, baseline)
    assert summary["test"]["current"] == summary["test"]["cleaned"] != summary["test"]["plain"]
    assert summary["arms"]["current"] == summary["arms"]["cleaned"]


def test_a_baselines_signals_are_of_the_rows_that_it_keeps(ratings):
    # Every user has 18 pairs, 9 of them liked.
    busy = "rules: [{id: a, when: user_pairs > 9, weight: 0}]"
    assert split_of(ratings, split="time").train.interactions.offsets[1] > 9
    summary = arms_of(ratings, "rules: [{id: a, when: rating <= 2, weight: 0}]", f"keep: rating > 2\n{busy}")
    assert summary["test"]["current"] == summary["test"]["cleaned"]


def test_a_baseline_adds_its_arm_and_changes_nothing_else(ratings):
    baseline = RuleSet.from_yaml(f"target: rating <= 2\nkeep: rating > 1\nderive: [x = rating * 2]\n{LOW}")
    alone, beside = (ruleagent.train(ratings, baseline=given, **OPTIONS) for given in (None, baseline))
    assert (beside.rules, beside.verdict) == (alone.rules, "no_rules")
    assert beside.scores.equals(alone.scores)
    assert beside.summary["test"] == alone.summary["test"] | {"current": beside.summary["test"]["current"]}
    assert beside.summary["best_baseline"]["arm"] == "current"
    assert "your current rules, the margin is -" in beside.summary["sentence"]


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ("rules: [{id: a, when: ratng < 2, weight: 0.5}]", "ratng"),
        ("rules: [{id: a, when: ratng < 2 and loss_mean > p50, weight: 0.5}]", "ratng"),
        ("format_version: 2\nrules: [{id: a, by: item_id, curve: [[0, 1], [1, 0.5]]}]", "need numbers"),
        ("derive: [x = price * 2]\nrules: []", "price"),
        ("derive: [rating = rating * 2]\nrules: []", "would replace the column 'rating'"),
        ("keep: country = 'NZ'\nrules: []", "country"),
        ("keep: rating > 9\nrules: []", "matches no training row"),
        ("rules: [{id: a, when: rating > 0, weight: 0}]", "every pair weight 0"),
        ("columns: {user: item_id, item: user_id}\nrules: []", "user column is 'item_id'.*--user-col"),
    ],
)
def test_a_baseline_that_does_not_fit_the_log_is_refused_before_any_training(
    ratings, monkeypatch, baseline, message
):
    monkeypatch.setattr("ruleagent.models.tuning.validate", lambda *_, **__: pytest.fail("It trained."))
    with pytest.raises(InputError, match=f"Cannot use the baseline.*{message}"):
        ruleagent.discover(ratings, baseline=RuleSet.from_yaml(baseline), **OPTIONS)


def test_a_baseline_that_is_no_rule_file_is_refused(ratings, tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the rule file .*absent\.yaml"):
        ruleagent.train(ratings, baseline=tmp_path / "absent.yaml")
    with pytest.raises(InputError, match="baseline is a dict"):
        ruleagent.train(ratings, baseline={"rules": []})


@without_recipe()
@without_charts()
def test_the_flag_may_come_from_a_config_file_and_is_in_the_command_to_repeat(ratings_file, tmp_path):
    (tmp_path / "new.yaml").write_text(LOW)
    (tmp_path / "today.yaml").write_text(LOW.replace("0.1", "0.9"))
    (tmp_path / "flags.toml").write_text(
        f'baseline = "today.yaml"\nmodel = "ease"\neffort = "light"\ntarget = "{TARGET}"'
    )
    flags = ["--config", tmp_path / "flags.toml", "--out", tmp_path / "run", "--json"]
    result = invoke("check", tmp_path / "new.yaml", ratings_file, *flags)
    assert json.loads(result.stdout)["interval"]["current"]["low"] > 0
    report = html.unescape((tmp_path / "run" / "report.html").read_text("utf-8"))
    assert "today.yaml" in report.split("--baseline ")[1].split(" --")[0]


def test_overwriting_a_run_cannot_destroy_the_baseline_in_it(ratings, tmp_path):
    out = tmp_path / "run"
    ruleagent.train(ratings, rules=RuleSet.from_yaml(LOW), out=out, **OPTIONS)
    with pytest.raises(InputError, match="would lose the input"):
        ruleagent.train(ratings, baseline=out / "rules.yaml", out=out, overwrite=True, **OPTIONS)
    assert RuleSet.read(out / "rules.yaml").rules


@without_recipe()
@without_charts()
def test_a_run_resumes_only_with_its_own_baseline_and_then_repeats_no_fit(ratings, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    rules = RuleSet.from_yaml(LOW.replace("]", ", {id: b, kind: malicious, when: rating = 5, weight: 0.5}]"))
    baseline, out = RuleSet.from_yaml(LOW.replace("0.1", "0.3")), tmp_path / "run"
    whole = ruleagent.check(rules, ratings, baseline=baseline, threads=1, **OPTIONS).summary
    with monkeypatch.context() as patch, pytest.raises(OSError, match="--resume"):
        patch.setattr(Rows, "write", fail)
        ruleagent.check(rules, ratings, baseline=baseline, out=out, threads=2, **OPTIONS)
    for other in (None, rules):
        with pytest.raises(InputError, match="has changed: baseline"):
            ruleagent.check(rules, ratings, baseline=other, out=out, resume=True, **OPTIONS)

    for name in (
        "models.tuning.validate",
        "backtest.arms.fit_and_score",
        "runs.steps.comparison.fit_and_score",
    ):
        monkeypatch.setattr(f"ruleagent.{name}", fail)
    resumed = ruleagent.check(rules, ratings, baseline=baseline, out=out, resume=True, **OPTIONS).summary
    for key in ("sentence", "test", "interval", "arms", "gain_by_kind", "rules"):
        assert resumed[key] == whole[key]
