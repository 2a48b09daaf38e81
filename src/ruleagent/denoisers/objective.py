"""Denoisers with a loss of their own. PyTorch differentiates it as far as the model's output embeddings."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ruleagent.arrays import Ints
from ruleagent.denoisers.base import Denoiser
from ruleagent.models.base import Embeddings, Lesson


class ObjectiveDenoiser(Denoiser):
    own_objective = True

    @abstractmethod
    def loss(self, rows: Tensor, ids: Tensor) -> Tensor:
        """From the embeddings, and the numbers, of a batch's users, items and negatives."""

    def after_backward(self) -> None:
        """For models of its own to take their step."""

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        super().begin_epoch(model, key)
        # The cores go to whole trainings, and sums must not depend on their number.
        torch.set_num_threads(1)

    def lesson(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Lesson:
        # With weight 0 the triples add their penalty, and no BPR loss.
        triples = self.plain(pairs, negatives, weight=0)
        rows = rows_of(model, triples).requires_grad_()
        ids = torch.from_numpy(
            np.stack([triples.users, triples.positives, triples.negatives]).astype(np.int64)
        )
        torch.autograd.backward(self.loss(rows, ids))
        self.after_backward()
        assert rows.grad is not None
        return replace(triples, slopes=rows.grad.numpy())


def rows_of(model: Embeddings, triples: Lesson) -> Tensor:
    return torch.from_numpy(
        np.stack([model.users[triples.users], model.items[triples.positives], model.items[triples.negatives]])
    )
