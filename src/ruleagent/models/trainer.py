"""Training from scratch: for a set number of epochs, or until validation stops improving."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import map_on_idle_cores, raise_if_cancelled
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models import model_for
from ruleagent.models.als import Als, AlsSettings
from ruleagent.models.base import (
    AnySettings,
    Denoiser,
    Embeddings,
    Erasure,
    Model,
    RefitSettings,
    Scorer,
    SettingsT,
    changed,
)
from ruleagent.models.bpr import bpr_loss, margins
from ruleagent.models.denoisers import DenoisedSettings, denoiser_named
from ruleagent.models.ranking import HEAD_OF_LIST, Ranking, rough_ranks
from ruleagent.models.sampling import draw_unseen

# The columns of a loss history, and the negatives that each loss is averaged over to steady it.
_LOSS_SNAPSHOTS, _NEGATIVES_PER_LOSS = 32, 4
# The most for the training that losses are read from: see `reference_settings`.
_REFERENCE_RATE, _REFERENCE_EPOCHS = 0.08, 64
# Validation is dearer than an epoch, so checks thin out as training goes on.
_CHECKED_EPOCHS = (5, 10, 15, 22, 32, 45, 64, 90, 128, 180, 256)
# Training stops after two checks with no gain, but not early on: a model first learns popularity, and can
# rest on that plateau before it learns tastes.
_PATIENCE, _LEAST_EPOCHS = 2, 64
# The running average leans on about the latest third of the epochs.
_AVERAGING_RATE = 3
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Validated(Generic[SettingsT]):
    """Settings, with the epoch count at which they did best on validation, and their results there."""

    settings: SettingsT
    log_rank: float
    ndcg: float


class _AveragedModel(Model):
    """Recommends with a running average of a model's embeddings, which cancels the noise of large steps."""

    def __init__(self, model: Model, average: Embeddings) -> None:
        self._model, self._average, self._epochs = model, average.copy(), 0

    def train_epoch(self, weights: Floats, key: int, erasure: Erasure | None = None) -> None:
        self._model.train_epoch(weights, key, erasure)
        self._update_average()

    def train_denoised_epoch(self, denoiser: Denoiser, key: int) -> None:
        self._model.train_denoised_epoch(denoiser, key)
        self._update_average()

    def _update_average(self) -> None:
        self._epochs += 1
        share = np.float32(_AVERAGING_RATE / (self._epochs + _AVERAGING_RATE - 1))
        _update_moving_average(self._average.users, self.live_embeddings.users, share)
        _update_moving_average(self._average.items, self.live_embeddings.items, share)

    def fork(self) -> Model:
        """A copy to train further, whose average starts afresh with its first epoch."""
        return _AveragedModel(self._model.fork(), self._average)

    @property
    def embeddings(self) -> Embeddings:
        return self._average

    @property
    def live_embeddings(self) -> Embeddings:
        return self._model.embeddings


@kernel
def _update_moving_average(average: Floats, table: Floats, share: np.float32) -> None:
    for row in range(len(table)):
        for k in range(table.shape[1]):
            average[row, k] += share * (table[row, k] - average[row, k])


def normalised(weights: Floats) -> Floats:
    """The weights, scaled so that the positive ones have mean 1, or lowering them would only regularise."""
    training = weights > 0
    return (weights / weights[training].mean() if training.any() else weights).astype(np.float32)


def nearer_to_plain(weights: Floats, others: Floats) -> bool:
    """Whether the weights are closer to uniform ones than to `others`.

    Under settings that were tuned for `others`, such weights can do far worse than plain ones.
    """
    weights = normalised(weights)
    return bool(np.abs(weights - 1).mean() < np.abs(weights - normalised(others)).mean())


def finite_embeddings(model: Model) -> Embeddings:
    """The model's embeddings. Raises `DivergedError` if they are so large that scores would overflow."""
    embeddings = model.embeddings
    if not all((np.abs(table) < 1e15).all() for table in (embeddings.users, embeddings.items)):
        raise DivergedError("Training diverged. The learning rate is too high for these weights.")
    return embeddings


def _train_epochs(data: Interactions, weights: Floats, settings: ModelSettings, key: int) -> Iterator[Model]:
    """Trains a new gradient model, and yields it after each epoch."""
    model = model_for(settings)(data, settings, key)
    if settings.averaged:
        model = _AveragedModel(model, model.embeddings)
    weights = normalised(weights)
    denoiser = None
    if isinstance(settings, DenoisedSettings):
        denoiser = denoiser_named(settings.denoiser)(data, settings.strength, key)
    for epoch in range(1, settings.epochs + 1):
        raise_if_cancelled()
        if denoiser is None:
            model.train_epoch(weights, stream_key(key, epoch))
        else:
            denoiser.begin_epoch(model.live_embeddings, stream_key(key, epoch))
            model.train_denoised_epoch(denoiser, stream_key(key, epoch))
        yield model


def fit(data: Interactions, weights: Floats, settings: ModelSettings, key: int) -> Model:
    """Trains a gradient model from scratch, for `settings.epochs` epochs."""
    *_, model = _train_epochs(data, weights, settings, key)
    finite_embeddings(model)
    return model


def fit_scorer(data: Interactions, weights: Floats, settings: AnySettings, key: int) -> Scorer:
    """Fits any kind of model to the weighted pairs, ready for ranking."""
    if isinstance(settings, RefitSettings):
        return settings.fit(data, normalised(weights), key)
    return fit(data, weights, settings, key).embeddings


