import itertools
import re
from types import SimpleNamespace

import pytest

import ruleagent
from helpers import TARGET, Neighbours, rated_log
from ruleagent.models import EASE_SPACE, tuning
from ruleagent.models.als import ALS_SPACE

LOG = rated_log(users=80).drop(columns="timestamp")


def forecasts(command, monkeypatch, seconds, **options):
    """What a run foretells, and the run, on a clock by which its first fits take so many seconds."""
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=itertools.count(0, seconds).__next__))
    told = []
    run = command(LOG, target=TARGET, effort="light", threads=1, progress=told.append, **options)
    return [progress.text for progress in told if "should take" in progress.text], run


@pytest.mark.parametrize("command", [ruleagent.discover, ruleagent.train])
def test_the_fits_that_a_run_plans_are_near_those_that_it_makes(command, monkeypatch):
    fits, fit = [], Neighbours.fit
    monkeypatch.setattr(Neighbours, "fit", lambda model, data: fits.append(1) or fit(model, data))
    [text], _ = forecasts(command, monkeypatch, 120, model=Neighbours())
    words = r"A fit of own:Neighbours takes 2 minutes, and about (\d+) are planned, so the run should take"
    assert 0.5 < int(re.match(words, text)[1]) / len(fits) < 2


def test_a_quick_run_says_nothing_and_the_clock_changes_no_result(monkeypatch):
    quick, slow = (forecasts(ruleagent.train, monkeypatch, seconds) for seconds in (0.001, 10**5))
    assert not quick[0] and "hours" in slow[0][0]
    assert quick[1].summary["test"] == slow[1].summary["test"]
    assert quick[1].summary["notes"] == slow[1].summary["notes"]


def test_among_several_models_each_tuning_is_foretold_and_then_the_rest(monkeypatch):
    monkeypatch.setattr(
        "ruleagent.runs.steps.prepare.candidate_spaces", lambda *_: ([EASE_SPACE, ALS_SPACE], [])
    )
    texts, run = forecasts(ruleagent.train, monkeypatch, 600, model="auto")
    assert [re.search(r"of (\w+) .* so (.*) should", text).groups() for text in texts] == [
        ("ease", "tuning it"),
        ("als", "tuning it"),
        (run.summary["arms"]["plain"]["model"], "the rest of the run"),
    ]
