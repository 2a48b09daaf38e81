"""One pass over a whole log settles how it is read. After that no piece of it decides anything.

A log in memory is one piece, so it goes the same way.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError
from ruleagent.core.settings import DateOrder, Decimal, Settings, Side, SideColumns
from ruleagent.logs.dates import MIDNIGHT, SPELLED_OUT, Orders, doubtful_days, likely_orders
from ruleagent.logs.formats.cells import MISSING_SPELLINGS, NOT_VALUES, as_text, is_text, only, plain_array
from ruleagent.logs.formats.column_names import as_spelled, covered_by
from ruleagent.logs.formats.nested import Nesting, leaves_of, nesting_for, unnested
from ruleagent.logs.formats.table import RawTable, Reader, joined, of_parts
from ruleagent.logs.numbers import Fit, parse_cells, style_of_file
from ruleagent.logs.roles import Roles, find_roles
from ruleagent.logs.times import tally, unit_of
from ruleagent.logs.values import Texts, Values, to_values

RESULT_COLUMNS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason"]
# Roles are judged by so many rows.
HEAD_ROWS = 50_000
_GLANCE = 1000
_DOUBTS_OF_UNIT = {
    "epoch": "As epoch times, most numbers in {} are before 1980 or after 2040. Check that they are such.",
    "s": "Read the small numbers in {} as seconds. If they count another unit, pass --time-unit.",
    "days": "Read the numbers in {} as a spreadsheet's dates. If they are not, pass --time-unit.",
}


@dataclass(frozen=True)
class Hints:
    """What rules bring to the reading of a log."""

    # From the settings and the log's column names, to the settings that a rule file completes.
    filling: Callable[[Settings, Collection[str]], Settings] | None = None
    # For each column, the texts that conditions name. Such a cell is not missing, though it reads NA.
    named: Mapping[str, Collection[str]] = field(default_factory=dict)
    # If only some columns are tested; and whether a text file's others need a type all the same.
    columns: Collection[str] | None = None
    typed: bool = False
    # The columns that conditions and formulas read, and the side tables that a rule file remembers.
    tested: Collection[str] = ()
    sides: Mapping[Side, SideColumns] = field(default_factory=dict)
    # The columns whose digits are compared as text, so that 1.10 is not 1.1.
    textual: Collection[str] = ()
    # Those under `contains`. Such a list is searched whole.
    searched: Collection[str] = ()

    def spelled_as(self, names: Collection[str]) -> "Hints":
        def spelled(columns: Collection[str]) -> list[str]:
            return [as_spelled(name, names) for name in columns]

        return replace(
            self,
            named=dict(zip(spelled(self.named), self.named.values(), strict=True)),
            columns=None if self.columns is None else spelled(self.columns),
            tested=spelled(self.tested),
            textual=spelled(self.textual),
        )


@dataclass(frozen=True, eq=False)
class Reading:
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
    # Some of its users and items, by role.
    first_ids: Mapping[str, pa.Array] = field(default_factory=dict)
    # The columns that have a dot in their own name, and are no fields of a record.
    dotted: tuple[str, ...] = ()

    @property
    def date_order(self) -> DateOrder | None:
        return self.date_orders[0] if len(self.date_orders) == 1 else None

    def missing(self, name: str, raw: RawTable) -> tuple[str, ...]:
        # An ID in a frame is deliberate; in a file, "NA" is how tools write a missing one.
        is_id = name in (self.roles.user, self.roles.item)
        return spellings_of_missing(is_id, is_id and not raw.from_text, self.hints.named.get(name, ()))

    def ids(self, name: str, raw: RawTable) -> pa.Array:
        return as_text(plain_array(raw.cells[name]), self.missing(name, raw))

    def parsed(self, name: str, raw: RawTable) -> pa.Array:
        cells = only(plain_array(raw.cells[name]), np.asarray(raw.flaws.is_null()))
        return parse_cells(cells, self.spellings[name]) if name in self.spellings else cells

    def values(self, name: str, raw: RawTable) -> Values:
        if name in self.hints.textual and not pa.types.is_duration(raw.cells[name].type):
            cells = only(plain_array(raw.cells[name]), np.asarray(raw.flaws.is_null()))
            return replace(
                Texts.encode(as_text(cells, self.missing(name, raw))), spelling=self.spellings.get(name)
            )
        return to_values(self.parsed(name, raw), self.missing(name, raw))

    def times(self, raw: RawTable) -> pa.Array:
        """The cells of the time column, with any time of day."""
        assert self.roles.time is not None
        if self.roles.clock is None:
            return self.parsed(self.roles.time, raw)
        dates, clocks = (
            as_text(plain_array(raw.cells[name])) for name in (self.roles.time, self.roles.clock)
        )
        dates = pc.replace_substring_regex(dates, MIDNIGHT, "")
        return pc.binary_join_element_wise(dates, clocks.fill_null(""), pa.scalar(" ", dates.type))


def spellings_of_missing(is_id: bool, deliberate: bool, named: Collection[str]) -> tuple[str, ...]:
    """A text that a rule names is not one."""
    usual = ("",) if deliberate else MISSING_SPELLINGS if is_id else NOT_VALUES
    return tuple(each for each in usual if each == "" or each not in named)


def survey(
    read: Reader, settings: Settings, hints: Hints, like: Reading | None = None
) -> tuple[Reading, Reader]:
    """Also gives the pieces, unnested and with the same columns. A held-out file is read `like` the log."""
    rest, first = read(), list[RawTable]()
    while sum(len(each.cells) for each in first) <= HEAD_ROWS and (piece := next(rest, None)):
        first.append(piece)
    head = joined(first)
    head = _shaped(replace(head, cells=head.cells[:HEAD_ROWS], origins=head.origins[:HEAD_ROWS]), ())
    leaves = leaves_of(head)
    hints = hints.spelled_as(leaves)
    if like is None:
        settings = hints.filling(settings, leaves) if hints.filling else settings
        roles, notes = find_roles(head, leaves, settings, len(head.cells) < HEAD_ROWS)
    else:
        habits = {"decimal": like.decimal, "date_order": like.date_order}
        settings, roles, notes = (
            like.settings.model_copy(update=habits),
            _roles_like(head, leaves, like.roles),
            [],
        )
    fields = [name for name in hints.tested if name in leaves and leaves[name].goes_with(leaves[roles.item])]
    nesting = nesting_for(head, [leaves[name].path for name in (*roles.names, *fields)])
    notes += [f"Each element of the lists in {name} is a row." for name in leaves[roles.item].lists[-1:]]
    first += islice(rest, 1)
    kept = [_shaped(first[0], nesting)] if len(first) == 1 else None
    ids = {"user": leaves[roles.user].values, "item": leaves[roles.item].values}
    start = Reading(
        settings, hints, roles, head.take(np.arange(0)), notes=tuple(notes), first_ids=ids, dotted=head.dotted
    )

    def shaped(pieces: Iterator[RawTable]) -> Iterator[RawTable]:
        return iter(kept) if kept else (_shaped(piece, nesting) for piece in pieces)

    wanted = None if hints.typed and head.from_text else hints.columns
    found = _Findings(start, shaped(chain(first, rest)), wanted)
    if wanted is not None and found.needs_other_columns:
        found = _Findings(start, shaped(read()), None)
    return found.reading(), lambda: (_conformed(piece, found.schema) for piece in shaped(read()))


def survey_by_id(raw: RawTable, key: str, settings: Settings, hints: Hints) -> Reading:
    """Of a side table. Its one ID stands for both the user and the item."""
    start = Reading(settings, hints, Roles(key, key, None), raw.take(np.arange(0)))
    return _Findings(start, iter([raw]), None).reading()


class _Findings:
    def __init__(self, start: Reading, pieces: Iterator[RawTable], wanted: Collection[str] | None) -> None:
        self._start, self._notes, schemas = start, dict[str, None](), dict[pa.Schema, None]()
        self._fits: dict[str, Fit] = defaultdict(Fit)
        self._days: dict[str, Counter[str]] = defaultdict(Counter)
        self._forms: Counter[str] = Counter()
        for piece in pieces:
            self._notes |= dict.fromkeys(piece.notes)
            self._frame, schemas[piece.cells.schema] = piece.frame, None
            self._add(piece, wanted)
        self.schema: pa.Schema = of_parts(pa.unify_schemas, list(schemas))

    def _add(self, piece: RawTable, wanted: Collection[str] | None) -> None:
        """Rows that will be skipped, such as totals, have no say."""
        roles, names = self._start.roles, piece.cells.column_names
        others = (name for name in names if name not in (roles.user, roles.item))
        usable = None
        for name in (name for name in others if wanted is None or name in (*wanted, roles.time)):
            cells = plain_array(piece.cells[name])
            if is_text(cells.type) or (name == roles.time and not pa.types.is_temporal(cells.type)):
                usable = self._usable(piece) if usable is None else usable
                self._add_column(name, only(cells, usable), piece)

    def _usable(self, piece: RawTable) -> Mask:
        ids = [name for name in self._start.roles.names[:2] if name in piece.cells.column_names]
        masks = (piece.flaws.is_null(), *(self._start.ids(name, piece).is_valid() for name in ids))
        return np.asarray(pc.and_(reduce(pc.and_, masks), len(ids) == 2))

    def _add_column(self, name: str, cells: pa.Array, piece: RawTable) -> None:
        is_time = name == self._start.roles.time
        if is_text(cells.type):
            self._fits[name] += (fit := Fit.of(cells, name, piece.place))
            if fit.words and (is_time or doubtful_days(cells[:_GLANCE])):
                self._days[name] += doubtful_days(as_text(cells))
            cells = parse_cells(cells, each) if is_time and (each := fit.spelling("point")) else cells
        if is_time:
            self._forms += tally(cells)

    @property
    def needs_other_columns(self) -> bool:
        """To tell what 1,234 means."""
        return not self._start.settings.decimal and any(len(fit.styles) == 2 for fit in self._fits.values())

    def reading(self) -> Reading:
        start, settings, time = self._start, self._start.settings, self._start.roles.time or ""
        decimal = settings.decimal or style_of_file(self._fits.values(), start.blank.semicolons)
        days = self._days[time] or sum(self._days.values(), Counter[str]())
        orders = (settings.date_order,) if settings.date_order else likely_orders(days)
        unit = settings.time_unit or unit_of(self._forms)
        notes = [*self._notes, *start.notes]
        for name, fit in self._fits.items():
            if not covered_by(settings.ignore, [name]) and not (name == time and fit.word):
                notes += filter(None, [fit.doubt(name, decimal, given=bool(settings.decimal))])
        if self._days[time] and len(orders) == 1 and not settings.date_order:
            notes.append(f"Read the dates in {time} as {SPELLED_OUT[orders[0]]}. If not, pass --date-order.")
        doubtful = 2 * self._forms["unlikely" if unit == "epoch" else "numbers"] > self._forms["numbers"]
        if unit in _DOUBTS_OF_UNIT and doubtful and not settings.time_unit:
            notes.append(_DOUBTS_OF_UNIT[unit].format(time))
        spellings = {name: each for name, fit in self._fits.items() if (each := fit.spelling(decimal))}
        for name, spelling in list(spellings.items()):
            unread = start.hints.columns is not None and name not in (*start.hints.columns, time)
            unread |= bool(covered_by(settings.ignore, [name])) and name not in start.hints.tested
            # Such a column comes back as it was written.
            if name == start.roles.clock or (unread and (self._fits[name].padded or spelling == "duration")):
                del spellings[name]
        blank = replace(start.blank, cells=_empty(self.schema), frame=self._frame)
        habits: dict[str, Any] = {"decimal": decimal, "date_orders": orders, "time_unit": unit}
        return replace(start, blank=blank, spellings=spellings, notes=tuple(notes), **habits)


def _shaped(raw: RawTable, nesting: Nesting) -> RawTable:
    if stale := [name for name in RESULT_COLUMNS if name in raw.cells.column_names]:
        note = f"Set aside {', '.join(stale)}: results of an earlier run are replaced, not read."
        raw = replace(raw, cells=raw.cells.drop_columns(stale), notes=(*raw.notes, note))
    return unnested(raw, nesting)


def _conformed(raw: RawTable, schema: pa.Schema) -> RawTable:
    if raw.cells.schema == schema:
        return raw
    cells = pa.concat_tables([_empty(schema), raw.cells], promote_options="permissive")
    return replace(raw, cells=cells)


def _empty(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([], schema)


def _roles_like(head: RawTable, names: Collection[str], known: Roles) -> Roles:
    roles = known if known.time in names else replace(known, time=None, clock=None)
    if absent := [name for name in roles.names if name not in names]:
        raise InputError(f"There is no column {absent[0]!r} in {head.name}. Give it the log's columns.")
    return roles
