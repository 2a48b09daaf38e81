"""Gradient descent on held-out ranking, through the ALS of each fold."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator
from ruleagent.core.resources import Workers, spread
from ruleagent.learning.factors import Parameters, Placed, ease_of_moving
from ruleagent.learning.gradient import pull_back, ranking_loss
from ruleagent.logs.events import Pairs, positions
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import Als
from ruleagent.models.ranking import near_the_top
from ruleagent.models.tuning import is_large

# MERGED Folds to learn on, each with an ALS that follows the weights.

_SWEEPS = 2
# More are truer for a model that has settled, and far worse for one that is still following the weights.
# A large log does with one fewer.
_BACKWARD_SWEEPS, _BACKWARD_STEPS = 3, 2


@dataclass(frozen=True, eq=False)
class Slopes:
    """Of one fold's loss."""

    # In each pair's log-weight, with the mean weight held at 1.
    pairs: Floats
    # In the logarithms of the confidence and the penalty.
    settings: Floats


class LearningFold:
    def __init__(self, holdout: Holdout, placed: Placed, rows: Ints, model: Als, key: int) -> None:
        """`rows` are the places of its pairs among the first fold's."""
        self.holdout, self.placed, self.rows, self._model, self._key = (
            holdout,
            placed,
            rows,
            model.fork(),
            key,
        )

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._model = self._model.fork()
        return twin

    def slopes(self, parameters: Parameters, most_users: int) -> Slopes:
        weights = self.placed.weights(parameters.factors)
        extra, model = parameters.confidence * weights, self._model
        model.train(extra, parameters.penalty, _SWEEPS)
        users = generator(self._key, model.sweeps).permutation(self.holdout.users)[:most_users]
        # The loss is level for a user whose held-out items are all far below their rivals.
        users = near_the_top(self.holdout, model.embeddings, np.sort(users))
        _, in_factors = ranking_loss(model.embeddings, self.holdout, users)
        sweeps = _BACKWARD_SWEEPS - is_large(len(extra))
        in_extra, in_penalty = pull_back(
            model, extra, parameters.penalty, in_factors, sweeps, _BACKWARD_STEPS
        )
        in_logs = in_extra * extra
        in_settings = np.array([in_logs.sum(), in_penalty * parameters.penalty])
        return Slopes(in_logs - in_logs.mean() * weights, in_settings)


def summed_over_folds(values: Iterable[tuple[LearningFold, Floats]], pairs: int) -> Floats:
    """From a value for each pair of each fold, to one for each training pair."""
    total = np.zeros(pairs)
    for fold, own in values:
        total[fold.rows] += own
    return total


def rows_of(part: Pairs, whole: Pairs) -> Ints:
    some, every = part.interactions, whole.interactions
    users = positions(part.user_ids, whole.user_ids)[some.users].astype(np.int64)
    items = positions(part.item_ids, whole.item_ids)[some.items]
    keys = every.users.astype(np.int64) * every.n_items + every.items
    return np.searchsorted(keys, users * every.n_items + items).astype(np.int32)


# A step takes as many folds as have the first number of users between them, and at most the second from each.
_LEAST_USERS, _USERS_PER_STEP = 400, 2000
_MOMENTUM, _MEMORY = 0.3, 0.9
_DAMPING = 0.3
# In steps of its factor: how far one point may move, however few pairs lie near it.
_FARTHEST = 3
_SETTINGS, _WEIGHTS_FIRST = 2, 2


@dataclass(frozen=True)
class Pace:
    steps: int
    # About how far a step moves the log-weights for each factor, and the logarithms of the ALS settings.
    rate: float
    settings_rate: float

    def hurried(self) -> "Pace":
        """Fewer and longer steps, for a large log, whose slopes are less noisy."""
        return Pace(round(0.6 * self.steps), 1.3 * self.rate, 1.3 * self.settings_rate)


