"""Signals from who touched what, and when. Each is one SQL expression, which every engine runs."""

from functools import partial

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.rules.signals.terms import Definition

RECENCY = ("age_days", "user_age_days", "later_pairs")
ITEM_AGES = ("item_age_days", "item_idle_days")
RECENT_SHARE = "item_recent_share"
ITEM_RECENCY = (*ITEM_AGES, RECENT_SHARE)
# These count from the end of the log, unless a date is given.
DATED = ("age_days", *ITEM_RECENCY)
END_OF_LOG = "ra_end"
_untimed_signal, _timed_signal = partial(Definition, needs="log"), partial(Definition, needs="time")


def _sql_days_since(time: str) -> str:
    """The SQL for the days from a time in microseconds to the end of the log, and 0 for a later time."""
    return f"CAST(GREATEST({END_OF_LOG} - {time}, 0) AS DOUBLE) / 864e8"


def recent_share(ages: Floats, items: Ints, days: float) -> Floats:
    """For each pair, the share of its item's pairs that are at most `days` old. This needs no query."""
    return np.asarray(np.bincount(items, ages <= days)[items] / np.bincount(items)[items])


BEHAVIOUR_SIGNALS = (
    _untimed_signal(
        "user_pairs",
        "the number of items that the user touched",
        sql="count(*) OVER (PARTITION BY u)",
    ),
    _untimed_signal(
        "item_pairs",
        "the number of users who touched the item",
        sql="count(*) OVER (PARTITION BY i)",
    ),
    _untimed_signal(
        "count",
        "the number of events in the pair, or of those that meet a condition",
        parameters=("condition",),
        optional_parameters=1,
        sql="events",
    ),
    _timed_signal(
        "gap_before",
        "the seconds from the user's previous event to the pair's first",
        sql="CAST(ra_before AS DOUBLE) / 1e6",
    ),
    _timed_signal(
        "gap_after",
        "the seconds from the pair's last event to the user's next",
        sql="CAST(ra_after AS DOUBLE) / 1e6",
    ),
    _timed_signal(
        "burst_rate",
        "the most distinct times at which the user acted in the minute around one of the pair's events",
        sql="ra_rate",
    ),
    _timed_signal(
        "user_peak_rate",
        "the user's highest burst_rate",
        sql="max(ra_rate) OVER (PARTITION BY u)",
    ),
    _timed_signal(
        "same_time_pairs",
        "the most items that the user touched at the very time of one of the pair's events",
        sql="ra_at_once",
    ),
    _timed_signal(
        "age_days",
        "the days from the pair's last event to the end of the log",
        sql=_sql_days_since("last_time"),
    ),
    _timed_signal(
        "user_age_days",
        "the days from the pair's last event to its user's last",
        sql=f"CAST(GREATEST(LEAST(max(last_time) OVER (PARTITION BY u), {END_OF_LOG}) - last_time, 0) "
        "AS DOUBLE) / 864e8",
    ),
    _timed_signal(
        "later_pairs",
        "the number of the user's pairs whose last event is later",
        sql="rank() OVER (PARTITION BY u ORDER BY last_time DESC) - 1",
    ),
    _timed_signal(
        "item_age_days",
        "the days from the item's first event to the end of the log",
        sql=_sql_days_since("min(first_time) OVER (PARTITION BY i)"),
    ),
    _timed_signal(
        "item_idle_days",
        "the days from the item's last event to the end of the log",
        sql=_sql_days_since("max(last_time) OVER (PARTITION BY i)"),
    ),
    _timed_signal(
        RECENT_SHARE,
        "the share of the item's pairs whose last event is at most {} days old",
        parameters=("days",),
        searched_with=((7.0,),),
        sql=f"CAST(sum(CASE WHEN {_sql_days_since('last_time')} <= days THEN 1 ELSE 0 END) "
        "OVER (PARTITION BY i) AS DOUBLE) / count(*) OVER (PARTITION BY i)",
    ),
)
