"""A table of events as a query sees it: text IDs, integer times, and columns that are numbers or text."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.data.derive import Formula
from ruleagent.data.moments import TIME_IN_DIGITS
from ruleagent.data.roles import Roles
from ruleagent.data.times import MICROSECONDS_PER_UNIT
from ruleagent.io.cells import MISSING_SPELLINGS
from ruleagent.io.dialects import Dialect, Sql, literal, sql
from ruleagent.sql.needs import Kind, Needs

LOG = "ra_log"
_ISO_TIME = (
    "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])([ T][0-9][0-9]:[0-9:.]+ ?(Z|UTC|[-+][0-9:]+)?)?"
)
# What an engine has said of a column's type.
Type = Literal["integer", "double", "float", "timestamp"]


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

    def with_derived(self, formulas: tuple[Formula, ...]) -> dict[str, Value]:
        values = dict(self.values)
        for formula in formulas:
            result = formula.evaluate(
                lambda name: values[name].sql,
                double,
                operation,
            )
            values[formula.name] = Value(result, "number")
        return values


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
    types: Mapping[str, Type] | None = None,
    stored_as: Mapping[str, str] | None = None,
) -> Source:
    """A table in someone's engine. Where a column's type is not known, its expression takes any."""
    known = types or {}

    def stored(name: str) -> Sql:
        return of_log((stored_as or {}).get(name, name))

    def identifier(name: str) -> Sql:
        floating = known.get(name) in ("double", "float")
        value = sql("CAST(x AS BIGINT)", x=finite(stored(name))) if floating else stored(name)
        return dialect.idiom("bytewise", sql("NULLIF(TRIM(CAST(x AS TEXT)), '')", x=value))

    def value(name: str) -> Value:
        if name in (roles.user, roles.item):
            return Value(identifier(name), "text")
        if known.get(name) in (None, "timestamp") and needs.likely_kind(name) == "text":
            return Value(dialect.idiom("bytewise", _text(stored(name))), "text")
        if needs.may_be_boolean(name) and name not in known:
            template = "CAST(CASE LOWER(x) WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE x END AS DOUBLE)"
            return Value(finite(sql(template, x=sql("CAST(x AS TEXT)", x=stored(name)))), "number")
        # Through text, so that a stored 0.1 equals the 0.1 in a rule.
        exact = sql("CAST(x AS TEXT)", x=stored(name)) if known.get(name) == "float" else stored(name)
        return Value(finite(sql("CAST(x AS DOUBLE)", x=exact)), "number")

    ids = identifier(roles.user), identifier(roles.item)
    values, dated = {name: value(name) for name in needs.columns}, needs.dated(roles.time)
    time = has_time = None
    if roles.time is not None:
        measured = bool(needs.time_signals) or roles.time in dated
        time = _microseconds(stored(roles.time), known.get(roles.time), dialect, measured)
        has_time = sql("LOWER(CAST(x AS TEXT)) NOT IN ('', 'nan')", x=stored(roles.time))
    for name in dated:
        own = time if name == roles.time else _time_if_any(stored(name), known.get(name), dialect)
        values[name] = replace(values[name], time=own)
    return Source(table, *ids, time, values, has_time, types is not None, roles.time)


def _time_if_any(value: Sql, known: Type | None, dialect: Dialect) -> Sql:
    time = _microseconds(value, known, dialect, measured=True)
    if known is not None:
        return time
    pattern = literal(f"^({_ISO_TIME}|{TIME_IN_DIGITS})$")
    readable = exp.RegexpLike(this=sql("TRIM(CAST(x AS TEXT))", x=value), expression=pattern)
    return exp.case().when(readable, time)


def finite(number: Sql) -> Sql:
    """Engines sort NaN above every number, where a rule takes it for missing."""
    return sql("CASE WHEN ABS(x) < 1e308 THEN x END", x=number)


def _text(value: Sql) -> Sql:
    text = sql("TRIM(CAST(x AS TEXT))", x=value)
    return exp.case().when(text.isin(*map(literal, MISSING_SPELLINGS)), exp.null()).else_(text)


def _microseconds(value: Sql, known: Type | None, dialect: Dialect, measured: bool) -> Sql:
    """Unless times are `measured`, only their order matters."""
    if known == "timestamp":
        return dialect.idiom("microseconds", value)
    case, number = exp.case(), sql("CAST(x AS DOUBLE)", x=value)
    if known is None:
        text = sql("CAST(x AS TEXT)", x=value)
        case = case.when(sql("x LIKE '%_-__-%'", x=text), dialect.idiom("microseconds", text))
        number = sql("CAST(NULLIF(x, '') AS DOUBLE)", x=text)
    if measured:
        digits = sql("RPAD(CAST(CAST(x AS BIGINT) AS TEXT), 14, '0')", x=number)
        compact = sql("x BETWEEN 19000101 AND 20991231 OR x BETWEEN 1.9e13 AND 2.1e13", x=number)
        case = case.when(compact, dialect.idiom("microseconds", dialect.idiom("from digits", digits)))
    for bound, scale in MICROSECONDS_PER_UNIT:
        below = exp.Literal.number(f"{min(bound, 1e21):.0e}".replace("+", ""))
        case = case.when(sql("x < y", x=number, y=below), sql("ROUND(x * y)", x=number, y=literal(scale)))
    return sql("CAST(x AS BIGINT)", x=case)
