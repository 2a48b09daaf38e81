"""Which charts show a rule, and the line of its factor in each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.logs.values import Numbers
from ruleagent.report import Json
from ruleagent.report.charts import FactorLine, category_chart, numeric_chart
from ruleagent.report.distributions import FARTHEST
from ruleagent.report.wording import printable
from ruleagent.rules.amounts import Unit
from ruleagent.rules.conditions import Comparison, comparisons, parts_of, percentile_name
from ruleagent.rules.curves import exponential_decay
from ruleagent.rules.matching import compare
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.rules.signals.catalogue import meaning, write_term
from ruleagent.rules.signals.terms import Percentile, Term
from ruleagent.rules.vocabulary import QuantityPhrases, Vocabulary

# What fits under a chart.
_LONGEST_LABEL = 36
# A curve is drawn through so many points, as its straight pieces bend on a logarithmic axis.
_POINTS = 150
# Beyond so many half-lives, a decay cannot be told from 0.
_VISIBLE_HALVINGS = 8


@dataclass(frozen=True)
class Picture:
    """A chart of a rule, with the facts for its caption."""

    image: str
    # None where it only sets the covered rows against the others.
    signal: str | None = None
    meaning: str | None = None
    has_factor: bool = True
    # The factor holds only where the rest of the rule does.
    partial: bool = False
    # The share that has no value of the signal.
    missing: float = 0
    # How many values have no bar.
    more: int = 0


def curve_picture(path: tuple[Rule, ...], histogram: Json | None, band: Json | None) -> Picture:
    """The chart of the curve or decay of the last rule in `path`. Only a curve has a band."""
    rule, term = path[-1], term_of(path[-1])
    assert rule.by and term is not None
    factor: Callable[[Floats], Floats]
    if rule.half_life is not None:
        # A decay has a dot at its half-life, and one where it meets its floor.
        to_floor = -np.log2(rule.floor) if rule.floor else np.inf
        dots = rule.half_life * np.array([1.0] * bool(to_floor > 1) + [to_floor] * bool(rule.floor))
        knots = np.union1d(dots, rule.half_life * np.arange(_VISIBLE_HALVINGS + 1.0))
        factor, band = partial(exponential_decay, rule.half_life, rule.floor), None
    else:
        knots, heights = np.array(rule.curve, float).T
        dots, factor = knots, lambda values: np.interp(values, knots, heights)
    # The range is that of the rows, which a far knot would squeeze to a line.
    edges = np.clip(histogram["edges"] if histogram else knots, -FARTHEST, FARTHEST)
    between = np.interp(np.linspace(0, len(edges) - 1, _POINTS), np.arange(len(edges)), edges)
    values = np.union1d(between, knots.clip(edges[0], edges[-1]))
    dots = dots[(edges[0] <= dots) & (dots <= edges[-1])]
    limits = (np.interp(values, knots, band["low"]), np.interp(values, knots, band["high"])) if band else None
    line = FactorLine(values, factor(values), limits, tuple(zip(dots, factor(dots), strict=True)))
    image = numeric_chart(line, histogram, printable(rule.by, _LONGEST_LABEL), _unit_of(term))
    limited, missing = any(above.when for above in path), histogram["missing"] if histogram else 0
    return Picture(image, rule.by, meaning(term), partial=limited, missing=missing)


def condition_pictures(
    path: tuple[Rule, ...], histograms: list[Json], band: Json | None, share: float, rows: int
) -> list[Picture]:
    """The charts of a rule's condition: one for each signal, with the weight where that signal decides it.

    If none does, a first chart sets the rows that the rule covers against the others.
    """
    pictures = list(filter(None, (_signal_picture(path, histogram, band) for histogram in histograms)))
    if path[-1].weight is None or any(picture.has_factor for picture in pictures):
        return sorted(pictures, key=lambda picture: not picture.has_factor)
    covered = round(share * rows)
    bars = {"labels": ["Covered", "Others"], "counts": [covered, rows - covered], "covered": [covered, 0]}
    line = _two_level_line(np.arange(2.0), np.array([True, False]), path[-1].weight, band)
    return [Picture(category_chart(line, bars | {"unit": "rows"})), *pictures]


def _signal_picture(path: tuple[Rule, ...], histogram: Json, band: Json | None) -> Picture | None:
    """The chart of one signal in a rule's condition. None for a number that is tested for being missing."""
    rule, condition = path[-1], condition_of(path[-1])
    assert condition is not None
    clauses = parts_of(condition, "and")
    tests = [test for test in comparisons(condition) if write_term(test.term) == histogram["signal"]]
    # Within `or`, `any` or `none`, a value does not settle whether the rule fires.
    weight = rule.weight if tests and all(test in clauses for test in tests) else None
    if "labels" in histogram:
        holds = np.array(histogram["holds"]) > 0
        line = None if weight is None else _two_level_line(np.arange(float(len(holds))), holds, weight, band)
        image = category_chart(line, histogram)
    elif not tests or any(test.operator == "is null" for test in tests):
        return None
    else:
        # A step cannot show one value among the many of a bar.
        weight = None if any(isinstance(value, str) for test in tests for value in test.constants) else weight
        weight = weight if histogram.get("one_value_each") or all(test.side for test in tests) else None
        line = None if weight is None else _step_line(rule, tests, histogram, band)
        label = printable(histogram["signal"], _LONGEST_LABEL)
        image = numeric_chart(line, histogram, label, _unit_of(tests[0].term))
    limited = weight is not None and (len(tests) < len(clauses) or any(above.when for above in path[:-1]))
    caption = {key: histogram[key] for key in ("signal", "meaning", "missing", "more") if key in histogram}
    return Picture(image, has_factor=weight is not None, partial=limited, **caption)


def _step_line(rule: Rule, tests: list[Comparison], histogram: Json, band: Json | None) -> FactorLine:
    """A rule's factor along a numeric signal: its weight where the tests hold, and 1 elsewhere."""
    assert rule.weight is not None
    found = rule.found.percentiles if rule.found else {}
    tests = [
        replace(test, value=found.get(percentile_name(test, False), np.nan))
        if isinstance(test.value, Percentile)
        else test
        for test in tests
    ]
    edges = np.array(histogram["edges"])
    named = [value for test in tests for value in test.constants if isinstance(value, float)]
    inside = [value for value in named if edges[0] < value < edges[-1]]
    # A bar that stands for one value is not cut through.
    breaks = edges if histogram.get("one_value_each") else np.union1d(edges, inside)
    middles = (breaks[:-1] + breaks[1:]) / 2
    for value in inside:
        middles[np.abs(middles - value) < np.diff(breaks) / 1000] = value
    holds = np.logical_and.reduce([compare(Numbers(middles), test) for test in tests])
    return _two_level_line(np.repeat(breaks, 2)[1:-1], np.repeat(holds, 2), rule.weight, band)


def _two_level_line(values: Floats, holds: Mask, weight: float, band: Json | None) -> FactorLine:
    """A factor of `weight` at the values where the rule holds, and of 1 at the others."""
    limits = (np.where(holds, band["low"][0], 1.0), np.where(holds, band["high"][0], 1.0)) if band else None
    return FactorLine(values, np.where(holds, weight, 1.0), limits)


def _unit_of(term: Term) -> Unit:
    """The unit in which a term is measured, such as a duration in days."""
    words = Vocabulary().words_for(term)
    return words.unit if isinstance(words, QuantityPhrases) else Unit()
