"""A table of events as a query sees it: text IDs, integer times, and casts of its other columns."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import Sql, Steps, literal, sql
from ruleagent.logs.roles import Roles

LOG = "ra_log"


@dataclass(frozen=True, eq=False)
class Lookup:
    """A step with at most one row for each ID, and how the log's rows find theirs."""

    name: str
    on: Sql
    # It holds, or else it stops the query.
    check: Sql


@dataclass(frozen=True, eq=False)
class Source:
    """Its expressions read the table under the name `ra_log`."""

    table: Sql
    roles: Roles
    user: Sql
    item: Sql
    time: Sql | None
    cast: Callable[[str, Cast], Sql]
    # Whether its types are known to be sound, and its rows without a time have no user either.
    checked: bool = False
    # The cell that `time` is read from.
    time_text: Sql | None = None
    # One-row tables that its expressions read too. A cast may add to them.
    joins: Sequence[Sql] = ()
    # Joined to each row before all else.
    lateral: Sql | None = None
    # Its side tables, and the steps that make them.
    sides: tuple[Lookup, ...] = ()
    side_steps: Steps = field(default_factory=dict)

    def under(self, query: exp.Select, with_sides: bool = True, with_joins: bool = True) -> exp.Select:
        query = query.from_(exp.alias_(self.table, LOG, table=True))
        query = query.join(self.lateral.copy(), join_type="cross", copy=False) if self.lateral else query
        for side in self.sides if with_sides else ():
            query = query.join(side.name, side.on.copy(), join_type="left", copy=False)
        for table in self.joins if with_joins else ():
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
