"""Which pictures show a rule, and the shape of its factor in each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ruleagent.core.arrays import Floats, Mask
from ruleagent.logs.values import Numbers
from ruleagent.report import Json
from ruleagent.report.charts import Shape, along_numbers, by_category
from ruleagent.report.distributions import FARTHEST
from ruleagent.report.wording import printable
from ruleagent.rules.amounts import Unit
from ruleagent.rules.conditions import Comparison, comparisons, parts_of, percentile_name
from ruleagent.rules.curves import Curve, decayed
from ruleagent.rules.matching import compare
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.rules.signals.catalogue import meaning, write_term
from ruleagent.rules.signals.terms import Percentile, Term
from ruleagent.rules.vocabulary import Measure, Vocabulary

_LONGEST_LABEL = 36
# On a logarithmic axis a curve's straight pieces bend.
_POINTS_IN_A_PIECE = 24
# Beyond so many half-lives, a decay cannot be told from 0.
_VISIBLE_HALVINGS = 8


@dataclass(frozen=True)
class Picture:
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


def of_curve(path: tuple[Rule, ...], spread: Json | None, band: Json | None) -> Picture:
    """For a rule with `by`. Only a curve of points has a band."""
    rule, term = path[-1], term_of(path[-1])
    assert rule.by and term is not None
    if rule.half_life is not None:
        shape = _decay_shape(rule.half_life, rule.floor, spread)
    else:
        assert rule.curve
        shape = _curve_shape(rule.curve, spread, band)
    image = along_numbers(shape, spread, printable(rule.by, _LONGEST_LABEL), _unit_of(term))
    partial = any(each.when for each in path)
    return Picture(image, rule.by, meaning(term), partial=partial, missing=spread["missing"] if spread else 0)


def _places(knots: Floats, spread: Json | None) -> tuple[Floats, Mask]:
    """Where to draw a factor that bends at these values, and which of them are in sight."""
    # Over the rows that there are, which a far point would squeeze to a line.
    low, high = np.clip((spread["edges"] if spread else knots.tolist()), -FARTHEST, FARTHEST)[[0, -1]]
    seen = (low <= knots) & (knots <= high)
    return np.concatenate([_between(*piece) for piece in pairwise([low, *knots[seen], high])]), seen


def _decay_shape(half_life: float, floor: float | None, spread: Json | None) -> Shape:
    """It has a dot at the half-life, and one where it meets its floor."""
    to_floor = -np.log2(floor) if floor else np.inf
    named = half_life * np.array([1.0] * bool(to_floor > 1) + [to_floor] * bool(floor))
    values, _ = _places(np.union1d(named, half_life * np.arange(_VISIBLE_HALVINGS + 1.0)), spread)
    dots = named[(values[0] <= named) & (named <= values[-1])]
    knots = tuple(zip(dots, decayed(half_life, floor, dots), strict=True))
    return Shape(values, decayed(half_life, floor, values), None, knots)


def _curve_shape(curve: Curve, spread: Json | None, band: Json | None) -> Shape:
    knots, factors = np.array(curve, float).T
    values, seen = _places(knots, spread)

    def along(heights: Floats) -> Floats:
        return np.asarray(np.interp(values, knots, heights))

    limits = (along(band["low"]), along(band["high"])) if band else None
    return Shape(values, along(factors), limits, tuple(zip(knots[seen], factors[seen], strict=True)))


def _between(start: float, end: float) -> Floats:
    """Closer together towards 0, where a logarithmic axis is widest."""
    shares = np.linspace(0, 1, _POINTS_IN_A_PIECE) ** 4
    return start + (end - start) * (shares if abs(start) <= abs(end) else 1 - shares[::-1])


def of_condition(
    path: tuple[Rule, ...], spreads: list[Json], band: Json | None, share: float, rows: int
) -> list[Picture]:
    """Where no signal of its own decides a weight, the rows that it covers stand against the others."""
    pictures = list(filter(None, (_of_signal(path, spread, band) for spread in spreads)))
    if path[-1].weight is None or any(each.has_factor for each in pictures):
        return sorted(pictures, key=lambda each: not each.has_factor)
    covered = round(share * rows)
    spread = {"labels": ["Covered", "Others"], "counts": [covered, rows - covered], "covered": [covered, 0]}
    shape = _two_levels(np.arange(2.0), np.array([True, False]), path[-1].weight, band)
    return [Picture(by_category(shape, spread | {"unit": "rows"})), *pictures]


def _of_signal(path: tuple[Rule, ...], spread: Json, band: Json | None) -> Picture | None:
    rule, condition = path[-1], condition_of(path[-1])
    clauses = parts_of(condition, "and") if condition else ()
    by_name: dict[str, list[Comparison]] = {}
    for test in comparisons(condition) if condition else ():
        by_name.setdefault(write_term(test.term), []).append(test)
    # An older format wrote a column without quotes if no signal had its name then.
    tests = by_name.get(spread["signal"]) or by_name.get(f'"{spread["signal"]}"', [])
    # Within `or`, `any` or `none`, a value does not settle whether the rule fires.
    weight = rule.weight if tests and all(each in clauses for each in tests) else None
    if "labels" in spread:
        holds = np.array(spread.get("holds", spread["covered"])) > 0
        places = np.arange(len(holds), dtype=float)
        image = by_category(None if weight is None else _two_levels(places, holds, weight, band), spread)
    elif not tests or any(each.operator == "is null" for each in tests):
        return None
    else:
        # A step cannot show one value among the many of a bar.
        weight = None if any(isinstance(value, str) for each in tests for value in each.constants) else weight
        weight = weight if spread.get("one_value_each") or all(each.side for each in tests) else None
        shape = None if weight is None else _step(list(_fixed(tests, rule)), spread, weight, band)
        label = printable(spread["signal"], _LONGEST_LABEL)
        image = along_numbers(shape, spread, label, _unit_of(tests[0].term))
    partial = weight is not None and (len(tests) < len(clauses) or any(each.when for each in path[:-1]))
    missing, more = spread.get("missing", 0), spread.get("more", 0)
    return Picture(image, spread["signal"], spread["meaning"], weight is not None, partial, missing, more)


def _fixed(tests: list[Comparison], rule: Rule) -> Iterator[Comparison]:
    """With the values that the rule file gives their percentiles."""
    values = rule.found.percentiles if rule.found else {}
    for test in tests:
        if isinstance(test.value, Percentile):
            yield replace(test, value=values.get(percentile_name(test, False), np.nan))
        else:
            yield test


def _step(tests: list[Comparison], spread: Json, weight: float, band: Json | None) -> Shape:
    edges = np.array(spread["edges"])
    named = [each for test in tests for each in test.constants if isinstance(each, float)]
    inside = [each for each in named if edges[0] < each < edges[-1]]
    # A bar that stands for one value is not cut through.
    breaks = edges if spread.get("one_value_each") else np.union1d(edges, inside)
    middles = (breaks[:-1] + breaks[1:]) / 2
    for value in inside:
        middles[np.abs(middles - value) < np.diff(breaks) / 1000] = value
    holds = np.logical_and.reduce([compare(Numbers(middles), test) for test in tests])
    return _two_levels(np.repeat(breaks, 2)[1:-1], np.repeat(holds, 2), weight, band)


def _two_levels(values: Floats, holds: Mask, weight: float, band: Json | None) -> Shape:
    limits = (np.where(holds, band["low"][0], 1.0), np.where(holds, band["high"][0], 1.0)) if band else None
    return Shape(values, np.where(holds, weight, 1.0), limits)


def _unit_of(term: Term) -> Unit:
    words = Vocabulary().words_for(term)
    return words.unit if isinstance(words, Measure) else Unit()
