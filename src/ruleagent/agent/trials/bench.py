"""Trials that are asked for one at a time, with no end known. However many, luck can win few of them."""

from dataclasses import dataclass, replace

import numpy as np

from ruleagent.agent.memory import Effect
from ruleagent.agent.trials.acceptance import PassMark, least_ndcg_gain
from ruleagent.agent.trials.runner import CONFIRMING_RUNS, TrialRunner, Weighting, effect_of, weighting_of
from ruleagent.evaluation.paired import critical_z
from ruleagent.learning.selection import strict_bar
from ruleagent.learning.shadows import Bar
from ruleagent.rules.editing import Tree
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import Rule

# The chance that luck passes any trial at all. Trial n may spend 1 / (n * (n + 1)) of it.
_LUCK, _LEAST_Z = 0.1, 2.0
# A loss in log-rank is not measurable if it is under this, or within so many standard errors.
_SLIGHT_LOSS, _NO_LOSS = 0.003, PassMark(-0.5, -2.0)


@dataclass
class Tally:
    """All that has been asked of one log."""

    trials: int = 0
    # Sets of pairs whose gradient a profile has shown. The best of many is lucky, too.
    looks: int = 0

    @property
    def bar(self) -> Bar:
        return strict_bar(self.trials + self.looks)


@dataclass(frozen=True, eq=False)
class Finding:
    shortfall: str | None = None
    # These are None where nothing was trained.
    effect: Effect | None = None
    weighting: Weighting | None = None
    # The z that it needed, if it had to gain.
    pass_mark: float | None = None


class Bench:
    """Holds the rules in force. Every weighting gets their settings, so that only the weights differ."""

    def __init__(self, runner: TrialRunner, rules: Tree, reviews: Reviews) -> None:
        self._runner, self._reviews, self.rules = runner, reviews, rules
        self.settings = runner.settings_for(rules)
        # Losses are measured from the best so far, so that slight ones cannot add up.
        self._in_force = self._best = self._trained(rules)

    @property
    def validation(self) -> dict[str, float]:
        return self._in_force.runs[0].metrics

    @property
    def ndcg(self) -> float:
        return float(np.concatenate([run.ndcg for run in self._in_force.runs]).mean())

    def pass_mark(self, trial: int) -> float:
        return max(_LEAST_Z, critical_z(_LUCK / (trial * (trial + 1)), len(self._runner.validation.users)))

    def for_gain(self, rules: Tree, trial: int) -> Finding:
        weighting, mark = self._trained(rules), self.pass_mark(trial)
        if weighting.diverged:
            return Finding("training diverged")
        effect = effect_of(weighting.runs, self._in_force.runs)
        why = PassMark(mark, 0.0, least_ndcg_gain(rules, self.rules, self.ndcg)).shortfall(effect)
        if why is None and effect_of(weighting.runs[:1], self._in_force.runs).log_rank_gain <= 0:
            why = "it gained only on the folds that chose its numbers, and not on validation"
        return Finding(why, effect, weighting, mark)

    def for_no_loss(self, rules: Tree) -> Finding:
        weighting = self._trained(rules)
        if weighting.diverged:
            return Finding("training diverged")
        effect, in_all = (effect_of(weighting.runs, each.runs) for each in (self._in_force, self._best))
        slight = in_all.log_rank_gain > -_SLIGHT_LOSS
        why = (replace(_NO_LOSS, z=-np.inf) if slight else _NO_LOSS).shortfall(in_all)
        since = "" if self._best is self._in_force else ", with the slight ones before it"
        return Finding(why and f"it has a measurable loss{since}: {why}", effect, weighting)

    def least_missed(self, rules: Tree, among: list[Rule]) -> Rule:
        """The top-level rule that the others do best without."""
        options = [self._weighting(tuple(each for each in rules if each is not rule)) for rule in among]
        self._runner.train_from_scratch(options, CONFIRMING_RUNS // 2)
        ranks = [
            np.inf if each.diverged else sum(run.log_rank.sum() for run in each.runs) for each in options
        ]
        return among[int(np.argmin(ranks))]

    def adopt(self, rules: Tree, finding: Finding) -> None:
        self.rules, self._in_force = rules, finding.weighting or self._in_force
        if effect_of(self._in_force.runs, self._best.runs).log_rank_gain >= 0:
            self._best = self._in_force

    def _weighting(self, rules: Tree) -> Weighting:
        return weighting_of(rules, self._reviews, self.settings)

    def _trained(self, rules: Tree) -> Weighting:
        weighting = self._weighting(rules)
        self._runner.train_from_scratch([weighting])
        return weighting
