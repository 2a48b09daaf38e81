import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import matcher_of, one_pair_a_row
from ruleagent import Rule
from ruleagent.rules.amounts import Duration, factor_in_words
from ruleagent.rules.labels import labelled
from ruleagent.rules.signals.catalogue import CATALOGUE, write_term
from ruleagent.rules.signals.terms import Column, Percentile, Signal
from ruleagent.rules.vocabulary import Vocabulary

JARGON = re.compile(r"pair|percentile|more so|\bp\d|_|\{|\w\(")
ARGUMENTS = {"column": Column("rating"), "level": Percentile(90), "window": 3.0, "days": 7.0}
TERMS = [
    write_term(Signal(name, tuple(ARGUMENTS[kind] for kind in signal.parameters if kind in ARGUMENTS)))
    for name, signal in CATALOGUE.items()
    if signal.needs != "rows"
]


def vocabulary_of(**columns):
    return Vocabulary.of(matcher_of(one_pair_a_row(**columns)))


RATINGS = vocabulary_of(rating=[1, 10], price=[1, 500])
VIEWS = vocabulary_of(dwell_seconds=[1, 90], source=["autoplay", "search"], is_like=[0, 1])
ANY = Vocabulary()


def label(vocabulary, **rule):
    return labelled((Rule(id="1", **rule),), vocabulary)[0].label


@pytest.mark.parametrize(
    ("vocabulary", "when", "weight", "expected"),
    [
        (RATINGS, "rating <= 7", 0.5, "Ratings of 7 or less count half"),
        (RATINGS, "rating >= 10", 5, "Ratings of 10 count 5 times as much"),
        (RATINGS, "rating >= 4 and rating <= 6", 0.35, "Ratings of 4 to 6 count 35%"),
        (RATINGS, "user_pairs >= 300", 0.33, "Users with 300 or more items count a third as much per item"),
        (RATINGS, "item_pairs < 2", 0, "Items with 1 user are left out"),
        (
            RATINGS,
            "user_pairs > 9 and rating < 5",
            0,
            "Ratings under 5 by users with more than 9 items are left out",
        ),
        (RATINGS, "vs_user(rating) <= -2", 0.1, "Ratings at least 2 below the user's usual count a tenth"),
        (RATINGS, "loss_mean > p95", 0, "Ratings that are very hard to learn are left out"),
        (RATINGS, "price = p50", 0.5, "Ratings where price is the median count half"),
        (RATINGS, "rating != p100", 0.5, "Ratings where rating is not the highest value count half"),
        (RATINGS, "max(price) = p0", 0, "Ratings where highest price is the lowest value are left out"),
        (
            ANY,
            "none(price != p90)",
            0,
            "Interactions where price is always the value at the 90% mark are left out",
        ),
        (RATINGS, "count() != p50", 0, "Ratings where how often they happen is not the median are left out"),
        (RATINGS, "fit < 0.9", 0.5, "Ratings other than those very close to the user's taste count half"),
        (
            VIEWS,
            "source = 'autoplay' and dwell_seconds < 4",
            0,
            "Autoplay views under 4 seconds are left out",
        ),
        (VIEWS, "is_like < 1", 0.5, "Views not marked 'like' count half"),
        (VIEWS, "none(is_like = 1)", 0.5, "Views never marked 'like' count half"),
        (VIEWS, "any(is_like = 0)", 0.5, "Views not always marked 'like' count half"),
        (VIEWS, "sum(is_like) < 1", 0.5, "Views never marked 'like' count half"),
        (VIEWS, "user_mean(is_like) < 0.2", 0, "Users with a 'like' rate under 20% are left out"),
        (ANY, "hours < 2 or hours is null", 0.2, "Interactions under 2 hours (or missing) count a fifth"),
        (ANY, "none(event != 'view')", 0.25, "Interactions with only 'view' events count a quarter"),
        (ANY, "event = 'view'", 0.25, "View events count a quarter"),
        (
            ANY,
            "count() = 1 and none(event != 'view')",
            0.5,
            "Interactions with only 'view' events that happen only once count half",
        ),
        (ANY, "vs_user(hours) is null", 0.5, "Interactions with hours missing count half"),
        (RATINGS, "gap_before is null", 0.5, "Ratings that are their user's first count half"),
        (RATINGS, "gap_after is not null", 0.5, "Ratings that are not their user's last count half"),
        (ANY, "day < '2015-01-01'", 0.5, "Interactions where day is before 2015-01-01 count half"),
        (ANY, "title contains 'demo'", 0, "Interactions where title contains 'demo' are left out"),
        (
            ANY,
            "play_ms / duration_ms < 0.1",
            0,
            "Interactions with play at under 10% of duration are left out",
        ),
        (ANY, "any(event = 'order')", 3, "Interactions with an 'order' event count triple"),
        (ANY, "none(page != 'home')", 0.5, "Interactions where page is always 'home' count half"),
        (ANY, "sum(Quantity) <= 0", 0, "Interactions with a total Quantity of 0 or less are left out"),
        (ANY, "источник in ['а', 'б']", 0.5, "Interactions where источник is 'а' or 'б' count half"),  # noqa: RUF001
        (ANY, '"a {} b" is null', 0.5, "Interactions with a {} b missing count half"),
    ],
)
def test_a_weight_is_labelled_from_its_condition(vocabulary, when, weight, expected):
    assert label(vocabulary, when=when, weight=weight) == expected


