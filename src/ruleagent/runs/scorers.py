"""Each kind of trained model as plain arrays, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, Scorer
from ruleagent.models.ease import Ease
from ruleagent.models.ranking import top_k

LISTED_ITEMS = 100


@dataclass(frozen=True, eq=False)
class TopLists:
    """Each user's best items, as `top_k` gives them."""

    items: Ints
    scores: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        out[:] = -np.inf
        rows, places = np.nonzero(self.items[users] >= 0)
        out[rows, self.items[users[rows], places]] = self.scores[users[rows], places]


Storable = Embeddings | Ease | TopLists


def storable(model: Scorer, hidden: Interactions, candidates: Mask | None) -> Storable:
    """A user's own model could only be pickled, so its recommendations are kept instead."""
    if isinstance(model, Storable):
        return model
    users = np.arange(hidden.n_users, dtype=np.int32)
    return TopLists(*top_k(model, hidden, users, LISTED_ITEMS, candidates=candidates))


def to_arrays(model: Storable) -> tuple[str, dict[str, NDArray[Any]]]:
    """Its kind, and its arrays by name."""
    match model:
        case Embeddings(users, items):
            return "factors", {"user_factors": users, "item_factors": items}
        case Ease(_, weights, inverse, diagonal):
            return "ease", {"ease_weights": weights, "ease_inverse": inverse, "ease_diagonal": diagonal}
        case TopLists(top_items, scores):
            return "lists", {"top_items": top_items, "top_scores": scores}


def from_arrays(kind: str, load: Callable[[str], NDArray[Any]], seen: Interactions) -> Storable:
    model: Storable
    if kind == "factors":
        model = Embeddings(load("user_factors"), load("item_factors"))
        fits = model.users.shape == (seen.n_users, model.items.shape[1]) and len(model.items) == seen.n_items
    elif kind == "ease":
        model = Ease(seen, load("ease_weights"), load("ease_inverse"), load("ease_diagonal"))
        shapes = (model.weights.shape, model.inverse.shape, model.diagonal.shape)
        fits = shapes == ((len(seen),), (min(seen.n_users, seen.n_items),) * 2, (seen.n_items,))
    elif kind == "lists":
        model = TopLists(load("top_items"), load("top_scores"))
        shape = (seen.n_users, model.items.shape[1])
        fits = model.items.shape == model.scores.shape == shape and model.items.max() < seen.n_items
    else:
        raise ValueError(f"model/ids.json names an unknown kind of model, {kind!r}")
    if not fits:
        raise ValueError("the arrays in model/ do not fit together")
    return model


# MERGED Scores for someone whom the model has not seen, from the items that they have.

_NEIGHBOURS = 50


def scores_from_items(model: Scorer, seen: Interactions, weights: Floats, items: Ints) -> Floats | None:
    """What the model gives the users whose cleaned histories are most like these items, on average.

    EASE needs no users, and scores the items directly. None if nobody has weight on any of them.
    """
    own = np.isin(seen.items, items)
    # A rare item says more about a taste than a popular one.
    telling = 1 / np.sqrt(np.bincount(seen.items)[seen.items[own]])
    shared = np.bincount(seen.users[own], weights[own] * telling, seen.n_users)
    likeness = shared / np.sqrt(np.maximum(np.bincount(seen.users, weights**2, seen.n_users), 1e-12))
    nearest = np.argsort(-likeness, kind="stable")[: min(_NEIGHBOURS, np.count_nonzero(likeness))]
    if not len(nearest):
        return None
    if isinstance(model, Ease):
        return model.scores_for(np.unique(items))
    scores = np.empty((len(nearest), seen.n_items), np.float32)
    model.score_into(nearest, scores)
    # A model that is kept as lists has no score for the items that are not in them.
    listed = np.isfinite(scores)
    floors = np.where(listed, scores, np.inf).min(
        axis=1, keepdims=True, initial=scores[listed].max(initial=0)
    )
    return np.asarray(np.average(np.where(listed, scores, floors), axis=0, weights=likeness[nearest] ** 2))
