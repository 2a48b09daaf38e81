"""A table of events as a query reads it: text IDs, integer times, casts of its columns, and side tables."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from sqlglot import exp

from ruleagent.core.settings import Settings, Side
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import Dialect, Sql, Steps, column, concat, is_filled, select, sql
from ruleagent.logs.formats.column_names import match_case
from ruleagent.logs.inference import spellings_of_missing
from ruleagent.logs.roles import Roles
from ruleagent.logs.side_tables import ROLE_OF
from ruleagent.logs.times import MIDNIGHT
from ruleagent.scoring.sql.cells import ColumnCasts, Type
from ruleagent.scoring.sql.needs import Requirements

LOG = "ra_log"
_FIELD_PATH = re.compile(r"\w[\w ]*(\.\$?\w[\w -]*)+")
# Empty text is always missing, so it can stand for null.
_VALUES_DIFFER = "COUNT(DISTINCT COALESCE(CAST(x AS TEXT), '')) > 1"


class EventSource:
    """A table of events, with SQL for its keys and columns. That reads the table under the name `ra_log`."""

    user: Sql
    item: Sql
    time: Sql | None = None
    cast: Callable[[str, Cast], Sql]
    # The cell that `time` is read from.
    time_text: Sql | None = None
    # Of a typed table: the cells of the user, the item and any time, as they are stored.
    key_cells: Sequence[Sql] = ()
    # Whether its types are known to be sound, and its rows without a time have no user either.
    validated = False
    # A row's place in the log, which a table in an engine does not have.
    row_number: Sql | None = None
    # Joined to each row before all else.
    lateral: Sql | None = None

    def __init__(self, table: Sql, roles: Roles, needs: Requirements, dialect: Dialect) -> None:
        self.table, self.roles, self.needs, self.dialect = table, roles, needs, dialect
        # For its side tables: how each is joined, the steps that make them, and checks that stop the query.
        self.side_joins, self.side_steps, self.side_checks = dict[str, Sql](), Steps(), list[Sql]()
        # One-row tables of facts on whole columns. A cast may add to them.
        self.statistics: list[Sql] = []

    def usual_cast(self, name: str) -> Cast:
        """The type to read a column as, where any would do."""
        return "cell" if self.validated else "text"

    def attach(self, query: exp.Select, sides: bool = True, statistics: bool = True) -> exp.Select:
        """Gives a query this table as its FROM, with the joins that its expressions need."""
        query = query.from_(exp.alias_(self.table, LOG, table=True))
        query = query.join(self.lateral.copy(), join_type="cross", copy=False) if self.lateral else query
        for name, on in self.side_joins.items() if sides else ():
            query = query.join(name, on.copy(), join_type="left", copy=False)
        for table in self.statistics if statistics else ():
            query = query.join(table.copy(), join_type="cross", copy=False)
        return query


@dataclass(frozen=True, eq=False)
class StoredTable:
    """A table in the user's SQL engine, and what is known of its columns' names and types."""

    table: exp.Table
    settings: Settings
    # The columns that have a dot in their own name, if that is known. Any other is a field of a record.
    dotted: Collection[str] | None = ()
    # Of a frame. Where a column's type is not known, its expression takes any.
    types: Mapping[str, Type] | None = None
    stored_as: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class StoredSide:
    """A table of items or users in the user's SQL engine, with its ID column and those that rules read."""

    side: Side
    stored: StoredTable
    id: str
    # From a name in rules to the table's own.
    columns: Mapping[str, str]
    # Columns that are either its own or another table's.
    unplaced: Sequence[str] = ()


