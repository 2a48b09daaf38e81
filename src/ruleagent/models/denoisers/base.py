"""A rival denoiser decides, step by step, what a model learns from."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from ruleagent.core.arrays import Ints
from ruleagent.data.events import Interactions
from ruleagent.models.base import Embeddings, TrainingStep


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
