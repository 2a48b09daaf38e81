"""Signals from a numeric column: over a pair's events, and beside its user's or item's other pairs."""

import re
from functools import partial

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.events import Pairs
from ruleagent.logs.values import Texts
from ruleagent.rules.signals.terms import Definition

OVER_EVENTS = ("min", "max", "sum")
AGAINST_MEDIANS = ("vs_user", "vs_item")
GROUP_MEANS = ("user_mean", "item_mean")
_SEPARATOR, _WRAPPING = re.compile("[|;,]"), " []{}'\""
_column_signal = partial(Definition, needs="column", parameters=("column",))


def rounded(values: Floats) -> Floats:
    """Rounds to nine decimals, so that the order of an engine's additions cannot tip a comparison."""
    return np.asarray(np.rint(values * 1e9) / 1e9)


def _rounded_sql(formula: str) -> str:
    return f"ROUND(({formula}) * 1e9) / 1e9"


def group_medians(values: Floats, groups: Ints) -> Floats:
    """The median of each group's present values, and NaN for a group that has none."""
    ordered, sizes = np.append(values[np.lexsort((values, groups))], np.nan), np.bincount(groups)
    present = np.bincount(groups[~np.isnan(values)], minlength=len(sizes))
    low, high = (np.cumsum(sizes) - sizes + middle // 2 for middle in (present - 1, present))
    return np.where(present > 0, (ordered[low] + ordered[high]) / 2, np.nan)


def less_group_median(values: Floats, groups: Ints) -> Floats:
    """Each value minus the median of its group. Missing values are left out of it, and stay missing."""
    return np.asarray(values - group_medians(values, groups)[groups])


def _group_mean(values: Floats, groups: Ints) -> Floats:
    """For each value, the mean of the present values of its group."""
    present = np.bincount(groups, ~np.isnan(values))
    totals = np.bincount(groups, np.nan_to_num(values))
    return np.where(present > 0, rounded(totals / np.maximum(present, 1)), np.nan)[groups]


def _sum_over_events(values: Floats, pairs: Pairs) -> Floats:
    totals = np.add.reduceat(np.nan_to_num(values)[pairs.order], pairs.starts)
    return np.where(pairs.any_event(~np.isnan(values)), rounded(totals), np.nan)


COLUMN_SIGNALS = (
    _column_signal(
        "min",
        "the least {} among the pair's events",
        lambda values, pairs: np.fmin.reduceat(values[pairs.order], pairs.starts),
        sql="lowest",
    ),
    _column_signal(
        "max",
        "the greatest {} among the pair's events",
        lambda values, pairs: np.fmax.reduceat(values[pairs.order], pairs.starts),
        sql="highest",
    ),
    _column_signal(
        "sum",
        "the total {} of the pair's events",
        _sum_over_events,
        sql=_rounded_sql("total"),
    ),
    _column_signal(
        "vs_user",
        "the pair's {} less its user's median",
        lambda values, pairs: rounded(less_group_median(pairs.latest(values), pairs.interactions.users)),
        sql=_rounded_sql("latest - median(latest) OVER (PARTITION BY u)"),
    ),
    _column_signal(
        "vs_item",
        "the pair's {} less its item's median",
        lambda values, pairs: rounded(less_group_median(pairs.latest(values), pairs.interactions.items)),
        sql=_rounded_sql("latest - median(latest) OVER (PARTITION BY i)"),
    ),
    _column_signal(
        "user_mean",
        "the mean {} over the user's pairs",
        lambda values, pairs: _group_mean(pairs.latest(values), pairs.interactions.users),
        sql=_rounded_sql("avg(latest) OVER (PARTITION BY u)"),
    ),
    _column_signal(
        "item_mean",
        "the mean {} over the item's pairs",
        lambda values, pairs: _group_mean(pairs.latest(values), pairs.interactions.items),
        sql=_rounded_sql("avg(latest) OVER (PARTITION BY i)"),
    ),
)


def listed_labels(values: Texts, most: int) -> list[str]:
    """The labels in cells such as `Action|Horror` that `contains` can test, unless there are over `most`."""
    labels: set[str] = set()
    for cell in values.labels:
        labels.update(filter(None, (part.strip(_WRAPPING) for part in _SEPARATOR.split(cell.as_py()))))
        if len(labels) > most:
            return []
    has_lists = any(_SEPARATOR.search(cell.as_py()) for cell in values.labels)
    if len(labels) >= len(values.labels) or not has_lists:
        return []
    # Within another label, as 3 is in 39, one would match more than it says.
    alone = (label for label in labels if sum(label in other for other in labels) == 1)
    return sorted(label for label in alone if any(map(str.isalpha, label)))
