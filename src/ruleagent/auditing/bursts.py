"""Finds imports and scripts within real accounts: runs of items that no one else in the log gets through."""

from collections.abc import Iterator

import numpy as np

from ruleagent.auditing.activity import HABIT, LONGEST_BURST_PAUSE
from ruleagent.auditing.check import AuditedLog, Finding, cell, listed
from ruleagent.auditing.detection import SECOND, format_duration
from ruleagent.core.arrays import Ints
from ruleagent.logs.values import Texts
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Condition, holds, join
from ruleagent.rules.signals.rows import ACTION_BURST, BURST, Runs
from ruleagent.rules.signals.terms import Signal

# For each longest pause, in seconds: the fewest items that make a burst. A person can keep up a shorter run.
_LEAST_ITEMS = {0: 12, 1: 12, 2: 14, 5: 20, 10: 30, LONGEST_BURST_PAUSE // SECOND: 50}
# Where rows come in baskets or by the day, no smaller run of them is a burst.
_LEAST_IN_BASKETS = 50
# A reason names the first column of so few values in which this share of a burst agrees.
_MOST_EVENT_TYPES, _MOSTLY = 20, 0.8


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds the runs that are far longer than the log's own, at each of several paces."""
    if not log.is_dated:
        return
    tests, covered = list[Condition](), np.zeros(len(log.events), bool)
    for seconds, least in _LEAST_ITEMS.items() if log.tick == SECOND or log.has_baskets else ():
        for name in (BURST, ACTION_BURST) if log.has_baskets and seconds else (BURST,):
            runs = log.signals.runs(seconds, name == ACTION_BURST, log.left)
            floor = max(least, _LEAST_IN_BASKETS) if log.has_baskets and name == BURST else least
            if size := _least_outlier(log, runs, floor):
                within = runs.sizes[runs.run_of] >= size
                # A slower pace counts only for as many rows as a burst has, which the quicker ones missed.
                if (~covered[runs.rows[within]]).sum() >= least:
                    tests.append(holds(Signal(name, (float(size), float(seconds)))))
                    covered[runs.rows[within]] = True
    if tests:
        yield _finding(log, join("or", *tests))


def _least_outlier(log: AuditedLog, runs: Runs, least: int) -> int | None:
    """The size from which runs are bursts, if few accounts reach it and a valley parts it from the rest.

    In a crowd's own tail, the runs of over half a size outnumber those that reach it.
    """
    sizes = np.sort(runs.sizes[2 * runs.sizes >= least])
    for size in np.unique(sizes[sizes >= least]).tolist():
        half, start = np.searchsorted(sizes, [size / 2, size])
        if 2 * (start - half) <= len(sizes) - start:
            accounts = np.unique(log.events.users.codes[runs.rows[runs.sizes[runs.run_of] >= size]])
            if len(accounts) <= max(HABIT * len(log.pairs.user_ids), 1):
                return int(min(size, max(least, 2 * sizes[start - 1] if start else 0)))
    return None


def _finding(log: AuditedLog, when: Condition) -> Finding:
    """The finding for all bursts, with a reason for each that gives its date and its kind of event."""
    named = log.name_rows(when)
    users = log.events.users.codes[named]
    rows = named[np.lexsort((log.times[named], users))]
    users, times = np.sort(users), log.times[rows]
    starts = np.append(True, (np.diff(users) != 0) | (np.diff(times) > LONGEST_BURST_PAUSE))
    bursts = np.split(rows, np.flatnonzero(starts)[1:])
    texts = ((name, own) for name, own in log.columns.items() if isinstance(own, Texts))
    categories = {name: own for name, own in texts if 1 < len(own.labels) <= _MOST_EVENT_TYPES}
    reasons = [_describe(log, burst, categories) for burst in bursts]
    largest = sorted(range(len(bursts)), key=lambda place: -len(bursts[place]))
    most = listed(
        f"user {cell(log.events, log.events.roles.user, bursts[n][0])} has {reasons[n]}" for n in largest
    )
    evidence = f"{counted(len(bursts), 'burst')} in {counted(len(np.unique(users)), 'account')}: {most}."
    label = "it is part of an import or a script"
    return Finding(
        label, evidence, when, rows, tuple(f"one of {text}" for text in reasons), np.cumsum(starts) - 1
    )


def _describe(log: AuditedLog, rows: Ints, categories: dict[str, Texts]) -> str:
    """One burst in words: "25 rows, all with event BOOKMARK, in 10 seconds, starting 2016-05-03 14:02:11"."""
    kind = ""
    for name, values in reversed(categories.items()):
        codes = values.codes[rows]
        middle = rows[np.argsort(codes)[len(rows) // 2]]
        if (share := (codes == values.codes[middle]).mean()) >= _MOSTLY and values.codes[middle] >= 0:
            kind = f", {'all' if share == 1 else 'nearly all'} with {name} {cell(log.events, name, middle)},"
    first, span = log.times[rows[0]], int(np.ptp(log.times[rows]))
    pace = f"in {format_duration(span)}, starting {log.moment(first - first % SECOND)}"
    return f"{len(rows):,} rows{kind} {pace if span else f'at once, dated {log.moment(first)}'}"
