"""A table of events as a query sees it: text IDs, integer times, and columns that are numbers or text."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.data.roles import Roles
from ruleagent.io.cells import MISSING_SPELLINGS
from ruleagent.io.dialects import Dialect, Sql, literal, sql
from ruleagent.sql.cells import Cells, Type, finite, text_of
from ruleagent.sql.needs import Kind, Needs

LOG = "ra_log"


@dataclass(frozen=True, eq=False)
class Value:
    sql: Sql
    kind: Kind
    # In microseconds, where it is compared with a date. Null for a cell that is no time.
    time: Sql | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """Its expressions read the table under the name `ra_log`."""

    table: Sql
    user: Sql
    item: Sql
    time: Sql | None
    values: dict[str, Value]
    # Where a row may lack a time and still have a user.
    has_time: Sql | None = None
    # Whether its IDs are surely spelled as `apply` spells them.
    exact_ids: bool = True
    time_column: str | None = None
    # One-row tables that its expressions read too.
    joins: tuple[Sql, ...] = ()

    def under(self, query: exp.Select) -> exp.Select:
        query = query.from_(exp.alias_(self.table, LOG, table=True))
        for table in self.joins:
            query = query.join(table.copy(), join_type="cross", copy=False)
        return query


def double(number: float) -> Sql:
    """Engines read a bare 0.5 as a decimal, and divide integers each in their own way."""
    return sql("CAST(x AS DOUBLE)", x=literal(number))


def operation(sign: str, left: Sql, right: Sql) -> Sql:
    return sql("a / NULLIF(b, 0)" if sign == "/" else f"a {sign} b", a=left, b=right)


def table_named(name: str) -> exp.Table:
    """Dots part it from its schema and catalogue, unless they are within double quotes."""
    try:
        parts = next(csv.reader([name], delimiter="."), [])
    except csv.Error:
        parts = []
    if not (0 < len(parts) <= 3 and all(parts)):
        raise InputError(
            f"{name!r} is no name of a table. Write table, schema.table or catalogue.schema.table."
        )
    quoted = [exp.to_identifier(part, quoted=True) for part in reversed(parts)]
    return exp.Table(**dict(zip(("this", "db", "catalog"), quoted, strict=False)))


def of_log(name: str) -> Sql:
    return exp.column(exp.to_identifier(name, quoted=True), LOG)


def typed_source(
    table: exp.Table,
    roles: Roles,
    needs: Needs,
    dialect: Dialect,
    settings: Settings,
    types: Mapping[str, Type] | None = None,
    stored_as: Mapping[str, str] | None = None,
) -> Source:
    """A table in someone's engine. Where a column's type is not known, its expression takes any."""
    known, cells = types or {}, Cells(exp.alias_(table, LOG, table=True), dialect, settings)

    def stored(name: str) -> Sql:
        return of_log((stored_as or {}).get(name, name))

    def text(name: str) -> Sql:
        is_id = name in (roles.user, roles.item)
        # As in `apply`, an ID in a frame is deliberate.
        named = MISSING_SPELLINGS if is_id and types is not None else needs.named.get(name, ())
        floating = is_id and known.get(name) in ("double", "float")
        value = sql("CAST(x AS BIGINT)", x=finite(stored(name))) if floating else stored(name)
        missing = tuple(each for each in MISSING_SPELLINGS if each == "" or each not in named)
        return dialect.idiom("bytewise", text_of(value, missing))

    def value(name: str) -> Value:
        textual = known.get(name) in (None, "timestamp") or needs.exact(name)
        if name in (roles.user, roles.item) or (textual and needs.likely_kind(name) == "text"):
            return Value(text(name), "text")
        return Value(cells.number(stored(name), known.get(name), needs.may_be_boolean(name)), "number")

    values = {name: value(name) for name in needs.columns}
    time = None if roles.time is None else cells.microseconds(stored(roles.time), known.get(roles.time), True)
    for name in needs.dated(roles.time):
        own = time if name == roles.time else cells.microseconds(stored(name), known.get(name), False)
        values[name] = replace(values[name], time=own)
    has_time = time and sql("x IS NOT NULL", x=time)
    ids = text(roles.user), text(roles.item)
    return Source(table, *ids, time, values, has_time, types is not None, roles.time, tuple(cells.joins))
