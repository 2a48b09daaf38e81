"""Where the windows lie, and what stands in for them."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import ruleagent
from crowd import DAY, START, crowd
from helpers import TARGET, grocery_log, prepared_for, rated_log, split_of
from ruleagent import InputError
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.runs.steps.inputs import build_request
from ruleagent.runs.steps.search import SearchContext

GROCERIES = grocery_log()
LEAKY = {"gap_after", "item_age_days", "item_idle_days"}


def one_visit_each():
    log = rated_log()
    return log.assign(timestamp=START + log.user_id.astype(int) * DAY + log.index % 97)


@pytest.mark.parametrize(("horizon", "days"), [("3d", 3), ("1w", 7), ("36h", 1.5), ("2 Weeks", 14)])
def test_windows_follow_each_other_to_the_end_of_the_log_and_train_on_all_before_them(horizon, days):
    split, times = split_of(GROCERIES, horizon=horizon, repeats=True), GROCERIES.timestamp * 10**6
    folds = [*reversed(split.validation), *split.test]
    periods = [fold.holdout.period for fold in folds]
    assert len(split.validation) >= 4 and len(split.test) >= 2
    assert {end - cutoff for cutoff, end in periods} == {days * DAY * 10**6}
    assert all(earlier[1] == later[0] for earlier, later in pairwise(periods))
    assert periods[-1][1] == times.max()
    for fold, (cutoff, end) in zip(folds, periods, strict=True):
        held = GROCERIES[(times > cutoff) & (times <= end)].drop_duplicates(["user_id", "item_id"])
        assert len(fold.pairs.events) == (times <= cutoff).sum()
        assert len(fold.holdout.relevant) + sum(fold.holdout.left_out.values()) == len(held)


@pytest.mark.parametrize(("users", "horizon"), [(3000, "1d"), (900, "3d"), (120, "14d")])
def test_the_default_horizon_is_the_shortest_that_scores_enough_users_or_the_longest_that_fits(
    users, horizon
):
    split = ruleagent.inspect(crowd(users))["split"]
    assert (split["kind"], split["horizon"], split["fell_back"]) == ("backtest", horizon, False)


def test_only_a_log_of_a_few_days_gets_a_horizon_in_hours(ratings):
    brief = ratings.assign(timestamp=START + (ratings.timestamp - START) // 10)
    assert ruleagent.inspect(brief)["split"]["horizon"] == "6h"


def test_a_horizon_that_leaves_no_room_for_four_windows_is_shortened_with_a_note():
    report = ruleagent.inspect(GROCERIES, horizon="30d")
    assert report["split"]["horizon"] == "14d"
    assert "The log has no room for four windows of 30d, so they are 14d long." in report["notes"]
    assert "no room" not in str(ruleagent.inspect(GROCERIES, horizon="20d")["notes"])


def test_where_no_user_returns_the_verdict_opens_with_the_fallback():
    summary = ruleagent.train(one_visit_each(), target=TARGET, effort="light").summary
    split = summary["data"]["split"]
    assert (split["kind"], split["horizon"], split["fell_back"]) == ("time", None, True)
    assert summary["sentence"].startswith("The log is too short for a backtest, or too few users return")
    assert summary["windows"] == []


def test_under_the_fallback_no_rule_may_use_a_signal_that_exploits_it(ratings):
    def offered(log):
        scope = SearchContext.build(prepared_for(log, target=TARGET, effort="light")).learner.scope
        return {write_term(term).partition("(")[0] for term in scope.terms}

    assert offered(ratings) - offered(one_visit_each()) >= {*LEAKY, "item_recent_share"}
    leaky = ruleagent.RuleSet.from_yaml("rules: [{id: a, when: gap_after is null, weight: 0.5}]")
    with pytest.raises(InputError, match=r"cannot start from this rule file.*gap_after"):
        ruleagent.discover(one_visit_each(), rules=leaky, effort="light")


def test_a_backtest_that_was_asked_for_is_refused_rather_than_replaced():
    never = pd.DataFrame({"user": np.arange(900) // 3, "item": np.arange(900) % 40})
    with pytest.raises(InputError, match="too few users return"):
        ruleagent.inspect(never.assign(time=START + never.user * DAY), split="backtest")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"horizon": text}, "horizon: .*such as 12h, 7d or 2w")
            for text in ("7", "0d", "-1d", "1m", "soon")
        ),
        ({"horizon": "200d"}, "longer than the log, which spans 112 days"),
        ({"horizon": "7d", "split": "random"}, "Leave it out, or --split random"),
        ({"horizon": "7d", "time_col": ""}, "--horizon needs a time column"),
        ({"horizon": "7d", "valid": GROCERIES[:99]}, "--horizon makes its own validation windows"),
    ],
)
def test_a_horizon_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ruleagent.train(GROCERIES[::5], **options)


def test_a_long_tail_of_stray_rows_gets_no_windows(ratings):
    fading = ratings.copy()
    fading.loc[:99, "timestamp"] = ratings.timestamp.max() + np.arange(1, 101) * 3 * DAY
    split = split_of(fading, target=TARGET)
    assert split.kind == "backtest"
    assert min(fold.holdout.scored_users for fold in (*split.validation, *split.test)) >= 20


@pytest.mark.parametrize("days", [20, 70])
def test_a_gap_in_the_log_neither_ends_the_backtest_nor_lets_the_test_take_over_a_fifth(ratings, days):
    late = ratings.timestamp > ratings.timestamp.quantile(0.9)
    split = split_of(ratings.assign(timestamp=ratings.timestamp + late * days * DAY), horizon="1d")
    assert split.kind == "backtest"
    assert len(split.train_and_valid.events) >= 0.8 * len(ratings)


def test_a_small_sample_of_a_log_whose_users_return_is_still_backtested(ratings):
    split = prepared_for(ratings, target=TARGET, max_search_pairs=1500).split
    assert split.sample.partial and split.kind == "backtest"


def test_candidates_that_no_item_meets_in_the_end_are_refused(ratings):
    last = ratings.drop_duplicates("item_id").assign(live=0, timestamp=ratings.timestamp.max() + 1)
    with pytest.raises(InputError, match="no item meets --candidates live = 1"):
        ruleagent.train(pd.concat([ratings.assign(live=1), last]), candidates="live = 1")


def test_a_value_that_is_never_above_zero_is_named_as_the_cause(ratings):
    with pytest.raises(InputError, match="No hit in validation has a --value above 0"):
        ruleagent.train(ratings.assign(price=0), value="price")


def test_what_a_rule_file_remembers_can_be_turned_off():
    rules = ruleagent.RuleSet(horizon="7d", repeats=True, value="price", candidates="price > 1")

    def settings(**options):
        found = build_request("train", (GROCERIES, None, None), rules, None, options).settings
        return found.horizon, found.repeats, found.value, found.candidates

    assert settings(repeats=None, value=None) == ("7d", True, "price", "price > 1")
    assert settings(horizon="", repeats=False, value="", candidates="") == (None, False, None, None)


def test_check_notes_a_rule_that_exploits_a_split_within_users(ratings):
    rules = ruleagent.RuleSet(rules=[{"id": "1", "by": "item_idle_days", "half_life": 2}])
    notes = ruleagent.check(rules, ratings, target=TARGET, split="time", effort="light").summary["notes"]
    assert any("overstate the gain from item_idle_days" in note for note in notes)
