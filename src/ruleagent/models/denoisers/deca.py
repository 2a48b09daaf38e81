"""DeCA (Wang et al., 2022): the model should agree with a second one on what users truly like.

Two more models give the chance of an interaction despite dislike, and given liking.
"""

import numpy as np
import torch
from torch import Tensor

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.random_streams import generator
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, TrainingStep
from ruleagent.models.batched import Adam
from ruleagent.models.denoisers.base import ObjectiveDenoiser, rows_of, scores_of, through_scores

_DIMENSION, _SPREAD, _RATE = 32, 0.01, 0.01


def _log(chance: Tensor) -> Tensor:
    return torch.log(chance + 1e-5)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second), of two Bernoulli distributions."""
    return first * (_log(first) - _log(second)) + (1 - first) * (_log(1 - first) - _log(1 - second))


def loss(scores: Tensor, cost: float, doubting_pairs: bool) -> Tensor:
    """From [model, item or negative, triple]: the recommender, the second one, and that of interactions."""
    # A score has no zero in BPR, so to like an item is to prefer it to the other of its triple.
    liked, second = torch.sigmoid(scores[:2] - scores[:2].flip(1))
    seen, unseen = torch.sigmoid(scores[2])
    if doubting_pairs:
        terms = -(1 - liked[0]) * _log(seen) - (1 - liked[1]) * _log(1 - unseen) + cost * liked[1]
    else:
        terms = -liked[0] * _log(seen) + cost * (1 - liked[0]) - liked[1] * _log(1 - unseen)
    # Scaled so that its slopes are about BPR's at any cost, and the same penalties suit both.
    return torch.mean(divergence(second, liked).sum(dim=0) + terms) * 2 / (1 + cost)


class CrossModelAgreement(ObjectiveDenoiser):
    # The cost of trusting a negative, or of distrusting a pair: the paper's C1 and C2, held equal.
    strengths = (1, 3, 10, 100, 1000)

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        super().__init__(data, strength, key)
        shape = (data.n_users + data.n_items, _DIMENSION)
        self.helpers = {
            name: Adam(generator(key, name).normal(0, _SPREAD, shape).astype(np.float32), _RATE)
            for name in ("second", "if disliked", "if liked")
        }
        self._steps = 0

    def slopes(self, model: Embeddings, triples: TrainingStep) -> Floats:
        """Batches take turns: one doubts the pairs, and the next doubts the negatives."""
        users, doubting_pairs = self.data.n_users, self._steps % 2 == 0
        self._steps += 1
        helpers = [self.helpers["second"], self.helpers["if disliked" if doubting_pairs else "if liked"]]
        models = [model, *(Embeddings(each.table[:users], each.table[users:]) for each in helpers)]
        scores = torch.from_numpy(np.stack([scores_of(each, triples) for each in models])).requires_grad_()
        own, *others = torch.autograd.grad(loss(scores, self.strength, doubting_pairs), scores)[0].numpy()
        for helper, of_scores in zip(helpers, others, strict=True):
            for items, slopes in zip((triples.positives, triples.negatives), of_scores, strict=True):
                _add_score_slopes(helper.table, helper.gradient, triples.users, items + users, slopes)
            helper.step()
        return through_scores(rows_of(model, triples), own)


@kernel
def _add_score_slopes(table: Floats, gradient: Floats, users: Ints, items: Ints, slopes: Floats) -> None:
    for index in range(len(users)):
        u, i, slope = np.uint32(users[index]), np.uint32(items[index]), slopes[index]
        for k in range(table.shape[1]):
            gradient[u, k] += slope * table[i, k]
        for k in range(table.shape[1]):
            gradient[i, k] += slope * table[u, k]
