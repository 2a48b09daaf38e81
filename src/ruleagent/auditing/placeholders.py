"""Finds IDs that stand for many people or for no item, such as `guest`, and dates that stand for none."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.auditing.check import AuditedLog, Finding, counted, glance, shown
from ruleagent.auditing.detection import format_duration
from ruleagent.core.arrays import Ints, Mask
from ruleagent.logs.formats.cells import cast_to_text, plain_array
from ruleagent.logs.log import UNREADABLE, Log
from ruleagent.logs.times import DAY
from ruleagent.logs.values import Texts
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.signals.terms import Column

_WORDS = (
    "guest|anon(ymous)?|unknown|undefined|unregistered|null|none|nil|nan|n/?a|not.?set|missing|default|empty"
)
_WORD = rf"(?i)^\W*(({_WORDS})([ _-]?(user|customer|visitor|item|product|id))?|object Object)?\W*$"
# Zeros and nines are also the IDs of real users. The first takes in the nil UUID.
_NUMBER, _NEGATIVE = r"^(0[0-]*|9{4,})(\.0)?$", r"^-(1|9+)(\.0)?$"
# An ID stands out if this share of the others are of another form.
_OTHER_FORM = 0.95
# It is outsized at this multiple of the next largest; or at the second, where IDs are ranks by size.
_OUTSIZED, _OUTSIZED_IN_A_RANKING = 1.5, 5
# A number that lies far from the other IDs need only be among the largest.
_FAR, _AMONG_THE_LARGEST = 1000, 0.99
# Less says nothing of sizes.
_LEAST_IDS, _LEAST_ROWS = 20, 30
# A default date is a year or more from all other rows, or holds this many times the rows of any other moment.
_APART, _SPIKE = 365 * DAY, 10
_NO_DATE = r"^\s*(-1|0|0000|0001|9999)([-/.][-/.0-9]*)?([ T].*)?$"
# The log's time is cut into so many periods, of equally many rows.
_PERIODS = 2000
# A log has no more of them at either end.
_MOST_DEFAULTS = 3


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds the IDs that are both spelled and used like placeholders, and then the default dates."""
    roles = log.events.roles
    for name, ids, noun in ((roles.user, log.events.users, "user"), (roles.item, log.events.items, "item")):
        label = "its user ID stands for many people" if noun == "user" else "its item ID stands for no item"
        for text, largest in list(_placeholder_ids(log, ids)):
            rows = log.name_rows(when := Comparison(Column(name), "=", text))
            days = f" on {counted(len(np.unique(log.times[rows] // DAY)), 'day')}" * log.is_dated
            evidence = f"The {noun} {shown(text)!r} has {counted(len(rows), 'row')}{days}{log.dates(rows)}."
            yield Finding(label, f"{evidence} The largest real {noun} has {largest:,}.", when, rows)
    for time, why in list(_default_dates(log)) if log.is_dated else ():
        rows = log.name_rows(when := Comparison(Column(str(roles.time)), "=", log.moment(time)))
        evidence = f"{counted(len(rows), 'row')} with the time {log.moment(time)}, {why}."
        yield Finding("its time is a default, and not when it happened", evidence, when, rows)


def _placeholder_ids(log: AuditedLog, ids: Texts) -> Iterator[tuple[str, int]]:
    """Each placeholder among these IDs, with the rows of the largest real one."""

    def spelled(pattern: str) -> Mask:
        return np.asarray(pc.match_substring_regex(ids.labels, pattern))

    rows = np.bincount(ids.codes[log.left], minlength=len(ids.labels))
    word, number, negative = (spelled(pattern) & (rows > 0) for pattern in (_WORD, _NUMBER, _NEGATIVE))
    real = (rows > 0) & ~(word | number | negative)
    if real.sum() < _LEAST_IDS or not (word | number | negative).any():
        return
    sizes = [
        rows,
        *([_periods_active(log)] if ids is log.events.users and log.events.times is not None else []),
    ]
    numeric = real & spelled(r"^[0-9]+(\.0)?$")
    numbers = ids.labels.filter(numeric).cast(pa.float64()).to_numpy()
    is_ranking = 1 in numbers[rows[numeric] >= np.partition(rows[real], -3)[-3]]
    for code in np.flatnonzero(word | number | negative):
        text = ids.labels[code].as_py()
        ratio = max(size[code] / max(size[real].max(), 1) for size in sizes) * (rows[code] >= _LEAST_ROWS)
        if word[code]:
            stands_out = spelled("[0-9]")[real].mean() >= _OTHER_FORM
        elif negative[code]:
            stands_out = (~spelled("^-"))[real].mean() >= _OTHER_FORM
        else:
            is_far = np.abs(numbers - float(text.replace("-", ""))).min(initial=np.inf) >= _FAR
            stands_out = is_far and rows[code] > max(np.quantile(rows[real], _AMONG_THE_LARGEST), _LEAST_ROWS)
        if stands_out or ratio >= (_OUTSIZED_IN_A_RANKING if is_ranking and number[code] else _OUTSIZED):
            yield text, int(rows[real].max())


def _periods_active(log: AuditedLog) -> Ints:
    """For each account, how many periods of the log it has rows in. Many people fill more than any one."""
    rows = log.signals.by_user[log.left[log.signals.by_user]]
    ends = np.quantile(glance(log.times), np.linspace(0, 1, _PERIODS))
    users, periods = log.events.users.codes[rows], np.searchsorted(ends, log.times[rows])
    opens = (np.diff(users, prepend=-1) != 0) | (np.diff(periods, prepend=-1) != 0)
    return np.bincount(users[opens], minlength=len(log.events.users.labels))


def skipped_for_a_default_date(log: Log) -> Ints:
    """The rows whose time could not be read as it is 0 or the like. No rule is needed to leave them out."""
    rows = np.flatnonzero(~log.usable)
    rows = rows[log.skip_causes[rows] == UNREADABLE]
    if not len(rows):
        return np.zeros(0, np.int64)
    cells = cast_to_text(plain_array(log.raw.cells[log.rows.roles.time].take(rows)))
    return np.asarray(rows[np.asarray(pc.match_substring_regex(cells, _NO_DATE))])


def _default_dates(log: AuditedLog) -> Iterator[tuple[int, str]]:
    """Each time that stands for an unknown one, with a clause that says why."""
    times, counts = np.unique(log.times[log.left], return_counts=True)
    if len(times) < _LEAST_IDS:
        return
    days = times.astype("datetime64[us]").astype("datetime64[D]")
    # Or the day before, as in 9999-12-31, and in 1970-01-01 west of Greenwich.
    at_new_year = (days + 1 - (days + 1).astype("datetime64[Y]")).astype(int) <= 1
    silences = np.diff(times)
    first = max((n + 1 for n in range(_MOST_DEFAULTS) if silences[n] >= _APART), default=0)
    last = min(
        (len(times) - n - 2 for n in range(_MOST_DEFAULTS) if silences[-n - 1] >= _APART),
        default=len(times) - 1,
    )
    outer = [*range(first), *range(last + 1, len(times))]
    for place in outer:
        if at_new_year[place] or counts[place] >= _LEAST_ROWS:
            distance = max(times[first] - times[place], times[place] - times[last])
            yield int(times[place]), f"{format_duration(distance)} from the rest of the log"
    counts[outer] = 0
    runner_up, top = np.argpartition(counts, -2)[-2:]
    if (
        at_new_year[top]
        and not times[top] % DAY
        and counts[top] >= max(_SPIKE * counts[runner_up], _LEAST_ROWS)
    ):
        yield int(times[top]), f"where no other has over {counts[runner_up]:,}"
