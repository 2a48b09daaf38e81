"""A log with its columns understood: every input row, and why any of them cannot be used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import call
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import InputError, Message, no_such_column, private_cell
from ruleagent.core.resources import Workers
from ruleagent.core.settings import Settings
from ruleagent.logs.arithmetic import derive_column
from ruleagent.logs.events import Events
from ruleagent.logs.formats.cells import MISSING_SPELLINGS, cast_to_text, null_unless, plain_array
from ruleagent.logs.formats.column_names import is_field_of
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.inference import Hints, LogFormat, infer_format
from ruleagent.logs.side_tables import SideSources, SideTable, Titles, read_sides
from ruleagent.logs.times import NO_TIME, require_few_unreadable, to_microseconds
from ruleagent.logs.values import Texts, Values, digest_parts

NOT_KEPT, UNREADABLE = "not kept", "unreadable time"


@dataclass(frozen=True, eq=False)
class Log:
    """A log in memory: its raw cells, its typed rows, and why any row is skipped."""

    raw: RawTable
    reading: LogFormat
    # One entry for each input row, usable or not.
    rows: Events
    # Why a row is skipped; missing for a usable row.
    skip_causes: Texts
    notes: tuple[str, ...]
    # Their columns are among those of `rows`, and never among those of `raw`.
    sides: tuple[SideTable, ...] = ()

    @property
    def titles(self) -> Titles | None:
        return next((table.titles for table in self.sides if table.titles), None)

    @cached_property
    def usable(self) -> Mask:
        return self.skip_causes.missing

    @property
    def typed(self) -> pa.Table:
        """The input table, with the numbers and booleans of a text file parsed."""
        return typed_cells(self.raw, self.reading)

    def unreadable_times(self) -> tuple[int, str]:
        """How many rows have a time that cannot be read, and a description of the first such cell."""
        rows = self.skipped_for(UNREADABLE)
        return len(rows), _describe_cell(self.raw, str(self.rows.roles.time), rows[0]) if len(rows) else ""

    def skipping(self, mask: Mask, cause: str) -> "Log":
        """A copy in which the usable rows within `mask` are skipped too, for this cause."""
        return replace(self, skip_causes=_with_cause(self.skip_causes, mask, cause))

    def skipped_for(self, cause: str) -> Ints:
        """The rows that are skipped for this cause."""
        causes = self.skip_causes.labels.to_pylist()
        return np.flatnonzero(self.skip_causes.codes == causes.index(cause) if cause in causes else [])

    def skipped_by_cause(self) -> dict[str, int]:
        counts = self.skip_causes.take(np.flatnonzero(~self.usable)).decode().value_counts()
        return {entry["values"]: entry["counts"] for entry in counts.to_pylist()}

    def first_skipped(self) -> dict[str, str]:
        """For each cause of skipping, where its first row is in the input."""
        return {
            cause: self.raw.location(int(self.skipped_for(cause)[0])) for cause in self.skipped_by_cause()
        }

    def digest(self) -> str:
        """A hash of the log's own columns, and of which rows are usable."""
        own = {name: values for name, values in self.rows.columns.items() if name not in self.rows.origins}
        return digest(self.usable, *digest_parts(own))

    def events(self) -> Events:
        """The usable rows. Raises `InputError` if there are none."""
        if not self.usable.any():
            error = no_usable_rows(self.raw.name, self.skipped_by_cause(), self.rows.roles.time)
            raise InputError(error.message, *(Message(" ", note) for note in self.notes))
        return self.rows.where(self.usable)


def _with_cause(causes: Texts, rows: Mask, cause: str) -> Texts:
    """The causes of skipping, with this one for those of the `rows` that have none yet."""
    if not (rows := rows & causes.missing).any():
        return causes
    merged = Texts.encode(pa.concat_arrays([causes.labels, pa.array([cause], causes.labels.type)]))
    earlier = np.append(merged.codes[:-1], np.int32(-1))[causes.codes]
    return Texts(np.where(rows, merged.codes[-1], earlier), merged.labels)


def notes_on_skipped(name: str, counts: dict[str, int], firsts: dict[str, str]) -> list[str]:
    """A note, if any rows of the named log are skipped: how many for each cause, and where the first is."""
    parts = []
    for cause, count in counts.items():
        parts += [", ", f"{count:,} {cause} (the first at ", firsts[cause], ")"]
    return [Message(f"Skipped rows of {name}: ", *parts[1:], ".")] if counts else []


def skip_reasons(raw: RawTable, rows: Ints, causes: pa.Array) -> pa.Array:
    """The `ra_reason` of each of these skipped rows, such as "Skipped: no user (line 7)"."""
    words = ("Skipped: ", causes.cast(pa.string()), " (", raw.locations(rows), ")")
    return pc.binary_join_element_wise(*words, "")


