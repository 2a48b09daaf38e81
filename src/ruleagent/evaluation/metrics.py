"""Ranking quality, user by user."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ruleagent.core.arrays import Floats, Ints

REPORTED_CUTOFFS = (10, 20)
HEAD_OF_LIST = 50


@dataclass(frozen=True, eq=False)
class Ranking:
    """The rank (from 1) of each relevant held-out pair, and its user. Metrics have one value a user."""

    users: Ints
    ranks: Ints

    @cached_property
    def _rows(self) -> Ints:
        return np.unique(self.users, return_inverse=True)[1]

    @cached_property
    def _relevant(self) -> Ints:
        return np.bincount(self._rows)

    def recall(self, k: int) -> Floats:
        return np.bincount(self._rows, self.ranks <= k) / self._relevant

    def ndcg(self, k: int) -> Floats:
        gained = np.bincount(self._rows, (self.ranks <= k) / np.log2(self.ranks + 1))
        ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))
        return np.asarray(gained / ideal[np.minimum(self._relevant, k) - 1])

    def log_rank(self, head: int = HEAD_OF_LIST) -> Floats:
        """The mean of log(rank / (rank + head)); lower is better.

        Every held-out pair moves it, so it shows changes too small for NDCG@20. It levels off far down
        the list, where a plain log-rank rewards moves that no user would see.
        """
        return np.bincount(self._rows, np.log(self.ranks / (self.ranks + head))) / self._relevant

    def reported(self) -> dict[str, float]:
        return {
            f"{name}@{k}": float(metric(k).mean())
            for name, metric in (("recall", self.recall), ("ndcg", self.ndcg))
            for k in REPORTED_CUTOFFS
        }