@pytest.mark.parametrize(
    ("by", "curve", "expected"),
    [
        (
            "age_days",
            [(0, 1), (30, 0.5), (200, 0.1)],
            "A rating counts half after a month, and a tenth after 200 days",
        ),
        (
            "age_days",
            [(0, 0.4), (7, 1)],
            "Recent ratings count less: 40% at 0 days",
        ),
        (
            "rating",
            [(2, 0.2), (4, 0.2), (7, 0.5), (9, 1)],
            "Low ratings count less: a fifth at 4 or less, and half at 7",
        ),
        (
            "rating",
            [(1, 0.2), (7, 1), (10, 0.6)],
            "Ratings of 7 count in full, and others as little as a fifth",
        ),
        ("rating", [(1, 1), (5, 0.33), (10, 1)], "Ratings of 5 count a third, and more on either side"),
        (
            "price",
            [(9, 1), (99, 0)],
            "Ratings with high price count less: nothing at 99 or more",
        ),
        ("rating", [(4, 0.2), (9, 1), (10, 0.85)], "Low ratings count less: a fifth at 4 or less"),
        ("rating", [(6, 1), (10, 3)], "High ratings count more: triple at 10"),
        ("age_days", [(0, 0.8), (10, 1), (150, 0.17)], "A rating counts 17% after 5 months"),
        ("age_days", [(0, 1), (90, 0.2), (180, 0.25)], "Old ratings count less: a fifth at 3 months"),
        (
            "user_age_days",
            [(0, 1), (1, 0.6), (30, 0.3), (300, 0.1)],
            "A user's older ratings count less: 60% after a day, and a tenth after 10 months",
        ),
        (
            "user_pairs",
            [(10, 1), (30, 0.5), (1200, 0.2)],
            "Ratings by heavy users count less: half at 30 items, and a fifth at 1,200 or more",
        ),
        ("item_pairs", [(1, 0.3), (20, 1)], "Ratings for rare items count less: 30% at 1 user"),
        (
            "vs_user(rating)",
            [(-2, 0.3), (0, 0.7), (1, 1)],
            "Ratings below the user's usual count less: 30% at 2 below, and 70% at the usual",
        ),
        ("fit", [(0.1, 0.3), (0.5, 1)], "Ratings count as little as 30% when far from the user's taste"),
    ],
)
def test_a_curve_is_labelled_by_its_telling_points(by, curve, expected):
    assert label(RATINGS, by=by, curve=curve) == expected


def test_a_curve_keeps_its_condition_and_one_on_a_flag_reads_as_a_condition():
    narrowed = label(VIEWS, when="source = 'autoplay'", by="dwell_seconds", curve=[(2, 0.1), (60, 1)])
    assert narrowed == "Short autoplay views count less: a tenth at 2 seconds or less"
    assert label(VIEWS, by="max(is_like)", curve=[(0, 0.5), (1, 1)]) == "Views never marked 'like' count half"


def test_a_child_is_true_on_its_own_and_a_group_names_its_column():
    children = (Rule(id="1.1", when="source = 'email'", weight=0.5),)
    (group,) = labelled((Rule(id="1", when="dwell_seconds < 60", children=children),), VIEWS)
    assert group.label == "How much views under a minute count depends on source"
    assert group.children[0].label == "Email views under a minute count half"


