"""Tables in someone's engine, as a `Source`: the log, and the side tables that its rows look up."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from sqlglot import exp

from ruleagent.core.settings import Settings, Side
from ruleagent.logs.casts import Cast
from ruleagent.logs.dates import MIDNIGHT
from ruleagent.logs.dialects import Dialect, Sql, Steps, column, concat, select, sql
from ruleagent.logs.formats.column_names import as_spelled
from ruleagent.logs.roles import Roles
from ruleagent.logs.side_columns import ROLE_OF
from ruleagent.logs.survey import spellings_of_missing
from ruleagent.scoring.sql.cells import Cells, Type
from ruleagent.scoring.sql.needs import Needs
from ruleagent.scoring.sql.source import LOG, Lookup, Source

# MERGED A side table as steps of a query: one row for each ID, and the faults for which `apply` would stop.

# Empty text is always missing, so it can stand for null.
_DIFFER = "COUNT(DISTINCT COALESCE(CAST(x AS TEXT), '')) > 1"


def alias_of(side: Side) -> str:
    return f"ra_{side}"


@dataclass(frozen=True, eq=False)
class SideQuery:
    side: Side
    table: exp.Table
    # As text: the table's ID, and the log's.
    own_id: Sql
    log_id: Sql

    def lookup(self) -> Lookup:
        name = alias_of(self.side)
        on = sql("x = y AND z = 1", x=column(f"{name}_id"), y=self.log_id, z=column(f"{name}_place"))
        return Lookup(name, on, exp.select("ra_faults").from_(f"{name}_checked").subquery().eq(0))

    def steps(self, dialect: Dialect, log: Source, read: Sequence[Sql], others: Sequence[exp.Table]) -> Steps:
        """`read` are the values that rules take from it, or perhaps from one of the `others`."""
        name, role = alias_of(self.side), ROLE_OF[self.side]
        key, keyed = column(f"{name}_id"), exp.alias_(exp.to_table(f"{name}_keyed"), name, table=True)

        repeated = concat(f"The {role} table repeats an ID with different values. Keep one row for ", key)
        conflicts = select({"ra_fault": repeated}, keyed.copy())
        for number, other in enumerate(others, 1):
            # It has no rows, so any of the values that are its own are null here.
            empty = exp.select("*").from_(other.copy()).limit(0).subquery(f"ra_other_{number}")
            conflicts = conflicts.join(empty, exp.true(), join_type="left")
        conflicts = conflicts.where(sql("x IS NOT NULL", x=key)).group_by(key.copy())
        unmatched = concat(
            f"No {role} of the log is in the {role} table. "
            "IDs are text, so 7 is not 7.0 or 007. The log has ",
            sql("MIN(x)", x=self.log_id),
        )
        strangers = log.under(
            exp.select(exp.alias_(unmatched, "ra_fault")), with_sides=False, with_joins=False
        )
        strangers = strangers.join(keyed.copy(), key.eq(self.log_id), join_type="left")
        faults = exp.union(
            conflicts.having(exp.or_(*(sql(_DIFFER, x=each) for each in read))),
            strangers.having(sql("COUNT(x) > 0 AND COUNT(y) = 0", x=self.log_id, y=key)),
            distinct=False,
        )
        verdict = sql(
            "CASE WHEN COUNT(*) = 0 THEN 0 ELSE x END", x=dialect.idiom("fail", sql("MIN(ra_fault)"))
        )
        place = sql("ROW_NUMBER() OVER (PARTITION BY x ORDER BY x)", x=key)
        return {
            f"{name}_keyed": exp.select("*", exp.alias_(self.own_id, key.name)).from_(
                exp.alias_(self.table, name, table=True)
            ),
            f"{name}_checked": select({"ra_faults": verdict}, faults.subquery(f"{name}_faults")),
            name: exp.select("*", exp.alias_(place, f"{name}_place")).from_(f"{name}_keyed"),
        }


_FIELD_PATH = re.compile(r"\w[\w ]*(\.\$?\w[\w -]*)+")


@dataclass(frozen=True, eq=False)
class Stored:
    table: exp.Table
    settings: Settings
    # The columns that have a dot in their own name, if that is known. Any other is a field of a record.
    dotted: Collection[str] | None = ()
    # Of a frame. Where a column's type is not known, its expression takes any.
    types: Mapping[str, Type] | None = None
    stored_as: Mapping[str, str] = field(default_factory=dict)
    # The whole row as a record, where a lateral join has made it.
    row: Sql | None = None

    def value(self, name: str, alias: str | None, dialect: Dialect) -> Sql:
        """With no alias, it is left to the engine to find the table."""
        name = as_spelled(name, self.stored_as)
        if self.dotted is None and alias and is_field(name, ()):
            return dialect.column_or_field(self.row if self.row else dialect.row(alias), name)
        own, *path = name.split(".") if is_field(name, (*(self.dotted or ()), *self.stored_as)) else [name]
        value = exp.column(exp.to_identifier(self.stored_as.get(own, own), quoted=True), alias)
        return dialect.field(value, path) if path else value


@dataclass(frozen=True, eq=False)
class StoredSide:
    side: Side
    stored: Stored
    id: str
    # From a name in rules to the table's own.
    columns: Mapping[str, str]
    # Columns that are either its own or another table's.
    perhaps: Sequence[str] = ()


def is_field(name: str, columns: Collection[str]) -> bool:
    return bool(_FIELD_PATH.fullmatch(name)) and name not in columns


def typed_source(
    log: Stored, sides: Sequence[StoredSide], roles: Roles, needs: Needs, dialect: Dialect
) -> Source:
    lateral = None
    if (
        dialect.name == "spark"
        and log.dotted is None
        and any(is_field(name, ()) for name in (*roles.names, *needs.columns))
    ):
        # Spark takes no * in the key of a join.
        lateral = exp.Lateral(this=exp.select(exp.alias_(dialect.row(LOG), "ra_row")).subquery("ra_whole"))
        log = replace(log, row=exp.column("ra_row", "ra_whole"))
    places: dict[str, tuple[Stored, str | None, str]] = {}
    for side in sides:
        places |= {name: (log, None, name) for name in side.perhaps}
        places |= {name: (side.stored, alias_of(side.side), own) for name, own in side.columns.items()}
    joins: list[Sql] = []

    def cells_at(
        stored: Stored, alias: str | None, own: str, is_id: bool, named: Collection[str], rows: exp.Select
    ) -> Cells:
        # As in `apply`, an ID in a frame is deliberate.
        missing = spellings_of_missing(is_id, is_id and stored.types is not None, named)
        known = (stored.types or {}).get(as_spelled(own, stored.stored_as))
        return Cells(stored.value(own, alias, dialect), known, missing, rows, dialect, stored.settings, joins)

    @cache
    def cells(name: str) -> Cells:
        rows = bare.under(exp.select(), with_sides=name in places)
        is_id, named = name in (roles.user, roles.item), needs.hints.named.get(name, ())
        return cells_at(*places.get(name, (log, LOG, name)), is_id, named, rows)

    bare = Source(
        log.table, roles, exp.null(), exp.null(), None, lambda name, to: cells(name).cast(to), lateral=lateral
    )
    user, item = (_single(cells(name), name) for name in (roles.user, roles.item))
    queries = [
        SideQuery(
            side.side,
            side.stored.table,
            cells_at(side.stored, alias_of(side.side), side.id, True, (), exp.select()).cast("text"),
            item if side.side == "items" else user,
        )
        for side in sides
    ]
    bare = replace(bare, sides=tuple(query.lookup() for query in queries))
    steps: Steps = {}
    for side, query in zip(sides, queries, strict=True):
        read = [cells(name).cast("text") for name in (*side.columns, *side.perhaps)]
        others = [log.table, *(each.stored.table for each in sides if each is not side and each.perhaps)]
        steps |= query.steps(dialect, bare, read, others if side.perhaps else [])
    times = cells(roles.time) if roles.time else None
    if times and roles.clock:
        day, clock = (
            dialect.replaced(times.cast("text"), MIDNIGHT),
            sql("COALESCE(x, '')", x=cells(roles.clock).cast("text")),
        )
        times = replace(times, value=sql("TRIM(x)", x=concat(day, " ", clock)), known=None)

    @cache
    def cast(name: str, to: Cast) -> Sql:
        if times and roles.time and to == "time" and name.casefold() == roles.time.casefold():
            return times.cast(to, log.settings.time_unit)
        return cells(name).cast(to)

    time = times.microseconds(log.settings.time_unit) if times else None
    return replace(
        bare,
        user=user,
        item=item,
        time=time,
        time_text=times.cast("text") if times else None,
        cast=cast,
        joins=joins,
        side_steps=steps,
    )


def _single(ids: Cells, name: str) -> Sql:
    """As text. A list would pass for one ID."""
    text, dialect = ids.cast("text"), ids.dialect
    if ids.known is not None:
        return text
    refusal = dialect.idiom(
        "fail",
        concat(f"Unnest {name} first, as it holds lists such as ", dialect.template("text", ids.value)),
    )
    is_list = dialect.template("is list", ids.value)
    return dialect.on_one_line(
        sql("CASE WHEN x THEN CAST(y AS TEXT) ELSE z END", x=is_list, y=refusal, z=text)
    )
