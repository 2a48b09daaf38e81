"""SQL as trees. A user's names and values enter only as nodes, which sqlglot quotes for each dialect."""

import re
from collections.abc import Iterable
from functools import cache

import sqlglot
from sqlglot import exp
from sqlglot.generator import Generator

from ruleagent.core.errors import InputError, suggest
from ruleagent.io.idioms import EACH, Idioms

Sql = exp.Expr
# Each step of a query, by the name that later steps read it under.
Steps = dict[str, exp.Query]

# The steps of `--derive` are named so.
DERIVED = "ra_derived_"
_LONGEST_NAME = 48
_EXACT_DIGITS = 15


class Dialect(Idioms):
    def idiom(self, name: str, x: Sql) -> Sql:
        return _filled(_parsed(self.idioms.get(name, "x"), self.name), {"x": x})

    def on_one_line(self, value: Sql) -> Sql:
        """For what nobody need read. As one node, it is also cheap to copy."""
        text = self.write(value, pretty=False)
        return exp.var(f"({text})" if isinstance(value, exp.Binary) else text)

    def template(self, name: str, x: Sql, **more: str) -> Sql:
        return exp.var(self.templates.get(name, "{x}").format(x=self.write(x, pretty=False), **more))

    def field(self, record: Sql, path: list[str]) -> Sql:
        """Of a record, a map or JSON text, as text. The names must need no escaping."""
        paths = {
            "quoted": "".join(f'."{name}"' for name in path),
            "bracketed": "".join(f"['{name}']" for name in path),
            "listed": ", ".join(f"'{name}'" for name in path),
        }
        return self.template("field", record, **paths, bare=paths["quoted"][1:])

    def row(self, table: str) -> Sql:
        return self.template("row", exp.var(table))

    def column_or_field(self, row: Sql, name: str) -> Sql:
        """Through the row as JSON, where a name that the table lacks is null and no error."""
        own, *path = name.split(".")
        return sql("COALESCE(x, y)", x=self.field(row, [name]), y=self.field(self.field(row, [own]), path))

    def replaced(self, text: Sql, pattern: str) -> Sql:
        """Without any match of the pattern."""
        every = [literal("g")] if self.name in ("duckdb", "postgres") else []
        return exp.Anonymous(
            this="REGEXP_REPLACE", expressions=[text.copy(), literal(pattern), literal(""), *every]
        )

    def among(self, value: Sql, constants: Iterable[float | str]) -> Sql:
        """The list is one node, or a long one would be copied constant by constant at every step."""
        nodes = exp.Tuple(expressions=list(map(literal, constants)))
        return exp.In(
            this=exp.paren(value) if isinstance(value, exp.Binary) else value.copy(),
            field=exp.var(self.write(nodes, pretty=False)),
        )

    def write(self, query: Sql, pretty: bool = True) -> str:
        query = query.copy()
        special = list(query.find_all(exp.Ordered, exp.CTE, exp.Nullif))
        # No key of a sort is ever null, so the dialect's own place for nulls will do.
        small = sqlglot.Dialect.get_or_raise(self.name).NULL_ORDERING
        for key in (each for each in special if isinstance(each, exp.Ordered)):
            first = {"nulls_are_small": not key.args.get("desc"), "nulls_are_large": key.args.get("desc")}
            key.set("nulls_first", bool(first.get(small)))
        if self.name in ("postgres", "duckdb"):
            # They would write each formula into the next. Every fourth is enough to stop the doubling.
            for step in [
                each for each in special if isinstance(each, exp.CTE) and each.alias.startswith(DERIVED)
            ][3::4]:
                step.set("materialized", True)
        if "divisor" in self.templates:
            # These would compute a divisor twice, and so double with every division within one.
            for divisor in [
                each for each in special if isinstance(each, exp.Nullif) and each.this.find(exp.Nullif)
            ][::-1]:
                divisor.replace(self.template("divisor", divisor.this))
        # Or a line break within a string would be indented.
        for written in query.find_all(exp.Var) if pretty else ():
            written.set("this", written.name.replace("\n", Generator.SENTINEL_LINE_BREAK))
        if self.name == "spark":
            query = query.transform(_safe_from_substitution, copy=False)
        return query.sql(self.name, pretty=pretty, copy=False, unsupported_level=sqlglot.ErrorLevel.RAISE)


DIALECTS = {each.name: Dialect(**vars(each)) for each in EACH}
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
        else exp.Alias(this=value.copy(), alias=column(name).this)
        for name, value in named.items()
    ]
    return exp.select(*outputs).from_(source, copy=False)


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


def matches(text: Sql, pattern: str) -> Sql:
    """The pattern is anchored at both ends, as Snowflake would anchor it anyway."""
    return exp.RegexpLike(this=text.copy(), expression=literal(pattern))


def concat(*pieces: Sql | str) -> Sql:
    nodes: list[Sql] = []
    for piece in pieces:
        if isinstance(piece, str) and nodes and nodes[-1].is_string:
            piece = nodes.pop().name + piece
        nodes.append(literal(piece) if isinstance(piece, str) else piece.copy())
    return exp.Anonymous(this="CONCAT", expressions=nodes)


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
