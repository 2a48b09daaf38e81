"""A user's own recommender, behind the public protocol."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
from scipy.sparse import csr_matrix

from ruleagent.arrays import Floats, Ints
from ruleagent.data.events import Interactions
from ruleagent.errors import InputError
from ruleagent.models.base import Refit

# Most libraries take no larger seed.
_SEEDS = 2**31


@runtime_checkable
class OwnModel(Protocol):
    """Pass an untrained object with these methods as `model`. Each fit is of a fresh deep copy."""

    def fit(self, weights: csr_matrix, seed: int) -> object:
        """Train on a matrix of users by items. Its entries are the pairs' weights, with mean 1."""

    def score(self, users: NDArray[np.int32]) -> ArrayLike:
        """For each of these rows of the matrix, a score for each column. Higher is better."""


@dataclass(frozen=True, eq=False)
class _Fitted:
    model: OwnModel

    def score_into(self, users: Ints, out: Floats) -> None:
        name, scores = type(self.model).__name__, np.asarray(self.model.score(users.astype(np.int32)))
        if scores.shape != out.shape:
            raise InputError(
                f"{name}.score returned shape {scores.shape}, not {out.shape}. "
                "Return a dense array, with a row for each user asked for and a column for each item."
            )
        limits = np.finfo(out.dtype)
        np.clip(scores, limits.min, limits.max, out=out)
        if np.isnan(out).any():
            raise InputError(f"{name}.score returned NaN. Check it on users and items that have no pairs.")


class OwnSettings(Refit):
    untrained: Any = Field(exclude=True)

    @classmethod
    def of(cls, model: object) -> "OwnSettings":
        if isinstance(model, type):
            raise InputError(f"The model is a class. Pass an object of it, such as {model.__name__}().")
        name = type(model).__name__
        if not isinstance(model, OwnModel):
            raise InputError(
                f"A {name} is not a model. Pass a model's name, or an object with the methods "
                "fit(weights, seed) and score(users)."
            )
        try:
            return cls(model=f"own:{name}", untrained=copy.deepcopy(model))
        except (TypeError, copy.Error) as error:
            raise InputError(f"The {name} cannot be copied ({error}). Create that part in fit.") from None

    def fit(self, data: Interactions, weights: Floats, key: int) -> _Fitted:
        model = copy.deepcopy(self.untrained)
        model.fit(csr_matrix(data.matrix(weights)), key % _SEEDS)
        return _Fitted(model)