def no_usable_rows(name: str, causes: dict[str, int], time: str | None) -> InputError:
    """The error for a log with no usable row, with a remedy for the commonest cause."""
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
    reading: LogFormat | None = None,
) -> Log:
    """Turns a raw table into a log: infers roles and types, joins side tables, and adds derived columns.

    A held-out file is read `like` the log, and has its side tables. With `reading`, the table is a part
    of a log whose format is known.
    """
    if reading is None:
        reading, pieces = infer_format(
            lambda: iter([raw]), settings, hints or Hints(), like.reading if like else None
        )
        log = parse_piece(next(pieces()), reading)
        count, first = log.unreadable_times()
        require_few_unreadable(count, len(log.rows), first)
    else:
        log = parse_piece(raw, reading)
    tables = like.sides if like else read_sides(sides or {}, reading, log.rows.columns, settings)
    notes = [*reading.notes, *log.notes]
    for table in tables:
        notes += () if like else table.notes
        notes += table.notes_on(table.coverage(log.rows, log.usable), raw.name, must_match=like is None)
    log = join_side_tables(log, tables)
    columns = log.rows.columns
    for definition in settings.derive:
        name, derived = derive_column(definition, columns, len(log.rows))
        columns[name] = derived
    for name in settings.ignore if like is None else ():
        if not log.rows.ignored([name]):
            raise no_such_column(name, [key for key in columns if not is_field_of(settings.ignore, key)])
    for name in [name for name in columns if is_field_of(settings.ignore, name)]:
        if name not in (*reading.roles.names, *reading.hints.tested, *log.rows.origins):
            del columns[name]
    return replace(log, notes=tuple(notes))


def join_side_tables(log: Log, tables: tuple[SideTable, ...]) -> Log:
    """The log with the columns of these side tables joined to its rows."""
    rows = log.rows
    for table in tables:
        rows = table.join_to(rows)
    return replace(log, rows=rows, sides=tables)


def parse_piece(raw: RawTable, reading: LogFormat) -> Log:
    """Parses a log, or a piece of one, by roles and formats already inferred, and marks the rows to skip."""
    roles, wanted, workers = reading.roles, reading.hints.columns, Workers(reading.settings.thread_count)
    users, items = workers.map(lambda name: reading.parse_ids(name, raw), (roles.user, roles.item))
    causes = Texts(np.full(len(raw.cells), -1, np.int32), pa.array([], pa.large_string()))
    causes = causes if raw.well_formed.all() else Texts.encode(raw.flaws.cast(pa.large_string()))
    causes = _with_cause(_with_cause(causes, users.missing, "no user"), items.missing, "no item")
    columns: dict[str, Values] = {roles.user: users, roles.item: items}
    notes = (*_notes_on_ids(raw, roles.user, users), *_notes_on_ids(raw, roles.item, items))
    names = [name for name in raw.column_names if name not in columns and (wanted is None or name in wanted)]
    jobs: list[Callable[[], Any]] = [partial(_parse_times, raw, reading, causes)]
    jobs += [partial(reading.parse_values, name, raw) for name in names]
    (times, causes), *values = workers.map(call, jobs)
    columns |= zip(names, values, strict=True)
    rows = Events(roles, users, items, times, columns, reading.date_orders)
    # A copy of the table leaves its encoded columns behind.
    return Log(replace(raw), reading, rows, causes, notes)


def _parse_times(raw: RawTable, reading: LogFormat, causes: Texts) -> tuple[Ints | None, Texts]:
    """The time of each row that is not skipped yet, and the causes with those of a bad time added."""
    if not (time := reading.roles.time):
        return None, causes
    cells = null_unless(reading.time_cells(time, raw), causes.missing)
    describe = partial(_describe_cell, raw, time)
    times, unreadable = to_microseconds(cells, reading.time_unit, reading.date_orders, describe)
    return times, _with_cause(_with_cause(causes, unreadable, UNREADABLE), times == NO_TIME, "no time")


def typed_cells(raw: RawTable, reading: LogFormat) -> pa.Table:
    """The table's cells, with the numbers and booleans of a text file parsed. IDs stay text."""
    # A copy, so that the columns which are encoded here do not stay in memory.
    raw = replace(raw)
    cells = raw.cells
    for index, name in enumerate(raw.column_names if raw.from_text else ()):
        if name in reading.spellings:
            cells = cells.set_column(index, name, reading.parse_numbers(name, raw))
        elif name in reading.roles.names[:2] and not (kept := reading.has_id(name, raw)).all():
            # Or, read back from Parquet, NA would be somebody.
            kept = kept | np.asarray(pc.equal(cells[name], "").fill_null(False))
            cells = cells.set_column(index, name, null_unless(cells[name], kept))
    return cells


def id_type(log: Log, column: str) -> str:
    """The name of the Arrow type in which results give this column's IDs: a numeric one, or else string."""
    kind = plain_array(log.raw.cells[column][:1]).type
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_floating(kind) else "string"


def _describe_cell(raw: RawTable, name: str, row: int) -> str:
    """A cell's text, column and place in the input, for a message."""
    cell = cast_to_text(plain_array(raw.cells[name][row : row + 1]))[0].as_py()
    return Message(private_cell(cell.strip()), f" in column {name!r} (", raw.location(row), ")")


def _notes_on_ids(raw: RawTable, name: str, ids: Texts) -> Iterator[str]:
    """Notes on IDs that were rounded, come as both 7 and 7.0, or spell a missing value. Refuses lists."""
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
    twins = pointed.filter(pc.is_in(pc.utf8_slice_codeunits(pointed, 0, -2), labels)) if len(pointed) else []
    if len(twins):
        twin = twins[0].as_py()[:40]
        both = Message(private_cell(twin[:-2]), " and ", private_cell(twin))
        yield Message(f"{name} holds both ", both, ". IDs are text, so those count as two.")
    odd = [] if raw.from_text else labels.filter(pc.is_in(labels, pa.array(MISSING_SPELLINGS, labels.type)))
    if len(odd):
        risk = ". A text file or an exported query would skip it."
        yield Message(f"{name} holds the ID ", private_cell(odd[0].as_py()), risk)
