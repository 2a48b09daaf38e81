"""Any column as times, for a condition that compares it with a date."""

import re

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats
from ruleagent.core.errors import InputError
from ruleagent.data.dates import depends_on_order, microseconds_of
from ruleagent.data.events import Events
from ruleagent.data.times import NO_TIME, are_no_dates, to_microseconds
from ruleagent.data.values import Numbers

# Among text, the digits that are an epoch time or a date such as 20240131.
TIME_IN_DIGITS = "[0-9]{8,19}([.][0-9]+)?"


def moments(events: Events, name: str) -> Floats:
    """Microseconds since 1970, and NaN for a cell that is no time."""
    values = events.columns[name]
    if isinstance(values, Numbers) and are_no_dates(values.values):
        raise InputError(
            f"{name} holds small numbers, such as {np.nanmedian(values.values):g}, which are no dates. "
            "Compare it with a number."
        )
    if name == events.roles.time and events.times is not None:
        return np.where(events.times == NO_TIME, np.nan, events.times)
    if isinstance(values, Numbers):
        cells = pa.array(values.values, from_pandas=True)
    else:
        labels = [text if _may_be_time(text) else None for text in values.labels.to_pylist()]
        cells = pa.array(labels, pa.large_string()).take(pa.array(values.codes, mask=values.missing))
    times, _ = to_microseconds(cells, name, events.date_order, lambda _: "compared with a date")
    return np.where(times == NO_TIME, np.nan, times)


def _may_be_time(text: str) -> bool:
    return (
        bool(re.fullmatch(TIME_IN_DIGITS, text))
        or depends_on_order(text)
        or microseconds_of(text, "ymd") is not None
    )
