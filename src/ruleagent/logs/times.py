"""Reads times as integer microseconds since 1970 in UTC.

One SQL expression parses written dates, such as `Nov 14, 2023 10:13 PM`, both here and in exported queries.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints, Mask, run_starts
from ruleagent.core.errors import InputError
from ruleagent.core.settings import DateOrder
from ruleagent.logs.formats.cells import NUMBER_PATTERN, as_text

NO_TIME = np.iinfo(np.int64).min
# This share of a time column may be unreadable, and then those rows are skipped. More is an error.
MAX_BAD_SHARE = 0.05
# Such as 20240131, with or without hours, minutes and seconds.
DATE_IN_DIGITS = "^(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])([0-2][0-9]([0-5][0-9]){0,2})?$"
# In seconds it is in 1973. A smaller number is taken for a count, not for an epoch time.
LEAST_EPOCH = 1e8
# The years 1970 and 2100, in a spreadsheet's count of days.
SPREADSHEET_DAYS = (25_569, 73_051)
MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
# An epoch count below each bound is in that unit: the bounds are all the year 5138.
EPOCH_BOUNDS = dict(zip((1e11, 1e14, 1e17, 1e20), MICROSECONDS_IN.values(), strict=True))
# From 1980 to 2040, in each unit.
_LIKELY_EPOCHS = np.outer([1, 1e3, 1e6, 1e9], [3.15e8, 2.21e9]).ravel()
_NAMED_ZONE = re.compile(r"\d:\d\d(?:[\d:.]| ?[AP]M)* \(?(?![AP]M\b|UTC|GMT)([A-Z]{2,5}|[A-Z]\w+/[\w/]+)\b")
# A first and a last microsecond.
Period = tuple[int, int]
_MONTH = re.compile(r"[0-9]{4}-[0-9][0-9]|(?i:[a-z]{3,9})[-,. ]+[0-9]{4}")
MONTH_NAME = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_WITH_MONTH_IN_WORDS = re.compile(rf"(?i)(?=.*\b[0-9]{{4}}\b).*({MONTH_NAME}).*")
DAY = 86_400_000_000
# What makes events stray: see `end_of_log`. The latter two are in percent of the events.
LEAST_SILENCE, YEARS_OF_SILENCE = 7 * DAY, 5 * 365 * DAY
LATE, LAST = 70, 95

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


def count_time_forms(array: pa.Array) -> Counter[str]:
    """Counts a time column's cells by form: text, small number, date in digits and so on."""
    if _has_time_type(array):
        return Counter()
    numbers, texts = _split_numbers_from_texts(array)
    numbers = numbers[np.abs(numbers) > 0]
    return Counter(
        written=len(texts) - texts.null_count,
        numbers=len(numbers),
        digits=int(_are_dates_in_digits(numbers).sum()),
        days=int(_are_spreadsheet_days(numbers).sum()),
        unlikely=int((np.searchsorted(_LIKELY_EPOCHS, numbers) % 2 == 0).sum()),
        small=int((np.abs(numbers) < LEAST_EPOCH).sum()),
    )


def infer_time_unit(forms: Counter[str]) -> str:
    """Guesses what the numbers in a time column mean, from the counts of its cells' forms.

    That is `digits` (20240131), `days` (a spreadsheet's), `s` (a count), or `epoch` (in units told by size).
    """
    if 2 * forms["digits"] > forms["numbers"]:
        return "digits"
    if (
        2 * forms["days"] > forms["numbers"]
        and forms["small"] - forms["days"] <= MAX_BAD_SHARE * forms["numbers"]
    ):
        return "days"
    return "s" if 2 * forms["small"] >= forms["numbers"] + forms["written"] else "epoch"


