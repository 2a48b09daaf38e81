"""Finds periods when the logging changed: a flood of rows, a gap, or a value that vanishes.

Each is judged against the same hours of nearby days and weeks, which spares nights and weekends.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.ndimage import percentile_filter

from ruleagent.auditing.check import AuditedLog, Finding, codes_of
from ruleagent.auditing.detection import HOUR, format_duration
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.times import DAY, end_of_log
from ruleagent.logs.values import Numbers
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import write_value

_WEEK = 7 * DAY
# Less could be chance, or a few people.
_LEAST_ROWS, _LEAST_ACCOUNTS = 100, 20
# Bounds on the work and on the list: periods that are looked at, findings of each kind, and years.
_MOST_TRIED, _MOST_FOUND, _MOST_YEARS = 200, 5, 50

# For each length of period: how many times the usual rows make a flood. A sale or a holiday brings fewer.
_FLOOD = {HOUR: 15, 6 * HOUR: 10, DAY: 6}
# Where each account has this many times its usual rows, that suffices: a holiday brings more accounts.
_REPLAY = 3
# If so few accounts have half of the rows, those are bursts.
_FEW_ACCOUNTS = 5

# A gap loses half a day's rows, or so many.
_ENOUGH_LOST = 500
# A weekday is a day off with under this share of the busiest's rows. A holiday is then this long at most.
_DAY_OFF, _LONG_WEEKEND = 0.3, 5 * DAY
# In days: a break that takes in the last week of December is a holiday too, up to this length.
_LAST_WEEK, _LONGEST_BREAK = 8, 21

# A value has vanished if it is missed for this many times as long as in its other absences, but for a few.
_TIMES_LONGER, _OTHER_ABSENCES = 4, _MOST_FOUND + 1
# It is in this share of accounts' days, would have been in so many, and is there in this share of the log.
_LEAST_SHARE, _LEAST_MISSED, _LEAST_PRESENT = 0.02, 30, 0.7
# A value that never comes back, or a rare one, may have been retired. It condemns no more rows than this.
_COMMON, _MOST_FOR_RETIRED = 0.1, 0.03
_MOST_VALUES = 50


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds floods, then gaps, and then vanished values."""
    if not log.is_dated or log.left.sum() < _LEAST_ROWS:
        return
    rows = np.flatnonzero(log.left).astype(np.int32)
    end = end_of_log(log.times[rows])
    rows = rows[(log.times[rows] <= end) & (log.times[rows] > end - _MOST_YEARS * 365 * DAY)]
    timeline = _Timeline(log, rows[np.argsort(log.times[rows], kind="stable")])
    for findings in (timeline.floods(), timeline.gaps(), timeline.vanished_values()):
        yield from islice(findings, _MOST_FOUND)


