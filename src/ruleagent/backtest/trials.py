"""Training under a change to the rules, and measuring it on the validation folds. It has no test rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.gate import ChangeKind, Effect, gate
from ruleagent.backtest.statistics import clustered_z
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import stream
from ruleagent.core.resources import Workers
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.splits import Holdout, clusters_of
from ruleagent.models.als import Als, AlsSettings, als_space
from ruleagent.models.base import Model, RefitSettings, changed
from ruleagent.models.bpr import scores
from ruleagent.models.loss_eraser import erase
from ruleagent.models.metrics import Ranking
from ruleagent.models.ranking import ranks_of, rough_ranks
from ruleagent.models.trainer import (
    als_models,
    checkpoints,
    finite_embeddings,
    fit_scorer,
    normalised,
    pair_losses,
)
from ruleagent.models.tuning import Effort, Tuned, even_weights, tune
from ruleagent.rules.editing import Tree, renumbered, without_words
from ruleagent.rules.judgement import confidence
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.rules.schema import Rule

# The log-rank levels off where NDCG@20 stops counting.
_HEAD_OF_LIST = 20


@dataclass(frozen=True)
class Weighting:
    """A set of rules as it is tried, with the settings that suit it."""

    rules: Tree = ()
    reviews: Reviews = NO_REVIEWS
    # Those of the ALS that the learner works on, and of any other model that is refitted. None is plain.
    als: AlsSettings | None = None
    settings: RefitSettings | None = None
    # The same rules, with the numbers that only the even folds gave, and those of the odd folds.
    halves: tuple["Weighting", ...] = ()

    def for_fold(self, number: int) -> "Weighting":
        """With numbers that this fold had no part in."""
        return self.halves[1 - number % 2] if self.halves else self

    @property
    def bare(self) -> "Weighting":
        """Only what decides the model that is trained under it."""
        return replace(self, rules=without_words(self.rules), halves=())

    def with_rules(self, rules: Tree, fitted: Mapping[str, Sequence[Rule]] | None = None) -> "Weighting":
        """A top-level rule that it has already keeps its halves. `fitted` has those of new ones, by id."""

        def numbers(rule: Rule) -> Tree:
            return renumbered(without_words((rule,)))

        def of_half(number: int, rule: Rule) -> Rule:
            both = (fitted or {}).get(rule.id) or known.get(numbers(rule))
            return both[number].model_copy(update={"id": rule.id}) if both and not rule.children else rule

        halves = self.halves or (self, self)
        every = zip(self.rules, *(half.rules for half in halves), strict=True)
        known = {numbers(rule): both for rule, *both in every}
        new = (replace(halves[n], rules=tuple(of_half(n, rule) for rule in rules)) for n in range(2))
        return replace(self, rules=rules, halves=tuple(new))

    def edited(self, edit: Callable[[Tree], Tree]) -> "Weighting":
        return replace(self, rules=edit(self.rules), halves=tuple(half.edited(edit) for half in self.halves))


class Trials:
    """Holds the rules in force. A change replaces them only through `judge` and then `adopt`."""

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
        runs = range(len(folds) if self.is_als else effort.runs_from_scratch)
        self._runs = [number % len(folds) for number in runs]
        self._holdouts = [folds[number].holdout for number in self._runs]
        self._als_states = lru_cache(2)(self._als_state)
        self._gradient_models = lru_cache(1)(self._gradient_model)
        self.start_from(Weighting())

    def start_from(self, weighting: Weighting) -> None:
        # A simplification is held against the best rules so far, so that slight losses cannot add up.
        self.in_force = self._best = weighting

    def adopt(self, weighting: Weighting) -> None:
        effect = self.effect(weighting, self._best)
        self._best = self._best if effect and effect.log_rank_gain < 0 else weighting
        self.in_force = weighting

    def judge(self, weighting: Weighting, kind: ChangeKind, tries: int) -> tuple[Effect | None, str | None]:
        """Its effect, and why the gate refuses it, if it does."""
        effect = self.effect(weighting, self._best if kind is ChangeKind.SIMPLIFICATION else self.in_force)
        return effect, gate(kind, tries, effect) if effect else "training diverged"

    def effect(self, weighting: Weighting, against: Weighting) -> Effect | None:
        """None if a training diverged."""
        try:
            return _effect(self._holdouts, self._ranks(weighting), self._ranks(against))
        except DivergedError:
            return None

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the rules in force."""
        return Ranking.of(self._holdouts, self._ranks(self.in_force)).reported()

    @property
    def described_folds(self) -> str:
        return f"{len(set(self._runs))} {'window' if self._holdouts[0].period else 'fold'}(s)"

    @cached_property
    def scored_users(self) -> int:
        return int(clusters_of(self._holdouts)[0].max()) + 1

    def tuned(self, weighting: Weighting) -> Weighting:
        """With the settings that the verdict would tune for it, for a model that is refitted."""
        if self.is_gradient_model:
            return weighting
        holdouts, weights = [fold.holdout for fold in self._tuning], self._weights(weighting, self._tuning)
        settings = tune(holdouts, [weights], self._space, self.seed, self.workers, self.effort).settings
        return replace(weighting, als=settings) if self.is_als else replace(weighting, settings=settings)

    @cached_property
    def plain_als(self) -> AlsSettings:
        if isinstance(self.settings, AlsSettings):
            return self.settings
        holdouts, workers = [fold.holdout for fold in self._tuning], self.workers.for_kernels()
        space = als_space(holdouts[0].train)
        return tune(holdouts, [even_weights(holdouts)], space, self.seed, workers, self.effort).settings

    def train(
        self, weightings: Sequence[Weighting], support: Callable[[], Floats], key: int
    ) -> list[Effect | None]:
        """Each one's effect once the model in force has gone on under it, by LossEraser or a refit."""
        if not self.is_gradient_model:
            return [self.effect(weighting, self.in_force) for weighting in weightings]
        fold, most = self.folds[0], self.effort.trial_users
        holdout = fold.holdout.of_at_most(most, stream(key, "users")) if most else fold.holdout
        [current], supports = self._weights(self.in_force, [fold]), support()
        start = partial(self._gradient_models, self.in_force.bare)

        def ranks(weighting: Weighting) -> Ints | None:
            [weights] = self._weights(weighting, [fold])

            def erased() -> Ints:
                trust = confidence(weights, supports)
                model = erase(start(), holdout.train, weights, trust, self._alpha, key)
                return ranks_of(holdout, finite_embeddings(model))

            try:
                return self._cached(erased, key, current, supports, weights)
            except DivergedError:
                return None

        # More epochs move the score by themselves, so the rules in force train on as a control.
        control = self.workers.run(ranks, self.in_force)
        found = self.workers.map(ranks, weightings)
        return [None if own is None or control is None else _effect([holdout], own, control) for own in found]

    def losses(self, key: int) -> Floats:
        """Of each training pair of the first fold, under the model in force or the learner's ALS."""
        train, in_force = self.folds[0].holdout.train, self.in_force

        def compute() -> Floats:
            if self.is_gradient_model:
                return pair_losses(self._gradient_models(in_force.bare), train, key)
            model = self.als_state(in_force)[0]
            return 1 - scores(model.users, model.items, train.users, train.items)

        identity = ("losses", key, in_force.als, *self._weights(in_force, self.folds[:1]))
        return self.workers.run(self._cached, compute, *identity)

    def als_state(self, weighting: Weighting) -> list[Als]:
        return self._als_states(weighting.bare)

    def _als_state(self, weighting: Weighting) -> list[Als]:
        """A model for each fold. It depends on these rules alone, so a resumed run arrives at the same."""
        holdouts, weights = [fold.holdout for fold in self.folds], self._weights(weighting, self.folds)
        settings, key = weighting.als or self.plain_als, stream(self.seed, "trial")
        return self.workers.for_kernels().run(als_models, holdouts, weights, settings, key)

    def _gradient_model(self, weighting: Weighting) -> Model:
        [weights] = self._weights(weighting, self.folds[:1])
        return self._from_scratch(self.folds[0].holdout, weights, 0)[1]

    def _ranks(self, weighting: Weighting) -> Ints:
        """Of each run's held-out pairs in turn. A run has the same fold and seed for every weighting."""

        def every_run() -> Ints:
            if self.is_als:
                self.als_state(self.in_force)
            return np.concatenate(self.workers.map(partial(self._run, weighting), range(len(self._runs))))

        halves = [weighting.for_fold(number) for number in range(2)]
        tried = [(half.bare.rules, half.als if self.is_als else weighting.settings) for half in halves]
        start = self.in_force.bare if self.is_als else Weighting()
        folds = [(len(holdout.train), len(holdout.relevant)) for holdout in self._holdouts]
        reviews = (weighting.reviews.entries, start.reviews.entries)
        return self._cached(every_run, folds, tried, start.rules, start.als, reviews)

    def _run(self, weighting: Weighting, run: int) -> Ints:
        fold, own = self.folds[self._runs[run]], weighting.for_fold(self._runs[run])
        holdout, weights = fold.holdout, weighting.reviews.weights_under(own.rules, fold.matcher)
        settings = (own.als or self.plain_als) if self.is_als else weighting.settings or self.settings
        if isinstance(settings, AlsSettings):
            model = settings.trained(self.als_state(self.in_force)[run], normalised(weights))
            return rough_ranks(holdout, model.embeddings)
        if isinstance(settings, RefitSettings):
            key = stream(self.seed, "trial", run)
            return rough_ranks(holdout, fit_scorer(holdout.train, weights, settings, key))
        return self._from_scratch(holdout, weights, run)[0]

    def _from_scratch(self, holdout: Holdout, weights: Floats, run: int) -> tuple[Ints, Model]:
        """Cleaner data is learned sooner, so each weighting is judged at its best checkpoint."""
        # Later epochs add a little to every weighting alike.
        settings = changed(self.settings, epochs=min(self.settings.epochs, self.effort.confirming_epochs))
        key, stops = stream(self.seed, "trial", run), self.effort.confirming_stops
        models = checkpoints(holdout.train, weights, settings, key, stops)
        ranked = ((ranks_of(holdout, finite_embeddings(model)), model) for model in models)
        return min(ranked, key=lambda found: Ranking.of([holdout], found[0]).log_rank(_HEAD_OF_LIST).mean())

    def _weights(self, weighting: Weighting, folds: Sequence[Fold]) -> list[Floats]:
        under = partial(weighting.reviews.weights_under, weighting.rules)
        return self.workers.for_kernels().map(under, [fold.matcher for fold in folds])

    def _cached(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        return self.workers.cache.get_or_compute(compute, self.settings, *identity)


def _effect(holdouts: Sequence[Holdout], ranks: Ints, control_ranks: Ints) -> Effect:
    own, control = Ranking.of(holdouts, ranks), Ranking.of(holdouts, control_ranks)
    users, folds = clusters_of(holdouts)
    base = control.log_rank(_HEAD_OF_LIST)
    log_rank, ndcg = base - own.log_rank(_HEAD_OF_LIST), own.ndcg(20) - control.ndcg(20)
    z, ndcg_z = (clustered_z(differences, users, folds) for differences in (log_rank, ndcg))
    return Effect(float(log_rank.sum() / -base.sum()), z, float(ndcg.mean()), ndcg_z, int(users.max()) + 1)
