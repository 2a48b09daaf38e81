"""How each signal that a rule reads is spread over the rows, and which part of it the rule covers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.values import Texts
from ruleagent.report import Json
from ruleagent.report.wording import without_middle
from ruleagent.rules.conditions import Comparison, Constant, comparisons
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.rules.signals.catalogue import meaning, write_term
from ruleagent.rules.signals.table import MOST_CATEGORIES
from ruleagent.rules.signals.terms import Column, Term
from ruleagent.rules.types import typed

# MERGED Where a signal's values lie along a chart.

# Anything beyond is drawn here, as the largest numbers would overflow.
FARTHEST = 1e100


@dataclass(frozen=True)
class Ruler:
    """With a `bend`, it is straight well within that distance of 0, and logarithmic beyond."""

    bend: float | None = None

    def place(self, values: ArrayLike) -> Floats:
        given = np.asarray(values, float)
        return given if self.bend is None else np.sign(given) * np.log1p(np.abs(given) / self.bend)

    def value(self, places: Floats) -> Floats:
        return places if self.bend is None else np.sign(places) * np.expm1(np.abs(places)) * self.bend


_MOST_SIGNALS, _BINS, _MOST_BARS, _LONGEST_LABEL = 2, 30, 8, 40
# A spread that reaches this many times its median, or further still beyond a rule's value, is logarithmic.
_LONG_TAIL = 12
_MISSING = "(missing)"


def distributions_of(rule: Rule, fires: Mask, pairs: PairMatcher) -> list[Json]:
    """A pair's signal counts once for each of its rows."""
    condition, grouped = condition_of(rule), pairs.signals.pairs
    if condition is None:
        return []
    of_pairs, tests = set(comparisons(condition, within_events=False)), dict[Term, list[Comparison]]()
    for test in comparisons(condition):
        if not (_reads_ids(test.term, pairs) or "time" in typed(test, grouped.events.roles).casts):
            tests.setdefault(test.term, []).append(test)
    results = []
    for term, own in list(tests.items())[:_MOST_SIGNALS]:
        by_pair = own[0] in of_pairs
        matcher: Matcher = pairs if by_pair else pairs.rows
        own = [test for test in own if (test in of_pairs) == by_pair]
        counted = (
            _Counted(fires, grouped.event_counts) if by_pair else _Counted(fires[grouped.of_event], None)
        )
        if spread := _spread(matcher, own, counted):
            results.append({"signal": write_term(term), "meaning": meaning(term), "unit": "rows"} | spread)
    return results


def spread_along_curve(rule: Rule, fires: Mask, pairs: PairMatcher) -> Json | None:
    """Of what the curve or the decay follows, over the rows that the rule covers."""
    term = term_of(rule)
    if term is None or _reads_ids(term, pairs):
        return None
    values, rows = pairs.numbers(term), pairs.signals.pairs.event_counts
    present = fires & ~np.isnan(values)
    if not present.any():
        return None
    # A decay is steepest before its first half-life, so the axis must leave room there.
    steep = [0, rule.half_life / 2, rule.half_life] if rule.half_life else []
    spread, bins = _histogram(values[present], [*(float(value) for value, _ in rule.curve or ()), *steep])
    counts = np.bincount(bins, rows[present], len(spread["edges"]) - 1).astype(int)
    return spread | {
        "unit": "rows",
        "counts": counts.tolist(),
        "missing": float(1 - counts.sum() / rows[fires].sum()),
    }


@dataclass(frozen=True, eq=False)
class _Counted:
    covered: Mask
    # How many rows each value stands for, if not one.
    rows: Ints | None

    def by_bin(self, bins: Ints, length: int) -> tuple[Ints, Ints]:
        """All rows, and the covered ones."""
        both = np.bincount(2 * bins.astype(np.int64) + self.covered, self.rows, 2 * length).astype(int)
        return both[::2] + both[1::2], both[1::2]


def _reads_ids(term: Term, pairs: PairMatcher) -> bool:
    events = pairs.signals.pairs.events
    return isinstance(term, Column) and term.name in (*events.roles.names[:2], *events.title_columns)


def only_tested(spread: Json) -> Json:
    """With no label that the rule does not name itself. Those may be anyone's address or code."""
    if "labels" not in spread:
        return spread
    labels = zip(spread["labels"], spread["tested"], strict=True)
    return spread | {"labels": [label if tested else "(another value)" for label, tested in labels]}


