"""Signals from who touched what, and when. Each is one SQL expression, which every engine runs."""

from ruleagent.signals.definition import Definition

RECENCY = ("age_days", "user_age_days", "later_pairs")
# What `age_days` counts from, unless a date is given.
END_OF_LOG = "ra_end"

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
        sql=f"CAST(GREATEST({END_OF_LOG} - last_time, 0) AS DOUBLE) / 864e8",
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
)
