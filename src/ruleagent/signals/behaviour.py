"""Signals from who touched what, and when. Each is one SQL expression, which every engine runs."""

from functools import cache

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats
from ruleagent.data.events import Pairs
from ruleagent.io.database import database
from ruleagent.io.dialects import DUCKDB, select, sql, with_steps
from ruleagent.signals.definition import Definition
from ruleagent.signals.query import EVENTS, ITEM, SIGNALS, TIME, USER, SignalQuery

RECENCY = ("age_days", "user_age_days", "later_pairs")
_MOST_PAIRS_FOR_ALL = 500_000
_MEMORY_BYTES_PER_THREAD = 500_000_000

BEHAVIOUR_SIGNALS = (
    Definition(
        "user_pairs",
        "the number of items that the user touched",
        "log",
        ("Light users", "Heavy users"),
        sql="count(*) OVER (PARTITION BY u)",
    ),
    Definition(
        "item_pairs",
        "the number of users who touched the item",
        "log",
        ("Obscure items", "Popular items"),
        sql="count(*) OVER (PARTITION BY i)",
    ),
    Definition(
        "count",
        "the number of events in the pair",
        "log",
        ("Seldom repeated", "Often repeated"),
        sql="events",
    ),
    Definition(
        "gap_before",
        "the seconds from the user's previous event to the pair's first",
        "time",
        ("Right after another event", "After a long pause"),
        sql="CAST(ra_before AS DOUBLE) / 1e6",
    ),
    Definition(
        "gap_after",
        "the seconds from the pair's last event to the user's next",
        "time",
        ("Left at once", "Before a long pause"),
        sql="CAST(ra_after AS DOUBLE) / 1e6",
    ),
    Definition(
        "burst_rate",
        "the most distinct times at which the user acted in the minute around one of the pair's events",
        "time",
        ("Outside a burst", "In a burst"),
        sql="ra_rate",
    ),
    Definition(
        "user_peak_rate",
        "the user's highest burst_rate",
        "time",
        ("Unhurried users", "Users who act in bursts"),
        sql="max(ra_rate) OVER (PARTITION BY u)",
    ),
    Definition(
        "same_time_pairs",
        "the most items that the user touched at the very time of one of the pair's events",
        "time",
        ("One at a time", "In a bulk entry"),
        sql="ra_at_once",
    ),
    Definition(
        "age_days",
        "the days from the pair's last event to the end of the log",
        "time",
        ("Recent", "Old"),
        sql="CAST(max(last_time) OVER () - last_time AS DOUBLE) / 864e8",
    ),
    Definition(
        "user_age_days",
        "the days from the pair's last event to its user's last",
        "time",
        ("Recent for this user", "Old for this user"),
        sql="CAST(max(last_time) OVER (PARTITION BY u) - last_time AS DOUBLE) / 864e8",
    ),
    Definition(
        "later_pairs",
        "the number of the user's pairs whose last event is later",
        "time",
        ("Among the user's latest", "Deep in the user's history"),
        sql="rank() OVER (PARTITION BY u ORDER BY last_time DESC) - 1",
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
            USER: pairs.interactions.users[pairs.of_event],
            ITEM: pairs.interactions.items[pairs.of_event],
            TIME: np.zeros(len(pairs.events), np.int64) if times is None else times,
        }
    )
    with database(threads, _MEMORY_BYTES_PER_THREAD) as engine:
        engine.register(EVENTS, events)
        result = engine.execute(_query(tuple(wanted))).fetchnumpy()
    return {name: np.ma.filled(np.asanyarray(values), np.nan) for name, values in result.items()}


@cache
def _query(wanted: tuple[Definition, ...]) -> str:
    query = SignalQuery(DUCKDB, timed=True)
    outputs = {
        signal.name: sql("CAST(x AS DOUBLE)", x=query.output(signal.name, query.formula(signal)))
        for signal in wanted
    }
    return DUCKDB.write(with_steps(query.steps(), select(outputs, SIGNALS).order_by(USER, ITEM)))
