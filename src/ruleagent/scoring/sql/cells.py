"""The casts of `logs/casts.py` as SQL, for a column of a table in the user's engine.

No cast is tried on a cell that could fail it, as some engines would stop there and others give null.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.logs import times
from ruleagent.logs.casts import CODE, FLAGS, Cast
from ruleagent.logs.dialects import Dialect, Sql, column, concat, literal, matches, select, sql
from ruleagent.logs.formats.cells import NUMBER_PATTERN
from ruleagent.logs.numbers import DURATION, SPELLINGS

_Columns = dict[str, Sql]
# What an engine has said of a column's type.
Type = Literal["integer", "double", "float", "timestamp", "interval", "text"]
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
    f"WHEN 2 * days > numbers AND small - days <= {times.MAX_BAD_SHARE} * numbers THEN 'days' "
    "WHEN 2 * small >= numbers + written THEN 's' ELSE 'epoch' END"
)


def finite(number: Sql) -> Sql:
    """SQL for the number, or null for NaN and infinity. Engines sort NaN above every number."""
    return sql("CASE WHEN ABS(x) < 1e308 THEN x END", x=number)


@dataclass(frozen=True, eq=False)
class ColumnCasts:
    """Writes SQL that reads one column as text, a number, a flag or a time, whatever its stored type."""

    value: Sql
    # Where it is not known, the expressions take any type, and are several times longer.
    known: Type | None
    missing: tuple[str, ...]
    # Of the log's rows, with no outputs yet.
    rows: exp.Select
    dialect: Dialect
    settings: Settings
    # It adds one-row tables for what only the whole column tells: a decimal mark, a unit, an order of dates.
    statistics: list[Sql]

    def cast(self, to: Cast, unit: str | None = None) -> Sql:
        """SQL for the column as the given type, null where a cell has no such value. `unit` is of times."""
        if to == "time":
            parts = {"u": self._time_format[0], "n": self._is_number, "x": self.microseconds(unit)}
            value = sql("CASE WHEN u <> 's' OR NOT n THEN x END", **parts)
        elif to in ("cell", "text"):
            is_plain = self.known not in (None, "double", "float")
            text = self._text if is_plain else sql("TRIM(x)", x=self._any_as_text)
            filled = exp.case().when(self.dialect.is_in(text, self.missing), exp.null()).else_(text)
            value = self.dialect.idiom("bytewise", filled)
        elif self._is_parsed or self.known == "timestamp":
            value = self._parse_number(to)
        else:
            value = sql("CAST(NULL AS DOUBLE)") if to == "flag" else self._number
        return self.dialect.on_one_line(value)

    def as_id(self, name: str) -> Sql:
        """SQL for the column as text IDs. It stops the query at a list, which would pass for one ID."""
        if self.known is not None:
            return self.cast("text")
        problem = f"Unnest {name} first, as it holds lists such as "
        refusal = self.dialect.idiom("fail", concat(problem, self._any_as_text))
        is_list = self.dialect.template("is list", self.value)
        value = sql("CASE WHEN x THEN CAST(y AS TEXT) ELSE z END", x=is_list, y=refusal, z=self.cast("text"))
        return self.dialect.on_one_line(value)

    def microseconds(self, unit: str | None = None) -> Sql:
        """SQL for the column as microseconds since 1970. Small numbers count seconds, or else `unit`."""
        if self.known == "timestamp":
            return self.dialect.idiom("instant", self.value)
        moment = self._number_as_time(unit)
        if self._is_parsed:
            zoned = self.value if self.known else self.dialect.template("with zone", self.value)
            iso = self.dialect.idiom("microseconds", zoned)
            pattern = _ISO_TIME.replace("ZONE", _OFFSET if self.dialect.name in times.ENGINES else _ANY_ZONE)
            case = exp.case().when(self._is_number, moment)
            case.when(matches(self._text, pattern), iso, copy=False)
            moment = case.else_(self._parse_date(), copy=False)
        return self.dialect.on_one_line(sql("CAST(x AS BIGINT)", x=moment))

    @property
    def _is_parsed(self) -> bool:
        """Whether numbers and times must be parsed from the cells' text."""
        return self.known in (None, "text")

    @cached_property
    def _any_as_text(self) -> Sql:
        """SQL for the cell as a run writes it in text: a whole double without `.0`, and a list as JSON."""
        return self.dialect.template("text", self.value)

    @cached_property
    def _text(self) -> Sql:
        """SQL for the cell as trimmed text."""
        return self.dialect.on_one_line(sql("TRIM(CAST(x AS TEXT))", x=self.value))

    @cached_property
    def _is_number(self) -> Sql:
        """SQL for whether a cell of a time column is a number."""
        return matches(self._text, NUMBER_PATTERN.replace("[.]", "[.,]")) if self._is_parsed else exp.true()

    @cached_property
    def _number(self) -> Sql:
        """SQL for the cell as a double. It is safe only where `_is_number` holds."""
        if self._is_parsed:
            parsed = sql("CAST(REPLACE(CAST(x AS TEXT), ',', '.') AS DOUBLE)", x=self.value)
            return self._prefer_stored_double(parsed)
        # A float goes through text, so that a stored 0.1 equals the 0.1 in a rule.
        exact = {"float": "CAST(x AS TEXT)", "interval": "CAST(x AS DECIMAL(38, 6))"}
        number = sql(f"CAST({exact.get(str(self.known), 'x')} AS DOUBLE)", x=self.value)
        return finite(number) if self.known in ("double", "float") else number

    def _prefer_stored_double(self, number: Sql) -> Sql:
        """SQL for a number read from text, but on Snowflake a stored double, whose text has ten digits."""
        if self.dialect.name != "snowflake":
            return number
        return sql("COALESCE(x, y)", x=finite(self.dialect.template("double", self.value)), y=number)

    def _parse_number(self, to: Cast) -> Sql:
        """SQL that reads the cell's text as a number, a duration in seconds, or a word for true or false."""
        text, case = self._text, exp.case()
        if to == "numeral":
            case.when(matches(text, CODE), exp.null(), copy=False)
        if to != "flag":
            for style, group in (("comma", "."), ("point", ",")):
                bare = self.dialect.remove_matches(text, f"[{group} '\xa0\u202f]")
                fits = exp.and_(self._decimal_mark.eq(style), matches(text, SPELLINGS[style]))
                case.when(fits, sql("CAST(REPLACE(x, ',', '.') AS DOUBLE)", x=bare), copy=False)
            case.when(matches(text, NUMBER_PATTERN), sql("CAST(x AS DOUBLE)", x=text), copy=False)
            duration = self.dialect.template("duration", text)
            seconds = sql("CAST(x AS DOUBLE)", x=self.dialect.template("seconds", duration))
            case.when(matches(duration, DURATION), seconds, copy=False)
        words = ({} if to == "flag" else {"true": 1, "false": 0}) | ({} if to == "numeral" else FLAGS)
        for truth in (1, 0):
            spelled = (literal(word) for word, meaning in words.items() if meaning == truth)
            case.when(sql("LOWER(x)", x=text).isin(*spelled), literal(truth), copy=False)
        return case if to == "flag" else self._prefer_stored_double(case)

    @cached_property
    def _decimal_mark(self) -> Sql:
        """SQL for the decimal mark that a column of text shows, or else the set one. Null for other types."""
        point, comma = (matches(column("ra_text"), SPELLINGS[style]) for style in ("point", "comma"))
        style = sql(
            "CASE WHEN COUNT(*) = 0 OR (commas > 0 AND points > 0) THEN NULL "
            "WHEN commas > 0 THEN 'comma' WHEN points > 0 THEN 'point' ELSE given END",
            commas=_count_where(sql("x AND NOT y", x=comma, y=point)),
            points=_count_where(sql("x AND NOT y", x=point, y=comma)),
            given=literal(self.settings.decimal or ""),
        )
        is_text = self.dialect.template("is text", self.value)
        return self._add_statistics({"decimal": style}, {"ra_text": self._text}, is_text)[0]

    @cached_property
    def _time_format(self) -> list[Sql]:
        """SQL for two facts on a column of times: the unit of its numbers, and the order of day and month."""
        if self.known == "timestamp":
            return [literal("epoch"), literal("")]
        x, text = column("ra_number"), column("ra_text")
        forms = {
            "written": sql("x IS NULL AND y", x=x, y=exp.not_(text.isin(*map(literal, self.missing)))),
            "numbers": sql("x <> 0", x=x),
            "digits": _is_date_in_digits(x),
            "days": _is_spreadsheet_day(x),
            "small": sql(f"x <> 0 AND ABS(x) < {times.LEAST_EPOCH:.0f}", x=x),
        }
        order = sql(
            "CASE WHEN day_first > month_first THEN 'dmy' "
            "WHEN day_first < month_first THEN 'mdy' ELSE '' END",
            day_first=_count_where(matches(text, f"^{_OVER_12}{_UP_TO_12}[0-9]{{4}}.*$")),
            month_first=_count_where(matches(text, f"^{_UP_TO_12}{_OVER_12}[0-9]{{4}}.*$")),
        )
        unit = sql(_UNIT, **{name: _count_where(test) for name, test in forms.items()})
        number = exp.case().when(self._is_number, self._number)
        cells = {"ra_number": number, "ra_text": self._text}
        return self._add_statistics({"unit": unit, "order": order}, cells)

    def _add_statistics(self, aggregates: _Columns, cells: _Columns, where: Sql | None = None) -> list[Sql]:
        """Adds a one-row table of `aggregates` over the `cells` of all rows, and returns its columns."""
        named = {f"ra_{name}_{len(self.statistics) + 1}": value for name, value in aggregates.items()}
        rows = self.rows.select(*select(cells, "rows").selects).where(where).subquery("ra_cells")
        query = select({name: self.dialect.on_one_line(value) for name, value in named.items()}, rows)
        self.statistics.append(query.subquery(f"ra_column_{len(self.statistics) + 1}"))
        return list(map(column, named))

    def _parse_date(self) -> Sql:
        """SQL that reads a written date: null for what is none, and an error where `apply` refuses it."""
        text, dialect = self._text, self.dialect

        def refuse(pattern: str, why: str) -> None:
            case.when(matches(text, pattern), dialect.idiom("fail", concat(why, text)), copy=False)

        case = exp.case().when(matches(text, "^0+[-/.]0+[-/.].*$"), exp.null())
        if dialect.name not in times.ENGINES:
            refuse("^.*[0-9].*$", "Give the column a type, as this is no ISO date: ")
            return case
        order = literal(self.settings.date_order) if self.settings.date_order else self._time_format[1]
        refuse(times.AMBIGUOUS_DATE, "Pass --date-order, or correct the date ")
        refuse(_NAMED_ZONE, "The name of a zone is ambiguous. Write an offset in ")
        read = exp.var(times.date_parser_sql(dialect.write(text), dialect.write(order), dialect.name))
        return sql("COALESCE(x, y)", x=read, y=case)

    def _number_as_time(self, given: str | None) -> Sql:
        """SQL that reads a number as microseconds: in the `given` unit, or in the one that it looks like."""
        number = self.dialect.on_one_line(self._number)

        def scaled(scale: float) -> Sql:
            return sql("ROUND(x * y)", x=number, y=literal(scale))

        if given:
            return scaled(times.MICROSECONDS_IN[given])
        unit = self._time_format[0]
        padded = sql("RPAD(CAST(CAST(x AS BIGINT) AS TEXT), 14, '0')", x=number)
        digits, is_date = self.dialect.idiom("from digits", padded), _is_date_in_digits(number)
        dated = sql("(u = 'digits' OR x NOT BETWEEN 1e9 AND 1e10) AND y", u=unit, x=number, y=is_date)
        day = sql(f"ROUND((x - {times.SPREADSHEET_DAYS[0]}) * 864e5) * 1000", x=number)
        case = exp.case().when(sql("u = 's'", u=unit), scaled(times.MICROSECONDS_IN["s"]))
        case.when(dated, self.dialect.idiom("microseconds", digits), copy=False)
        case.when(sql("u = 'days' AND y", u=unit, y=_is_spreadsheet_day(number)), day, copy=False)
        for bound, scale in {times.LEAST_EPOCH: None, **times.EPOCH_BOUNDS}.items():
            below = sql(f"ABS(x) < {bound:.0e}".replace("+", ""), x=number)
            case.when(below, exp.null() if scale is None else scaled(scale), copy=False)
        return case


def _count_where(condition: Sql) -> Sql:
    return sql("SUM(CASE WHEN x THEN 1 ELSE 0 END)", x=condition)


def _is_spreadsheet_day(number: Sql) -> Sql:
    return sql("x BETWEEN {} AND {}".format(*times.SPREADSHEET_DAYS), x=number)


def _is_date_in_digits(number: Sql) -> Sql:
    """SQL for whether a number spells a date, such as 20240131."""
    written = matches(sql("CAST(CAST(x AS BIGINT) AS TEXT)", x=number), times.DATE_IN_DIGITS)
    return sql("CASE WHEN x BETWEEN 19e6 AND 21e12 THEN y ELSE FALSE END", x=number, y=written)
