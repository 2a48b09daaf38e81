"""Behaviour signals for pairs that are held in memory."""

from functools import cache

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats
from ruleagent.data.events import Pairs
from ruleagent.io.database import database
from ruleagent.io.dialects import DUCKDB, select, sql, with_steps
from ruleagent.signals.behaviour import BEHAVIOUR_SIGNALS
from ruleagent.signals.definition import Definition
from ruleagent.signals.query import EVENTS, ITEM, SIGNALS, TIME, USER, SignalQuery

_MOST_PAIRS_FOR_ALL = 500_000
_MEMORY_BYTES_PER_THREAD = 500_000_000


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
