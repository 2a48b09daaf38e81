"""Times, as integer microseconds since 1970 in UTC."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.logs.dates import AMBIGUOUS_DATE, ANY_ORDER, ORDER_NAMES, Orders, iso_microseconds, parse_dates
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


def count_time_forms(array: pa.Array) -> Counter[str]:
    """Counts a time column's cells by form, such as text, small number or date in digits, for `infer_time_unit`."""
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
    ordered = np.sort(times)
    days = ordered // DAY
    lasts = np.flatnonzero(np.diff(days, append=days[-1] + 1))
    late = lasts[100 * (lasts + 1) >= LATE * len(times)]
    silences = np.append(ordered[late[:-1] + 1] - ordered[late[:-1]], np.inf)
    long = silences > np.maximum(ordered[late] - ordered[late[0]], LEAST_SILENCE)
    few = (100 * (late + 1) >= LAST * len(times)) | (silences > YEARS_OF_SILENCE)
    return int(ordered[late[long & few][0]])


def notes_on_strays(count: int, end: int, last: int) -> list[str]:
    """A note for the user, if any rows have stray times beyond the log's end."""
    note = (
        f"{count:,} row(s) lie far beyond the rest, up to {as_iso(last)}. Ages count from {as_iso(end)}, "
        "and those rows have the age 0."
    )
    return [note] if count else []
