"""A table whose columns have proper types, so that a query parses no cell.

Each cast is one that an engine refuses for a column of another type, or that gives the right value anyway.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import log10

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import Dialect, Sql, sql
from ruleagent.logs.roles import Roles
from ruleagent.logs.times import MICROSECONDS_IN
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.signals.catalogue import is_row_signal
from ruleagent.rules.signals.rows import ACTION_BURST, BURST
from ruleagent.rules.signals.terms import column_behind, columns_of
from ruleagent.rules.types import assume_types
from ruleagent.scoring.sql.cells import ColumnCasts
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.source import StoredSide, StoredTable, TableSource

# They take a user's events at one time in the order of their items as text.
_ORDERING_ITEMS = ("gap_before", "gap_after", BURST, ACTION_BURST)
_TIMESTAMP = "timestamp"
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


class TypedSource(TableSource):
    """Events in the user's SQL engine, whose columns have the types that the rules compare them with."""

    def __init__(
        self,
        log: StoredTable,
        sides: Sequence[StoredSide],
        roles: Roles,
        needs: Requirements,
        dialect: Dialect,
    ) -> None:
        if roles.clock:
            raise InputError(
                f"A typed query needs one column of timestamps, but {roles.time} has only the date and "
                f"{roles.clock} the time of day. Combine them, and pass that column as --time-col."
            )
        # The casts that the rules ask of each column, and the columns of two special kinds.
        self._asked = defaultdict[str, set[Cast | None]](set)
        self._booleans, self._searched = set[str](), set[str]()
        for test in (test for test in needs.comparisons if not is_row_signal(test.term)):
            casts = {leaf.cast for leaf in comparisons(assume_types(test, roles), within_events=False)}
            names = [column.name for column in columns_of(test.term)]
            for name in names if test.constants or casts == {"number"} else ():
                self._asked[name] |= casts
            if column_behind(test.term) and bool in map(type, test.constants):
                self._booleans.update(names)
            self._searched.update(names if test.is_containment else ())
        self._has_sides = bool(sides)
        super().__init__(log, sides, roles, needs, dialect)
        self.key_cells = [self.cell(name) for name in roles.names]

    def cell(self, name: str) -> Sql:
        """SQL for a column as it is stored."""
        value = self._casts_of(name).value.copy()
        if isinstance(value, exp.Column) and not self._has_sides:
            value.set("table", None)
        return value

    def usual_cast(self, name: str) -> Cast:
        kinds: tuple[Cast, ...] = ("number", "time", "text")
        return next((kind for kind in kinds if kind in self._asked[name]), "cell")

    def own_columns(self, kind: Cast) -> list[str]:
        """The columns of the log itself that the rules read as this type."""
        own = (name for name in self.needs.columns if name not in self._places)
        return [name for name in own if self.usual_cast(name) == kind and name not in self._booleans]

    def assumptions(self, reads_times: bool) -> list[str]:
        """Notes for the user, on the types that the query takes the columns to have."""
        time, unit = self.roles.time, self._log.settings.time_unit
        types = {time: _UNITS[unit] if unit else _TIMESTAMP} if time and reads_times else {}
        for name in (name for name in self.needs.columns if name not in self.roles.names):
            if (cast := self.usual_cast(name)) != "cell":
                types[name] = "boolean" if name in self._booleans else _TIMESTAMP if cast == "time" else cast
        listed = ", ".join(f"{name} ({kind})" for name, kind in types.items())
        advice = " For epoch times, export with --time-unit." * (types.get(time or "") == _TIMESTAMP)
        notes = [f"Assumed types: {listed}.{advice}"] if types else []
        if self.dialect.name == "spark" and _TIMESTAMP in types.values():
            notes.append(
                "For dates, and for timestamps without a zone, set spark.sql.session.timeZone to UTC."
            )
        return notes

    def _id(self, name: str) -> Sql:
        if self.needs.stored_signals:
            # As in the table of signals.
            return self.dialect.idiom("bytewise", self.dialect.template("text", self.cell(name)))
        signals = (*self.needs.time_signals, *self.needs.row_signals)
        if name == self.roles.item and any(signal.name in _ORDERING_ITEMS for signal in signals):
            return self._as_text(self.cell(name))
        return self.cell(name)

    def _side_id(self, casts: ColumnCasts) -> Sql:
        return sql("CAST(x AS TEXT)", x=casts.value)

    def _log_id(self, side: StoredSide) -> Sql:
        return self._side_id(self._casts_of(self.roles.item if side.side == "items" else self.roles.user))

    def _read_times(self, name: str) -> None:
        self.time = self.cast(name, "time")

    def _cast(self, name: str, to: Cast) -> Sql:
        value, unit = self.cell(name), self._log.settings.time_unit
        if to == "time" and unit and name.casefold() == (self.roles.time or "").casefold():
            # A product, as Spark would cast a timestamp to a number too.
            return sql(f"CAST(ROUND(x * 1e{log10(MICROSECONDS_IN[unit]):.0f}) AS BIGINT)", x=value)
        if to == "time":
            return self.dialect.template("epoch", value)
        if to == "number":
            # PostgreSQL casts a boolean only to an integer.
            via_integer = name in self._booleans and self.dialect.name != "duckdb"
            return sql("CAST(CAST(x AS INT) AS DOUBLE)" if via_integer else "CAST(x AS DOUBLE)", x=value)
        if name in self._searched:
            # A list must fail, and not be searched as its text.
            return self.dialect.idiom("bytewise", value)
        # The others read a constant in quotes as the column's type, and order values of any type.
        return self._as_text(value) if self.dialect.name in ("postgres", "bigquery") else value

    def _as_text(self, value: Sql) -> Sql:
        return self.dialect.idiom("bytewise", sql("CAST(x AS TEXT)", x=value))
