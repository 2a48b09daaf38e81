"""How each signal that a rule tests is spread over the pairs, and which part of it the rule covers."""

from typing import Any

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.values import Numbers, Texts, Values
from ruleagent.rules.conditions import Comparison, comparisons
from ruleagent.rules.judgement import Judgement
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import condition_of
from ruleagent.signals.catalogue import meaning, write_term
from ruleagent.signals.table import MOST_CATEGORIES
from ruleagent.signals.terms import Column

_MOST_SIGNALS, _BINS, _MOST_BARS = 2, 30, 8
# A spread whose top is this many times its median is drawn on a logarithmic axis.
_LONG_TAIL = 12
_MISSING = "(missing)"


def distributions_of(judgement: Judgement, index: int, pairs: PairMatcher) -> list[dict[str, Any]]:
    condition, fires = condition_of(judgement.rules[index]), judgement.fires[index]
    if condition is None:
        return []
    of_pairs = set(comparisons(condition, within_events=False))
    grouped = pairs.signals.pairs
    ids = (Column(grouped.events.roles.user), Column(grouped.events.roles.item))
    results = []
    for test in {each.term: each for each in comparisons(condition) if each.term not in ids}.values():
        matcher: Matcher = pairs if test in of_pairs else pairs.rows
        covered = fires if test in of_pairs else fires[grouped.of_event]
        if spread := _spread(matcher.values(test.term), covered, matcher.fixed(test)):
            unit = "pairs" if test in of_pairs else "rows"
            results.append(
                {"signal": write_term(test.term), "meaning": meaning(test.term), "unit": unit} | spread
            )
    return results[:_MOST_SIGNALS]


def only_tested(spread: dict[str, Any]) -> dict[str, Any]:
    """With no label that the rule does not name itself. Those may be anyone's address or code."""
    if "labels" not in spread:
        return spread
    labels = zip(spread["labels"], spread["tested"], strict=True)
    return spread | {"labels": [label if tested else "(another value)" for label, tested in labels]}


def _spread(values: Values, covered: Mask, test: Comparison) -> dict[str, Any] | None:
    present = ~values.missing
    if not present.any():
        return None
    if isinstance(values, Texts):
        few = len(values.labels) <= MOST_CATEGORIES
        return _bars(values.labels.to_pylist(), values.codes, covered, present, test) if few else None
    if values.boolean:
        return _bars(["false", "true"], np.nan_to_num(values.values).astype(int), covered, present, None)
    threshold = (
        test.value if test.side and isinstance(test.value, float) and np.isfinite(test.value) else None
    )
    return _histogram(values.take(np.flatnonzero(present)), covered[present], threshold) | {
        "threshold": threshold,
        "missing": float(1 - present.mean()),
    }


def _bars(
    labels: list[str], codes: Ints, covered: Mask, present: Mask, test: Comparison | None
) -> dict[str, Any]:
    """Without a `test`, the labels are no values of the log."""
    named = labels if test is None else test.value if isinstance(test.value, tuple) else (test.value,)
    labels, codes = [*labels, _MISSING], np.where(present, codes, len(labels))
    counts, inside = (np.bincount(each, minlength=len(labels)) for each in (codes, codes[covered]))
    shown = [place for place in np.lexsort((-counts, -inside))[:_MOST_BARS] if counts[place]]
    return {
        "labels": [labels[place][:40] for place in shown],
        "tested": [labels[place] in (*named, _MISSING) for place in shown],
        "counts": counts[shown].tolist(),
        "covered": inside[shown].tolist(),
    }


def _histogram(numbers: Numbers, covered: Mask, threshold: float | None) -> dict[str, Any]:
    values, distinct = numbers.values, np.unique(numbers.values)
    edges: Floats
    long_tailed = False
    if len(distinct) <= _BINS and np.ptp(distinct) <= 2 * _BINS * np.diff(distinct).min(initial=np.inf):
        step = np.diff(distinct).min() if len(distinct) > 1 else max(abs(distinct[0]) / 10, 1)
        edges = distinct[0] + step * (np.arange(round(np.ptp(distinct) / step) + 2) - 0.5)
    else:
        low, middle, high = np.quantile(values, [0.002, 0.5, 0.998])
        low, high = (low, high) if low < high else (distinct[0], distinct[-1])
        if threshold is not None and distinct[0] <= threshold <= distinct[-1]:
            low, high = min(low, threshold), max(high, threshold)
        long_tailed = bool(low >= 0 and high > _LONG_TAIL * max(middle, 1))
        edges = np.linspace(low, high, _BINS + 1)
        if long_tailed:
            edges = np.expm1(np.linspace(np.log1p(low), np.log1p(high), _BINS + 1))
        if (distinct % 1 == 0).all():
            # Or bins would hold unequal numbers of whole values.
            even = np.arange(low, high + 1 + (width := np.ceil((high - low) / _BINS)), width)
            edges = np.unique(np.round(np.append(edges[:-1], high + 1) if long_tailed else even)) - 0.5
    # The outermost bins take what lies beyond them.
    bins = np.clip(np.searchsorted(edges, values) - 1, 0, len(edges) - 2)
    counts, inside = (np.bincount(each, minlength=len(edges) - 1).tolist() for each in (bins, bins[covered]))
    return {"edges": edges.tolist(), "counts": counts, "covered": inside, "logarithmic": long_tailed}
