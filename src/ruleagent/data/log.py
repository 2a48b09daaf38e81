"""A log with its columns understood: every input row, and why any of them cannot be used."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ruleagent.arrays import Mask
from ruleagent.data.derive import derive_column
from ruleagent.data.events import Events
from ruleagent.data.roles import Roles, find_roles
from ruleagent.data.table import RawTable
from ruleagent.data.times import NO_TIME, to_microseconds
from ruleagent.data.values import (
    MISSING_SPELLINGS,
    Texts,
    Values,
    as_text,
    infer_type,
    plain_array,
    stray_text,
    to_values,
)
from ruleagent.errors import InputError, no_such_column
from ruleagent.settings import Settings

RESULT_COLUMNS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason"]


@dataclass(frozen=True, eq=False)
class Log:
    raw: RawTable
    # The cells, with the numbers and booleans of a text file parsed. IDs stay text.
    typed: pa.Table
    # One entry for each input row, usable or not.
    rows: Events
    # Why a row is skipped; empty for a usable row.
    skip_causes: np.ndarray[tuple[int], np.dtype[np.object_]]
    notes: tuple[str, ...]

    @property
    def usable(self) -> Mask:
        return np.asarray(self.skip_causes == "")

    def skipping(self, mask: Mask, cause: str) -> "Log":
        causes = self.skip_causes.copy()
        causes[mask & self.usable] = cause
        return replace(self, skip_causes=causes)

    def skipped_by_cause(self) -> dict[str, int]:
        """Counts by cause, without the line numbers that some causes end with."""
        return dict(Counter(cause.partition(" (")[0] for cause in self.skip_causes[~self.usable]))

    def events(self) -> Events:
        if not self.usable.any():
            causes = ", ".join(f"{count:,} {cause}" for cause, count in self.skipped_by_cause().items())
            raise InputError(f"No row of {self.raw.name} is usable ({causes}). Check --keep and the columns.")
        return self.rows.where(self.usable)


def interpret(raw: RawTable, settings: Settings, like: Roles | None = None) -> Log:
    """Find the roles and type the columns. A held-out file takes its roles from the log, in `like`."""
    notes = list(raw.notes)
    if stale := [name for name in RESULT_COLUMNS if name in raw.cells.column_names]:
        raw = replace(raw, cells=raw.cells.drop_columns(stale))
        notes.append(f"Set aside {', '.join(stale)}: results of an earlier run are replaced, not read.")
    cells = raw.cells
    if like is None:
        given = {"user": settings.user_col, "item": settings.item_col, "time": settings.time_col}
        roles, guesses = find_roles(raw, given, settings.ignore)
        notes += guesses
    else:
        roles = like if like.time in cells.column_names else replace(like, time=None)
        if absent := [name for name in roles.names if name not in cells.column_names]:
            raise InputError(f"There is no column {absent[0]!r} in {raw.name}. Give it the log's columns.")

    well_formed = np.ones(cells.num_rows, bool)
    well_formed[list(raw.malformed)] = False
    # Text in a frame is deliberate; in a file, "NA" is how tools write a missing ID.
    no_id = MISSING_SPELLINGS if raw.from_text else ("",)
    ids = {name: Texts.encode(as_text(plain_array(cells[name]), no_id)) for name in (roles.user, roles.item)}
    columns: dict[str, Values] = dict(ids)
    typed, times = cells, None
    for index, name in enumerate(cells.column_names):
        if name in ids:
            continue
        array = plain_array(cells[name])
        if raw.malformed:
            # Cells of a malformed row may be in the wrong column, so they have no say in its type.
            array = array.take(pa.array(np.arange(len(array)), mask=~well_formed))
        parsed = infer_type(array, raw.decimal_comma)
        columns[name] = to_values(parsed)
        if raw.from_text and parsed is not array:
            typed = typed.set_column(index, name, parsed)
        if name == roles.time:
            times = to_microseconds(parsed, name)
        elif name not in settings.ignore and (stray := stray_text(columns[name])):
            notes.append(
                f"{name} is read as text, so rules cannot set thresholds on it: among its numbers are a few "
                f"cells such as {stray[:40]!r}. If it holds amounts, empty those cells."
            )
    for definition in settings.derive:
        name, values = derive_column(definition, columns, cells.num_rows)
        columns[name] = values
    for name in settings.ignore if like is None else ():
        if name not in columns:
            raise no_such_column(name, columns)

    causes = np.full(cells.num_rows, "", object)
    causes[list(raw.malformed)] = list(raw.malformed.values())
    rows = Events(roles, ids[roles.user], ids[roles.item], times, columns)
    log = Log(raw, typed, rows, causes, tuple(notes))
    log = log.skipping(rows.users.missing, "no user").skipping(rows.items.missing, "no item")
    return log if times is None else log.skipping(times == NO_TIME, "no time")
