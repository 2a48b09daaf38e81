"""The trained recommender, under the log's own IDs. Stored as arrays and JSON."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.logs.events import Interactions, Pairs
from ruleagent.logs.formats.cells import as_text, plain_array
from ruleagent.logs.log import Log, id_type
from ruleagent.models.base import Scorer
from ruleagent.models.lists import OneList
from ruleagent.runs.scorers import Storable, from_arrays, scores_from_items, storable, to_arrays
from ruleagent.runs.serving import Serving

_ARRAYS = ("pair_users", "pair_items", "pair_weights")


def id_text(value: object) -> str:
    """An ID as the log's own were read: 7, 7.0 and "7" are one ID, and "007" is another."""
    try:
        array = pa.array([value])
    except (pa.ArrowException, OverflowError):
        array = pa.array([str(value)])
    return as_text(plain_array(array), missing=())[0].as_py() or ""


def _require_some(k: int) -> None:
    if k < 1:
        raise InputError(f"Cannot recommend {k} items. Ask for 1 or more.")


@dataclass(frozen=True, eq=False)
class Recommender:
    model: Storable
    serving: Serving
    seen: Interactions
    weights: Floats
    user_ids: list[str]
    item_ids: list[str]
    # The Arrow types that IDs came in, when they were numbers.
    user_type: str
    item_type: str

    @classmethod
    def of(cls, model: Scorer, serving: Serving, pairs: Pairs, weights: Floats, log: Log) -> "Recommender":
        seen, roles = pairs.interactions, log.rows.roles
        ids = (pairs.user_ids.to_pylist(), pairs.item_ids.to_pylist())
        types = (id_type(log, roles.user), id_type(log, roles.item))
        return cls(
            storable(model, serving.hidden(seen), serving.candidates), serving, seen, weights, *ids, *types
        )

    @cached_property
    def _user_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.user_ids)}

    @cached_property
    def _item_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.item_ids)}

    def recommend(self, user: object, k: int) -> pa.Table:
        number = self._user_numbers.get(id_text(user), -1)
        if number < 0:
            return self.recommend_for_items([], k)
        return self._lists(np.array([number]), k, 1).drop_columns("user")

    def recommend_for_items(self, items: Iterable[object], k: int) -> pa.Table:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InputError(f"Pass a list of items, such as [{items!r}].")
        names, numbers = list(map(id_text, items)), self._item_numbers
        if unknown := [name for name in names if name not in numbers]:
            warnings.warn(
                f"Passed over {len(unknown)} item(s) that the log lacks, such as {unknown[0]!r}.",
                stacklevel=3,
            )
        _require_some(k)
        own = np.unique(np.array([numbers[name] for name in names if name in numbers], np.int32))
        newcomer = Interactions(np.zeros_like(own), own, 1, self.seen.n_items)
        personal = scores_from_items(self.model, self.seen, self.weights, own)
        model = None if personal is None else OneList(personal)
        found = self.serving.for_newcomer(newcomer).best(model, newcomer, np.zeros(1, np.int32), k)
        return self._table(np.zeros(1, np.int32), *found, np.array([model is None])).drop_columns("user")

    def recommend_all(self, k: int, threads: int) -> pa.Table:
        table = self._lists(np.arange(self.seen.n_users), k, threads)
        return table.set_column(0, "user", pa.array(self.user_ids).cast(self.user_type).take(table["user"]))

    def _lists(self, users: Ints, k: int, threads: int) -> pa.Table:
        """A user with nothing left to learn from gets the list alone."""
        _require_some(k)
        fallback = ~self._has_weight[users]
        items, scores = self.serving.best(self.model, self.seen, users, k, threads)
        if fallback.any():
            items[fallback], scores[fallback] = self.serving.best(
                None, self.seen, users[fallback], k, threads
            )
        return self._table(users, items, scores, fallback)

    def _table(self, users: Ints, items: Ints, scores: Floats, fallback: Mask) -> pa.Table:
        rows, places = np.nonzero(items >= 0)
        return pa.table(
            {
                "user": users[rows],
                "item": self._typed_items.take(items[rows, places]),
                "score": scores[rows, places].astype(np.float64),
                "fallback": fallback[rows],
            }
        )

    @cached_property
    def _typed_items(self) -> pa.Array:
        return pa.array(self.item_ids).cast(self.item_type)

    @cached_property
    def _has_weight(self) -> Mask:
        return np.bincount(self.seen.users, self.weights, self.seen.n_users) > 0

    def write(self, folder: Path) -> None:
        folder.mkdir()
        kind, arrays = to_arrays(self.model)
        arrays |= self.serving.arrays()
        arrays |= zip(_ARRAYS, (self.seen.users, self.seen.items, self.weights), strict=True)
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array, allow_pickle=False)
        ids: dict[str, object] = {"kind": kind, "users": self.user_ids, "items": self.item_ids}
        ids |= {"user_type": self.user_type, "item_type": self.item_type, "serving": self.serving.facts()}
        (folder / "ids.json").write_text(json.dumps(ids), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Recommender":
        def load(name: str) -> Any:
            return np.load(folder / f"{name}.npy", allow_pickle=False)

        users, items, weights = map(load, _ARRAYS)
        ids = json.loads((folder / "ids.json").read_text("utf-8"))
        seen = Interactions(users, items, len(ids["users"]), len(ids["items"]))
        # The kernels do not check bounds.
        if not (len(users) == len(items) == len(weights) and 0 <= items.min() <= items.max() < seen.n_items):
            raise ValueError("the arrays in model/ do not fit together")
        model = from_arrays(ids["kind"], load, seen)
        serving = Serving.read(ids.get("serving"), load, seen, weights)
        return cls(
            model, serving, seen, weights, ids["users"], ids["items"], ids["user_type"], ids["item_type"]
        )
