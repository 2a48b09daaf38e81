"""Older run folders with what the saved ones lack: several trees of rules, categories and renamed columns."""

import json
import shutil

import pytest

import ruleagent
from pages import RELEASE_1, charts_of, words_of
from ruleagent.report import charts

SECOND_RULE = """- id: '2'
  when: fit > 1 and shelf = 'secret'
  weight: 0.5
"""
COUNTS = {"counts": [700, 560], "covered": [0, 560], "meaning": "a column"}
HISTOGRAMS = [
    COUNTS | {"signal": "fit", "edges": [0, 1, 50], "logarithmic": True, "missing": 0},
    COUNTS | {"signal": "shelf", "labels": ["other", "secret"]},
]


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    """The saved run of format 1, with a second rule that reads a column whose name a signal now has."""
    folder = shutil.copytree(RELEASE_1, tmp_path_factory.mktemp("old") / "run")
    summary, evidence = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("summary", "evidence")
    )
    summary["rules"].append(summary["rules"][0] | {"id": "2", "label": "", "weight": 0.5})
    evidence["rules"]["2"] = {"overlaps": [], "distributions": HISTOGRAMS}
    (folder / "rules.yaml").write_text((folder / "rules.yaml").read_text() + SECOND_RULE)
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "evidence.json").write_text(json.dumps(evidence))
    return ruleagent.load(folder)


def test_the_group_that_holds_the_rules_of_format_1_gets_blank_figures_once(old_run, tmp_path):
    group, *measured = old_run.summary["rules"]
    assert [rule["id"] for rule in (group, *measured)] == [rule.id for rule in old_run.rules.walk()]
    assert (group["share_of_rows"], group["rows_decided"], len(measured)) == (None, 0, 2)
    old_run.save(tmp_path / "again")
    assert ruleagent.load(tmp_path / "again").summary == old_run.summary


def test_old_histograms_are_drawn_and_a_shared_report_trusts_no_text(old_run):
    page, shared = old_run.report(), old_run.report(examples=False)
    assert ">Fit<" in charts_of(page)
    assert "secret" in charts_of(page) and "Pairs" in charts_of(page)
    assert "secret" not in words_of(shared) + charts_of(shared)


def test_a_step_does_not_cut_through_an_old_bar_of_one_rating(monkeypatch):
    lines = []
    monkeypatch.setattr(charts, "numeric_chart", lambda line, *_: lines.append(line) or "")
    monkeypatch.setattr(charts, "search_chart", lambda _: "")
    ruleagent.load(RELEASE_1).report()
    assert lines[0].values[lines[0].factors < 1].max() == 3.5
