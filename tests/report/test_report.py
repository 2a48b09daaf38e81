import html
import os
import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, invoke, rated_log
from pages import (
    quick_check,
    report_of,
    running_text,
    with_margins,
    without_charts,
    without_recipe,
    words_of,
)
from ruleagent import InputError, Rule, RuleSet
from ruleagent.backtest.verdict import Margin
from ruleagent.report import page as report_page
from ruleagent.report.evidence import weight_by_activity
from ruleagent.report.wording import percent

SECTIONS = ["verdict", "audit", "rules", "comparison", "who-pays", "lowest", "history", "run"]


def test_the_report_has_its_sections_in_order_and_the_runs_own_figures(run, run_folder):
    text = (run_folder / "report.html").read_text("utf-8")
    assert re.findall(r'<section id="(.*?)"', text) == [*SECTIONS[:3], "windows", *SECTIONS[3:]]
    assert text == ruleagent.load(run_folder).report()
    words = html.unescape(text)
    for expected in (
        run.summary["sentence"],
        run.rules.rules[0].when or run.rules.rules[0].by,
        run.actions[3]["reason"],
    ):
        assert expected in words


def test_curves_kinds_and_every_arm_are_shown_with_the_runs_figures(curved):
    text, summary = report_of(curved), curved.summary
    assert "<img src=x" not in text
    words, worth = words_of(text), [Margin(**rule["worth"]["margin"]) for rule in summary["rules"][:3]]
    for expected in (
        "rated Ratings count less if rating is under 4, falling to 10% at 2 or less",
        "By age_days: 1 at 0, 0.25 at 5",
        "Factor30",
        f"Your current rules current {summary['test']['current']['ndcg@20']:.4f}",
        *("{} (likely {} to {})".format(*margin.formatted) for margin in worth),
    ):
        assert expected in words
    assert len(summary["gain_by_kind"]) == 3
    for margin in (*summary["interval"].values(), *summary["gain_by_kind"].values()):
        assert "{} likely {} to {}".format(*Margin(**margin).formatted) in words_of(text, "comparison")
    assert re.findall(r'alt="How much a row counts, by ([a-z]+)', text) == ["rating", "age", "rating", "item"]
    assert "<polyline" not in text


@without_charts()
def test_only_a_rule_that_reads_losses_brings_loss_curves():
    rules = RuleSet(rules=(Rule(id="1", when="loss_mean > p90", weight=0.5),))
    assert "<polyline" in quick_check(rules, rated_log(users=40)).report()


def test_a_run_of_release_1_is_shown_as_it_was_measured(release_1):
    text = report_of(release_1)
    assert re.findall(r'<section id="(.*?)"', text) == SECTIONS
    assert "This run did not audit the log." in text
    assert "validation pairs, not on test" in text


@without_charts()
def test_a_card_of_release_1_gives_one_value_for_a_percentile(release_1):
    """That release stored the percentile of the training rows, and quoted that of the whole log."""
    rule = release_1.rules.rules[0]
    found = rule.found.model_copy(update={"percentiles": {"rating p50": 3.217}})
    rules = (rule.model_copy(update={"when": "rating < p50", "found": found}),)
    summary = release_1.summary | {"rules": [release_1.summary["rules"][0] | {"when": "rating < p50"}]}
    old = replace(release_1, rules=release_1.rules.model_copy(update={"rules": rules}), summary=summary)
    assert "rating < p50" in words_of(old.report(), "rules") and "3.217" not in words_of(old.report())


@without_charts()
@pytest.mark.parametrize(("simple_fix", "tone"), [(0.8, "good"), (1.03, "mixed"), (1.19, "mixed")])
def test_a_page_is_not_green_when_the_simple_fix_is_ahead(release_1, simple_fix, tone):
    page = with_margins(release_1, "helped", target_only=simple_fix).report()
    assert f'class="answer verdict helped {tone}"' in page


@without_charts()
def test_running_text_holds_no_code_or_statistics():
    log = rated_log(users=40)
    log = pd.concat([log, log[:30]]).assign(user_id=lambda own: own.user_id.astype(int) + 12_600.0)
    log["user_id"] = log.user_id.astype(str)
    rules = """
    format_version: 3
    drop: [{id: twice, issue: duplicate, when: is_duplicate()}]
    rules:
      - {id: 1, when: gap_after is null, weight: 0.0000916}
      - {id: 2, by: age_days, curve: [[0.0002, 1], [3, 0.25]]}
      - {id: 3, when: burst_rate >= 1 and rating < p50, weight: 0.5}
    """
    text = running_text(quick_check(RuleSet.from_yaml(rules), log, target=TARGET).report())
    assert "12600" in text and "the user has no next action" in text.lower()
    jargon = r"\barms?\b|\de-\d|is null|gap_after|age_days|burst_rate|p50|126\d\d\.0|NDCG|\bz\b|>=|Cleaning"
    assert re.findall(jargon, text) == []


