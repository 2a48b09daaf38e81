"""The arms of the comparison: each tuned on validation, refitted on train plus validation, scored on test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruleagent.arrays import Floats, Mask
from ruleagent.evaluation.holdout import Holdout
from ruleagent.evaluation.metrics import Ranking
from ruleagent.models.base import AnySettings
from ruleagent.runtime import Listener, Progress, Workers, generator, stream
from ruleagent.training.trainer import fit_scorer
from ruleagent.training.tuning import Tuned, tune

# A lone arm has no interval to narrow.
SEEDS_TO_COMPARE, SEEDS_ALONE = 4, 2
OFF_TARGET_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)


@dataclass(frozen=True, eq=False)
class Arm:
    settings: AnySettings
    validation_ndcg: float
    # One ranking of the test pairs for each seed.
    rankings: list[Ranking]
    off_target_weight: float | None = None

    @property
    def ndcg(self) -> Floats:
        """[seed, user]"""
        return np.array([ranking.ndcg(20) for ranking in self.rankings])

    @property
    def metrics(self) -> dict[str, float]:
        by_seed = [ranking.reported() for ranking in self.rankings]
        return {name: float(np.mean([metrics[name] for metrics in by_seed])) for name in by_seed[0]}


@dataclass(frozen=True)
class Arena:
    """Methods take a value for each training pair, and one for each pair of train plus validation."""

    validation: Holdout
    test: Holdout
    # Every other arm starts its own tuning from here.
    tuned_plain: Tuned[Any]
    seed: int
    repeats: int
    workers: Workers
    listener: Listener

    def plain(self) -> Arm:
        return self._score("plain", self.tuned_plain, lambda _: np.ones(len(self.test.train)))

    def cleaned(self, search_weights: Floats, weights: Floats) -> Arm:
        return self._score("cleaned", self._tune("cleaned", [search_weights]), lambda _: weights)

    def shuffled(self, search_weights: Floats, weights: Floats) -> Arm:
        tuned = self._tune("shuffled", [generator(self.seed, "shuffle").permutation(search_weights)])
        return self._score(
            "shuffled", tuned, lambda repeat: generator(self.seed, "shuffle", repeat).permutation(weights)
        )

    def target_only(self, search_on_target: Mask, on_target: Mask) -> Arm:
        tuned = self._tune(
            "target-only", [np.where(search_on_target, 1, weight) for weight in OFF_TARGET_WEIGHTS]
        )
        weight = OFF_TARGET_WEIGHTS[tuned.weighting]
        return self._score("target-only", tuned, lambda _: np.where(on_target, 1, weight), weight)

    def _tune(self, name: str, weightings: list[Floats]) -> Tuned[Any]:
        self.listener(Progress("doing", f"Verdict: tuning the {name} arm on validation"))
        return tune(self.validation, weightings, self.tuned_plain.recipe, self.seed, self.workers)

    def _score(
        self,
        name: str,
        tuned: Tuned[Any],
        weights: Callable[[int], Floats],
        off_target_weight: float | None = None,
    ) -> Arm:
        def run(repeat: int) -> Ranking:
            fitted = (weights(repeat), tuned.settings, stream(self.seed, "verdict", repeat))
            ranks = self.workers.journal.recall(
                lambda: self.test.rank(fit_scorer(self.test.train, *fitted)).ranks, *fitted
            )
            return Ranking(self.test.relevant.users, ranks)

        self.listener(Progress("doing", f"Verdict: scoring the {name} arm on test"))
        distinct = self.repeats if tuned.recipe.seeded or name == "shuffled" else 1
        rankings = self.workers.map(run, range(distinct)) * (self.repeats // distinct)
        return Arm(tuned.settings, tuned.ndcg, rankings, off_target_weight)
