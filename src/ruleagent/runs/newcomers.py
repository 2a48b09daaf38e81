"""Scores for someone whom the model has not seen, from the items that they have."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.data.events import Interactions
from ruleagent.models.base import Scorer
from ruleagent.models.ease import Ease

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
