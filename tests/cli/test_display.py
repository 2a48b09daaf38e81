"""What the commands print for rules of format 2, on a terminal of 80 columns."""

import re
from dataclasses import replace

import pytest
from rich.console import Console

from helpers import TARGET, invoke
from pages import quick_check
from ruleagent import RuleSet
from ruleagent.backtest.verdict import Margin
from ruleagent.cli import explanation, layout
from ruleagent.cli.run_display import show_run
from ruleagent.report.wording import percent

LONG = "A rating counts half after ten days, and a tenth after a month, however good it was at the time"
RULES = f"""
format_version: 2
rules:
  - id: low
    label: "Low [b]ratings[/b] (x9); rule top: none"
    when: rating <= 2
    weight: 0.5
    children: [{{id: least, when: rating = 1, weight: 0.1}}]
  - {{id: age, kind: stale, label: "{LONG}", by: age_days, curve: [[0, 1], [10, 0.5], [30, 0.1]]}}
  - {{id: top, when: rating = 5, weight: 3}}
"""


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setattr("ruleagent.cli.terminal.Console", lambda **given: Console(**given | {"width": 80}))


@pytest.fixture(scope="module")
def checked(ratings_file):
    baseline = RuleSet.from_yaml("rules: [{id: a, when: rating < 4, weight: 0.5}]")
    return quick_check(RuleSet.from_yaml(RULES), ratings_file, baseline=baseline, target=TARGET)


def rows_of(text):
    """The cells of each line, by its first."""
    lines = (re.split(r" {2,}", line.strip()) for line in text.splitlines())
    return {first: rest for first, *rest in lines}


def test_a_run_tells_its_verdict_then_its_faults_then_each_rule_with_its_share(checked, ratings, capsys):
    show_run(checked)
    text, summary = " ".join(capsys.readouterr().out.split()), checked.summary
    gain, low, high = Margin(**summary["interval"]["current"]).formatted
    in_order = [
        "The weights",
        "over the best alternative",
        "wrong with the log",
        "low Low [b]ratings[/b] (x9); rule top: none Lowers 50% of rows.",
        f"Lowers {percent((ratings.rating == 1).mean())} of rows. It is within rule low.",
        f"age {LONG} Lowers",
        f"Raises {percent((ratings.rating == 5).mean())} of rows.",
    ]
    places = list(map(text.index, in_order))
    assert places == sorted(places)
    assert f"your current rules (likely {low} to {high})" in text.partition(f"{gain} over")[2]
    assert summary["rules"][3]["standing"].capitalize() in text[places[-1] :]
    assert "age_days" not in text and "recall" not in text


def test_many_rules_still_fit_one_screen(checked, capsys):
    rules = tuple(checked.rules.rules[1].model_copy(update={"id": str(n)}) for n in range(60))
    figures = [checked.summary["rules"][2] | {"id": rule.id} for rule in rules]
    show_run(replace(checked, rules=RuleSet(rules=rules), summary=checked.summary | {"rules": figures}))
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 40
    assert f"have {60 - text.count('Lowers')} more rules" in text


@pytest.mark.parametrize(
    ("rating", "fixed"), [(1, {"least": 0.1}), (2, {"low": 0.5}), (4, {}), (5, {"top": 3})]
)
def test_explain_lists_the_factors_that_multiply_to_the_weight(checked, ratings, capsys, rating, fixed):
    age = (ratings.timestamp.max() - ratings.timestamp) / 86_400
    row = ratings[(ratings.rating == rating) & age.between(1, 9)].iloc[0]
    explanation.explain_pair(checked, checked.explain(row.user_id, row.item_id).to_pylist())
    listed = re.findall(r"^([\d.]+) +([a-z]+) ", capsys.readouterr().out.partition("Factor")[2], re.MULTILINE)
    factors = {name: float(factor) for factor, name in listed[: len(fixed) + 1]}
    assert factors == pytest.approx(fixed | {"age": 1 - age[row.name] / 20}, abs=0.001)


def test_apply_finds_the_figures_of_the_run_again_on_its_log(checked, ratings_file, tmp_path):
    (tmp_path / "rules.yaml").write_text(checked.rules.to_yaml())
    result = invoke("apply", tmp_path / "rules.yaml", ratings_file, "--out", tmp_path / "out.parquet")
    rows, mean = rows_of(result.stdout), checked.rules.rules[1].found.mean_factor
    assert rows["age"] == ["█▇▆▅▅▄▃▂▂", "100.0%", "100.0%", f"{mean:.3f} -> {mean:.3f}"]
    assert rows["low"] == ["0.5", "50.0%", "50.0%"]


def test_a_long_curve_keeps_its_ends_and_its_extremes():
    curve = [(place, 0.1 if place == 7 else 2 if place == 40 else 1) for place in range(60)]
    line, points = layout.describe_curve(curve).split(" ", 1)
    assert points == "1 at 0, 0.1 at 7, 1 at 30, 2 at 40, 1 at 59 (60 points in all)"
    assert len(line) < 20
