"""Where the windows lie, and what stands in for them."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import ruleagent
from crowd import DAY, START, crowd
from helpers import TARGET, grocery_log, prepared_for, rated_log, split_of
from ruleagent import InputError
from ruleagent.signals.catalogue import write_term
from ruleagent.workflow.search import Groundwork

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
    assert summary["sentence"].startswith("Too few users return")
    assert summary["windows"] == []


def test_under_the_fallback_no_rule_may_use_a_signal_that_exploits_it(ratings):
    def offered(log):
        scope = Groundwork.laid(prepared_for(log, target=TARGET, effort="light")).learner.scope
        return {write_term(term).partition("(")[0] for term in scope.terms}

    assert offered(ratings) - offered(one_visit_each()) >= {*LEAKY, "item_recent_share"}
    leaky = ruleagent.RuleSet.from_yaml("rules: [{id: a, when: gap_after is null, weight: 0.5}]")
    with pytest.raises(InputError, match=r"cannot start from this rule file.*gap_after"):
        ruleagent.discover(one_visit_each(), rules=leaky, effort="light")


def test_a_backtest_that_was_asked_for_is_refused_rather_than_replaced():
    never = pd.DataFrame({"user": np.arange(900) // 3, "item": np.arange(900) % 40})
    with pytest.raises(InputError, match="Too few users return for a backtest"):
        ruleagent.inspect(never.assign(time=START + never.user * DAY), split="backtest")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"horizon": each}, "horizon: .*such as 12h, 7d or 2w")
            for each in ("7", "0d", "-1d", "1m", "soon")
        ),
        ({"horizon": "200d"}, "longer than the log, which spans 112 days"),
        ({"horizon": "7d", "split": "random"}, "Leave it out, or --split random"),
        ({"horizon": "7d", "time_col": ""}, "--horizon needs a time column"),
        ({"horizon": "7d", "valid": GROCERIES[:99]}, "--horizon makes its own validation windows"),
    ],
)
def test_a_horizon_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ruleagent.train(GROCERIES, **options)
