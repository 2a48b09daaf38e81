"""Times written for people: `14/11/2023 22:13`, `Nov 14, 2023 10:13 PM`, `14.11.23`."""

import re
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache

from dateutil import parser

from ruleagent.core.settings import DateOrder

SPELLED_OUT: dict[DateOrder, str] = {
    "dmy": "day/month/year",
    "mdy": "month/day/year",
    "ymd": "year/month/day",
}

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CLOCK = re.compile(
    r"[\sT:,]+(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([ap])\.?m\.?)?\s*(?:Z|UTC|GMT)?\s*"
    r"(?:([+-])(\d\d?):?(\d\d)?)?",
    re.IGNORECASE,
)
_IN_NUMBERS = re.compile(r"(\d{1,4})[-/. ]+(\d{1,2})[-/., ]+(\d{1,4})\.?")
YEAR_FIRST = re.compile(r"[0-9]{4}([-/])[0-9][0-9]?\1[0-9][0-9]?([ T][0-9][0-9]?:.*)?")
# Two-digit years below this are of this century, as in POSIX.
_PIVOT_YEAR = 69


def microseconds_of(text: str, order: DateOrder) -> int | None:
    """None if it is no time under this order. A time with no zone is taken as UTC."""
    try:
        moment = _moment(text, order)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    except (ValueError, OverflowError):
        return None


def iso_microseconds(text: str) -> int | None:
    """Of a date that someone typed. Only with the year first does it mean the same everywhere."""
    return microseconds_of(text, "ymd") if YEAR_FIRST.fullmatch(text) else None


def depends_on_order(text: str) -> bool:
    found = _IN_NUMBERS.match(text)
    return found is not None and len(found[1]) <= 2


def _moment(text: str, order: DateOrder) -> datetime:
    if text[:4].isdigit():
        try:
            return datetime.fromisoformat(f"{text[:8]}T{text[8:]}" if re.fullmatch(r"\d{14}", text) else text)
        except ValueError:
            pass
    clock = _CLOCK.search(text)
    if clock is None:
        return datetime.combine(_day(text, order), time())
    hour, minute, second, fraction, half, sign, zone_hours, zone_minutes = clock.groups()
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    of_day = time(hours, int(minute), int(second or 0), int((fraction or "").ljust(6, "0")[:6]))
    zone = timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0))
    day = _day(f"{text[: clock.start()]} {text[clock.end() :]}".strip(), order)
    return datetime.combine(day, of_day) + (zone if sign == "-" else -zone)


@lru_cache(maxsize=65_536)
def _day(text: str, order: DateOrder) -> date:
    if found := _IN_NUMBERS.fullmatch(text):
        parts = dict(zip("ymd" if len(found[1]) == 4 else order, found.groups(), strict=True))
        year = int(parts["y"])
        if len(parts["y"]) == 2:
            year += 2000 if year < _PIVOT_YEAR else 1900
        elif len(parts["y"]) != 4:
            raise ValueError(text)
        return date(year, int(parts["m"]), int(parts["d"]))
    # dateutil would swap day and month unasked, so it gets only dates whose month has a name.
    if not any(map(parser.parserinfo().month, re.findall(r"[A-Za-z]+", text))):
        raise ValueError(text)
    # What it lacks it takes from the default, so two defaults show whether the date is whole.
    first, second = (
        parser.parse(text, default=datetime(2000 + 4 * n, n, n), dayfirst=True, yearfirst=order == "ymd")
        for n in (1, 3)
    )
    if first != second:
        raise ValueError(text)
    return first.date()
