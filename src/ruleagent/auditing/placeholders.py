"""Finds IDs that stand for many people or for no item, such as `guest`, and dates that stand for none."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.auditing.check import AuditedLog, Finding, glance, shown
from ruleagent.auditing.detection import format_duration
from ruleagent.core.arrays import Ints, Mask
from ruleagent.logs.formats.cells import cast_to_text, plain_array
from ruleagent.logs.log import UNREADABLE, Log
from ruleagent.logs.times import DAY
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.signals.terms import Column

_WORDS = (
    "guest|anon(ymous)?|unknown|undefined|unregistered|null|none|nil|nan|n/?a|not.?set|missing|default|empty"
)
# Not \W, which in Arrow also matches the letters of other scripts.
_SIGNS = r"[[:punct:]\s]*"
_WORD = rf"(?i)^{_SIGNS}(({_WORDS})([ _-]?(user|customer|visitor|item|product|id))?|object Object)?{_SIGNS}$"
_NEGATIVE = r"^-(1|9+)(\.0)?$"
# These may also be real: zeros, nines, the limits of integers and of UUIDs, and names with such a word.
_DOUBTFUL = (
    r"(?i)^([a-z_-]*0[0-]*|9{4,}|2147483647|4294967295|f[f-]{7,})(\.0)?$"
    r"|guest|anonym|unknown|logged.?out|^no.?(user|customer|item|product|id)"
)
# An ID stands out if this share of the others are of another form.
_OTHER_FORM = 0.95
# It is outsized at this multiple of the next largest; or at the second, where it may be a bestseller.
_OUTSIZED, _OUTSIZED_FOR_A_HIT = 1.5, 5
# Among so many accounts, this multiple is too much for one person, whatever the spelling.
_MANY_ACCOUNTS, _OUTSIZED_FOR_ANY = 200, 10
# A number that lies this many usual steps from the other IDs need only be among the largest.
_FAR, _AMONG_THE_LARGEST = 100, 0.99
# Less says nothing of sizes.
_LEAST_IDS, _LEAST_ROWS = 20, 30
# A default date is a year from all other rows, and ten times as far as they are from each other. Or it holds
# ten times the rows of any other moment.
_APART, _TENFOLD = 365, 10
_NO_DATE = r"^\s*(-1|0|0000|0001|9999)([-/.][-/.0-9]*)?([ T].*)?$"
# The log's time is cut into so many periods, of equally many rows.
_PERIODS = 2000
# A log has no more of them at either end.
_MOST_DEFAULTS = 3
MANY_PEOPLE = "its user ID stands for many people"


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds the IDs that are both spelled and used like placeholders, and then the default dates."""
    roles = log.events.roles
    for name, ids, noun in ((roles.user, log.events.users, "user"), (roles.item, log.events.items, "item")):
        label, of_users = MANY_PEOPLE if noun == "user" else "its item ID stands for no item", noun == "user"
        sizes = np.bincount(ids.codes[log.left], minlength=len(ids.labels))
        periods = partial(periods_active, log) if of_users and log.events.times is not None else None
        for text, largest in list(placeholder_ids(ids.labels, sizes, periods, of_users)):
            rows = log.name_rows(when := Comparison(Column(name), "=", text))
            days = f" on {counted(len(np.unique(log.times[rows] // DAY)), 'day')}" * log.is_dated
            evidence = f"The {noun} {shown(text)!r} has {counted(len(rows), 'row')}{days}{log.dates(rows)}."
            yield Finding(label, f"{evidence} The largest real {noun} has {largest:,}.", when, rows)
    for time, why in list(_default_dates(log)) if log.is_dated else ():
        rows = log.name_rows(when := Comparison(Column(str(roles.time)), "=", time))
        evidence = f"{counted(len(rows), 'row')} with the time {time}, {why}."
        yield Finding("its time is a default, and not when it happened", evidence, when, rows)


