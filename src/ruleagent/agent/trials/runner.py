"""Where weightings are measured: quickly by LossEraser, or surely from scratch. It has no test rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.agent.memory import Effect
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import ModelSettings
from ruleagent.core.threads import Workers
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.metrics import Ranking
from ruleagent.evaluation.paired import z_score
from ruleagent.evaluation.ranking import rank_held_out
from ruleagent.evaluation.rough import rank_roughly
from ruleagent.models.base import AnySettings, Model, RefitSettings, changed
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import confidence, weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.training.effort import FULL, Effort
from ruleagent.training.eraser import erase
from ruleagent.training.influence import influence_on_validation
from ruleagent.training.trainer import (
    checkpoints,
    finite_embeddings,
    fit,
    fit_scorer,
    normalised,
    pair_losses,
)
from ruleagent.training.tuning import Tuned, tune

CONFIRMING_RUNS = 4


@dataclass(frozen=True, eq=False)
class Fold:
    """Pairs to train on, with their signals, and pairs to be scored on."""

    holdout: Holdout
    matcher: PairMatcher
    # The scored users, in a numbering that all folds share.
    users: Ints


@dataclass(frozen=True, eq=False)
class Measurement:
    """One model's results on one fold, for each scored user."""

    users: Ints
    log_rank: Floats
    ndcg: Floats
    metrics: dict[str, float]


def effect_of(runs: Sequence[Measurement], controls: Sequence[Measurement]) -> Effect:
    """Runs against their paired controls. A user's differences are summed first, so that each counts once."""
    paired = list(zip(runs, controls, strict=False))
    _, user = np.unique(np.concatenate([run.users for run, _ in paired]), return_inverse=True)
    log_rank = np.concatenate([control.log_rank - run.log_rank for run, control in paired])
    ndcg = np.concatenate([run.ndcg - control.ndcg for run, control in paired])
    return Effect(
        float(log_rank.mean()),
        z_score(np.bincount(user, log_rank).astype(float)),
        float(ndcg.mean()),
        z_score(np.bincount(user, ndcg).astype(float)),
    )


def _effects(control: Measurement | None, *runs: Measurement | None) -> list[Effect | None]:
    return [effect_of([run], [control]) if run and control else None for run in runs]


@dataclass(eq=False)
class Weighting:
    """A way to weight pairs, and its trainings from scratch so far. The first is scored on validation."""

    weights_on: Callable[[PairMatcher], Floats]
    # For a model that is refitted: settings that suit it better than the plain model's.
    settings: RefitSettings | None = None
    runs: list[Measurement] = field(default_factory=list)
    model: Model | None = None
    diverged: bool = False


def weighting_of(
    rules: Tree, reviews: Reviews = NO_REVIEWS, settings: RefitSettings | None = None
) -> Weighting:
    return Weighting(partial(reviews.weights_under, rules), settings)


