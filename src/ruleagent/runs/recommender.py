"""The trained recommender, under the log's own IDs. Stored as arrays and JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from ruleagent.arrays import Floats
from ruleagent.data.events import Interactions, Pairs
from ruleagent.data.log import Log
from ruleagent.data.values import as_text, plain_array
from ruleagent.errors import InputError
from ruleagent.evaluation.ranking import top_k
from ruleagent.models.base import Embeddings

_ARRAYS = ("user_factors", "item_factors", "pair_users", "pair_items", "pair_weights")


def id_text(value: object) -> str:
    """An ID as the log's own were read: 7, 7.0 and "7" are one ID, and "007" is another."""
    try:
        array = pa.array([value])
    except (pa.ArrowException, OverflowError):
        array = pa.array([str(value)])
    return as_text(plain_array(array), missing=())[0].as_py() or ""


@dataclass(frozen=True, eq=False)
class Recommender:
    embeddings: Embeddings
    seen: Interactions
    weights: Floats
    user_ids: list[str]
    item_ids: list[str]
    # The Arrow type that item IDs came in, when they were numbers.
    item_type: str = "string"

    @classmethod
    def of(cls, embeddings: Embeddings, pairs: Pairs, weights: Floats, log: Log) -> "Recommender":
        kind = plain_array(log.raw.cells[log.rows.roles.item][:1]).type
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        ids = (pairs.user_ids.to_pylist(), pairs.item_ids.to_pylist())
        return cls(
            embeddings, pairs.interactions, weights, *ids, item_type=str(kind) if numeric else "string"
        )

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
            (best,), (values,) = top_k(self.embeddings, self.seen, np.array([number], np.int32), k)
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
        arrays = (
            self.embeddings.users,
            self.embeddings.items,
            self.seen.users,
            self.seen.items,
            self.weights,
        )
        for name, array in zip(_ARRAYS, arrays, strict=True):
            np.save(folder / f"{name}.npy", array, allow_pickle=False)
        ids = {"users": self.user_ids, "items": self.item_ids, "item_type": self.item_type}
        (folder / "ids.json").write_text(json.dumps(ids), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Recommender":
        user_table, item_table, users, items, weights = (
            np.load(folder / f"{name}.npy", allow_pickle=False) for name in _ARRAYS
        )
        ids = json.loads((folder / "ids.json").read_text("utf-8"))
        seen = Interactions(users, items, len(ids["users"]), len(ids["items"]))
        # The kernels do not check bounds.
        if not (
            user_table.shape == (seen.n_users, item_table.shape[1])
            and len(item_table) == seen.n_items
            and len(users) == len(items) == len(weights)
            and 0 <= items.min() <= items.max() < seen.n_items
        ):
            raise ValueError("the arrays in model/ do not fit together")
        return cls(
            Embeddings(user_table, item_table), seen, weights, ids["users"], ids["items"], ids["item_type"]
        )
