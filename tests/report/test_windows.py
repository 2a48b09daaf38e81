"""What the report and the terminal say of a backtest and its objective."""

import copy

import pytest

from helpers import grocery_log
from pages import quick_check, without_charts, words_of
from ruleagent import RuleSet
from ruleagent.cli.display import show_run
from ruleagent.report.wording import window_dates, window_gain

DECAY = "format_version: 3\nrules: [{id: age, kind: stale, by: age_days, half_life: 14, floor: 0.02}]"


@pytest.fixture(scope="module")
def shop():
    objective = {"repeats": True, "value": "price", "candidates": "item_id != 'm1-4'"}
    return quick_check(RuleSet.from_yaml(DECAY), grocery_log(users=60), horizon="7d", **objective)


@without_charts()
def test_both_show_the_horizon_the_objective_and_the_gain_in_each_window(shop, capsys):
    show_run(shop)
    for text in (" ".join(capsys.readouterr().out.split()), words_of(shop.report())):
        wanted = ["of 7d", "--repeats", "--value", "--candidates", "buy-again list"]
        assert all(phrase in text for phrase in (*wanted, *map(window_gain, shop.summary["windows"])))
    assert shop.summary["rules"][0].items() >= {"half_life": 14, "floor": 0.02}.items()


@without_charts()
def test_many_windows_are_folded_away_and_one_may_have_no_gain(shop):
    many = copy.copy(shop)
    many.summary = shop.summary | {"windows": [shop.summary["windows"][0] | {"gain": None}] * 15}
    assert "From the oldest: n/a, n/a" in words_of(many.report(), "arms")


@without_charts()
def test_a_report_to_share_names_no_item_of_the_candidates(shop):
    assert "m1-4" in shop.report()
    assert "m1-4" not in shop.report(examples=False)


def test_windows_of_hours_are_told_apart():
    windows = [{"cutoff": f"2024-05-01T{hour}:00:00Z"} for hour in (10, 16)]
    assert window_dates(windows) == ["2024-05-01 10:00", "2024-05-01 16:00"]
