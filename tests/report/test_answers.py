"""The first screen, for each verdict. Its commands are run as they stand."""

import html
import os
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, invoke, rated_log
from pages import quick_check, without_charts, without_recipe, words_of
from ruleagent import RuleSet
from ruleagent.backtest.verdict import Margin
from ruleagent.report.answers import compared_first, headline

LOW, HIGH = "{id: low, when: rating <= 2, weight: 0.05}", "{id: high, when: rating >= 4, weight: 0.05}"
SLIGHT = "{id: few, when: rating = 1 and user_id = '0001', weight: 0.9}"


def commands_in(page):
    first_screen = page.partition("</section>")[0]
    return [
        html.unescape(re.sub("<[^>]*>", "", command))
        for command in re.findall("<pre>(.*)</pre>", first_screen)
    ]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rated_log(users=80).to_csv("my log.csv", index=False)
    pd.DataFrame({"item_id": [f"i{n}" for n in range(100)], "shelf": "a"}).to_csv("items.csv", index=False)


@pytest.mark.parametrize(
    ("rules", "target", "verdict", "answer", "advice", "commands"),
    [
        (LOW, TARGET, "helped", "Yes", "Weight this log", ["apply", "export"]),
        (f"{HIGH}, {SLIGHT}", TARGET, "hurt", "No, it hurt.", "Take rule high out", ["check"]),
        (SLIGHT, TARGET, "inconclusive", "Not clearly.", "When the log has grown", ["check"]),
        (None, None, "no_rules", "No rule was found.", "in place of CONDITION", ["discover"]),
    ],
)
@without_recipe()
@without_charts()
def test_each_verdict_has_its_answer_and_commands_that_work(
    folder, rules, target, verdict, answer, advice, commands
):
    options = {"items": "items.csv", "target": target, "model": "ease", "effort": "light", "out": "RUN"}
    if rules:
        Path("mine.yaml").write_text(f"rules: [{rules}]")
        run = ruleagent.check("mine.yaml", "my log.csv", **options)
    else:
        run = ruleagent.discover("my log.csv", max_actions=1, **options)
    page = Path("RUN/report.html").read_text("utf-8")
    words = words_of(page, "verdict")
    assert run.verdict == verdict
    assert words.startswith(f"Did it help? {answer}") and advice in words
    if verdict != "no_rules":
        gain, low, high = Margin(**run.summary["interval"]["plain"]).formatted
        assert f"no weights ({low} to {high})" in words.partition("over the strongest alternative")[2]
        assert f"{gain} over" in words

    lines = [shlex.split(command, posix=os.name != "nt")[1:] for command in commands_in(page)]
    assert [line[0] for line in lines] == commands
    for line in lines:
        result = invoke(*(TARGET if word == "CONDITION" else word.strip('"') for word in line))
        assert result.exit_code == 0, result.output
    if verdict == "helped":
        assert pd.read_parquet("weighted.parquet").ra_weight.equals(run.scores.to_pandas().ra_weight)


@without_recipe()
@without_charts()
def test_a_run_on_frames_gets_calls_in_python(folder):
    names = {"log": rated_log(users=80), "items": pd.read_csv("items.csv")}
    run = quick_check(RuleSet.from_yaml(f"rules: [{LOW}]"), **names, target=TARGET)
    _, query = (
        eval(command, names | {"run": run, "ruleagent": ruleagent}) for command in commands_in(run.report())
    )
    assert "ra_weight" in query
    assert pd.read_parquet("weighted.parquet").ra_weight.equals(run.scores.ra_weight)


def margins(**others):
    """Cleaned scores 1, and each interval reaches 0.05 to either side."""
    scores = {"plain": 0.5, "shuffled": 0.5} | others
    return {name: Margin(1 - score, 0.95 - score, 1.05 - score, score) for name, score in scores.items()}


@pytest.mark.parametrize(
    ("others", "expected", "shown"),
    [
        (
            {"recipe": 0.9, "target_only": 0.7, "popular": 0.2},
            "Yes, and more than weights set by hand.",
            ["recipe", "plain"],
        ),
        (
            {"recipe": 0.7, "target_only": 0.98},
            "Yes, but not clearly more than weights set by hand.",
            ["target_only", "plain"],
        ),
        (
            {"recipe": 0.9, "current": 0.6},
            "Yes, and more than weights set by hand.",
            ["recipe", "plain", "current"],
        ),
        ({"recipe": 0.9, "current": 1.2}, "Yes, but less than your current rules.", ["current", "plain"]),
        (
            {"recipe": 0.9, "popular": 1.2},
            "Yes, but less than a list of popular items.",
            ["popular", "plain", "recipe"],
        ),
    ],
)
def test_the_answer_is_against_the_strongest_thing_that_needs_no_search(others, expected, shown):
    assert headline("helped", margins(**others)) == expected
    assert list(compared_first("helped", margins(**others))) == shown


def test_a_weaker_rival_counts_if_the_margin_over_it_is_less_sure():
    unsure = margins(recipe=0.9) | {"target_only": Margin(0.11, -0.01, 0.23, 0.89)}
    assert headline("helped", unsure) == "Yes, but not clearly more than weights set by hand."
    assert list(compared_first("helped", unsure)) == ["recipe", "plain", "target_only"]
