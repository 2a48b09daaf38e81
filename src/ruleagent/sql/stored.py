"""Tables in someone's engine, as a `Source`: the log, and the side tables that its rows look up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from ruleagent.core.settings import Settings, Side
from ruleagent.data.roles import Roles
from ruleagent.io.cells import MISSING_SPELLINGS
from ruleagent.io.dialects import Dialect, Sql, Steps, sql
from ruleagent.sql.cells import Cells, Type, finite, text_of
from ruleagent.sql.lookups import SideQuery, alias_of
from ruleagent.sql.needs import Needs
from ruleagent.sql.source import LOG, Source, Value


@dataclass(frozen=True, eq=False)
class Stored:
    table: exp.Table
    settings: Settings
    # Of a frame. Where a column's type is not known, its expression takes any.
    types: Mapping[str, Type] | None = None
    stored_as: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class StoredSide:
    side: Side
    stored: Stored
    id: str
    # From a name in rules to the table's own.
    columns: Mapping[str, str]
    # Columns that are either its own or another table's.
    perhaps: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class _Column:
    stored: Stored
    # None leaves it to the engine to find the table.
    alias: str | None
    name: str

    @property
    def sql(self) -> Sql:
        name = self.stored.stored_as.get(self.name, self.name)
        return exp.column(exp.to_identifier(name, quoted=True), self.alias)

    @property
    def type(self) -> Type | None:
        return (self.stored.types or {}).get(self.name)


def typed_source(
    log: Stored, sides: Sequence[StoredSide], roles: Roles, needs: Needs, dialect: Dialect
) -> Source:
    columns = {name: _Column(log, LOG, name) for name in (*roles.names, *needs.columns)}
    for side in sides:
        columns |= {name: _Column(log, None, name) for name in side.perhaps}
        columns |= {
            name: _Column(side.stored, alias_of(side.side), own) for name, own in side.columns.items()
        }

    def text(of: _Column, name: str, is_id: bool) -> Sql:
        # As in `apply`, an ID in a frame is deliberate.
        named = MISSING_SPELLINGS if is_id and of.stored.types is not None else needs.named.get(name, ())
        floating = is_id and of.type in ("double", "float")
        value = sql("CAST(x AS BIGINT)", x=finite(of.sql)) if floating else of.sql
        missing = tuple(each for each in MISSING_SPELLINGS if each == "" or each not in named)
        return dialect.idiom("bytewise", text_of(value, missing))

    user, item = (text(columns[name], name, True) for name in (roles.user, roles.item))
    queries = [
        SideQuery(
            side.side,
            side.stored.table,
            text(_Column(side.stored, alias_of(side.side), side.id), "", True),
            item if side.side == "items" else user,
        )
        for side in sides
    ]
    lookups = tuple(query.lookup() for query in queries)
    bare = Source(log.table, user, item, None, {}, sides=lookups)
    joins: list[Sql] = []

    def cells(name: str) -> Cells:
        rows = bare.under(exp.select(), with_sides=columns[name].alias != LOG)
        return Cells(rows, dialect, columns[name].stored.settings, joins)

    def value(name: str) -> Value:
        of, is_id = columns[name], name in (roles.user, roles.item)
        textual = of.type in (None, "timestamp") or needs.exact(name)
        if is_id or (textual and needs.likely_kind(name) == "text"):
            return Value(text(of, name, is_id), "text")
        return Value(cells(name).number(of.sql, of.type, needs.may_be_boolean(name)), "number")

    def microseconds(name: str) -> Sql:
        return cells(name).microseconds(columns[name].sql, columns[name].type, name == roles.time)

    values = {name: value(name) for name in needs.columns}
    time = None if roles.time is None else microseconds(roles.time)
    for name in needs.dated(roles.time):
        values[name] = replace(values[name], time=time if name == roles.time else microseconds(name))
    steps: Steps = {}
    for side, query in zip(sides, queries, strict=True):
        read = [values[name].sql for name in (*side.columns, *side.perhaps)]
        others = [log.table, *(each.stored.table for each in sides if each is not side and each.perhaps)]
        steps |= query.steps(dialect, log.table, read, others if side.perhaps else [])
    has_time = time and sql("x IS NOT NULL", x=time)
    exact_ids = log.types is not None
    return Source(
        log.table, user, item, time, values, has_time, exact_ids, roles.time, tuple(joins), lookups, steps
    )
