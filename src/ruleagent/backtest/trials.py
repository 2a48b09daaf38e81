"""Training under a change to the rules, and measuring it on the validation folds. It has no test rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.gate import ChangeKind, Effect, gate, is_hopeless
from ruleagent.backtest.statistics import clustered_z
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.splits import Holdout, clusters_of
from ruleagent.models.als import Als, AlsSettings, als_space
from ruleagent.models.base import Model, RefitSettings, changed
from ruleagent.models.bpr import scores
from ruleagent.models.loss_eraser import erase
from ruleagent.models.ranking import Ranking, rough_ranks
from ruleagent.models.trainer import (
    als_models,
    checkpoints,
    finite_embeddings,
    fit_scorer,
    normalised,
    pair_losses,
)
from ruleagent.models.tuning import Effort, Tuned, tune, uniform_weights
from ruleagent.rules.editing import Tree, renumbered, without_labels
from ruleagent.rules.judgement import confidence, weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS, ReviewedJudgement, Reviews
from ruleagent.rules.schema import Rule

# The log-rank levels off where NDCG@20 stops counting.
_HEAD_OF_LIST = 20


@dataclass(frozen=True)
class Weighting:
    """All that a trial trains under: rules, reviews of single pairs, and the model settings for them."""

    rules: Tree = ()
    reviews: Reviews = NO_REVIEWS
    # Settings of the learner's ALS, and of any other model that is refitted. None means the plain ones.
    als: AlsSettings | None = None
    settings: RefitSettings | None = None
    # For cross-fitting: the same rules as fitted on the even folds alone, and on the odd folds alone.
    halves: tuple["Weighting", ...] = ()

    def weights(self, matcher: PairMatcher) -> Floats:
        return self.judge(matcher).weights if self.reviews else weights_of(self.rules, matcher)

    def judge(self, matcher: PairMatcher) -> ReviewedJudgement:
        """Applies the rules to these pairs, and then the reviews."""
        return self.reviews.apply(self.rules, matcher)

    def for_fold(self, number: int) -> "Weighting":
        """The cross-fitted version to judge this fold by: the one fitted on the other half of the folds."""
        return replace(self.halves[1 - number % 2], reviews=self.reviews) if self.halves else self

    @property
    def for_training(self) -> "Weighting":
        """A copy without labels or halves, which cannot change the trained model, for a cache key."""
        return replace(self, rules=without_labels(self.rules), halves=())

    def with_rules(self, rules: Tree, fitted: Mapping[str, Sequence[Rule]] | None = None) -> "Weighting":
        """A copy with other rules. Unchanged ones keep their halves; `fitted` has new ones' halves, by id."""

        def identity(rule: Rule) -> Tree:
            return renumbered(without_labels((rule,)))

        def of_half(number: int, rule: Rule) -> Rule:
            both = (fitted or {}).get(rule.id) or known.get(identity(rule))
            return both[number].model_copy(update={"id": rule.id}) if both and not rule.children else rule

        halves = self.halves or (self, self)
        every = zip(self.rules, *(half.rules for half in halves), strict=True)
        known = {identity(rule): both for rule, *both in every}
        new = (replace(halves[n], rules=tuple(of_half(n, rule) for rule in rules)) for n in range(2))
        return replace(self, rules=rules, halves=tuple(new))

    def edited(self, edit: Callable[[Tree], Tree]) -> "Weighting":
        """A copy with `edit` applied to its rules, and to those of each half."""
        return replace(self, rules=edit(self.rules), halves=tuple(half.edited(edit) for half in self.halves))


