"""Alternating least squares, with the objective of the `implicit` library."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import generator
from ruleagent.core.threads import stop_if_abandoned
from ruleagent.data.events import Interactions
from ruleagent.models.base import Embeddings, RefitSettings, TuningSpace
from ruleagent.models.least_squares import Side, Systems

_INITIAL_SPREAD = 0.05
_SOLVER_STEPS = 2
# In pairs. In a large log, more factors may pay.
_SMALL, _LARGE = 20_000, 150_000


class Als:
    """Factors in training. They start from where they are, so a small change of weights needs few sweeps."""

    def __init__(self, data: Interactions, item_factors: Floats) -> None:
        self.by_user = Side.of(data.users, data.items, data.n_users)
        self.by_item = Side.of(data.items, data.users, data.n_items)
        self.items = item_factors
        self.users: Floats = np.zeros((data.n_users, item_factors.shape[1]), item_factors.dtype)
        self.sweeps = 0

    @classmethod
    def untrained(cls, data: Interactions, dimension: int, key: int) -> Self:
        draws = generator(key, "initial").standard_normal((data.n_items, dimension), np.float32)
        return cls(data, draws * np.float32(_INITIAL_SPREAD))

    def fork(self) -> Self:
        """Sweeps replace the tables and never write to them, so a copy may share them."""
        return copy.copy(self)

    @property
    def embeddings(self) -> Embeddings:
        return Embeddings(self.users, self.items)

    def train(self, extra: Floats, penalty: float, sweeps: int, steps: int = _SOLVER_STEPS) -> Self:
        """A pair counts as much as `1 + extra` empty cells. With no `extra` at all, it is one of them."""
        extra = extra.astype(self.items.dtype)
        pull = extra + (extra > 0)
        item_extra, item_pull = extra[self.by_item.pairs], pull[self.by_item.pairs]

        def solve_users() -> None:
            systems = Systems.of(self.by_user, extra, self.by_item, self.items, penalty)
            self.users = systems.fitted(self.users, pull, steps)

        if self.sweeps == 0:
            solve_users()
        for _ in range(sweeps):
            stop_if_abandoned()
            systems = Systems.of(self.by_item, item_extra, self.by_user, self.users, penalty)
            self.items = systems.fitted(self.items, item_pull, steps)
            solve_users()
        self.sweeps += sweeps
        return self


class AlsSettings(RefitSettings):
    model: str = "als"
    dimension: int = 64
    iterations: int = 10
    regularisation: float
    # A pair counts as much as `1 + confidence * weight` empty cells.
    confidence: float

    def fit(self, data: Interactions, weights: Floats, key: int) -> Embeddings:
        model = Als.untrained(data, self.dimension, key)
        return model.train(self.confidence * weights, self.regularisation, self.iterations).embeddings


ALS_SPACE = TuningSpace(
    AlsSettings(regularisation=50, confidence=5),
    {
        "regularisation": (0.3, 1, 3, 10, 20, 30, 50, 80, 130, 250, 500, 1000),
        "confidence": (0.5, 1, 2, 3, 5, 10, 20, 40, 80, 160),
    },
    coupled=True,
)


def als_space(pairs: int) -> TuningSpace[AlsSettings]:
    if pairs < _SMALL:
        # The usual penalty would shrink every factor to nothing, and no step from there shows a gain.
        return replace(ALS_SPACE, start=AlsSettings(regularisation=10, confidence=10))
    if pairs <= _LARGE:
        return ALS_SPACE
    return replace(
        ALS_SPACE, choices=ALS_SPACE.choices | {"dimension": (64, 128, 256)}, tuned_once=("dimension",)
    )
