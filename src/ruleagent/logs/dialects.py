"""Builds SQL as sqlglot trees, and writes it in five dialects.

A user's names and values enter only as nodes, which sqlglot quotes for each dialect.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TypeVar

import sqlglot
from sqlglot import exp
from sqlglot.generator import Generator

from ruleagent.core.errors import InputError, suggest

Sql = exp.Expr
# The common table expressions of a query, by name, in order.
Steps = dict[str, exp.Query]
_Query = TypeVar("_Query", bound=exp.Query)

# The steps of `--derive` are named so.
DERIVED = "ra_derived_"
# PostgreSQL cuts names at 63 bytes, and an alias may yet gain a prefix and a number.
_LONGEST_NAME = 48
# A double holds any decimal of so many digits.
_EXACT_DIGITS = 15
# Of the year 9999. As a double, it is rounded up into the next.
_LAST_MICROSECOND = 253_402_300_799_999_999


def _seconds_sql(extract: str) -> str:
    """A template for the seconds in a duration as text. `extract` gives the group of PATTERN, or 0."""
    parts = {"^([0-9]+) d": 86_400, "([0-9]+):[0-9]+:": 3600, ":([0-9]+):": 60, ":([0-9.]+)$": 1}
    total = " + ".join(f"{size} * {extract.replace('PATTERN', pattern)}" for pattern, size in parts.items())
    return f"CASE WHEN {{x}} LIKE '-%' THEN -1 ELSE 1 END * ({total})"


# Any cell as text, with lists and records in JSON.
_JSON_IN_SPARK = "GET_JSON_OBJECT(TO_JSON(NAMED_STRUCT('v', {x})), '$.v')"
_JSON_IN_BIGQUERY = "COALESCE(JSON_VALUE(TO_JSON({x})), TO_JSON_STRING({x}))"
# What standard SQL has no portable form for, in each dialect. Where the operand is `x`, `Dialect.idiom`
# parses the entry. Where it is `{x}`, `Dialect.template` fills it in as text, as sqlglot would rewrite it.
_IDIOMS = {
    "duckdb": {
        "first": "ARG_MIN_NULL(x, ra_time)",
        "last": "ARG_MAX_NULL(x, ra_time)",
        "latest": "FIRST({x} ORDER BY ra_time DESC, {x} DESC NULLS LAST)",
        "epoch": "EPOCH_US({x})",
        "moment": "EPOCH_US(TIMESTAMP {x})",
        "pack": "{x}",
        "unpack": "{x}.*",
        "from digits": "STRPTIME(x, '%Y%m%d%H%M%S')",
        "microseconds": "CASE WHEN REGEXP_MATCHES(CAST(x AS TEXT), ':.*[-+ZU]') "
        "THEN EPOCH_US(TRY_CAST(CAST(x AS TEXT) AS TIMESTAMPTZ)) "
        "ELSE EPOCH_US(TRY_CAST(CAST(x AS TEXT) AS TIMESTAMP)) END",
        "fail": "ERROR(x)",
        "whole": "PRINTF('%.0f', x)",
        "four digits": "PRINTF('%.3e', x)",
        "text": "CASE WHEN TYPEOF({x}) IN ('DOUBLE', 'FLOAT') "
        "THEN REGEXP_REPLACE(CAST({x} AS TEXT), '[.]0$', '') "
        "WHEN TYPEOF({x}) LIKE '%]' THEN CAST(TO_JSON({x}) AS TEXT) ELSE CAST({x} AS TEXT) END",
        "is text": "TYPEOF({x}) = 'VARCHAR'",
        "is list": "TYPEOF({x}) LIKE '%]'",
        "field": "JSON_EXTRACT_STRING(TRY_CAST({x} AS JSON), '${quoted}')",
        "row": "TO_JSON({x})",
        "seconds": "EPOCH(CAST({x} AS INTERVAL))",
        "nth": "LIST_FILTER({x}, LAMBDA ra_each: ra_each IS NOT NULL)[{n}]",
        "divisor": "LIST_TRANSFORM([{x}], LAMBDA ra_divisor: NULLIF(ra_divisor, 0))[1]",
    },
    "spark": {
        "first": "MIN_BY(x, ra_time)",
        "last": "MAX_BY(x, ra_time)",
        "latest": "MAX_BY({x}, STRUCT(ra_time, {x}))",
        # It takes dates and timestamps of either kind. A cast would take any number for seconds, too.
        "epoch": "UNIX_MICROS(TO_UTC_TIMESTAMP({x}, 'UTC'))",
        "moment": "UNIX_MICROS(TIMESTAMP {x})",
        "pack": "STRUCT({x}.*)",
        "unpack": "{x}.*",
        "from digits": "TO_TIMESTAMP_NTZ(x, 'yyyyMMddHHmmss')",
        "instant": "UNIX_MICROS(x)",
        "fail": "RAISE_ERROR(x)",
        # What has no zone is UTC, whatever the session's is.
        "microseconds": "CASE WHEN CAST(x AS STRING) RLIKE ':.*[-+ZU]' "
        "THEN UNIX_MICROS(CAST(CAST(x AS STRING) AS TIMESTAMP)) "
        "ELSE UNIX_MICROS(CAST(CONCAT(CAST(CAST(CAST(x AS STRING) AS TIMESTAMP_NTZ) AS STRING), "
        "'Z') AS TIMESTAMP)) END",
        "whole": "PRINTF('%.0f', x)",
        "four digits": "PRINTF('%.3e', x)",
        # A whole double loses its .0, and its exponent.
        "text": "CASE WHEN TYPEOF({x}) IN ('double', 'float') "
        "AND CAST({x} AS STRING) RLIKE '[.]0$|E([7-9]|1[0-4])$' "
        "AND TRY_CAST(CAST({x} AS STRING) AS DOUBLE) % 1 = 0 "
        "THEN CAST(TRY_CAST(CAST({x} AS STRING) AS DECIMAL(38, 0)) AS STRING) "
        f"WHEN TYPEOF({{x}}) LIKE 'array%' THEN {_JSON_IN_SPARK} ELSE CAST({{x}} AS STRING) END",
        # As text, a timestamp is in the session's zone and does not say so. Not every type casts to one.
        "with zone": "CASE WHEN TYPEOF({x}) = 'timestamp' "
        "THEN GET_JSON_OBJECT(TO_JSON(NAMED_STRUCT('v', {x}), "
        "MAP('timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX')), '$.v') ELSE CAST({x} AS STRING) END",
        "is text": "TYPEOF({x}) = 'string'",
        "is list": "TYPEOF({x}) LIKE 'array%'",
        "field": f'GET_JSON_OBJECT({_JSON_IN_SPARK}, "${{bracketed}}")',
        "row": "STRUCT({x}.*)",
        "duration": "REGEXP_REPLACE({x}, '^INTERVAL .([0-9]+) (.*). DAY TO SECOND$', '$1 days $2')",
        "seconds": _seconds_sql("CAST(CONCAT('0', REGEXP_EXTRACT({x}, 'PATTERN', 1)) AS DOUBLE)"),
        "nth": "TRY_ELEMENT_AT(ARRAY_COMPACT({x}), {n})",
        "divisor": "TRANSFORM(ARRAY({x}), ra_divisor -> NULLIF(ra_divisor, 0))[0]",
    },
    "postgres": {
        "first": "(ARRAY_AGG(x ORDER BY ra_time))[1]",
        "last": "(ARRAY_AGG(x ORDER BY ra_time DESC))[1]",
        "latest": "(ARRAY_AGG({x} ORDER BY ra_time DESC, {x} DESC NULLS LAST))[1]",
        "epoch": "CAST(EXTRACT(EPOCH FROM {x}) * 1e6 AS BIGINT)",
        "moment": "CAST(EXTRACT(EPOCH FROM TIMESTAMPTZ {x}) * 1e6 AS BIGINT)",
        "pack": "{x}",
        "unpack": "({x}).*",
        "from digits": "CAST(OVERLAY(x PLACING 'T' FROM 9 FOR 0) AS TIMESTAMP)",
        "microseconds": "CASE WHEN CAST(x AS TEXT) ~ ':.*[-+ZU]' "
        "THEN EXTRACT(EPOCH FROM CAST(CAST(x AS TEXT) AS TIMESTAMPTZ)) "
        "ELSE EXTRACT(EPOCH FROM CAST(CAST(x AS TEXT) AS TIMESTAMP)) END * 1000000",
        "bytewise": 'x COLLATE "C"',
        # The cast fails, and quotes the text.
        "fail": "CAST(x AS INT)",
        "text": "CASE WHEN CAST(PG_TYPEOF({x}) AS TEXT) LIKE '%]' THEN CAST(TO_JSONB({x}) AS TEXT) "
        "ELSE CAST({x} AS TEXT) END",
        "is text": "CAST(PG_TYPEOF({x}) AS TEXT) IN ('text', 'character varying', 'character')",
        "is list": "CAST(PG_TYPEOF({x}) AS TEXT) LIKE '%]'",
        "field": "JSONB_EXTRACT_PATH_TEXT("
        "CAST(NULLIF(TO_JSONB({x}) #>> ARRAY[]::TEXT[], '') AS JSONB), {listed})",
        "seconds": "EXTRACT(EPOCH FROM CAST({x} AS INTERVAL))",
    },
    "bigquery": {
        "first": "ARRAY_AGG(STRUCT(x AS v) ORDER BY ra_time LIMIT 1)[OFFSET(0)].v",
        "last": "ARRAY_AGG(STRUCT(x AS v) ORDER BY ra_time DESC LIMIT 1)[OFFSET(0)].v",
        "latest": "ARRAY_AGG(STRUCT({x} AS v) ORDER BY ra_time DESC, {x} DESC LIMIT 1)[OFFSET(0)].v",
        "epoch": "UNIX_MICROS(TIMESTAMP({x}))",
        "moment": "UNIX_MICROS(TIMESTAMP {x})",
        "pack": "{x}",
        "unpack": "{x}.*",
        "from digits": "PARSE_TIMESTAMP('%Y%m%d%H%M%S', x)",
        "microseconds": "UNIX_MICROS(CAST(CAST(x AS STRING) AS TIMESTAMP))",
        "fail": "ERROR(x)",
        "text": _JSON_IN_BIGQUERY,
        "is text": "STARTS_WITH(TO_JSON_STRING({x}), '\"')",
        "is list": "STARTS_WITH(TO_JSON_STRING({x}), '[')",
        "field": f"COALESCE(JSON_VALUE({_JSON_IN_BIGQUERY}, '${{quoted}}'), "
        f"JSON_QUERY({_JSON_IN_BIGQUERY}, '${{quoted}}'))",
        "duration": "REGEXP_REPLACE({x}, '^0-0 ([0-9]+) ', r'\\1 days ')",
        "seconds": _seconds_sql("COALESCE(CAST(REGEXP_EXTRACT({x}, 'PATTERN') AS FLOAT64), 0)"),
    },
    "snowflake": {
        "first": "MIN_BY(x, ra_time)",
        "last": "MAX_BY(x, ra_time)",
        "epoch": "DATE_PART(EPOCH_MICROSECOND, {x})",
        "moment": "DATE_PART(EPOCH_MICROSECOND, CAST({x} AS TIMESTAMPTZ))",
        "from digits": "TO_TIMESTAMP(x, 'YYYYMMDDHH24MISS')",
        "microseconds": "DATE_PART(EPOCH_MICROSECOND, CAST(CAST(x AS TEXT) AS TIMESTAMPTZ))",
        "fail": "CAST(x AS INT)",
        "text": "CAST({x} AS TEXT)",
        "row": "OBJECT_CONSTRUCT({x}.*)",
        "double": "AS_DOUBLE(TO_VARIANT({x}))",
        "is text": "IS_VARCHAR(TO_VARIANT({x}))",
        "is list": "IS_ARRAY(TO_VARIANT({x}))",
        "field": "CAST(GET_PATH(TRY_PARSE_JSON(CAST({x} AS TEXT)), '{bare}') AS TEXT)",
        "seconds": _seconds_sql("COALESCE(CAST(REGEXP_SUBSTR({x}, 'PATTERN', 1, 1, 'e') AS DOUBLE), 0)"),
    },
}


@dataclass(frozen=True)
class Dialect:
    """One engine's SQL: builds the expressions that differ between engines, and writes trees as text."""

    name: str
    # Whether the query is for a table whose columns have proper types, and for people to read.
    typed: bool = False

    def has(self, idiom: str) -> bool:
        return idiom in _IDIOMS[self.name]

    def moment(self, microseconds: float) -> Sql:
        """A time in microseconds since 1970: as a number, or in a typed query as a date that one can read."""
        if not self.typed:
            return sql(f"{microseconds:.0f}")
        since = timedelta(microseconds=min(int(microseconds), _LAST_MICROSECOND))
        written = (datetime(1970, 1, 1, tzinfo=UTC) + since).isoformat(" ")
        # DuckDB's plain timestamps have no zone.
        return self.template("moment", literal(written.removesuffix("+00:00" * (self.name == "duckdb"))))

    def idiom(self, name: str, x: Sql) -> Sql:
        """This dialect's expression for a named operation on `x`, or `x` itself if it needs none."""
        return _substitute(_parse_sql(_IDIOMS[self.name].get(name, "x"), self.name), {"x": x})

    def template(self, name: str, x: Sql, **more: str) -> Sql:
        """This dialect's text for a named operation on `x`, as a node that sqlglot will not rewrite."""
        text = _IDIOMS[self.name].get(name, "{x}")
        return exp.var(text.format(x=self.write(x, pretty=False), **more))

    def on_one_line(self, value: Sql) -> Sql:
        """Collapses an expression into one node of text, which is never indented and is cheap to copy."""
        text = self.write(value, pretty=False)
        return exp.var(f"({text})" if isinstance(value, exp.Binary) else text)

    def field(self, record: Sql, path: list[str]) -> Sql:
        """SQL for a nested field of a record, a map or JSON text, as text. The path must need no escaping."""
        paths = {
            "quoted": "".join(f'."{name}"' for name in path),
            "bracketed": "".join(f"['{name}']" for name in path),
            "listed": ", ".join(f"'{name}'" for name in path),
        }
        return self.template("field", record, **paths, bare=paths["quoted"][1:])

    def row(self, table: str) -> Sql:
        """SQL for a table's whole row as one record."""
        return self.template("row", exp.var(table))

    def column_or_field(self, row: Sql, name: str) -> Sql:
        """SQL for a row's column of this dotted name, or else the nested field. Null if it has neither."""
        own, *path = name.split(".")
        return sql("COALESCE(x, y)", x=self.field(row, [name]), y=self.field(self.field(row, [own]), path))

    def remove_matches(self, text: Sql, pattern: str) -> Sql:
        """SQL for the text with every match of a regular expression removed."""
        flags = ["g"] if self.name in ("duckdb", "postgres") else []
        arguments = [text.copy(), *map(literal, [pattern, "", *flags])]
        return exp.Anonymous(this="REGEXP_REPLACE", expressions=arguments)

    def is_in(self, value: Sql, constants: Iterable[float | str]) -> Sql:
        """SQL for `value IN (constants)`. The list is one node, as a long one would be slow to copy."""
        listed = self.on_one_line(exp.Tuple(expressions=list(map(literal, constants))))
        return exp.In(this=exp.paren(value) if isinstance(value, exp.Binary) else value.copy(), field=listed)

    def materializes(self, step: exp.CTE) -> bool:
        """Whether a step is computed by itself, as the engine would inline each formula into the next."""
        if self.name not in ("postgres", "duckdb") or not step.alias.startswith(DERIVED):
            return False
        # Every fourth is enough to stop the doubling.
        return int(step.alias.removeprefix(DERIVED)) % 4 == 0

    def write(self, query: Sql, pretty: bool = True) -> str:
        """Writes a tree as SQL text in this dialect."""
        query = query.copy()
        nodes = list(query.find_all(exp.Ordered, exp.CTE, exp.Nullif))
        # No key of a sort is ever null, so the dialect's own place for nulls will do.
        small = sqlglot.Dialect.get_or_raise(self.name).NULL_ORDERING
        for key in (node for node in nodes if isinstance(node, exp.Ordered)):
            first = {"nulls_are_small": not key.args.get("desc"), "nulls_are_large": key.args.get("desc")}
            key.set("nulls_first", bool(first.get(small)))
        for step in (node for node in nodes if isinstance(node, exp.CTE) and self.materializes(node)):
            step.set("materialized", True)
        if self.typed and self.name == "postgres":
            # No division is of two integers, so sqlglot need not cast each dividend.
            for division in query.find_all(exp.Div):
                division.set("typed", True)
        if self.has("divisor"):
            # These would compute a divisor twice, and so double with every division within one.
            nested = [node for node in nodes if isinstance(node, exp.Nullif) and node.this.find(exp.Nullif)]
            for divisor in reversed(nested):
                divisor.replace(self.template("divisor", divisor.this))
        # Or a line break within a string would be indented.
        for written in query.find_all(exp.Var) if pretty else ():
            written.set("this", written.name.replace("\n", Generator.SENTINEL_LINE_BREAK))
        if self.name == "spark":
            query = query.transform(_escape_spark_variables, copy=False)
        if self.typed and self.name != "snowflake":
            # Snowflake would read a bare name in capitals.
            for name in query.find_all(exp.Identifier):
                name.set("quoted", name.quoted and not _is_plain_name(name.name))
        strict = sqlglot.ErrorLevel.RAISE
        # A typed query's comments are lines of their own, which its layout writes.
        return query.sql(
            self.name, pretty=pretty, copy=False, unsupported_level=strict, comments=not self.typed
        )


