"""Where a log ends: at its last event, unless a few stray times lie far beyond the rest.

Events are stray if they are among the last twentieth, and follow a silence that is longer than a week, and
than the time since seven tenths of the events were over. After a silence of five years, three tenths may be.
"""

import numpy as np

from ruleagent.core.arrays import Ints
from ruleagent.data.times import as_iso

DAY = 86_400_000_000
LEAST_SILENCE, YEARS_OF_SILENCE = 7 * DAY, 5 * 365 * DAY
# In percent of the events.
LATE, LAST = 70, 95


def end_of(times: Ints) -> int:
    """`SignalQuery` finds the same in SQL."""
    ordered = np.sort(times)
    days = ordered // DAY
    lasts = np.flatnonzero(np.diff(days, append=days[-1] + 1))
    late = lasts[100 * (lasts + 1) >= LATE * len(times)]
    silences = np.append(ordered[late[:-1] + 1] - ordered[late[:-1]], np.inf)
    long = silences > np.maximum(ordered[late] - ordered[late[0]], LEAST_SILENCE)
    few = (100 * (late + 1) >= LAST * len(times)) | (silences > YEARS_OF_SILENCE)
    return int(ordered[late[long & few][0]])


def notes_on_strays(count: int, end: int, last: int) -> list[str]:
    note = (
        f"{count:,} row(s) lie far beyond the rest, up to {as_iso(last)}. Ages count from {as_iso(end)}, "
        "and those rows have the age 0."
    )
    return [note] if count else []
