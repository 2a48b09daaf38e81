"""The arms of the comparison: each tuned on validation, refitted on train plus validation, scored on test."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from ruleagent.backtest.popular import ListSettings, Popularity
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import DivergedError
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import generator, stream
from ruleagent.core.threads import Workers
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.metrics import Ranking
from ruleagent.evaluation.ranking import rank_held_out, ranks_of
from ruleagent.models.base import Scorer, TuningSpace
from ruleagent.models.denoisers import denoised
from ruleagent.training.effort import Effort
from ruleagent.training.trainer import fit_scorer, nearer_to_plain
from ruleagent.training.tuning import Tuned, tune

OFF_TARGET_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
_MOST_USERS_TO_CHOOSE_A_LIST = 4000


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
    settings: BaseModel
    validation_ndcg: float
    # One ranking of the test pairs for each seed. A list has no seed, and one ranking.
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
    # By the digest of what they depend on, so that identical weightings share their fits.
    _tuned: dict[str, Tuned[Any]] = field(default_factory=dict, init=False)
    _ranked: dict[str, tuple[Ranking, float | None]] = field(default_factory=dict, init=False)

    def plain(self) -> TunedArm:
        return TunedArm(self.tuned_plain, lambda _: np.ones(len(self.test.train)))

    def cleaned(self, search_weights: Floats, weights: Floats) -> TunedArm:
        return self.weighted("cleaned", search_weights, weights)

    def weighted(self, name: str, search_weights: Floats, weights: Floats) -> TunedArm:
        return TunedArm(self._tune(name, [search_weights]), lambda _: weights)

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

    def popular(self, search_lists: Popularity, lists: Popularity) -> Arm:
        """The list that does best on validation, made anew from train plus validation."""
        self.reporter.tell("doing", "Verdict: choosing a popular list on validation")
        holdout = self.validation.of_at_most(_MOST_USERS_TO_CHOOSE_A_LIST, stream(self.seed, "tuning users"))

        def ranking(source: Popularity, held: Holdout, settings: ListSettings) -> Ranking:
            def ranks() -> Ints:
                return rank_held_out(held, source.scorer(settings)).ranks

            known = self.workers.cache.get_or_compute(ranks, settings, held is self.test)
            return Ranking(held.relevant.users, known)

        candidates = list(search_lists.candidates())
        tried = self.workers.map(partial(ranking, search_lists, holdout), candidates)
        best = int(np.argmin([each.log_rank().mean() for each in tried]))
        chosen = candidates[best]
        return Arm(chosen, float(tried[best].ndcg(20).mean()), [ranking(lists, self.test, chosen)])

    def score(
        self,
        tuned_arms: Mapping[str, TunedArm],
        seeds: int,
        refit: Callable[[], Scorer],
        with_coverage: Collection[str],
    ) -> tuple[dict[str, Arm], Scorer]:
        """The last `refit` needs nothing from the test rows, so it takes a core that would be idle."""
        self.reporter.tell("doing", "Verdict: scoring on test, and refitting on all rows")
        fits = {name: self._fits(arm, seeds) for name, arm in tuned_arms.items()}
        covered = {fits[name][0] for name in tuned_arms if name in with_coverage}
        jobs: list[Callable[[], Any]] = [
            partial(self._rank, key, arm, repeat, key in covered)
            for key, (arm, repeat) in self._new(tuned_arms, fits).items()
        ]
        *_, model = self.workers.map(lambda job: job(), [*jobs, refit])
        return {name: self._arm(arm, fits[name]) for name, arm in tuned_arms.items()}, model

    def ablations(
        self, cleaned: TunedArm, weightings: Mapping[str, Callable[[], Floats]], seeds: int
    ) -> dict[str, Arm]:
        """Other weights of train plus validation, with no tuning. Any that diverge are left out.

        Each takes the settings of the cleaned arm or the plain one, whichever has the nearer weights.
        """

        def variant(weights_of: Callable[[], Floats]) -> TunedArm:
            nearly_plain = nearer_to_plain(weights_of(), cleaned.weights(0))
            # Made again for each fit, as there may be too many to hold.
            return TunedArm(self.tuned_plain if nearly_plain else cleaned.tuned, lambda _: weights_of())

        def attempt(job: tuple[str, tuple[TunedArm, int]]) -> None:
            with suppress(DivergedError):
                self._rank(job[0], *job[1], with_coverage=False)

        variants = {name: variant(weights_of) for name, weights_of in weightings.items()}
        fits = {name: self._fits(arm, seeds) for name, arm in variants.items()}
        self.workers.map(attempt, self._new(variants, fits).items())
        return {
            name: self._arm(variants[name], keys)
            for name, keys in fits.items()
            if all(key in self._ranked for key in keys)
        }

    def _tune(self, name: str, weightings: list[Floats], space: TuningSpace[Any] | None = None) -> Tuned[Any]:
        if space is None and len(weightings) == 1 and (weightings[0] == 1).all():
            return self.tuned_plain
        space = space or self.tuned_plain.space
        if (key := digest(space, *weightings)) not in self._tuned:
            self.reporter.tell("doing", f"Verdict: tuning the {name} arm on validation")
            self._tuned[key] = tune(self.validation, weightings, space, self.seed, self.workers, self.effort)
        return self._tuned[key]

    def _fits(self, arm: TunedArm, seeds: int) -> list[str]:
        """For each seed, a name for its fit. Where the seed changes nothing, all have the same."""
        weights = [digest(arm.weights(repeat)) for repeat in range(seeds if arm.random else 1)]
        return [
            digest(weights[repeat % len(weights)], arm.tuned.settings, arm.tuned.space.seeded and repeat)
            for repeat in range(seeds)
        ]

    def _new(
        self, arms: Mapping[str, TunedArm], fits: Mapping[str, list[str]]
    ) -> dict[str, tuple[TunedArm, int]]:
        """Each fit that is yet to be made, with the first arm and seed that need it."""
        new: dict[str, tuple[TunedArm, int]] = {}
        for name, keys in fits.items():
            for repeat, key in enumerate(keys):
                if key not in self._ranked:
                    new.setdefault(key, (arms[name], repeat))
        return new

    def _arm(self, arm: TunedArm, fits: list[str]) -> Arm:
        rankings, coverage = [self._ranked[key][0] for key in fits], self._ranked[fits[0]][1]
        return Arm(arm.tuned.settings, arm.tuned.ndcg, rankings, coverage, arm.off_target_weight)

    def _rank(self, key: str, arm: TunedArm, repeat: int, with_coverage: bool) -> None:
        train, users = self.test.train, self.test.relevant.users
        fitted = (arm.weights(repeat), arm.tuned.settings, stream(self.seed, "verdict", repeat))

        def ranks_and_reach() -> Ints:
            listed = np.zeros(train.n_items, bool) if with_coverage else None
            ranks = ranks_of(fit_scorer(train, *fitted), train, self.test.relevant, listed=listed)
            return np.append(ranks, 0 if listed is None else listed.sum())

        results = self.workers.cache.get_or_compute(ranks_and_reach, *fitted, with_coverage)
        coverage = int(results[-1]) / train.n_items if with_coverage else None
        self._ranked[key] = Ranking(users, results[:-1]), coverage
