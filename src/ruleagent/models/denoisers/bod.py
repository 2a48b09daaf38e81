"""BOD (Wang et al., 2023): a small network weights each pair, and is taught to make two losses agree.

The weights are per pair, as its paper says. In its authors' code they broadcast over the batch.
"""

from itertools import pairwise

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid, normalize

from ruleagent.core.arrays import Floats, kernel
from ruleagent.core.random_streams import generator, stream
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, TrainingStep
from ruleagent.models.denoisers.base import ObjectiveDenoiser, rows_of, scores_of, through_scores
from ruleagent.models.sampling import draw_unseen

_HIDDEN, _RATE, _GENERATOR_BATCH = 64, 0.001, 512
# Uniformity costs the square of its rows, so a larger batch lends it this many.
_MOST_SPREAD_OUT = 512
# Of users, items and negatives.
_UNIFORMITY_SHARES = (0.5, 0.25, 0.25)


def ranking(rows: Tensor, weights: Tensor) -> Tensor:
    """BPR, with the weights on the two scores."""
    scores = weights * (rows[0] * rows[1:]).sum(dim=2)
    return -torch.mean(logsigmoid(scores[0] - scores[1]))


def alignment(rows: Tensor, weights: Tensor) -> Tensor:
    unit = normalize(rows[:2], dim=2)
    return (weights[0] * (unit[0] - unit[1]).square().sum(dim=1)).mean()


@kernel
def _add_alignment_slopes(rows: Floats, weights: Floats, slopes: Floats) -> None:
    """Those of `alignment`, by hand: autograd would take most of a training's time."""
    count = rows.shape[1]
    for pair in range(count):
        user = item = np.float32(1e-24)
        product = np.float32(0)
        for k in range(rows.shape[2]):
            user += rows[0, pair, k] * rows[0, pair, k]
            item += rows[1, pair, k] * rows[1, pair, k]
            product += rows[0, pair, k] * rows[1, pair, k]
        pull = np.float32(2 / count) * weights[pair] / (np.sqrt(user) * np.sqrt(item))
        for side in range(2):
            along = product / (item if side else user)
            for k in range(rows.shape[2]):
                slopes[side, pair, k] -= pull * (rows[1 - side, pair, k] - along * rows[side, pair, k])


def _uniformity_slopes(rows: Floats) -> Floats:
    """Of the log of the mean, over every two rows, of exp(-2 * their squared distance as unit vectors)."""
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    unit = rows / lengths
    closeness = (4 * unit) @ unit.T
    np.exp(closeness, out=closeness)
    np.fill_diagonal(closeness, 0)
    push = closeness @ unit
    across = push - unit * (push * unit).sum(axis=1, keepdims=True)
    return np.asarray(8 * across / (lengths * (closeness.sum() + 1e-12)))


class BiLevel(ObjectiveDenoiser):
    # The weight of uniformity.
    strengths = (0.1, 0.25, 0.5, 1, 2)

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        super().__init__(data, strength, key)
        self._key = key
        self.layers: list[Tensor] = []

    def weights(self, rows: Tensor) -> Tensor:
        """Of each pair, and of each negative."""
        first, second, last = self.layers
        of_user, of_item = first[1:].chunk(2)
        hidden = (rows[1:] @ of_item).add_(torch.addmm(first[0], rows[0], of_user)).relu_()
        # Nothing stands between the last two layers, so they fold into one.
        folded = (second @ last[1:]).squeeze(1)
        return torch.sigmoid(hidden @ folded[1:] + folded[0] + last[0])

    def slopes(self, model: Embeddings, triples: TrainingStep) -> Floats:
        """Of ranking, alignment and uniformity, with the weights held constant."""
        rows = rows_of(model, triples)
        with torch.no_grad():
            weights = self.weights(torch.from_numpy(rows)).numpy()
        item, negative = weights * scores_of(model, triples)
        pull = expit(negative - item) / len(item)
        slopes = through_scores(rows, weights * np.stack([-pull, pull]))
        _add_alignment_slopes(rows, weights[0], slopes)
        for side, share in enumerate(_UNIFORMITY_SHARES):
            some = (side, slice(_MOST_SPREAD_OUT))
            slopes[some] += self.strength * share * _uniformity_slopes(rows[some])
        return slopes

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        super().begin_epoch(model, key)
        if self.layers:
            self._teach_generator(model, key)
            return
        random = generator(self._key, "generator")
        for inputs, outputs in pairwise((2 * model.users.shape[1], _HIDDEN, _HIDDEN, 1)):
            # The first row is the bias.
            layer = random.uniform(-1, 1, (inputs + 1, outputs)) / np.sqrt(inputs)
            self.layers.append(torch.from_numpy(layer.astype(np.float32)).requires_grad_())
        self._optimiser = torch.optim.Adam(self.layers, _RATE)

    def _teach_generator(self, model: Embeddings, key: int) -> None:
        """One step towards weights under which ranking and alignment pull the embeddings the same way."""
        data = self.data
        pairs = np.sort(generator(key, "bod").integers(0, len(data), _GENERATOR_BATCH))
        others = draw_unseen(data.users[pairs], data.offsets, data.items, data.n_items, stream(key, "bod"))
        triples = self.plain(pairs[others >= 0], others[others >= 0])
        if not len(triples.users):
            return
        rows = torch.from_numpy(rows_of(model, triples)).requires_grad_()
        weights = self.weights(rows.detach())
        slopes = [
            torch.autograd.grad(loss(rows, weights), rows, create_graph=True)[0]
            for loss in (ranking, alignment)
        ]
        mismatch = torch.zeros(())
        for side, ids in (
            (slice(1), triples.users),
            (slice(1, 3), np.append(triples.positives, triples.negatives)),
        ):
            places = torch.from_numpy(np.unique(ids, return_inverse=True)[1])
            by_row = [each[side].flatten(end_dim=1) for each in slopes]
            first, second = (torch.zeros_like(each).index_add(0, places, each) for each in by_row)
            mismatch = mismatch + (1 - cosine_similarity(first, second, dim=0)).sum()
        self._optimiser.zero_grad()
        torch.autograd.backward(mismatch, inputs=self.layers)
        self._optimiser.step()
