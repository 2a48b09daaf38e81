"""Choosing settings on validation. Every arm of a comparison is tuned by this one procedure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ruleagent.arrays import Floats
from ruleagent.errors import DivergedError
from ruleagent.evaluation.holdout import Holdout
from ruleagent.models.base import ModelSettings, Recipe, SettingsT, changed
from ruleagent.runtime import Workers, stream
from ruleagent.training.trainer import Validated, validate

_Point = tuple[int, ...]
# A longer ladder is first climbed two rungs at a time.
_LONG_LADDER = 10
# Enough to tell settings apart, and ranking for more would take longer than the training.
_MOST_SCORED_USERS = 4000


@dataclass(frozen=True)
class Tuned(Validated[SettingsT]):
    # Which of the weightings on offer did best.
    weighting: int
    # The same recipe, starting from these settings.
    recipe: Recipe[SettingsT]


def tune(
    holdout: Holdout, weightings: Sequence[Floats], recipe: Recipe[SettingsT], seed: int, workers: Workers
) -> Tuned[SettingsT]:
    """Climb one ladder at a time, the weightings and then each model setting, until no step helps."""
    holdout = holdout.of_at_most(_MOST_SCORED_USERS, stream(seed, "tuning users"))
    start, ladders = recipe.start, recipe.ladders
    lengths = [len(weightings), *map(len, ladders.values())]
    results: dict[_Point, Validated[SettingsT]] = {}

    def try_point(point: _Point) -> Validated[SettingsT]:
        values = {name: ladder[rung] for (name, ladder), rung in zip(ladders.items(), point[1:], strict=True)}
        settings = changed(start, **values)
        weights, key = weightings[point[0]], stream(seed, "tuning")

        def results_of() -> Floats:
            found = validate(holdout, weights, settings, key)
            return np.array([found.log_rank, found.ndcg, getattr(found.settings, "epochs", 0)])

        try:
            log_rank, ndcg, epochs = workers.journal.recall(results_of, key, settings, weights).tolist()
        except DivergedError:
            return Validated(settings, math.inf, 0.0)
        return Validated(changed(settings, epochs=int(epochs)) if epochs else settings, log_rank, ndcg)

    best = (
        len(weightings) // 2,
        *(ladder.index(getattr(start, name)) for name, ladder in ladders.items()),
    )

    def climb(best: _Point, strides: list[int]) -> _Point:
        axis = settled = 0
        while settled < len(lengths):
            rungs = (best[axis], best[axis] - strides[axis], best[axis] + strides[axis])
            points = [(*best[:axis], rung, *best[axis + 1 :]) for rung in rungs if 0 <= rung < lengths[axis]]
            new = [point for point in points if point not in results]
            if len(points) > 1:
                results.update(zip(new, workers.map(try_point, new), strict=True))
                winner = min(points, key=lambda point: results[point].log_rank)
                if winner != best:
                    best, settled = winner, 0
                    continue
            axis, settled = (axis + 1) % len(lengths), settled + 1
        return best

    best = climb(best, [2 if length > _LONG_LADDER else 1 for length in lengths])
    best = climb(best, [1] * len(lengths))
    found = results.get(best) or workers.map(try_point, [best])[0]
    if found.log_rank == math.inf:
        raise DivergedError("Training diverged with every setting that was tried.")
    onward = found.settings
    if isinstance(start, ModelSettings):
        onward = changed(onward, epochs=start.epochs)
    return Tuned(**vars(found), weighting=best[0], recipe=replace(recipe, start=onward))