class Trials:
    """Holds the rules in force, and measures changes to them by training on the validation folds."""

    def __init__(
        self,
        folds: list[Fold],
        tuning: list[Fold],
        plain: Tuned[Any],
        eraser_alpha: float,
        seed: int,
        workers: Workers,
        effort: Effort,
    ) -> None:
        """The first of the `folds` has all the training pairs of the others."""
        self.folds, self.seed, self.workers, self.effort = folds, seed, workers, effort
        self.settings, self._space, self._tuning = plain.settings, plain.space, tuning
        self._alpha = eraser_alpha
        self.is_als = isinstance(self.settings, AlsSettings)
        self.is_gradient_model = isinstance(self.settings, ModelSettings)
        # Only ALS can start warm, which makes many windows cheap.
        runs = len(folds) if self.is_als else effort.runs_on([fold.holdout for fold in folds], plain.space)
        self._runs = [number % len(folds) for number in range(runs)]
        self._holdouts = [folds[number].holdout for number in self._runs]
        self._als_states = lru_cache(2)(self._train_als)
        self._gradient_models = lru_cache(1)(self._train_gradient_model)
        self.start_from(Weighting())

    def start_from(self, weighting: Weighting) -> None:
        """Puts these rules in force without a trial, and forgets the best so far."""
        # A simplification is held against the best rules so far, so that slight losses cannot add up.
        self.in_force = self._best = weighting

    def adopt(self, weighting: Weighting) -> None:
        """Puts in force a weighting that has passed `judge`, and notes whether it is the best so far."""
        effect = self.effect(weighting, self._best)
        self._best = self._best if effect and effect.log_rank_gain < 0 else weighting
        self.in_force = weighting

    def judge(self, weighting: Weighting, kind: ChangeKind, tries: int) -> tuple[Effect | None, str | None]:
        """Measures a change, and returns its effect with the gate's reason to refuse it, if any."""
        effect = self.effect(weighting, self._best if kind is ChangeKind.SIMPLIFICATION else self.in_force)
        return effect, gate(kind, tries, effect)

    def effect(self, weighting: Weighting, against: Weighting) -> Effect | None:
        """Compares two weightings on validation, paired by user. None if a training diverged.

        A model that trains from scratch stops after its first runs if those show clear harm.
        """

        def on_first(runs: int) -> Effect:
            ranks = (self._validation_ranks(own, runs) for own in (weighting, against))
            return _paired_effect(self._holdouts[:runs], *ranks)

        # A gradient model trains on one core, so two of its runs take no longer than one.
        few, every = 1 + self.is_gradient_model, len(self._runs)
        try:
            if not self.is_als and few < every and is_hopeless(early := on_first(few)):
                return early
            return on_first(every)
        except DivergedError:
            return None

    @property
    def metrics(self) -> dict[str, float]:
        """The validation metrics of the rules in force."""
        return Ranking.of(self._holdouts, self._validation_ranks(self.in_force)).reported()

    @property
    def folds_in_words(self) -> str:
        """How many folds a trial trains on, such as "4 window(s)"."""
        return f"{len(set(self._runs))} {'window' if self._holdouts[0].period else 'fold'}(s)"

    @cached_property
    def scored_users(self) -> int:
        return int(clusters_of(self._holdouts)[0].max()) + 1

    def tuned(self, weighting: Weighting) -> Weighting:
        """The weighting with model settings tuned for its weights. A gradient model's are not tuned again."""
        if self.is_gradient_model or not self._space.choices:
            return weighting
        holdouts = [fold.holdout for fold in self._tuning]
        weights = self._fold_weights(weighting, self._tuning)
        settings = tune(holdouts, [weights], self._space, self.seed, self.workers, self.effort).settings
        return replace(weighting, als=settings) if self.is_als else replace(weighting, settings=settings)

    @cached_property
    def plain_als(self) -> AlsSettings:
        """The ALS settings that are tuned for the unweighted log, whichever model the run uses."""
        if isinstance(self.settings, AlsSettings):
            return self.settings
        holdouts, workers = [fold.holdout for fold in self._tuning], self.workers.for_kernels()
        space = als_space(holdouts[0].train)
        return tune(holdouts, [uniform_weights(holdouts)], space, self.seed, workers, self.effort).settings

    def train(
        self, weightings: Sequence[Weighting], pair_fit: Callable[[], Floats], key: int
    ) -> list[Effect | None]:
        """Each weighting's effect after training under it: by LossEraser on a gradient model, else anew."""
        if self.is_als:
            return [self.effect(weighting, self.in_force) for weighting in weightings]
        if not self.is_gradient_model:
            self._validation_ranks(self.in_force)
            return self.workers.map(lambda weighting: self.effect(weighting, self.in_force), weightings)
        fold, most = self.folds[0], self.effort.trial_users
        holdout = fold.holdout.sample_users(most, stream_key(key, "users")) if most else fold.holdout
        [current], fits = self._fold_weights(self.in_force, [fold]), pair_fit()
        start = partial(self._gradient_models, self.in_force.for_training)

        def ranks(weighting: Weighting) -> Ints | None:
            [weights] = self._fold_weights(weighting, [fold])

            def erased() -> Ints:
                trust = confidence(weights, fits)
                model = erase(start(), holdout.train, weights, trust, self._alpha, key)
                return rough_ranks(holdout, finite_embeddings(model))

            try:
                return self._cached(erased, key, current, fits, weights)
            except DivergedError:
                return None

        # More epochs move the score by themselves, so the rules in force train on as a control.
        control = self.workers.run(ranks, self.in_force)
        found = self.workers.map(ranks, weightings)
        return [
            None if own is None or control is None else _paired_effect([holdout], own, control)
            for own in found
        ]

    def losses(self, key: int) -> Floats:
        """Each training pair's loss in the first fold, under the gradient model in force or else ALS."""
        train, in_force = self.folds[0].holdout.train, self.in_force

        def compute() -> Floats:
            if self.is_gradient_model:
                return pair_losses(self._gradient_models(in_force.for_training), train, key)
            model = self.als_state(in_force)[0]
            return 1 - scores(model.users, model.items, train.users, train.items)

        identity = ("losses", key, in_force.als, *self._fold_weights(in_force, self.folds[:1]))
        return self.workers.run(self._cached, compute, *identity)

    def als_state(self, weighting: Weighting) -> list[Als]:
        """An ALS model for each fold, trained under this weighting. The latest two are cached."""
        return self._als_states(weighting.for_training)

    def _train_als(self, weighting: Weighting) -> list[Als]:
        """Trains ALS on each fold. The result depends on this weighting alone, so a resume repeats it."""
        holdouts, weights = [fold.holdout for fold in self.folds], self._fold_weights(weighting, self.folds)
        settings, key = weighting.als or self.plain_als, stream_key(self.seed, "trial")
        return self.workers.for_kernels().run(als_models, holdouts, weights, settings, key)

    def _train_gradient_model(self, weighting: Weighting) -> Model:
        [weights] = self._fold_weights(weighting, self.folds[:1])
        return self._best_checkpoint(self.folds[0].holdout, weights, 0)[1]

    def _validation_ranks(self, weighting: Weighting, first: int | None = None) -> Ints:
        """Ranks of the held-out pairs of every run, or of the `first` so many.

        A run has the same fold and seed for any weighting.
        """
        start, reviews = self.in_force.for_training if self.is_als else Weighting(), weighting.reviews.entries

        def identity(run: int) -> tuple[object, ...]:
            own, holdout = weighting.for_fold(self._runs[run]).for_training, self._holdouts[run]
            tried = (own.rules, own.als if self.is_als else weighting.settings, reviews)
            fold = (run, len(holdout.train), len(holdout.relevant))
            return fold, tried, start.rules, start.als, start.reviews.entries

        def ranks_of_run(run: int) -> Ints:
            return self._cached(partial(self._ranks_of_run, weighting, run), *identity(run))

        def warm_runs() -> Ints:
            self.als_state(self.in_force)
            return np.concatenate(self.workers.map(partial(self._ranks_of_run, weighting), runs))

        runs = range(len(self._runs))[:first]
        if self.is_als:
            return self._cached(warm_runs, *map(identity, runs))
        return np.concatenate(self.workers.map(ranks_of_run, runs))

    def _ranks_of_run(self, weighting: Weighting, run: int) -> Ints:
        """Trains on one run's fold, and ranks its held-out pairs. ALS starts warm from the rules in force."""
        fold, own = self.folds[self._runs[run]], weighting.for_fold(self._runs[run])
        holdout, weights = fold.holdout, own.weights(fold.matcher)
        settings = (own.als or self.plain_als) if self.is_als else weighting.settings or self.settings
        if isinstance(settings, AlsSettings):
            model = settings.trained(self.als_state(self.in_force)[run], normalised(weights))
            return rough_ranks(holdout, model)
        if isinstance(settings, RefitSettings):
            key = stream_key(self.seed, "trial", run)
            return rough_ranks(holdout, fit_scorer(holdout.train, weights, settings, key))
        return self._best_checkpoint(holdout, weights, run)[0]

    def _best_checkpoint(self, holdout: Holdout, weights: Floats, run: int) -> tuple[Ints, Model]:
        """Trains anew, and returns the best checkpoint's ranks and model, as clean data is learned sooner."""
        # Later epochs add a little to every weighting alike.
        settings = changed(self.settings, epochs=min(self.settings.epochs, self.effort.confirming_epochs))
        key, stops = stream_key(self.seed, "trial", run), self.effort.confirming_stops
        models = checkpoints(holdout.train, weights, settings, key, stops)
        ranked = ((rough_ranks(holdout, finite_embeddings(model)), model) for model in models)
        return min(ranked, key=lambda found: Ranking.of([holdout], found[0]).log_rank(_HEAD_OF_LIST).mean())

    def _fold_weights(self, weighting: Weighting, folds: Sequence[Fold]) -> list[Floats]:
        return self.workers.for_kernels().map(weighting.weights, [fold.matcher for fold in folds])

    def _cached(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        return self.workers.cache.get_or_compute(compute, self.settings, *identity)


def _paired_effect(holdouts: Sequence[Holdout], ranks: Ints, control_ranks: Ints) -> Effect:
    """The gains in log-rank and NDCG@20 over the control's ranks, with their clustered z-scores."""
    own, control = Ranking.of(holdouts, ranks), Ranking.of(holdouts, control_ranks)
    users, folds = clusters_of(holdouts)
    base = control.log_rank(_HEAD_OF_LIST)
    log_rank, ndcg = base - own.log_rank(_HEAD_OF_LIST), own.ndcg(20) - control.ndcg(20)
    z, ndcg_z = (clustered_z(differences, users, folds) for differences in (log_rank, ndcg))
    return Effect(float(log_rank.sum() / -base.sum()), z, float(ndcg.mean()), ndcg_z, int(users.max()) + 1)
