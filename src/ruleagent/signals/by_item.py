"""The query that sums up events by item, for `Rest`."""

from collections.abc import Sequence

from sqlglot import exp

from ruleagent.io.dialects import Dialect, Sql, Steps, column, literal, select, sql, with_steps
from ruleagent.signals.query import EVENTS, ITEM, TIME, SignalQuery
from ruleagent.signals.rest import OF_COLUMNS


def item_query(
    dialect: Dialect, events: Steps, timed: bool, values: Sequence[Sql], until: int | None
) -> exp.Select:
    """A row for each item of `ra_events`. Events after `until` are left out."""
    query = SignalQuery(dialect, timed)
    time = column(TIME) if timed else literal(0)
    outputs = {
        ITEM: column(ITEM),
        "pairs": sql("COUNT(*)"),
        "first": sql("MIN(x)", x=query.fold("min", time, "first time")),
        "last": sql("MAX(x)", x=query.fold("max", time, "last time")),
    }
    for number, value in enumerate(values):
        latest = query.fold("last", value, f"latest {number}")
        outputs |= {f"{how}_{number}": sql(f"{how}(x)", x=latest) for how in OF_COLUMNS}
    early = None if until is None else sql("x <= y", x=column(TIME), y=literal(until))
    pairs = query.pair_steps(exp.select().from_(EVENTS).where(early))
    return with_steps(events | pairs, select(outputs, "ra_pairs").group_by(ITEM))