def to_microseconds(
    array: pa.Array, unit: str, orders: Orders, cited: Callable[[int], str]
) -> tuple[Ints, Mask]:
    """Parses a time column to microseconds, `NO_TIME` where that fails, and marks the unreadable cells.

    `cited` describes a row's cell for an error message.
    """
    if _has_time_type(array):
        kind = pa.duration("us") if pa.types.is_duration(array.type) else pa.timestamp("us")
        times = array.cast(kind, safe=False).cast(pa.int64()).fill_null(NO_TIME)
        return np.asarray(times), np.zeros(len(array), bool)
    numbers, texts = _split_numbers_from_texts(array)
    filled, size = ~np.isnan(numbers) | np.asarray(texts.is_valid()), np.abs(numbers)
    if unit in MICROSECONDS_IN:
        found = numbers * MICROSECONDS_IN[unit]
    else:
        scales = np.array([np.nan, *EPOCH_BOUNDS.values(), np.nan])
        found = numbers * scales[np.searchsorted([LEAST_EPOCH, *EPOCH_BOUNDS], size, "right")]
        if unit == "days":
            as_days = np.rint((numbers - SPREADSHEET_DAYS[0]) * 864e5) * 1e3
            found = np.where(_are_spreadsheet_days(numbers), as_days, found)
        # Ten digits are also an epoch time of the 2030s.
        digits = _are_dates_in_digits(numbers) & ((unit == "digits") | (size < 1e9) | (size > 1e10))
        if digits.any():
            written = pa.array(np.where(digits, numbers, 0).astype(np.int64), mask=~digits).cast(texts.type)
            texts, found = pc.coalesce(texts, written), np.where(digits, np.nan, found)
    times = np.where(np.abs(found) < 1e18, np.rint(found), NO_TIME).astype(np.int64)
    if len(rows := np.flatnonzero(np.asarray(texts.is_valid()))):
        times[rows] = _parse_checking_order(texts.drop_null(), orders, lambda place: cited(rows[place]))
    return times, filled & (times == NO_TIME)


def _has_time_type(array: pa.Array) -> bool:
    return bool(pa.types.is_temporal(array.type) and not pa.types.is_time(array.type))


def _split_numbers_from_texts(array: pa.Array) -> tuple[Floats, pa.Array]:
    """A column's numbers, NaN elsewhere, and its other texts, null elsewhere."""
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return np.asarray(array.cast(pa.float64(), safe=False)), pa.nulls(len(array), pa.large_string())
    texts = as_text(array)
    numeric = pc.match_substring_regex(texts, NUMBER_PATTERN.replace("[.]", "[.,]"))
    numbers = pc.replace_substring(pc.if_else(numeric, texts, None), ",", ".").cast(pa.float64())
    return np.asarray(numbers), pc.if_else(numeric, None, texts)


def _are_spreadsheet_days(numbers: Floats) -> Mask:
    return np.logical_and(SPREADSHEET_DAYS[0] <= numbers, numbers <= SPREADSHEET_DAYS[1])


def _are_dates_in_digits(numbers: Floats) -> Mask:
    """Which numbers spell a date, such as 20240131 or 202401311200."""
    found: Mask = np.searchsorted(np.outer([1, 1e2, 1e4, 1e6], [19e6, 21e6]).ravel(), numbers) % 2 == 1
    found[found] = pc.match_substring_regex(as_text(pa.array(numbers[found])), DATE_IN_DIGITS)
    return found


def _parse_checking_order(texts: pa.Array, orders: Orders, cited: Callable[[int], str]) -> Ints:
    """Parses written dates. Refuses named zones, dates on which `orders` disagree, and a mix of orders."""
    times = np.asarray(parse_dates(texts, orders[0]).fill_null(NO_TIME))
    failed = times == NO_TIME
    for row in np.flatnonzero(failed)[:100].tolist():
        if _NAMED_ZONE.search(texts[row].as_py()):
            problem = " has no offset, and zone names are ambiguous."
            remedy = " Write times in UTC, or with an offset such as -05:00."
            raise InputError("The zone in ", cited(row), problem, remedy)
    suspects = np.flatnonzero(failed) if len(orders) == 1 else np.arange(len(texts))
    suspects = suspects[np.asarray(pc.match_substring_regex(texts.take(suspects), AMBIGUOUS_DATE), bool)]
    for other in (order for order in ANY_ORDER if order != orders[0] and len(suspects)):
        theirs = np.asarray(parse_dates(texts.take(suspects), other).fill_null(NO_TIME))
        differing = suspects[(theirs != NO_TIME) & (theirs != times[suspects])]
        if len(differing) and other in orders:
            choices = " or ".join(f"--date-order {order}" for order in orders)
            year_in_doubt = "The order of year, month and day cannot be told"
            problem = year_in_doubt if other == "ymd" else "Day and month cannot be told apart"
            raise InputError(f"{problem} in ", cited(differing[0]), f". Pass {choices}.")
        if len(only_theirs := differing[failed[differing]]) and other != "ymd":
            remedy = "Write all dates one way, or pass another --date-order."
            raise InputError("Cannot read ", cited(only_theirs[0]), f" as {ORDER_NAMES[orders[0]]}. {remedy}")
    return times


