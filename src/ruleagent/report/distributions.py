"""How each signal that a rule tests is spread over the pairs, and which part of it the rule covers."""

from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.values import Texts, Values
from ruleagent.rules.conditions import Comparison, Condition, comparisons
from ruleagent.rules.judgement import Judgement
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import Rule, condition_of, is_bare_group, term_of
from ruleagent.signals.catalogue import meaning, write_term
from ruleagent.signals.table import MOST_CATEGORIES
from ruleagent.signals.terms import Column, Term

_MOST_SIGNALS, _BINS, _MOST_BARS = 2, 30, 8
# A spread whose top is this many times its median is drawn on a logarithmic axis.
_LONG_TAIL = 12
_MISSING = "(missing)"


def distributions_of(judgement: Judgement, index: int, pairs: PairMatcher) -> list[dict[str, Any]]:
    """The categories of one column share their group's chart."""
    (*above, rule), fires = judgement.paths[index], judgement.fires[index]
    if above and _categories_of(above[-1]):
        return []
    condition = _categories_of(rule) or condition_of(rule)
    if condition is None:
        return []
    of_pairs = set(comparisons(condition, within_events=False))
    grouped = pairs.signals.pairs
    results = []
    drawn = (
        each
        for each in comparisons(condition)
        if not (_reads_ids(each.term, pairs) or each.times(grouped.events.roles.time))
    )
    for test in {each.term: each for each in drawn}.values():
        matcher: Matcher = pairs if test in of_pairs else pairs.rows
        covered = fires if test in of_pairs else fires[grouped.of_event]
        if spread := _spread(matcher.values(test.term), covered, matcher.fixed(test)):
            unit = "pairs" if test in of_pairs else "rows"
            results.append(
                {"signal": write_term(test.term), "meaning": meaning(test.term), "unit": unit} | spread
            )
    return results[:_MOST_SIGNALS]


def spread_along_curve(rule: Rule, fires: Mask, pairs: PairMatcher) -> dict[str, Any] | None:
    """Of what the curve follows, over the pairs that the rule covers."""
    term = term_of(rule)
    if term is None or rule.curve is None or _reads_ids(term, pairs):
        return None
    values = pairs.numbers(term, f"The curve of rule {rule.id}")[fires]
    present = values[~np.isnan(values)]
    if not len(present):
        return None
    spread = _histogram(present, (rule.curve[0][0], rule.curve[-1][0]))
    return spread | {"missing": 1 - len(present) / len(values)}


def _reads_ids(term: Term, pairs: PairMatcher) -> bool:
    events = pairs.signals.pairs.events
    return isinstance(term, Column) and term.name in (*events.roles.names[:2], *events.title_columns)


def _categories_of(rule: Rule) -> Condition | None:
    """All that a bare group's children select, if each only picks values of the same column."""
    terms, values = set(), []
    for child in rule.children:
        match condition_of(child):
            case Comparison(term, "=", str(value)):
                values.append(value)
            case Comparison(term, "in", tuple(listed)):
                values += map(str, listed)
            case _:
                return None
        terms.add(term)
    return Comparison(terms.pop(), "in", tuple(values)) if is_bare_group(rule) and len(terms) == 1 else None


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
    shown = () if threshold is None else (threshold,)
    return _histogram(values.values[present], shown, covered[present]) | {
        "threshold": threshold,
        "missing": float(1 - present.mean()),
    }


def _bars(
    labels: list[str], codes: Ints, covered: Mask, present: Mask, test: Comparison | None
) -> dict[str, Any]:
    """Without a `test`, the labels are no values of the log."""
    named = labels if test is None else test.constants
    labels, codes = [*labels, _MISSING], np.where(present, codes, len(labels))
    counts, inside = (np.bincount(each, minlength=len(labels)) for each in (codes, codes[covered]))
    shown = [place for place in np.lexsort((-counts, -inside))[:_MOST_BARS] if counts[place]]
    return {
        "labels": [labels[place][:40] for place in shown],
        "tested": [labels[place] in (*named, _MISSING) for place in shown],
        "counts": counts[shown].tolist(),
        "covered": inside[shown].tolist(),
    }


def _histogram(values: Floats, shown: tuple[float, ...], covered: Mask | None = None) -> dict[str, Any]:
    """It reaches as far as the `shown` values, where the log does."""
    least, most, distinct = values.min(), values.max(), _few_distinct(values)
    edges: Floats
    long_tailed = False
    if distinct is not None and most - least <= 2 * _BINS * np.diff(distinct).min(initial=np.inf):
        step = np.diff(distinct).min() if len(distinct) > 1 else max(abs(distinct[0]) / 10, 1)
        edges = distinct[0] + step * (np.arange(round(np.ptp(distinct) / step) + 2) - 0.5)
    else:
        low, middle, high = np.quantile(values, [0.002, 0.5, 0.998])
        reached = [value for value in shown if least <= value <= most]
        low, high = (min([low, *reached]), max([high, *reached])) if low < high else (least, most)
        long_tailed = bool(low >= 0 and high > _LONG_TAIL * max(middle, 1))
        edges = np.linspace(low, high, _BINS + 1)
        if long_tailed:
            edges = np.expm1(np.linspace(np.log1p(low), np.log1p(high), _BINS + 1))
        if (values == np.rint(values)).all():
            # Or bins would hold unequal numbers of whole values.
            even = np.arange(low, high + 1 + (width := np.ceil((high - low) / _BINS)), width)
            edges = np.unique(np.round(np.append(edges[:-1], high + 1) if long_tailed else even)) - 0.5
    # The outermost bins take what lies beyond them.
    bins = np.clip(np.searchsorted(edges, values) - 1, 0, len(edges) - 2)
    spread = {"edges": edges.tolist(), "logarithmic": long_tailed}
    parts = {"counts": bins} | ({} if covered is None else {"covered": bins[covered]})
    return spread | {
        name: np.bincount(part, minlength=len(edges) - 1).tolist() for name, part in parts.items()
    }


def _few_distinct(values: Floats) -> Floats | None:
    """Sorted, if each can have a bin. Most signals show in their first values that they have more."""
    if len(np.unique(values[:1000])) > _BINS:
        return None
    distinct = pa.array(values + 0.0).unique().to_numpy()
    return np.sort(distinct) if len(distinct) <= _BINS else None
