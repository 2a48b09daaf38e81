"""Ranking quality, user by user."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.splits import Holdout

REPORTED_CUTOFFS = (10, 20)
HEAD_OF_LIST = 50


@dataclass(frozen=True, eq=False)
class Ranking:
    """The rank (from 1) of each relevant held-out pair, and its user. Metrics have one value a user."""

    users: Ints
    ranks: Ints
    # What each pair counts for, unless all count 1.
    values: Floats | None = None

    @classmethod
    def of(cls, holdouts: Sequence[Holdout], ranks: Ints) -> "Ranking":
        """From the ranks of each holdout's pairs in turn. A user has a value for each holdout."""
        starts = np.cumsum([0, *(holdout.train.n_users for holdout in holdouts)])
        users = [holdout.relevant.users + start for holdout, start in zip(holdouts, starts, strict=False)]
        values = [holdout.values for holdout in holdouts if holdout.values is not None]
        return cls(np.concatenate(users), ranks, np.concatenate(values) if values else None)

    @cached_property
    def _rows(self) -> Ints:
        return np.unique(self.users, return_inverse=True)[1]

    @cached_property
    def _gains(self) -> Floats:
        return np.ones(len(self.ranks)) if self.values is None else self.values

    def _total(self, scores: Floats | Ints | int) -> Floats:
        return np.asarray(np.bincount(self._rows, self._gains * scores), float)

    def recall(self, k: int) -> Floats:
        return self.value(k) / self._total(1)

    def value(self, k: int) -> Floats:
        """What the hits among the first `k` are worth."""
        return self._total((self.ranks <= k).astype(int))

    def ndcg(self, k: int) -> Floats:
        order, sizes = np.lexsort((-self._gains, self._rows)), np.bincount(self._rows)
        ideal = np.empty(len(order), np.int64)
        ideal[order] = 1 + np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        gained, most = (self._total((ranks <= k) / np.log2(ranks + 1)) for ranks in (self.ranks, ideal))
        return gained / most

    def log_rank(self, head: int = HEAD_OF_LIST) -> Floats:
        """The mean of log(rank / (rank + head)); lower is better.

        Every held-out pair moves it, so it shows changes too small for NDCG@20. It levels off far down
        the list, where a plain log-rank rewards moves that no user would see.
        """
        return self._total(np.log(self.ranks / (self.ranks + head))) / self._total(1)

    def reported(self) -> dict[str, float]:
        metrics = {"recall": self.recall, "ndcg": self.ndcg}
        metrics |= {} if self.values is None else {"value": self.value}
        return {
            f"{name}@{k}": float(metric(k).mean())
            for name, metric in metrics.items()
            for k in REPORTED_CUTOFFS
        }
