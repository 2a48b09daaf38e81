"""Gradient descent on held-out ranking, through the ALS of each fold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import isotonic_regression

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator
from ruleagent.core.resources import Workers, map_on_idle_cores
from ruleagent.learning.factors import PairFeatures, Parameters, interpolate, sum_by_knot
from ruleagent.learning.gradient import backpropagate_als, ranking_loss
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import Als
from ruleagent.models.ranking import users_near_the_top
from ruleagent.models.tuning import is_large

# More are truer for a model that has settled, and far worse for one that is still following the weights.
# A large log does with one fewer.
_BACKWARD_SWEEPS = 3
# A step takes as many folds as have the first number of users between them, and at most the second from each.
_LEAST_USERS, _USERS_PER_STEP = 400, 2000
# Adam's decay rates. They are low, as a descent has two dozen steps at most.
_BETA1, _BETA2 = 0.3, 0.9
# A factor whose gradient is small beside the others' mostly chases noise, so its step is damped.
_DAMPING = 0.3
# In steps of its factor: how far one knot may move, however few pairs lie near it.
_LONGEST_MOVE = 3
# A point of the descent is each factor's logs, and then the logarithms of these two settings of ALS.
_SETTINGS = 2


@dataclass(eq=False)
class LearningFold:
    """A validation fold to learn on, with an ALS that trains on as the weights change."""

    holdout: Holdout
    features: PairFeatures
    # The index of each of its pairs among the first fold's.
    rows: Ints
    model: Als
    key: int

    def gradients(self, parameters: Parameters, most_users: int) -> tuple[Floats, Floats]:
        """Trains the ALS on, and gives the loss's gradient in the pairs' log-weights and the log-settings."""
        weights, penalty = self.features.weights(parameters.factors), parameters.penalty
        extra = parameters.confidence * weights
        self.model = self.model.train(extra, penalty, sweeps=2)
        users = generator(self.key, self.model.sweeps).permutation(self.holdout.users)[:most_users]
        # The loss is level for a user whose held-out items are all far below their rivals.
        users = users_near_the_top(self.holdout, self.model, np.sort(users))
        _, in_factors = ranking_loss(self.model, self.holdout, users)
        sweeps = _BACKWARD_SWEEPS - is_large(len(extra))
        in_extra, in_penalty = backpropagate_als(self.model, extra, penalty, in_factors, sweeps, steps=2)
        in_logs = in_extra * extra
        # The mean weight is held at 1.
        return in_logs - in_logs.mean() * weights, np.array([in_logs.sum(), in_penalty * penalty])


@dataclass(frozen=True)
class Schedule:
    """The number of steps of a gradient descent, and its learning rates."""

    steps: int
    # About how far a step moves the log-weights for each factor, and the logarithms of the ALS settings.
    rate: float
    settings_rate: float

    def shortened(self) -> "Schedule":
        """Fewer and longer steps, for a large log, whose gradients are less noisy."""
        return Schedule(round(0.6 * self.steps), rate=1.3 * self.rate, settings_rate=1.3 * self.settings_rate)


def cross_fit(
    folds: Sequence[LearningFold], starts: Sequence[Parameters], schedule: Schedule, workers: Workers
) -> list[Parameters]:
    """Fits the parameters on the even folds and on the odd ones. Returns the mean, and then those two."""
    halves = workers.map(lambda half: _descend(folds[half::2], starts[half], schedule), range(2))
    return [_from_point(halves[0], _mean_point(map(_as_point, halves))), *halves]


def _descend(folds: Sequence[LearningFold], start: Parameters, schedule: Schedule) -> Parameters:
    """Adam with one scale for each factor, slowing to a halt. Returns the mean of the last steps."""
    features, point, steps = folds[0].features, _as_point(start), schedule.steps
    curvature = features.curvature(start.factors)
    matrices = [features.preconditioner(factor.axis, curvature, factor.basis) for factor in start.factors]
    matrices += [np.ones((1, 1))] * _SETTINGS
    rates = np.array([schedule.rate] * len(start.factors) + [schedule.settings_rate] * _SETTINGS)
    momenta, sizes, path = [np.zeros_like(part) for part in point], np.zeros(len(point)), []
    users = np.mean([fold.holdout.scored_users for fold in folds])
    at_once = min(int(np.ceil(_LEAST_USERS / users)), len(folds))
    for step in range(1, steps + 1):
        chosen = [folds[(step * at_once + n) % len(folds)] for n in range(at_once)]
        by_fold = map_on_idle_cores(partial(_gradient_in_point, _from_point(start, point)), chosen)
        gradient = [np.sum(part, axis=0) for part in zip(*by_fold, strict=True)]
        momenta = [_BETA1 * old + (1 - _BETA1) * new for old, new in zip(momenta, gradient, strict=True)]
        squares = np.array([part @ matrix @ part for part, matrix in zip(gradient, matrices, strict=True)])
        sizes = _BETA2 * sizes + (1 - _BETA2) * squares
        typical = np.sqrt(sizes / (1 - _BETA2**step))
        typical[:-_SETTINGS] += _DAMPING * typical[:-_SETTINGS].max(initial=0)
        decay = min(1, 1.5 * (1 - (step - 1) / steps))
        lengths = decay * rates / (1 - _BETA1**step) / (typical + 1e-12)
        # Until the weights have moved, the settings would head for the best model of the noisy log. That may
        # be one with no factors left, where all gradients vanish.
        lengths[-_SETTINGS:] *= step > min(2, steps // 4)
        for n, limit in enumerate(_LONGEST_MOVE * decay * rates):
            point[n] = point[n] - np.clip(lengths[n] * matrices[n] @ momenta[n], -limit, limit)
        for n, factor in enumerate(start.factors):
            if factor.direction:
                point[n] = isotonic_regression(point[n], increasing=factor.direction > 0).x
        path.append(point.copy())
    return _from_point(start, _mean_point(path[-max(steps // 4, 1) :]))


def _as_point(parameters: Parameters) -> list[Floats]:
    """The parameters as vectors for descent: each factor's logs, then the log-confidence and log-penalty."""
    settings = np.log([[parameters.confidence], [parameters.penalty]])
    return [*(factor.logs for factor in parameters.factors), *settings]


def _mean_point(points: Iterable[list[Floats]]) -> list[Floats]:
    return [np.mean(part, axis=0) for part in zip(*points, strict=True)]


def _from_point(template: Parameters, point: list[Floats]) -> Parameters:
    """Parameters with the template's axes, and the values of this point of a descent."""
    *logs, confidence, penalty = point
    factors = tuple(replace(factor, logs=new) for factor, new in zip(template.factors, logs, strict=True))
    return Parameters(float(np.exp(confidence[0])), float(np.exp(penalty[0])), factors)


def _gradient_in_point(parameters: Parameters, fold: LearningFold) -> list[Floats]:
    """The gradient of one fold's loss in each factor's logs, and then in the two log-settings of ALS."""
    in_log_weights, in_settings = fold.gradients(parameters, _USERS_PER_STEP)
    gradient = []
    for factor in parameters.factors:
        positions, heights = fold.features.positions(factor.axis), np.exp(factor.logs)
        in_values = in_log_weights / interpolate(positions, heights, 1.0)
        gradient.append(heights * sum_by_knot(positions, in_values, len(heights)))
    return [*gradient, *in_settings[:, None]]
