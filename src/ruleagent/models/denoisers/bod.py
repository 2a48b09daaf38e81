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
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.models.base import Embeddings, Triples
from ruleagent.models.denoisers.objective import ObjectiveDenoiser, backpropagate, rows_of, scores_of
from ruleagent.models.sampling import draw_unseen

# Of the network that generates the weights.
_HIDDEN, _RATE, _GENERATOR_BATCH = 64, 0.001, 512
# Uniformity costs the square of its rows, so a larger batch lends it this many.
_MOST_UNIFORMITY_ROWS = 512
# Of users, items and negatives.
_UNIFORMITY_SHARES = (0.5, 0.25, 0.25)


def ranking_loss(rows: Tensor, weights: Tensor) -> Tensor:
    """BPR, with the weights on the two scores."""
    scores = weights * (rows[0] * rows[1:]).sum(dim=2)
    return -torch.mean(logsigmoid(scores[0] - scores[1]))


def alignment_loss(rows: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean squared distance between users and their items, as unit vectors."""
    unit = normalize(rows[:2], dim=2)
    return (weights[0] * (unit[0] - unit[1]).square().sum(dim=1)).mean()


@kernel
def _add_alignment_gradient(rows: Floats, weights: Floats, gradient: Floats) -> None:
    """Adds the gradient of `alignment_loss`, by hand: autograd would take most of a training's time."""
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
                gradient[side, pair, k] -= pull * (rows[1 - side, pair, k] - along * rows[side, pair, k])


def _uniformity_gradient(rows: Floats) -> Floats:
    """The gradient of the log of the mean, over every two unit rows, of exp(-2 * their squared distance)."""
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    unit = rows / lengths
    closeness = (4 * unit) @ unit.T
    np.exp(closeness, out=closeness)
    np.fill_diagonal(closeness, 0)
    push = closeness @ unit
    across = push - unit * (push * unit).sum(axis=1, keepdims=True)
    return np.asarray(8 * across / (lengths * (closeness.sum() + 1e-12)))


class BiLevel(ObjectiveDenoiser):
    """BOD: a generator network weights each pair, and is trained by matching two losses' gradients."""

    # The weight of uniformity.
    strengths = (0.1, 0.25, 0.5, 1, 2)
    # Of the weight generator. They are made in the first epoch, when the dimension is known.
    layers: tuple[Tensor, ...] = ()

    def weights(self, rows: Tensor) -> Tensor:
        """The generator's weight for each triple's pair, and for its negative: [2, triple]."""
        first, second, last = self.layers
        of_user, of_item = first[1:].chunk(2)
        hidden = (rows[1:] @ of_item).add_(torch.addmm(first[0], rows[0], of_user)).relu_()
        # Nothing stands between the last two layers, so they fold into one.
        folded = (second @ last[1:]).squeeze(1)
        return torch.sigmoid(hidden @ folded[1:] + folded[0] + last[0])

    def own_gradient(self, model: Embeddings, triples: Triples) -> Floats:
        """The gradient of the ranking, alignment and uniformity losses, with the weights held constant."""
        rows = rows_of(model, triples)
        with torch.no_grad():
            weights = self.weights(torch.from_numpy(rows)).numpy()
        item, negative = weights * scores_of(model, triples)
        pull = expit(negative - item) / len(item)
        gradient = backpropagate(rows, weights * np.stack([-pull, pull]))
        _add_alignment_gradient(rows, weights[0], gradient)
        for side, share in enumerate(_UNIFORMITY_SHARES):
            some = (side, slice(_MOST_UNIFORMITY_ROWS))
            gradient[some] += self.strength * share * _uniformity_gradient(rows[some])
        return gradient

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        """Makes the weight generator before the first epoch, and trains it a step before each later one."""
        super().begin_epoch(model, key)
        if self.layers:
            self._train_generator(model, key)
            return
        random = generator(self.key, "generator")
        for inputs, outputs in pairwise((2 * model.users.shape[1], _HIDDEN, _HIDDEN, 1)):
            # The first row is the bias.
            layer = random.uniform(-1, 1, (inputs + 1, outputs)) / np.sqrt(inputs)
            self.layers += (torch.from_numpy(layer.astype(np.float32)).requires_grad_(),)
        self._optimiser = torch.optim.Adam(self.layers, _RATE)

    def _train_generator(self, model: Embeddings, key: int) -> None:
        """One step towards weights under which ranking and alignment pull the embeddings the same way."""
        data = self.data
        pairs = np.sort(generator(key, "bod").integers(0, len(data), _GENERATOR_BATCH))
        others = draw_unseen(
            data.users[pairs], data.offsets, data.items, data.n_items, stream_key(key, "bod")
        )
        triples = self.triples_of(pairs[others >= 0], others[others >= 0])
        if not len(triples.users):
            return
        rows = torch.from_numpy(rows_of(model, triples)).requires_grad_()
        weights = self.weights(rows.detach())
        losses = (ranking_loss(rows, weights), alignment_loss(rows, weights))
        gradients = [torch.autograd.grad(loss, rows, create_graph=True)[0] for loss in losses]
        mismatch = torch.zeros(())
        for side, ids in ((slice(1), triples.users), (slice(1, 3), np.concatenate(triples[1:3]))):
            places = torch.from_numpy(np.unique(ids, return_inverse=True)[1])
            by_row = [gradient[side].flatten(end_dim=1) for gradient in gradients]
            first, second = (torch.zeros_like(part).index_add(0, places, part) for part in by_row)
            mismatch = mismatch + (1 - cosine_similarity(first, second, dim=0)).sum()
        self._optimiser.zero_grad()
        torch.autograd.backward(mismatch, inputs=self.layers)
        self._optimiser.step()
