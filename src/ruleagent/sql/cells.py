"""A cell of someone's table as a number or as a time, read as `apply` reads it."""

from dataclasses import dataclass, field
from typing import Literal

from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.data import dates, times
from ruleagent.data.numbers import NOT_NUMBERS, SPELLINGS
from ruleagent.io.cells import MISSING_SPELLINGS
from ruleagent.io.dialects import DUCKDB, Dialect, Sql, column, literal, select, sql

# What an engine has said of a column's type.
Type = Literal["integer", "double", "float", "timestamp", "interval"]
_NUMBER = "^[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?$"
_ISO_TIME = (
    "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])([ T][0-9][0-9]:[0-9:.]+ ?(Z|UTC|[-+][0-9:]+)?)?$"
)
_UNIT = (
    "CASE WHEN 2 * digits > numbers THEN 'digits' "
    f"WHEN 2 * days > numbers AND small - days <= {times.FEW} * numbers THEN 'days' "
    "WHEN 2 * small >= numbers + written THEN 's' ELSE 'epoch' END"
)


def finite(number: Sql) -> Sql:
    """Engines sort NaN above every number, where a rule takes it for missing."""
    return sql("CASE WHEN ABS(x) < 1e308 THEN x END", x=number)


def text_of(value: Sql, missing: tuple[str, ...] = MISSING_SPELLINGS) -> Sql:
    text = sql("TRIM(CAST(x AS TEXT))", x=value)
    return exp.case().when(text.isin(*map(literal, missing)), exp.null()).else_(text)


