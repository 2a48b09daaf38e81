"""Training from scratch: for a set number of epochs, or until validation stops improving."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import stream
from ruleagent.core.resources import spread, stop_if_abandoned
from ruleagent.core.settings import ModelSettings
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models import model_for
from ruleagent.models.als import Als, AlsSettings
from ruleagent.models.base import (
    AnySettings,
    Averaged,
    Embeddings,
    Model,
    RefitSettings,
    Scorer,
    SettingsT,
    changed,
)
from ruleagent.models.bpr import bpr_loss, margins
from ruleagent.models.denoisers import DenoisedSettings, denoiser_named
from ruleagent.models.metrics import HEAD_OF_LIST, Ranking
from ruleagent.models.ranking import ranks_of, rough_ranks
from ruleagent.models.sampling import draw_unseen

LOSS_SNAPSHOTS = 32
_NEGATIVES_PER_LOSS = 4
_REFERENCE_RATE, _REFERENCE_EPOCHS = 0.08, 64
# Validation is dearer than an epoch, so checks thin out as training goes on.
_CHECKED_EPOCHS = (5, 10, 15, 22, 32, 45, 64, 90, 128, 180, 256)
_PATIENCE = 2
# A model first learns popularity, and can rest on that plateau before it learns tastes.
_LEAST_EPOCHS = 64
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Validated(Generic[SettingsT]):
    """Settings, with the epoch count at which they did best on validation, and their results there."""

    settings: SettingsT
    log_rank: float
    ndcg: float


def normalised(weights: Floats) -> Floats:
    """Scaled to mean 1 over the pairs that train, or down-weighting would be regularisation in disguise."""
    training = weights > 0
    return (weights / weights[training].mean() if training.any() else weights).astype(np.float32)


def nearer_to_plain(weights: Floats, others: Floats) -> bool:
    """Under settings that were tuned for `others`, such weights can do far worse than plain ones."""
    weights = normalised(weights)
    return bool(np.abs(weights - 1).mean() < np.abs(weights - normalised(others)).mean())


def finite_embeddings(model: Model) -> Embeddings:
    embeddings = model.embeddings
    # Beyond this size, scores overflow.
    if not all((np.abs(table) < 1e15).all() for table in (embeddings.users, embeddings.items)):
        raise DivergedError("Training diverged. The learning rate is too high for these weights.")
    return embeddings


def _epochs(
    data: Interactions, weights: Floats, settings: ModelSettings, key: int
) -> Iterator[tuple[int, Model]]:
    model = model_for(settings)(data, settings, key)
    if settings.averaged:
        model = Averaged(model)
    weights = normalised(weights)
    denoiser = None
    if isinstance(settings, DenoisedSettings):
        denoiser = denoiser_named(settings.denoiser)(data, settings.strength, key)
    for epoch in range(1, settings.epochs + 1):
        stop_if_abandoned()
        if denoiser is None:
            model.train_epoch(weights, stream(key, epoch))
        else:
            denoiser.begin_epoch(model.live_embeddings, stream(key, epoch))
            model.learn_epoch(denoiser.training_step, stream(key, epoch))
        yield epoch, model


def fit(data: Interactions, weights: Floats, settings: ModelSettings, key: int) -> Model:
    *_, (_, model) = _epochs(data, weights, settings, key)
    finite_embeddings(model)
    return model


def fit_scorer(data: Interactions, weights: Floats, settings: AnySettings, key: int) -> Scorer:
    if isinstance(settings, RefitSettings):
        return settings.fit(data, normalised(weights), key)
    return fit(data, weights, settings, key).embeddings


def als_models(
    holdouts: Sequence[Holdout], weights: Sequence[Floats], settings: AlsSettings, key: int
) -> list[Als]:
    """One for each holdout. A window's starts warm from the one before it, and never from a later one."""

    def cold(place: int) -> Als:
        start = Als.untrained(holdouts[place].train, settings.dimension, stream(key, place) if place else key)
        return settings.trained(start, normalised(weights[place]))

    periods = {place: holdout.period for place, holdout in enumerate(holdouts) if holdout.period}
    if len(set(periods.values())) < len(holdouts):
        return spread(cold, range(len(holdouts)))
    first, *later = sorted(periods, key=periods.__getitem__)
    models = {first: cold(first)}
    for before, place in zip((first, *later), later, strict=False):
        start = models[before].carried_to(holdouts[place].train)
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
    if isinstance(settings, AlsSettings):
        models = als_models(holdouts, weights, settings, key)
        return [score(holdout, model.embeddings) for holdout, model in zip(holdouts, models, strict=True)]
    return [
        score(holdout, fit_scorer(holdout.train, own, settings, key))
        for holdout, own in zip(holdouts, weights, strict=True)
    ]


