"""Signals from who touched what, and when. Each is one SQL expression over `pairs` below."""

from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from ruleagent.arrays import Floats
from ruleagent.data.events import Pairs
from ruleagent.signals.definition import Definition

_MOST_PAIRS_FOR_ALL = 500_000
# Beyond this, DuckDB works on disk.
_MEMORY_BYTES_PER_THREAD = 500_000_000

# Ties in time are ordered by item, so that no signal depends on the order of rows.
_PAIRS = """
WITH moments AS (
    SELECT u, i, t, count(*) AS events FROM events GROUP BY u, i, t
), rates AS (
    SELECT u, t, count(*) OVER (
        PARTITION BY u ORDER BY t RANGE BETWEEN 30000000 PRECEDING AND 30000000 FOLLOWING
    ) AS rate
    FROM (SELECT DISTINCT u, t FROM moments)
), timeline AS (
    SELECT *, t - lag(t) OVER by_time AS gap_before, lead(t) OVER by_time - t AS gap_after,
        count(*) OVER (PARTITION BY u, t) AS at_once
    FROM moments JOIN rates USING (u, t)
    WINDOW by_time AS (PARTITION BY u ORDER BY t, i)
), pairs AS (
    SELECT u, i, sum(events) AS events, max(t) AS last_time, max(rate) AS rate, max(at_once) AS at_once,
        first(gap_before ORDER BY t) AS gap_before, last(gap_after ORDER BY t) AS gap_after
    FROM timeline GROUP BY u, i
)
"""

BEHAVIOUR_SIGNALS = (
    Definition(
        "user_pairs",
        "the number of items that the user touched",
        "log",
        ("Light users", "Heavy users"),
        "count(*) OVER (PARTITION BY u)",
    ),
    Definition(
        "item_pairs",
        "the number of users who touched the item",
        "log",
        ("Obscure items", "Popular items"),
        "count(*) OVER (PARTITION BY i)",
    ),
    Definition(
        "count", "the number of events in the pair", "log", ("Seldom repeated", "Often repeated"), "events"
    ),
    Definition(
        "gap_before",
        "the seconds from the user's previous event to the pair's first",
        "time",
        ("Right after another event", "After a long pause"),
        "gap_before / 1e6",
    ),
    Definition(
        "gap_after",
        "the seconds from the pair's last event to the user's next",
        "time",
        ("Left at once", "Before a long pause"),
        "gap_after / 1e6",
    ),
    Definition(
        "burst_rate",
        "the most distinct times at which the user acted in the minute around one of the pair's events",
        "time",
        ("Outside a burst", "In a burst"),
        "rate",
    ),
    Definition(
        "user_peak_rate",
        "the user's highest burst_rate",
        "time",
        ("Unhurried users", "Users who act in bursts"),
        "max(rate) OVER (PARTITION BY u)",
    ),
    Definition(
        "same_time_pairs",
        "the most items that the user touched at the very time of one of the pair's events",
        "time",
        ("One at a time", "In a bulk entry"),
        "at_once",
    ),
    Definition(
        "age_days",
        "the days from the pair's last event to the end of the log",
        "time",
        ("Recent", "Old"),
        "(max(last_time) OVER () - last_time) / 864e8",
    ),
    Definition(
        "user_age_days",
        "the days from the pair's last event to its user's last",
        "time",
        ("Recent for this user", "Old for this user"),
        "(max(last_time) OVER (PARTITION BY u) - last_time) / 864e8",
    ),
    Definition(
        "later_pairs",
        "the number of the user's pairs whose last event is later",
        "time",
        ("Among the user's latest", "Deep in the user's history"),
        "rank() OVER (PARTITION BY u ORDER BY last_time DESC) - 1",
    ),
)


def behaviour_signals(pairs: Pairs, threads: int, asked_for: str) -> dict[str, Floats]:
    """One signal, and on a small log all the others. Integers keep them exact at any thread count."""
    times = pairs.events.times
    wanted = [signal for signal in BEHAVIOUR_SIGNALS if signal.needs == "log" or times is not None]
    if len(pairs) > _MOST_PAIRS_FOR_ALL:
        wanted = [signal for signal in wanted if signal.name == asked_for]
    events = pa.table(
        {
            "u": pairs.interactions.users[pairs.of_event],
            "i": pairs.interactions.items[pairs.of_event],
            "t": np.zeros(len(pairs.events), np.int64) if times is None else times,
        }
    )
    selected = ", ".join(f"CAST({signal.formula} AS DOUBLE) AS {signal.name}" for signal in wanted)
    limits: dict[str, Any] = {
        "threads": threads,
        "memory_limit": f"{max(threads, 2) * _MEMORY_BYTES_PER_THREAD}B",
    }
    with TemporaryDirectory() as spill, duckdb.connect(config=limits | {"temp_directory": spill}) as database:
        database.execute("SET enable_progress_bar = false")
        database.register("events", events)
        result = database.execute(f"{_PAIRS} SELECT {selected} FROM pairs ORDER BY u, i").fetchnumpy()
    return {name: np.ma.filled(np.asanyarray(values), np.nan) for name, values in result.items()}