_DIALECTS = {name: Dialect(name) for name in _IDIOMS}
DUCKDB, SPARK = _DIALECTS["duckdb"], _DIALECTS["spark"]


def dialect_named(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise InputError(f"There is no dialect {name!r}. {suggest(name, _DIALECTS)}")
    return _DIALECTS[name]


def _is_plain_name(name: str) -> bool:
    """Whether a name means the same without quotes: it is in lower case, and no engine's keyword."""
    is_niladic = name.startswith("current_") or name.endswith("_user")
    return bool(re.fullmatch("[a-z][a-z0-9_]*", name)) and not is_niladic and name not in _keywords()


@cache
def _keywords() -> set[str]:
    # sqlglot has no list for PostgreSQL or Spark, whose reserved words are among these.
    dialects = [sqlglot.Dialect.get_or_raise(name) for name in (*_IDIOMS, "redshift", "mysql")]
    lists = ((*own.generator_class.RESERVED_KEYWORDS, *own.tokenizer_class.KEYWORDS) for own in dialects)
    return {word.lower() for words in lists for word in words}


def sql(template: str, **parts: Sql) -> Sql:
    """Parses standard SQL, and puts each of `parts` in place of the bare name that it is passed under."""
    return _substitute(_parse_sql(template, None), parts)


@cache
def _parse_sql(template: str, dialect: str | None) -> Sql:
    # sqlglot reads Spark's casts as ones that may fail in silence.
    return sqlglot.parse_one(template, read=dialect).transform(
        lambda node: exp.Cast(**node.args) if isinstance(node, exp.TryCast) and dialect == "spark" else node
    )


def _substitute(template: Sql, parts: dict[str, Sql]) -> Sql:
    """A copy of the tree with these columns replaced by expressions, in brackets where they need them."""

    def replace_column(node: Sql) -> Sql:
        if not (isinstance(node, exp.Column) and node.name in parts):
            return node
        part, operators = parts[node.name].copy(), (exp.Binary, exp.Unary, exp.In)
        nested = isinstance(part, exp.Binary) and isinstance(node.parent, operators)
        return exp.paren(part, copy=False) if nested and not isinstance(node.parent, exp.Paren) else part

    return template.transform(replace_column)


def column(name: str, table: str | None = None) -> exp.Column:
    """A reference to a column. Its name is quoted, unless it is one of our own, `ra_...`."""
    return exp.column(exp.to_identifier(name, quoted=not re.fullmatch(r"ra_[a-z_0-9]+", name)), table)


def select(named: dict[str, Sql], source: str | Sql) -> exp.Select:
    """A SELECT of these expressions from `source`, each under its name."""
    outputs = []
    for name, value in named.items():
        has_name = isinstance(value, exp.Column) and value.name == name
        outputs.append(value if has_name else exp.Alias(this=value, alias=column(name).this))
    return exp.select(*outputs).from_(source, copy=False)


def with_steps(steps: Steps, query: _Query) -> _Query:
    """The query with these steps in its WITH clause."""
    for name, step in steps.items():
        query = query.with_(name, step, copy=False)
    return query


def literal(value: float | str) -> Sql:
    """A SQL constant for text or a number, which an engine reads back as the same value."""
    if isinstance(value, str):
        return exp.Literal.string(value)
    written = repr(abs(float(value))).removesuffix(".0")
    # A long decimal would be rounded twice on its way to a double; an exponent makes it one at once.
    exponent = "e0" if len(written) > _EXACT_DIGITS and "e" not in written else ""
    number = exp.Literal.number(written + exponent)
    return exp.Neg(this=number) if value < 0 else number


def is_filled(value: Sql) -> Sql:
    """SQL for `value IS NOT NULL`, which sqlglot would write as `NOT value IS NULL`."""
    return exp.Is(
        this=exp.paren(value) if isinstance(value, exp.Binary) else value.copy(),
        expression=exp.var("NOT NULL"),
    )


def matches(text: Sql, pattern: str) -> Sql:
    """SQL for whether text matches a regular expression. Anchor it at both ends, as Snowflake will."""
    return exp.RegexpLike(this=text.copy(), expression=literal(pattern))


def concat(*pieces: Sql | str) -> Sql:
    """SQL that joins pieces of text. Neighbouring constants become one."""
    nodes: list[Sql] = []
    for piece in pieces:
        if isinstance(piece, str) and nodes and nodes[-1].is_string:
            piece = nodes.pop().name + piece
        nodes.append(literal(piece) if isinstance(piece, str) else piece.copy())
    return exp.Anonymous(this="CONCAT", expressions=nodes)


def comment_safe(text: str) -> str:
    """Makes text safe in an SQL comment: whatever could end it, or be expanded in it, becomes a space."""
    return " ".join(re.sub(r"[*$\\{}\x00-\x1f]", " ", text).split())


def commented(node: Sql, text: str) -> Sql:
    """The node, with `text` attached as an SQL comment unless that is empty."""
    if text:
        node.add_comments([comment_safe(text)])
    return node


class Aliases:
    """Hands out readable SQL aliases that every dialect takes. Each is unique, and none starts with `ra_`."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}

    def of(self, key: object, hint: str) -> str:
        """The alias for `key`, which is made from `hint` on first use."""
        if key not in self._given:
            stem = re.sub(r"[^a-z0-9]+", "_", hint.lower()).strip("_")[:_LONGEST_NAME]
            stem = stem if re.match(r"(?!ra_)[a-z]", stem) else f"x_{stem}"
            taken = set(self._given.values())
            options = (stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 2)))
            self._given[key] = next(name for name in options if name not in taken)
        return self._given[key]


def _escape_spark_variables(node: Sql) -> Sql:
    """Splits a string at `${`, and refuses a name with it: Spark would expand that before it parses."""
    if isinstance(node, exp.Identifier) and "${" in node.name:
        raise InputError(f"Spark SQL cannot name {node.name!r}, as it would expand it. Rename it.")
    if isinstance(node, exp.Literal) and node.is_string and "${" in node.name:
        pieces = map(exp.Literal.string, re.split(r"(?<=\$)(?=\{)", node.name))
        return exp.Concat(expressions=list(pieces))
    return node
