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
from ruleagent.data.events import Interactions, Pairs
from ruleagent.data.log import Log, id_type
from ruleagent.evaluation.ranking import top_k
from ruleagent.io.cells import as_text, plain_array
from ruleagent.models.base import Scorer
from ruleagent.runs.newcomers import scores_from_items
from ruleagent.runs.scorers import Storable, from_arrays, storable, to_arrays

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
    seen: Interactions
    weights: Floats
    user_ids: list[str]
    item_ids: list[str]
    # The Arrow types that IDs came in, when they were numbers.
    user_type: str
    item_type: str

    @classmethod
    def of(cls, model: Scorer, pairs: Pairs, weights: Floats, log: Log) -> "Recommender":
        seen, roles = pairs.interactions, log.rows.roles
        ids = (pairs.user_ids.to_pylist(), pairs.item_ids.to_pylist())
        types = (id_type(log, roles.user), id_type(log, roles.item))
        return cls(storable(model, seen), seen, weights, *ids, *types)

    @cached_property
    def _user_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.user_ids)}

    @cached_property
    def _item_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.item_ids)}

    def recommend(self, user: object, k: int) -> pa.Table:
        number = self._user_numbers.get(id_text(user), -1)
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
        own = np.array([numbers[name] for name in names if name in numbers], np.int64)
        personal = scores_from_items(self.model, self.seen, self.weights, own)
        scores = self._popularity[0] if personal is None else personal
        head = np.argsort(-scores, kind="stable")[: k + len(own)]
        best = head[~np.isin(head, own)][:k]
        fallback = np.full(len(best), personal is None)
        return pa.table(
            {
                "item": self._typed_items.take(best),
                "score": scores[best].astype(np.float64),
                "fallback": fallback,
            }
        )

    def recommend_all(self, k: int, threads: int) -> pa.Table:
        table = self._lists(np.arange(self.seen.n_users), k, threads)
        return table.set_column(0, "user", pa.array(self.user_ids).cast(self.user_type).take(table["user"]))

    def _lists(self, users: Ints, k: int, threads: int) -> pa.Table:
        """An unknown user is -1. They, and any with nothing left to learn from, get popular items."""
        _require_some(k)
        seen, fallback = self.seen, (users < 0) | ~self._has_weight[users]
        items, scores = top_k(self.model, seen, np.maximum(users, 0), k, threads=threads)
        for row in np.flatnonzero(fallback):
            own = seen.items[
                slice(*seen.offsets[users[row] : users[row] + 2]) if users[row] >= 0 else slice(0)
            ]
            popularity, ranked = self._popularity
            head = ranked[: k + len(own)]
            best = head[~np.isin(head, own)][:k]
            items[row] = -1
            items[row, : len(best)], scores[row, : len(best)] = best, popularity[best]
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

    @cached_property
    def _popularity(self) -> tuple[Floats, Ints]:
        """Each item's weight for the average user, and the items from the most popular down."""
        popularity = np.bincount(self.seen.items, self.weights, self.seen.n_items) / self.seen.n_users
        return popularity, np.argsort(-popularity, kind="stable")

    def write(self, folder: Path) -> None:
        folder.mkdir()
        kind, arrays = to_arrays(self.model)
        arrays |= zip(_ARRAYS, (self.seen.users, self.seen.items, self.weights), strict=True)
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array, allow_pickle=False)
        ids = {"kind": kind, "users": self.user_ids, "items": self.item_ids}
        ids |= {"user_type": self.user_type, "item_type": self.item_type}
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
        return cls(model, seen, weights, ids["users"], ids["items"], ids["user_type"], ids["item_type"])
