"""Finds events that were logged twice, and spares real repeats."""

import re
from collections.abc import Iterator

import numpy as np

from ruleagent.auditing.check import AuditedLog, Finding, codes_of, glance, listed
from ruleagent.auditing.detection import MINUTE, SECOND, format_duration
from ruleagent.core.arrays import Ints, distinct
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.times import DAY
from ruleagent.logs.values import Texts, Values, differs_from
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison, holds, join, write_value
from ruleagent.rules.signals.rows import DUPLICATE, TWIN
from ruleagent.rules.signals.terms import Column, Signal

# A column is a row's own ID, or its time of arrival, if this share of its values differ.
_UNIQUE = 0.9
# On a coarse clock, copies must outnumber the repeats that are a tick or more apart by this much.
_ON_MINUTES, _ON_DATES = 5, 20
# There, more than this share of equal rows may be one row for each unit bought.
_MOST_ON_DATES = 0.1
# Equal rows are units if they are over this share of the log, and so many of them are a third or later.
_AS_UNITS = 0.08
# A retry comes within so many seconds. It must be far more frequent than a repeat in the seconds after.
_RETRIES, _RETRY_EXCESS, _LEAST_RETRIES = (2, 5), 20, 30
# The names of a column that identifies an event, and the seconds within which one may be sent again.
_EVENT_ID, _RESENT = re.compile("(event|message|insert)(id|uuid)|uuid"), DAY // SECOND
# The evidence names a value that has most of the copies, at this multiple of their rate elsewhere.
_CONCENTRATED, _MOST_VALUES = 10, 50


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds events that were sent again under their ID, equal rows, and copies that lack some cells."""
    columns = {name: values for name, values in log.columns.items() if _varies_within_pairs(log, values)}
    # In a basket or on a coarse clock, two IDs may well be two units or two visits. Nobody rates twice.
    if columns and (log.rating_column or (log.tick == SECOND and not log.has_baskets)):
        columns = {name: values for name, values in columns.items() if not _is_row_id(log, values)}
    for name, values in log.columns.items():
        is_id = _EVENT_ID.fullmatch(normalize_name(name)) and not values.missing.any()
        if is_id and _distinct_share(values) >= _UNIQUE / 2:
            alike = columns | {name: values}
            if len(log.signals.repeats(list(alike.values()), log.left, _RESENT)[0]):
                yield _finding(log, _RESENT * log.is_dated, list(alike))
    later, earlier = log.signals.repeats(list(columns.values()), log.left)
    gaps = log.times[later] - log.times[earlier]
    seconds = _retry_seconds(gaps) if log.is_dated and log.tick <= MINUTE else 0
    near = gaps <= seconds * SECOND
    if _are_real_repeats(log, later[near], earlier[near]) or not (
        seconds or _clock_can_tell(log, later, gaps)
    ):
        return
    sparse = _empty_in_copies(log, columns) if log.tick == SECOND else []
    if sparse or near.any():
        yield _finding(log, seconds, list(columns))
    if sparse:
        # No two rows that are left are equal in all these columns, so one of each set of twins stays.
        twin = holds(Signal(TWIN, tuple(Column(name) for name in columns if name not in sparse)))
        when = join("and", *(Comparison(Column(name), "is null") for name in sparse), twin)
        rows = log.name_rows(when)
        evidence = f"{counted(len(rows), 'row')} that repeat another, but without its {listed(sparse)}"
        label = "the same event was logged again, with fewer details"
        yield Finding(label, f"{evidence}{log.dates(rows)}.{_where(log, rows)}", when, rows)


def _finding(log: AuditedLog, seconds: int, columns: list[str]) -> Finding:
    """The finding for the rows that equal one which is at most so many seconds earlier."""
    when = holds(Signal(DUPLICATE, (*[float(seconds)] * bool(seconds), *map(Column, columns))))
    rows, at_once = log.name_rows(when), log.events.times is not None and not seconds
    same = listed(["user", "item", *["time"] * at_once, *columns], most=6)
    evidence = f"{counted(len(rows), 'row')} with the same {same} as an earlier one"
    evidence += f", at most {format_duration(seconds * SECOND)} after it" * bool(seconds)
    return Finding(
        "the same event was logged twice", f"{evidence}{log.dates(rows)}.{_where(log, rows)}", when, rows
    )


def _varies_within_pairs(log: AuditedLog, values: Values) -> bool:
    rows = log.signals.in_repeated_pairs
    before = np.arange(len(rows)) - np.append(False, np.diff(log.signals.pair_keys(rows)) == 0)[: len(rows)]
    return bool(differs_from(values.take(rows), before).any())


def _distinct_share(values: Values) -> float:
    """The number of a column's distinct values, as a share of its rows. For numbers, in a sample."""
    if isinstance(values, Texts):
        return len(values.labels) / len(values.codes)
    numbers = values.values[glance(np.arange(len(values.values)))]
    return len(np.unique(numbers)) / len(numbers)


