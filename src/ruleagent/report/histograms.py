"""The histograms over which a report draws its rules."""

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.values import Texts
from ruleagent.report import Json
from ruleagent.report.wording import without_middle
from ruleagent.rules.conditions import Comparison, comparisons
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.table import MOST_CATEGORIES
from ruleagent.rules.signals.terms import Column, Term
from ruleagent.rules.types import resolve_types

# Values beyond this are clipped to it, as the largest numbers would overflow.
FARTHEST = 1e100
# What fits on a rule's card in the report.
_MOST_SIGNALS, _BINS, _MOST_BARS, _LONGEST_LABEL = 2, 30, 8, 40
# Bins are logarithmic if the values reach this many times their median, or far beyond a rule's threshold.
_LONG_TAIL = 12
_MISSING = "(missing)"


def distributions_of(rule: Rule, fires: Mask, pairs: PairMatcher) -> list[Json]:
    """A histogram for each of the first few signals in the rule's condition. It counts rows, not pairs."""
    condition, grouped = condition_of(rule), pairs.signals.pairs
    if condition is None:
        return []
    of_pairs, tests = set(comparisons(condition, within_events=False)), dict[Term, list[Comparison]]()
    for test in comparisons(condition):
        if not (_reads_ids(test.term, pairs) or "time" in resolve_types(test, grouped.events.roles).casts):
            tests.setdefault(test.term, []).append(test)
    results = []
    for term, own in list(tests.items())[:_MOST_SIGNALS]:
        by_pair = own[0] in of_pairs
        own = [test for test in own if (test in of_pairs) == by_pair]
        if by_pair:
            histogram = _signal_histogram(pairs, own, fires, grouped.event_counts)
        else:
            histogram = _signal_histogram(pairs.rows, own, fires[grouped.of_event], None)
        if histogram:
            results.append({"signal": write_term(term), "unit": "rows"} | histogram)
    return results


def distribution_along_curve(rule: Rule, fires: Mask, pairs: PairMatcher) -> Json | None:
    """A histogram of the signal that a rule's curve or decay follows, over the rows that it covers."""
    term = term_of(rule)
    if term is None or _reads_ids(term, pairs):
        return None
    values, rows = pairs.numbers(term), pairs.signals.pairs.event_counts
    present = fires & ~np.isnan(values)
    if not present.any():
        return None
    # A decay is steepest before its first half-life, so the axis must leave room there.
    steep = [0, rule.half_life / 2, rule.half_life] if rule.half_life else []
    axis, bins = _bin_values(values[present], [*(float(value) for value, _ in rule.curve or ()), *steep])
    counts = np.bincount(bins, rows[present], len(axis["edges"]) - 1).astype(int)
    missing = float(1 - counts.sum() / rows[fires].sum())
    return axis | {"unit": "rows", "counts": counts.tolist(), "missing": missing}


def _reads_ids(term: Term, pairs: PairMatcher) -> bool:
    """Whether the term is the user column, the item column or a column of titles."""
    events = pairs.signals.pairs.events
    return isinstance(term, Column) and term.name in (*events.roles.names[:2], *events.title_columns)


def hide_untested_labels(histogram: Json) -> Json:
    """Masks each category that the rule does not name itself, as it may be someone's address or code."""
    if "labels" not in histogram:
        return histogram
    labels = zip(histogram["labels"], histogram["tested"], strict=True)
    return histogram | {"labels": [label if tested else "(another value)" for label, tested in labels]}