def placeholder_ids(
    ids: pa.Array, rows: Ints, periods: Callable[[], Ints] | None, of_users: bool
) -> Iterator[tuple[str, int]]:
    """Each placeholder among IDs that have so many rows, with the rows of the largest real one."""

    def spelled(pattern: str) -> Mask:
        return np.asarray(pc.match_substring_regex(ids, pattern))

    word, negative, doubtful = (spelled(pattern) & (rows > 0) for pattern in (_WORD, _NEGATIVE, _DOUBTFUL))
    real = (rows > 0) & ~(word | negative | doubtful)
    if real.sum() < _LEAST_IDS:
        return
    second, first = np.sort(rows[real])[-2:]
    if of_users and real.sum() >= _MANY_ACCOUNTS and first >= _OUTSIZED_FOR_ANY * second:
        doubtful, real = doubtful | (rows == first), real & (rows < first)
    if not len(suspects := np.flatnonzero(word | negative | doubtful)):
        return
    sizes = [rows, periods()] if periods else [rows]
    numeric = real & spelled(r"^[0-9]+(\.0)?$")
    numbers = ids.filter(numeric).cast(pa.float64()).to_numpy()
    # Where IDs count up from 0, the first may be the largest: users by rank, or items by first appearance.
    rivals = numbers[rows[numeric] >= np.sort(rows[real])[-3]] if of_users else numbers
    step = np.median(np.diff(np.sort(numbers))) if len(numbers) > 1 else 0
    for code in suspects:
        text = ids[code].as_py()
        ratio = max(size[code] / max(size[real].max(), 1) for size in sizes) * (rows[code] >= _LEAST_ROWS)
        number = float(text) if re.fullmatch(r"[0-9]+(\.0)?", text) else None
        if word[code] or negative[code]:
            stands_out = (spelled("[0-9]") if word[code] else ~spelled("^-"))[real].mean() >= _OTHER_FORM
        else:
            is_far = number is not None and np.abs(numbers - number).min(initial=np.inf) >= _FAR * step
            stands_out = is_far and rows[code] > max(np.quantile(rows[real], _AMONG_THE_LARGEST), _LEAST_ROWS)
        if stands_out or ratio >= (_OUTSIZED_FOR_A_HIT if number == 0 and 1 in rivals else _OUTSIZED):
            yield text, int(rows[real].max())


def periods_active(log: AuditedLog) -> Ints:
    """For each account, how many periods of the log it has rows in. Many people fill more than any one."""
    rows = log.signals.by_user[log.left[log.signals.by_user]]
    ends = np.quantile(glance(log.times), np.linspace(0, 1, _PERIODS))
    users, periods = log.events.users.codes[rows], np.searchsorted(ends, log.times[rows])
    opens = (np.diff(users, prepend=-1) != 0) | (np.diff(periods, prepend=-1) != 0)
    return np.bincount(users[opens], minlength=len(log.events.users.labels))


def skipped_for_a_default_date(log: Log) -> Ints:
    """The rows whose time could not be read as it is 0 or the like. No rule is needed to leave them out."""
    rows = log.skipped_for(UNREADABLE)
    if not len(rows):
        return np.zeros(0, np.int64)
    cells = cast_to_text(plain_array(log.raw.cells[log.rows.roles.time].take(rows)))
    return np.asarray(rows[np.asarray(pc.match_substring_regex(cells, _NO_DATE))])


def _default_dates(log: AuditedLog) -> Iterator[tuple[str, str]]:
    """Each day or moment that stands for an unknown time, as a rule writes it, and a clause saying why."""
    times, counts = np.unique(log.times[log.left], return_counts=True)
    days, day_of = np.unique(times // DAY, return_inverse=True)
    if len(times) < _LEAST_IDS:
        return
    # Or the day before, as in 9999-12-31, and in 1970-01-01 west of Greenwich.
    next_days = (days + 1).astype("datetime64[D]")
    at_new_year = (next_days - next_days.astype("datetime64[Y]")).astype(int) <= 1
    apart = np.flatnonzero(np.diff(days) >= max(_APART, _TENFOLD * np.median(np.diff(times)) / DAY))
    middle = day_of[len(times) // 2]
    first = apart[apart < min(_MOST_DEFAULTS, middle)].max(initial=-1) + 1
    last = apart[apart >= max(len(days) - 1 - _MOST_DEFAULTS, middle)].min(initial=len(days) - 1)
    for day in (*range(first), *range(last + 1, len(days))):
        own = counts[day_of == day]
        # Among dates, any other day may be a real one, such as that of a pilot.
        if at_new_year[day] or (log.tick < DAY and len(own) == 1 and own[0] >= _LEAST_ROWS):
            distance = format_duration(max(days[first] - days[day], days[day] - days[last]) * DAY)
            yield str(next_days[day] - 1), f"{distance} from the rest of the log"
    counts[(day_of < first) | (day_of > last)] = 0
    runner_up, top = np.argpartition(counts, -2)[-2:]
    is_spike = counts[top] >= max(_TENFOLD * counts[runner_up], _LEAST_ROWS)
    if is_spike and at_new_year[day_of[top]] and not times[top] % DAY:
        yield log.moment(times[top]), f"where no other has over {counts[runner_up]:,}"
