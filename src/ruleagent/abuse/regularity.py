"""Accounts that act by the clock."""

from functools import partial

import numpy as np

from ruleagent.abuse.activity import Activity
from ruleagent.abuse.detection import HOUR, Detection, duration
from ruleagent.abuse.moments import Moments, highest_in_runs, standing_apart, usual
from ruleagent.core.arrays import Floats, Ints

# For a run of each length: how unequal a person's gaps are at the least, as a share of their mean.
_HUMAN_SPREAD = {15: 0.2, 40: 0.5}
# Gaps that are longer are judged as this one, since people do keep daily habits to within an hour.
_LONGEST_GAP = 2 * HOUR
_TIMES_USUAL = 3


def detect(activity: Activity) -> Detection:
    moments = activity.moments
    strength, reasons = np.zeros(moments.n_users), {}
    for length, human in _HUMAN_SPREAD.items():
        spread, starts = moments.least(length, partial(_spread, moments, length))
        bar = min(human, usual(spread) / _TIMES_USUAL)
        flagged = standing_apart(spread, bar)
        strength = np.maximum(strength, bar / spread)
        others = _of_others(spread[~flagged]) if flagged.any() else ""
        for user in np.flatnonzero(flagged).tolist():
            gaps = moments.gaps[starts[user] : starts[user] + length - 1]
            leeway = f"give or take {duration(np.ptp(gaps) / 2)}" if np.ptp(gaps) else "exactly"
            reasons[user] = (
                f"{length} actions in a row, one every {duration(gaps.mean())}, {leeway}; {others}"
            )
    return Detection(strength, reasons)


def _of_others(spread: Floats) -> str:
    if np.isinf(least := np.quantile(spread, 0.01, method="lower")):
        return "99% of other accounts do not do so many in the whole log"
    return f"99% of other accounts vary their gaps by over {min(least / 2, 1):.0%}"


def _spread(moments: Moments, length: int, starts: Ints) -> Floats:
    """A coarse clock hides a tick of it."""
    spread = highest_in_runs(moments.gaps, length, starts) + highest_in_runs(-moments.gaps, length, starts)
    mean = (moments.times[starts + length - 1] - moments.times[starts]) / (length - 1)
    return np.asarray((spread + moments.ticks[moments.users[starts]]) / mean.clip(1, _LONGEST_GAP))
