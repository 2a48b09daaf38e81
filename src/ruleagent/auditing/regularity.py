"""Detects accounts that act on a timer."""

from functools import partial

import numpy as np

from ruleagent.auditing.activity import HABIT, Activity, Timelines, describe_others, longest_gap, low_outliers
from ruleagent.auditing.detection import HOUR, Detection, format_duration
from ruleagent.core.arrays import Floats, Ints

# For a run of each length: how unequal a person's gaps are at the least, as a share of their mean.
_HUMAN_SPREAD = {15: 0.2, 40: 0.5}
# Gaps that are longer are judged as this one, since people do keep daily habits to within an hour.
_LONGEST_GAP = 2 * HOUR
# A bot is also this many times steadier than the log's own accounts, which may all be steady.
_TIMES_USUAL = 3
# Autoplay shows as runs this short and this even, which ordinary viewers reach.
_SHORT_RUN, _SHORT_SPREAD = 5, 0.1


def detect(activity: Activity) -> Detection:
    """Flags the accounts with a long run of actions at nearly equal gaps, other than those of autoplay."""
    timelines = activity.timelines
    strength, reasons = np.zeros(timelines.n_users), {}
    low, high = _autoplay_gaps(timelines)
    for length, human in _HUMAN_SPREAD.items():
        spread, starts = timelines.lowest_run(length, partial(_gap_spread, timelines))
        having = np.flatnonzero(np.isfinite(spread))
        gap = _mean_gap(timelines, length, starts[having])
        spread[having[(gap > low) & (gap < high)]] = np.inf
        of_length, flagged = low_outliers(spread, human, _TIMES_USUAL)
        strength = np.maximum(strength, of_length)
        others = describe_others(spread[~flagged], lambda s: f"vary their gaps by over {min(s / 2, 1):.0%}")
        for user in np.flatnonzero(flagged).tolist():
            gaps = timelines.gaps[starts[user] : starts[user] + length - 1]
            leeway = f"give or take {format_duration(np.ptp(gaps) / 2)}" if np.ptp(gaps) else "exactly"
            pace = format_duration(gaps.mean())
            reasons[user] = f"{length} actions in a row, one every {pace}, {leeway}; {others}"
    return Detection(strength, reasons)


def _mean_gap(timelines: Timelines, length: int, starts: Ints) -> Floats:
    """The mean time between actions, in each run of `length` actions that begins at one of `starts`."""
    return np.asarray((timelines.times[starts + length - 1] - timelines.times[starts]) / (length - 1))


def _autoplay_gaps(timelines: Timelines) -> tuple[float, float]:
    """The range of the gaps that many accounts keep to for a few actions, as episodes of one length give."""
    spread, starts = timelines.lowest_run(_SHORT_RUN, partial(_gap_spread, timelines))
    if (even := spread < _SHORT_SPREAD).sum() < max(HABIT * timelines.n_users, 2):
        return 0, 0
    low, high = np.quantile(_mean_gap(timelines, _SHORT_RUN, starts[even]), [0.02, 0.98])
    return low * (1 - _SHORT_SPREAD), high * (1 + _SHORT_SPREAD)


def _gap_spread(timelines: Timelines, length: int, starts: Ints) -> Floats:
    """The range of each run's gaps over their mean. One tick is added, which a coarse clock may hide."""
    spread = longest_gap(timelines.gaps, length, starts) + longest_gap(-timelines.gaps, length, starts)
    mean = _mean_gap(timelines, length, starts)
    return np.asarray((spread + timelines.resolutions[timelines.users[starts]]) / mean.clip(1, _LONGEST_GAP))