def _spread(matcher: Matcher, tests: list[Comparison], counted: _Counted) -> Json | None:
    """Of the one signal that the `tests` read."""
    values = matcher.values(tests[0].term)
    present = ~values.missing
    if not present.any():
        return None
    named = [each for test in tests for each in matcher.fixed(test).constants]

    def bars(labels: list[str], codes: Ints, named: Sequence[Constant]) -> Json:
        holds = np.logical_and.reduce([matcher.mask(test) for test in tests])
        return _bars([*labels, _MISSING], np.where(present, codes, len(labels)), counted, holds, named)

    if isinstance(values, Texts):
        few = len(values.labels) <= MOST_CATEGORIES
        return bars(values.labels.to_pylist(), values.codes, named) if few else None
    if values.boolean:
        labels = ["false", "true"]
        return bars(labels, np.nan_to_num(values.values).astype(int), labels)
    shown = [each for each in named if isinstance(each, float) and np.isfinite(each)]
    spread, own = _histogram(values.values[present], shown)
    # One more bin takes the rows that have no value.
    bins = np.full(len(present), len(spread["edges"]) - 1)
    bins[present] = own
    counts, covered = counted.by_bin(bins, len(spread["edges"]))
    missing = float(counts[-1] / counts.sum())
    return spread | {"counts": counts[:-1].tolist(), "covered": covered[:-1].tolist(), "missing": missing}


def _bars(labels: list[str], codes: Ints, counted: _Counted, holds: Mask, named: Sequence[Constant]) -> Json:
    counts, inside = counted.by_bin(codes, len(labels))
    is_named = np.array([label in named for label in labels])
    ranked = [place for place in np.lexsort((-counts, -inside, ~is_named)) if counts[place]]
    shown = ranked[:_MOST_BARS]
    return {
        "labels": [without_middle(labels[place], _LONGEST_LABEL) for place in shown],
        "tested": [labels[place] in (*named, _MISSING) for place in shown],
        "counts": counts[shown].tolist(),
        "covered": inside[shown].tolist(),
        "holds": (np.bincount(codes[holds], minlength=len(labels))[shown] > 0).tolist(),
        "more": len(ranked) - len(shown),
    }


def _histogram(values: Floats, shown: list[float]) -> tuple[Json, Ints]:
    """Its axis, and each value's bin. It reaches as far as the `shown` values, where the log does."""
    values = np.clip(values, -FARTHEST, FARTHEST)
    least, most = values.min(), values.max()
    if step := _step_of(values):
        edges: Floats = least + step * (np.arange(round((most - least) / step) + 2) - 0.5)
        axis: Json = {"logarithmic": False, "one_value_each": True}
    else:
        edges, bend = _edges(values, [value for value in shown if least <= value <= most])
        axis = {"logarithmic": False} if bend is None else {"logarithmic": True, "bend": bend}
    # The outermost bins take what lies beyond them.
    return axis | {"edges": edges.tolist()}, np.clip(np.searchsorted(edges, values) - 1, 0, len(edges) - 2)


def _edges(values: Floats, shown: list[float]) -> tuple[Floats, float | None]:
    """And the bend of their ruler, which leaves room to see the smallest value that is shown."""
    (low, high), middle = np.quantile(values, [0.002, 0.998]), np.median(np.abs(values))
    low, high = (min([low, *shown]), max([high, *shown])) if low < high else (values.min(), values.max())
    reach, finest = max(-low, high), min((abs(value) for value in shown if value), default=np.inf)
    whole, bend = bool((values == np.rint(values)).all()), None
    if reach > _LONG_TAIL * min(max(middle, 1), 3 * finest):
        bend = 1.0 if whole else float(np.clip(finest / 2, 1 / FARTHEST, 1))
    ruler = Ruler(bend)
    edges = ruler.value(np.linspace(ruler.place(low), ruler.place(high), _BINS + 1))
    if whole:
        # Or bins would hold unequal numbers of whole values.
        even = low + np.ceil((high + 1 - low) / _BINS) * np.arange(_BINS + 1)
        even = even[: np.searchsorted(even, high + 1) + 1]
        edges = np.unique(np.round(even if bend is None else np.append(edges[:-1], high + 1))) - 0.5
    return edges, bend


def _step_of(values: Floats) -> float | None:
    """Of a short scale that holds all values, as with stars. Most signals show at once that there is none."""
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
