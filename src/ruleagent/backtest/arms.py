"""The arms of the comparison: each is tuned on validation, and then trained and scored on every test fold."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from ruleagent.backtest.statistics import clustered_z
from ruleagent.backtest.verdict import Margin, Worth
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import DivergedError
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.core.resources import Workers
from ruleagent.logs.splits import Holdout, clusters_of
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import Scorer, TuningSpace, changed
from ruleagent.models.denoisers import denoised_space
from ruleagent.models.ranking import Ranking, ranks_of, rough_ranks
from ruleagent.models.trainer import fit_and_score, nearer_to_plain
from ruleagent.models.tuning import Effort, Tuned, tune, uniform_weights

# What the target-only arm may give to pairs that miss the target: from removing them to no change.
_OFF_TARGET_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0)
# For each fold, a weight for each of its training pairs.
Weights = Sequence[Floats]


@dataclass(frozen=True, eq=False)
class TunedArm:
    """One side of the comparison, with settings tuned on validation, before it is scored on test."""

    tuned: Tuned[Any]
    # For each seed, the weights of the test folds.
    weights: Callable[[int], Weights]
    # Whether those differ from seed to seed.
    random: bool = False
    off_target_weight: float | None = None
    # What is scored in a fold in place of its model. Such an arm has one seed.
    serve: Callable[[Holdout, Scorer], Scorer] | None = None


@dataclass(frozen=True, eq=False)
class Arm:
    """One side of the comparison, such as plain or cleaned, with its settings and its results on test."""

    settings: BaseModel
    validation_ndcg: float
    # One ranking of the test pairs for each seed. A list has no seed, and one ranking.
    rankings: list[Ranking]
    # The user and the window of each of a metric's values.
    clusters: tuple[Ints, Ints]
    # The share of the catalogue that reaches some test user's top 20, under the first seed.
    coverage: float | None = None
    off_target_weight: float | None = None

    @property
    def ndcg(self) -> Floats:
        """NDCG@20 as a [seed, user in a window] table."""
        return np.array([ranking.ndcg(20) for ranking in self.rankings])

    @property
    def metrics(self) -> dict[str, float]:
        """Each reported metric, averaged over the seeds."""
        by_seed = [ranking.reported() for ranking in self.rankings]
        return {name: float(np.mean([metrics[name] for metrics in by_seed])) for name in by_seed[0]}


@dataclass(frozen=True)
class ArmComparison:
    """Tunes each arm on the `tuning` folds and scores it on the `test` folds. Equal fits are shared."""

    tuning: Sequence[Holdout]
    test: Sequence[Holdout]
    # Every other arm starts its own tuning from here.
    tuned_plain: Tuned[Any]
    seed: int
    effort: Effort
    workers: Workers
    reporter: Reporter
    # By the digest of what they depend on, so that identical weightings share their fits.
    _tuned: dict[str, Tuned[Any]] = field(default_factory=dict, init=False)
    # And by whether the model is served in a blend.
    _ranked: dict[tuple[str, bool], tuple[Ranking, float | None]] = field(default_factory=dict, init=False)

    def plain(self) -> TunedArm:
        """The arm that trains on the log as it is, with every weight 1."""
        return TunedArm(self.tuned_plain, lambda _: uniform_weights(self.test))

    def weighted(
        self, name: str, tuning: Weights, test: Weights, near: AlsSettings | None = None
    ) -> TunedArm:
        """Tunes an arm under these weights, starting from the grid point nearest to `near`, if given."""
        space = self.tuned_plain.space
        if near is not None and isinstance(space.start, AlsSettings):
            nearest = {
                setting: values[np.abs(np.log(np.divide(values, getattr(near, setting)))).argmin()]
                for setting, values in space.choices.items()
            }
            space = replace(space, start=changed(space.start, **nearest))
        is_plain = all((weights == 1).all() for weights in tuning)
        return TunedArm(self.tuned_plain if is_plain else self._tune(name, [tuning], space), lambda _: test)

    def denoised(self, name: str) -> TunedArm:
        """Tunes an arm that trains with the named denoiser on unweighted pairs."""
        space = denoised_space(self.tuned_plain.space, name)
        return replace(self.plain(), tuned=self._tune(name, [uniform_weights(self.tuning)], space))

    def shuffled(self, tuning: Weights, cleaned: TunedArm) -> TunedArm:
        """The control arm: the cleaned weights permuted, under the plain or the cleaned arm's settings."""

        def permuted(weights: Weights, *repeat: int) -> Weights:
            return list(map(generator(self.seed, "shuffle", *repeat).permutation, weights))

        spaces = (_narrowed_space(tuned.space, steps=0) for tuned in (self.tuned_plain, cleaned.tuned))
        tried = [self._tune("shuffled", [permuted(tuning)], space) for space in spaces]
        best = min(tried, key=lambda tuned: tuned.log_rank)
        return TunedArm(best, partial(permuted, cleaned.weights(0)), random=True)

    def target_only(self, tuning: Sequence[Mask], test: Sequence[Mask]) -> TunedArm:
        """Tunes an arm with one weight for all pairs that miss the target, near the plain settings."""
        weightings = [[np.where(met, 1, weight) for met in tuning] for weight in _OFF_TARGET_WEIGHTS]
        tuned = self._tune("target-only", weightings, _narrowed_space(self.tuned_plain.space, steps=1))
        weight = _OFF_TARGET_WEIGHTS[tuned.weighting]
        return TunedArm(tuned, lambda _: [np.where(met, 1, weight) for met in test], off_target_weight=weight)

    def score_list(self, settings: BaseModel, validation_ndcg: float, lists: Sequence[Scorer]) -> Arm:
        """Scores an arm that needs no training, given its list of items for each test fold."""
        folds = zip(self.test, lists, strict=True)
        ranks = self.workers.for_kernels().map(lambda fold: ranks_of(*fold), folds)
        return Arm(settings, validation_ndcg, [Ranking.of(self.test, np.concatenate(ranks))], self._clusters)

    def score(
        self,
        tuned_arms: Mapping[str, TunedArm],
        seeds: int,
        refit: Callable[[], Scorer],
        with_coverage: Collection[str],
    ) -> tuple[dict[str, Arm], Scorer]:
        """Trains and scores the arms on test. Also returns the model of `refit`, run on a spare core."""
        self.reporter.tell("doing", "Verdict: scoring on test, and refitting on all rows")
        keys, jobs = self._plan_fits(tuned_arms, seeds, with_coverage)
        *_, model = self.workers.map(lambda job: job(), [*jobs, refit])
        return {name: self._scored_arm(arm, keys[name]) for name, arm in tuned_arms.items()}, model

    def ablations(
        self, cleaned: TunedArm, weightings: Mapping[str, Callable[[], Weights]], seeds: int
    ) -> dict[str, Arm]:
        """Scores other weightings of the test folds, with no tuning. Any that diverge are left out.

        Each takes the settings of the cleaned arm or the plain one, whichever has the nearer weights.
        """

        def variant(weights_of: Callable[[], Weights]) -> TunedArm:
            nearly_plain = nearer_to_plain(weights_of()[-1], cleaned.weights(0)[-1])
            # Made again for each fit, as there may be too many to hold.
            return TunedArm(self.tuned_plain if nearly_plain else cleaned.tuned, lambda _: weights_of())

        def attempt(job: Callable[[], Any]) -> None:
            with suppress(DivergedError):
                job()

        variants = {name: variant(weights_of) for name, weights_of in weightings.items()}
        fits, jobs = self._plan_fits(variants, seeds)
        self.workers.map(attempt, jobs)
        return {
            name: self._scored_arm(variants[name], keys)
            for name, keys in fits.items()
            if all((key, False) in self._ranked for key in keys)
        }

    @cached_property
    def _clusters(self) -> tuple[Ints, Ints]:
        return clusters_of(self.test)

    def _tune(self, name: str, weightings: Sequence[Weights], space: TuningSpace[Any]) -> Tuned[Any]:
        """Finds the best settings and weighting on validation, once for any given inputs."""
        if (key := digest(space, *(fold for weights in weightings for fold in weights))) not in self._tuned:
            self.reporter.tell("doing", f"Verdict: tuning the {name} arm on validation")
            self._tuned[key] = tune(self.tuning, weightings, space, self.seed, self.workers, self.effort)
        return self._tuned[key]

    def _fit_keys(self, arm: TunedArm, seeds: int) -> list[str]:
        """For each seed, a digest of all that the fit depends on. Each test window stands in for a seed."""
        seeds = 1 if arm.serve else math.ceil(seeds / len(self.test))
        weights = [digest(*arm.weights(repeat)) for repeat in range(seeds if arm.random else 1)]
        settings, seeded = arm.tuned.settings, arm.tuned.space.seeded
        return [
            digest(weights[repeat % len(weights)], settings, seeded and repeat) for repeat in range(seeds)
        ]

    def _plan_fits(
        self, arms: Mapping[str, TunedArm], seeds: int, with_coverage: Collection[str] = ()
    ) -> tuple[dict[str, list[str]], list[Callable[[], Any]]]:
        """Each arm's fit keys, and one job for each distinct fit that has not been made yet."""
        keys, jobs = {name: self._fit_keys(arm, seeds) for name, arm in arms.items()}, {}
        covered = {keys[name][0] for name in arms if name in with_coverage}
        # An arm that serves goes first. Its job is the longest, and also ranks by the model alone.
        for name, arm in sorted(arms.items(), key=lambda named: named[1].serve is None):
            for repeat, key in enumerate(keys[name]):
                if (key, bool(arm.serve)) not in self._ranked and key not in jobs:
                    jobs[key] = partial(self._fit_and_rank, key, arm, repeat, key in covered)
        return keys, list(jobs.values())

    def _scored_arm(self, arm: TunedArm, fits: list[str]) -> Arm:
        """Collects the results of an arm's finished fits, given their keys."""
        rankings, coverages = zip(*(self._ranked[key, bool(arm.serve)] for key in fits), strict=True)
        settings, ndcg = arm.tuned.settings, arm.tuned.ndcg
        return Arm(settings, ndcg, list(rankings), self._clusters, coverages[0], arm.off_target_weight)

    def _fit_and_rank(self, key: str, arm: TunedArm, repeat: int, with_coverage: bool) -> None:
        """Trains the arm on each test fold with one seed, and stores its rankings and coverage at `key`."""

        def ranks_and_reach(holdout: Holdout, model: Scorer) -> tuple[list[Ints], int]:
            listed = np.zeros(holdout.train.n_items, bool)
            own = rough_ranks(holdout, model, listed if with_coverage else None)
            served = [ranks_of(holdout, arm.serve(holdout, model))] if arm.serve else []
            return [own, *served], int(listed.sum())

        def compute() -> Ints:
            fitted = (arm.weights(repeat), arm.tuned.settings, stream_key(self.seed, "verdict", repeat))
            ranks, reach = zip(*fit_and_score(self.test, *fitted, ranks_and_reach), strict=True)
            return np.append(np.hstack(ranks), sum(reach))

        results = self.workers.cache.get_or_compute(compute, "verdict", key, with_coverage, bool(arm.serve))
        coverage = int(results[-1]) / sum(holdout.train.n_items for holdout in self.test)
        own, *served = (Ranking.of(self.test, ranks) for ranks in np.split(results[:-1], 1 + bool(arm.serve)))
        self._ranked[key, False] = own, coverage if with_coverage else None
        if served:
            self._ranked[key, True] = served[0], None


