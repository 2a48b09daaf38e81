"""Signals from loss history: a [pair, snapshot] array from the plain reference training."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ruleagent.core.arrays import Floats, rank_within
from ruleagent.logs.events import Interactions
from ruleagent.rules.signals.columns import less_group_median
from ruleagent.rules.signals.terms import Definition, Percentile

# A formula's working copies of the whole history would be larger than the history itself.
_ROWS_AT_ONCE = 2**16
_loss_signal = partial(Definition, needs="losses")


def _in_row_batches(formula: Callable[[Floats], Floats], history: Floats) -> Floats:
    starts = range(0, len(history), _ROWS_AT_ONCE)
    return np.concatenate([formula(history[start : start + _ROWS_AT_ONCE]) for start in starts])


def mean_loss(history: Floats) -> Floats:
    return np.asarray(history.mean(axis=1, dtype=np.float64))


def _thresholds(history: Floats, level: float | Percentile) -> Floats:
    """A threshold of loss for each snapshot. A percentile is taken anew at each, as all losses fall."""
    return np.array([level.of(losses) if isinstance(level, Percentile) else level for losses in history.T])


def _loss_variance(history: Floats, _: Interactions, window: float | None = None) -> Floats:
    latest = history[:, -int(window or history.shape[1]) :]
    return _in_row_batches(lambda rows: rows.var(axis=1, dtype=np.float64), latest)


def _loss_slope(history: Floats, _: Interactions) -> Floats:
    """The change in each pair's loss from the first snapshot to the last, along a least-squares line."""
    time = np.linspace(-0.5, 0.5, history.shape[1])
    return _in_row_batches(lambda rows: (rows * time).sum(1) / (time**2).sum() * (len(time) > 1), history)


def _swings(history: Floats, _: Interactions, low: float | Percentile, high: float | Percentile) -> Floats:
    """How often each pair's loss goes from below `low` to above `high`, or back."""
    swings, last_side = np.zeros(len(history)), np.zeros(len(history), np.int8)
    bounds = _thresholds(history, low), _thresholds(history, high)
    for losses, below, above in zip(history.T, *bounds, strict=True):
        side = (losses > above).astype(np.int8) - (losses < below)
        swings += side * last_side < 0
        last_side = np.where(side != 0, side, last_side)
    return swings


LOSS_SIGNALS = (
    _loss_signal(
        "loss_mean",
        "the pair's mean loss over the snapshots",
        lambda history, _: mean_loss(history),
    ),
    _loss_signal(
        "loss_early",
        "the pair's mean loss over the first half of the snapshots",
        lambda history, _: mean_loss(history[:, : max(history.shape[1] // 2, 1)]),
    ),
    _loss_signal(
        "loss_last",
        "the pair's loss at the end of training",
        lambda history, _: history[:, -1],
    ),
    _loss_signal(
        "loss_var",
        "the variance of the pair's loss, over all snapshots or the last few",
        _loss_variance,
        parameters=("window",),
        optional_parameters=1,
    ),
    _loss_signal(
        "loss_trend",
        "the change in the pair's loss over the snapshots, along a fitted line",
        _loss_slope,
    ),
    _loss_signal(
        "loss_exceeds",
        "the number of snapshots at which the pair's loss is above the level",
        lambda history, _, level: (history > _thresholds(history, level)).sum(axis=1),
        parameters=("level",),
        searched_with=((Percentile(90),),),
    ),
    _loss_signal(
        "loss_swings",
        "the number of times the pair's loss goes from below one level to above the other, or back",
        _swings,
        parameters=("level", "level"),
        searched_with=((Percentile(50), Percentile(90)),),
    ),
    _loss_signal(
        "loss_user_rank",
        "the rank of the pair's mean loss among its user's, from 0 to 1",
        lambda history, pairs: rank_within(mean_loss(history), pairs.users),
    ),
    _loss_signal(
        "loss_item_rank",
        "the rank of the pair's mean loss among its item's, from 0 to 1",
        lambda history, pairs: rank_within(mean_loss(history), pairs.items),
    ),
    _loss_signal(
        "loss_vs_user",
        "the pair's mean loss less its user's median",
        lambda history, pairs: less_group_median(mean_loss(history), pairs.users),
    ),
    _loss_signal(
        "loss_vs_item",
        "the pair's mean loss less its item's median",
        lambda history, pairs: less_group_median(mean_loss(history), pairs.items),
    ),
)
