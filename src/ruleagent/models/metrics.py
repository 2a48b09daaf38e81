"""Ranking quality, user by user."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.splits import Holdout

# The rank at which the log-rank levels off.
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
        """Builds one from the ranks of each holdout's pairs in turn. A user counts once in each holdout."""
        starts = np.cumsum([0, *(holdout.train.n_users for holdout in holdouts)])
        users = [holdout.relevant.users + start for holdout, start in zip(holdouts, starts, strict=False)]
        values = [holdout.values for holdout in holdouts if holdout.values is not None]
        return cls(np.concatenate(users), ranks, np.concatenate(values) if values else None)

    @cached_property
    def _dense_user_numbers(self) -> Ints:
        return np.unique(self.users, return_inverse=True)[1]

    @cached_property
    def _pair_values(self) -> Floats:
        return np.ones(len(self.ranks)) if self.values is None else self.values

    def _user_totals(self, scores: Floats | Ints | int) -> Floats:
        """For each user, the sum of their pairs' scores, each times the pair's value."""
        return np.asarray(np.bincount(self._dense_user_numbers, self._pair_values * scores), float)

    def recall(self, k: int) -> Floats:
        return self.value(k) / self._user_totals(1)

    def value(self, k: int) -> Floats:
        """For each user, the total value of their hits among the first `k` items."""
        return self._user_totals((self.ranks <= k).astype(int))

    def ndcg(self, k: int) -> Floats:
        order, sizes = np.lexsort((-self._pair_values, self.users)), np.bincount(self._dense_user_numbers)
        ideal = np.empty(len(order), np.int64)
        ideal[order] = 1 + np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        gained, most = (self._user_totals((at <= k) / np.log2(at + 1)) for at in (self.ranks, ideal))
        return gained / most

    def log_rank(self, head: int = HEAD_OF_LIST) -> Floats:
        """The mean of log(rank / (rank + head)); lower is better.

        Every held-out pair moves it, so it shows changes too small for NDCG@20. It levels off far down
        the list, where a plain log-rank rewards moves that no user would see.
        """
        return self._user_totals(np.log(self.ranks / (self.ranks + head))) / self._user_totals(1)

    def reported(self) -> dict[str, float]:
        """Mean recall and NDCG, and value if pairs have one, at 10 and at 20."""
        metrics = {"recall": self.recall, "ndcg": self.ndcg}
        metrics |= {} if self.values is None else {"value": self.value}
        return {f"{name}@{k}": float(metric(k).mean()) for name, metric in metrics.items() for k in (10, 20)}
