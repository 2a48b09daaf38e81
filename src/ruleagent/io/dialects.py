"""SQL as trees. A user's names and values enter only as nodes, which sqlglot quotes for each dialect."""

import re
from dataclasses import dataclass, field
from functools import cache

import sqlglot
from sqlglot import exp

from ruleagent.core.errors import InputError, suggest

Sql = exp.Expr
# Each step of a query, by the name that later steps read it under.
Steps = dict[str, exp.Query]

# The steps of `--derive` are named so.
DERIVED = "ra_derived_"
_LONGEST_NAME = 48
_EXACT_DIGITS = 15


@dataclass(frozen=True)
class Dialect:
    name: str
    # In the dialect's own words, what standard SQL has no portable form for. `x` is the operand.
    idioms: dict[str, str] = field(hash=False)

    def idiom(self, name: str, x: Sql) -> Sql:
        return _filled(_parsed(self.idioms.get(name, "x"), self.name), {"x": x})

    def write(self, query: Sql) -> str:
        query = query.copy()
        # No key of a sort is ever null, so the dialect's own place for nulls will do.
        small = sqlglot.Dialect.get_or_raise(self.name).NULL_ORDERING
        for key in query.find_all(exp.Ordered):
            first = {"nulls_are_small": not key.args.get("desc"), "nulls_are_large": key.args.get("desc")}
            key.set("nulls_first", bool(first.get(small)))
        if self.name in ("postgres", "duckdb"):
            # They would write each formula into the next. Every fourth is enough to stop the doubling.
            for step in [each for each in query.find_all(exp.CTE) if each.alias.startswith(DERIVED)][3::4]:
                step.set("materialized", True)
        if self.name == "spark":
            query = query.transform(_safe_from_substitution, copy=False)
        return query.sql(self.name, pretty=True, copy=False, unsupported_level=sqlglot.ErrorLevel.RAISE)


_EACH = (
    Dialect(
        "duckdb",
        {
            "first": "ARG_MIN_NULL(x, ra_time)",
            "last": "ARG_MAX_NULL(x, ra_time)",
            "from digits": "STRPTIME(x, '%Y%m%d%H%M%S')",
            "microseconds": "CASE WHEN REGEXP_MATCHES(CAST(x AS TEXT), ':.*[-+ZU]') "
            "THEN EPOCH_US(TRY_CAST(CAST(x AS TEXT) AS TIMESTAMPTZ)) "
            "ELSE EPOCH_US(TRY_CAST(CAST(x AS TEXT) AS TIMESTAMP)) END",
            "seconds": "EPOCH(CAST(x AS INTERVAL))",
            "fail": "ERROR(x)",
            "whole": "PRINTF('%.0f', x)",
            "four digits": "PRINTF('%.3e', x)",
        },
    ),
    Dialect(
        "spark",
        {
            "first": "MIN_BY(x, ra_time)",
            "last": "MAX_BY(x, ra_time)",
            "from digits": "TO_TIMESTAMP_NTZ(x, 'yyyyMMddHHmmss')",
            "instant": "UNIX_MICROS(x)",
            "fail": "RAISE_ERROR(x)",
            # What has no zone is UTC, whatever the session's is.
            "microseconds": "CASE WHEN TYPEOF(x) = 'timestamp' THEN UNIX_MICROS(CAST(x AS TIMESTAMP)) "
            "WHEN CAST(x AS STRING) RLIKE ':.*[-+ZU]' THEN UNIX_MICROS(CAST(CAST(x AS STRING) AS TIMESTAMP)) "
            "ELSE UNIX_MICROS(CAST(CONCAT(CAST(CAST(CAST(x AS STRING) AS TIMESTAMP_NTZ) AS STRING), "
            "'Z') AS TIMESTAMP)) END",
            "whole": "PRINTF('%.0f', x)",
            "four digits": "PRINTF('%.3e', x)",
        },
    ),
    Dialect(
        "postgres",
        {
            "first": "(ARRAY_AGG(x ORDER BY ra_time))[1]",
            "last": "(ARRAY_AGG(x ORDER BY ra_time DESC))[1]",
            "from digits": "TO_TIMESTAMP(x, 'YYYYMMDDHH24MISS')",
            "microseconds": "EXTRACT(EPOCH FROM CAST(CAST(x AS TEXT) AS TIMESTAMPTZ)) * 1000000",
            "seconds": "EXTRACT(EPOCH FROM CAST(x AS INTERVAL))",
            "bytewise": 'x COLLATE "C"',
            # The cast fails, and quotes the text.
            "fail": "CAST(x AS INT)",
        },
    ),
    Dialect(
        "bigquery",
        {
            "first": "ARRAY_AGG(STRUCT(x AS v) ORDER BY ra_time LIMIT 1)[OFFSET(0)].v",
            "last": "ARRAY_AGG(STRUCT(x AS v) ORDER BY ra_time DESC LIMIT 1)[OFFSET(0)].v",
            "from digits": "PARSE_TIMESTAMP('%Y%m%d%H%M%S', x)",
            "microseconds": "UNIX_MICROS(CAST(CAST(x AS STRING) AS TIMESTAMP))",
            "seconds": "UNIX_MICROS(TIMESTAMP_MICROS(0) + CAST(x AS INTERVAL)) / 1e6",
            "fail": "ERROR(x)",
        },
    ),
    Dialect(
        "snowflake",
        {
            "first": "MIN_BY(x, ra_time)",
            "last": "MAX_BY(x, ra_time)",
            "from digits": "TO_TIMESTAMP(x, 'YYYYMMDDHH24MISS')",
            "microseconds": "DATE_PART(EPOCH_MICROSECOND, CAST(CAST(x AS TEXT) AS TIMESTAMPTZ))",
            "fail": "CAST(x AS INT)",
        },
    ),
)
DIALECTS = {each.name: each for each in _EACH}
DUCKDB, SPARK = DIALECTS["duckdb"], DIALECTS["spark"]


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InputError(f"There is no dialect {name!r}. {suggest(name, DIALECTS)}")
    return DIALECTS[name]


