"""Decay by a half-life, the keys of format 3, and files of the formats before it."""

import duckdb
import pandas as pd
import pytest

import ruleagent
from awkward import as_a_run_judges
from ruleagent import InputError, Rule, RuleSet
from ruleagent.rules.schema import NO_FACTOR, factors_of

# The items are 3, 2, 1 and 0 days old, whatever the columns of those names say.
LOG = pd.DataFrame(
    {
        "user_id": "u",
        "item_id": list("abcd"),
        "timestamp": pd.date_range("2024-01-01", periods=4),
        "item_age_days": [0, 10, 20, 30],
        "item_idle_days": [5, 5, 0, 0],
    }
)


def rule_file(fields, opening="format_version: 3"):
    return RuleSet.from_yaml(f"{opening}\nrules: [{{id: a, {fields}}}]")


def weights(rules, log=LOG):
    """Once a run, `apply` and the exported query are seen to agree on them."""
    judged = [row[0] for row in as_a_run_judges(rules, log)]
    assert ruleagent.apply(rules, log).ra_weight.tolist() == pytest.approx(judged, rel=1e-12, abs=0)
    with duckdb.connect() as engine:
        engine.register("events", log)
        rows = engine.sql(ruleagent.export(rules, dialect="duckdb")).order("item_id").fetchall()
    assert [row[-2] for row in rows] == pytest.approx(judged, rel=1e-12, abs=0)
    return judged


@pytest.mark.parametrize(
    ("floor", "expected"),
    [("", [1, 1, 1, 0.5**0.5, 0.5, 2**-20, 2**-100]), (", floor: 0.6", [1, 1, 1, 0.5**0.5, 0.6, 0.6, 0.6])],
)
def test_a_factor_halves_with_every_half_life_and_never_reaches_0(floor, expected):
    log = pd.DataFrame({"user_id": "u", "item_id": range(7), "x": [None, -3, 0, 7, 14, 280, 1e300]})
    assert weights(rule_file(f"by: x, half_life: 14{floor}"), log) == pytest.approx(expected, abs=0)


def test_a_reason_does_not_round_a_small_factor_to_0():
    rules = rule_file("by: age_days, half_life: 0.25")
    reasons = [
        "Rule a: the user last acted on the item 3 days before the log's end (x<0.001)",
        "Rule a: the user last acted on the item 2 days before the log's end (x0.004)",
    ]
    assert [row[2] for row in as_a_run_judges(rules, LOG)][:2] == reasons
    assert ruleagent.apply(rules, LOG).ra_reason.tolist()[:2] == reasons


def test_a_decay_spans_1_to_its_floor_and_can_be_stripped():
    rule = Rule(id="a", by="age_days", half_life=14, floor=0.02)
    assert (factors_of(rule), factors_of(rule.model_copy(update={"floor": None}))) == ([1, 0.02], [1, 0])
    assert rule.model_copy(update=NO_FACTOR).model_dump(exclude_defaults=True) == {"id": "a"}


def test_how_rules_were_judged_is_saved_and_needs_no_column_when_they_are_applied():
    keys = "horizon: 7d\nrepeats: true\nvalue: price * quantity\ncandidates: in_stock = true\n"
    rules = rule_file("by: age_days, half_life: 1, floor: 0.2", f"format_version: 3\n{keys}")
    assert rules.to_yaml().startswith(f"format_version: 3\n{keys}") and "half_life: 1\n" in rules.to_yaml()
    assert RuleSet.from_yaml(rules.to_yaml()) == rules
    assert weights(rules) == [0.2, 0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("half_life: 1", "has a half_life, but not what it follows"),
        ("by: x, half_life: 0", "greater than 0"),
        ("by: x, half_life: 14d", "half_life: .*number"),
        ("by: x, half_life: 1, floor: 1", "less than 1"),
        ("by: x, half_life: 1, floor: -0.1", "floor"),
        ("by: x, curve: [[0, 1], [1, 0]], floor: 0.1", "a floor but no half_life"),
        ("by: x, curve: [[0, 1], [1, 0]], half_life: 1", "both a curve and a half_life"),
        ("when: x > 1, weight: 0.5, by: x, half_life: 1", "both a weight and a half_life"),
        ("by: item_recent_share(), half_life: 1", r"as item_recent_share\(days\)"),
        ("by: item_recent_share(0), half_life: 1", "days must be above 0"),
    ],
)
def test_a_malformed_decay_names_its_cause(fields, message):
    with pytest.raises(InputError, match=message):
        rule_file(fields)


@pytest.mark.parametrize("opening", ["", "format_version: 1", "format_version: 2"])
@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ("by: age_days, half_life: 1", ""),
        ("when: item_recent_share(7) < 1, weight: 0", ""),
        ("when: x < 1, weight: 0", "horizon: 7d"),
    ],
)
def test_an_older_format_refuses_what_is_new_and_says_what_to_write(opening, fields, key):
    with pytest.raises(
        InputError, match=r"needs format 3.*'format_version: 3'.*item_idle_days is the signal"
    ):
        rule_file(fields, f"{opening}\n{key}")


@pytest.mark.parametrize(
    ("version", "fields", "expected"),
    [
        (1, "when: item_age_days > 5 and item_idle_days > 0, weight: 0.5", [1, 0.5, 1, 1]),
        (2, "when: max(item_age_days) > 25 or item_idle_days > 0, weight: 2", [2, 2, 1, 2]),
        (2, "by: item_age_days + item_idle_days, curve: [[0, 1], [40, 0]]", [0.875, 0.625, 0.5, 0.25]),
        (2, "children: [{id: b, when: item_age_days > p50, weight: 0}]", [1, 1, 0, 0]),
    ],
)
def test_in_an_older_file_the_new_names_stay_columns(version, fields, expected):
    rules = rule_file(fields, f"format_version: {version}")
    rewritten = RuleSet.from_yaml(rules.upgraded().to_yaml())
    assert rewritten.format_version == 3
    assert weights(rules) == weights(rewritten) == expected


def test_an_older_files_percentile_of_such_a_column_can_be_frozen():
    found = "{share: 0.5, percentiles: {item_age_days p50: 25}}"
    rules = rule_file(f"when: item_age_days > p50, weight: 0, found: {found}", "format_version: 2")
    assert ruleagent.apply(rules, LOG, freeze=True).ra_weight.tolist() == [1, 1, 1, 0]


def test_one_rule_can_read_the_signal_and_the_column_of_one_name():
    rules = rule_file("""when: '"item_age_days" > 5', by: item_age_days, half_life: 1""")
    assert weights(rules) == [1, 0.25, 0.5, 1]


def test_an_older_file_that_means_the_signal_is_told_how_to_get_it():
    rules = rule_file("when: item_age_days > 1, weight: 0", "format_version: 2")
    with pytest.raises(InputError, match="without quotes, in a rule with 'format_version: 3'"):
        ruleagent.apply(rules, LOG.drop(columns="item_age_days"))