def checkpoints(
    data: Interactions, weights: Floats, settings: ModelSettings, key: int, shares: tuple[float, ...]
) -> Iterator[Model]:
    """Copies of one training, after each of these shares of its epochs."""
    stops = {int(settings.epochs * share) for share in shares}
    return (model.fork() for epoch, model in _epochs(data, weights, settings, key) if epoch in stops)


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
        rank = rough_ranks if isinstance(settings, RefitSettings) else ranks_of
        return result(settings, fit_and_score(holdouts, weights, settings, key, rank))
    best: Validated[SettingsT] = Validated(settings, np.inf, 0.0)
    trainings = (_epochs(held.train, own, settings, key) for held, own in zip(holdouts, weights, strict=True))
    waited = 0
    for epoch, stages in enumerate(zip(*trainings, strict=True), 1):
        if epoch not in _CHECKED_EPOCHS and epoch != settings.epochs:
            continue
        ranks = list(map(ranks_of, holdouts, (finite_embeddings(model) for _, model in stages)))
        found, waited = result(changed(settings, epochs=epoch), ranks), waited + 1
        if found.log_rank < best.log_rank:
            best, waited = found, 0
        if waited >= _PATIENCE and epoch >= min(_LEAST_EPOCHS, settings.epochs // 3):
            break
    return best


def reference_settings(tuned: ModelSettings) -> ModelSettings:
    """Slower and shorter than the best training, which races through the stage where noise stands out."""
    if not tuned.averaged:
        # The paper's settings are kept as they are.
        return tuned
    if tuned.optimiser != "sgd":
        return changed(tuned, averaged=False, epochs=min(tuned.epochs, LOSS_SNAPSHOTS))
    rate = min(tuned.learning_rate, _REFERENCE_RATE)
    distance = min(tuned.learning_rate * tuned.epochs, _REFERENCE_RATE * _REFERENCE_EPOCHS)
    return changed(tuned, averaged=False, learning_rate=rate, epochs=round(distance / rate))


def snapshot_epochs(epochs: int) -> list[int]:
    """Every epoch at first, then ever further apart: noise stands out early, and is memorised later."""
    count = min(LOSS_SNAPSHOTS, epochs)
    spaced = np.geomspace(epochs, 1, count)[::-1]
    return [max(round(float(epoch)), least) for least, epoch in enumerate(spaced, 1)]


def loss_history(data: Interactions, settings: ModelSettings, key: int) -> Floats:
    """The loss history of a plain training: [pair, snapshot]."""
    snapshot_of = {epoch: index for index, epoch in enumerate(snapshot_epochs(settings.epochs))}
    history = np.empty((len(data), len(snapshot_of)), np.float32)
    for epoch, model in _epochs(data, np.ones(len(data)), settings, key):
        if epoch in snapshot_of:
            finite_embeddings(model)
            history[:, snapshot_of[epoch]] = pair_losses(model, data, stream(key, "loss", epoch))
    return history


def pair_losses(model: Model, data: Interactions, key: int) -> Floats:
    """Each pair's plain BPR loss, averaged over a few negatives."""
    live = model.live_embeddings
    total = np.zeros(len(data), np.float32)
    for draw in range(_NEGATIVES_PER_LOSS):
        negatives = draw_unseen(data.users, data.offsets, data.items, data.n_items, stream(key, draw))
        total += bpr_loss(margins(live.users, live.items, data.users, data.items, negatives))
    return total / np.float32(_NEGATIVES_PER_LOSS)
