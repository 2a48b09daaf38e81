"""The casts of `logs/casts.py`, on a column of someone's table.

No cast is tried on a cell that could fail it, as some engines would stop there and others give null.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.logs import dates, times
from ruleagent.logs.casts import CODE, FLAGS, Cast
from ruleagent.logs.dialects import Dialect, Sql, column, literal, matches, select, sql
from ruleagent.logs.formats.cells import NUMBER_PATTERN
from ruleagent.logs.numbers import DURATION, SPELLINGS

# What an engine has said of a column's type.
Type = Literal["integer", "double", "float", "timestamp", "interval"]
_REAL_DAY = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|[0-9]{2}([02468][048]|[13579][26])-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]+)?)?"
_ISO_TIME = f"^({_REAL_DAY})([ T]{_CLOCK}(ZONE)?)?$"
# Where there is no reader of written dates, the engine's own cast must take more.
_OFFSET, _ANY_ZONE = "Z|[-+][0-9]{2}(:[0-9]{2})?", " ?(Z|UTC|[-+][0-9:]+)"
_NAMED_ZONE = "^.*:[0-9]{2}.* [A-Z]{3,5}$"
_OVER_12, _UP_TO_12 = "(1[3-9]|2[0-9]|3[01])[-/. ]", "(0?[1-9]|1[0-2])[-/. ]"
_UNIT = (
    "CASE WHEN 2 * digits > numbers THEN 'digits' "
    f"WHEN 2 * days > numbers AND small - days <= {times.FEW} * numbers THEN 'days' "
    "WHEN 2 * small >= numbers + written THEN 's' ELSE 'epoch' END"
)


def finite(number: Sql) -> Sql:
    """Engines sort NaN above every number, where a rule takes it for missing."""
    return sql("CASE WHEN ABS(x) < 1e308 THEN x END", x=number)


@dataclass(frozen=True, eq=False)
class Cells:
    """Of one column."""

    value: Sql
    # Where it is not known, the expressions take any type.
    known: Type | None
    missing: tuple[str, ...]
    # Of the log's rows, with no outputs yet.
    rows: exp.Select
    dialect: Dialect
    settings: Settings
    # It adds one-row tables for what only the whole column tells: a decimal mark, a unit, an order of dates.
    joins: list[Sql]

    def cast(self, to: Cast, unit: str | None = None) -> Sql:
        return self.dialect.on_one_line(self._cast(to, unit))

    def _cast(self, to: Cast, unit: str | None) -> Sql:
        if to == "time":
            parts = {"u": self._style[0], "n": self._is_count, "x": self.microseconds(unit)}
            return sql("CASE WHEN u <> 's' OR NOT n THEN x END", **parts)
        if to in ("cell", "text"):
            text = sql("TRIM(x)", x=self.dialect.template("text", self.value))
            filled = exp.case().when(text.isin(*map(literal, self.missing)), exp.null()).else_(text)
            return self.dialect.idiom("bytewise", filled)
        if self.known in (None, "timestamp"):
            return self._number_in_text(to)
        return sql("CAST(NULL AS DOUBLE)") if to == "flag" else self._stored_number()

    def microseconds(self, unit: str | None = None) -> Sql:
        """Small numbers count seconds, unless `unit` is another."""
        if self.known == "timestamp":
            return self.dialect.idiom("instant", self.value)
        moment = self._of_count(unit)
        if self.known is None:
            iso = self.dialect.idiom("microseconds", self.dialect.template("with zone", self.value))
            pattern = _ISO_TIME.replace("ZONE", _OFFSET if self.dialect.name in dates.ENGINES else _ANY_ZONE)
            moment = (
                exp.case()
                .when(self._is_count, moment)
                .when(matches(self._text, pattern), iso)
                .else_(self._written())
            )
        return self.dialect.on_one_line(sql("CAST(x AS BIGINT)", x=moment))

    @cached_property
    def _text(self) -> Sql:
        return sql("TRIM(CAST(x AS TEXT))", x=self.value)

    def _stored_number(self) -> Sql:
        # A float goes through text, so that a stored 0.1 equals the 0.1 in a rule.
        exact = {"float": "CAST(x AS TEXT)", "interval": "CAST(x AS DECIMAL(38, 6))"}.get(
            self.known or "", "x"
        )
        return finite(sql(f"CAST({exact} AS DOUBLE)", x=self.value))

    def _or_exactly(self, number: Sql) -> Sql:
        """Snowflake writes only ten digits of a double."""
        if self.dialect.name != "snowflake":
            return number
        return sql("COALESCE(x, y)", x=finite(self.dialect.template("double", self.value)), y=number)

    def _number_in_text(self, to: Cast) -> Sql:
        text, case = self._text, exp.case()
        if to == "numeral":
            case.when(matches(text, CODE), exp.null(), copy=False)
        if to != "flag":
            for style, group in (("comma", "."), ("point", ",")):
                bare = self.dialect.replaced(text, f"[{group} '\xa0\u202f]")
                fits = exp.and_(self._decimal.eq(style), matches(text, SPELLINGS[style]))
                case.when(fits, sql("CAST(REPLACE(x, ',', '.') AS DOUBLE)", x=bare), copy=False)
            case.when(matches(text, NUMBER_PATTERN), sql("CAST(x AS DOUBLE)", x=text), copy=False)
            duration = self.dialect.template("duration", text)
            seconds = sql("CAST(x AS DOUBLE)", x=self.dialect.template("seconds", duration))
            case.when(matches(duration, DURATION), seconds, copy=False)
        words = ({} if to == "flag" else {"true": 1, "false": 0}) | ({} if to == "numeral" else FLAGS)
        for truth in (1, 0):
            spelled = (literal(word) for word, each in words.items() if each == truth)
            case.when(sql("LOWER(x)", x=text).isin(*spelled), literal(truth), copy=False)
        return case if to == "flag" else self._or_exactly(case)

    @cached_property
    def _decimal(self) -> Sql:
        """The mark that a column of text shows, or else the one that was set. Null for other types."""
        point, comma = (matches(column("ra_text"), SPELLINGS[style]) for style in ("point", "comma"))
        style = sql(
            "CASE WHEN COUNT(*) = 0 OR (commas > 0 AND points > 0) THEN NULL "
            "WHEN commas > 0 THEN 'comma' WHEN points > 0 THEN 'point' ELSE given END",
            commas=_count(sql("x AND NOT y", x=comma, y=point)),
            points=_count(sql("x AND NOT y", x=point, y=comma)),
            given=literal(self.settings.decimal or ""),
        )
        return self._of_column(
            {"decimal": style}, {"ra_text": self._text}, self.dialect.template("is text", self.value)
        )[0]

    @property
    def _is_count(self) -> Sql:
        """Whether a time is a number."""
        return exp.true() if self.known else matches(self._text, NUMBER_PATTERN.replace("[.]", "[.,]"))

    @property
    def _count(self) -> Sql:
        """Only where `_is_count` holds."""
        if self.known is not None:
            return self._stored_number()
        return self._or_exactly(sql("CAST(REPLACE(CAST(x AS TEXT), ',', '.') AS DOUBLE)", x=self.value))

    @cached_property
    def _style(self) -> list[Sql]:
        """Of a column of times: what its numbers count, and the order of day and month."""
        if self.known == "timestamp":
            return [literal("epoch"), literal("")]
        x, text = column("ra_number"), column("ra_text")
        forms = {
            "written": sql("x IS NULL AND y", x=x, y=exp.not_(text.isin(*map(literal, self.missing)))),
            "numbers": sql("x <> 0", x=x),
            "digits": _are_digits(x),
            "days": _are_days(x),
            "small": sql(f"x <> 0 AND ABS(x) < {times.LEAST_EPOCH:.0f}", x=x),
        }
        order = sql(
            "CASE WHEN day_first > month_first THEN 'dmy' "
            "WHEN day_first < month_first THEN 'mdy' ELSE '' END",
            day_first=_count(matches(text, f"^{_OVER_12}{_UP_TO_12}[0-9]{{4}}.*$")),
            month_first=_count(matches(text, f"^{_UP_TO_12}{_OVER_12}[0-9]{{4}}.*$")),
        )
        unit = sql(_UNIT, **{name: _count(each) for name, each in forms.items()})
        number = exp.case().when(self._is_count, self._count)
        return self._of_column({"unit": unit, "order": order}, {"ra_number": number, "ra_text": self._text})

    def _of_column(
        self, aggregates: dict[str, Sql], cells: dict[str, Sql], where: Sql | None = None
    ) -> list[Sql]:
        named = {f"ra_{name}_{len(self.joins) + 1}": value for name, value in aggregates.items()}
        rows = self.rows.select(*select(cells, "rows").selects).where(where).subquery("ra_cells")
        query = select({name: self.dialect.on_one_line(each) for name, each in named.items()}, rows)
        self.joins.append(query.subquery(f"ra_column_{len(self.joins) + 1}"))
        return list(map(column, named))

    def _written(self) -> Sql:
        """Null for what is no time, and an error for what `apply` would refuse as ambiguous."""
        text, dialect = self._text, self.dialect

        def refusal(why: str) -> Sql:
            return dialect.idiom(
                "fail", exp.Anonymous(this="CONCAT", expressions=[literal(why), text.copy()])
            )

        case = exp.case().when(matches(text, "^0+[-/.]0+[-/.].*$"), exp.null())
        if dialect.name not in dates.ENGINES:
            return case.when(
                matches(text, "^.*[0-9].*$"), refusal("Give the column a type, as this is no ISO date: ")
            )
        order = literal(self.settings.date_order) if self.settings.date_order else self._style[1]
        case.when(
            matches(text, dates.DOUBTFUL), refusal("Pass --date-order, or correct the date "), copy=False
        )
        case.when(
            matches(text, _NAMED_ZONE),
            refusal("The name of a zone is ambiguous. Write an offset in "),
            copy=False,
        )
        read = exp.var(dates.in_sql(dialect.write(text), dialect.write(order), dialect.name))
        return sql("COALESCE(x, y)", x=read, y=case)

    def _of_count(self, given: str | None) -> Sql:
        number = self._count

        def scaled(scale: float) -> Sql:
            return sql("ROUND(x * y)", x=number, y=literal(scale))

        if given:
            return scaled(times.MICROSECONDS_IN[given])
        unit = self._style[0]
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


def _count(condition: Sql) -> Sql:
    return sql("SUM(CASE WHEN x THEN 1 ELSE 0 END)", x=condition)


def _are_days(number: Sql) -> Sql:
    return sql("x BETWEEN {} AND {}".format(*times.SPREADSHEET_DAYS), x=number)


def _are_digits(number: Sql) -> Sql:
    written = matches(sql("CAST(CAST(x AS BIGINT) AS TEXT)", x=number), times.DATE_IN_DIGITS)
    return sql("CASE WHEN x BETWEEN 19e6 AND 21e12 THEN y ELSE FALSE END", x=number, y=written)