def _narrowed_space(space: TuningSpace[Any], steps: int) -> TuningSpace[Any]:
    """The tuning space with only the values that are at most so many steps from its start."""
    places = {name: values.index(getattr(space.start, name)) for name, values in space.choices.items()}
    choices = {name: space.choices[name][max(at - steps, 0) : at + steps + 1] for name, at in places.items()}
    return replace(space, choices=choices, coupled=False)


def worth_over(cleaned: Arm, without: Arm) -> Worth:
    """What a rule adds: the cleaned arm against the arm without that rule, on the seeds that both have."""
    paired = list(zip(cleaned.rankings, without.rankings, strict=False))
    log_rank = np.mean([other.log_rank() - own.log_rank() for own, other in paired], axis=0)
    ndcg = np.mean([own.ndcg(20) - other.ndcg(20) for own, other in paired], axis=0)
    z, ndcg_z = (clustered_z(differences, *cleaned.clusters) for differences in (log_rank, ndcg))
    return Worth(float(log_rank.mean()), z, float(ndcg.mean()), ndcg_z, ndcg_margin_over(cleaned, without))


def ndcg_margin_over(cleaned: Arm, without: Arm) -> Margin:
    """The cleaned arm's margin in NDCG@20 over another, on the seeds that both have."""
    return Margin.between(cleaned.ndcg[: len(without.rankings)], without.ndcg, *cleaned.clusters)
