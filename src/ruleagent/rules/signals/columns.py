"""Signals from a numeric column: over a pair's events, and beside its user's or item's other pairs."""

import re

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.events import Pairs
from ruleagent.logs.values import Texts
from ruleagent.rules.signals.terms import Definition

OVER_EVENTS = ("min", "max", "sum")
AGAINST_MEDIANS = ("vs_user", "vs_item")
GROUP_MEANS = ("user_mean", "item_mean")


def rounded(values: Floats) -> Floats:
    """To nine decimals, so that the order of an engine's additions cannot tip a comparison."""
    return np.asarray(np.rint(values * 1e9) / 1e9)


def _rounded_sql(formula: str) -> str:
    return f"ROUND(({formula}) * 1e9) / 1e9"


def less_group_median(values: Floats, groups: Ints) -> Floats:
    """Missing values have no say in the median, and stay missing."""
    ordered = values[np.lexsort((values, groups))]
    sizes = np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    present = np.maximum(np.bincount(groups[~np.isnan(values)], minlength=len(sizes)), 1)
    medians = (ordered[starts + (present - 1) // 2] + ordered[starts + present // 2]) / 2
    return np.asarray(values - medians[groups])


def _group_mean(values: Floats, groups: Ints) -> Floats:
    present = np.bincount(groups, ~np.isnan(values))
    totals = np.bincount(groups, np.nan_to_num(values))
    return np.where(present > 0, rounded(totals / np.maximum(present, 1)), np.nan)[groups]


def _sum(values: Floats, pairs: Pairs) -> Floats:
    totals = np.add.reduceat(np.nan_to_num(values)[pairs.order], pairs.starts)
    return np.where(pairs.any_event(~np.isnan(values)), rounded(totals), np.nan)


COLUMN_SIGNALS = (
    Definition(
        "min",
        "the least {} among the pair's events",
        "column",
        lambda values, pairs: np.fmin.reduceat(values[pairs.order], pairs.starts),
        ("column",),
        sql="lowest",
    ),
    Definition(
        "max",
        "the greatest {} among the pair's events",
        "column",
        lambda values, pairs: np.fmax.reduceat(values[pairs.order], pairs.starts),
        ("column",),
        sql="highest",
    ),
    Definition(
        "sum",
        "the total {} of the pair's events",
        "column",
        _sum,
        ("column",),
        sql=_rounded_sql("total"),
    ),
    Definition(
        "vs_user",
        "the pair's {} less its user's median",
        "column",
        lambda values, pairs: rounded(less_group_median(pairs.latest(values), pairs.interactions.users)),
        ("column",),
        sql=_rounded_sql("latest - median(latest) OVER (PARTITION BY u)"),
    ),
    Definition(
        "vs_item",
        "the pair's {} less its item's median",
        "column",
        lambda values, pairs: rounded(less_group_median(pairs.latest(values), pairs.interactions.items)),
        ("column",),
        sql=_rounded_sql("latest - median(latest) OVER (PARTITION BY i)"),
    ),
    Definition(
        "user_mean",
        "the mean {} over the user's pairs",
        "column",
        lambda values, pairs: _group_mean(pairs.latest(values), pairs.interactions.users),
        ("column",),
        sql=_rounded_sql("avg(latest) OVER (PARTITION BY u)"),
    ),
    Definition(
        "item_mean",
        "the mean {} over the item's pairs",
        "column",
        lambda values, pairs: _group_mean(pairs.latest(values), pairs.interactions.items),
        ("column",),
        sql=_rounded_sql("avg(latest) OVER (PARTITION BY i)"),
    ),
)


# MERGED Text whose cells list a few labels each, such as `Action|Horror`.

_SEPARATOR, _WRAPPING = re.compile("[|;,]"), " []{}'\""


def listed_labels(values: Texts, most: int) -> list[str]:
    """Those that `contains` can test. There are none unless at most so many make up all the cells."""
    labels: set[str] = set()
    for cell in values.labels:
        labels.update(filter(None, (part.strip(_WRAPPING) for part in _SEPARATOR.split(cell.as_py()))))
        if len(labels) > most:
            return []
    if len(labels) >= len(values.labels) or not any(
        _SEPARATOR.search(each.as_py()) for each in values.labels
    ):
        return []
    # Within another label, as 3 is in 39, one would match more than it says.
    alone = (label for label in labels if sum(label in other for other in labels) == 1)
    return sorted(label for label in alone if any(map(str.isalpha, label)))
