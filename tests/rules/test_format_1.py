"""Files of format 1 give the weights that release 1 gave, which are those written here."""

import duckdb
import pandas as pd
import pytest

import ruleagent
from awkward import as_a_run_judges
from ruleagent import RuleSet

LOG = pd.DataFrame(
    {
        "user": ["u"] * 4,
        "item": list("abcd"),
        "time": ["2020-01-31", "2020-02-01T00:00:00Z", "2020-02-01 12:00", "2020-02-01T01:00+02:00"],
        "fit": [1, 2, 3, 4],
        "contains": ["nuts", "milk", "text", "nuts"],
    }
)
ROLES = {"user_col": "user", "item_col": "item", "time_col": "time"}


def rule_file(*conditions, opening=""):
    rules = (f"- id: r{n}\n  when: {when}\n  weight: {0.5 / n}\n" for n, when in enumerate(conditions, 1))
    return RuleSet.from_yaml(f"{opening}\nrules:\n{''.join(rules)}")


@pytest.mark.parametrize(
    ("rules", "weights"),
    [
        (rule_file("fit > 1", "fit > p50"), [1, 0.5, 0.25, 0.25]),
        (rule_file("any(fit = 2) or max(fit) = 3", opening="format_version: 1"), [1, 0.5, 0.5, 1]),
        (rule_file("(contains = 'nuts') and fit < 2", "contains in ['text']"), [0.5, 1, 0.25, 1]),
        (rule_file("fit > 3", opening="keep: time >= '2020-02-01' and fit > 0"), [None, 1, 1, None]),
    ],
)
def test_a_file_keeps_its_weights_once_it_is_converted(rules, weights):
    assert rules.format_version == 3 and rules.upgraded() == rules
    assert RuleSet.from_yaml(rules.to_yaml()) == rules
    assert [row[0] for row in as_a_run_judges(rules, LOG, **ROLES)] == weights
    assert ruleagent.apply(rules, LOG, **ROLES).ra_weight.replace(float("nan"), None).tolist() == weights
    with duckdb.connect() as engine:
        engine.register("events", LOG)
        exported = engine.sql(ruleagent.export(rules, dialect="duckdb", **ROLES))
        assert [row[-2] for row in sorted(exported.fetchall())] == weights


@pytest.mark.parametrize("opening", ["", "format_version: 2"])
def test_every_format_compares_dates_as_times(opening):
    rules = rule_file("time <= '2020-02-01'", opening=opening)
    day_first = ["31/01/2020", "25/12/1999", "02/02/2020", "30/01/2020"]
    for time in (
        LOG.time.replace("2020-02-01 12:00", "2020-02-02"),
        day_first,
        [1_580_000_000, 10**9, 1_600_000_000, 1_580_515_200],
    ):
        assert ruleagent.apply(rules, LOG.assign(time=time)).ra_weight.tolist() == [0.5, 0.5, 1, 0.5]


def test_a_percentile_of_a_column_named_fit_can_be_frozen():
    found = "{share: 0.5, percentiles: {fit p50: 3}}"
    rules = RuleSet.from_yaml(f"rules: [{{id: a, when: fit > p50, weight: 0, found: {found}}}]")
    assert ruleagent.apply(rules, LOG, freeze=True).ra_weight.tolist() == [1, 1, 1, 0]
