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
from pages import margins_of, quick_check, without_charts, without_recipe, words_of
from ruleagent import RuleSet
from ruleagent.backtest.verdict import Margin, alternative_names
from ruleagent.core.settings import Settings
from ruleagent.report.next_steps import Commands
from ruleagent.report.story import headline, leading_margins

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
        (LOW, TARGET, "helped", "The weights helped", "Weight this log", ["apply", "export"]),
        (
            f"{HIGH}, {SLIGHT}",
            TARGET,
            "hurt",
            "The weights made the",
            "Take rule high out",
            ["check"],
        ),
        (SLIGHT, TARGET, "inconclusive", "The weights made no clear", "When the log has grown", ["check"]),
        (None, None, "no_rules", "No rule improved", "in place of CONDITION", ["discover"]),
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
    assert words.startswith(answer) and advice in words
    if verdict != "no_rules":
        gain, low, high = Margin(**run.summary["interval"]["plain"]).formatted
        assert f"no weights (likely {low} to {high})" in words.partition("over the best alternative")[2]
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


NAMES = {name: name for name in alternative_names(trending=False)}


def compared(verdict, margins):
    return [over.split()[-1] for _, over in leading_margins(verdict, margins, NAMES)]


@pytest.mark.parametrize(
    ("others", "tone", "ending", "shown"),
    [
        ({"recipe": 0.9, "target_only": 0.7, "popular": 0.2}, "good", "was tried.", ["recipe", "plain"]),
        ({"recipe": 0.9, "current": 0.6}, "good", "was tried.", ["recipe", "plain", "current"]),
        ({"recipe": 0.7, "target_only": 0.98}, "mixed", "more than target_only.", ["target_only", "plain"]),
        ({"recipe": 1.02}, "mixed", "but recipe may do better.", ["recipe", "plain"]),
        ({"recipe": 0.9, "current": 1.2}, "mixed", "but current did better.", ["current", "plain"]),
        ({"recipe": 0.9, "popular": 1.2}, "mixed", "but popular did better.", ["popular", "plain"]),
    ],
)
def test_the_answer_is_against_the_strongest_thing_that_needs_no_search(others, tone, ending, shown):
    found, sentence = headline("helped", margins_of(**others), NAMES)
    assert found == tone and sentence.startswith("The weights helped") and sentence.endswith(ending)
    assert compared("helped", margins_of(**others)) == shown


def test_a_weaker_rival_counts_if_the_margin_over_it_is_less_sure():
    unsure = margins_of(recipe=0.9) | {"target_only": Margin(0.11, -0.01, 0.23, 0.89)}
    assert headline("helped", unsure, NAMES)[1].endswith("but not clearly more than target_only.")
    assert compared("helped", unsure) == ["recipe", "plain", "target_only"]


def test_a_run_with_the_users_own_model_is_repeated_in_python_with_that_model():
    settings = Settings().model_dump(mode="json") | {"model": "own:TwoTower"}
    commands = Commands.of({"inputs": {"log": "log.csv"}}, settings)
    assert commands.discover("again") == "ruleagent.discover('log.csv', model=model, out='again')"