def require_few_unreadable(count: int, rows: int, first: str) -> None:
    """Refuses a log in which too many times are unreadable. `first` describes the first such cell."""
    if count > MAX_BAD_SHARE * rows:
        raise InputError(
            "Cannot read ",
            first,
            f" as a time, and {count:,} of {rows:,} cells are like it. Correct or empty "
            "them, or pass --time-unit if they are counts, another --time-col, or --time-col '' for none.",
        )


def period_of(written: float | str) -> Period | None:
    """The first and last microsecond of a year, month, day or moment in a rule. None if it is ambiguous."""
    text = written.strip() if isinstance(written, str) else f"{written:.6f}".removesuffix(".000000")
    unit = "M" if _MONTH.fullmatch(text) else "us" if ":" in text else "D"
    if re.fullmatch(r"(19|20)[0-9]{2}", text):
        unit, first = "Y", iso_microseconds(f"{text}-01-01")
    elif re.match(NUMBER_PATTERN, text):
        unit = "D" if len(text) == len("20150131") else "us"
        (time,), _ = to_microseconds(pa.array([float(text)]), "epoch", ("ymd",), str)
        first = None if time == NO_TIME else int(time)
    elif _WITH_MONTH_IN_WORDS.fullmatch(text):
        first = parse_dates(pa.array(["1 " * (unit == "M") + text]), "dmy")[0].as_py()
    else:
        first = iso_microseconds(text + "-01" * (unit == "M"))
    if first is None:
        return None
    after = np.datetime64(first, "us").astype(f"datetime64[{unit}]") + 1
    return first, int(after.astype("datetime64[us]").astype(np.int64)) - 1


def as_iso(microseconds: int) -> str:
    return f"{np.datetime64(int(microseconds), 'us').astype('datetime64[s]')}Z"


def end_of_log(times: Ints) -> int:
    """The time at which a log ends: that of its last event, but for stray ones far beyond the rest.

    Events are stray if they are among the last 5%, and follow a silence that is longer both than a week and
    than the time since 70% of the events were over. After a silence of five years, the last 30% may be.
    `SignalQuery` finds the same in SQL.
    """
    # Only the last events can be stray.
    skipped = max(LATE * len(times) // 100 - 1, 0)
    ordered = np.sort(np.partition(times, skipped)[skipped:])
    lasts = np.flatnonzero(run_starts(ordered[::-1] // DAY)[::-1])
    late = lasts[100 * (skipped + lasts + 1) >= LATE * len(times)]
    silences = np.append(ordered[late[:-1] + 1] - ordered[late[:-1]], np.inf)
    long = silences > np.maximum(ordered[late] - ordered[late[0]], LEAST_SILENCE)
    few = (100 * (skipped + late + 1) >= LAST * len(times)) | (silences > YEARS_OF_SILENCE)
    return int(ordered[late[long & few][0]])


def notes_on_strays(count: int, end: int, last: int) -> list[str]:
    """A note for the user, if any rows have stray times beyond the log's end."""
    note = (
        f"{count:,} row(s) lie far beyond the rest, up to {as_iso(last)}. Ages count from {as_iso(end)}, "
        "and those rows have the age 0."
    )
    return [note] if count else []
