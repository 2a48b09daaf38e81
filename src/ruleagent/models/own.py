"""A user's own recommender, behind the public protocol."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import InputError
from ruleagent.core.own_model import OwnModel, TrainingData
from ruleagent.logs.events import Interactions
from ruleagent.models.base import RefitSettings

# Most libraries take no larger seed.
_SEEDS = 2**31


@dataclass(frozen=True, eq=False)
class _OwnModelScorer:
    """Gives a user's own model the `Scorer` interface, and checks the scores that it returns."""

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


class OwnSettings(RefitSettings):
    """Holds a user's untrained model, and fits a fresh deep copy of it each time."""

    untrained: Any = Field(exclude=True, repr=False)

    @classmethod
    def of(cls, model: object) -> "OwnSettings":
        """Wraps a user's model, after checking that it keeps the protocol and can be copied."""
        if isinstance(model, type):
            raise InputError(f"The model is a class. Pass an object of it, such as {model.__name__}().")
        name = type(model).__name__
        if not isinstance(model, OwnModel):
            raise InputError(
                f"A {name} is not a model. Pass a model's name, or an object with the methods "
                "fit(data) and score(users)."
            )
        try:
            return cls(model=f"own:{name}", untrained=copy.deepcopy(model))
        except (TypeError, copy.Error) as error:
            raise InputError(f"The {name} cannot be copied ({error}). Create that part in fit.") from None

    def fit(self, data: Interactions, weights: Floats, key: int) -> _OwnModelScorer:
        model = copy.deepcopy(self.untrained)
        users: list[str] = [] if data.user_ids is None else data.user_ids.to_pylist()
        items: list[str] = [] if data.item_ids is None else data.item_ids.to_pylist()
        model.fit(TrainingData(csr_matrix(data.matrix(weights)), users, items, key % _SEEDS))
        return _OwnModelScorer(model)
