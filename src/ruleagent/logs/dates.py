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

SPELLED_OUT: dict[DateOrder, str] = {
    "dmy": "day/month/year",
    "mdy": "month/day/year",
    "ymd": "year/month/day",
}
Orders = tuple[DateOrder, ...]
ANY_ORDER: Orders = tuple(SPELLED_OUT)
# A date whose parts could be in more than one order.
DOUBTFUL = r"^(?:[A-Za-z]{2,9}\.?,? )?(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)(?:\D.*)?$"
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
# Of years in two digits, as in POSIX.
_FIRST_OF_1900S = 69
_WRITTEN = (
    rf"^(\d{{4}}|\d\d?|[a-z]{{3,9}}){_NTH}(?:{_GAP}+(\d\d?){_NTH}{_GAP}+|{_GAP}*([a-z]{{3,9}}){_GAP}*)(\d{{4}}|\d\d?)[.日]?"
    r"(?:(?:[ t:,_]+| at )(\d\d?)(?:[:.]?(\d\d)(?:[:.]?(\d\d)(?:[.,:](\d+))?)?)? *(?:([ap])\.?m\.?)?)?"
    r" *(?:z|utc|gmt)? *(?:([+-])(\d\d?):?(\d\d)?(?: *[(\[a-z].*| [+-]\d+)?)?$"
)
_PARTS = re.compile(_WRITTEN).groups
# For each engine: a value under a name; the groups of a match, which are empty if it fails; and one of those.
_LET = {
    "duckdb": "LIST_TRANSFORM([{value}], LAMBDA {name}: {body})[1]",
    "spark": "TRANSFORM(ARRAY({value}), {name} -> {body})[0]",
    "postgres": "(SELECT {body} FROM (SELECT {value} AS {name} OFFSET 0) AS {name}_once)",
}
_MATCH = {
    "duckdb": f"REGEXP_EXTRACT({{text}}, {{pattern}}, {[f'g{n}' for n in range(_PARTS)]})",
    "spark": "SPLIT(REGEXP_REPLACE({text}, CONCAT({pattern}, '|(?s)^.*$'), '"
    + "|".join(f"${n + 1}" for n in range(_PARTS))
    + "'), '[|]')",
    "postgres": "REGEXP_MATCH({text}, {pattern})",
}
_PART = {"duckdb": "ra_.g{place}", "spark": "ra_[{place}]", "postgres": "COALESCE(ra_[{number}], '')"}
ENGINES = tuple(_LET)
_CLOCKS = (
    "",
    " %H:%M",
    " %H:%M:%S",
    " %H:%M:%S.%f",
    "T%H:%M:%S",
    "T%H:%M:%SZ",
    "T%H:%M:%S.%fZ",
    " %I:%M:%S %p",
)
# How many times longer a log must last under one order, for the other to be taken.
_FAR_LONGER = 20
_MEMORY_BYTES_PER_THREAD = 500_000_000


def in_sql(text: str, order: str, engine: str) -> str:
    """SQL for the microseconds of `text`, or null. A time with no zone is taken as UTC.

    `text` and `order` are SQL too. The result is text, as sqlglot has no one form for a local name.
    """

    def string(value: str) -> str:
        return "'" + (value.replace("\\", "\\\\") if engine == "spark" else value) + "'"

    def let(name: str, value: str, body: str) -> str:
        return _LET[engine].format(name=name, value=value, body=body)

    def replaced(text: str, pattern: str, replacement: str) -> str:
        if engine == "spark":
            return f"REGEXP_REPLACE({text}, {string(pattern)}, '{replacement.replace(chr(92), '$')}')"
        return f"REGEXP_REPLACE({text}, '{pattern}', '{replacement}', 'g')"

    def number(part: str) -> str:
        return f"CAST('0' || {part} AS BIGINT)"

    text = f"LOWER({text})"
    for pattern, replacement in _REWRITES.items():
        text = replaced(text, pattern, replacement)
    first, second, name, third, hours, minutes, seconds, fraction, half, sign, *zone = (
        _PART[engine].format(place=place, number=place + 1) for place in range(_PARTS)
    )
    # As year, month and day. A month in words leaves only the place of the year in doubt.
    word = f"CASE WHEN {first} < 'a' THEN {name} ELSE {first} END"
    month = f"(POSITION(' ' || LEFT({word}, 3) IN ' {_MONTHS}') + 3) / 4.0"
    dates = {
        f"{first} >= 'a'": (third, month, second),
        f"LENGTH({first}) = 4 OR ({order} = 'ymd' AND LENGTH({third}) < 4)": (first, None, third),
        f"{name} <> '' OR {order} = 'dmy'": (third, None, first),
        f"{order} = 'mdy'": (third, number(first), second),
    }
    in_the_middle = f"CASE WHEN {name} = '' THEN {number(second)} ELSE {month} END"
    year, month, day = (
        " ".join(
            (
                "CASE",
                *(f"WHEN {when} THEN {parts[n] or in_the_middle}" for when, parts in dates.items()),
                "END",
            )
        )
        for n in range(3)
    )
    century = (
        f"CASE WHEN LENGTH(ra_y) = 4 THEN 0 WHEN {number('ra_y')} < {_FIRST_OF_1900S} THEN 2000 ELSE 1900 END"
    )
    year = let("ra_y", year, f"CAST({number('ra_y')} + {century} AS INT)")
    date = f"MAKE_DATE(ra_year, CAST(ra_month AS INT), 1) + CAST({number(day)} - 1 AS INT)"
    date = f"CASE WHEN ra_year >= 1000 AND ra_month BETWEEN 1 AND 12 THEN {date} END"
    hours = number(hours)
    hours = f"CASE {half} WHEN '' THEN {hours} WHEN 'p' THEN {hours} % 12 + 12 ELSE {hours} % 12 END"
    offset = f"CASE {sign} WHEN '-' THEN -1 ELSE 1 END * (60 * {number(zone[0])} + {number(zone[1])})"
    in_minutes = (
        f"CAST(ra_day - DATE '1970-01-01' AS BIGINT) * 1440 + ({hours}) * 60 + {number(minutes)} - {offset}"
    )
    moment = f"(({in_minutes}) * 60 + {number(seconds)}) * 1000000 + CAST(RPAD({fraction}, 6, '0') AS BIGINT)"
    real = f"EXTRACT(MONTH FROM ra_day) = ra_month AND {hours} <= 24"
    real += f" AND {number(minutes)} < 60 AND {number(seconds)} < 60"
    result = let("ra_day", date, f"CASE WHEN {real} THEN {moment} END")
    parts = _MATCH[engine].format(text=text, pattern=string(_WRITTEN))
    return let("ra_", parts, let("ra_year", year, let("ra_month", month, result)))


