"""Where weightings are measured: quickly by LossEraser, or surely from scratch. It has no test rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ruleagent.agent.memory import Effect
from ruleagent.arrays import Floats, Ints
from ruleagent.errors import DivergedError
from ruleagent.evaluation.holdout import Holdout
from ruleagent.evaluation.paired import z_score
from ruleagent.models.base import AnySettings, Model, ModelSettings, Refit, Scorer
from ruleagent.rules.judgement import confidence
from ruleagent.rules.matching import PairMatcher
from ruleagent.runtime import Workers, stream
from ruleagent.training.eraser import erase
from ruleagent.training.trainer import checkpoints, finite_embeddings, fit, fit_scorer

CONFIRMING_RUNS = 4
# Later epochs add a little to every weighting alike.
_MOST_CONFIRMING_EPOCHS = 200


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


@dataclass(eq=False)
class Record:
    """The trainings from scratch that one weighting has had so far. The first is scored on validation."""

    weights_on: Callable[[PairMatcher], Floats]
    runs: list[Measurement] = field(default_factory=list)
    model: Model | None = None
    diverged: bool = False


@dataclass(frozen=True)
class Bench:
    # Validation, then any folds cut from the training pairs.
    folds: list[Fold]
    settings: AnySettings
    # The same, or a stand-in for a model that has no loss to screen by.
    with_losses: ModelSettings
    alpha: float
    seed: int
    workers: Workers

    @property
    def validation(self) -> Fold:
        return self.folds[0]

    @property
    def refits(self) -> bool:
        return isinstance(self.settings, Refit)

    def model_of(self, record: Record) -> Model:
        """A model with losses, trained on the validation fold under the record's weights."""
        if record.model is None:
            fold, key = self.validation, stream(self.seed, "stand-in")
            record.model = fit(fold.holdout.train, record.weights_on(fold.matcher), self._shortened, key)
        return record.model

    def erased(self, start: Model, weights: Floats, evidence: Floats, key: int) -> Model:
        """LossEraser from `start`. Runs that share a `key` differ in their weights alone."""
        return erase(
            start, self.validation.holdout.train, weights, confidence(weights, evidence), self.alpha, key
        )

    def try_out(
        self, in_force: Record, records: Sequence[Record], evidence: Floats, key: int
    ) -> tuple[list[Effect | None], Model]:
        """Each record's effect after one trial, or None where it diverged; and the control.

        The control trains on for as long under the weights in force: more epochs move the score by
        themselves.
        """
        start, fold = self.model_of(in_force), self.validation
        if self.refits:
            self.train_from_scratch(records, 1)
            return [effect_of(each.runs, in_force.runs) if each.runs else None for each in records], start

        def run(record: Record) -> tuple[Measurement | None, Model]:
            model = self.erased(start, record.weights_on(fold.matcher), evidence, key)
            try:
                return measure(finite_embeddings(model), fold), model if record is in_force else start
            except DivergedError:
                return None, start

        (baseline, control), *results = self.workers.map(run, [in_force, *records])
        return [
            effect_of([found], [baseline]) if found and baseline else None for found, _ in results
        ], control

    def train_from_scratch(self, records: Sequence[Record], runs: int = CONFIRMING_RUNS) -> None:
        """Bring each record up to `runs`. Run n has the same fold, seed and epochs for every weighting."""

        def run(job: tuple[Record, int]) -> Measurement | None:
            record, number = job
            fold = self.folds[number % len(self.folds)]
            train, weights = fold.holdout.train, record.weights_on(fold.matcher)
            key = stream(self.seed, "confirm", number)
            try:
                if self.refits:
                    return measure(fit_scorer(train, weights, self.settings, key), fold)
                # Cleaner data is learned sooner, so each weighting is judged where it does best.
                models = checkpoints(train, weights, self._shortened, key)
                best, model = min(
                    ((measure(finite_embeddings(model), fold), model) for model in models),
                    key=lambda found: found[0].log_rank.mean(),
                )
            except DivergedError:
                return None
            if number == 0:
                record.model = model
            return best

        jobs = [(record, number) for record in records for number in range(len(record.runs), runs)]
        for (record, _), measurement in zip(jobs, self.workers.map(run, jobs), strict=True):
            if measurement is None:
                record.diverged = True
            else:
                record.runs.append(measurement)

    @property
    def _shortened(self) -> ModelSettings:
        epochs = min(self.with_losses.epochs, _MOST_CONFIRMING_EPOCHS)
        return self.with_losses.model_copy(update={"epochs": epochs})


def measure(model: Scorer, fold: Fold) -> Measurement:
    ranking = fold.holdout.rank(model)
    return Measurement(fold.users, ranking.log_rank(), ranking.ndcg(20), ranking.reported())
