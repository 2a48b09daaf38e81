"""DeCA (Wang et al., 2022): the model should agree with a second one on what users truly like.

Two more models give the chance of an interaction despite dislike, and given liking.
"""

import numpy as np
import torch
from torch import Tensor

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import generator
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, Triples
from ruleagent.models.batched import Adam, scatter_add
from ruleagent.models.denoisers.objective import ObjectiveDenoiser, backpropagate, rows_of, scores_of

# Of the auxiliary models, which are plain matrix factorisations.
_DIMENSION, _INITIAL_SPREAD, _RATE = 32, 0.01, 0.01


def _safe_log(chance: Tensor) -> Tensor:
    return torch.log(chance + 1e-5)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second), of two Bernoulli distributions."""
    of_ones = first * (_safe_log(first) - _safe_log(second))
    return of_ones + (1 - first) * (_safe_log(1 - first) - _safe_log(1 - second))


def loss(scores: Tensor, cost: float, doubting_pairs: bool) -> Tensor:
    """DeCA's loss, from scores as [recommender, second or interaction model; item or negative; triple]."""
    # A score has no zero in BPR, so to like an item is to prefer it to the other of its triple.
    liked, second = torch.sigmoid(scores[:2] - scores[:2].flip(1))
    seen, unseen = torch.sigmoid(scores[2])
    if doubting_pairs:
        terms = -(1 - liked[0]) * _safe_log(seen) - (1 - liked[1]) * _safe_log(1 - unseen) + cost * liked[1]
    else:
        terms = -liked[0] * _safe_log(seen) + cost * (1 - liked[0]) - liked[1] * _safe_log(1 - unseen)
    # Scaled so that its slopes are about BPR's at any cost, and the same penalties suit both.
    return torch.mean(divergence(second, liked).sum(dim=0) + terms) * 2 / (1 + cost)


class CrossModelAgreement(ObjectiveDenoiser):
    """DeCA: trains the recommender to agree with an auxiliary model on what users truly like."""

    # The cost of trusting a negative, or of distrusting a pair: the paper's C1 and C2, held equal.
    strengths = (1, 3, 10, 100, 1000)

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        super().__init__(data, strength, key)
        shape = (data.n_users + data.n_items, _DIMENSION)
        self.helpers = {
            name: Adam(generator(key, name).normal(0, _INITIAL_SPREAD, shape).astype(np.float32), _RATE)
            for name in ("second", "if disliked", "if liked")
        }
        self._steps = 0

    def own_gradient(self, model: Embeddings, triples: Triples) -> Floats:
        """The gradient of DeCA's loss, on which the auxiliary models step too."""
        # Batches take turns: one doubts the pairs, and the next doubts the negatives.
        users, doubting_pairs = self.data.n_users, self._steps % 2 == 0
        self._steps += 1
        helpers = [self.helpers["second"], self.helpers["if disliked" if doubting_pairs else "if liked"]]
        models = [model, *(Embeddings(*np.split(helper.table, [users])) for helper in helpers)]
        scores = torch.tensor(np.stack([scores_of(tables, triples) for tables in models]), requires_grad=True)
        own, *others = torch.autograd.grad(loss(scores, self.strength, doubting_pairs), scores)[0].numpy()
        for helper, in_scores in zip(helpers, others, strict=True):
            for items, scales in zip((triples.positives, triples.negatives), in_scores, strict=True):
                scatter_add(helper.gradient, triples.users, helper.table, items + users, scales)
                scatter_add(helper.gradient, items + users, helper.table, triples.users, scales)
            helper.step()
        return backpropagate(rows_of(model, triples), own)
