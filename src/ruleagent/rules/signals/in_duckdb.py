"""Signals by SQL for pairs in memory: their behaviour signals, and item totals of users outside a sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.database import database
from ruleagent.logs.dialects import DUCKDB, Dialect, Sql, Steps, column, literal, select, sql, with_steps
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.formats.cells import plain_array
from ruleagent.logs.times import DAY, end_of_log
from ruleagent.logs.values import Numbers
from ruleagent.rules.signals.behaviour import BEHAVIOUR_SIGNALS
from ruleagent.rules.signals.columns import rounded
from ruleagent.rules.signals.query import EVENTS, ITEM, SIGNALS, TIME, USER, SignalQuery
from ruleagent.rules.signals.terms import Column, Definition, Signal

# The aggregates of each numeric column that are kept for each item.
_AGGREGATES = ("count", "sum", "median")
# Up to here one query computes all behaviour signals. Beyond, those that no rule reads would waste memory.
_MOST_PAIRS_FOR_ALL = 1_000_000
# DuckDB's memory limit.
_MEMORY_BYTES_PER_THREAD = 500_000_000


@dataclass(frozen=True, eq=False)
class UnsampledTotals:
    """Totals by item of the users who are left out of a sample, to give it the signals of the whole log.

    A sample holds whole users, so only signals that look across users need them.
    `item_recent_share` stays the sample's own.
    """

    # The result of `item_query`, and the names of the columns that it was given.
    by_item: pa.Table
    columns: list[str]

    @classmethod
    def combined(cls, parts: Iterable["UnsampledTotals"], items: pa.Array) -> "UnsampledTotals":
        """The totals of several groups of users, for these items. A median is that of the groups' medians."""
        tables, columns = list[pa.Table](), list[str]()
        for part in parts:
            columns = columns if tables else part.columns
            tables.append(part.by_item.filter(pc.is_in(part.by_item[0], items)))
        if not tables:
            nothing = dict.fromkeys(("pairs", "first", "last"), pa.array([], pa.int64()))
            return cls(pa.table({ITEM: items[:0]} | nothing), [])
        outputs = ["SUM(pairs)::BIGINT AS pairs", 'MIN("first") AS "first"', 'MAX("last") AS "last"']
        for name in (f"{how}_{number}" for number in range(len(columns)) for how in _AGGREGATES):
            outputs.append(f"{'MEDIAN' if name.startswith('median') else 'SUM'}({name})::DOUBLE AS {name}")
        with database(1, _MEMORY_BYTES_PER_THREAD) as engine:
            engine.register("parts", pa.concat_tables(tables, promote_options="default"))
            return cls(
                pa.table(engine.sql(f"SELECT {ITEM}, {', '.join(outputs)} FROM parts GROUP BY 1")), columns
            )

    def correct_signal(self, signal: Signal, own: Floats, pairs: Pairs) -> Floats:
        """Corrects a signal's values among the sample's pairs alone to its values in the whole log."""
        items, times = pairs.interactions.items, pairs.events.times
        match signal:
            case Signal("item_pairs"):
                return np.asarray(own + self._totals_by_item(pairs, "pairs")[0][items])
            case Signal("age_days") if times is not None:
                return self._days_to_end(times[pairs.last_event], times)
            case Signal("item_age_days") if times is not None:
                (first,) = self._totals_by_item(pairs, "first", absent=np.inf)
                np.minimum.at(first, items, times[pairs.first_event].astype(float))
                return self._days_to_end(first, times)[items]
            case Signal("item_idle_days") if times is not None:
                (last,) = self._totals_by_item(pairs, "last", absent=-np.inf)
                np.maximum.at(last, items, times[pairs.last_event].astype(float))
                return self._days_to_end(last, times)[items]
            case Signal("item_mean" | "vs_item", (Column(name),)) if name in self.columns:
                number, values = self.columns.index(name), pairs.events.columns[name]
                assert isinstance(values, Numbers)
                aggregates = (f"{how}_{number}" for how in _AGGREGATES)
                count, total, median = self._totals_by_item(pairs, *aggregates)
                latest = pairs.latest(values.values)
                own_count = np.bincount(items, ~np.isnan(latest))
                if signal.name == "vs_item":
                    # Medians cannot be added up. That of the larger part stands for the whole.
                    return np.where((count > own_count)[items], rounded(latest - median[items]), own)
                total, count = total + np.bincount(items, np.nan_to_num(latest)), count + own_count
                return np.where(count > 0, rounded(total / np.maximum(count, 1)), np.nan)[items]
        return own

    def _days_to_end(self, moments: Ints | Floats, own_times: Ints) -> Floats:
        """The days from each moment to the end of the whole log."""
        end = end_of_log(np.append(own_times, self.by_item["last"].to_numpy()).astype(np.int64))
        return np.asarray(np.maximum(end - moments, 0) / DAY)

    def _totals_by_item(self, pairs: Pairs, *names: str, absent: float = 0) -> list[Floats]:
        """These columns of `by_item`, for each item of the pairs, with `absent` where it has no row."""
        rows = positions(pairs.item_ids, plain_array(self.by_item.column(0)).cast(pairs.item_ids.type))
        # A stray time may be too large for a double to hold exactly.
        doubles = (self.by_item[name].cast(pa.float64(), safe=False) for name in names)
        return [np.append(values.fill_null(absent).to_numpy(), absent)[rows] for values in doubles]


