"""A run's trained recommender, under the log's own IDs. It is stored as arrays and JSON."""

import json
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.backtest.lists import BuyAgain, GlobalScorer
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError
from ruleagent.logs.events import Interactions, Pairs
from ruleagent.logs.formats.cells import as_text, plain_array
from ruleagent.logs.log import Log, id_type
from ruleagent.models.base import Embeddings, Scorer
from ruleagent.models.ease import Ease
from ruleagent.models.ranking import top_k
from ruleagent.runs.migrations import upgrade_model
from ruleagent.runs.serving import LISTED_ITEMS, Blend

_PAIR_ARRAYS = ("pair_users", "pair_items", "pair_weights")
# A new user's scores are averaged over so many similar users, as `Run.recommend_for_items` documents.
_NEIGHBOURS = 50


def spellings_of_id(value: object) -> list[str]:
    """How a log may write this ID, the exact way first. 7, 7.0 and "7" are one ID, and "007" is another.

    In a CSV from pandas, a column of whole numbers with gaps has "7.0".
    """
    try:
        array = pa.array([value])
    except (pa.ArrowException, OverflowError):
        array = pa.array([str(value)])
    text = as_text(plain_array(array), missing=())[0].as_py() or ""
    return [text, f"{text}.0"] if text.isdecimal() else [text]


@dataclass(frozen=True, eq=False)
class _Ids:
    """The IDs of the users or of the items, in the order of their indices."""

    texts: list[str]
    # The Arrow type that they came in, when they were numbers.
    arrow_type: str

    @cached_property
    def _index_by_text(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.texts)}

    def index_of(self, value: object) -> int | None:
        known = self._index_by_text
        return next((known[text] for text in spellings_of_id(value) if text in known), None)

    @cached_property
    def in_original_type(self) -> pa.Array:
        return pa.array(self.texts).cast(self.arrow_type)


@dataclass(frozen=True, eq=False)
class _TopLists:
    """A scorer that knows only each user's best items. It stands in for a model that cannot be stored."""

    items: Ints
    scores: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        """Writes the users' stored scores into `out`, and minus infinity for all other items."""
        out[:] = -np.inf
        rows, places = np.nonzero(self.items[users] >= 0)
        out[rows, self.items[users[rows], places]] = self.scores[users[rows], places]


