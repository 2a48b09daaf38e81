"""A user's own recommender, behind the public protocol."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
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


def _as_list(ids: pa.Array | None) -> list[str]:
    return [] if ids is None else list(ids.to_pylist())


class OwnSettings(RefitSettings):
    untrained: Any = Field(exclude=True, repr=False)

    @classmethod
    def of(cls, model: object) -> "OwnSettings":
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

    def fit(self, data: Interactions, weights: Floats, key: int) -> _Fitted:
        model = copy.deepcopy(self.untrained)
        users, items = map(_as_list, (data.user_ids, data.item_ids))
        model.fit(TrainingData(csr_matrix(data.matrix(weights)), users, items, key % _SEEDS))
        return _Fitted(model)
