"""What a user's own recommender must offer, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix


@dataclass(frozen=True, eq=False)
class TrainingData:
    """What an `OwnModel` is fitted on; not constructed directly."""

    # Users by items. The entries are the pairs' weights, with mean 1. A pair of weight 0 has none.
    weights: csr_matrix
    # The ID of each row and of each column, as text. They differ from fit to fit.
    user_ids: list[str]
    item_ids: list[str]
    seed: int
    _build_events: Callable[[], pa.Table] = field(repr=False)

    @cached_property
    def events(self) -> pa.Table:
        """The rows behind `weights`, as an Arrow table in order of user and then time. It has `ra_user` and
        `ra_item`, which index `weights`; `ra_time`, if the log has times; the pair's `ra_weight`; and the
        log's other columns, unless they are ignored. It is built when it is first read.
        """
        return self._build_events()


@runtime_checkable
class OwnModel(Protocol):
    """Pass an untrained object with these methods as `model`. Each fit is of a fresh deep copy."""

    def fit(self, data: TrainingData) -> object:
        """Train on the weighted pairs, or on their events."""

    def score(self, users: NDArray[np.int32]) -> ArrayLike:
        """For each of these rows of `data.weights`, a score for each column. Higher is better."""
