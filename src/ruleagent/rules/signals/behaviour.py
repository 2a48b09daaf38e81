"""Signals from who touched what, and when. Each is one SQL expression, which every engine runs."""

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


def _days_since(time: str) -> str:
    return f"CAST(GREATEST({END_OF_LOG} - {time}, 0) AS DOUBLE) / 864e8"


def recent_share(ages: Floats, items: Ints, days: float) -> Floats:
    """`item_recent_share` from each pair's `age_days`. A search tries many spans, and this needs no query."""
    return np.asarray(np.bincount(items, ages <= days)[items] / np.bincount(items)[items])


BEHAVIOUR_SIGNALS = (
    Definition(
        "user_pairs",
        "the number of items that the user touched",
        "log",
        sql="count(*) OVER (PARTITION BY u)",
    ),
    Definition(
        "item_pairs",
        "the number of users who touched the item",
        "log",
        sql="count(*) OVER (PARTITION BY i)",
    ),
    Definition(
        "count",
        "the number of events in the pair",
        "log",
        sql="events",
    ),
    Definition(
        "gap_before",
        "the seconds from the user's previous event to the pair's first",
        "time",
        sql="CAST(ra_before AS DOUBLE) / 1e6",
    ),
    Definition(
        "gap_after",
        "the seconds from the pair's last event to the user's next",
        "time",
        sql="CAST(ra_after AS DOUBLE) / 1e6",
    ),
    Definition(
        "burst_rate",
        "the most distinct times at which the user acted in the minute around one of the pair's events",
        "time",
        sql="ra_rate",
    ),
    Definition(
        "user_peak_rate",
        "the user's highest burst_rate",
        "time",
        sql="max(ra_rate) OVER (PARTITION BY u)",
    ),
    Definition(
        "same_time_pairs",
        "the most items that the user touched at the very time of one of the pair's events",
        "time",
        sql="ra_at_once",
    ),
    Definition(
        "age_days",
        "the days from the pair's last event to the end of the log",
        "time",
        sql=_days_since("last_time"),
    ),
    Definition(
        "user_age_days",
        "the days from the pair's last event to its user's last",
        "time",
        sql=f"CAST(GREATEST(LEAST(max(last_time) OVER (PARTITION BY u), {END_OF_LOG}) - last_time, 0) "
        "AS DOUBLE) / 864e8",
    ),
    Definition(
        "later_pairs",
        "the number of the user's pairs whose last event is later",
        "time",
        sql="rank() OVER (PARTITION BY u ORDER BY last_time DESC) - 1",
    ),
    Definition(
        "item_age_days",
        "the days from the item's first event to the end of the log",
        "time",
        sql=_days_since("min(first_time) OVER (PARTITION BY i)"),
    ),
    Definition(
        "item_idle_days",
        "the days from the item's last event to the end of the log",
        "time",
        sql=_days_since("max(last_time) OVER (PARTITION BY i)"),
    ),
    Definition(
        RECENT_SHARE,
        "the share of the item's pairs whose last event is at most {} days old",
        "time",
        parameters=("days",),
        searched_with=((7.0,),),
        sql=f"CAST(sum(CASE WHEN {_days_since('last_time')} <= days THEN 1 ELSE 0 END) "
        "OVER (PARTITION BY i) AS DOUBLE) / count(*) OVER (PARTITION BY i)",
    ),
)