class TableSource(EventSource):
    """Events in the user's SQL engine, whose cells are parsed and checked by the query itself."""

    def __init__(
        self,
        log: StoredTable,
        sides: Sequence[StoredSide],
        roles: Roles,
        needs: Requirements,
        dialect: Dialect,
    ) -> None:
        super().__init__(log.table, roles, needs, dialect)
        self._log = log
        self._casts_of, self.cast = cache(self._find_column), cache(self._cast)
        has_fields = any(is_field(name) for name in (*roles.names, *needs.columns))
        if dialect.name == "spark" and log.dotted is None and has_fields:
            # Spark takes no * in the key of a join.
            row = exp.select(exp.alias_(dialect.row(LOG), "ra_row"))
            self.lateral = exp.Lateral(this=row.subquery("ra_whole"))
        # For a column that is not the log's own: its table, that table's alias, and its name there.
        self._places: dict[str, tuple[StoredTable, str | None, str]] = {}
        for side in sides:
            self._places |= {name: (log, None, name) for name in side.unplaced}
            self._places |= {
                name: (side.stored, f"ra_{side.side}", own) for name, own in side.columns.items()
            }
        self.user, self.item = self._id(roles.user), self._id(roles.item)
        for side in sides:
            name = f"ra_{side.side}"
            parts = {"x": column(f"{name}_id"), "y": self._log_id(side), "z": column(f"{name}_place")}
            self.side_joins[name] = sql("x = y AND z = 1", **parts)
        for side in sides:
            others = (other.stored.table for other in sides if other is not side and other.unplaced)
            self._add_side_steps(side, [log.table, *others] if side.unplaced else [])
        if roles.time:
            self._read_times(roles.time)

    def _id(self, name: str) -> Sql:
        return self._casts_of(name).as_id(name)

    def _side_id(self, casts: ColumnCasts) -> Sql:
        return casts.cast("text")

    def _read_times(self, name: str) -> None:
        times = self._casts_of(name)
        if self.roles.clock:
            day = self.dialect.remove_matches(times.cast("text"), MIDNIGHT)
            clock = sql("COALESCE(x, '')", x=self._casts_of(self.roles.clock).cast("text"))
            times = replace(times, value=sql("TRIM(x)", x=concat(day, " ", clock)), known="text")
        self._times, self.time_text = times, times.cast("text")
        self.time = times.microseconds(self._log.settings.time_unit)

    def _cast(self, name: str, to: Cast) -> Sql:
        """SQL for a column as the given type. The time column includes its clock column, and has its unit."""
        if to == "time" and self.roles.time and name.casefold() == self.roles.time.casefold():
            return self._times.cast(to, self._log.settings.time_unit)
        return self._casts_of(name).cast(to)

    def _log_id(self, side: StoredSide) -> Sql:
        """SQL for the log's ID that a side table is joined on."""
        return self.item if side.side == "items" else self.user

    def _find_column(self, name: str) -> ColumnCasts:
        """The casts of a column that rules name, in the log or in the side table that has it."""
        stored, alias, own = self._places.get(name, (self._log, LOG, name))
        is_id = name in (self.roles.user, self.roles.item)
        return self._column_casts(stored, alias, own, is_id, self.needs.hints.named.get(name, ()))

    def _column_casts(
        self, stored: StoredTable, alias: str | None, name: str, is_id: bool, named_values: Collection[str]
    ) -> ColumnCasts:
        """The casts of a column or a nested field of a table. With no alias, the engine finds the table."""
        dialect, name = self.dialect, match_case(name, stored.stored_as)
        if stored.dotted is None and alias and is_field(name):
            row = exp.column("ra_row", "ra_whole") if self.lateral and alias == LOG else dialect.row(alias)
            value = dialect.column_or_field(row, name)
        else:
            is_nested = is_field(name) and name not in (*(stored.dotted or ()), *stored.stored_as)
            own, *path = name.split(".") if is_nested else [name]
            value = exp.column(exp.to_identifier(stored.stored_as.get(own, own), quoted=True), alias)
            value = dialect.field(value, path) if path else value
        # As in `apply`, an ID in a frame is deliberate.
        missing = spellings_of_missing(is_id, is_id and stored.types is not None, named_values)
        known = (stored.types or {}).get(name)
        rows = self.attach(exp.select(), sides=alias != LOG, statistics=False)
        return ColumnCasts(value, known, missing, rows, dialect, stored.settings, self.statistics)

    def _add_side_steps(self, side: StoredSide, others: Sequence[exp.Table]) -> None:
        """Adds the steps that give a side table one row for each ID, and stop the query where `apply` would.

        `others` are the tables that its unplaced columns may belong to instead.
        """
        name, role, log_id = f"ra_{side.side}", ROLE_OF[side.side], self._log_id(side)
        key, keyed = column(f"{name}_id"), exp.alias_(exp.to_table(f"{name}_keyed"), name, table=True)
        repeated = concat(f"The {role} table repeats an ID with different values. Keep one row for ", key)
        conflicts = select({"ra_fault": repeated}, keyed.copy())
        for number, other in enumerate(others, 1):
            # It has no rows, so any of the values that are its own are null here.
            empty = exp.select("*").from_(other.copy()).limit(0).subquery(f"ra_other_{number}")
            conflicts = conflicts.join(empty, exp.true(), join_type="left")
        differ = (sql(_VALUES_DIFFER, x=self.cast(read, "text")) for read in (*side.columns, *side.unplaced))
        conflicts = conflicts.where(is_filled(key)).group_by(key.copy()).having(exp.or_(*differ))
        problem = f"No {role} of the log is in the {role} table. IDs are text, so 7 is not 7.0 or 007."
        message = exp.alias_(concat(problem, " The log has ", sql("MIN(x)", x=log_id)), "ra_fault")
        unmatched = self.attach(exp.select(message), sides=False, statistics=False)
        unmatched = unmatched.join(keyed.copy(), key.eq(log_id), join_type="left")
        unmatched = unmatched.having(sql("COUNT(x) > 0 AND COUNT(y) = 0", x=log_id, y=key))
        error = self.dialect.idiom("fail", sql("MIN(ra_fault)"))
        check = sql("CASE WHEN COUNT(*) = 0 THEN 0 ELSE x END", x=error)
        own_id = self._side_id(self._column_casts(side.stored, name, side.id, is_id=True, named_values=()))
        table = exp.alias_(side.stored.table, name, table=True)
        place = sql("ROW_NUMBER() OVER (PARTITION BY x ORDER BY x)", x=key)
        self.side_steps[f"{name}_keyed"] = exp.select("*", exp.alias_(own_id, key.name)).from_(table)
        self.side_steps[f"{name}_faults"] = exp.union(conflicts, unmatched, distinct=False)
        self.side_steps[f"{name}_checked"] = select({"ra_faults": check}, f"{name}_faults")
        self.side_steps[name] = exp.select("*", exp.alias_(place, f"{name}_place")).from_(f"{name}_keyed")
        self.side_checks.append(exp.select("ra_faults").from_(f"{name}_checked").subquery().eq(0))


def is_field(name: str) -> bool:
    """Whether a name has the form of a path to a field of a record, such as `props.id`."""
    return bool(_FIELD_PATH.fullmatch(name))


def log_column(name: str) -> Sql:
    """A quoted reference to a column of the log's own table."""
    return exp.column(exp.to_identifier(name, quoted=True), LOG)