@dataclass(frozen=True)
class TrialRunner:
    # Validation, then any folds cut from the training pairs.
    folds: list[Fold]
    plain: Tuned[Any]
    # The same, or a stand-in for a model that has no loss to screen by.
    with_losses: ModelSettings
    alpha: float
    seed: int
    workers: Workers
    effort: Effort = FULL

    @property
    def validation(self) -> Fold:
        return self.folds[0]

    @property
    def settings(self) -> AnySettings:
        settings: AnySettings = self.plain.settings
        return settings

    def settings_for(self, rules: Tree) -> RefitSettings | None:
        """Tuned as the verdict will tune them, where that is cheap."""
        if not self.refits:
            return None
        weights = [weights_of(rules, self.validation.matcher)]
        found = tune(self.validation.holdout, weights, self.plain.space, self.seed, self.workers, self.effort)
        settings: RefitSettings = found.settings
        return settings

    @property
    def refits(self) -> bool:
        return isinstance(self.settings, RefitSettings)

    def influence(self, weighting: Weighting, key: int) -> Floats:
        """How much each training pair seems to harm validation, under this weighting."""
        holdout, weights = self.validation.holdout, weighting.weights_on(self.validation.matcher)

        def run(key: int) -> Floats:
            return self._cached(
                lambda: influence_on_validation(
                    self._model_of(weighting).embeddings, holdout, normalised(weights), key
                ),
                key,
                weights,
            )

        return self.workers.run(run, key)

    def try_out(
        self,
        in_force: Weighting,
        weightings: Sequence[Weighting],
        support: Callable[[], Floats],
        key: int,
        loss_key: int,
    ) -> tuple[list[Effect | None], Floats | None]:
        """Each weighting's effect after one trial, or None where it diverged; and the control's losses.

        The control trains on for as long under the weights in force: more epochs move the score by
        themselves. All share one random stream, so they differ in their weights alone.
        """
        if self.refits:
            self.train_from_scratch(weightings, 1)
            return _effects(*(next(iter(each.runs), None) for each in (in_force, *weightings))), None
        fold, current = self._trial_fold(key), in_force.weights_on(self.validation.matcher)
        train, identity = fold.holdout.train, (key, current, support())

        def erased(weights: Floats) -> Model:
            return erase(
                self._model_of(in_force), train, weights, confidence(weights, support()), self.alpha, key
            )

        @cache
        def control() -> Model:
            return erased(current)

        def run(weighting: Weighting) -> Measurement | None:
            weights = weighting.weights_on(fold.matcher)
            model = control if weighting is in_force else partial(erased, weights)
            return self._measure(
                fold, lambda: rank_held_out(fold.holdout, finite_embeddings(model())), *identity, weights
            )

        def losses(key: int) -> Floats:
            return self._cached(lambda: pair_losses(control(), train, key), key, *identity)

        return _effects(*self.workers.map(run, [in_force, *weightings])), self.workers.run(losses, loss_key)

    def _trial_fold(self, key: int) -> Fold:
        """Validation, or a fresh draw of its users where ranking for all would take longer than the trial."""
        fold = self.validation
        if self.effort.trial_users is None:
            return fold
        fewer = fold.holdout.of_at_most(self.effort.trial_users, stream(key, "users"))
        drawn = np.isin(np.unique(fold.holdout.relevant.users), fewer.relevant.users)
        return Fold(fewer, fold.matcher, fold.users[drawn])

    def train_from_scratch(self, weightings: Sequence[Weighting], runs: int = CONFIRMING_RUNS) -> None:
        """Bring each weighting up to `runs`. Run n has the same fold, seed and epochs for every weighting."""

        def run(job: tuple[Weighting, int]) -> Measurement | None:
            weighting, number = job
            fold = self.folds[number % len(self.folds)]
            weights = weighting.weights_on(fold.matcher)
            return self._measure(
                fold,
                partial(self._from_scratch, weighting, number),
                "confirm",
                number,
                weights,
                weighting.settings,
            )

        jobs = [
            (weighting, number) for weighting in weightings for number in range(len(weighting.runs), runs)
        ]
        for (weighting, _), measurement in zip(jobs, self.workers.map(run, jobs), strict=True):
            if measurement is None:
                weighting.diverged = True
            else:
                weighting.runs.append(measurement)

    def _from_scratch(self, weighting: Weighting, number: int) -> Ranking:
        fold, key = self.folds[number % len(self.folds)], stream(self.seed, "confirm", number)
        holdout, weights = fold.holdout, weighting.weights_on(fold.matcher)
        if self.refits:
            return rank_roughly(
                holdout, fit_scorer(holdout.train, weights, weighting.settings or self.settings, key)
            )
        # Cleaner data is learned sooner, so each weighting is judged where it does best.
        models = checkpoints(holdout.train, weights, self._shortened, key, self.effort.confirming_stops)
        ranking, model = min(
            ((rank_held_out(holdout, finite_embeddings(model)), model) for model in models),
            key=lambda found: found[0].log_rank().mean(),
        )
        if number == 0:
            weighting.model = model
        return ranking

    def _model_of(self, weighting: Weighting) -> Model:
        """A model with losses, on the validation fold. A resumed run may not have trained it yet."""
        if weighting.model is None and not self.refits:
            self._from_scratch(weighting, 0)
        if weighting.model is None:
            fold, key = self.validation, stream(self.seed, "stand-in")
            weighting.model = fit(
                fold.holdout.train, weighting.weights_on(fold.matcher), self._shortened, key
            )
        return weighting.model

    def _measure(self, fold: Fold, rank: Callable[[], Ranking], *identity: object) -> Measurement | None:
        try:
            ranking = Ranking(fold.holdout.relevant.users, self._cached(lambda: rank().ranks, *identity))
        except DivergedError:
            return None
        return Measurement(fold.users, ranking.log_rank(), ranking.ndcg(20), ranking.reported())

    def _cached(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        return self.workers.cache.get_or_compute(compute, self.settings, *identity)

    @property
    def _shortened(self) -> ModelSettings:
        """Later epochs add a little to every weighting alike."""
        return changed(self.with_losses, epochs=min(self.with_losses.epochs, self.effort.confirming_epochs))