def _is_row_id(log: AuditedLog, values: Values) -> bool:
    """Whether a column names each row, or stamps its arrival. A measure does neither."""
    if (share := _distinct_share(values)) < _UNIQUE or isinstance(values, Texts):
        return share >= _UNIQUE
    rows = glance(np.arange(len(log.events)))
    numbers = values.values[rows[np.argsort(log.times[rows], kind="stable")]]
    if share == 1 and not (numbers % 1).any():
        return True
    return bool(np.corrcoef(np.argsort(numbers), np.arange(len(numbers)))[0, 1] > _UNIQUE)


def _are_real_repeats(log: AuditedLog, later: Ints, earlier: Ints) -> bool:
    """Whether equal rows differ in an ignored column, or are one row for each unit bought."""
    both = np.append(later, earlier)
    for values in (values for values in log.ignored if len(later) and not _is_row_id(log, values)):
        if differs_from(values.take(both), np.roll(np.arange(len(both)), len(later))).mean() > 1 - _UNIQUE:
            return True
    # A fault in the logging makes twos. People also buy three or four of a thing.
    thirds, many = np.isin(earlier, later).sum(), len(later) > _AS_UNITS * len(log.events)
    return bool(many and thirds > _AS_UNITS * len(later) and not (log.quantity_column or log.rating_column))


def _clock_can_tell(log: AuditedLog, later: Ints, gaps: Ints) -> bool:
    """Whether equal rows at one time cannot be real repeats, which would also fall on other ticks."""
    copies = later[gaps == 0]
    # Part of a log may have only dates.
    if log.tick == SECOND and 2 * (log.times[copies] % DAY == 0).sum() <= len(copies):
        return True
    if log.tick == MINUTE:
        return len(copies) > _ON_MINUTES * int((gaps == MINUTE).sum())
    # With neither times nor other columns, a real repeat would look just the same.
    if log.events.times is None and not log.columns:
        return False
    loaded_twice = len(distinct(np.append(copies, log.signals.repeats([], log.left, 0)[1]))) == log.left.sum()
    # A return is no repeat of its order.
    units = log.quantity_column
    orders = log.left & ~(log.matcher.numbers(Column(units)) < 0) if units else log.left
    others = len(log.signals.repeats([], orders)[0]) - orders[copies].sum()
    few = len(copies) <= _MOST_ON_DATES * len(log.events) or log.rating_column is not None
    return bool(loaded_twice) or (few and len(copies) > _ON_DATES * int(others))


def _retry_seconds(gaps: Ints) -> int:
    """The time within which equal rows follow each other far more often than a little later, or 0."""
    found = 0
    for seconds in _RETRIES:
        soon, after = np.histogram(gaps, np.array([found, seconds, 10 * seconds]) * SECOND + 1)[0]
        if soon >= max(_LEAST_RETRIES, _RETRY_EXCESS * after * (seconds - found) / (9 * seconds)):
            found = seconds
    return found


def _empty_in_copies(log: AuditedLog, columns: dict[str, Values]) -> list[str]:
    """The columns in which rows of one moment nearly always differ only by one of them being empty."""
    later, earlier = log.signals.repeats([], log.left, within=0)
    both, other = (
        np.append(later, earlier),
        np.append(np.arange(len(later)) + len(later), np.arange(len(later))),
    )
    lacking, differing = {}, {}
    for name, values in ((name, values.take(both)) for name, values in columns.items()):
        differing[name] = differs_from(values, other)
        lacking[name] = differing[name] & (values.missing | values.missing[other])
    sparse = [name for name in columns if lacking[name].sum() > _UNIQUE * differing[name].sum()]
    # A purchase that has a price, beside a view that has none, differs in another column too.
    twins = np.logical_and.reduce([lacking[name] if name in sparse else ~differing[name] for name in columns])
    return sparse if sparse and twins.sum() >= 2 * _LEAST_RETRIES else []


def _where(log: AuditedLog, rows: Ints) -> str:
    """A sentence on the value of a column, such as a surface, under which most copies are logged, if any."""
    best, sentence = float(_CONCENTRATED), ""
    for name, values in log.columns.items() if len(rows) >= _LEAST_RETRIES else ():
        codes, labels = codes_of(values, _MOST_VALUES) or (np.full(len(log.events), -1), [])
        counts = np.bincount(codes[rows] + 1)
        top, copies = int(counts.argmax()) - 1, int(counts.max())
        size = int((codes == top).sum())
        rate, elsewhere = copies / size, (len(rows) - copies + 1) / (len(codes) - size + 1)
        if top >= 0 and 2 * copies > len(rows) and 2 * size < len(codes) and rate / elsewhere > best:
            best, test = rate / elsewhere, f"{name} = {write_value(labels[top])}"
            sentence = f" {copies / len(rows):.0%} of them have {test}, where {rate:.0%} of rows are copies."
    return sentence
