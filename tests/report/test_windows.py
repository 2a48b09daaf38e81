"""What the report and the terminal say of a backtest and its objective."""

import copy
import re

import pytest

from helpers import grocery_log
from pages import quick_check, without_charts, words_of
from ruleagent import RuleSet
from ruleagent.cli.run_display import show_run
from ruleagent.report.wording import signed_percent, window_dates

DECAY = "format_version: 3\nrules: [{id: age, kind: stale, by: age_days, half_life: 14, floor: 0.02}]"


@pytest.fixture(scope="module")
def shop():
    objective = {"repeats": True, "value": "price", "candidates": "item_id != 'm1-4'"}
    return quick_check(RuleSet.from_yaml(DECAY), grocery_log(users=60), horizon="7d", **objective)


@without_charts()
def test_both_show_the_horizon_and_the_gain_in_each_window(shop, capsys):
    show_run(shop)
    page, gains = shop.report(), [signed_percent(window["gain"]) for window in shop.summary["windows"]]
    for text in (" ".join(capsys.readouterr().out.split()), words_of(page)):
        assert all(phrase in text for phrase in ("of 7 days", *gains))
    for phrase in ("already has count too", "counts by its price", "recommended only if", "buy-again list"):
        assert phrase in words_of(page)
    assert shop.summary["rules"][0].items() >= {"half_life": 14, "floor": 0.02}.items()


@without_charts()
def test_the_windows_bars_share_a_scale_and_one_may_have_no_gain(shop):
    many, window = copy.copy(shop), shop.summary["windows"][0]
    scores = [dict.fromkeys(window["ndcg@20"], base) | {"cleaned": 0.3} for base in (0.2, 0.6, 0)]
    many.summary = shop.summary | {"windows": [window | {"ndcg@20": own} for own in scores]}
    chart = many.report().partition('<section id="windows">')[2].partition("</table>")[0]
    bars = re.findall(r'<b>(\S+)</b> <svg.*?<rect.*? x="(\S+)%" width="(\S+)%"', chart)
    drawn = {gain: (float(start), float(length)) for gain, start, length in bars}
    assert drawn == {"+50%": (50, 50), "-50%": (0, 50), "n/a": (50, 0)}
    assert "in 1 of 3 windows" in words_of(chart)


@without_charts()
def test_a_report_to_share_names_no_item_of_the_candidates(shop):
    assert "m1-4" in shop.report()
    assert "m1-4" not in shop.report(examples=False)


def test_windows_of_hours_are_told_apart():
    windows = [{"cutoff": f"2024-05-01T{hour}:00:00Z"} for hour in (10, 16)]
    assert window_dates(windows) == ["2024-05-01 10:00", "2024-05-01 16:00"]