@dataclass(frozen=True, eq=False)
class Recommender:
    """Recommends items by ID, from a blend and the weighted pairs that its model was trained on."""

    blend: Blend
    # Whether users may be shown items that they already have.
    repeats: bool
    seen: Interactions
    weights: Floats
    users: _Ids
    items: _Ids

    @classmethod
    def build(cls, blend: Blend, repeats: bool, pairs: Pairs, weights: Floats, log: Log) -> "Recommender":
        """Builds a recommender to save. A custom model could only be pickled, so its top lists replace it."""
        if not isinstance(blend.model, Embeddings | Ease):
            everyone = np.arange(blend.hidden.n_users, dtype=np.int32)
            best = top_k(blend.model, blend.hidden, everyone, LISTED_ITEMS, candidates=blend.candidates)
            blend = replace(blend, model=_TopLists(*best))
        users = _Ids(pairs.user_ids.to_pylist(), id_type(log, log.rows.roles.user))
        items = _Ids(pairs.item_ids.to_pylist(), id_type(log, log.rows.roles.item))
        return cls(blend, repeats, pairs.interactions, weights, users, items)

    def recommend(self, user: object, k: int) -> pa.Table:
        """The top `k` items for one user. An unknown user gets the popularity list."""
        if (index := self.users.index_of(user)) is None:
            return self.recommend_for_items([], k)
        return self._recommend_for_users(np.array([index]), k, 1).drop_columns("user")

    def recommend_all(self, k: int, threads: int) -> pa.Table:
        """The top `k` items for every user, in one table."""
        table = self._recommend_for_users(np.arange(self.seen.n_users), k, threads)
        return table.set_column(0, "user", self.users.in_original_type.take(table["user"]))

    def recommend_for_items(self, items: Iterable[object], k: int) -> pa.Table:
        """The top `k` items for a new user who has these items."""
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InputError(f"Pass a list of items, such as [{items!r}].")
        found = [(item, self.items.index_of(item)) for item in items]
        if unknown := [spellings_of_id(item)[0] for item, index in found if index is None]:
            warnings.warn(
                f"Passed over {len(unknown)} item(s) that the log lacks, such as {unknown[0]!r}.",
                stacklevel=3,
            )
        own = np.unique(np.array([index for _, index in found if index is not None], np.int32))
        history, user = Interactions(np.zeros_like(own), own, 1, self.seen.n_items), np.zeros(1, np.int32)
        blend = replace(self.blend, hidden=history.without_pairs() if self.repeats else history)
        if isinstance(blend.listed, BuyAgain):
            # Each of their items counts once.
            blend = replace(blend, listed=BuyAgain(history, np.zeros(len(own)), blend.listed.trending))
        scores = self._scores_for_new_user(own)
        blend = replace(blend, share=1) if scores is None else replace(blend, model=GlobalScorer(scores))
        table = self._as_table(user, *blend.best_items(user, k), fallback=np.array([scores is None]))
        return table.drop_columns("user")

    def _scores_for_new_user(self, items: Ints) -> Floats | None:
        """The model's mean scores for the users whose weighted histories are most like these items.

        EASE needs no users, and scores the items directly. None if nobody has weight on any of them.
        """
        model, seen, weights = self.blend.model, self.seen, self.weights
        own = np.isin(seen.items, items)
        # A rare item says more about a taste than a popular one.
        rarity = 1 / np.sqrt(np.bincount(seen.items)[seen.items[own]])
        shared = np.bincount(seen.users[own], weights[own] * rarity, seen.n_users)
        likeness = shared / np.sqrt(np.maximum(np.bincount(seen.users, weights**2, seen.n_users), 1e-12))
        nearest = np.argsort(-likeness, kind="stable")[: min(_NEIGHBOURS, np.count_nonzero(likeness))]
        if not len(nearest):
            return None
        if isinstance(model, Ease):
            return model.scores_for(items)
        scores = np.empty((len(nearest), seen.n_items), np.float32)
        model.score_into(nearest, scores)
        # Top lists have no score for the other items, which take the user's lowest.
        listed = np.isfinite(scores)
        floors = scores.min(axis=1, keepdims=True, where=listed, initial=scores[listed].max(initial=0))
        filled = np.where(listed, scores, floors)
        return np.asarray(np.average(filled, axis=0, weights=likeness[nearest] ** 2))

    def _recommend_for_users(self, users: Ints, k: int, threads: int) -> pa.Table:
        """The top `k` items for known users. One whose pairs all have weight 0 gets the list alone."""
        fallback = ~self._user_has_weight[users]
        items, scores = self.blend.best_items(users, k, threads)
        if fallback.any():
            list_alone = replace(self.blend, share=1)
            items[fallback], scores[fallback] = list_alone.best_items(users[fallback], k, threads)
        return self._as_table(users, items, scores, fallback)

    @cached_property
    def _user_has_weight(self) -> Mask:
        return np.bincount(self.seen.users, self.weights, self.seen.n_users) > 0

    def _as_table(self, users: Ints, items: Ints, scores: Floats, fallback: Mask) -> pa.Table:
        """The users' top lists as a table, with a row for each recommended item."""
        rows, places = np.nonzero(items >= 0)
        columns = {
            "user": users[rows],
            "item": self.items.in_original_type.take(items[rows, places]),
            "score": scores[rows, places].astype(np.float64),
            "fallback": fallback[rows],
        }
        return pa.table(columns)

    def write(self, folder: Path) -> None:
        """Saves it in a new folder, as `.npy` files and `ids.json`."""
        (kind, model), serving = _model_to_arrays(self.blend.model), _list_to_arrays(self.blend.listed)
        if self.blend.candidates is not None:
            serving["candidates"] = self.blend.candidates
        if len(hidden := self.blend.hidden) > len(self.seen):
            serving["hidden_pairs"] = np.array([hidden.users, hidden.items])
        pairs = dict(zip(_PAIR_ARRAYS, (self.seen.users, self.seen.items, self.weights), strict=True))
        folder.mkdir()
        for name, array in (model | serving | pairs).items():
            np.save(folder / f"{name}.npy", array, allow_pickle=False)
        ids = {
            "kind": kind,
            "users": self.users.texts,
            "items": self.items.texts,
            "user_type": self.users.arrow_type,
            "item_type": self.items.arrow_type,
            "serving": {"share": self.blend.share, "repeats": self.repeats, "arrays": list(serving)},
        }
        (folder / "ids.json").write_text(json.dumps(ids), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Recommender":
        """Loads what `write` saved. Its shapes are checked, as the kernels do not check bounds."""
        ids = json.loads((folder / "ids.json").read_text("utf-8"))
        load = upgrade_model(ids, lambda name: np.load(folder / f"{name}.npy", allow_pickle=False))
        users, items, weights = map(load, _PAIR_ARRAYS)
        seen, serving = Interactions(users, items, len(ids["users"]), len(ids["items"])), ids["serving"]
        _require_shapes(len(users) == len(items) == len(weights))
        _require_shapes(0 <= items.min() <= items.max() < seen.n_items)
        model = _model_from_arrays(ids["kind"], load, seen)
        lengths = {"trending_levels": seen.n_items, "buy_again_levels": len(seen), "candidates": seen.n_items}
        arrays = {name: load(name) for name in lengths if name in serving["arrays"]}
        _require_shapes(all(array.shape == (lengths[name],) for name, array in arrays.items()))
        trending, levels = GlobalScorer(arrays["trending_levels"]), arrays.get("buy_again_levels")
        listed = trending if levels is None else BuyAgain(seen, levels, trending)
        repeats = bool(serving["repeats"])
        hidden = seen.without_pairs() if repeats else seen
        if "hidden_pairs" in serving["arrays"]:
            hidden = replace(seen, **dict(zip(("users", "items"), load("hidden_pairs"), strict=True)))
            _require_shapes(0 <= hidden.items.min() <= hidden.items.max() < seen.n_items)
        blend = Blend(model, listed, float(serving["share"]), hidden, arrays.get("candidates"))
        user_ids, item_ids = _Ids(ids["users"], ids["user_type"]), _Ids(ids["items"], ids["item_type"])
        return cls(blend, repeats, seen, weights, user_ids, item_ids)


def _require_shapes(consistent: bool) -> None:
    """Raises if a check on the shapes or bounds of a stored model's arrays has failed."""
    if not consistent:
        raise ValueError("the arrays in model/ do not fit together")


def _list_to_arrays(listed: Scorer) -> dict[str, Any]:
    """The arrays of a trending or buy-again list, by file name."""
    if isinstance(listed, BuyAgain):
        return {"trending_levels": listed.trending.scores, "buy_again_levels": listed.levels}
    assert isinstance(listed, GlobalScorer)
    return {"trending_levels": listed.scores}


def _model_to_arrays(model: Scorer) -> tuple[str, dict[str, Any]]:
    """The model's kind, and its arrays by file name."""
    match model:
        case Embeddings(users, items):
            return "factors", {"user_factors": users, "item_factors": items}
        case Ease(_, weights, inverse, diagonal):
            return "ease", {"ease_weights": weights, "ease_inverse": inverse, "ease_diagonal": diagonal}
    assert isinstance(model, _TopLists)
    return "lists", {"top_items": model.items, "top_scores": model.scores}


def _model_from_arrays(kind: str, load: Callable[[str], Any], seen: Interactions) -> Scorer:
    """Rebuilds a model of this kind from its stored arrays, which must fit the training pairs."""
    if kind == "factors":
        users, items = load("user_factors"), load("item_factors")
        _require_shapes(users.shape == (seen.n_users, items.shape[1]) and len(items) == seen.n_items)
        return Embeddings(users, items)
    if kind == "ease":
        arrays = [load("ease_weights"), load("ease_inverse"), load("ease_diagonal")]
        side = min(seen.n_users, seen.n_items)
        _require_shapes([array.shape for array in arrays] == [(len(seen),), (side, side), (seen.n_items,)])
        return Ease(seen, *arrays)
    if kind == "lists":
        items, scores = load("top_items"), load("top_scores")
        _require_shapes(items.shape == scores.shape == (seen.n_users, items.shape[1]))
        _require_shapes(items.max() < seen.n_items)
        return _TopLists(items, scores)
    raise ValueError(f"model/ids.json names an unknown kind of model, {kind!r}")
