import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruleagent
from helpers import matcher_of, one_pair_a_row
from ruleagent import DropRule, Rule, RuleSet
from ruleagent.rules.amounts import Count, Duration, Offset, Share, Unit, factor_in_words
from ruleagent.rules.curves import interpolate_curve
from ruleagent.rules.descriptions import OF_COLUMN, SIGNALS
from ruleagent.rules.labels import labelled
from ruleagent.rules.parser import parse_condition, parse_term
from ruleagent.rules.reasons import drop_reason
from ruleagent.rules.signals.catalogue import CATALOGUE, write_term
from ruleagent.rules.signals.terms import Column, Percentile, Signal
from ruleagent.rules.vocabulary import Vocabulary

JARGON = re.compile(r"pair|percentile|\bp\d|_|\{|\w\(|null|\de-|\0")
ARGUMENTS = {"column": Column("rating"), "level": Percentile(90), "window": 3.0, "days": 7.0}
TERMS = [
    write_term(Signal(name, tuple(ARGUMENTS[kind] for kind in signal.parameters if kind in ARGUMENTS)))
    for name, signal in CATALOGUE.items()
    if signal.needs != "rows"
]


def vocabulary_of(**columns):
    return Vocabulary.of(matcher_of(one_pair_a_row(**columns)))


RATINGS = vocabulary_of(rating=[1, 7, 10], price=[1, None, 500])
VIEWS = vocabulary_of(dwell_seconds=[1, 90], source=["autoplay", "search"], is_like=[0, 1])
ANY = Vocabulary()


def label(vocabulary, **rule):
    return labelled((Rule(id="1", **rule),), vocabulary)[0].label


@pytest.mark.parametrize(
    ("vocabulary", "when", "expected"),
    [
        (ANY, "rating >= 4 and rating <= 6", "rating is at least 4 and at most 6"),
        (ANY, "user_pairs >= 3000", "the user has at least 3,000 items"),
        (ANY, "item_pairs < 2", "the item has fewer than 2 users"),
        (ANY, "vs_user(rating) <= -2", "rating is at least 2 below the user's median"),
        (ANY, "vs_user(rating) < 2", "rating is not as much as 2 above the user's median"),
        (ANY, "vs_item(dwell_seconds) < 0", "dwell is below the item's median"),
        (ANY, "price > p95", "price is in the highest 5% of the log"),
        (ANY, "price <= p20", "price is in the lowest 20% of the log (with ties)"),
        (ANY, "price >= p50", "price is at or above the median"),
        (ANY, "rating != p100", "rating is not the highest value"),
        (ANY, "source = 'ad' and dwell_ms < 4000", "source is 'ad' and dwell is under 4 seconds"),
        (ANY, "(a < 1 or b < 1) and c < 1", "(a is under 1 or b is under 1) and c is under 1"),
        (VIEWS, "is_like < 1", "'like' is false"),
        (VIEWS, "max(is_like) = 0", "the user has no event on the item where 'like' is true"),
        (VIEWS, "min(is_like) = 0", "the user has an event on the item where 'like' is false"),
        (VIEWS, "user_mean(is_like) < 0.2", "the user's 'like' rate is under 20%"),
        (ANY, "hours < 2 or hours is null", "hours is under 2 or missing"),
        (ANY, "none(event != 'view')", "the user has only 'view' events on the item"),
        (ANY, "count(tab = 1) > 2", "the user has more than 2 events on the item where tab is 1"),
        (ANY, "gap_after is null", "the user has no next action"),
        (ANY, "gap_before is not null", "the user has a previous action"),
        (
            ANY,
            "age_days < 0.0002",
            "the user last acted on the item under 17.28 seconds before the log's end",
        ),
        (ANY, "item_recent_share(7) < 0.1", "the item had under 10% of its users in the log's last 7 days"),
        (ANY, "day < '2015'", "day is before 2015"),
        (ANY, "rating >= '8'", "rating is at least 8"),
        (ANY, "played < '00:00:03'", "played is under 00:00:03"),
        (ANY, "title not contains 'demo'", "title does not contain 'demo'"),
        (ANY, "play_ms / duration_ms < 0.1", "play is under 10% of duration"),
        (ANY, "play_ms * 2 - price > 0", "(play (milliseconds) times 2) minus price is over 0"),
        (ANY, "sum(Quantity) <= 0", "the user's total Quantity for the item is at most 0"),
        (ANY, "item_id in [12607, 20000]", "item id is 12607 or 20000"),
        (ANY, "item_id != 20000", "item id is not 20000"),
        (ANY, "item_id in [1, 2, 3, 4, 5]", "item id is one of 5 listed values"),
        (ANY, "score < 0.00009", "score is under 0.00009"),
        (ANY, 'max("a {} b") < 1', "the user's highest a {} b for the item is under 1"),
    ],
)
def test_a_condition_in_words(vocabulary, when, expected):
    assert vocabulary.condition_in_words(parse_condition(when)) == expected


