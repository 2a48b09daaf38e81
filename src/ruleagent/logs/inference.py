"""Infers how a log is read: its roles, number formats, date order and time unit.

One pass over the whole log settles them, and after that no piece of it decides anything. A log in memory is
one piece, so it goes the same way.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain, islice
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError
from ruleagent.core.resources import Workers
from ruleagent.core.settings import DateOrder, Decimal, Settings, Side, SideColumns
from ruleagent.logs.formats.cells import (
    MISSING_OR_INVALID,
    MISSING_SPELLINGS,
    Encoded,
    as_text,
    is_text,
    null_unless,
    plain_array,
)
from ruleagent.logs.formats.column_names import is_ignored, match_case
from ruleagent.logs.formats.records import find_leaves, plan_unnesting, unnest
from ruleagent.logs.formats.table import RawTable, Reader, concat_pieces, unify
from ruleagent.logs.numbers import GLANCE, NumberFit, infer_decimal_mark, parse_cells
from ruleagent.logs.roles import Roles, find_roles
from ruleagent.logs.times import (
    MIDNIGHT,
    ORDER_NAMES,
    Orders,
    count_ambiguous_dates,
    count_time_forms,
    infer_time_unit,
    likely_orders,
)
from ruleagent.logs.values import LazyTexts, Texts, Values, to_values

RESULT_COLUMNS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason", "ra_issue"]
# Roles are judged by so many rows, so that finding them costs no more in a large log.
HEAD_ROWS = 50_000
_Parsed = TypeVar("_Parsed", bound=Values)
_NOTES_ON_UNITS = {
    "epoch": "As epoch times, most numbers in {} are before 1980 or after 2040. Check that they are such.",
    "s": "Read the small numbers in {} as seconds. If they count another unit, pass --time-unit.",
    "days": "Read the numbers in {} as a spreadsheet's dates. If they are not, pass --time-unit.",
}


@dataclass(frozen=True)
class Hints:
    """What a set of rules tells the reader of a log: which columns it uses, and how it compares them."""

    # From the settings and the log's column names, to the settings that a rule file completes.
    filling: Callable[[Settings, Collection[str]], Settings] | None = None
    # For each column, the texts that conditions name. Such a cell is not missing, though it reads NA.
    named: Mapping[str, Collection[str]] = field(default_factory=dict)
    # The only columns to parse, unless all are; and whether a text file's others need a type all the same.
    columns: Collection[str] | None = None
    typed: bool = False
    # The columns that conditions and formulas read, and the side tables that a rule file remembers.
    tested: Collection[str] = ()
    sides: Mapping[Side, SideColumns] = field(default_factory=dict)
    # The columns whose digits are compared as text, so that 1.10 is not 1.1.
    textual: Collection[str] = ()
    # Those under `contains`. Such a list is searched whole.
    searched: Collection[str] = ()

    def match_case(self, names: Collection[str]) -> "Hints":
        """The same hints, with each column in the letter case that it has among `names`."""
        return replace(
            self,
            named={match_case(name, names): texts for name, texts in self.named.items()},
            columns=None if self.columns is None else [match_case(name, names) for name in self.columns],
            tested=[match_case(name, names) for name in self.tested],
            textual=[match_case(name, names) for name in self.textual],
        )


@dataclass(frozen=True, eq=False)
class LogFormat:
    """The roles and formats that were inferred for a log. It parses the columns of any piece by them."""

    settings: Settings
    hints: Hints
    roles: Roles
    # The log, without its rows.
    blank: RawTable
    # For the columns of text that are numbers or booleans, how they are spelled.
    spellings: dict[str, str] = field(default_factory=dict)
    decimal: Decimal | None = None
    date_orders: Orders = ()
    time_unit: str = "epoch"
    notes: tuple[str, ...] = ()
    # The users and the items of its first rows, by role.
    first_ids: Mapping[str, pa.Array] = field(default_factory=dict)
    # The columns that have a dot in their own name, and are no fields of a record.
    dotted: tuple[str, ...] = ()

    @property
    def date_order(self) -> DateOrder | None:
        """The order of day, month and year, if only one is possible."""
        return self.date_orders[0] if len(self.date_orders) == 1 else None

    def parse_ids(self, name: str, raw: RawTable) -> Texts:
        """A user or item column as trimmed text."""
        cells = Encoded.of(raw.cells[name], always=True)
        return _by_row(cells, Texts.encode(as_text(cells.values, self._missing_ids(name, raw))))

    def has_id(self, name: str, raw: RawTable) -> Mask:
        """The rows in which a user or item column is not missing."""
        column, missing = raw.cells[name], self._missing_ids(name, raw)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return ~np.asarray(column.is_null(nan_is_null=True))
        parts = [as_text(plain_array(chunk), missing).is_valid() for chunk in column.chunks]
        return np.asarray(pa.chunked_array(parts, pa.bool_()).combine_chunks())

    def _missing_ids(self, name: str, raw: RawTable) -> tuple[str, ...]:
        # An ID in a frame is deliberate; in a file, "NA" is how tools write a missing one.
        deliberate, named = not raw.from_text, self.hints.named.get(name, ())
        return spellings_of_missing(is_id=True, deliberate=deliberate, named=named)

    def parse_numbers(self, name: str, raw: RawTable) -> pa.Array:
        """A column as numbers or booleans if it spells those, or else as it is. Null in malformed rows."""
        if name not in self.spellings:
            return null_unless(raw.column(name), raw.well_formed)
        cells = raw.encoded(name).null_unless(raw.well_formed)
        return cells.by_row(parse_cells(cells.values, self.spellings[name]))

    def parse_values(self, name: str, raw: RawTable) -> Values:
        """A column other than an ID as the numbers or texts that rules test."""
        missing = spellings_of_missing(is_id=False, deliberate=False, named=self.hints.named.get(name, ()))
        kind, spelling = raw.cells[name].type, self.spellings.get(name)
        if name in self.hints.textual and not pa.types.is_duration(kind):
            cells = raw.encoded(name).null_unless(raw.well_formed)
            return replace(_by_row(cells, Texts.encode(as_text(cells.values, missing))), spelling=spelling)
        if pa.types.is_timestamp(kind) or (name == self.roles.time and is_text(kind) and not spelling):
            return LazyTexts(partial(_dates_as_texts, raw.cells[name], raw.well_formed, missing))
        if pa.types.is_integer(kind) or pa.types.is_float64(kind):
            return to_values(null_unless(raw.cells[name], raw.well_formed), missing)
        cells = raw.encoded(name).null_unless(raw.well_formed)
        parsed = parse_cells(cells.values, spelling) if spelling else cells.values
        return _by_row(cells, to_values(parsed, missing))

    def time_cells(self, time: str, raw: RawTable) -> pa.Array:
        """The cells of the time column, joined with the time of day if another column holds that."""
        if self.roles.clock is None:
            return self.parse_numbers(time, raw)
        dates = pc.replace_substring_regex(as_text(raw.column(time)), MIDNIGHT, "")
        clocks = as_text(raw.column(self.roles.clock)).fill_null("")
        return pc.binary_join_element_wise(dates, clocks, pa.scalar(" ", dates.type))


def _by_row(cells: Encoded, values: _Parsed) -> _Parsed:
    """From the parsed values of an encoded column, to a value for each row."""
    return values if cells.codes is None else cast(_Parsed, values.take(cells.codes))


def _dates_as_texts(column: pa.ChunkedArray, rows: Mask, missing: tuple[str, ...]) -> Texts:
    cells = Encoded.of(column).null_unless(rows)
    return _by_row(cells, Texts.encode(as_text(cells.values, missing)))


def spellings_of_missing(is_id: bool, deliberate: bool, named: Collection[str]) -> tuple[str, ...]:
    """The texts that count as missing in a column: only "" if `deliberate`, and none that a rule names."""
    usual = ("",) if deliberate else MISSING_SPELLINGS if is_id else MISSING_OR_INVALID
    return tuple(text for text in usual if text == "" or text not in named)


def infer_format(
    read: Reader, settings: Settings, hints: Hints, like: LogFormat | None = None
) -> tuple[LogFormat, Reader]:
    """Scans a log to infer its roles and formats. A held-out file is read `like` the log.

    Also gives a reader of its pieces, unnested and all with the same columns.
    """
    rest, first = read(), list[RawTable]()
    while sum(len(piece.cells) for piece in first) <= HEAD_ROWS and (piece := next(rest, None)):
        first.append(piece)
    head = concat_pieces(first)
    head = _drop_old_results(replace(head, cells=head.cells[:HEAD_ROWS], origins=head.origins[:HEAD_ROWS]))
    leaves = find_leaves(head)
    hints = hints.match_case(leaves)
    if like is None:
        settings = hints.filling(settings, leaves) if hints.filling else settings
        roles, notes = find_roles(head, leaves, settings, len(head.cells) < HEAD_ROWS)
    else:
        settings = like.settings.model_copy(update={"decimal": like.decimal, "date_order": like.date_order})
        roles = like.roles if like.roles.time in leaves else replace(like.roles, time=None, clock=None)
        notes = []
        if absent := [name for name in roles.names if name not in leaves]:
            raise InputError(f"There is no column {absent[0]!r} in {head.name}. Give it the log's columns.")
    item = leaves[roles.item]
    fields = [name for name in hints.tested if name in leaves and leaves[name].aligns_with(item)]
    nesting = plan_unnesting(head, [leaves[name].path for name in (*roles.names, *fields)])
    notes += [f"Each element of the lists in {name} is a row." for name in item.lists[-1:]]
    first += islice(rest, 1)
    # A log of one piece is kept, and not read again.
    kept = [unnest(_drop_old_results(first[0]), nesting)] if len(first) == 1 else None
    ids = {"user": leaves[roles.user].values, "item": item.values}
    blank = head.take(np.arange(0))
    start = LogFormat(settings, hints, roles, blank, notes=tuple(notes), first_ids=ids, dotted=head.dotted)

    def unnested(pieces: Iterator[RawTable]) -> Iterable[RawTable]:
        return kept or (unnest(_drop_old_results(piece), nesting) for piece in pieces)

    wanted = None if hints.typed and head.from_text else hints.columns
    scan = ColumnScan(start, unnested(chain(first, rest)), wanted)
    for role, name in roles.by_role().items():
        if name and name not in scan.schema.names:
            raise InputError(
                f"{name!r} cannot be the {role}: it is a record, and is split into its fields, as a role or "
                f"a rule names one of them. Name a field or another column with --{role}-col."
            )
    # The other columns may tell what 1,234 means.
    ambiguous = any(len(fit.decimal_marks) == 2 for fit in scan.fits.values())
    if ambiguous and wanted is not None and not settings.decimal:
        scan = ColumnScan(start, unnested(read()), None)
    return scan.conclude(), lambda: (_conform_to_schema(piece, scan.schema) for piece in unnested(read()))


class ColumnScan:
    """Goes through a table's pieces, and gathers evidence on how its numbers and dates are written."""

    def __init__(self, start: LogFormat, pieces: Iterable[RawTable], wanted: Collection[str] | None) -> None:
        self._start, self._notes, schemas = start, dict[str, None](), dict[pa.Schema, None]()
        self.fits: dict[str, NumberFit] = defaultdict(NumberFit)
        self._days: dict[str, Counter[str]] = defaultdict(Counter)
        self._forms: Counter[str] = Counter()
        for piece in pieces:
            self._notes |= dict.fromkeys(piece.notes)
            self._frame, schemas[piece.cells.schema] = piece.frame, None
            self._scan_piece(piece, wanted)
        self.schema: pa.Schema = unify(pa.unify_schemas, list(schemas))

    def _scan_piece(self, piece: RawTable, wanted: Collection[str] | None) -> None:
        """Gathers evidence from a piece's text and time columns. Skipped rows, as of totals, have no say."""
        roles, workers = self._start.roles, Workers(self._start.settings.thread_count)
        names = [
            name
            for name in piece.column_names
            if name not in (roles.user, roles.item) and (wanted is None or name in (*wanted, roles.time))
            if _needs_scan(plain_array(piece.cells[name][:0]).type, name == roles.time)
        ]
        if not names:
            return
        ids = [name for name in roles.names[:2] if name in piece.column_names]
        has_ids = workers.map(lambda name: self._start.has_id(name, piece), ids)
        usable = reduce(np.logical_and, has_ids, piece.well_formed) & (len(ids) == 2)
        found = workers.map(lambda name: self._scan_column(name, piece, usable), names)
        for name, (fit, days, forms) in zip(names, found, strict=True):
            if fit is not None:
                self.fits[name] += fit
            if days:
                self._days[name] += days
            self._forms += forms

    def _scan_column(
        self, name: str, piece: RawTable, usable: Mask
    ) -> tuple[NumberFit | None, Counter[str], Counter[str]]:
        """Counts the number formats, ambiguous dates and forms of time that a column's cells show."""
        is_time, fit, days = name == self._start.roles.time, None, Counter[str]()
        cells = piece.encoded(name).null_unless(usable)
        values = cells.values
        if is_text(values.type):
            fit = NumberFit.of(cells, name, piece.location)
            first = values[:GLANCE] if cells.codes is None else values.take(cells.codes[:GLANCE])
            if fit.words and (is_time or count_ambiguous_dates(first)):
                days = count_ambiguous_dates(cells.by_row(as_text(values)))
            if is_time and (spelling := fit.spelling("point")):
                values = parse_cells(values, spelling)
        return fit, days, count_time_forms(cells.by_row(values)) if is_time else Counter()

    def conclude(self) -> LogFormat:
        """Decides the decimal mark, date order, time unit and number formats, with notes on any doubts."""
        start, settings, time = self._start, self._start.settings, self._start.roles.time or ""
        decimal = settings.decimal or infer_decimal_mark(self.fits.values(), start.blank.semicolons)
        days = self._days[time] or sum(self._days.values(), Counter[str]())
        orders = (settings.date_order,) if settings.date_order else likely_orders(days)
        unit = settings.time_unit or infer_time_unit(self._forms)
        notes, spellings = [*self._notes, *start.notes], {}
        for name, fit in self.fits.items():
            ignored, spelling = is_ignored(name, settings.ignore), fit.spelling(decimal)
            if not ignored and not (name == time and fit.word):
                notes += filter(None, [fit.note(name, decimal, given=bool(settings.decimal))])
            unread = start.hints.columns is not None and name not in (*start.hints.columns, time)
            unread |= ignored and name not in start.hints.tested
            # Such a column comes back as it was written.
            verbatim = name == start.roles.clock or (unread and (fit.padded or spelling == "duration"))
            if spelling and not verbatim:
                spellings[name] = spelling
        if self._days[time] and len(orders) == 1 and not settings.date_order:
            notes.append(f"Read the dates in {time} as {ORDER_NAMES[orders[0]]}. If not, pass --date-order.")
        doubtful = 2 * self._forms["unlikely" if unit == "epoch" else "numbers"] > self._forms["numbers"]
        if unit in _NOTES_ON_UNITS and doubtful and not settings.time_unit:
            notes.append(_NOTES_ON_UNITS[unit].format(time))
        blank = replace(start.blank, cells=pa.Table.from_batches([], self.schema), frame=self._frame)
        formats: dict[str, Any] = {"decimal": decimal, "date_orders": orders, "time_unit": unit}
        return replace(start, blank=blank, spellings=spellings, notes=tuple(notes), **formats)


def _needs_scan(kind: pa.DataType, is_time: bool) -> bool:
    """Whether a column's type leaves open what its cells mean."""
    return is_text(kind) or (is_time and not pa.types.is_temporal(kind))


def _drop_old_results(raw: RawTable) -> RawTable:
    """Removes the `ra_` columns that an earlier run added to the log, with a note."""
    if not (stale := [name for name in RESULT_COLUMNS if name in raw.column_names]):
        return raw
    note = f"Set aside {', '.join(stale)}: results of an earlier run are replaced, not read."
    return replace(raw, cells=raw.cells.drop_columns(stale), notes=(*raw.notes, note))


def _conform_to_schema(raw: RawTable, schema: pa.Schema) -> RawTable:
    if raw.cells.schema == schema:
        return raw
    cells = pa.concat_tables([pa.Table.from_batches([], schema), raw.cells], promote_options="permissive")
    return replace(raw, cells=cells)
