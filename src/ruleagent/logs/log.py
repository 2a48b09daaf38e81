"""A log with its columns understood: every input row, and why any of them cannot be used."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import InputError, Message, no_such_column, quoted
from ruleagent.core.settings import Settings
from ruleagent.logs.derive import derive_column
from ruleagent.logs.events import Events
from ruleagent.logs.formats.cells import MISSING_SPELLINGS, as_written, only, plain_array
from ruleagent.logs.formats.column_names import is_field_of
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.side_columns import Titles
from ruleagent.logs.side_tables import SideSources, SideTable, read_sides, titles_of
from ruleagent.logs.survey import Hints, Reading, survey
from ruleagent.logs.times import NO_TIME, require_few_unreadable, to_microseconds
from ruleagent.logs.values import Texts, Values, contents

NOT_KEPT, UNREADABLE = "not kept", "unreadable time"


@dataclass(frozen=True, eq=False)
class Log:
    raw: RawTable
    reading: Reading
    # One entry for each input row, usable or not.
    rows: Events
    # Why a row is skipped; empty for a usable row.
    skip_causes: np.ndarray[tuple[int], np.dtype[np.object_]]
    notes: tuple[str, ...]
    # Their columns are among those of `rows`, and never among those of `raw`.
    sides: tuple[SideTable, ...] = ()

    @property
    def titles(self) -> Titles | None:
        return titles_of(self.sides)

    @cached_property
    def usable(self) -> Mask:
        return np.asarray(self.skip_causes == "")

    @property
    def typed(self) -> pa.Table:
        return typed_cells(self.raw, self.reading)

    def unreadable_times(self) -> tuple[int, str]:
        """How many, and the first."""
        rows = np.flatnonzero(~self.usable)
        rows = rows[self.skip_causes[rows] == UNREADABLE]
        return len(rows), _cited(self.raw, str(self.rows.roles.time), rows[0]) if len(rows) else ""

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
        parts = [
            part
            for cause, count in self.skipped_by_cause().items()
            for part in (", ", f"{count:,} {cause} (the first at ", first[cause], ")")
        ]
        return Message(*parts[1:])

    def digest(self) -> str:
        own = {name: values for name, values in self.rows.columns.items() if name not in self.rows.origins}
        return digest(self.usable, *contents(own))

    def events(self) -> Events:
        if not self.usable.any():
            error = nothing_usable(self.raw.name, self.skipped_by_cause(), self.rows.roles.time)
            raise InputError(error.message, *(Message(" ", note) for note in self.notes))
        return self.rows.where(self.usable)


def skip_reasons(raw: RawTable, rows: Ints, causes: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("Skipped: ", causes.cast(pa.string()), " (", raw.places(rows), ")", "")


def nothing_usable(name: str, causes: dict[str, int], time: str | None) -> InputError:
    remedies = {
        "no time": f"The times in {time!r} are all empty. Pass another --time-col, or '' for none.",
        "no user": "Name the user column with --user-col.",
        "no item": "Name the item column with --item-col.",
        NOT_KEPT: "Loosen --keep, or the keep of the rule file.",
    }
    counts = ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
    remedy = remedies.get(max(causes, key=causes.__getitem__), "Check the separator and the header.")
    return InputError(f"No row of {name} is usable: {counts}. {remedy}")


def interpret(
    raw: RawTable,
    settings: Settings,
    hints: Hints | None = None,
    like: Log | None = None,
    sides: SideSources | None = None,
) -> Log:
    """Of a log that is in memory. A held-out file is read `like` the log, and has its side tables."""
    reading, pieces = survey(lambda: iter([raw]), settings, hints or Hints(), like.reading if like else None)
    log = log_of_piece(next(pieces()), reading)
    count, first = log.unreadable_times()
    require_few_unreadable(count, len(log.rows), first)
    tables = like.sides if like else read_sides(sides or {}, reading, log.rows.columns, settings)
    notes = [*reading.notes, *log.notes]
    for table in tables:
        notes += () if like else table.notes
        notes += table.notes_on(table.coverage(log.rows, log.usable), raw.name, must_match=like is None)
    log = with_sides(log, tables)
    columns = log.rows.columns
    for definition in settings.derive:
        name, derived = derive_column(definition, columns, len(log.rows))
        columns[name] = derived
    for name in settings.ignore if like is None else ():
        if not log.rows.ignored([name]):
            raise no_such_column(name, [each for each in columns if not is_field_of(settings.ignore, each)])
    for name in [name for name in columns if is_field_of(settings.ignore, name)]:
        if name not in (*reading.roles.names, *reading.hints.tested, *log.rows.origins):
            del columns[name]
    return replace(log, notes=tuple(notes))


def with_sides(log: Log, tables: tuple[SideTable, ...]) -> Log:
    rows = log.rows
    for table in tables:
        rows = table.added_to(rows)
    return replace(log, rows=rows, sides=tables)


def log_of_piece(raw: RawTable, reading: Reading) -> Log:
    roles, wanted, times = reading.roles, reading.hints.columns, None
    users, items = (Texts.encode(reading.ids(name, raw)) for name in (roles.user, roles.item))
    causes, flawed = np.full(len(raw.cells), "", object), np.asarray(raw.flaws.is_valid())
    causes[items.missing], causes[users.missing] = "no item", "no user"
    causes[flawed] = raw.flaws.drop_null().to_pylist()
    columns: dict[str, Values] = {roles.user: users, roles.item: items}
    notes = (*_doubts_about_ids(raw, roles.user, users), *_doubts_about_ids(raw, roles.item, items))
    for name in (name for name in raw.cells.column_names if name not in (roles.user, roles.item)):
        if wanted is None or name in wanted:
            columns[name] = reading.values(name, raw)
    if time := roles.time:
        usable = ~(flawed | users.missing | items.missing)
        cells, style = only(reading.times(raw), usable), (reading.time_unit, reading.date_orders)
        times, unreadable = to_microseconds(cells, *style, lambda row: _cited(raw, time, row))
        causes[usable & (times == NO_TIME)], causes[unreadable] = "no time", UNREADABLE
    return Log(raw, reading, Events(roles, users, items, times, columns, reading.date_orders), causes, notes)


def typed_cells(raw: RawTable, reading: Reading) -> pa.Table:
    """With the numbers and booleans of a text file parsed. IDs stay text."""
    cells = raw.cells
    for place, name in enumerate(cells.column_names if raw.from_text else ()):
        if name in reading.spellings:
            cells = cells.set_column(place, name, reading.parsed(name, raw))
        elif name in (reading.roles.user, reading.roles.item):
            # Or, read back from Parquet, NA would be somebody.
            kept = pc.or_(reading.ids(name, raw).is_valid(), pc.equal(cells[name], "").fill_null(False))
            cells = cells.set_column(place, name, only(cells[name], np.asarray(kept)))
    return cells


def id_type(log: Log, column: str) -> str:
    """The Arrow type that results give its IDs in."""
    kind = plain_array(log.raw.cells[column][:1]).type
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_floating(kind) else "string"


def _cited(raw: RawTable, name: str, row: int) -> str:
    cell = as_written(plain_array(raw.cells[name][row : row + 1]))[0].as_py()
    return Message(quoted(cell.strip()), f" in column {name!r} (", raw.place(row), ")")


def _doubts_about_ids(raw: RawTable, name: str, ids: Texts) -> Iterator[str]:
    cells, labels = raw.cells[name], ids.labels
    if pa.types.is_floating(cells.type):
        exact_below = 2.0 ** (53 if pa.types.is_float64(cells.type) else 24)
        rounded = pc.any(pc.greater_equal(pc.abs(cells.cast(pa.float64())), exact_below)).as_py()
    else:
        rounded = pc.match_substring_regex(labels, r"^\d[.,]\d+[eE]\+\d+$").true_count
    if rounded:
        yield (
            f"{name} holds IDs that were rounded to floating point before they got here, so different IDs "
            "may have merged. Export them as text or as integers."
        )
    if pc.starts_with(labels, '["').true_count:
        raise InputError(f"{name} holds lists, but only after the log's first rows. Move such a row up.")
    pointed = labels.filter(pc.ends_with(labels, ".0"))
    if len(pointed) and len(
        twins := pointed.filter(pc.is_in(pc.utf8_slice_codeunits(pointed, 0, -2), labels))
    ):
        twin = twins[0].as_py()[:40]
        both = Message(quoted(twin[:-2]), " and ", quoted(twin))
        yield Message(f"{name} holds both ", both, ". IDs are text, so those count as two.")
    if not raw.from_text and len(
        odd := labels.filter(pc.is_in(labels, pa.array(MISSING_SPELLINGS, labels.type)))
    ):
        yield Message(
            f"{name} holds the ID ",
            quoted(odd[0].as_py()),
            ". A text file or an exported query would skip it.",
        )