def als_models(
    holdouts: Sequence[Holdout], weights: Sequence[Floats], settings: AlsSettings, key: int
) -> list[Als]:
    """Trains an ALS for each holdout. A backtest window's starts warm from the window before it."""

    def cold(place: int) -> Als:
        own_key = stream_key(key, place) if place else key
        start = Als.untrained(holdouts[place].train, settings.dimension, own_key)
        return settings.trained(start, normalised(weights[place]))

    periods = {place: holdout.period for place, holdout in enumerate(holdouts) if holdout.period}
    if len(set(periods.values())) < len(holdouts):
        return map_on_idle_cores(cold, range(len(holdouts)))
    first, *later = sorted(periods, key=periods.__getitem__)
    models = {first: cold(first)}
    for before, place in zip((first, *later), later, strict=False):
        start = models[before].warm_start_on(holdouts[place].train)
        models[place] = settings.trained(start, normalised(weights[place]))
    return [models[place] for place in range(len(holdouts))]


def fit_and_score(
    holdouts: Sequence[Holdout],
    weights: Sequence[Floats],
    settings: AnySettings,
    key: int,
    score: Callable[[Holdout, Scorer], _Result],
) -> list[_Result]:
    """Trains a model for each holdout on its `weights`, and gives what `score` makes of each."""
    places = range(len(holdouts))
    if isinstance(settings, AlsSettings):
        models = als_models(holdouts, weights, settings, key)
        return map_on_idle_cores(lambda place: score(holdouts[place], models[place]), places)

    def scored(place: int) -> _Result:
        return score(holdouts[place], fit_scorer(holdouts[place].train, weights[place], settings, key))

    # A gradient model trains on one core. Any other spreads its own fit, which may take much memory.
    return (
        map_on_idle_cores(scored, places) if isinstance(settings, ModelSettings) else [*map(scored, places)]
    )


def checkpoints(
    data: Interactions, weights: Floats, settings: ModelSettings, key: int, shares: tuple[float, ...]
) -> Iterator[Model]:
    """Copies of one training, after each of these shares of its epochs."""
    stops = {int(settings.epochs * share) for share in shares}
    epochs = enumerate(_train_epochs(data, weights, settings, key), 1)
    return (model.fork() for epoch, model in epochs if epoch in stops)


def validate(
    holdouts: Sequence[Holdout],
    weights: Sequence[Floats],
    settings: SettingsT,
    key: int,
    stop_early: bool = True,
    head: int = HEAD_OF_LIST,
) -> Validated[SettingsT]:
    """Train, and score on all the holdouts. With early stopping, `settings.epochs` is the most to run."""

    def result(settings: SettingsT, ranks: list[Ints]) -> Validated[SettingsT]:
        ranking = Ranking.of(holdouts, np.concatenate(ranks))
        return Validated(settings, float(ranking.log_rank(head).mean()), float(ranking.ndcg(20).mean()))

    if not (stop_early and isinstance(settings, ModelSettings)):
        return result(settings, fit_and_score(holdouts, weights, settings, key, rough_ranks))
    best: Validated[SettingsT] = Validated(settings, np.inf, 0.0)
    weighted, waited = zip(holdouts, weights, strict=True), 0
    trainings = (_train_epochs(holdout.train, own, settings, key) for holdout, own in weighted)
    for epoch, models in enumerate(zip(*trainings, strict=True), 1):
        if epoch not in _CHECKED_EPOCHS and epoch != settings.epochs:
            continue
        ranks = list(map(rough_ranks, holdouts, map(finite_embeddings, models)))
        found, waited = result(changed(settings, epochs=epoch), ranks), waited + 1
        if found.log_rank < best.log_rank:
            best, waited = found, 0
        if waited >= _PATIENCE and epoch >= min(_LEAST_EPOCHS, settings.epochs // 3):
            break
    return best


def reference_settings(tuned: ModelSettings) -> ModelSettings:
    """The settings of the training that pairs' losses are read from.

    It is slower and shorter than the tuned training, which races through the stage where noise stands out.
    """
    if not tuned.averaged:
        # The paper's settings are kept as they are.
        return tuned
    if tuned.optimiser != "sgd":
        return changed(tuned, averaged=False, epochs=min(tuned.epochs, _LOSS_SNAPSHOTS))
    rate = min(tuned.learning_rate, _REFERENCE_RATE)
    distance = min(tuned.learning_rate * tuned.epochs, _REFERENCE_RATE * _REFERENCE_EPOCHS)
    return changed(tuned, averaged=False, learning_rate=rate, epochs=round(distance / rate))


def loss_history(data: Interactions, settings: ModelSettings, key: int) -> Floats:
    """Each pair's loss at snapshots of a plain training: [pair, snapshot]."""
    # Every epoch at first, then ever further apart: noise stands out early, and is memorised later.
    spaced = np.geomspace(settings.epochs, 1, min(_LOSS_SNAPSHOTS, settings.epochs))[::-1].tolist()
    snapshot_of = {max(round(epoch), index + 1): index for index, epoch in enumerate(spaced)}
    history = np.empty((len(data), len(snapshot_of)), np.float32)
    for epoch, model in enumerate(_train_epochs(data, np.ones(len(data)), settings, key), 1):
        if epoch in snapshot_of:
            finite_embeddings(model)
            history[:, snapshot_of[epoch]] = pair_losses(model, data, stream_key(key, "loss", epoch))
    return history


def pair_losses(model: Model, data: Interactions, key: int) -> Floats:
    """Each pair's plain BPR loss, averaged over a few negatives."""
    live = model.live_embeddings
    total = np.zeros(len(data), np.float32)
    for draw in range(_NEGATIVES_PER_LOSS):
        negatives = draw_unseen(data.users, data.offsets, data.items, data.n_items, stream_key(key, draw))
        total += bpr_loss(margins(live.users, live.items, data.users, data.items, negatives))
    return total / np.float32(_NEGATIVES_PER_LOSS)
