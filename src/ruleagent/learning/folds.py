"""Folds to learn on, each with an ALS that follows the weights."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator
from ruleagent.data.events import Pairs, positions
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.rough import near_the_top
from ruleagent.learning.factors import Parameters, Placed
from ruleagent.learning.gradient import pull_back
from ruleagent.learning.loss import ranking_loss
from ruleagent.models.als import Als
from ruleagent.training.effort import is_large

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
