"""Times written for people: `14/11/2023 22:13`, `Nov 14, 2023 10:13 PM`. One SQL expression reads them."""

import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.settings import DateOrder

Orders = tuple[DateOrder, ...]
ANY_ORDER: Orders = ("dmy", "mdy", "ymd")
ORDER_NAMES = {"dmy": "day/month/year", "mdy": "month/day/year", "ymd": "year/month/day"}
# A date whose parts could be in more than one order.
AMBIGUOUS_DATE = r"^(?:[A-Za-z]{2,9}\.?,? )?(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)(?:\D.*)?$"
# What a date gains in a column of timestamps.
MIDNIGHT = "[ T]00:00:00.*$"
YEAR_FIRST = re.compile(r"[0-9]{4}([-/])[0-9][0-9]?\1[0-9][0-9]?([ T][0-9][0-9]?:.*)?")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_GAP, _NTH = "[-/., 年月]", "(?:st|nd|rd|th)?"
# Weekdays go, a year that trails the clock moves up, a run of digits is parted, and a month gains a day.
_REWRITES = {
    "[\\s\xa0\u202f]+": " ",
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +": "",
    r"^([a-z]{3} +\d\d?) (\d\d:.*) (\d{4})$": r"\1 \3 \2",
    r"^(\d{4})(\d\d)(\d\d)t?": r"\1-\2-\3 ",
    r"^(\d{4}-\d\d)$": r"\1-01",
    r"^([a-z]{3,9}[-,. ]+\d{4})$": r"1 \1",
}
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
# A year in two digits is in the 1900s from this one on, as in POSIX.
_FIRST_OF_1900S = 69
# Its groups are the parts of the date, then those of the time of day, and then the zone's offset.
_DATE_PATTERN = (
    rf"^(\d{{4}}|\d\d?|[a-z]{{3,9}}){_NTH}(?:{_GAP}+(\d\d?){_NTH}{_GAP}+|{_GAP}*([a-z]{{3,9}}){_GAP}*)(\d{{4}}|\d\d?)[.日]?"
    r"(?:(?:[ t:,_]+| at )(\d\d?)(?:[:.]?(\d\d)(?:[:.]?(\d\d)(?:[.,:](\d+))?)?)? *(?:([ap])\.?m\.?)?)?"
    r" *(?:z|utc|gmt)? *(?:([+-])(\d\d?):?(\d\d)?(?: *[(\[a-z].*| [+-]\d+)?)?$"
)
_GROUPS = re.compile(_DATE_PATTERN).groups
# Each engine's SQL to bind a value to a name, to match a pattern's groups, and to pick one group.
_BIND = {
    "duckdb": "LIST_TRANSFORM([{value}], LAMBDA {name}: {body})[1]",
    "spark": "TRANSFORM(ARRAY({value}), {name} -> {body})[0]",
    "postgres": "(SELECT {body} FROM (SELECT {value} AS {name} OFFSET 0) AS {name}_once)",
}
_MATCH = {
    "duckdb": f"REGEXP_EXTRACT({{text}}, {{pattern}}, {[f'g{n}' for n in range(_GROUPS)]})",
    "spark": "SPLIT(REGEXP_REPLACE({text}, CONCAT({pattern}, '|(?s)^.*$'), '"
    + "|".join(f"${n + 1}" for n in range(_GROUPS))
    + "'), '[|]')",
    "postgres": "REGEXP_MATCH({text}, {pattern})",
}
_GROUP = {"duckdb": "ra_.g{place}", "spark": "ra_[{place}]", "postgres": "COALESCE(ra_[{number}], '')"}
ENGINES = tuple(_BIND)
# The times of day that the fast path knows, after a space and in ISO 8601.
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M:%S %p")
_ISO_CLOCKS = ("T%H:%M:%S", "T%H:%M:%SZ", "T%H:%M:%S.%fZ")
# Two-digit years are taken to come first only if every other order makes the log so many times longer.
_FAR_LONGER = 20
# DuckDB's bound on memory, beyond which it spills to disk.
_MEMORY_BYTES_PER_THREAD = 500_000_000


