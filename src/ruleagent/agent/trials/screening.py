"""The first stage of the funnel: rank thousands of conditions by influence. Never enough to keep a rule."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ruleagent.agent.trials.cuts import Cuts
from ruleagent.core.arrays import Floats, Mask
from ruleagent.rules.conditions import Comparison, Condition
from ruleagent.rules.judgement import Judgement
from ruleagent.rules.matching import PairMatcher
from ruleagent.signals.terms import Term

_LEAST_PAIRS = 20
_LEAST_SHARE = 0.005
_MOST_SHARE_OF_SCOPE = 0.9


@dataclass(frozen=True)
class ScreenedCondition:
    """A condition whose pairs look more harmful than the rest of a scope."""

    term: Term
    condition: Condition
    # Of all training pairs: those in the scope that satisfy the condition.
    share: float
    z: float


@dataclass(frozen=True, eq=False)
class Screen:
    """Signal statistics under the rules in force."""

    matcher: PairMatcher
    judgement: Judgement
    terms: list[Term]
    cuts_of: Callable[[Term], list[Cuts]]
    # For each pair: positive where training on it hurts validation. It takes a model to find.
    influence: Callable[[], Floats]
    # Of all pairs, the most that a condition may cover.
    most_share: float = 1.0

    def best_conditions(self, scope: Mask) -> list[ScreenedCondition]:
        """The best condition of each signal among the pairs of `scope`, the most promising first."""
        pairs = np.flatnonzero(scope)
        least = max(_LEAST_PAIRS, _LEAST_SHARE * len(scope))
        if len(pairs) <= least or not self.terms:
            return []
        excess = self.influence()[pairs] - self.influence()[pairs].mean()
        squares = excess**2
        best: dict[Term, ScreenedCondition] = {}
        for cuts in (each for term in self.terms for each in self.cuts_of(term)):
            counts, inside = cuts.sums(pairs), cuts.sums(pairs, squares)
            part = counts / len(pairs)
            variance = inside * (1 - part) ** 2 + (squares.sum() - inside) * part**2
            z = cuts.sums(pairs, excess) / np.sqrt(np.maximum(variance, 1e-30))
            z[(counts < least) | (counts > self.most_share * len(scope)) | (part > _MOST_SHARE_OF_SCOPE)] = 0
            top = int(z.argmax())
            if z[top] > (best[cuts.term].z if cuts.term in best else 0):
                best[cuts.term] = ScreenedCondition(
                    cuts.term, cuts.conditions[top], counts[top] / len(scope), float(z[top])
                )
        return sorted(best.values(), key=lambda found: -found.z)

    def neighbours(self, threshold: Comparison) -> list[Condition]:
        """The nearest thresholds on the same term that cover noticeably fewer, and more, pairs."""
        if threshold.side is None or threshold.term not in self.terms:
            return []
        covered, everyone = self.matcher.mask(threshold).sum(), np.arange(len(self.matcher.signals))
        options = [
            (count, condition)
            for cuts in self.cuts_of(threshold.term)
            for count, condition in zip(cuts.sums(everyone), cuts.conditions, strict=True)
            if isinstance(condition, Comparison)
            and condition.side == threshold.side
            and 0 < count < len(everyone)
        ]
        options.sort(key=lambda option: option[0])
        fewer: list[Condition] = [condition for count, condition in options if count < 0.9 * covered]
        more: list[Condition] = [condition for count, condition in options if count > 1.1 * covered]
        return fewer[-1:] + more[:1]
