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
DOUBTFUL = r"^(?:[A-Za-z]{2,9}\.?,? )?(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)(?:\D|$)"
YEAR_FIRST = re.compile(r"[0-9]{4}([-/])[0-9][0-9]?\1[0-9][0-9]?([ T][0-9][0-9]?:.*)?")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_GAP, _NTH = "[-/., 年月]", "(?:st|nd|rd|th)?"
# Weekdays go, a year that trails the clock moves up, and a run of digits is parted.
_REWRITES = {
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +": "",
    r"^([a-z]{3} +\d\d?) (\d\d:.*) (\d{4})$": r"\1 \3 \2",
    r"^(\d{4})(\d\d)(\d\d)t?": r"\1-\2-\3 ",
}
_PARTS = [
    "first",
    "second",
    "month",
    "third",
    "hours",
    "minutes",
    "seconds",
    "fraction",
    "half",
    "sign",
    "zh",
    "zm",
]
_WRITTEN = (
    rf"^(\d{{4}}|\d\d?|[a-z]{{3,9}}){_NTH}(?:{_GAP}+(\d\d?){_NTH}{_GAP}+|{_GAP}*([a-z]{{3,9}}){_GAP}*)(\d{{4}}|\d\d?)[.日]?"
    r"(?:(?:[ t:,_]+| at )(\d\d?)(?:[:.]?(\d\d)(?:[:.]?(\d\d)(?:[.,:](\d+))?)?)? *(?:([ap])\.?m\.?)?)?"
    r" *(?:z|utc|gmt)? *(?:([+-])(\d\d?):?(\d\d)?(?: *[(\[a-z].*| [+-]\d+)?)?$"
)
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


def in_duckdb(text: str, order: DateOrder) -> str:
    """SQL for the microseconds of the SQL `text`, or null. A time with no zone is taken as UTC."""
    text = f"LOWER(REGEXP_REPLACE({text}, '[\\s\\x{{a0}}\\x{{202f}}]+', ' ', 'g'))"
    for pattern, replacement in _REWRITES.items():
        text = f"REGEXP_REPLACE({text}, '{pattern}', '{replacement}')"
    own = " ".join(f"%{letter}" for letter in order)
    named = ["%y %b %d"] * (order == "ymd") + ["%d %b %y", "%d %b %Y", "%b %d %y", "%b %d %Y", "%Y %b %d"]
    days = list(dict.fromkeys([own, own.replace("y", "Y"), "%Y %m %d", *named]))
    first = "IF(ra_.first < 'a', ra_.first, ra_.first[:3])"
    day = f"TRY_STRPTIME(CONCAT_WS(' ', {first}, ra_.second || ra_.month[:3], ra_.third), {days})"
    hours, minutes, seconds, zone_hours, zone_minutes = (
        f"CAST('0' || ra_.{part} AS INTEGER)" for part in ("hours", "minutes", "seconds", "zh", "zm")
    )
    hours = f"IF(ra_.half = '', {hours}, {hours} % 12 + IF(ra_.half = 'p', 12, 0))"
    seconds = f"{seconds} || '.' || RPAD(ra_.fraction, 6, '0')"
    clock = f"TRY_CAST(CONCAT_WS(':', {hours}, {minutes}, {seconds}) AS TIME)"
    zone = f"IF(ra_.sign = '-', -60e6, 60e6)::BIGINT * (60 * {zone_hours} + {zone_minutes})"
    moment = f"IF(YEAR({day}) >= 1000, EPOCH_US({day}) + EPOCH_US({clock}) - {zone}, NULL)"
    return f"LIST_TRANSFORM([REGEXP_EXTRACT({text}, '{_WRITTEN}', {_PARTS})], LAMBDA ra_: {moment})[1]"


def microseconds_of(texts: pa.Array, order: DateOrder) -> pa.Array:
    """Null for a text that is no time under this order."""
    # It is slow to load, and epoch times do without.
    from ruleagent.io.database import database

    value = in_duckdb("text", order)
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


@lru_cache(maxsize=4096)
def is_date(text: str) -> bool:
    return any(microseconds_of(pa.array([text]), order)[0].is_valid for order in ANY_ORDER)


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
    texts, counts = pa.array(days), np.array(list(days.values()))
    times = {order: np.asarray(microseconds_of(texts, order).cast(pa.float64())) for order in ANY_ORDER}
    failures = {order: counts[np.isnan(each)].sum() for order, each in times.items()}
    best = tuple(order for order in ANY_ORDER if failures[order] == min(failures.values()))
    if "ymd" not in best[1:] or failures["ymd"] == counts.sum():
        return best
    *others, year_first = (np.nanmax(times[order]) - np.nanmin(times[order]) for order in best)
    if min(others) > _FAR_LONGER * year_first:
        return ("ymd",)
    year_last = min(others) < year_first or (min(others) == year_first and "-" not in next(iter(days)))
    return best[:-1] if year_last else best
