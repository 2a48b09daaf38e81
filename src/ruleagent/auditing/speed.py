"""Accounts that act for long without the pauses that people need."""

from functools import partial

import numpy as np

from ruleagent.auditing.activity import Activity, Moments, highest_in_runs, of_others, standing_apart, usual
from ruleagent.auditing.detection import MINUTE, SECOND, Detection, duration
from ruleagent.core.arrays import Ints

_RUNS = (10, 20, 30, 40, 60, 120)
# However slow the log's accounts are, a person can do a run whose longest pause is this, for each action.
_HUMAN_PAUSE = SECOND / 2
_TIMES_USUAL = 4


def detect(activity: Activity) -> Detection:
    """A run is as slow as its longest pause. People who rate in bursts stop to load the next page."""
    moments = activity.moments
    pauses = np.where(moments.gaps == 0, moments.ticks[moments.users], moments.gaps)
    strength, reasons = np.zeros(moments.n_users), {}
    for length in _RUNS:
        longest, starts = moments.least(length, partial(highest_in_runs, pauses, length))
        bar = min(_HUMAN_PAUSE * (length + 1), MINUTE, usual(longest) / _TIMES_USUAL)
        flagged = standing_apart(longest, bar, float(np.median(moments.ticks).clip(max=SECOND)))
        strength = np.maximum(strength, bar / longest)
        others = of_others(longest[~flagged], _pausing)
        for user in np.flatnonzero(flagged).tolist():
            reasons[user] = f"{_run(moments, starts[user], length, longest[user])}; {others}"
    return Detection(strength, reasons)


def _run(moments: Moments, start: Ints, length: int, pause: float) -> str:
    run = np.arange(length) + start
    items, span = len(np.unique(moments.items[run])), np.ptp(moments.times[run])
    what = f"{length} items" if items == length else f"{length} actions on {items} item{'s' * (items > 1)}"
    return f"{what} in {duration(span)}, with no pause over {duration(pause)}" if span else f"{what} at once"


def _pausing(pause: float) -> str:
    return f"never do so many without a pause of {duration(pause)}"
