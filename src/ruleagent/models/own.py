"""A user's own recommender, behind the public protocol."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field
from scipy.sparse import csr_matrix

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import InputError
from ruleagent.core.own_model import OwnModel, TrainingData
from ruleagent.logs.events import Interactions, positions
from ruleagent.logs.values import Texts, Values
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
    # The names under `--ignore`, whose columns the model is not given.
    ignore: tuple[str, ...] = Field(default=(), exclude=True, repr=False)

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
        events = partial(_event_table, data, weights, self.ignore)
        model.fit(TrainingData(csr_matrix(data.matrix(weights)), users, items, key % _SEEDS, events))
        return _OwnModelScorer(model)


def _event_table(data: Interactions, weights: Floats, ignore: Collection[str]) -> pa.Table:
    """The events of the pairs that weigh above 0, as `TrainingData.events` describes them."""
    assert data.read_events is not None
    events = data.read_events()
    users = positions(events.users.labels, data.user_ids)[events.users.codes]
    items = positions(events.items.labels, data.item_ids)[events.items.codes]
    # Not from the model's matrix, which it may have changed by now.
    event_weights = data.matrix(weights)[users, items]
    ignored = events.ignored(ignore)
    times = None if events.roles.time in ignored else events.times
    # The sort is stable, so events that tie keep the order of the log.
    rows = np.lexsort((users,) if times is None else (times, users))
    rows = rows[event_weights[rows] > 0]
    columns = {"ra_user": users[rows], "ra_item": items[rows]}
    if times is not None:
        columns["ra_time"] = pa.array(times[rows], pa.timestamp("us", "UTC"))
    columns["ra_weight"] = event_weights[rows]
    for name, values in events.columns.items():
        if name not in (*columns, *events.roles.names, *ignored):
            columns[name] = _to_arrow(values.take(rows))
    return pa.table(columns)


def _to_arrow(values: Values) -> pa.Array:
    """A column with nulls where it is missing. Text is decoded, as its labels are those of the whole log."""
    if isinstance(values, Texts):
        return values.decode()
    return pa.array(values.values != 0 if values.boolean else values.values, mask=values.missing)
