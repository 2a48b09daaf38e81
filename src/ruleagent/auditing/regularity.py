"""Accounts that act by the clock."""

from functools import partial

import numpy as np

from ruleagent.auditing.activity import (
    HABIT,
    Activity,
    Moments,
    highest_in_runs,
    of_others,
    standing_apart,
    usual,
)
from ruleagent.auditing.detection import HOUR, Detection, duration
from ruleagent.core.arrays import Floats, Ints

# For a run of each length: how unequal a person's gaps are at the least, as a share of their mean.
_HUMAN_SPREAD = {15: 0.2, 40: 0.5}
# Gaps that are longer are judged as this one, since people do keep daily habits to within an hour.
_LONGEST_GAP = 2 * HOUR
_TIMES_USUAL = 3
_SHORT_RUN, _SHORT_SPREAD = 5, 0.1


def detect(activity: Activity) -> Detection:
    moments = activity.moments
    strength, reasons = np.zeros(moments.n_users), {}
    low, high = _autoplay_gaps(moments)
    for length, human in _HUMAN_SPREAD.items():
        spread, starts = moments.least(length, partial(_spread, moments, length))
        having = np.flatnonzero(np.isfinite(spread))
        gap = _gap(moments, length, starts[having])
        spread[having[(gap > low) & (gap < high)]] = np.inf
        bar = min(human, usual(spread) / _TIMES_USUAL)
        flagged = standing_apart(spread, bar)
        strength = np.maximum(strength, bar / spread)
        others = of_others(spread[~flagged], _varying)
        for user in np.flatnonzero(flagged).tolist():
            gaps = moments.gaps[starts[user] : starts[user] + length - 1]
            leeway = f"give or take {duration(np.ptp(gaps) / 2)}" if np.ptp(gaps) else "exactly"
            reasons[user] = (
                f"{length} actions in a row, one every {duration(gaps.mean())}, {leeway}; {others}"
            )
    return Detection(strength, reasons)


def _varying(spread: float) -> str:
    return f"vary their gaps by over {min(spread / 2, 1):.0%}"


def _gap(moments: Moments, length: int, starts: Ints) -> Floats:
    return np.asarray((moments.times[starts + length - 1] - moments.times[starts]) / (length - 1))


def _autoplay_gaps(moments: Moments) -> tuple[float, float]:
    """The range of the gaps that many accounts keep to for a few actions, as episodes of one length give."""
    spread, starts = moments.least(_SHORT_RUN, partial(_spread, moments, _SHORT_RUN))
    if (even := spread < _SHORT_SPREAD).sum() < max(HABIT * moments.n_users, 2):
        return 0, 0
    low, high = np.quantile(_gap(moments, _SHORT_RUN, starts[even]), [0.02, 0.98])
    return low * (1 - _SHORT_SPREAD), high * (1 + _SHORT_SPREAD)


def _spread(moments: Moments, length: int, starts: Ints) -> Floats:
    """A coarse clock hides a tick of it."""
    spread = highest_in_runs(moments.gaps, length, starts) + highest_in_runs(-moments.gaps, length, starts)
    mean = _gap(moments, length, starts)
    return np.asarray((spread + moments.ticks[moments.users[starts]]) / mean.clip(1, _LONGEST_GAP))
