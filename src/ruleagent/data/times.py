"""Times, as integer microseconds since 1970 in UTC."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.arrays import Ints
from ruleagent.data.values import NUMBER_PATTERN, Texts, as_text
from ruleagent.errors import InputError

NO_TIME = np.iinfo(np.int64).min
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
# An epoch count below each bound is in that unit: the bounds are all the year 5138.
_MICROSECONDS_PER_UNIT = ((1e11, 1e6), (1e14, 1e3), (1e17, 1.0), (np.inf, 1e-3))


def to_microseconds(array: pa.Array, column: str) -> Ints:
    """Epoch numbers in any unit, ISO 8601 text, or a date or time type. `NO_TIME` where missing."""
    if pa.types.is_temporal(array.type) and not pa.types.is_time(array.type):
        unit = pa.duration("us") if pa.types.is_duration(array.type) else pa.timestamp("us")
        return np.asarray(array.cast(unit, safe=False).cast(pa.int64()).fill_null(NO_TIME))
    times = Texts.encode(as_text(array))
    if _all_match(times.labels, NUMBER_PATTERN) and not _all_match(times.labels, _COMPACT_DATE):
        distinct = _from_epoch(times, column)
    else:
        distinct = np.array([_from_iso(label, column) for label in times.labels.to_pylist()], np.int64)
    return np.append(distinct, NO_TIME)[times.codes]


def looks_like_time(array: pa.Array) -> bool:
    """Whether a column with no name holds ISO times, or epoch seconds or milliseconds of recent decades."""
    sample = as_text(array[:1000])
    return _all_match(sample, r"^(\d{4}-\d\d-\d\d.*|([89]|1\d)\d{8}(\d{3})?(\.\d+)?)$")


def _all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _from_epoch(times: Texts, column: str) -> Ints:
    approximate = times.labels.cast(pa.float64()).to_numpy()
    typical = np.median(np.abs(approximate[times.codes[~times.missing]]))
    scale = next((scale for bound, scale in _MICROSECONDS_PER_UNIT if typical < bound), 1.0)
    too_large = np.abs(approximate) * scale > 1e18
    if too_large.any():
        raise InputError(
            f"The times in {column!r} mix units: {times.labels[int(too_large.argmax())]} is far beyond the "
            "others. Write them all in one unit."
        )
    if scale < 1 and _all_match(times.labels, r"^-?\d+$"):
        # Nanoseconds do not fit a double.
        return np.asarray(np.asarray(times.labels.cast(pa.int64())) // 1000)
    return np.asarray(np.rint(approximate * scale), np.int64)


def _from_iso(text: str, column: str) -> int:
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        raise InputError(
            f"Cannot read {text!r} in column {column!r} as a time. Write times as ISO 8601 or epoch numbers, "
            f"name another column with --time-col, or go without time by --ignore {column!r}."
        ) from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
