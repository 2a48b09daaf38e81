"""A log with its columns understood: every input row, and why any of them cannot be used."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.settings import DateOrder, Decimal, Settings
from ruleagent.data.columns import ColumnParser, only, read_ids
from ruleagent.data.dates import SPELLED_OUT
from ruleagent.data.derive import derive_column
from ruleagent.data.events import Events
from ruleagent.data.roles import Roles, find_roles
from ruleagent.data.times import NO_TIME, doubt_about_numbers, to_microseconds
from ruleagent.data.values import Numbers, Texts, Values, stray_text, to_values
from ruleagent.io.cells import is_text
from ruleagent.io.table import RawTable

RESULT_COLUMNS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason"]
NOT_KEPT = "not kept"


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
    # How its numbers and dates were found to be written, which a held-out file then follows.
    decimal: Decimal | None
    date_order: DateOrder | None

    @property
    def usable(self) -> Mask:
        return np.asarray(self.skip_causes == "")

    def skipping(self, mask: Mask, cause: str) -> "Log":
        causes = self.skip_causes.copy()
        causes[mask & self.usable] = cause
        return replace(self, skip_causes=causes)

    def skipped_by_cause(self) -> dict[str, int]:
        return dict(Counter(self.skip_causes[~self.usable]))

    def first_skipped(self) -> dict[str, str]:
        """For each cause, where its first row is."""
        return {
            cause: self.raw.place(int((self.skip_causes == cause).argmax()))
            for cause in self.skipped_by_cause()
        }

    def describe_skipped(self) -> str:
        first = self.first_skipped()
        return ", ".join(
            f"{count:,} {cause} (the first at {first[cause]})"
            for cause, count in self.skipped_by_cause().items()
        )

    def digest(self) -> str:
        parts: list[object] = [self.usable]
        for name, column in self.rows.columns.items():
            parts += [
                name,
                *(
                    (column.codes, column.labels.to_pylist())
                    if isinstance(column, Texts)
                    else (column.values,)
                ),
            ]
        return digest(*parts)

    def events(self) -> Events:
        if not self.usable.any():
            raise InputError(
                f"No row of {self.raw.name} is usable: {self.describe_skipped()}. "
                "Check --keep and the columns."
            )
        return self.rows.where(self.usable)


def skip_reasons(raw: RawTable, rows: Ints, causes: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("Skipped: ", causes.cast(pa.string()), " (", raw.places(rows), ")", "")


def interpret(raw: RawTable, settings: Settings, like: Log | None = None, time_is_column: bool = True) -> Log:
    """Find the roles and type the columns. A held-out file is read `like` the log.

    Unless `time_is_column`, no condition can test the time column, which spares turning dates into text.
    """
    notes = list(raw.notes)
    if stale := [name for name in RESULT_COLUMNS if name in raw.cells.column_names]:
        raw = replace(raw, cells=raw.cells.drop_columns(stale))
        notes.append(f"Set aside {', '.join(stale)}: results of an earlier run are replaced, not read.")
    roles, guesses = find_roles(raw, settings) if like is None else (_roles_like(raw, like.rows.roles), [])
    notes += guesses
    users, items = (read_ids(raw, name, notes) for name in (roles.user, roles.item))
    causes = np.full(raw.cells.num_rows, "", object)
    causes[items.missing], causes[users.missing] = "no item", "no user"
    causes[list(raw.malformed)] = list(raw.malformed.values())
    well_formed, usable = np.ones(len(causes), bool), np.asarray(causes == "")
    well_formed[list(raw.malformed)] = False

    columns: dict[str, Values] = {roles.user: users, roles.item: items}
    others = [name for name in raw.cells.column_names if name not in columns]
    parser = ColumnParser(
        raw, others, well_formed, usable, settings.decimal or (like.decimal if like else None)
    )
    typed, times, order = raw.cells, None, settings.date_order or (like.date_order if like else None)
    for name, ids in columns.items():
        if raw.from_text and ids.missing.any():
            # Or, read back from Parquet, NA would be somebody.
            typed = typed.set_column(
                typed.column_names.index(name),
                name,
                only(typed[name], ~ids.missing | np.asarray(pc.equal(typed[name], ""))),
            )
    for name in others:
        remarks: list[str] = []
        parsed = parser.parse(name, remarks)
        if time_is_column or name != roles.time:
            columns[name] = to_values(parsed)
        values = columns.get(name)
        if raw.from_text and not is_text(parsed.type):
            typed = typed.set_column(typed.column_names.index(name), name, parsed)
        if name == roles.time:
            times, found = to_microseconds(only(parsed, usable), name, order, raw.place)
            causes[usable & (times == NO_TIME)] = "no time"
            if isinstance(values, Numbers) and (doubt := doubt_about_numbers(values.values, name)):
                remarks.append(doubt)
            if found and not order:
                order = found
                remarks.append(
                    f"Read the dates in {name} as {SPELLED_OUT[found]}. If not, pass --date-order."
                )
        elif stray := stray_text(columns[name]):
            remarks.append(
                f"{name} is read as text, so rules cannot set thresholds on it: among its numbers are a few "
                f"cells such as {stray[0][:40]!r} ({raw.place(stray[1])}). If it holds amounts, empty those."
            )
        notes += remarks if name not in settings.ignore else []
    for definition in settings.derive:
        name, derived = derive_column(definition, columns, len(causes))
        columns[name] = derived
    for name in settings.ignore if like is None else ():
        if name not in columns:
            raise no_such_column(name, columns)
    rows = Events(roles, users, items, times, columns, order)
    return Log(raw, typed, rows, causes, tuple(notes), parser.decimal, order)


def _roles_like(raw: RawTable, known: Roles) -> Roles:
    names = raw.cells.column_names
    roles = known if known.time in names else replace(known, time=None)
    if absent := [name for name in roles.names if name not in names]:
        raise InputError(f"There is no column {absent[0]!r} in {raw.name}. Give it the log's columns.")
    return roles
