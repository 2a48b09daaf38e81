"""Where weightings are measured: quickly by LossEraser, or surely from scratch. It has no test rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ruleagent.agent.memory import Effect
from ruleagent.arrays import Floats
from ruleagent.evaluation.holdout import Holdout
from ruleagent.evaluation.paired import z_score
from ruleagent.models.base import Model, ModelSettings
from ruleagent.rules.judgement import confidence
from ruleagent.runtime import Workers, stream
from ruleagent.training.eraser import erase
from ruleagent.training.trainer import DivergedError, finite_embeddings, fit

CONFIRMING_SEEDS = 2


@dataclass(frozen=True, eq=False)
class Measurement:
    """Validation results for each user."""

    log_rank: Floats
    ndcg: Floats
    metrics: dict[str, float]

    @classmethod
    def mean_of(cls, runs: Sequence["Measurement"]) -> "Measurement":
        return cls(
            np.mean([run.log_rank for run in runs], axis=0),
            np.mean([run.ndcg for run in runs], axis=0),
            {name: float(np.mean([run.metrics[name] for run in runs])) for name in runs[0].metrics},
        )

    def over(self, control: "Measurement") -> Effect:
        log_rank, ndcg = control.log_rank - self.log_rank, self.ndcg - control.ndcg
        return Effect(float(log_rank.mean()), z_score(log_rank), float(ndcg.mean()), z_score(ndcg))


@dataclass(frozen=True, eq=False)
class Trained:
    model: Model
    measurement: Measurement


@dataclass(frozen=True)
class Bench:
    holdout: Holdout
    settings: ModelSettings
    alpha: float
    seed: int
    workers: Workers

    def _measured(self, model: Model) -> Trained:
        ranking = self.holdout.rank(finite_embeddings(model))
        return Trained(model, Measurement(ranking.log_rank(), ranking.ndcg(20), ranking.reported()))

    def erased(self, start: Model, weights: Floats, evidence: Floats, key: int) -> Trained:
        """LossEraser from `start`. Runs that share a `key` differ in their weights alone."""
        scores = confidence(weights, evidence)
        return self._measured(erase(start, self.holdout.train, weights, scores, self.alpha, key))

    def try_out(
        self, start: Model, weightings: Sequence[Floats], evidence: Floats, key: int
    ) -> list[Measurement | None]:
        """One LossEraser run for each weighting; None where it diverged."""

        def run(weights: Floats) -> Measurement | None:
            try:
                return self.erased(start, weights, evidence, key).measurement
            except DivergedError:
                return None

        return self.workers.map(run, weightings)

    def from_scratch(self, weights: Floats) -> Trained:
        """Every weighting gets the same seeds and the same number of epochs, so the results are paired."""

        def run(repeat: int) -> Trained:
            return self._measured(
                fit(self.holdout.train, weights, self.settings, stream(self.seed, "confirm", repeat))
            )

        runs = self.workers.map(run, range(CONFIRMING_SEEDS))
        return Trained(runs[0].model, Measurement.mean_of([run.measurement for run in runs]))
