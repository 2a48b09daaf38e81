"""Behaviour signals for pairs that are held in memory."""

from functools import cache

import numpy as np
import pyarrow as pa
from sqlglot import exp

from ruleagent.core.arrays import Floats, Mask
from ruleagent.data.events import Events, Pairs
from ruleagent.data.values import Numbers
from ruleagent.io.database import database
from ruleagent.io.dialects import DUCKDB, Steps, column, select, sql, with_steps
from ruleagent.signals.behaviour import BEHAVIOUR_SIGNALS
from ruleagent.signals.by_item import item_query
from ruleagent.signals.definition import Definition
from ruleagent.signals.query import EVENTS, ITEM, SIGNALS, TIME, USER, SignalQuery
from ruleagent.signals.rest import Rest

_MOST_PAIRS_FOR_ALL = 2_000_000
_MEMORY_BYTES_PER_THREAD = 500_000_000


def behaviour_signals(pairs: Pairs, threads: int, asked_for: str) -> dict[str, Floats]:
    """One signal, and on a small log all the others. Integers keep them exact at any thread count."""
    times = pairs.events.times
    wanted = [
        signal
        for signal in BEHAVIOUR_SIGNALS
        if not signal.parameters and (signal.needs == "log" or times is not None)
    ]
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


def rest_of(events: Events, left_out: Mask, names: list[str], until: int | None) -> Rest:
    """Of the events that are `left_out` of a sample, and of these numeric columns."""
    times = np.zeros(len(events), np.int64) if events.times is None else events.times
    table = {USER: events.users.codes, ITEM: events.items.codes, TIME: times, "left_out": left_out}
    for number, values in enumerate(events.columns[name] for name in names):
        assert isinstance(values, Numbers)
        table[f"value_{number}"] = pa.array(values.values, mask=values.missing)
    source: Steps = {EVENTS: exp.select("*").from_("whole").where("left_out")}
    read = [column(f"value_{number}") for number in range(len(names))]
    # With more threads, the order of a sum could change its last digits.
    with database(1, _MEMORY_BYTES_PER_THREAD) as engine:
        engine.register("whole", pa.table(table))
        query = item_query(DUCKDB, source, events.times is not None, read, until)
        by_item = pa.table(engine.sql(DUCKDB.write(query)))
    return Rest(by_item.set_column(0, ITEM, events.items.labels.take(by_item[ITEM])), names)


@cache
def _query(wanted: tuple[Definition, ...]) -> str:
    query = SignalQuery(DUCKDB, timed=True)
    outputs = {
        signal.name: sql("CAST(x AS DOUBLE)", x=query.output(signal.name, query.formula(signal)))
        for signal in wanted
    }
    return DUCKDB.write(with_steps(query.steps(), select(outputs, SIGNALS).order_by(USER, ITEM)))
