"""Signals from loss history: a [pair, snapshot] array from the plain reference training."""

from collections.abc import Callable

import numpy as np

from ruleagent.core.arrays import Floats, rank_within
from ruleagent.logs.events import Interactions
from ruleagent.rules.signals.columns import less_group_median
from ruleagent.rules.signals.terms import Definition, Percentile

_ROWS_AT_ONCE = 2**16


def _by_rows(formula: Callable[[Floats], Floats], history: Floats) -> Floats:
    """A few rows at a time, as the formula's working copies would be larger than the history itself."""
    starts = range(0, len(history), _ROWS_AT_ONCE)
    return np.concatenate([formula(history[start : start + _ROWS_AT_ONCE]) for start in starts])


def mean_loss(history: Floats) -> Floats:
    return np.asarray(history.mean(axis=1, dtype=np.float64))


def _levels(history: Floats, level: float | Percentile) -> Floats:
    """A percentile is taken anew at each snapshot, as all losses fall during training."""
    return np.array(
        [level.of(snapshot) if isinstance(level, Percentile) else level for snapshot in history.T]
    )


def _variance(history: Floats, _: Interactions, window: float | None = None) -> Floats:
    return _by_rows(
        lambda rows: rows.var(axis=1, dtype=np.float64), history[:, -int(window or history.shape[1]) :]
    )


def _trend(history: Floats, _: Interactions) -> Floats:
    time = np.linspace(-0.5, 0.5, history.shape[1])
    return _by_rows(lambda rows: (rows * time).sum(axis=1) / (time**2).sum() * (len(time) > 1), history)


def _swings(history: Floats, _: Interactions, low: float | Percentile, high: float | Percentile) -> Floats:
    swings, last_side = np.zeros(len(history)), np.zeros(len(history), np.int8)
    for losses, below, above in zip(history.T, _levels(history, low), _levels(history, high), strict=True):
        side = (losses > above).astype(np.int8) - (losses < below)
        swings += side * last_side < 0
        last_side = np.where(side != 0, side, last_side)
    return swings


LOSS_SIGNALS = (
    Definition(
        "loss_mean",
        "the pair's mean loss over the snapshots",
        "losses",
        lambda history, _: mean_loss(history),
    ),
    Definition(
        "loss_early",
        "the pair's mean loss over the first half of the snapshots",
        "losses",
        lambda history, _: mean_loss(history[:, : max(history.shape[1] // 2, 1)]),
    ),
    Definition(
        "loss_last",
        "the pair's loss at the end of training",
        "losses",
        lambda history, _: history[:, -1],
    ),
    Definition(
        "loss_var",
        "the variance of the pair's loss, over all snapshots or the last few",
        "losses",
        _variance,
        parameters=("window",),
        optional_parameters=1,
    ),
    Definition(
        "loss_trend",
        "the change in the pair's loss over the snapshots, along a fitted line",
        "losses",
        _trend,
    ),
    Definition(
        "loss_exceeds",
        "the number of snapshots at which the pair's loss is above the level",
        "losses",
        lambda history, _, level: (history > _levels(history, level)).sum(axis=1),
        parameters=("level",),
        searched_with=((Percentile(90),),),
    ),
    Definition(
        "loss_swings",
        "the number of times the pair's loss goes from below one level to above the other, or back",
        "losses",
        _swings,
        parameters=("level", "level"),
        searched_with=((Percentile(50), Percentile(90)),),
    ),
    Definition(
        "loss_user_rank",
        "the rank of the pair's mean loss among its user's, from 0 to 1",
        "losses",
        lambda history, pairs: rank_within(mean_loss(history), pairs.users),
    ),
    Definition(
        "loss_item_rank",
        "the rank of the pair's mean loss among its item's, from 0 to 1",
        "losses",
        lambda history, pairs: rank_within(mean_loss(history), pairs.items),
    ),
    Definition(
        "loss_vs_user",
        "the pair's mean loss less its user's median",
        "losses",
        lambda history, pairs: less_group_median(mean_loss(history), pairs.users),
    ),
    Definition(
        "loss_vs_item",
        "the pair's mean loss less its item's median",
        "losses",
        lambda history, pairs: less_group_median(mean_loss(history), pairs.items),
    ),
)
