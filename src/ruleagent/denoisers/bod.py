"""BOD (Wang et al., 2023): a small network weights each pair, and is taught to make two losses agree.

The weights are per pair, as its paper says. In its authors' code they broadcast over the batch.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid, normalize

from ruleagent.data.events import Interactions
from ruleagent.denoisers.objective import ObjectiveDenoiser, rows_of
from ruleagent.models.base import Embeddings
from ruleagent.models.sampling import draw_unseen
from ruleagent.runtime import generator, stream

_HIDDEN, _RATE, _GENERATOR_BATCH = 64, 0.001, 512
# Uniformity costs the square of its rows, so a larger batch lends it this many.
_MOST_SPREAD_OUT = 512


def ranking(rows: Tensor, weights: Tensor) -> Tensor:
    """BPR, with the weights on the two scores."""
    scores = weights * (rows[0] * rows[1:]).sum(dim=2)
    return -torch.mean(logsigmoid(scores[0] - scores[1]))


def alignment(rows: Tensor, weights: Tensor) -> Tensor:
    unit = normalize(rows[:2], dim=2)
    return (weights[0] * (unit[0] - unit[1]).square().sum(dim=1)).mean()


def uniformity(rows: Tensor) -> Tensor:
    """Users count twice as much as the items or the negatives."""
    unit = normalize(rows[:, :_MOST_SPREAD_OUT], dim=2)
    count = unit.shape[1]
    closeness = torch.exp(4 * (unit @ unit.transpose(1, 2)) - 4) * (1 - torch.eye(count))
    means = closeness.sum(dim=(1, 2)) / max(count * (count - 1), 1)
    return torch.log(means + 1e-12) @ torch.tensor([0.5, 0.25, 0.25])


class BiLevel(ObjectiveDenoiser):
    # The weight of uniformity.
    ladder = (0.1, 0.25, 0.5, 1, 2)

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        super().__init__(data, strength, key)
        self._key = key
        self.layers: list[Tensor] = []

    def weights(self, rows: Tensor) -> Tensor:
        """Of each pair, and of each negative."""
        hidden = torch.cat([rows[0].expand_as(rows[1:]), rows[1:]], dim=2).detach()
        for number, layer in enumerate(self.layers):
            hidden = hidden @ layer[1:] + layer[0]
            hidden = hidden.relu() if number == 0 else hidden
        return torch.sigmoid(hidden.squeeze(2))

    def loss(self, rows: Tensor, ids: Tensor) -> Tensor:
        with torch.no_grad():
            weights = self.weights(rows)
        return ranking(rows, weights) + alignment(rows, weights) + self.strength * uniformity(rows)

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
        rows = rows_of(model, triples).requires_grad_()
        weights = self.weights(rows)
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
