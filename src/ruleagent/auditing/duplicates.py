"""Finds events that were logged twice, and spares real repeats."""

from collections.abc import Iterator

import numpy as np

from ruleagent.auditing.check import AuditedLog, Finding, codes_of, counted, glance, listed
from ruleagent.auditing.detection import MINUTE, SECOND
from ruleagent.core.arrays import Ints
from ruleagent.logs.values import Texts, Values, differs_from
from ruleagent.rules.conditions import Comparison, holds, join, write_value
from ruleagent.rules.signals.rows import DUPLICATE, TWIN
from ruleagent.rules.signals.terms import Column, Signal

# A column is a row's own ID, or its time of arrival, if this share of its values differ.
_UNIQUE = 0.9
# On a coarse clock, copies must outnumber the repeats that are a tick or more apart by this much.
_ON_MINUTES, _ON_DATES = 5, 20
# There, more than this share of equal rows may be one row for each unit bought.
_MOST_ON_DATES = 0.1
# A retry comes within so many seconds. It must be far more frequent than a repeat in the seconds after.
_RETRY, _AFTER_RETRY, _RETRY_EXCESS, _LEAST_RETRIES = 2, 20, 20, 30
# The evidence names a value that has most of the copies, at this multiple of their rate elsewhere.
_CONCENTRATED, _MOST_VALUES = 10, 50


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds exact copies of a row, copies that follow within seconds, and copies that lack some cells."""
    columns = _columns_that_tell_events_apart(log)
    later, earlier = log.signals.repeats(list(columns.values()), log.left)
    gaps = log.times[later] - log.times[earlier]
    seconds = _RETRY if log.is_dated and log.tick <= MINUTE and _are_retries(gaps) else 0
    if log.tick > SECOND and not seconds and not _are_copies_on_a_coarse_clock(log, columns, gaps):
        return
    sparse = _empty_in_copies(log, columns) if log.tick == SECOND else []
    if not (sparse or (gaps <= seconds * SECOND).any()):
        return
    when = holds(Signal(DUPLICATE, (*[float(seconds)] * bool(seconds), *map(Column, columns))))
    rows, timed = log.name_rows(when), log.events.times is not None
    same = listed(["user", "item", *["time"] * (timed and not seconds), *columns], most=6)
    evidence = f"{counted(len(rows), 'row')} with the same {same} as an earlier one"
    evidence += f", at most {seconds} seconds after it" * bool(seconds)
    yield Finding(
        "the same event was logged twice", f"{evidence}{log.dates(rows)}.{_where(log, rows)}", when, rows
    )
    if sparse:
        # No two rows that are left are equal in all these columns, so one of each set of twins stays.
        twin = holds(Signal(TWIN, tuple(Column(name) for name in columns if name not in sparse)))
        when_empty = join("and", *(Comparison(Column(name), "is null") for name in sparse), twin)
        rows = log.name_rows(when_empty)
        evidence = f"{counted(len(rows), 'row')} that repeat another, but without its {listed(sparse)}"
        label = "the same event was logged again, with fewer details"
        yield Finding(label, f"{evidence}{log.dates(rows)}.{_where(log, rows)}", when_empty, rows)


def _columns_that_tell_events_apart(log: AuditedLog) -> dict[str, Values]:
    """The columns that vary within some pair, but for those that a second logging would fill afresh."""
    rows = log.signals.in_repeated_pairs
    before = np.arange(len(rows)) - np.append(False, np.diff(log.signals.pair_keys(rows)) == 0)[: len(rows)]
    varying = {name: own for name, own in log.columns.items() if differs_from(own.take(rows), before).any()}
    # In a basket or on a coarse clock, two IDs may well be two units or two visits.
    if log.tick > SECOND or not varying or log.has_baskets:
        return varying
    return {name: values for name, values in varying.items() if not _is_row_id(log, values)}


def _is_row_id(log: AuditedLog, values: Values) -> bool:
    """Whether a column names each row, or stamps its arrival. A measure does neither."""
    if isinstance(values, Texts):
        return len(values.labels) >= _UNIQUE * len(log.events)
    rows = glance(np.arange(len(log.events)))
    numbers = values.values[rows[np.argsort(log.times[rows], kind="stable")]]
    if (distinct := len(np.unique(numbers)) / len(numbers)) < _UNIQUE or (numbers % 1 != 0).any():
        return False
    return distinct == 1 or bool(np.corrcoef(np.argsort(numbers), np.arange(len(numbers)))[0, 1] > _UNIQUE)


def _are_copies_on_a_coarse_clock(log: AuditedLog, columns: dict[str, Values], gaps: Ints) -> bool:
    """Whether equal rows are too many to be real repeats, which would also fall on other ticks."""
    copies = int((gaps == 0).sum())
    if log.tick == MINUTE:
        return copies > _ON_MINUTES * int((gaps == MINUTE).sum())
    others = len(log.signals.repeats([], log.left)[0]) - copies
    # With neither times nor other columns, a real repeat would look just the same.
    can_tell = log.events.times is not None or bool(log.columns)
    few = copies <= _MOST_ON_DATES * len(log.events) or log.rating_column is not None
    return can_tell and few and copies > _ON_DATES * others


def _are_retries(gaps: Ints) -> bool:
    """Whether equal rows follow each other within a second or two far more often than a little later."""
    soon = int(((gaps > 0) & (gaps <= _RETRY * SECOND)).sum())
    after = int(((gaps > _RETRY * SECOND) & (gaps <= _AFTER_RETRY * SECOND)).sum())
    return soon >= max(_LEAST_RETRIES, _RETRY_EXCESS * after * _RETRY / (_AFTER_RETRY - _RETRY))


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
