"""The trained recommender, under the log's own IDs. Stored as arrays and JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.arrays import Floats
from ruleagent.data.events import Interactions, Pairs
from ruleagent.data.log import Log
from ruleagent.data.values import as_text, plain_array
from ruleagent.errors import InputError
from ruleagent.evaluation.ranking import top_k
from ruleagent.models.base import Scorer
from ruleagent.runs.scorers import Storable, from_arrays, storable, to_arrays

_ARRAYS = ("pair_users", "pair_items", "pair_weights")


def id_text(value: object) -> str:
    """An ID as the log's own were read: 7, 7.0 and "7" are one ID, and "007" is another."""
    try:
        array = pa.array([value])
    except (pa.ArrowException, OverflowError):
        array = pa.array([str(value)])
    return as_text(plain_array(array), missing=())[0].as_py() or ""


@dataclass(frozen=True, eq=False)
class Recommender:
    model: Storable
    seen: Interactions
    weights: Floats
    user_ids: list[str]
    item_ids: list[str]
    # The Arrow type that item IDs came in, when they were numbers.
    item_type: str = "string"

    @classmethod
    def of(cls, model: Scorer, pairs: Pairs, weights: Floats, log: Log) -> "Recommender":
        kind = plain_array(log.raw.cells[log.rows.roles.item][:1]).type
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        ids = (pairs.user_ids.to_pylist(), pairs.item_ids.to_pylist())
        seen = pairs.interactions
        return cls(storable(model, seen), seen, weights, *ids, item_type=str(kind) if numeric else "string")

    @cached_property
    def _user_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.user_ids)}

    def recommend(self, user: object, k: int) -> pa.Table:
        """A user with nothing left to learn from gets popular items, marked as a fallback."""
        if k < 1:
            raise InputError(f"Cannot recommend {k} items. Ask for 1 or more.")
        number = self._user_numbers.get(id_text(user))
        own = slice(0, 0) if number is None else slice(*self.seen.offsets[number : number + 2])
        fallback = not self.weights[own].any()
        if fallback:
            popularity = np.bincount(self.seen.items, self.weights, self.seen.n_items)
            ranked = np.argsort(-popularity, kind="stable")
            items = ranked[~np.isin(ranked, self.seen.items[own])][:k]
            scores = popularity[items] / self.seen.n_users
        else:
            (best,), (values,) = top_k(self.model, self.seen, np.array([number], np.int32), k)
            items, scores = best[best >= 0], values[best >= 0]
        return pa.table(
            {
                "item": pa.array([self.item_ids[item] for item in items], pa.string()).cast(self.item_type),
                "score": pa.array(scores, pa.float64()),
                "fallback": pa.array([fallback] * len(items), pa.bool_()),
            }
        )

    def write(self, folder: Path) -> None:
        folder.mkdir()
        kind, arrays = to_arrays(self.model)
        arrays |= zip(_ARRAYS, (self.seen.users, self.seen.items, self.weights), strict=True)
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array, allow_pickle=False)
        ids = {"kind": kind, "users": self.user_ids, "items": self.item_ids, "item_type": self.item_type}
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
        return cls(model, seen, weights, ids["users"], ids["items"], ids["item_type"])