def item_query(
    dialect: Dialect, events: Steps, timed: bool, values: Sequence[Sql], until: int | None
) -> exp.Select:
    """The query for each item's pairs, first and last time and column totals, up to `until`."""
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
        outputs |= {f"{how}_{number}": sql(f"{how}(x)", x=latest) for how in _AGGREGATES}
    early = None if until is None else sql("x <= y", x=column(TIME), y=literal(until))
    pairs = query.pair_steps(exp.select().from_(EVENTS).where(early))
    return with_steps(events | pairs, select(outputs, "ra_pairs").group_by(ITEM))


def behaviour_signals(pairs: Pairs, threads: int, asked_for: str) -> dict[str, Floats]:
    """Computes in DuckDB one behaviour signal of each pair, and on a small log all the others too.

    Integers keep them exact at any thread count.
    """
    available = ("log",) if pairs.events.times is None else ("log", "time")
    plain = (signal for signal in BEHAVIOUR_SIGNALS if len(signal.parameters) == signal.optional_parameters)
    wanted = [signal for signal in plain if signal.needs in available]
    if len(pairs) > _MOST_PAIRS_FOR_ALL:
        wanted = [signal for signal in wanted if signal.name == asked_for]
    users, items = pairs.interactions.users[pairs.of_event], pairs.interactions.items[pairs.of_event]
    events = pa.table({USER: users, ITEM: items, TIME: _times_or_zeros(pairs.events)})
    with database(threads, _MEMORY_BYTES_PER_THREAD) as engine:
        engine.register(EVENTS, events)
        result = engine.execute(_behaviour_sql(tuple(wanted))).fetchnumpy()
    return {name: np.ma.filled(np.asanyarray(values), np.nan) for name, values in result.items()}


def unsampled_totals(events: Events, left_out: Mask, names: list[str], until: int | None) -> UnsampledTotals:
    """Sums up by item the events that are `left_out` of a sample, with the named numeric columns."""
    times = _times_or_zeros(events)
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
    return UnsampledTotals(by_item.set_column(0, ITEM, events.items.labels.take(by_item[ITEM])), names)


def _times_or_zeros(events: Events) -> Ints:
    return np.zeros(len(events), np.int64) if events.times is None else events.times


@cache
def _behaviour_sql(wanted: tuple[Definition, ...]) -> str:
    """A DuckDB query for these behaviour signals, with a row for each pair in order of user and item."""
    query = SignalQuery(DUCKDB, timed=True)
    outputs = {
        signal.name: sql("CAST(x AS DOUBLE)", x=query.output(signal.name, query.formula(signal)))
        for signal in wanted
    }
    return DUCKDB.write(with_steps(query.steps(), select(outputs, SIGNALS).order_by(USER, ITEM)))
