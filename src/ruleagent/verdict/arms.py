"""The arms of the comparison: each tuned on validation, refitted on train plus validation, scored on test."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import generator, stream
from ruleagent.core.threads import Workers
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.metrics import Ranking
from ruleagent.evaluation.ranking import rank_held_out, top_k
from ruleagent.models.base import AnySettings, Scorer, TuningSpace
from ruleagent.models.denoisers import denoised
from ruleagent.training.effort import Effort
from ruleagent.training.trainer import fit_scorer
from ruleagent.training.tuning import Tuned, tune

OFF_TARGET_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)


@dataclass(frozen=True, eq=False)
class TunedArm:
    """An arm that is tuned, and has not yet been scored."""

    tuned: Tuned[Any]
    # For each seed, the weights of train plus validation.
    weights: Callable[[int], Floats]
    # Whether those differ from seed to seed.
    random: bool = False
    off_target_weight: float | None = None


@dataclass(frozen=True, eq=False)
class Arm:
    settings: AnySettings
    validation_ndcg: float
    # One ranking of the test pairs for each seed.
    rankings: list[Ranking]
    # The share of the catalogue that reaches some test user's top 20, under the first seed.
    coverage: float | None = None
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
class ArmComparison:
    """Methods take a value for each training pair, and one for each pair of train plus validation."""

    validation: Holdout
    test: Holdout
    # Every other arm starts its own tuning from here.
    tuned_plain: Tuned[Any]
    seed: int
    effort: Effort
    workers: Workers
    reporter: Reporter

    def plain(self) -> TunedArm:
        return TunedArm(self.tuned_plain, lambda _: np.ones(len(self.test.train)))

    def cleaned(self, search_weights: Floats, weights: Floats) -> TunedArm:
        return TunedArm(self._tune("cleaned", [search_weights]), lambda _: weights)

    def denoised(self, name: str) -> TunedArm:
        tuned = self._tune(
            name, [np.ones(len(self.validation.train))], denoised(self.tuned_plain.space, name)
        )
        return replace(self.plain(), tuned=tuned)

    def shuffled(self, search_weights: Floats, weights: Floats) -> TunedArm:
        tuned = self._tune("shuffled", [generator(self.seed, "shuffle").permutation(search_weights)])
        return TunedArm(
            tuned, lambda repeat: generator(self.seed, "shuffle", repeat).permutation(weights), True
        )

    def target_only(self, search_on_target: Mask, on_target: Mask) -> TunedArm:
        tuned = self._tune(
            "target-only", [np.where(search_on_target, 1, weight) for weight in OFF_TARGET_WEIGHTS]
        )
        weight = OFF_TARGET_WEIGHTS[tuned.weighting]
        return TunedArm(tuned, lambda _: np.where(on_target, 1, weight), off_target_weight=weight)

    def score(
        self, tuned_arms: dict[str, TunedArm], refit: Callable[[], Scorer], with_coverage: Collection[str]
    ) -> tuple[dict[str, Arm], Scorer]:
        """The last `refit` needs nothing from the test rows, so it takes a core that would be idle."""
        repeats = self.effort.seeds_to_compare if len(tuned_arms) > 1 else self.effort.seeds_alone
        fits = [
            (name, repeat)
            for name, arm in tuned_arms.items()
            for repeat in range(repeats if arm.tuned.space.seeded or arm.random else 1)
        ]
        jobs: list[Callable[[], Any]] = [
            partial(self._rank, tuned_arms[name], repeat, repeat == 0 and name in with_coverage)
            for name, repeat in fits
        ]
        self.reporter.tell("doing", "Verdict: scoring on test, and refitting on all rows")
        jobs.append(refit)
        *results, model = self.workers.map(lambda job: job(), jobs)
        arms = {}
        for name, arm in tuned_arms.items():
            own = [result for (owner, _), result in zip(fits, results, strict=True) if owner == name]
            rankings, coverage = [ranking for ranking, _ in own] * (repeats // len(own)), own[0][1]
            arms[name] = Arm(arm.tuned.settings, arm.tuned.ndcg, rankings, coverage, arm.off_target_weight)
        return arms, model

    def _tune(self, name: str, weightings: list[Floats], space: TuningSpace[Any] | None = None) -> Tuned[Any]:
        self.reporter.tell("doing", f"Verdict: tuning the {name} arm on validation")
        return tune(
            self.validation, weightings, space or self.tuned_plain.space, self.seed, self.workers, self.effort
        )

    def _rank(self, arm: TunedArm, repeat: int, with_coverage: bool) -> tuple[Ranking, float | None]:
        train, users = self.test.train, self.test.relevant.users
        fitted = (arm.weights(repeat), arm.tuned.settings, stream(self.seed, "verdict", repeat))

        def ranks_and_reach() -> Ints:
            model = fit_scorer(train, *fitted)
            listed = top_k(model, train, np.unique(users), 20)[0] if with_coverage else np.empty(0)
            return np.append(rank_held_out(self.test, model).ranks, len(np.unique(listed[listed >= 0])))

        results = self.workers.cache.get_or_compute(ranks_and_reach, *fitted, with_coverage)
        return Ranking(users, results[:-1]), int(results[-1]) / train.n_items if with_coverage else None