@dataclass(frozen=True)
class Cells:
    # Of the log's rows, with no outputs yet.
    rows: exp.Select
    dialect: Dialect
    settings: Settings
    # One-row tables that the expressions read: what the numbers of each column of times count.
    joins: list[Sql] = field(default_factory=list)

    def number(self, value: Sql, known: Type | None, may_be_boolean: bool) -> Sql:
        # Snowflake writes too few digits of a double.
        if known is None and (may_be_boolean or self.dialect.name != "snowflake"):
            text = self._with_point(value)
            case = exp.case().when(text.isin(*map(literal, NOT_NUMBERS)), exp.null())
            case.when(sql("LOWER(x) = 'true'", x=text), "1", copy=False).when(
                sql("LOWER(x) = 'false'", x=text), "0", copy=False
            )
            seconds = sql("CAST(x AS DOUBLE)", x=self.dialect.idiom("seconds", text))
            case.when(sql("x LIKE '%:%' OR x LIKE '% day%'", x=text), seconds, copy=False)
            return case.else_(sql("CAST(x AS DOUBLE)", x=text), copy=False)
        # A float goes through text, so that a stored 0.1 equals the 0.1 in a rule.
        exact = {"float": "CAST(x AS TEXT)", "interval": "CAST(x AS DECIMAL(38, 6))"}.get(known or "", "x")
        return finite(sql(f"CAST({exact} AS DOUBLE)", x=value))

    def microseconds(self, value: Sql, known: Type | None, surely: bool) -> Sql:
        """`surely` is for the time column. Only DuckDB has the reader's own expression for written dates."""
        if known == "timestamp":
            return self.dialect.idiom("instant", value)
        if known is not None:
            number = self.number(value, known, False)
            return sql(
                "CAST(x AS BIGINT)", x=self._of_number(number, self._unit(number, exp.false(), surely))
            )
        text = self._with_point(value)
        number, numeric = sql("CAST(x AS DOUBLE)", x=text), _matches(text, _NUMBER)
        unit = self._unit(
            exp.case().when(numeric, number), sql("x <> '' AND NOT y", x=text, y=numeric), surely
        )
        case = exp.case().when(numeric, self._of_number(number, unit), copy=False)
        iso: Sql = exp.case().when(_matches(text, _ISO_TIME), self.dialect.idiom("microseconds", value))
        if self.dialect is DUCKDB:
            iso = sql("COALESCE(x, y)", x=iso, y=self._written(value))
        elif surely:
            # The cast fails, and names the cell.
            iso = sql(
                "CASE WHEN x LIKE '____-%' THEN y ELSE CAST(x AS BIGINT) END",
                x=text_of(value),
                y=self.dialect.idiom("microseconds", value),
            )
        return sql("CAST(x AS BIGINT)", x=case.else_(iso, copy=False))

    def _with_point(self, value: Sql) -> Sql:
        text, style = sql("TRIM(CAST(x AS TEXT))", x=value), self.settings.decimal
        if style is None or self.dialect is not DUCKDB:
            return text
        cell, mark = DUCKDB.write(text), "," if style == "comma" else "."
        written = f"REGEXP_MATCHES({cell}, {DUCKDB.write(literal(SPELLINGS[style]))})"
        bare = f"REPLACE(REGEXP_REPLACE({cell}, '[^0-9eE{mark}+-]', '', 'g'), ',', '.')"
        return exp.var(f"IF(TYPEOF({DUCKDB.write(value)}) = 'VARCHAR' AND {written}, {bare}, {cell})")

    def _written(self, value: Sql) -> Sql:
        """Null for what is no time, and an error for what `apply` would refuse as ambiguous."""
        cell, order = DUCKDB.write(sql("TRIM(CAST(x AS TEXT))", x=value)), self.settings.date_order
        doubtful, read = f"REGEXP_MATCHES({cell}, '{dates.DOUBTFUL}')", dates.in_duckdb(cell, order or "dmy")
        read = read if order else f"IF({doubtful}, NULL, {read})"
        return exp.var(
            f"COALESCE({read}, CASE WHEN {doubtful} "
            f"THEN ERROR('Cannot tell the order of the date ' || {cell} || '. Export with --date-order.') "
            f"WHEN REGEXP_MATCHES({cell}, ':[0-9]{{2}}.* [A-Z]{{3,5}}$') "
            f"THEN ERROR('The zone in ' || {cell} || ' has no offset, and its name is ambiguous.') END)"
        )

    def _unit(self, number: Sql, written: Sql, of_time_column: bool) -> Sql | str:
        if self.settings.time_unit and of_time_column:
            return self.settings.time_unit
        name, x = f"ra_unit_{len(self.joins) + 1}", column("ra_number")
        forms = {
            "written": column("ra_written"),
            "numbers": sql("x <> 0", x=x),
            "digits": _are_digits(x),
            "days": _are_days(x),
            "small": sql(f"x <> 0 AND ABS(x) < {times.LEAST_EPOCH:.0f}", x=x),
        }
        counts = {key: sql("SUM(CASE WHEN x THEN 1 ELSE 0 END)", x=each) for key, each in forms.items()}
        outputs = (exp.alias_(number, "ra_number"), exp.alias_(written, "ra_written"))
        cells = self.rows.select(*outputs).subquery("ra_cells")
        self.joins.append(select({name: sql(_UNIT, **counts)}, cells).subquery(f"{name}_of_log"))
        return column(name)

    def _of_number(self, number: Sql, unit: Sql | str) -> Sql:
        def scaled(scale: float) -> Sql:
            return sql("ROUND(x * y)", x=number, y=literal(scale))

        if isinstance(unit, str):
            return scaled(times.MICROSECONDS_IN[unit])
        digits = self.dialect.idiom(
            "from digits", sql("RPAD(CAST(CAST(x AS BIGINT) AS TEXT), 14, '0')", x=number)
        )
        dated = sql(
            "(u = 'digits' OR x NOT BETWEEN 1e9 AND 1e10) AND y", u=unit, x=number, y=_are_digits(number)
        )
        day = sql(f"ROUND((x - {times.SPREADSHEET_DAYS[0]}) * 864e5) * 1000", x=number)
        case = exp.case().when(sql("u = 's'", u=unit), scaled(times.MICROSECONDS_IN["s"]))
        case.when(dated, self.dialect.idiom("microseconds", digits), copy=False)
        case.when(sql("u = 'days' AND y", u=unit, y=_are_days(number)), day, copy=False)
        for bound, scale in {times.LEAST_EPOCH: None, **times.EPOCH_BOUNDS}.items():
            below = sql(f"ABS(x) < {bound:.0e}".replace("+", ""), x=number)
            case.when(below, exp.null() if scale is None else scaled(scale), copy=False)
        return case


def _matches(text: Sql, pattern: str) -> Sql:
    return exp.RegexpLike(this=text.copy(), expression=literal(pattern))


def _are_days(number: Sql) -> Sql:
    return sql("x BETWEEN {} AND {}".format(*times.SPREADSHEET_DAYS), x=number)


def _are_digits(number: Sql) -> Sql:
    written = _matches(sql("CAST(CAST(x AS BIGINT) AS TEXT)", x=number), times.DATE_IN_DIGITS)
    return sql("CASE WHEN x BETWEEN 19e6 AND 21e12 THEN y ELSE FALSE END", x=number, y=written)
