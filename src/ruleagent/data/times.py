"""Times, as integer microseconds since 1970 in UTC."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import InputError, UnclearDatesError
from ruleagent.core.settings import DateOrder
from ruleagent.data.dates import SPELLED_OUT, depends_on_order, microseconds_of
from ruleagent.data.values import Texts
from ruleagent.io.cells import NUMBER_PATTERN, all_match, as_text

NO_TIME = np.iinfo(np.int64).min
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d[0-5]\d[0-5]\d)?$"
_DATE_START = r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d )"
_RECENT_EPOCH = r"([89]|1\d)\d{8}(\d{3}){0,3}([.,]\d+)?$"
_LEAST_LIKELY_EPOCH = 1e8
# The years 1976 and 2286.
_PLAIN_MICROSECONDS = (2 * 10**14, 10**16)
# The years 1970 and 2100, in a spreadsheet's count of days.
_SPREADSHEET_DAYS = (25_569, 73_051)
# An epoch count below each bound is in that unit: the bounds are all the year 5138.
MICROSECONDS_PER_UNIT = ((1e11, 1e6), (1e14, 1e3), (1e17, 1.0), (np.inf, 1e-3))


def to_microseconds(
    array: pa.Array, column: str, order: DateOrder | None, place: Callable[[int], str]
) -> tuple[Ints, DateOrder | None]:
    """Epoch numbers in any unit, text, or a date or time type; `NO_TIME` where missing.

    Also gives the order in which dates such as 14/11/2023 were read, if there were any.
    """
    if pa.types.is_temporal(array.type) and not pa.types.is_time(array.type):
        unit = pa.duration("us") if pa.types.is_duration(array.type) else pa.timestamp("us")
        return np.asarray(array.cast(unit, safe=False).cast(pa.int64()).fill_null(NO_TIME)), None
    if (plain := _plain_epochs(array)) is not None:
        return plain, None
    times = Texts.encode(as_text(array))
    numeric = np.asarray(pc.match_substring_regex(times.labels, NUMBER_PATTERN), bool)
    if all_match(times.labels.filter(numeric), _COMPACT_DATE):
        numeric = np.zeros_like(numeric)
    # The extra entry is the one that a missing value's code of -1 picks.
    distinct = np.full(len(numeric) + 1, NO_TIME)
    if numeric.any():
        epochs = times.take(np.flatnonzero(np.append(numeric, False)[times.codes])).compact()
        distinct[:-1][numeric] = _from_epoch(epochs, column)

    def cited(text: str) -> str:
        row = int((times.codes == pc.index(times.labels, text).as_py()).argmax())
        return f"{text[:60]!r} in column {column!r} ({place(row)})"

    distinct[:-1][~numeric], order = _from_text(times.labels.filter(~numeric).to_pylist(), order, cited)
    return distinct[times.codes], order


def looks_like_time(array: pa.Array, as_epoch: bool) -> bool:
    """Whether a column with no name holds dates or, with `as_epoch`, epoch times of recent decades."""
    return all_match(
        as_text(array[:1000]), f"^({_DATE_START}|{_RECENT_EPOCH})" if as_epoch else f"^({_DATE_START})"
    )


def doubt_about_numbers(values: Floats, column: str) -> str | None:
    """For a time column of numbers that are too small to be epoch times."""
    if are_no_dates(values):
        return f"Read the small numbers in {column} as seconds. In another unit, only their order is right."
    present = values[~np.isnan(values)]
    if len(present) and _are_spreadsheet_days(present):
        return f"Read the numbers in {column} as a spreadsheet's dates. If they are not, use epoch times."
    return None


def are_no_dates(values: Floats) -> bool:
    """Whether they are too small for epoch times, and are not dates written in another way."""
    present = values[~np.isnan(values)]
    if len(present) == 0 or np.median(present) >= _LEAST_LIKELY_EPOCH or _are_spreadsheet_days(present):
        return False
    return not all_match(as_text(pa.array(present[:1000])), _COMPACT_DATE)


def _plain_epochs(array: pa.Array) -> Ints | None:
    """The commonest case, without the way through text: whole numbers that are all in one unit."""
    if not pa.types.is_integer(array.type) or array.null_count == len(array):
        return None
    least, most = (pc.min_max(array)[end].as_py() for end in ("min", "max"))
    for scale in (1_000_000, 1000, 1):
        if _PLAIN_MICROSECONDS[0] <= least * scale and most * scale < _PLAIN_MICROSECONDS[1]:
            return np.asarray(pc.multiply(array.cast(pa.int64()), scale).fill_null(NO_TIME))
    return None


def _are_spreadsheet_days(values: Floats) -> bool:
    return bool(_SPREADSHEET_DAYS[0] <= values.min() and values.max() <= _SPREADSHEET_DAYS[1])


def _from_epoch(times: Texts, column: str) -> Ints:
    approximate = times.labels.cast(pa.float64()).to_numpy()
    if _are_spreadsheet_days(approximate):
        return np.asarray(np.rint((approximate - _SPREADSHEET_DAYS[0]) * 864e5), np.int64) * 1000
    typical = np.median(np.abs(approximate[times.codes]))
    scale = next((scale for bound, scale in MICROSECONDS_PER_UNIT if typical < bound), 1.0)
    too_large = np.abs(approximate) * scale > 1e18
    if too_large.any():
        raise InputError(
            f"The times in {column!r} mix units: {times.labels[int(too_large.argmax())]} is far beyond the "
            "others. Write them all in one unit."
        )
    if scale < 1 and all_match(times.labels, r"^-?\d+$"):
        # Nanoseconds do not fit a double.
        return np.asarray(np.asarray(times.labels.cast(pa.int64())) // 1000)
    return np.asarray(np.rint(approximate * scale), np.int64)


def _from_text(
    texts: list[str], given: DateOrder | None, cited: Callable[[str], str]
) -> tuple[list[int], DateOrder | None]:
    doubtful = list(filter(depends_on_order, texts))
    order = (given or _only_order(doubtful, cited)) if doubtful else None
    moments = []
    for text in texts:
        if (moment := microseconds_of(text, order or given or "dmy")) is None:
            how = f"as {SPELLED_OUT[order]}" if order and depends_on_order(text) else "as a time"
            raise InputError(
                f"Cannot read {cited(text)} {how}. Correct or empty that cell, name another column with "
                "--time-col, or go without time by passing this column to --ignore."
            )
        moments.append(moment)
    return moments, order


def _only_order(texts: list[str], cited: Callable[[str], str]) -> DateOrder:
    """Day first or month first, whichever reads more of them. A two-digit year leads only if it must."""
    orders: tuple[DateOrder, ...] = ("dmy", "mdy")
    readings = {order: [microseconds_of(text, order) for text in texts] for order in orders}
    failures = {order: moments.count(None) for order, moments in readings.items()}
    if not any(failures.values()):
        for text, day_first, month_first in zip(texts, *readings.values(), strict=True):
            if day_first != month_first:
                raise UnclearDatesError(
                    f"Day and month cannot be told apart in {cited(text)}. "
                    "Pass --date-order dmy or --date-order mdy."
                )
    if all(failures.values()) and all(microseconds_of(text, "ymd") is not None for text in texts):
        return "ymd"
    return min(orders, key=failures.__getitem__)
