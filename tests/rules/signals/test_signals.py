import numpy as np
import pytest

from helpers import ROOT, matcher_of, matching, one_pair_a_row, signal
from ruleagent import InputError
from ruleagent.logs.events import Pairs
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.catalogue import CATALOGUE, usage, write_term
from ruleagent.rules.signals.in_duckdb import unsampled_totals
from ruleagent.rules.signals.table import SignalTable
from ruleagent.rules.signals.terms import Percentile

NAN = np.nan
# Pairs, in order: (a, x) with two events, (a, y), (a, z), (b, x).
LOG = {
    "user": ["a", "a", "a", "a", "b"],
    "item": ["x", "z", "y", "x", "x"],
    "time": [0, 10, 10, 86400, 172800],
    "qty": [5, 1, None, -2, 4],
    "event": ["view", "view", "view", "buy", "view"],
}
LOSSES = [[1, 1, 1, 1], [4, 3, 2, 1], [0, 2, 0, 2], [0, 0, 0, 2]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("user_pairs", [3, 3, 3, 1]),
        ("item_pairs", [2, 1, 1, 2]),
        ("count()", [2, 1, 1, 1]),
        ("gap_before", [NAN, 10, 0, NAN]),
        ("gap_after", [NAN, 0, 86390, NAN]),
        ("burst_rate", [2, 2, 2, 1]),
        ("user_peak_rate", [2, 2, 2, 1]),
        ("same_time_pairs", [1, 2, 2, 1]),
        ("age_days", [1, 172790 / 86400, 172790 / 86400, 0]),
        ("user_age_days", [0, 86390 / 86400, 86390 / 86400, 0]),
        ("later_pairs", [0, 1, 1, 0]),
        ("item_age_days", [2, 172790 / 86400, 172790 / 86400, 2]),
        ("item_idle_days", [0, 172790 / 86400, 172790 / 86400, 0]),
        ("item_recent_share(1)", [1, 0, 0, 1]),
        ("item_recent_share(0.5)", [0.5, 0, 0, 0.5]),
        ("qty", [-2, NAN, 1, 4]),
        ("min(qty)", [-2, NAN, 1, 4]),
        ("max(qty)", [5, NAN, 1, 4]),
        ("sum(qty)", [3, NAN, 1, 4]),
        ("vs_user(qty)", [-1.5, NAN, 1.5, 0]),
        ("vs_item(qty)", [-3, NAN, 0, 3]),
        ("user_mean(qty)", [-0.5, -0.5, -0.5, 4]),
        ("item_mean(qty)", [1, NAN, 1, 1]),
        ("loss_mean", [1, 2.5, 1, 0.5]),
        ("loss_early", [1, 3.5, 1, 0]),
        ("loss_last", [1, 1, 2, 2]),
        ("loss_var", [0, 1.25, 1, 0.75]),
        ("loss_var(2)", [0, 0.25, 1, 1]),
        ("loss_trend", [0, -3, 1.2, 1.8]),
        ("loss_exceeds(1.5)", [0, 3, 2, 1]),
        ("loss_exceeds(p75)", [0, 3, 0, 0]),
        ("loss_swings(0.5, 1.5)", [0, 0, 3, 1]),
        ("loss_user_rank", [1 / 3, 5 / 6, 1 / 3, 0.5]),
        ("loss_item_rank", [0.75, 0.5, 0.5, 0.25]),
        ("loss_vs_user", [0, 1.5, 0, 0]),
        ("loss_vs_item", [0.25, 0, 0, -0.25]),
    ],
)
def test_signals_match_values_worked_by_hand(name, expected):
    for log in (LOG, {column: values[::-1] for column, values in LOG.items()}):
        np.testing.assert_allclose(signal(matcher_of(log, LOSSES), name), expected, atol=1e-9)


def test_any_and_none_look_at_single_events():
    matcher = matcher_of(LOG)
    assert matching(matcher, "none(event = 'buy')") == [1, 2, 3]
    assert matching(matcher, "any(event = 'view' and qty > 4)") == [0]
    assert matching(matcher, "any(event = 'buy' and qty > 4)") == []


def test_percentiles_are_nearest_rank():
    values = np.append(np.arange(1.0, 101), NAN)
    assert [Percentile(rank).of(values) for rank in (0, 7, 95, 99.5, 100)] == [1, 7, 95, 100, 100]


def test_a_column_never_collides_with_a_signal():
    matcher = matcher_of(one_pair_a_row(user_pairs=[7, 1], count=[3, 4]))
    assert matching(matcher, "user_pairs = 1") == [0, 1]
    assert matching(matcher, '"user_pairs" = 1') == [1]
    assert matching(matcher, "count = 3 and count() = 1") == [0]


def test_the_search_is_offered_no_ids_constants_free_text_or_ignored_columns():
    rows = range(60)
    log = one_pair_a_row(
        note=[f"n{row}" for row in rows], same=[1] * 60, secret=list(rows), kind=["a", "b"] * 30
    )
    terms = list(map(write_term, matcher_of(log).signals.searchable(["secret"])))
    assert terms[:2] == ["kind", "user_pairs"]
    assert "gap_before" not in terms


def test_the_search_is_offered_no_column_that_restates_the_time():
    hours = np.arange(24 * 14)
    log = one_pair_a_row(
        timestamp=1_700_000_000 + 3600 * hours,
        day=20231114 + hours // 24,
        serial=np.where(hours % 9, hours, np.nan),
        hour=hours % 24,
        launch=hours > 320,
    )
    terms = set(map(write_term, matcher_of(log).signals.searchable(())))
    assert terms & {"day", "serial", "hour", "launch"} == {"hour", "launch"}


def test_the_search_is_offered_an_items_recency():
    terms = set(map(write_term, matcher_of(LOG).signals.searchable(())))
    assert {"item_age_days", "item_idle_days", "item_recent_share(7)"} <= terms


@pytest.mark.parametrize("name", ["age_days", "item_age_days", "item_idle_days"])
@pytest.mark.parametrize("sampled", ["a", "b"])
def test_a_samples_ages_are_those_of_the_whole_log(name, sampled):
    whole = matcher_of(LOG)
    events, chosen = whole.signals.pairs.events, np.array(LOG["user"]) == sampled
    sample = SignalTable(Pairs(events.where(chosen)), rest=unsampled_totals(events, ~chosen, [], None))
    own = np.unique(whole.signals.pairs.of_event[chosen])
    np.testing.assert_array_equal(signal(PairMatcher(sample), name), np.asarray(signal(whole, name))[own])


def test_time_signals_say_what_they_need():
    with pytest.raises(InputError, match="needs a time column"):
        matching(matcher_of(one_pair_a_row(x=[1])), "gap_before < 2")


def test_the_manual_lists_every_signal_as_the_catalogue_has_it():
    manual = (ROOT / "docs" / "rules.md").read_text("utf-8")
    for entry in CATALOGUE.values():
        if entry.needs == "rows":
            assert all(f"| `{form}` | " in manual for form in usage(entry).split(" or "))
            continue
        argument = "`days`" if "days" in entry.parameters else "value"
        assert f"| `{usage(entry)}` | {entry.meaning.format(argument)} |" in manual
