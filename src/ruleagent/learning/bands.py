"""How firmly the log sets a rule's numbers: where each half of the folds alone puts them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ruleagent.rules.curves import along
from ruleagent.rules.schema import Rule, factors_of


@dataclass(frozen=True)
class Band:
    """The extremes over the fits, for a rule's weight or for each point of its curve."""

    low: list[float]
    high: list[float]
    folds: int

    @classmethod
    def of(cls, rule: Rule, halves: Sequence[Rule]) -> "Band | None":
        """None for a half-life, and for numbers that were given."""
        if rule.half_life or rule.children or all(factors_of(half) == factors_of(rule) for half in halves):
            return None
        values = np.array([value for value, _ in rule.curve or ()])
        heights = np.array([along(half.curve, values) if half.curve else factors_of(half) for half in halves])
        return cls(heights.min(axis=0).tolist(), heights.max(axis=0).tolist(), len(halves))


def numbers_of(rule: Rule) -> str:
    """What a band is of. The rule may yet be renumbered and labelled."""
    return rule.model_dump_json(include={"when", "weight", "by", "curve"})
