"""Pairs to learn on, each set with an ALS that follows the weights."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator, stream
from ruleagent.data.events import Pairs, positions
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.rough import near_the_top, rank_roughly
from ruleagent.learning.factors import Placed, Weighing
from ruleagent.learning.gradient import pull_back
from ruleagent.learning.loss import ranking_loss
from ruleagent.models.als import Als
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.training.effort import is_large

_DIMENSION = 64
_FIRST_SWEEPS, _SWEEPS, _SWEEPS_TO_SETTLE = 5, 2, 3
# More are truer for a model that has settled, and far worse for one that is still following the weights.
# A large log does with one fewer.
_BACKWARD_SWEEPS, _BACKWARD_STEPS = 3, 2
_PARTS_OF_VALIDATION = 4
_MOST_RANKED_USERS = 4000


@dataclass(frozen=True, eq=False)
class Slopes:
    """Of one fold's loss."""

    # In each pair's log-weight, with the mean weight held at 1.
    pairs: Floats
    # In the logarithms of the confidence and the penalty.
    settings: Floats


class LearningFold:
    def __init__(self, holdout: Holdout, placed: Placed, rows: Ints, key: int) -> None:
        """`rows` are the places of its pairs among all training pairs."""
        self.holdout, self.placed, self.rows, self._key = holdout, placed, rows, key
        self._model = Als.untrained(holdout.train, _DIMENSION, key)
        self._users = np.unique(holdout.relevant.users)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._model = self._model.fork()
        return twin

    def settle(self, weighing: Weighing) -> None:
        extra = weighing.confidence * self.placed.weights(weighing.factors)
        self._model.train(extra, weighing.penalty, _FIRST_SWEEPS + _SWEEPS_TO_SETTLE)

    def slopes(self, weighing: Weighing, most_users: int) -> Slopes:
        weights = self.placed.weights(weighing.factors)
        extra, model = weighing.confidence * weights, self._model
        model.train(extra, weighing.penalty, _SWEEPS if model.sweeps else _FIRST_SWEEPS)
        users = generator(self._key, model.sweeps).permutation(self._users)[:most_users]
        # The loss is level for a user whose held-out items are all far below their rivals.
        users = near_the_top(self.holdout, model.embeddings, np.sort(users))
        _, in_factors = ranking_loss(model.embeddings, self.holdout, users)
        sweeps = _BACKWARD_SWEEPS - is_large(len(extra))
        in_extra, in_penalty = pull_back(model, extra, weighing.penalty, in_factors, sweeps, _BACKWARD_STEPS)
        in_logs = in_extra * extra
        in_settings = np.array([in_logs.sum(), in_penalty * weighing.penalty])
        return Slopes(in_logs - in_logs.mean() * weights, in_settings)

    def log_ranks(self, weighing: Weighing) -> Floats:
        """For each scored user, under a copy of the model that has settled to these weights."""
        extra = weighing.confidence * self.placed.weights(weighing.factors)
        sweeps = _SWEEPS_TO_SETTLE + (0 if self._model.sweeps else _FIRST_SWEEPS)
        model = self._model.fork().train(extra, weighing.penalty, sweeps)
        return rank_roughly(
            self.holdout.of_at_most(_MOST_RANKED_USERS, self._key), model.embeddings
        ).log_rank()


def summed_over_folds(values: Iterable[tuple[LearningFold, Floats]], pairs: int) -> Floats:
    """From a value for each pair of each fold, to one for each training pair."""
    total = np.zeros(pairs)
    for fold, own in values:
        total[fold.rows] += own
    return total


def learning_folds(
    parts: Sequence[tuple[Holdout, PairMatcher]], in_force: Tree, seed: int
) -> list[LearningFold]:
    """The first part, and fold, has all training pairs. With few others, its scored users are divided."""
    train = parts[0][1].signals.pairs
    if len(parts) < 3:
        parts = [(holdout, parts[0][1]) for holdout in _by_user(parts[0][0], stream(seed, "learning users"))]
    return [
        LearningFold(
            holdout,
            Placed(matcher, judge(in_force, matcher).weights),
            _rows_of(matcher.signals.pairs, train),
            stream(seed, "learning", number),
        )
        for number, (holdout, matcher) in enumerate(parts)
    ]


def _by_user(holdout: Holdout, key: int) -> list[Holdout]:
    held = holdout.relevant
    shuffled = generator(key).permutation(np.unique(held.users))
    kept = (np.isin(held.users, some) for some in np.array_split(shuffled, _PARTS_OF_VALIDATION))
    return [
        replace(holdout, relevant=replace(held, users=held.users[each], items=held.items[each]))
        for each in kept
    ]


def _rows_of(part: Pairs, whole: Pairs) -> Ints:
    some, every = part.interactions, whole.interactions
    users = positions(part.user_ids, whole.user_ids)[some.users].astype(np.int64)
    items = positions(part.item_ids, whole.item_ids)[some.items]
    keys = every.users.astype(np.int64) * every.n_items + every.items
    return np.searchsorted(keys, users * every.n_items + items).astype(np.int32)