def date_parser_sql(text: str, order: str, engine: str) -> str:
    """SQL that parses a written date to microseconds since 1970, or null. One with no zone is in UTC.

    `text` and `order` are SQL too. The result is text, as sqlglot has no one form for a local name.
    """

    def sql_string(value: str) -> str:
        return "'" + (value.replace("\\", "\\\\") if engine == "spark" else value) + "'"

    def bind(name: str, value: str, body: str) -> str:
        return _BIND[engine].format(name=name, value=value, body=body)

    def regex_replace(text: str, pattern: str, replacement: str) -> str:
        if engine == "spark":
            return f"REGEXP_REPLACE({text}, {sql_string(pattern)}, '{replacement.replace(chr(92), '$')}')"
        return f"REGEXP_REPLACE({text}, '{pattern}', '{replacement}', 'g')"

    def as_int(part: str) -> str:
        return f"CAST('0' || {part} AS BIGINT)"

    text = f"LOWER({text})"
    for pattern, replacement in _REWRITES.items():
        text = regex_replace(text, pattern, replacement)
    first, second, name, third, hours, minutes, seconds, fraction, half, sign, *zone = (
        _GROUP[engine].format(place=place, number=place + 1) for place in range(_GROUPS)
    )
    # As year, month and day. A month in words leaves only the place of the year in doubt.
    word = f"CASE WHEN {first} < 'a' THEN {name} ELSE {first} END"
    month = f"(POSITION(' ' || LEFT({word}, 3) IN ' {_MONTHS}') + 3) / 4.0"
    dates = {
        f"{first} >= 'a'": (third, month, second),
        f"LENGTH({first}) = 4 OR ({order} = 'ymd' AND LENGTH({third}) < 4)": (first, None, third),
        f"{name} <> '' OR {order} = 'dmy'": (third, None, first),
        f"{order} = 'mdy'": (third, as_int(first), second),
    }
    in_the_middle = f"CASE WHEN {name} = '' THEN {as_int(second)} ELSE {month} END"
    branches = (
        " ".join(f"WHEN {when} THEN {parts[n] or in_the_middle}" for when, parts in dates.items())
        for n in range(3)
    )
    year, month, day = (f"CASE {whens} END" for whens in branches)
    digits = as_int("ra_y")
    century = f"CASE WHEN LENGTH(ra_y) = 4 THEN 0 WHEN {digits} < {_FIRST_OF_1900S} THEN 2000 ELSE 1900 END"
    year = bind("ra_y", year, f"CAST({digits} + {century} AS INT)")
    date = f"MAKE_DATE(ra_year, CAST(ra_month AS INT), 1) + CAST({as_int(day)} - 1 AS INT)"
    date = f"CASE WHEN ra_year >= 1000 AND ra_month BETWEEN 1 AND 12 THEN {date} END"
    hours = as_int(hours)
    hours = f"CASE {half} WHEN '' THEN {hours} WHEN 'p' THEN {hours} % 12 + 12 ELSE {hours} % 12 END"
    offset = f"CASE {sign} WHEN '-' THEN -1 ELSE 1 END * (60 * {as_int(zone[0])} + {as_int(zone[1])})"
    days = "CAST(ra_day - DATE '1970-01-01' AS BIGINT)"
    in_minutes = f"{days} * 1440 + ({hours}) * 60 + {as_int(minutes)} - {offset}"
    moment = f"(({in_minutes}) * 60 + {as_int(seconds)}) * 1000000 + CAST(RPAD({fraction}, 6, '0') AS BIGINT)"
    real = f"EXTRACT(MONTH FROM ra_day) = ra_month AND {hours} <= 24"
    real += f" AND {as_int(minutes)} < 60 AND {as_int(seconds)} < 60"
    result = bind("ra_day", date, f"CASE WHEN {real} THEN {moment} END")
    parts = _MATCH[engine].format(text=text, pattern=sql_string(_DATE_PATTERN))
    return bind("ra_", parts, bind("ra_year", year, bind("ra_month", month, result)))


