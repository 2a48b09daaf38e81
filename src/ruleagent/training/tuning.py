"""Choosing settings on validation. Every arm of a comparison is tuned by this one procedure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruleagent.arrays import Floats
from ruleagent.evaluation.holdout import Holdout
from ruleagent.models import model_named
from ruleagent.models.base import ModelSettings
from ruleagent.runtime import Workers, stream
from ruleagent.training.trainer import DivergedError, Validated, fit_with_early_stopping

_Point = tuple[int, ...]


@dataclass(frozen=True)
class Tuned(Validated):
    # Which of the weightings on offer did best.
    weighting: int


def tune(
    holdout: Holdout, weightings: Sequence[Floats], start: ModelSettings, seed: int, workers: Workers
) -> Tuned:
    """Climb one ladder at a time, the weightings and then each model setting, until no step helps."""
    model = model_named(start.model)
    lengths = [len(weightings), *map(len, model.ladders.values())]
    results: dict[_Point, Validated] = {}

    def validate(point: _Point) -> Validated:
        values = {
            name: ladder[rung] for (name, ladder), rung in zip(model.ladders.items(), point[1:], strict=True)
        }
        settings = start.model_copy(update={**values, "epochs": model.defaults.epochs})
        try:
            return fit_with_early_stopping(holdout, weightings[point[0]], settings, stream(seed, "tuning"))
        except DivergedError:
            return Validated(settings, math.inf, 0.0)

    best = (
        len(weightings) // 2,
        *(ladder.index(getattr(start, name)) for name, ladder in model.ladders.items()),
    )
    axis = settled = 0
    while settled < len(lengths):
        rungs = [rung for rung in (best[axis], best[axis] - 1, best[axis] + 1) if 0 <= rung < lengths[axis]]
        points = [(*best[:axis], rung, *best[axis + 1 :]) for rung in rungs]
        if len(points) > 1:
            new = [point for point in points if point not in results]
            results.update(zip(new, workers.map(validate, new), strict=True))
            winner = min(points, key=lambda point: results[point].log_rank)
            if winner != best:
                best, settled = winner, 0
                continue
        axis, settled = (axis + 1) % len(lengths), settled + 1
    if results[best].log_rank == math.inf:
        raise DivergedError("Training diverged at every learning rate that was tried.")
    return Tuned(**vars(results[best]), weighting=best[0])
