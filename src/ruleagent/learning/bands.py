"""How firmly the log sets each rule's numbers: where they go when one fold alone learns them again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.threads import Workers
from ruleagent.learning.descent import Pace, descend
from ruleagent.learning.factors import Axis, Factor, Placed, Weighing, by_knot
from ruleagent.learning.folds import LearningFold
from ruleagent.rules.schema import Rule, condition_of, factors_of, term_of
from ruleagent.signals.terms import Term

# The settings of ALS stay, so that only the weights answer to a fold.
_PACE = Pace(5, 0.12, 0)
_MOST_FOLDS = 4
_FEW_OFF_THE_CURVE = 0.05


@dataclass(frozen=True)
class Band:
    """The extremes over the folds, for a rule's weight or for each point of its curve."""

    low: list[float]
    high: list[float]
    folds: int


def can_move(rule: Rule) -> bool:
    """The gradient reaches neither a weight of 0 nor the lowest of a tree's."""
    return not rule.children and bool(rule.when or rule.by) and min(factors_of(rule), default=0) > 0


def numbers_of(rule: Rule) -> str:
    """What a band is of. The rule may yet be renumbered and labelled."""
    return rule.model_dump_json(include={"when", "weight", "by", "curve"})


def bands_of(
    rules: Sequence[Rule], folds: Sequence[LearningFold], settings: Weighing, hurried: bool, workers: Workers
) -> list[Band]:
    """The folds hold any other rules as given."""
    start, folds = settings.having(*map(_as_factor, rules)), folds[-_MOST_FOLDS:]
    pace = _PACE.hurried() if hurried else _PACE

    def relearned(fold: LearningFold) -> list[Floats]:
        moved = descend([fold], start, pace, workers).factors
        return [_heights(*pair, fold.placed) for pair in zip(start.factors, moved, strict=True)]

    return [
        Band(np.min(heights, axis=0).tolist(), np.max(heights, axis=0).tolist(), len(folds))
        for heights in zip(*workers.map(relearned, folds), strict=True)
    ]


def _as_factor(rule: Rule) -> Factor:
    condition, term = condition_of(rule), term_of(rule)
    if rule.curve is not None and term is not None:
        knots = tuple(float(value) for value, _ in rule.curve)
        return Factor(Axis(term, knots, condition), np.log(factors_of(rule)))
    assert condition is not None
    return Factor(Axis(condition), np.log([1, *factors_of(rule)]))


def _heights(written: Factor, moved: Factor, placed: Placed) -> Floats:
    """On the written rule's scale. Training scales weights to mean 1, so a factor has none of its own."""
    if not isinstance(written.axis.source, Term):
        return np.exp(np.diff(moved.logs))
    places = placed.on(written.axis)
    # Pairs that lie off the curve keep a factor of 1, and that sets the scale.
    if (places < 0).mean() > _FEW_OFF_THE_CURVE:
        return np.exp(moved.logs)
    mass = by_knot(places, np.ones(len(places)), len(written.logs))
    return np.asarray(np.exp(moved.logs - np.average(moved.logs - written.logs, weights=mass)))