@pytest.mark.parametrize("term", TERMS)
def test_every_signal_of_the_catalogue_has_plain_words(term):
    tests = ("< 2", ">= 30", "> p95", "<= p80", "= 3", "!= 3", "in [1, 2]", "is null")
    rules = [Rule(id="1", when=f"{term} {test}", weight=0.5) for test in tests]
    rules += [Rule(id="1", by=term, curve=[(1, 1), (20, 0.5), (300, 0.2)]), Rule(id="1", children=rules[:1])]
    for rule in labelled(tuple(rules), RATINGS):
        assert not JARGON.search(rule.label + rule.why), rule
        assert len(rule.label) <= 100


@given(
    st.sampled_from(TERMS), st.lists(st.sampled_from([0, 0.1, 0.35, 0.5, 1, 2, 5]), min_size=2, max_size=5)
)
def test_a_curves_label_names_only_its_own_factors_and_an_extreme_one(term, factors):
    text = label(RATINGS, by=term, curve=[(7 * place, factor) for place, factor in enumerate(factors)])
    named = {factor for factor in (0, 0.1, 0.35, 0.5, 1, 2, 5) if f" {factor_in_words(factor)}" in text}
    assert (min(factors) if min(factors) < 1 else max(factors)) in named
    assert named <= set(factors)


@pytest.mark.parametrize(
    ("unit", "value", "expected"),
    [
        (Duration("day"), 365, "a year"),
        (Duration("day"), 14, "2 weeks"),
        (Duration("day"), 0.5, "12 hours"),
        (Duration("day"), 3000, "about 8.2 years"),
        (Duration("second"), 90, "90 seconds"),
        (Duration("second"), 50_000, "about 14 hours"),
        (Duration("millisecond", "hour"), 1500, "1.5 seconds"),
        (Duration("hour", "hour"), 2400, "2,400 hours"),
    ],
)
def test_lengths_of_time_are_in_human_units(unit, value, expected):
    assert unit.exactly(value) == expected


def test_a_factor_is_never_rounded_without_saying_so():
    assert list(map(factor_in_words, (0.35, 0.49, 0.9999))) == ["35%", "49%", "about 100%"]


def test_a_row_is_named_only_where_the_log_leaves_no_doubt():
    assert vocabulary_of(rating=[1, 5], event=["rate", "view"]).noun == "interaction"
    assert vocabulary_of(rating=[1, 5, None]).noun == "interaction"
    assert vocabulary_of(Stars=[1, 5]).noun == "rating"


@pytest.mark.parametrize("kind", ["noisy", "malicious", "stale", "balance"])
def test_why_calls_no_stale_or_balanced_row_noise(kind):
    (rule,) = labelled((Rule(id="1", kind=kind, when="user_pairs > 9", weight=0.5),), RATINGS)
    assert ("not noise" in rule.why) == (kind in ("stale", "balance"))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (
            {"by": "age_days", "half_life": 10, "floor": 0.02},
            "An interaction counts half as much every 10 days, down to 2%",
        ),
        (
            {"when": "event = 'view'", "by": "age_days", "half_life": 0.25},
            "View events count half as much every 6 hours",
        ),
        (
            {"by": "item_age_days", "half_life": 7, "floor": 0.1},
            "Interactions for old items count less: half as much every week, down to a tenth",
        ),
        (
            {"by": "later_pairs", "half_life": 20},
            "A user's older interactions count less: half as much for every 20 newer items",
        ),
        ({"by": "loss_mean", "half_life": 1}, "Interactions count less when hard to learn"),
        (
            {"when": "item_idle_days >= 30", "weight": 0.5},
            "Items last seen a month ago or more count half as much per user",
        ),
        (
            {"when": "item_recent_share(7) < 0.1", "weight": 0},
            "Items with under 10% of their users in the last week are left out",
        ),
    ],
)
def test_a_decay_and_an_items_recency_in_words(rule, expected):
    assert label(ANY, **rule) == expected


@pytest.mark.parametrize("term", TERMS)
def test_a_decay_on_any_signal_has_plain_words(term):
    assert not JARGON.search(label(RATINGS, by=term, half_life=0.5, floor=0.05))
