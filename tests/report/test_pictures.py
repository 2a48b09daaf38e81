"""What each rule's picture is drawn from."""

import re
import sys
from itertools import pairwise

import numpy as np
import pytest

from helpers import invoke, matcher_of, rated_log
from pages import charts_of, quick_check, report_of, without_charts, words_of
from ruleagent import Rule, RuleSet
from ruleagent.report import charts
from ruleagent.report.charts import numeric_chart
from ruleagent.report.histograms import distribution_along_curve, distributions_of
from ruleagent.rules.amounts import Duration, Unit
from ruleagent.rules.descriptions import Description
from ruleagent.rules.judgement import judge, with_findings

SECONDS = np.random.default_rng(0).uniform(0, 60, 300).round(2)
# Each of the first 100 pairs has three rows.
PAIRS = [*range(300), *range(100), *range(100)]
LOG = {
    "user": [f"u{pair}" for pair in PAIRS],
    "item": ["a"] * len(PAIRS),
    "seconds": SECONDS[PAIRS],
    "stars": [pair % 5 / 2 for pair in PAIRS],
    "code": [(404, 200, 301)[pair // 100] for pair in PAIRS],
    "limit": [sys.float_info.max if pair % 20 == 0 else float(pair) for pair in PAIRS],
    "shelf": [f"shelf {pair % 20}" for pair in PAIRS],
    "source": ["mail" if pair < 100 else "search" for pair in PAIRS],
}


@pytest.fixture
def drawn(monkeypatch):
    """For a rule, the line and the histogram of each of its pictures."""
    calls, matcher = [], matcher_of(LOG)
    for name in ("numeric_chart", "category_chart"):
        monkeypatch.setattr(charts, name, lambda line, histogram, *_: calls.append((line, histogram)) or "")

    def draw(fields, band=None):
        path = with_findings(
            RuleSet.from_yaml(f"{{format_version: 3, rules: [{{id: a, {fields}}}]}}").rules, matcher
        )
        fires = judge(path, matcher).fires[0]
        if path[0].by:
            charts.curve_picture(path, distribution_along_curve(path[0], fires, matcher), band)
        share = fires[matcher.signals.pairs.of_event].mean()
        charts.condition_pictures(path, distributions_of(path[0], fires, matcher), band, share, len(PAIRS))
        return calls

    return draw


def ticks_of(image):
    """The labels along a chart's x-axis, with their places as shares of its width."""
    ticks = re.findall(r'id="xtick_.*?<text [^>]* x="([\d.]+)"[^>]*>([^<]*)<', charts_of(image), re.S)
    return {label: float(x) / 317 for x, label in ticks}


def dots_of(line, histogram):
    """The places of a chart's dots, as shares of the width of its line."""
    svg = charts_of(numeric_chart(line, histogram, Description("x")))
    points = re.search(r'<path d="([^"]*)"[^>]*stroke: #1c64c8; stroke-width: 2', svg)[1].split()
    start, end = float(points[1]), float(points[-2])
    dots = re.findall(r'<use [^>]* x="([\d.]+)"[^>]*fill: #1c64c8', svg)
    return [(float(x) - start) / (end - start) for x in dots]


def stretch_at(line, factor):
    values = line.values[line.factors == factor]
    return values.min(), values.max()


def test_a_weight_steps_at_its_thresholds_over_the_rows(drawn):
    [(line, histogram)] = drawn(
        "when: seconds > p50 and seconds <= 50, weight: 0.2", {"low": [0.1], "high": [0.4]}
    )
    assert stretch_at(line, 0.2) == (pytest.approx(np.median(SECONDS), abs=0.2), 50)
    assert [set(edge[line.factors == 0.2]) for edge in line.band] == [{0.1}, {0.4}]
    rows = SECONDS[PAIRS]
    assert (sum(histogram["counts"]), sum(histogram["covered"])) == (
        500,
        ((rows > np.median(SECONDS)) & (rows <= 50)).sum(),
    )


@pytest.mark.parametrize(
    ("test", "stretch"), [("< 1", (-0.25, 0.75)), ("<= 1", (-0.25, 1.25)), ("= 2", (1.75, 2.25))]
)
def test_a_step_does_not_cut_through_the_bar_of_one_value(drawn, test, stretch):
    [(line, _)] = drawn(f"when: stars {test}, weight: 0")
    assert stretch_at(line, 0) == stretch


def test_each_category_has_its_factor(drawn):
    [(line, histogram)] = drawn("when: source != 'mail', weight: 3")
    assert list(zip(histogram["labels"], histogram["counts"], line.factors, strict=True)) == [
        ("mail", 300, 1),
        ("search", 200, 3),
    ]


@pytest.mark.parametrize(
    "when",
    [
        "any(source = 'mail')",
        "code = 404",
        "source = 'mail' or seconds > 99",
        "user in ['u7'] or source = 'mail'",
    ],
)
def test_where_no_one_value_decides_covered_rows_stand_against_the_others(drawn, when):
    *others, (line, histogram) = drawn(f'when: "{when}", weight: 0.5')
    assert (line.factors.tolist(), histogram["counts"]) == ([0.5, 1], [300, 200])
    assert others and all(other is None for other, _ in others)


def test_a_named_value_always_has_a_bar_and_the_rest_are_counted(drawn):
    (line, histogram), _ = drawn("when: shelf != 'shelf 7' and seconds > 99, weight: 0.5")
    assert (histogram["labels"][0], line.factors.tolist(), histogram["more"]) == (
        "shelf 7",
        [1] + [0.5] * 7,
        12,
    )


def test_a_name_in_capitals_is_cut_sooner_so_that_it_fits():
    bars = {"labels": ["COMMENT CREATED", "listing filters"], "counts": [2, 1], "covered": [2, 0]}
    drawn = charts_of(charts.category_chart(None, bars | {"unit": "rows"}))
    assert ">listing filters<" in drawn and re.search(">COMM[A-Z]*…[A-Z]*TED<", drawn)


def test_a_column_with_the_largest_number_is_drawn():
    rule = Rule(id="a", when="limit > 100", weight=0.5)
    matcher = matcher_of(LOG)
    histograms = distributions_of(rule, judge((rule,), matcher).fires[0], matcher)
    [picture] = charts.condition_pictures((rule,), histograms, None, 0.5, len(PAIRS))
    assert picture.has_factor and ">Limit<" in charts_of(picture.image)


def test_a_curve_with_points_near_0_gets_room_for_them(drawn):
    [(line, histogram)] = drawn("by: seconds, curve: [[0.5, 0.1], [2, 1]]")
    assert np.interp([0.1, 1.25, 50], line.values, line.factors) == pytest.approx([0.1, 0.55, 1])
    first, second = dots_of(line, histogram)
    assert second - first > 1 / 6


@pytest.mark.parametrize("half_life", [0.5, 2, 5])
def test_a_steep_decay_gets_room_for_its_fall(drawn, half_life):
    [(line, histogram)] = drawn(f"by: seconds, half_life: {half_life}, floor: 0.0625")
    assert line.knots == ((half_life, 0.5), (4 * half_life, 0.0625))
    assert dots_of(line, histogram)[-1] > 1 / 4
    assert np.abs(np.diff(line.factors)).max() < 0.1


def test_a_run_shows_its_decays_and_hides_one_on_ids_without_examples(tmp_path):
    log = rated_log(users=60)
    log = log.assign(item_id=log.item_id.str[1:].astype(int) + 77_000)
    rules = (
        Rule(id="age", kind="stale", by="age_days", half_life=0.125, floor=0.0002),
        Rule(id="item", by="item_id", half_life=77_003),
    )
    run = quick_check(RuleSet(rules=rules), log, out=tmp_path / "run")
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "a half-life of 0.125, and a floor of 0.0002" in words_of(page, "rules")
    assert ">Age" in charts_of(page) and "age_days" not in charts_of(page)
    assert "77003" in words_of(page, "rules").replace(",", "")
    with without_charts():
        assert "77003" not in words_of(report_of(run, examples=False), "rules").replace(",", "")
    shown = invoke(
        "explain", tmp_path / "run", "--user", log.user_id[0], "--item", str(log.item_id[0])
    ).stdout
    assert "half-life 0.125, floor 0.0002" in shown


def ticks_between(low, high, bend, unit):
    histogram = {"edges": [low, high], "counts": [1], "unit": "rows", "logarithmic": bool(bend), "bend": bend}
    return ticks_of(charts.numeric_chart(None, histogram, Description("x", unit=unit)))


def test_lengths_of_time_are_marked_as_people_say_them():
    assert list(ticks_between(0, 3000, 1e-4, Duration("day"))) == [
        "1 min",
        "1 h",
        "1 day",
        "30 d",
        "1 year",
        "0",
    ]


@pytest.mark.parametrize(
    ("low", "high", "bend"),
    [
        (0, 40, 1),
        (2000, 50_000, 1),
        (-80, 0, 1),
        (-900, 5000, 1),
        (0, 0.3, 5e-5),
        (0, 1e100, 1),
        (1.7e9, 1.7009e9, None),
        (0, 6e-4, None),
    ],
)
def test_an_axis_has_several_labels_and_none_runs_into_another(low, high, bend):
    ticks = sorted((place, label) for label, place in ticks_between(low, high, bend, Unit()).items())
    assert len(ticks) >= 3
    for (left, first), (right, second) in pairwise(ticks):
        # A digit is about 2% of a chart wide.
        assert right - left > 0.01 * (len(first) + len(second))


def test_a_discovered_rule_has_a_band_and_a_given_one_has_none(run, curved):
    assert "The pale band" in words_of(report_of(run), "rules")
    assert "#b5d0f5" in charts_of(report_of(run))
    assert "band" not in words_of(report_of(curved), "rules")
    assert "#b5d0f5" not in charts_of(report_of(curved))