def _signal_histogram(
    matcher: Matcher, tests: list[Comparison], fires: Mask, rows: Ints | None
) -> Json | None:
    """Counts all rows and the covered ones, by bin or by category of the one signal that the tests read.

    Each value stands for so many `rows`, or for one. None if there are no values, or too many categories.
    """

    def count(bins: Ints, length: int) -> tuple[Ints, Ints]:
        both = np.bincount(2 * bins.astype(np.int64) + fires, rows, 2 * length).astype(int)
        return both[::2] + both[1::2], both[1::2]

    values = matcher.values(tests[0].term)
    present = ~values.missing
    if not present.any() or (isinstance(values, Texts) and len(values.labels) > MOST_CATEGORIES):
        return None
    named = [constant for test in tests for constant in matcher.resolve_percentile(test).constants]
    if isinstance(values, Texts):
        labels, codes = values.labels.to_pylist(), values.codes
    elif values.boolean:
        labels, codes, named = ["false", "true"], np.nan_to_num(values.values).astype(int), ["false", "true"]
    else:
        thresholds = [value for value in named if isinstance(value, float) and np.isfinite(value)]
        axis, own = _bin_values(values.values[present], thresholds)
        # One more bin takes the rows that have no value.
        bins = np.full(len(present), len(axis["edges"]) - 1)
        bins[present] = own
        counts, covered = count(bins, len(axis["edges"]))
        missing = float(counts[-1] / counts.sum())
        return axis | {"counts": counts[:-1].tolist(), "covered": covered[:-1].tolist(), "missing": missing}

    codes, labels = np.where(present, codes, len(labels)), [*labels, _MISSING]
    counts, covered = count(codes, len(labels))
    holds = np.logical_and.reduce([matcher.mask(test) for test in tests])
    is_named = np.array([label in named for label in labels])
    ranked = [place for place in np.lexsort((-counts, -covered, ~is_named)) if counts[place]]
    shown = ranked[:_MOST_BARS]
    return {
        "labels": [without_middle(labels[place], _LONGEST_LABEL) for place in shown],
        "tested": [labels[place] in (*named, _MISSING) for place in shown],
        "counts": counts[shown].tolist(),
        "covered": covered[shown].tolist(),
        "holds": (np.bincount(codes[holds], minlength=len(labels))[shown] > 0).tolist(),
        "more": len(ranked) - len(shown),
    }


def _bin_values(values: Floats, shown: list[float]) -> tuple[Json, Ints]:
    """Chooses a histogram's axis, and returns it with each value's bin. `shown` values stay in range."""
    values = np.clip(values, -FARTHEST, FARTHEST)
    least, most = values.min(), values.max()
    if step := _grid_step(values):
        edges: Floats = least + step * (np.arange(round((most - least) / step) + 2) - 0.5)
        axis: Json = {"logarithmic": False, "one_value_each": True}
    else:
        edges, bend = _bin_edges(values, [value for value in shown if least <= value <= most])
        axis = {"logarithmic": False} if bend is None else {"logarithmic": True, "bend": bend}
    # The outermost bins take what lies beyond them.
    return axis | {"edges": edges.tolist()}, np.clip(np.searchsorted(edges, values) - 1, 0, len(edges) - 2)


def _bin_edges(values: Floats, shown: list[float]) -> tuple[Floats, float | None]:
    """Bin edges that leave out the extreme tails, and for a logarithmic axis its `bend`.

    Such an axis is linear well within `bend` of 0, which leaves room for the smallest value that is `shown`.
    """
    (low, high), middle = np.quantile(values, [0.002, 0.998]), np.median(np.abs(values))
    low, high = (min([low, *shown]), max([high, *shown])) if low < high else (values.min(), values.max())
    reach, finest = max(-low, high), min((abs(value) for value in shown if value), default=np.inf)
    whole, bend = bool((values == np.rint(values)).all()), None
    if reach > _LONG_TAIL * min(max(middle, 1), 3 * finest):
        bend = 1.0 if whole else float(np.clip(finest / 2, 1 / FARTHEST, 1))
        start, end = (np.sign(value) * np.log1p(np.abs(value) / bend) for value in map(float, (low, high)))
        places = np.linspace(start, end, _BINS + 1)
        edges = np.sign(places) * np.expm1(np.abs(places)) * bend
    else:
        edges = np.linspace(float(low), float(high), _BINS + 1)
    if whole:
        # Or bins would hold unequal numbers of whole values.
        even = low + np.ceil((high + 1 - low) / _BINS) * np.arange(_BINS + 1)
        even = even[: np.searchsorted(even, high + 1) + 1]
        edges = np.unique(np.round(even if bend is None else np.append(edges[:-1], high + 1))) - 0.5
    return edges, bend


def _grid_step(values: Floats) -> float | None:
    """The spacing of a short, even scale that holds all the values, as with star ratings; else None."""
    if len(np.unique(values[:1000])) > _BINS:
        return None
    distinct = np.sort(pa.array(values + 0.0).unique().to_numpy())
    if len(distinct) == 1:
        return float(max(abs(distinct[0]) / 10, 1))
    step = float(np.diff(distinct).min())
    if np.ptp(distinct) > 2 * _BINS * step or (len(distinct) == 2 and step > 1):
        return None
    places = (distinct - distinct[0]) / step
    return step if np.allclose(places, np.rint(places)) else None