def test_a_column_that_differs_within_a_pair_is_named_as_the_latest():
    vocabulary = Vocabulary.of(matcher_of({"user": ["u", "u"], "item": ["a", "a"], "source": ["ad", "mail"]}))
    assert label(vocabulary, when="source = 'ad'", weight=0) == (
        "Interactions are left out if the user's latest source for the item is 'ad'"
    )
    assert label(vocabulary, when="any(source = 'ad')", weight=0.25) == (
        "Interactions count 25% if the user has an event on the item where source is 'ad'"
    )


@pytest.mark.parametrize(
    ("by", "curve", "expected"),
    [
        ("rating", [(2, 0.2), (3, 0.2), (4, 1)], "less if rating is under 4, falling to 20% at 3 or less"),
        ("rating", [(6, 1), (10, 3)], "more if rating is over 6, rising to 300% at 10"),
        (
            "rating",
            [(1, 0.05), (7, 0.1), (8, 0.6), (9, 0.6), (10, 1)],
            "in full only if rating is 10, falling to 60% at both 9 and 8, 10% at 7 and 5% at 1",
        ),
        (
            "rating",
            [(1, 0.2), (7, 1), (10, 0.6)],
            "20% if rating is 1, rising to 100% at 7, then falling to 60% at 10",
        ),
        (
            "vs_user(rating)",
            [(-2, 0.05), (0, 0.3), (2, 1)],
            "in full only if rating is at least 2 above the user's median, "
            "falling to 30% at the median and 5% at 2 below or lower",
        ),
        (
            "gap_after",
            [(0, 0.1), (174, 0.3), (2_000_000, 1)],
            "in full only if the user's next action came at least 23.15 days after, "
            "falling to 30% at 2.9 minutes and 10% at 0 seconds; in full if the user has no next action",
        ),
        (
            "age_days",
            [(0, 1), (90, 0.2), (180, 0.25)],
            "in full only if the user last acted on the item just before the log's end, "
            "falling to 20% at 90 days, then rising to 25% at 180 days or more",
        ),
        (
            "item_pairs",
            [(15, 1), (50, 0.7), (80, 0.7), (90, 0.6), (270, 0.3)],
            "in full only if the item has at most 15 users, "
            "falling to 70% at 50 users and 30% at 270 users or more",
        ),
        (
            "price",
            [(9, 0.8), (99, 0)],
            "80% if price is at most 9, falling to 0% at 99 or more; in full if price is missing",
        ),
        ("price", [(9, 0.5), (99, 0.5)], "50% if price is filled in; in full if price is missing"),
    ],
)
def test_a_curve_is_told_from_one_end_to_the_other(by, curve, expected):
    assert label(RATINGS, by=by, curve=curve) == f"Ratings count {expected}"


@given(
    st.lists(st.sampled_from([0, 0.1, 0.35, 0.5, 0.9, 1, 2]), min_size=2, max_size=8).filter(
        lambda own: len(set(own)) > 1
    )
)
def test_a_curve_can_be_read_back_from_its_label(factors):
    curve = tuple(enumerate(factors, 1))
    text = label(ANY, by="x", curve=curve)
    opening, _, course = text.partition(", ")
    start = re.search(r"(?:(\d+)% )?if x is \D+(\d+)$", opening)
    told = {int(start[2]): int(start[1] or 100) / 100}
    for percent, *places in re.findall(r"(\d+)% at (?:both )?(\d+)(?: and (\d+)(?![\d%]))?", course):
        told |= {int(place): int(percent) / 100 for place in filter(None, places)}
    assert set(told.items()) <= set(curve) and {min(factors), max(factors)} <= set(told.values())
    errors = np.abs(interpolate_curve(sorted(told.items()), np.arange(1.0, len(factors) + 1)) - factors)
    assert (errors / np.maximum(factors, 1) <= 0.1 + 1e-9).all() or "more bends" in text
    if "in full only" in text:
        assert list(told.values()).count(1) == 1 == max(factors)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (
            {"by": "age_days", "half_life": 0.25, "floor": 0.02},
            "Views count in full only if the user last acted on the item just before the log's end, "
            "halving with every 6 hours, down to 2%",
        ),
        (
            {"when": "source = 'ad'", "by": "later_pairs", "half_life": 20},
            "Where source is 'ad', views count in full only if the user has since acted on 0 other items, "
            "halving with every rise of 20 other items",
        ),
        ({"by": "price"}, "Views count in proportion to price: 100% at 1, 200% at 2, and so on"),
        ({"by": "is_like", "curve": [(0, 0.5), (1, 1)]}, "Views count 50% if 'like' is false"),
    ],
)
def test_a_decay_a_bare_term_and_a_curve_on_a_flag(rule, expected):
    assert label(VIEWS, **rule) == expected


def test_a_child_is_true_on_its_own_and_a_group_names_its_column():
    children = (Rule(id="1.1", when="source = 'email'", weight=0.5),)
    (group,) = labelled((Rule(id="1", when="dwell_seconds < 60", children=children),), VIEWS)
    assert group.label == "Where dwell is under 60 seconds, how much views count depends on source"
    assert group.children[0].label == "Views count 50% if dwell is under 60 seconds and source is 'email'"


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        ("x < 3", "x < 5", "under 3"),
        ("x < 5", "x <= 3", "at most 3"),
        ("x > 3", "x >= 3", "over 3"),
        ("x > p95", "x > p90", "in the highest 5% of the log"),
        ("x < p10", "x < 5", "in the lowest 10% of the log and under 5"),
    ],
)
def test_a_child_keeps_the_tighter_threshold(parent, child, expected):
    (rule,) = labelled((Rule(id="1", when=parent, children=(Rule(id="2", when=child, weight=0.5),)),), ANY)
    assert rule.children[0].label == f"Interactions count 50% if x is {expected}"


