"""LossEraser (equations 8-10): go on from a trained model, and unlearn the pairs now thought noisy."""

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Erasure, Model
from ruleagent.models.trainer import normalised

# A few epochs, as the point is to be cheaper than training from scratch.
ERASER_EPOCHS = 12


def draw_erasure(data: Interactions, confidence: Floats, alpha: float, progress: float, key: int) -> Erasure:
    """Pair each clean (u, i) with one of its user's noisy items n.

    The reversal of n is `progress * (1 - confidence)`: the progressive t / T times the adaptive w(u, n).
    """
    is_noisy = confidence < NOISY_BELOW
    noisy = np.flatnonzero(is_noisy)
    counts = np.bincount(data.users[noisy], minlength=data.n_users)
    clean = np.flatnonzero(~is_noisy & (counts[data.users] > 0))
    users = data.users[clean]
    within_user = (generator(key).random(len(clean)) * counts[users]).astype(np.int64)
    drawn = noisy[(np.cumsum(counts) - counts)[users] + within_user]
    items, reversals = np.full(len(data), -1, np.int32), np.zeros(len(data), np.float32)
    items[clean], reversals[clean] = data.items[drawn], progress * (1 - confidence[drawn])
    return Erasure(alpha, items, reversals)


def erase(
    model: Model,
    data: Interactions,
    weights: Floats,
    confidence: Floats,
    alpha: float,
    key: int,
    progressive: bool = True,
) -> Model:
    """A copy of `model`, trained on by LossEraser under new weights. Runs that share a `key` are paired."""
    model, weights = model.fork(), normalised(weights)
    erasing = alpha > 0 and bool((confidence < NOISY_BELOW).any())
    for epoch in range(1, ERASER_EPOCHS + 1):
        progress, noisy_key = epoch / ERASER_EPOCHS if progressive else 1, stream_key(key, "noisy", epoch)
        erasure = draw_erasure(data, confidence, alpha, progress, noisy_key) if erasing else None
        model.train_epoch(weights, stream_key(key, epoch), erasure)
    return model