def sql(template: str, **parts: Sql) -> Sql:
    """Standard SQL, with each of `parts` in place of the bare name that it is passed under."""
    return _filled(_parsed(template, None), parts)


@cache
def _parsed(template: str, dialect: str | None) -> Sql:
    # sqlglot reads Spark's casts as ones that may fail in silence.
    return sqlglot.parse_one(template, read=dialect).transform(
        lambda node: exp.Cast(**node.args) if isinstance(node, exp.TryCast) and dialect == "spark" else node
    )


def _filled(template: Sql, parts: dict[str, Sql]) -> Sql:
    def fill(node: Sql) -> Sql:
        if not (isinstance(node, exp.Column) and node.name in parts):
            return node
        part, operators = parts[node.name].copy(), (exp.Binary, exp.Unary, exp.In)
        nested = isinstance(part, exp.Binary) and isinstance(node.parent, operators)
        return exp.paren(part, copy=False) if nested and not isinstance(node.parent, exp.Paren) else part

    return template.transform(fill)


def column(name: str, table: str | None = None) -> exp.Column:
    return exp.column(exp.to_identifier(name, quoted=not re.fullmatch(r"ra_[a-z_0-9]+", name)), table)


def select(named: dict[str, Sql], source: str | Sql) -> exp.Select:
    outputs = [
        value
        if isinstance(value, exp.Column) and value.name == name
        else exp.alias_(value, column(name).this)
        for name, value in named.items()
    ]
    return exp.select(*outputs).from_(source)


def with_steps(steps: Steps, query: exp.Select) -> exp.Select:
    for name, step in steps.items():
        query = query.with_(name, step, copy=False)
    return query


def literal(value: float | str) -> Sql:
    if isinstance(value, str):
        return exp.Literal.string(value)
    written = repr(abs(float(value))).removesuffix(".0")
    # A long decimal would be rounded twice on its way to a double; an exponent makes it one at once.
    number = exp.Literal.number(
        f"{written}e0" if len(written) > _EXACT_DIGITS and "e" not in written else written
    )
    return exp.Neg(this=number) if value < 0 else number


def remark(text: str) -> str:
    """For a comment. Whatever could end it, or be expanded within it, becomes a space."""
    return " ".join(re.sub(r"[*$\\{}\x00-\x1f]", " ", text).split())


def commented(node: Sql, text: str) -> Sql:
    if text:
        node.add_comments([remark(text)])
    return node


class Names:
    """Readable aliases that every dialect takes. They differ from each other, and from those in `ra_`."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}

    def of(self, key: object, hint: str) -> str:
        if key not in self._given:
            stem = re.sub(r"[^a-z0-9]+", "_", hint.lower()).strip("_")[:_LONGEST_NAME]
            stem = stem if re.match(r"(?!ra_)[a-z]", stem) else f"x_{stem}"
            taken = set(self._given.values())
            options = (stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 2)))
            self._given[key] = next(name for name in options if name not in taken)
        return self._given[key]


def _safe_from_substitution(node: Sql) -> Sql:
    """Spark replaces `${name}` anywhere in a query's text, before it parses it."""
    if isinstance(node, exp.Identifier) and "${" in node.name:
        raise InputError(f"Spark SQL cannot name {node.name!r}, as it would expand it. Rename it.")
    if isinstance(node, exp.Literal) and node.is_string and "${" in node.name:
        pieces = map(exp.Literal.string, re.split(r"(?<=\$)(?=\{)", node.name))
        return exp.Concat(expressions=list(pieces))
    return node
