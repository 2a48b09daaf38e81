"""A rival denoiser decides, step by step, what a model learns from."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, TrainingStep
from ruleagent.models.bpr import scores


class Denoiser(ABC):
    # The five values of its main setting that tuning chooses among.
    strengths: ClassVar[tuple[float, float, float, float, float]]
    # Whether it has a loss of its own, in PyTorch. Only a model that trains in batches can follow one.
    own_objective: ClassVar[bool] = False
    # The first epochs, in which it trains plainly.
    warm_up: ClassVar[int] = 0

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        """`strength` is the value of its main setting."""
        self.data, self.strength = data, strength
        # Counted from 1.
        self.epoch = 0

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        self.epoch += 1

    @abstractmethod
    def training_step(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> TrainingStep:
        """For a batch of pairs, each with a negative item, under the model as it is now."""

    def plain(self, pairs: Ints, negatives: Ints, weight: float = 1) -> TrainingStep:
        weights = np.full(len(pairs), weight, np.float32)
        return TrainingStep(self.data.users[pairs], self.data.items[pairs], negatives, weights)


# MERGED Denoisers with a loss of their own, which they hand to the model as slopes for its output embeddings.


class ObjectiveDenoiser(Denoiser):
    own_objective = True

    @abstractmethod
    def slopes(self, model: Embeddings, triples: TrainingStep) -> Floats:
        """The gradient of its loss, as `TrainingStep.slopes`."""

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        # PyTorch is optional, and every training imports this module.
        import torch

        super().begin_epoch(model, key)
        # The cores go to whole trainings, and sums must not depend on their number.
        torch.set_num_threads(1)

    def training_step(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> TrainingStep:
        # With weight 0 the triples add their penalty, and no BPR loss.
        triples = self.plain(pairs, negatives, weight=0)
        return replace(triples, slopes=self.slopes(model, triples))


def rows_of(model: Embeddings, triples: TrainingStep) -> Floats:
    """The embeddings of the users, the items and the negatives: [3, triple, dimension]."""
    rows = np.empty((3, len(triples.users), model.users.shape[1]), np.float32)
    for out, table, ids in zip(
        rows,
        (model.users, model.items, model.items),
        (triples.users, triples.positives, triples.negatives),
        strict=True,
    ):
        # The default mode would buffer `out`.
        table.take(ids, axis=0, out=out, mode="clip")
    return rows


def scores_of(model: Embeddings, triples: TrainingStep) -> Floats:
    """Of each item, and of each negative: [2, triple]."""
    sides = (triples.positives, triples.negatives)
    return np.stack([scores(model.users, model.items, triples.users, items) for items in sides])


@kernel
def through_scores(rows: Floats, of_scores: Floats) -> Floats:
    """The chain rule, from the slopes of `scores_of` to those of `rows_of`."""
    slopes = np.empty_like(rows)
    for triple in range(rows.shape[1]):
        of_item, of_negative = of_scores[0, triple], of_scores[1, triple]
        for k in range(rows.shape[2]):
            slopes[0, triple, k] = of_item * rows[1, triple, k] + of_negative * rows[2, triple, k]
        for side in range(2):
            for k in range(rows.shape[2]):
                slopes[side + 1, triple, k] = of_scores[side, triple] * rows[0, triple, k]
    return slopes
