"""Detects accounts that act for long without the pauses that people need."""

from functools import partial

import numpy as np

from ruleagent.auditing.activity import Activity, describe_others, longest_gap, low_outliers
from ruleagent.auditing.detection import MINUTE, SECOND, Detection, format_duration

# Several, as a short run must be very fast to be flagged, and a long one less so.
_RUN_LENGTHS = (10, 20, 30, 40, 60, 120)
# However slow the log's accounts are, a person can do a run whose longest pause is this, for each action.
_HUMAN_PAUSE = SECOND / 2
# A bot is also this many times faster than the log's own accounts, which may all be fast.
_TIMES_USUAL = 4


def detect(activity: Activity) -> Detection:
    """Flags the accounts with a run whose longest pause is too short. People stop to load the next page."""
    timelines = activity.timelines
    pauses = np.where(timelines.gaps == 0, timelines.resolutions[timelines.users], timelines.gaps)
    resolution = float(np.median(timelines.resolutions).clip(max=SECOND))
    strength, reasons = np.zeros(timelines.n_users), {}
    for length in _RUN_LENGTHS:
        longest, starts = timelines.lowest_run(length, partial(longest_gap, pauses))
        limit = min(_HUMAN_PAUSE * (length + 1), MINUTE)
        of_length, flagged = low_outliers(longest, limit, _TIMES_USUAL, resolution)
        strength = np.maximum(strength, of_length)
        others = describe_others(
            longest[~flagged], lambda pause: f"never do so many without a pause of {format_duration(pause)}"
        )
        for user in np.flatnonzero(flagged).tolist():
            run = np.arange(length) + starts[user]
            items, span = len(np.unique(timelines.items[run])), np.ptp(timelines.times[run])
            what = "items" if items == length else f"actions on {items} item{'s' * (items > 1)}"
            pace = f"in {format_duration(span)}, with no pause over {format_duration(longest[user])}"
            reasons[user] = f"{length} {what} {pace if span else 'at once'}; {others}"
    return Detection(strength, reasons)