class _Timeline:
    """A log's rows in order of time, and the periods that have been found in it."""

    def __init__(self, log: AuditedLog, rows: Ints) -> None:
        self._log, self._rows, self._times = log, rows, log.times[rows]
        self._periods = list[tuple[int, int]]()
        # Rows are counted in bins of `step`, from `origin`.
        self._step = DAY if log.tick == DAY else HOUR
        self._origin = int(self._times[0] - self._times[0] % DAY)

    def _during(self, start: int, end: int) -> slice:
        """The places of the rows from `start` until before `end`."""
        return slice(*np.searchsorted(self._times, [start, end]))

    def _accounts(self, start: int, end: int) -> Ints:
        """The number of rows of each account that has any in a period, from the least."""
        users = self._log.events.users.codes[self._rows[self._during(start, end)]]
        return np.sort(np.unique(users, return_counts=True)[1])

    def _is_new(self, first: int, last: int) -> bool:
        return not any(start <= last and first <= end for start, end in self._periods)

    def _in_words(self, first: int, last: int) -> str:
        start, end = (self._log.moment(time)[:16] for time in (first, last))
        return f"on {start}" if start == end else f"from {start} to {end}"

    def _finding(self, label: str, evidence: str, first: int, last: int) -> Finding:
        when = self._log.between(first, last)
        return Finding(label, evidence, when, self._log.name_rows(when))

    def floods(self) -> Iterator[Finding]:
        """The periods in which many accounts have many times their usual rows, the largest first."""
        step, per_day = self._step, DAY // self._step
        counts = np.bincount((self._times - self._origin) // step).astype(float)
        usual, candidates = _usual_counts(counts, per_day), []
        for length in (length for length in _FLOOD if length >= step):
            window = np.ones(length // step)
            found, expected = (np.convolve(own, window)[len(window) - 1 :] for own in (counts, usual))
            least = np.maximum(
                (_REPLAY if length == DAY else _FLOOD[length]) * expected, expected + _LEAST_ROWS
            )
            candidates += [
                (expected[at] - found[at], found[at] / expected[at], at, length)
                for at in np.flatnonzero(found >= least)
            ]
        for _, ratio, at, length in sorted(candidates)[: _MOST_TRIED * per_day]:
            start = int(self._origin + at * step)
            if self._is_new(start, start + length - 1) and self._is_flood(start, length, ratio):
                first, last, normal = self._edges(start, start + length, ratio, usual)
                count = len(self._times[self._during(first, last + 1)])
                if self._is_new(first, last) and count >= _LEAST_ROWS:
                    self._periods.append((first, last))
                    evidence = (
                        f"{count:,} rows {self._in_words(first, last)}, where about {normal:,.0f} are usual."
                    )
                    yield self._finding("it was logged in a flood of rows", evidence, first, last)

    def _is_flood(self, start: int, length: int, ratio: float) -> bool:
        """Whether a period with `ratio` times the usual rows is no holiday, and no few accounts' bursts."""
        own = self._accounts(start, start + length)
        if len(own) < _LEAST_ACCOUNTS or 2 * own[-_FEW_ACCOUNTS:].sum() > own.sum():
            return False
        nearby = [self._accounts(start + days * DAY, start + length + days * DAY) for days in (-7, -3, 3, 7)]
        usual = np.concatenate(nearby)
        return ratio >= _FLOOD[length] or (len(usual) > 0 and np.median(own) >= _REPLAY * np.median(usual))

    def _edges(self, start: int, end: int, ratio: float, usual: Floats) -> tuple[int, int, float]:
        """The likeliest first and last time of a flood around this period, and the rows usual for it."""
        times, counts = np.unique(self._times[self._during(start - _WEEK, end + _WEEK)], return_counts=True)
        so_far = np.append(0, np.cumsum(usual))
        before, until = (
            np.interp((times + tick - self._origin) / self._step, np.arange(len(so_far)), so_far)
            for tick in (0, self._log.tick)
        )
        # The log-likelihood ratio of a Poisson process at the flood's rate, against the usual one.
        gained = np.cumsum(counts) * np.log(ratio)
        opening = np.where(times < end, gained - counts * np.log(ratio) - (ratio - 1) * before, np.inf)
        closing = np.where(times >= start, gained - (ratio - 1) * until, -np.inf)
        last = int((closing - np.minimum.accumulate(opening)).argmax())
        first = int(opening[: last + 1].argmin())
        return int(times[first]), int(times[last]), until[last] - before[first]

    def gaps(self) -> Iterator[Finding]:
        """The silences in which the weeks before and after have many rows, the longest first."""
        times, tick, span = self._times, self._log.tick, np.ptp(self._times)
        weekdays = np.bincount(times // DAY % 7, minlength=7)
        has_days_off = span > _WEEK and weekdays.min() < _DAY_OFF * weekdays.max()
        least = np.clip(len(times) / 2 / max(span / DAY, 1), _LEAST_ROWS, _ENOUGH_LOST)
        cycle, silences = _WEEK if span >= 3 * _WEEK else DAY, np.diff(times)
        long = np.flatnonzero(silences >= HOUR + tick)
        for place in long[np.argsort(-silences[long], kind="stable")[:_MOST_TRIED]]:
            start, end = int(times[place] + tick), int(times[place + 1])
            if (has_days_off and end - start <= _LONG_WEEKEND) or _is_winter_break(start, end):
                continue
            shift = -(-(end - start) // cycle) * cycle
            nearby = [self._accounts(start + way, end + way) for way in (-shift, shift)]
            usual = min(int(own.sum()) for own in nearby)
            if usual >= least and min(map(len, nearby)) >= _LEAST_ACCOUNTS:
                period = f"for {format_duration(end - start)}, {self._in_words(start, end - tick)}"
                yield Finding("nothing was logged", f"No row {period}, where {usual:,} or more are usual.")

    def vanished_values(self) -> Iterator[Finding]:
        """The periods in which a common value is missing. Time is counted in accounts' days."""
        log, label = self._log, "it was logged while a common value was missing"
        rows = log.signals.by_user
        users, dates = log.events.users.codes[rows], log.times[rows] // DAY
        opens_a_day = log.signals.mask_of(
            rows[(np.diff(users, prepend=-1) != 0) | (np.diff(dates, prepend=0) != 0)]
        )
        days = self._times[opens_a_day[self._rows]]
        for words, has in self._common_values():
            seen = np.append(self._times[has], self._times[-1] + 1)
            absences = np.searchsorted(days, seen[1:]) - np.searchsorted(days, seen[:-1], "right")
            longest = np.argpartition(absences, -_OTHER_ABSENCES)[-_OTHER_ABSENCES:]
            least = max(_TIMES_LONGER * absences[longest].min(), _LEAST_MISSED)
            for place in np.sort(longest[absences[longest] >= least]):
                present = len(days) - np.searchsorted(days, seen[0]) - absences[longest].sum()
                having = log.events.users.codes[self._rows[has]] + (self._times[has] // DAY << 32)
                share = len(np.unique(having)) / max(present, 1)
                inside = self._times[self._during(seen[place] + 1, seen[place + 1])]
                first, last = int(inside[0]), int(inside[-1])
                is_missed = share >= _LEAST_SHARE and share * absences[place] >= _LEAST_MISSED
                if is_missed and present >= _LEAST_PRESENT * len(days) and self._is_new(first, last):
                    self._periods.append((first, last))
                    evidence = f"None of the {counted(len(inside), 'row')} {self._in_words(first, last)} has "
                    evidence += f"{words}, as {has.sum() / (len(has) - len(inside)):.0%} of the others do."
                    may_be_retired = place == len(absences) - 1 or share < _COMMON
                    spared = may_be_retired and len(inside) > _MOST_FOR_RETIRED * len(has)
                    yield Finding(label, evidence) if spared else self._finding(label, evidence, first, last)

    def _common_values(self) -> Iterator[tuple[str, Mask]]:
        """Each thing that many rows have, in words and as a mask: a filled cell, a category, or an amount."""

        def traits(name: str) -> Iterator[tuple[str, Mask]]:
            values = self._log.columns[name].take(self._rows)
            yield f"a value for {name}", ~values.missing
            if category := codes_of(values, _MOST_VALUES):
                codes, labels = category
                yield from (
                    (f"{name} = {write_value(own)}", codes == code) for code, own in enumerate(labels)
                )
            elif isinstance(values, Numbers):
                yield f"a {name} other than 0", np.abs(values.values) > 0

        every = (trait for name in self._log.columns for trait in traits(name))
        return ((words, mask) for words, mask in every if _LEAST_ROWS <= mask.sum() < len(mask))


def _usual_counts(counts: Floats, per_day: int) -> Floats:
    """For each bin, the median count at its hour in the week on either side, on days that have rows."""
    by_day = np.pad(counts, (0, -len(counts) % per_day)).reshape(-1, per_day)
    totals = by_day.sum(axis=1, keepdims=True)
    padded = np.pad(np.where(totals > 0, by_day, np.nan), ((7, 7), (0, 0)), constant_values=np.nan)
    nearby = np.array([padded[day:][: len(by_day)] for day in range(15) if day != 7])
    known = (~np.isnan(nearby)).sum(axis=0, keepdims=True)
    median = np.take_along_axis(np.sort(nearby, axis=0), known // 2, axis=0)[0]
    # A weekly peak is usual too. And neither a night nor a lull may make a flood of an ordinary day's rows.
    ordinary = percentile_filter(totals, 75, (57, 1), mode="mirror").clip(1) / 3 / per_day
    usual = np.fmax(np.fmax(median, np.fmin(nearby[0], nearby[-1])), ordinary)
    # With too few days to compare, nothing is unusual.
    return np.asarray(np.where(known[0] >= 4, usual, np.maximum(by_day, usual)).ravel()[: len(counts)])


def _is_winter_break(start: int, end: int) -> bool:
    """Whether a period is short enough for a holiday, and takes in Christmas or the New Year."""
    shifted = np.arange(start // DAY, end // DAY + 1).astype("datetime64[D]") + _LAST_WEEK
    days_of_year = (shifted - shifted.astype("datetime64[Y]")).astype(int)
    return len(shifted) <= _LONGEST_BREAK and bool((days_of_year <= _LAST_WEEK).any())
