"""The interfaces between models, training and ranking."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from pydantic import BaseModel, ConfigDict

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import InputError
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.models.simd import cache_aligned_copy


class RefitSettings(BaseModel, ABC):
    """The settings of a model that has no BPR loss to go on from, so that each trial fits it anew."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str

    @abstractmethod
    def fit(self, data: Interactions, weights: Floats, key: int) -> "Scorer": ...

    def why_infeasible(self, data: Interactions) -> str | None:
        """Why the model cannot be fitted to these pairs on this machine, and the remedy; or None."""
        return None


AnySettings = ModelSettings | RefitSettings
SettingsT = TypeVar("SettingsT", bound=AnySettings)


def changed(settings: SettingsT, **values: object) -> SettingsT:
    """A copy of the settings, with these fields replaced."""
    return cast(SettingsT, settings.model_copy(update=values))


@dataclass(frozen=True)
class TuningSpace(Generic[SettingsT]):
    """Where tuning starts, with the most epochs to run, and the values that it may choose from."""

    start: SettingsT
    choices: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # False if every seed gives the same fit.
    seeded: bool = True
    # The most fits to hold in memory at once.
    most_fits: int | None = None
    # Larger dimensions, for the verdict and the refit. They are too dear to search with.
    sizes: tuple[int, ...] = ()
    # Whether validation is so large that the top of the list alone can tell settings apart.
    large_validation: bool = False
    # Whether the first two choices offset each other, so that a step in both may help where one alone cannot.
    coupled: bool = False


class Scorer(Protocol):
    """A trained model, as ranking sees it: it scores every item for given users."""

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
        return Embeddings(cache_aligned_copy(self.users), cache_aligned_copy(self.items))


@dataclass(frozen=True, eq=False)
class Erasure:
    """LossEraser's term for one epoch: `alpha * -log sigmoid(s(u, i) - reversal * s(u, n))`."""

    alpha: float
    # For each pair (u, i): the noisy item n drawn for it, or -1; and that item's reversal.
    noisy_items: Ints
    reversals: Floats


class Triples(NamedTuple):
    """BPR triples (u, i, j), each with the loss `weight * -log sigmoid(s(u, i) - scale * s(u, j))`."""

    users: Ints
    positives: Ints
    negatives: Ints
    weights: Floats
    scales: Floats


class Denoiser(ABC):
    """A denoising method that acts during training: it decides what a model learns from each batch."""

    # The five values of its main setting that tuning chooses among.
    strengths: ClassVar[tuple[float, float, float, float, float]]
    # Whether it has an `own_gradient`. Only a model that trains in batches can follow one.
    own_objective: ClassVar[bool] = False
    # The first epochs, in which it trains plainly.
    warm_up: ClassVar[int] = 0

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        """`strength` is the value of its main setting."""
        self.data, self.strength, self.key, self.epoch = data, strength, key, 0

    def begin_epoch(self, model: Embeddings, key: int) -> None:
        """Is called before each epoch, and counts them from 1."""
        self.epoch += 1

    @abstractmethod
    def choose_triples(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Triples:
        """The weighted triples to train on, given a batch of pairs, their negatives and the current model."""

    def own_gradient(self, model: Embeddings, triples: Triples) -> Floats | None:
        """The gradient of its own loss, if it has one, in the triples' embeddings: [3, triple, dimension]."""
        return None

    def triples_of(self, pairs: Ints, negatives: Ints, weight: float = 1) -> Triples:
        """Plain BPR triples of these pairs and negatives, all with one weight."""
        ones = np.ones(len(pairs), np.float32)
        return Triples(self.data.users[pairs], self.data.items[pairs], negatives, weight * ones, ones)


class Model(ABC):
    """A recommender that trains by gradient steps on weighted BPR, an epoch at a time."""

    @abstractmethod
    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        """One pass over the pairs, with LossEraser's term if there is an `erasure`.

        The same `key` draws the same order and negatives at any weights.
        """

    def train_denoised_epoch(self, denoiser: Denoiser, key: int) -> None:
        """One pass in which a denoiser decides what is learned from each batch."""
        raise InputError(f"{type(self).__name__} cannot be trained with a denoiser. Choose another --model.")

    @abstractmethod
    def fork(self) -> "Model":
        """An independent copy, to train further."""

    @property
    @abstractmethod
    def embeddings(self) -> Embeddings:
        """The embeddings that the model recommends with."""

    @property
    def live_embeddings(self) -> Embeddings:
        """The embeddings that the next step starts from, with no averaging. Losses are read from these."""
        return self.embeddings


ModelMaker = Callable[[Interactions, ModelSettings, int], Model]
