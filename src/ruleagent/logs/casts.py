"""A column as the type that a comparison needs. A cell that is not of that type becomes missing.

`scoring/sql/cells.py` makes the same casts in a query.
"""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import Message, private_cell
from ruleagent.logs.events import Events
from ruleagent.logs.formats.cells import NUMBER_PATTERN, as_text
from ruleagent.logs.formats.column_names import match_case
from ruleagent.logs.numbers import parse_cells
from ruleagent.logs.times import NO_TIME, count_time_forms, infer_time_unit, to_microseconds
from ruleagent.logs.values import Numbers, Texts, Values, to_values

# cell:    whatever it is, to tell whether it is filled.
# number:  an amount. Booleans are 0 and 1, and durations are seconds.
# numeral: the same, but for a `CODE` or a flag, which equals no number.
# flag:    a word of `FLAGS`, as 0 or 1.
# text:    as it is written. A list is JSON.
# time:    microseconds since 1970. A column of small numbers holds counts, and no times.
Cast = Literal["cell", "number", "numeral", "flag", "text", "time"]
# Beside true and false, and in any case.
FLAGS = {"t": 1, "y": 1, "yes": 1, "f": 0, "n": 0, "no": 0}
# Digits that are an identifier rather than an amount, such as 007 or 12e3.
CODE = "^([+-]?0[0-9]+|[0-9]+[eE][0-9]+)$"


def cast(events: Events, name: str, to: Cast) -> Values:
    """A column of the log as numbers, flags, text or times, with missing for any cell that is not one."""
    name = match_case(name, events.columns)
    values = events.columns[name]
    if to == "time":
        return _as_times(events, name)
    if to == "text" and isinstance(values, Numbers):
        found = pa.array(values.values, from_pandas=True).dictionary_encode()
        distinct = found.dictionary.cast(pa.bool_()) if values.boolean else found.dictionary
        labels = Texts.encode(as_text(distinct))
        return Texts(np.append(labels.codes, -1)[np.asarray(found.indices.fill_null(-1))], labels.labels)
    return values if to in ("cell", "text") else as_numbers(values, to)


def as_numbers(values: Values, to: Cast = "number") -> Numbers:
    """Parses a text column as numbers, booleans, durations or flags. Any other cell becomes NaN."""
    if isinstance(values, Numbers):
        return Numbers(np.full(len(values.values), np.nan)) if to == "flag" else values
    labels = values.labels
    flags = pa.array(FLAGS.values()).take(pc.index_in(pc.utf8_lower(labels), pa.array(FLAGS)))
    readings = [] if to == "numeral" else [flags]
    if to != "flag":
        readings += [parse_cells(labels, values.spelling)] if values.spelling else []
        plain = pc.match_substring_regex(labels, NUMBER_PATTERN)
        plain = pc.and_not(plain, pc.match_substring_regex(labels, CODE)) if to == "numeral" else plain
        readings.append(pc.if_else(plain, labels, None))
        readings += [parse_cells(labels, spelling) for spelling in ("boolean", "duration")]
    numbers = to_values(pc.coalesce(*(reading.cast(pa.float64()) for reading in readings)))
    assert isinstance(numbers, Numbers)
    # The extra entry is the one that a missing value's code of -1 picks.
    return Numbers(np.append(numbers.values, np.nan)[values.codes])


def _as_times(events: Events, name: str) -> Numbers:
    """A column as microseconds since 1970, NaN where a cell is no time."""
    values, times = events.columns[name], events.times
    cells = pa.array(values.values, from_pandas=True) if isinstance(values, Numbers) else values.labels
    if (unit := infer_time_unit(forms := count_time_forms(cells))) == "s" and not forms["written"]:
        return Numbers(np.full(len(events), np.nan))
    if name != events.roles.time or times is None:
        orders = events.origins.get(name, events).date_orders
        times, _ = to_microseconds(
            cells,
            unit,
            orders,
            lambda row: Message(private_cell(str(cells[row]), name), f" in column {name!r}"),
        )
        times = times if isinstance(values, Numbers) else np.append(times, NO_TIME)[values.codes]
    counts = unit == "s" and ~as_numbers(values).missing
    return Numbers(np.where((times == NO_TIME) | counts, np.nan, times))
