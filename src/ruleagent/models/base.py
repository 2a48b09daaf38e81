"""What training asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar, cast

import numpy as np
from pydantic import BaseModel, ConfigDict

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.errors import InputError
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.simd import aligned


class RefitSettings(BaseModel, ABC):
    """The settings of a model that has no BPR loss to go on from, so that each trial fits it anew."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str

    @abstractmethod
    def fit(self, data: Interactions, weights: Floats, key: int) -> "Scorer": ...

    def obstacle(self, data: Interactions) -> str | None:
        """Why it cannot be fitted here, and the remedy."""
        return None


AnySettings = ModelSettings | RefitSettings
SettingsT = TypeVar("SettingsT", bound=AnySettings)


def changed(settings: SettingsT, **values: object) -> SettingsT:
    return cast(SettingsT, settings.model_copy(update=values))


@dataclass(frozen=True)
class TuningSpace(Generic[SettingsT]):
    """Where tuning starts, with the most epochs to run, and the values that it may choose from."""

    start: SettingsT
    choices: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # False if every seed gives the same fit.
    seeded: bool = True
    # The most fits to hold in memory at once.
    most_threads: int | None = None
    # Larger dimensions, for the verdict and the refit. They are too dear to search with.
    sizes: tuple[int, ...] = ()
    # Whether validation is large, so that the top of the list alone can tell settings apart.
    plentiful: bool = False
    # Whether the first two choices offset each other, so that a step in both may help where one alone cannot.
    coupled: bool = False


class Scorer(Protocol):
    """A trained model, as ranking sees it."""

    def score_into(self, users: Ints, out: Floats) -> None:
        """Fill `out` with a row for each user, and in it a score for each item."""


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A pair's score is the dot product of its user's and its item's row."""

    users: Floats
    items: Floats

    def score_into(self, users: Ints, out: Floats) -> None:
        np.matmul(self.users[users], self.items.T, out=out)

    def copy(self) -> "Embeddings":
        return Embeddings(aligned(self.users), aligned(self.items))


@dataclass(frozen=True, eq=False)
class Erasure:
    """LossEraser's term for one epoch: `alpha * -log sigmoid(s(u, i) - reversal * s(u, n))`."""

    alpha: float
    # For each pair (u, i): the noisy item n drawn for it, or -1; and that item's reversal.
    noisy_items: Ints
    reversals: Floats


@dataclass(frozen=True, eq=False)
class TrainingStep:
    """What a denoiser has a model learn in one step: weighted BPR triples, and any further loss."""

    users: Ints
    positives: Ints
    negatives: Ints
    weights: Floats
    # The gradient of any further loss, for the output embeddings of the three: [3, triple, dimension].
    slopes: Floats | None = None


# From the model as it is, a batch of pairs, their negatives and a random key.
StepMaker = Callable[[Embeddings, Ints, Ints, int], TrainingStep]


class Model(ABC):
    """A model in training."""

    @abstractmethod
    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        """One pass over the pairs. The same `key` draws the same order and negatives at any weights."""

    def learn_epoch(self, make_step: StepMaker, key: int) -> None:
        """One pass in which a denoiser decides what is learned from each batch."""
        raise InputError(f"{type(self).__name__} cannot be trained with a denoiser. Choose another --model.")

    @abstractmethod
    def fork(self) -> "Model":
        """A copy to train further."""

    @property
    @abstractmethod
    def embeddings(self) -> Embeddings:
        """What the model recommends with."""

    @property
    def live_embeddings(self) -> Embeddings:
        """Those that the next step starts from. Losses are read from these."""
        return self.embeddings


ModelMaker = Callable[[Interactions, ModelSettings, int], Model]


# MERGED Recommending with a running average over epochs, which cancels the noise of large steps.

# The average leans on about the latest third of the epochs.
_PACE = 3


class Averaged(Model):
    def __init__(self, model: Model, average: Embeddings | None = None) -> None:
        self._model, self._epochs = model, 0
        self._average = (average or model.embeddings).copy()

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        self._model.train_epoch(weights, key, erasure)
        self._follow()

    def learn_epoch(self, make_step: StepMaker, key: int) -> None:
        self._model.learn_epoch(make_step, key)
        self._follow()

    def _follow(self) -> None:
        self._epochs += 1
        live, pace = self._model.embeddings, np.float32(_PACE / (self._epochs + _PACE - 1))
        _move_towards(self._average.users, live.users, pace)
        _move_towards(self._average.items, live.items, pace)

    def fork(self) -> "Averaged":
        """Its average starts afresh with its first epoch."""
        return Averaged(self._model.fork(), self._average)

    @property
    def embeddings(self) -> Embeddings:
        return self._average

    @property
    def live_embeddings(self) -> Embeddings:
        return self._model.embeddings


@kernel
def _move_towards(average: Floats, table: Floats, pace: np.float32) -> None:
    for row in range(len(table)):
        for k in range(table.shape[1]):
            average[row, k] += pace * (table[row, k] - average[row, k])