def parse_dates(texts: pa.Array, order: DateOrder) -> pa.Array:
    """Parses written dates to microseconds since 1970. Null for a text that is no date in this order."""
    # It is slow to load, and epoch times do without.
    from ruleagent.logs.database import database

    value = date_parser_sql("text", f"'{order}'", "duckdb")
    if usual := _strptime_format(str(texts[0]), order):
        # The same result for the cells that are written like the first, in a tenth of the time.
        quick = f"TRY_STRPTIME(text, '{usual}')"
        value = f"COALESCE(IF(YEAR({quick}) >= 1000 AND text < ':', EPOCH_US({quick}), NULL), {value})"
    with database(pa.cpu_count(), _MEMORY_BYTES_PER_THREAD) as engine:
        rows = engine.from_arrow(pa.Table.from_batches(pa.table({"text": texts}).to_batches(100_000)))
        return rows.select(value).to_arrow_table()[0].combine_chunks()


def _strptime_format(text: str, order: DateOrder) -> str | None:
    """The `strptime` format of a date, if it is one of the common ones."""
    for parts, gap, clock in product((order, order.replace("y", "Y"), "Ymd"), "-/.", _CLOCKS + _ISO_CLOCKS):
        with suppress(ValueError):
            datetime.strptime(text, written := gap.join(f"%{letter}" for letter in parts) + clock)
            return written
    return None


@lru_cache(maxsize=4096)
def iso_microseconds(text: str) -> int | None:
    """Parses a date with its year first to microseconds since 1970. None for any other: it is ambiguous."""
    if not YEAR_FIRST.fullmatch(text):
        return None
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    found: int | None = parse_dates(pa.array([text]), "ymd")[0].as_py()
    return found


def count_ambiguous_dates(texts: pa.Array) -> Counter[str]:
    """Counts each date, such as 01/02/2024, whose day, month and year could be in more than one order."""
    doubtful = texts.filter(pc.match_substring_regex(texts, AMBIGUOUS_DATE))
    weekdays = pc.any(pc.greater(doubtful, "9~")).as_py()
    days: Counter[str] = Counter()
    for entry in pc.utf8_slice_codeunits(doubtful, 0, 24 if weekdays else 11).value_counts().to_pylist():
        if found := re.match(AMBIGUOUS_DATE, entry["values"]):
            days[found.string[found.start(1) : found.end(3)]] += entry["counts"]
    return days


def likely_orders(days: Counter[str]) -> Orders:
    """The date orders that parse the most of these dates. With two-digit years, a short span breaks ties."""
    if not days:
        return ANY_ORDER
    counts = np.array(list(days.values()))
    times = {order: np.array([_day_number(day, order) for day in days]) for order in ANY_ORDER}
    failures = {order: counts[np.isnan(times[order])].sum() for order in ANY_ORDER}
    best = tuple(order for order in ANY_ORDER if failures[order] == min(failures.values()))
    if "ymd" not in best[1:] or failures["ymd"] == counts.sum():
        return best
    *others, year_first = (np.nanmax(times[order]) - np.nanmin(times[order]) for order in best)
    if min(others) > _FAR_LONGER * year_first:
        return ("ymd",)
    year_last = min(others) < year_first or (min(others) == year_first and "-" not in next(iter(days)))
    return best[:-1] if year_last else best


def _day_number(day: str, order: DateOrder) -> float:
    """The day number of a date written as three numbers, or NaN if they are no date in this order."""
    parts = dict(zip(order, re.findall(r"\d+", day), strict=True))
    written = "%Y %m %d" if len(parts["y"]) == 4 else "%y %m %d"
    with suppress(ValueError):
        return datetime.strptime(f"{parts['y']:0>2} {parts['m']} {parts['d']}", written).toordinal()
    return np.nan