def test_a_label_says_where_a_relative_may_give_less():
    children = (Rule(id="2", when="y < 1", weight=0.1), Rule(id="3", when="z < 1", weight=0.8))
    (parent,) = labelled((Rule(id="1", when="x < 1", weight=0.5, children=children),), ANY)
    endings = [rule.label.partition(", ")[2] for rule in (parent, *parent.children)]
    assert endings == ["unless a narrower rule gives less", "", "unless a broader rule gives less"]


def test_every_signal_of_the_catalogue_has_one_description():
    assert sorted([*SIGNALS, *OF_COLUMN]) == sorted([*CATALOGUE, "latest"])


@pytest.mark.parametrize("term", TERMS)
def test_every_signal_of_the_catalogue_has_plain_words(term):
    tests = ("< 0.00002", ">= 30", "> p95", "<= p80", "= 3", "!= 3", "in [1, 2]", "is null")
    rules = [Rule(id="1", when=f"{term} {test}", weight=0.5) for test in tests]
    rules += [Rule(id="1", by=term, curve=[(1, 1), (20, 0.5), (300, 0.2)]), Rule(id="1", children=rules[:1])]
    rules += [Rule(id="1", by=term, half_life=0.5, floor=0.05), Rule(id="1", by=term)]
    texts = [rule.label + rule.why for rule in labelled(tuple(rules), RATINGS)]
    texts += [RATINGS.fact_in_words(parse_term(term), value) for value in (9.16e-05, None)]
    assert not JARGON.search(" ".join([*texts, RATINGS.words_for(parse_term(term)).axis_title]))


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("is_duplicate(2, page)", "the row is a copy of an earlier one"),
        ("in_burst(20, 300)", "the row is in a run of 20 or more items with no pause over 5 minutes"),
        ("is_reversed(n) and n < 0", "the order was returned or cancelled in full and n is under 0"),
        (
            "speed_suspicion() > 0.5",
            "the suspicion (0 to 1) that the account acts at an inhuman speed is over 0.5",
        ),
    ],
)
def test_a_drop_rule_without_a_label_is_told_in_words(when, expected):
    assert drop_reason(DropRule(id="a", when=when)) == f"Other: {expected}. Dropped by rule a"


@pytest.mark.parametrize(
    ("unit", "value", "expected"),
    [
        (Duration("day"), 0.5, "12 hours"),
        (Duration("day"), 9.16e-05, "7.914 seconds"),
        (Duration("day"), 3000, "8.219 years"),
        (Duration("second"), 1, "1 second"),
        (Duration("second"), 7425, "2.063 hours"),
        (Duration("millisecond"), 1500, "1.5 seconds"),
        (Offset(Duration("second")), -300, "5 minutes below"),
        (Offset(Unit()), 0.5, "0.5 above"),
        (Count("user"), 1, "1 user"),
        (Share(), 0.07, "7%"),
    ],
)
def test_amounts_are_in_human_units(unit, value, expected):
    assert unit.exactly(value) == unit.rounded(value) == expected


def test_a_reason_gives_each_value_in_the_unit_that_suits_it():
    log = {
        "user": ["u"] * 4,
        "item": list("abcd"),
        "timestamp": 1_700_000_000 + np.array([0, 1, 601, 259_801]),
    }
    rule = Rule(id="1", when="gap_after < 300000 or gap_after is null", weight=0.5)
    reasons = ruleagent.apply(RuleSet(rules=(rule,)), pa.table(log))["ra_reason"].to_pylist()
    assert reasons == [
        *(
            f"Rule 1: the user's next action came {gap} after (under 3.472 days)"
            for gap in ("1 second", "10 minutes", "3 days")
        ),
        "Rule 1: the user has no next action",
    ]


def test_a_factor_is_never_rounded_without_saying_so():
    assert list(map(factor_in_words, (0.35, 0.9999, 1e-9))) == ["35%", "about 100%", "under 0.01%"]


def test_a_row_is_named_only_where_the_log_leaves_no_doubt():
    assert vocabulary_of(rating=[1, 5], event=["rate", "view"]).noun == "interaction"
    assert vocabulary_of(rating=[1, 5, None]).noun == "interaction"
    assert vocabulary_of(Stars=[1, 5]).noun == "rating"


@pytest.mark.parametrize("kind", ["noisy", "malicious", "stale", "balance"])
def test_why_calls_no_stale_or_balanced_row_noise(kind):
    (rule,) = labelled((Rule(id="1", kind=kind, when="user_pairs > 9", weight=0.5),), RATINGS)
    assert ("not noise" in rule.why) == (kind in ("stale", "balance"))
