"""EASE: a linear model from a user's items to their scores, in closed form."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.resources import memory_limit_bytes
from ruleagent.logs.events import Interactions
from ruleagent.models.base import RefitSettings, TuningSpace
from ruleagent.models.gram_inverse import inverse_of_gram, row_blocks

# Two fits overlap, and a third of the memory is left for everything else.
_COPIES = 3


@dataclass(frozen=True, eq=False)
class Ease:
    """A fitted EASE model. With P = (X'X + regularisation)^-1, a score is `X[u, i] - (X P)[u, i] / P[i, i]`.

    `X P` is also `(X X' + regularisation)^-1 X`, so only the smaller of the two inverses is needed.
    """

    data: Interactions
    weights: Floats
    inverse: Floats
    diagonal: Floats

    @cached_property
    def _matrix(self) -> csr_array:
        return self.data.matrix(self.weights)

    def score_into(self, users: Ints, out: Floats) -> None:
        if self.data.n_users < self.data.n_items:
            products = self.inverse[users] @ self._matrix
        else:
            products = self._matrix[users] @ self.inverse
        np.divide(products, -self.diagonal, out=out)
        own = self._matrix[users].tocoo()
        out[own.row, own.col] += own.data

    def scores_for(self, items: Ints) -> Floats:
        """The scores of a new user who has these items. Those of unseen items are right up to a factor."""
        if self.data.n_users >= self.data.n_items:
            return np.asarray(self.inverse[items].sum(axis=0) / -self.diagonal)
        explained = self._matrix[:, items].sum(axis=1) @ self.inverse @ self._matrix
        return np.asarray(explained / self.diagonal)


class EaseSettings(RefitSettings):
    model: str = "ease"
    regularisation: float

    def fit(self, data: Interactions, weights: Floats, key: int) -> Ease:
        matrix = data.matrix(weights)
        by_item = matrix.T.tocsr()
        if data.n_users >= data.n_items:
            inverse = inverse_of_gram(by_item, self.regularisation)
            return Ease(data, weights, inverse, inverse.diagonal().copy())
        inverse = inverse_of_gram(matrix, self.regularisation)
        blocks = (by_item[rows] for rows in row_blocks(data.n_items))
        explained = np.concatenate([block.multiply(block @ inverse).sum(axis=1) for block in blocks])
        return Ease(data, weights, inverse, (1 - explained) / np.float32(self.regularisation))

    def why_infeasible(self, data: Interactions) -> str | None:
        needed, memory = _COPIES * 4 * min(data.n_users, data.n_items) ** 2, memory_limit_bytes()
        if needed <= memory:
            return None
        return (
            f"ease needs about {needed / 1e9:,.0f} GB for {data.n_items:,} items and {data.n_users:,} users, "
            f"and this machine has {memory / 1e9:,.0f} GB. Use --model als, which grows with the pairs alone."
        )


EASE_SPACE = TuningSpace(
    EaseSettings(regularisation=100),
    {"regularisation": (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)},
    seeded=False,
    most_fits=_COPIES - 1,
)