def cross_fit(
    folds: Sequence[LearningFold], starts: Sequence[Parameters], pace: Pace, workers: Workers
) -> list[Parameters]:
    """The mean of two fits; and then the one on the even folds, and the one on the odd."""
    halves = workers.map(lambda half: _descend(folds[half::2], starts[half], pace), range(2))
    return [
        _at(halves[0], [np.mean(part, axis=0) for part in zip(*map(_point_of, halves), strict=True)]),
        *halves,
    ]


def _descend(folds: Sequence[LearningFold], start: Parameters, pace: Pace) -> Parameters:
    """Adam with one scale for each factor, slowing to a halt. Gives the mean of the last steps."""
    placed = folds[0].placed
    stiffness = placed.stiffness(start.factors)
    eases = [ease_of_moving(placed.on(f.axis), stiffness, len(f.logs), f.shapes) for f in start.factors]
    eases += [np.ones((1, 1))] * _SETTINGS
    rates = np.array([pace.rate] * len(start.factors) + [pace.settings_rate] * _SETTINGS)
    point = _point_of(start)
    momenta, sizes, path = [np.zeros_like(part) for part in point], np.zeros(len(point)), []
    users = np.mean([fold.holdout.scored_users for fold in folds])
    at_once = min(int(np.ceil(_LEAST_USERS / users)), len(folds))
    for step in range(1, pace.steps + 1):
        chosen = [folds[(step * at_once + n) % len(folds)] for n in range(at_once)]
        by_fold = spread(partial(_slopes, _at(start, point)), chosen)
        slopes = [np.sum(part, axis=0) for part in zip(*by_fold, strict=True)]
        momenta = [_MOMENTUM * old + (1 - _MOMENTUM) * new for old, new in zip(momenta, slopes, strict=True)]
        squares = np.array([part @ ease @ part for part, ease in zip(slopes, eases, strict=True)])
        sizes = _MEMORY * sizes + (1 - _MEMORY) * squares
        typical = np.sqrt(sizes / (1 - _MEMORY**step))
        # A factor whose slopes are small beside the others' is mostly chasing noise.
        typical[:-_SETTINGS] += _DAMPING * typical[:-_SETTINGS].max(initial=0)
        slowing = min(1, 1.5 * (1 - (step - 1) / pace.steps))
        lengths = slowing * rates / (1 - _MOMENTUM**step) / (typical + 1e-12)
        # Until the weights have moved, the settings would head for the best model of the noisy log. That may
        # be one with no factors left, where all slopes vanish.
        lengths[-_SETTINGS:] *= step > min(_WEIGHTS_FIRST, pace.steps // 4)
        moves = (
            length * ease @ momentum for length, ease, momentum in zip(lengths, eases, momenta, strict=True)
        )
        limits = _FARTHEST * slowing * rates
        point = [
            part - np.clip(move, -most, most) for part, move, most in zip(point, moves, limits, strict=True)
        ]
        for place, factor in enumerate(start.factors):
            if factor.direction:
                point[place] = isotonic_regression(point[place], increasing=factor.direction > 0).x
        path.append(point)
    last = path[-max(pace.steps // 4, 1) :]
    return _at(start, [np.mean(part, axis=0) for part in zip(*last, strict=True)])


def _point_of(parameters: Parameters) -> list[Floats]:
    return [
        *(factor.logs for factor in parameters.factors),
        *np.log([[parameters.confidence], [parameters.penalty]]),
    ]


def _at(start: Parameters, point: list[Floats]) -> Parameters:
    *logs, confidence, penalty = point
    factors = tuple(replace(each, logs=new) for each, new in zip(start.factors, logs, strict=True))
    return Parameters(float(np.exp(confidence[0])), float(np.exp(penalty[0])), factors)


def _slopes(parameters: Parameters, fold: LearningFold) -> list[Floats]:
    found = fold.slopes(parameters, _USERS_PER_STEP)
    return [*(fold.placed.slopes(each, found.pairs) for each in parameters.factors), *found.settings[:, None]]
