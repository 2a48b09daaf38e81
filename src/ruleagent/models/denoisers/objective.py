"""Denoisers with a loss of their own, which they hand to the model as a gradient in its output embeddings."""

import numpy as np
import torch

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.models.base import Denoiser, Embeddings, Triples
from ruleagent.models.bpr import scores


class ObjectiveDenoiser(Denoiser):
    """A denoiser that replaces the BPR loss by its own, in PyTorch. Subclasses give `own_gradient`."""

    own_objective = True

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        super().begin_epoch(model, key)
        # The cores go to whole trainings, and sums must not depend on their number.
        torch.set_num_threads(1)

    def choose_triples(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Triples:
        # With weight 0 the triples add their penalty, and no BPR loss.
        return self.triples_of(pairs, negatives, weight=0)


def rows_of(model: Embeddings, triples: Triples) -> Floats:
    """The embeddings of the triples' users, items and negatives: [3, triple, dimension]."""
    rows = np.empty((3, len(triples.users), model.users.shape[1]), np.float32)
    for out, table, ids in zip(rows, (model.users, model.items, model.items), triples[:3], strict=True):
        # The default mode would buffer `out`.
        table.take(ids, axis=0, out=out, mode="clip")
    return rows


def scores_of(model: Embeddings, triples: Triples) -> Floats:
    """The scores of the triples' items, and of their negatives: [2, triple]."""
    return np.stack([scores(model.users, model.items, triples.users, items) for items in triples[1:3]])


@kernel
def backpropagate(rows: Floats, in_scores: Floats) -> Floats:
    """The chain rule, from a gradient in triples' two scores to that in their three embeddings, `rows`."""
    gradient = np.empty_like(rows)
    for triple in range(rows.shape[1]):
        of_item, of_negative = in_scores[0, triple], in_scores[1, triple]
        for k in range(rows.shape[2]):
            gradient[0, triple, k] = of_item * rows[1, triple, k] + of_negative * rows[2, triple, k]
        for side in range(2):
            for k in range(rows.shape[2]):
                gradient[side + 1, triple, k] = in_scores[side, triple] * rows[0, triple, k]
    return gradient
