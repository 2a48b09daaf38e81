"""Any column as times, for a condition that compares it with a date."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.data.events import Events
from ruleagent.data.times import NO_TIME, tally, to_microseconds, unit_of
from ruleagent.data.values import Numbers, Texts

# Text such as 2024-03-01.csv is no time, but sorts as one.
YEAR_AT_START = "^[0-9]{4}.*"


def start_with_a_year(values: Texts) -> Mask:
    """For each label."""
    return np.asarray(pc.match_substring_regex(values.labels, YEAR_AT_START))


def moments(events: Events, name: str) -> Floats:
    """Microseconds since 1970, and NaN for a cell that is no time."""
    values, times = events.columns[name], events.times
    cells = pa.array(values.values, from_pandas=True) if isinstance(values, Numbers) else values.labels
    unit = unit_of(tally(cells)) if isinstance(values, Numbers) else "epoch"
    if unit == "s" and not values.missing.all():
        raise InputError(
            f"{name} holds small numbers, such as {np.nanmedian(cells):g}, which are no dates. "
            "Compare it with a number."
        )
    if name != events.roles.time or times is None:
        orders = events.origins.get(name, events).date_orders
        times, _ = to_microseconds(cells, unit, orders, lambda row: f"'{cells[row]}' in column {name!r}")
        if (
            isinstance(values, Texts)
            and len(cells)
            and not ((times != NO_TIME) | start_with_a_year(values)).any()
        ):
            raise InputError(
                f"{name} holds no dates, but text such as '{cells[0]}'. Compare it with other text."
            )
        times = times if isinstance(values, Numbers) else np.append(times, NO_TIME)[values.codes]
    return np.where(times == NO_TIME, np.nan, times)
