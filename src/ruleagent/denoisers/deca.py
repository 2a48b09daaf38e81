"""DeCA (Wang et al., 2022): the model should agree with a second one on what users truly like.

Two more models give the chance of an interaction despite dislike, and given liking.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from ruleagent.data.events import Interactions
from ruleagent.denoisers.objective import ObjectiveDenoiser
from ruleagent.runtime import generator

_DIMENSION, _SPREAD, _RATE = 32, 0.01, 0.01


def _log(chance: Tensor) -> Tensor:
    return torch.log(chance + 1e-5)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second), of two Bernoulli distributions."""
    return first * (_log(first) - _log(second)) + (1 - first) * (_log(1 - first) - _log(1 - second))


class CrossModelAgreement(ObjectiveDenoiser):
    # The cost of trusting a negative, or of distrusting a pair: the paper's C1 and C2, held equal.
    ladder = (1, 3, 10, 100, 1000)

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        super().__init__(data, strength, key)
        shape = (data.n_users + data.n_items, _DIMENSION)
        self.tables = {
            name: torch.from_numpy(
                generator(key, name).normal(0, _SPREAD, shape).astype(np.float32)
            ).requires_grad_()
            for name in ("second", "if disliked", "if liked")
        }
        self._optimiser = torch.optim.Adam(self.tables.values(), _RATE, fused=True)
        self._steps = 0

    def loss(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Batches take turns: one doubts the pairs, and the next doubts the negatives."""

        def chances(rows: Tensor) -> Tensor:
            return torch.sigmoid((rows[0] * rows[1:]).sum(dim=2))

        places = ids + torch.tensor([[0], [self.data.n_users], [self.data.n_users]])
        doubting_pairs = self._steps % 2 == 0
        names = ("second", "if disliked" if doubting_pairs else "if liked")
        second, (seen, unseen) = (chances(embedding(places, self.tables[name])) for name in names)
        liked = chances(rows)
        if doubting_pairs:
            terms = (
                -(1 - liked[0]) * _log(seen) - (1 - liked[1]) * _log(1 - unseen) + self.strength * liked[1]
            )
        else:
            terms = -liked[0] * _log(seen) + self.strength * (1 - liked[0]) - liked[1] * _log(1 - unseen)
        # Scaled so that its slopes are about BPR's at any cost, and the same penalties suit both.
        return (divergence(second, liked).sum(dim=0) + terms).mean() * 4 / (1 + self.strength)

    def after_backward(self) -> None:
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._steps += 1