def test_a_rule_that_touches_nothing_gets_one_line_and_no_chart():
    rules = """
    format_version: 3
    rules: [{id: 1, when: rating > 9, weight: 0.5}, {id: 2, by: rating, curve: [[6, 1], [9, 0.5]]}]
    """
    page = quick_check(RuleSet.from_yaml(rules), rated_log(users=40)).report()
    assert words_of(page, "rules").count("Changes no row of this log.") == 2
    assert "<img" not in page and 'class="chart"' not in page


@without_recipe()
@without_charts()
def test_the_reports_command_repeats_the_run(tmp_path, monkeypatch):
    log, run_folder = tmp_path / "log.csv", tmp_path / "run"
    rated_log(users=100).to_csv(log, index=False)
    run = ruleagent.discover(
        log, target=TARGET, split="random", max_actions=3, max_rules=1, effort="light", out=run_folder
    )
    assert run.rules.rules
    (command,) = re.findall(
        "repeats the run</summary>\n<pre>(.*)</pre>", (run_folder / "report.html").read_text("utf-8")
    )
    monkeypatch.chdir(tmp_path)
    assert invoke(*shlex.split(html.unescape(command), posix=os.name != "nt")[1:]).exit_code == 0
    assert (tmp_path / "repeated-run" / "rules.yaml").read_bytes() == (run_folder / "rules.yaml").read_bytes()


@without_recipe()
@without_charts()
def test_a_run_with_no_rules_and_no_examples_says_what_was_tried_and_what_to_try(tmp_path):
    random = np.random.default_rng(0)
    pairs = random.integers(0, 40, (700, 2))
    (tmp_path / "log.txt").write_text("".join(f"someone{user} thing{item}\n" for user, item in pairs))
    words = [
        "--no-examples",
        "--max-actions",
        6,
        "--effort",
        "light",
        "--model",
        "mf",
        "--out",
        tmp_path / "run",
    ]
    assert invoke("discover", tmp_path / "log.txt", *words).exit_code == 0
    text = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert re.findall(r'<section id="(.*?)"', text) == SECTIONS
    for expected in (
        "No rule earned its place",
        "--target",
        "Guessed from its position",
    ):
        assert expected in text
    assert not re.search(r"someone\d|thing\d", text + (tmp_path / "run" / "evidence.json").read_text())


@without_charts()
def test_lists_are_cut_until_the_page_is_within_its_size(marked_up, monkeypatch):
    limit = len(marked_up.report().encode()) // 2
    monkeypatch.setattr(report_page, "MOST_BYTES", limit)
    assert len(marked_up.report().encode()) < limit


def test_who_pays_counts_weight_by_activity():
    owners = np.repeat([0, 1, 2, 3, 4], [1, 1, 2, 2, 4])
    paying = weight_by_activity(owners, np.array([0, 1, 1, 1, 0.5, 0.5, 1, 1, 1, 1]))
    groups = [(group["most"], group["count"], group["removed"]) for group in paying["groups"]]
    assert (groups, paying["left_with_nothing"]) == ([(1, 2, 0.5), (2, 2, 0.25), (4, 1, 0)], 1)


def test_a_plain_training_has_no_report():
    run = ruleagent.train(rated_log(users=40), target=TARGET, model="ease", effort="light")
    assert run._repr_html_() is None
    with pytest.raises(InputError, match="has no report"):
        run.report()


def test_the_target_comes_before_any_mention_of_missing_it_and_times_are_dates(run, release_1):
    words = words_of(report_of(run).partition("<body>")[2])
    assert words.index("The target is") < words.index("miss the target")
    for page in (report_of(run), report_of(release_1)):
        for section in ("rules", "lowest"):
            assert re.search(r"2023-11-\d\d \d\d:\d\d:20 UTC", words_of(page, section))
            assert not re.search(r"\b170\d{7}\b", words_of(page, section))


@without_charts()
def test_a_percentile_has_the_rule_files_value_and_each_share_says_what_it_is_of():
    rules = """
    rules:
      - {id: low, when: rating <= 2, weight: 0.5, children: [{id: old, when: age_days > p60, weight: 0.1}]}
    """
    checked = quick_check(RuleSet.from_yaml(rules), rated_log(users=40))
    words, scores = words_of(checked.report(), "rules"), checked.scores
    value = RuleSet.from_yaml(checked.rules.to_yaml()).rules[0].children[0].found.percentiles["age_days p60"]
    assert float(re.search(r"age_days p60 is (\S+), over the whole log", words)[1]) == pytest.approx(
        value, 1e-4
    )
    assert f"Lowers {percent((scores.ra_rule == 'old').mean())} of rows." in words


@without_charts()
def test_a_quoted_row_is_the_event_that_its_reason_read():
    log = rated_log(users=40)
    newest_first = pd.concat([log, log.assign(rating=5, timestamp=log.timestamp - 10**7)])
    rules = RuleSet(rules=(Rule(id="1", when="rating <= 2", weight=0.1),))
    words = words_of(quick_check(rules, newest_first).report(), "lowest")
    quoted = re.findall(r"rating is (\d) \(at most 2\)\. .*? rating: (\d)", words)
    assert quoted and all(read == shown for read, shown in quoted)