def microseconds_of(texts: pa.Array, order: DateOrder) -> pa.Array:
    """Null for a text that is no time under this order."""
    # It is slow to load, and epoch times do without.
    from ruleagent.logs.database import database

    value = in_sql("text", f"'{order}'", "duckdb")
    if usual := _format_of(str(texts[0]), order):
        # The same result for the cells that are written like the first, in a tenth of the time.
        quick = f"TRY_STRPTIME(text, '{usual}')"
        value = f"COALESCE(IF(YEAR({quick}) >= 1000 AND text < ':', EPOCH_US({quick}), NULL), {value})"
    with database(pa.cpu_count(), _MEMORY_BYTES_PER_THREAD) as engine:
        rows = engine.from_arrow(pa.Table.from_batches(pa.table({"text": texts}).to_batches(100_000)))
        return rows.select(value).to_arrow_table()[0].combine_chunks()


def _format_of(text: str, order: DateOrder) -> str | None:
    for parts, gap, clock in product((order, order.replace("y", "Y"), "Ymd"), "-/.", _CLOCKS):
        with suppress(ValueError):
            datetime.strptime(text, written := gap.join(f"%{letter}" for letter in parts) + clock)
            return written
    return None


@lru_cache(maxsize=4096)
def iso_microseconds(text: str) -> int | None:
    """Of a date that someone typed. Only with the year first does it mean the same everywhere."""
    if not YEAR_FIRST.fullmatch(text):
        return None
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    found: int | None = microseconds_of(pa.array([text]), "ymd")[0].as_py()
    return found


def doubtful_days(texts: pa.Array) -> Counter[str]:
    """How often each day occurs whose parts could be in more than one order."""
    doubtful = texts.filter(pc.match_substring_regex(texts, DOUBTFUL))
    weekdays = pc.any(pc.greater(doubtful, "9~")).as_py()
    days: Counter[str] = Counter()
    for each in pc.utf8_slice_codeunits(doubtful, 0, 24 if weekdays else 11).value_counts().to_pylist():
        if found := re.match(DOUBTFUL, each["values"]):
            days[found.string[found.start(1) : found.end(3)]] += each["counts"]
    return days


def likely_orders(days: Counter[str]) -> Orders:
    """Those that read the most of these days. With two digits to a year, so does the span that they give."""
    if not days:
        return ANY_ORDER
    counts = np.array(list(days.values()))
    times = {order: np.array([_ordinal(day, order) for day in days]) for order in ANY_ORDER}
    failures = {order: counts[np.isnan(each)].sum() for order, each in times.items()}
    best = tuple(order for order in ANY_ORDER if failures[order] == min(failures.values()))
    if "ymd" not in best[1:] or failures["ymd"] == counts.sum():
        return best
    *others, year_first = (np.nanmax(times[order]) - np.nanmin(times[order]) for order in best)
    if min(others) > _FAR_LONGER * year_first:
        return ("ymd",)
    year_last = min(others) < year_first or (min(others) == year_first and "-" not in next(iter(days)))
    return best[:-1] if year_last else best


def _ordinal(day: str, order: DateOrder) -> float:
    """Of three numbers, or NaN if they are no date in this order."""
    parts = dict(zip(order, re.findall(r"\d+", day), strict=True))
    written = "%Y %m %d" if len(parts["y"]) == 4 else "%y %m %d"
    with suppress(ValueError):
        return datetime.strptime(f"{parts['y']:0>2} {parts['m']} {parts['d']}", written).toordinal()
    return np.nan
