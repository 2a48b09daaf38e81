"""Drop rules, counts of events and factors that are numbers, each against values worked out by hand."""

import duckdb
import pandas as pd
import pytest

import ruleagent
from ruleagent import DropRule, InputError, Rule, RuleSet
from ruleagent.rules.labels import label_of
from ruleagent.rules.vocabulary import Vocabulary

START = 1_700_000_000


def log_of(*rows):
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event", "amount"])
    return log.assign(timestamp=START + log.timestamp)


def dropping(*whens):
    return RuleSet(drop=[DropRule(id=str(number), when=when) for number, when in enumerate(whens, 1)])


def dropped(log, *whens, **options):
    return ruleagent.apply(dropping(*whens), log, **options).ra_rule.fillna("").tolist()


COPIES = log_of(
    *[("u", "a", 0, "view", None)] * 2,
    ("u", "a", 0, "buy", 2),
    ("u", "a", 2, "view", None),
    ("v", "a", 0, "view", None),
)
ORDERS = log_of(
    *[("full", "a", 0, "buy", 2), ("full", "a", 1, "view", None), ("full", "a", 5, "refund", -2)],
    *[("part", "a", 0, "buy", 2), ("part", "a", 5, "refund", -1)],
    *[("again", "a", 0, "refund", -2), ("again", "a", 5, "buy", 2)],
)
RUN = log_of(*[("u", item, time, "view", 1) for item, time in zip("abccde", (0, 0, 2, 3, 5, 9), strict=True)])


@pytest.mark.parametrize(
    ("log", "when", "wanted"),
    [
        (COPIES, "is_duplicate()", "01100"),
        (COPIES, "is_duplicate(event, amount)", "01000"),
        (COPIES, "is_duplicate(2, event)", "01010"),
        (COPIES, "amount is null and has_twin()", "11000"),
        (ORDERS, "is_reversed(amount)", "1010000"),
        (ORDERS, "is_reversed(event = 'buy', event = 'refund')", "1011100"),
        (ORDERS, "is_reversed(event = 'buy', event = 'refund', amount)", "1010000"),
        (RUN, "in_burst(4, 2)", "111110"),
        (RUN, "in_burst(5, 2) or in_action_burst(4, 2)", "000000"),
        (RUN, "in_action_burst(4, 4)", "111111"),
    ],
)
def test_each_row_signal(log, when, wanted):
    assert "".join(rule or "0" for rule in dropped(log, when)) == wanted


def test_each_rule_sees_only_what_the_earlier_ones_left():
    log = log_of(*[("u", "a", 0, "buy", 2)] * 2, ("u", "a", 5, "refund", -2))
    assert dropped(log, "is_duplicate()", "is_reversed(amount)") == ["2", "1", "2"]
    assert dropped(log, "is_reversed(amount)", "is_duplicate()") == ["", "2", ""]


def test_a_history_has_the_order_or_the_first_copy_here_and_in_sql():
    earlier, today = ORDERS[ORDERS.timestamp < START + 5], ORDERS[ORDERS.timestamp == START + 5]
    assert dropped(today, "is_reversed(amount)", history=earlier) == ["1", "", ""]
    engine = duckdb.connect()
    engine.register("events", today)
    engine.register("earlier", earlier)
    query = ruleagent.export(
        dropping("is_reversed(amount)", "is_duplicate()"), dialect="duckdb", history_table="earlier"
    )
    assert dict(engine.sql(query).project("user_id, ra_weight").fetchall()) == {
        "full": 0,
        "part": 1,
        "again": 1,
    }


def test_a_log_whose_every_row_is_dropped_comes_back_whole():
    rules = RuleSet(
        drop=(DropRule(id="all", issue="burst", when="amount > 0"),),
        rules=(Rule(id="1", by="age_days", half_life=1),),
    )
    scored = ruleagent.apply(rules, RUN)
    results = scored[["ra_weight", "ra_confidence", "ra_issue", "ra_reason"]].drop_duplicates()
    assert len(scored) == 6 and results.values.tolist() == [
        [0, 0, "burst", "Burst: amount is over 0. Dropped by rule all"]
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("drop: [{id: a, when: count() > 2}]", "count describes a pair"),
        ("drop: [{id: a, when: any(x = 1)}]", "one row at a time"),
        ("drop: [{id: a, when: x > p90}]", "take no percentile"),
        ("drop: [{id: a, when: is_reversed()}]", r"write is_reversed as is_reversed\(amount\)"),
        ("drop: [{id: a, when: 'in_burst(-1, 2)'}]", "write in_burst as"),
        ("drop: [{id: a, issue: twice, when: x = 1}]", "issue"),
        ("rules: [{id: a, when: is_duplicate(), weight: 0}]", "goes in a rule under 'drop'"),
        ("rules: [{id: a, by: count(count() > 1)}]", "columns of single events only"),
        ("rules: [{id: a, by: x, when: x > 1, weight: 2}]", "both a weight and 'by'"),
        ("drop: [{id: a, when: x = 1}]\nrules: [{id: a, by: x}]", "2 rules have the id 'a'"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=message):
        RuleSet.from_yaml(f"format_version: 3\n{text}")


@pytest.mark.parametrize(
    "text",
    [
        "drop: [{id: a, when: x = 1}]",
        "rules: [{id: a, by: x}]",
        "rules: [{id: a, kind: weak, when: x = 1, weight: 0}]",
    ],
)
def test_format_2_is_told_to_become_3(text):
    with pytest.raises(InputError, match="needs format 3"):
        RuleSet.from_yaml(f"format_version: 2\n{text}")


def test_summed_event_weights_are_the_weights():
    rule = Rule(id="1", by="count(event = 'view') + 5 * count(event = 'buy')")
    scored = ruleagent.apply(RuleSet(rules=(rule,)), COPIES)
    assert scored.ra_weight.tolist() == [8, 8, 8, 8, 1]
    assert label_of((rule,), Vocabulary()).startswith(
        "Interactions count in proportion to (the number of events where event is 'view') plus"
    )
    by_amount = ruleagent.apply(
        RuleSet(rules=(Rule(id="1", by="amount"),)), ORDERS[:5].assign(item_id=list("abcde"))
    )
    assert by_amount.ra_weight.tolist() == [2, 1, 0, 2, 0]


def test_a_doubted_rows_reason_opens_with_the_doubt_and_a_weak_rule_doubts_nothing():
    rules = RuleSet(
        rules=(
            Rule(id="view", kind="weak", when="event = 'view'", weight=0.1),
            Rule(id="slip", kind="noisy", when="item_id = 'a'", weight=0.4),
        )
    )
    doubted, weak = ruleagent.apply(rules, RUN[:2]).itertuples()
    assert (
        doubted.ra_reason.startswith("Rule slip: ")
        and doubted.ra_rule == "view"
        and doubted.ra_confidence < 0.5
    )
    assert weak.ra_reason.startswith("Rule view: ") and weak.ra_confidence >= 0.5


def test_a_rule_that_was_found_with_times_refuses_a_log_without():
    rules = RuleSet.model_validate(
        dict(dropping("is_duplicate()"))
        | {"columns": {"user": "user_id", "item": "item_id", "time": "timestamp"}}
    )
    with pytest.raises(InputError, match="is_duplicate needs a time column"):
        ruleagent.apply(rules, COPIES.drop(columns="timestamp"))
