"""Detects bots by their timing: accounts that act without the pauses that people need, or on a timer."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.ndimage import maximum_filter1d

from ruleagent.auditing.activity import HABIT, LONGEST_BURST_PAUSE, Activity, Timelines
from ruleagent.auditing.detection import HOUR, MINUTE, SECOND, Detection, format_duration
from ruleagent.core.arrays import Floats, Ints, Mask

# Several, as a short run must be very fast to be flagged, and a long one less so.
_RUN_LENGTHS = (10, 20, 30, 40, 60, 120)
# However slow the log's accounts are, a person can do a run whose longest pause is this, for each action.
_HUMAN_PAUSE = SECOND / 2
# A bot is also so many times faster, or steadier, than the log's own accounts, which may all be so.
_TIMES_FASTER, _TIMES_STEADIER = 4, 3
# For a run of each length: how unequal a person's gaps are at the least, as a share of their mean.
_HUMAN_SPREAD = {15: 0.2, 40: 0.5}
# Gaps that are longer are judged as this one, since people do keep daily habits to within an hour.
_LONGEST_GAP = 2 * HOUR
# Autoplay shows as runs this short and this even, which ordinary viewers reach.
_SHORT_RUN, _SHORT_SPREAD = 5, 0.1
# Outliers need a sparse stretch above them, up to this multiple of their value.
_VALLEY_RATIO = 1.5
# A person's own actions lie further apart than this multiple of a flagged run's pauses.
_SLOWER = 3
# So many actions with no longer pause are beyond any person, whatever the log's other accounts do.
_INHUMAN_RUN, _INHUMAN_PAUSE = 30, SECOND
_ONLY_A_BURST = "it acts as people do at other times, so that was an import or a script"


def detect_speed(activity: Activity) -> Detection:
    """Flags the accounts with a run whose longest pause is too short. People stop to load the next page."""
    timelines = activity.timelines
    pauses = np.where(timelines.gaps == 0, timelines.resolutions[timelines.users], timelines.gaps)
    resolution = float(np.median(timelines.resolutions).clip(max=SECOND))
    strength, reasons, paces, inhuman = np.zeros(timelines.n_users), {}, {}, list[int]()
    for length in _RUN_LENGTHS:
        longest, starts = timelines.lowest_run(length, partial(_longest_gap, pauses))
        limit = min(_HUMAN_PAUSE * (length + 1), MINUTE)
        of_length, flagged = _low_outliers(longest, limit, _TIMES_FASTER, resolution)
        strength = np.maximum(strength, of_length)
        others = _describe_others(
            longest[~flagged], lambda pause: f"never do so many without a pause of {format_duration(pause)}"
        )
        for user in np.flatnonzero(flagged).tolist():
            run = np.arange(length) + starts[user]
            items, span = len(np.unique(timelines.items[run])), np.ptp(timelines.times[run])
            what = "items" if items == length else f"actions on {items} item{'s' * (items > 1)}"
            pace = f"in {format_duration(span)}, with no pause over {format_duration(longest[user])}"
            reasons[user] = f"{length} {what} {pace if span else 'at once'}; {others}"
            paces[user] = longest[user]
        inhuman += np.flatnonzero(longest <= _INHUMAN_PAUSE).tolist() if length == _INHUMAN_RUN else []
    common = (
        f"{_INHUMAN_RUN} actions with no pause over a second; but many of the log's accounts are as quick"
    )
    found = Detection(strength, reasons, unusual=dict.fromkeys(set(inhuman) - set(reasons), common))
    return _sparing_imports(found, timelines, paces)


def _sparing_imports(found: Detection, timelines: Timelines, paces: dict[int, float]) -> Detection:
    """Spares the accounts of people whose flagged run, with pauses of `paces`, was only an episode."""
    people = [user for user, pause in paces.items() if timelines.has_a_life(user, _SLOWER * pause)]
    return found.sparing(people, _ONLY_A_BURST)


def detect_regularity(activity: Activity) -> Detection:
    """Flags the accounts with a long run of actions at nearly equal gaps, other than those of autoplay."""
    timelines = activity.timelines
    strength, reasons, paces = np.zeros(timelines.n_users), {}, dict[int, float]()
    low, high = _autoplay_gaps(timelines)
    for length, human in _HUMAN_SPREAD.items():
        spread, starts = timelines.lowest_run(length, partial(_gap_spread, timelines))
        having = np.flatnonzero(np.isfinite(spread))
        gap = _mean_gap(timelines, length, starts[having])
        spread[having[(gap > low) & (gap < high)]] = np.inf
        of_length, flagged = _low_outliers(spread, human, _TIMES_STEADIER)
        strength = np.maximum(strength, of_length)
        others = _describe_others(spread[~flagged], lambda s: f"vary their gaps by over {min(s / 2, 1):.0%}")
        for user in np.flatnonzero(flagged).tolist():
            gaps = timelines.gaps[starts[user] : starts[user] + length - 1]
            leeway = f"give or take {format_duration(np.ptp(gaps) / 2)}" if np.ptp(gaps) else "exactly"
            pace = format_duration(gaps.mean())
            reasons[user] = f"{length} actions in a row, one every {pace}, {leeway}; {others}"
            if gaps.max() <= LONGEST_BURST_PAUSE:
                paces[user] = float(gaps.max())
    return _sparing_imports(Detection(strength, reasons), timelines, paces)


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
    spread = _longest_gap(timelines.gaps, length, starts) + _longest_gap(-timelines.gaps, length, starts)
    mean = _mean_gap(timelines, length, starts)
    return np.asarray((spread + timelines.resolutions[timelines.users[starts]]) / mean.clip(1, _LONGEST_GAP))


def _longest_gap(gaps: Ints, length: int, starts: Ints) -> Floats:
    """The largest of the gaps within each run of `length` actions that begins at one of `starts`."""
    return np.asarray(maximum_filter1d(gaps, length - 1)[starts + (length - 1) // 2], float)


def _low_outliers(values: Floats, limit: float, times_usual: int, tick: float = 0) -> tuple[Floats, Mask]:
    """How many times each account's value is below a threshold, and which accounts that flags.

    The threshold is at most `limit`, and `times_usual` below the lower quartile, as a quarter may be bots.
    A sparse stretch, of at least a `tick`, must part the flagged from the rest: a crowd's tail has none.
    """
    ordered, finite = np.sort(values), values[np.isfinite(values)]
    # Where hardly any account has a run, theirs are not the usual ones.
    overall = np.quantile(values, 0.01, method="higher")
    usual = float(max(np.quantile(finite, 0.25), overall)) if len(finite) else np.inf
    # Where a void that wide parts them from a larger crowd, they may be more than a quarter.
    ranked = ordered[: len(finite)]
    voids = np.flatnonzero((ranked[1:] > times_usual * ranked[:-1]) & (ranked[:-1] < limit))
    for last in voids[2 * (voids + 1) <= len(finite)][-1:]:
        usual = max(usual, float(np.quantile(ranked[last + 1 :], 0.25)))
    threshold = min(limit, usual / times_usual)
    low = np.unique(ordered[ordered < threshold])
    up_to = np.searchsorted(ordered, low, "right")
    just_above = np.searchsorted(ordered, np.maximum(_VALLEY_RATIO * low, low + tick), "right") - up_to
    return threshold / values, values <= low[2 * just_above <= up_to + 1].max(initial=-np.inf)


def _describe_others(values: Floats, phrase: Callable[[float], str]) -> str:
    """A clause on what 99% of the unflagged accounts do. `phrase` words the first percentile of `values`."""
    least = float(np.quantile(values, 0.01, method="lower")) if len(values) else np.inf
    behaviour = "do not do so many in the whole log" if np.isinf(least) else phrase(least)
    return f"99% of other accounts {behaviour}"
