"""Tables of items and of users. Each is looked up by ID, so a log can neither gain nor lose a row by one.

Their columns join the typed events, and never the cells that go back to the user. Which column is the ID or
the title, and what rules call the others, is decided from the header, so it holds for a Spark frame too.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import InputError, Message, private_cell, suggest
from ruleagent.core.settings import NO_COLUMN, Settings, Side, SideColumns
from ruleagent.logs.events import Events, Origin, positions
from ruleagent.logs.formats.cells import as_text, null_unless, plain_array
from ruleagent.logs.formats.column_names import (
    ROLE_PATTERNS,
    TITLE_PATTERNS,
    is_ignored,
    match_case,
    normalize_name,
)
from ruleagent.logs.formats.reading import Source, read_table
from ruleagent.logs.formats.records import unnest_structs
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.inference import ColumnScan, Hints, LogFormat
from ruleagent.logs.roles import Roles, is_row_number
from ruleagent.logs.values import Texts, Values, differs_from, digest_parts

ROLE_OF: dict[Side, str] = {"items": "item", "users": "user"}
TITLE = "title"
# The side tables that a rule file was learnt with.
Remembered = Mapping[Side, SideColumns]
# The files or frames that were passed as `items` and `users`.
SideSources = Mapping[Side, Source]
# A column of such a name is no ID, even if its numbers are the log's.
_MEASURE = re.compile(r"(rank|ranking|position|order|count|price|stock|quantity|year|age|score)$")


@dataclass(frozen=True)
class Header:
    """The name and the column names of an item or user table."""

    side: Side
    table: str
    columns: Sequence[str]
    # False if the file has no header, and the names are made up.
    written: bool = True

    def find_title_column(self, key: str, settings: Settings) -> str | None:
        """The column of the items' titles, by `--title-col` or by its name. It is never the ID, `key`."""
        if self.side != "items" or settings.title_col == NO_COLUMN:
            return None
        if settings.title_col is not None:
            return self._require_column(settings.title_col)
        titles = chain.from_iterable(self._match_names(TITLE_PATTERNS))
        return next((name for name in titles if name != key), None)

    def find_id_column(self, roles: Roles, settings: Settings, stored: str | None) -> tuple[str, list[str]]:
        """The column to join on, by flag, rule file or name, and a note on any doubt about it."""
        role, flag = ROLE_OF[self.side], f"--{self.side}-id"
        if (given := given_id_column(self.side, settings)) is not None:
            return self._require_column(given), []
        if stored and stored in self.columns:
            return stored, []
        if not self.written:
            note = f"Took the first column of {self.table} for the ID. If not, pass {flag}."
            return self.columns[0], [note]
        if (own := log_id_column(self.side, roles)) in self.columns:
            return own, []
        # A bare `id` is surer than the weak names: beside it, `artist_id` is a fact about a track.
        usual, stem = ROLE_PATTERNS[role], normalize_name(own).removesuffix("id")
        patterns = (normalize_name(own), f"{stem}(id|key)?", *usual[:2], "id|oid|key", *usual[2:])
        tiers = self._match_names(patterns)
        if not tiers or len(tiers[0]) > 1:
            remedy = f"Pass {flag}; the columns are {', '.join(self.columns)}."
            raise InputError(f"Cannot tell which column of {self.table} is the {role}'s ID. {remedy}")
        chosen, *others = dict.fromkeys(chain.from_iterable(tiers))
        rivals = [name for name in others if not re.fullmatch("|".join(TITLE_PATTERNS), normalize_name(name))]
        took = f"Took {chosen!r} for the ID in {self.table}."
        return chosen, [f"{took} To use {rival!r}, pass {flag}." for rival in rivals[:1]]

    def _require_column(self, name: str) -> str:
        """The table's own spelling of a column's name. Refuses one that it lacks."""
        if (name := match_case(name, self.columns)) not in self.columns:
            raise InputError(f"There is no column {name!r} in {self.table}. {suggest(name, self.columns)}")
        return name

    def _match_names(self, patterns: Sequence[str]) -> list[list[str]]:
        """For each regular expression that matches any column names, those names."""
        squeezed = [(name, normalize_name(name)) for name in self.columns]
        found = ([name for name, key in squeezed if re.fullmatch(regex, key)] for regex in patterns if regex)
        return list(filter(None, found))


@dataclass(frozen=True)
class Naming:
    """A side table's ID column, and the names under which rules reach its other columns."""

    id: str
    # From a name in rules to the table's own.
    columns: dict[str, str]
    notes: list[str]
    # Whether nothing but a likely name or its place speaks for the ID.
    id_guessed: bool


@dataclass(frozen=True, eq=False)
class Titles:
    """A lookup from items' IDs to their titles."""

    # `item`, as text, and `title`.
    table: pa.Table

    @classmethod
    def from_arrays(cls, ids: pa.Array, titles: pa.Array) -> "Titles":
        return cls(pa.table({"item": ids, TITLE: titles}).drop_null())

    def of(self, items: pa.Array | pa.ChunkedArray) -> pa.Array:
        """A title for each ID, of any type, and null where there is none."""
        rows = pc.index_in(as_text(plain_array(items), missing=()), plain_array(self.table["item"]))
        return plain_array(self.table[TITLE]).take(rows).cast(pa.string())

    def only(self, items: pa.Array) -> "Titles":
        """The titles of these items alone."""
        return Titles.from_arrays(items, self.of(items))


def qualified(side: Side, name: str) -> str:
    """A side table's column with its table in front, such as `items.price`."""
    return f"{side}.{name}"


def usable_names(headers: Sequence[Header], of_log: Collection[str]) -> set[str]:
    """Every column name that a rule could use: the log's, and the side tables' both bare and qualified."""
    columns = [(header.side, name) for header in headers for name in header.columns]
    return {*of_log, *(form for side, name in columns for form in (name, qualified(side, name)))}


def given_id_column(side: Side, settings: Settings) -> str | None:
    """The ID column that `--items-id` or `--users-id` names for a side table, if any."""
    return settings.items_id if side == "items" else settings.users_id


def log_id_column(side: Side, roles: Roles) -> str:
    """The column of the log that a side table is joined on: its item or its user."""
    return roles.item if side == "items" else roles.user


def unused_table_note(side: Side) -> str:
    """The note for a side table that was given, but that no rule reads."""
    return f"The {ROLE_OF[side]} table changes nothing here, as no rule reads a column of it."


def require_sides(
    given: Collection[Side], absent: Collection[str], remembered: Remembered, settings: Settings, flag: str
) -> None:
    """Refuses rules or flags that need a side table which was not given.

    `absent` are columns that rules read and the log may lack. `flag` is a pattern, such as `--{}`.
    """
    for side in (side for side in ROLE_OF if side not in given):
        wanted = f"a column of the {ROLE_OF[side]} table. Pass {flag.format(side)}."
        if lost := [name for name in absent if side in remembered and name in remembered[side].columns]:
            raise InputError(f"The rules read {lost[0]!r}, {wanted}")
        if given_id_column(side, settings) is not None:
            raise InputError(f"--{side}-id names {wanted}")
        if side == "items" and settings.title_col:
            raise InputError(f"--title-col names {wanted}")


def name_sides(
    headers: Sequence[Header],
    roles: Roles,
    of_log: Collection[str],
    settings: Settings,
    tested: Collection[str],
    remembered: Remembered,
) -> list[Naming]:
    """Finds each side table's ID, and decides what rules call its other columns.

    A name that two tables have stays the log's. In a side table it is then written `items.NAME`.
    """
    absent = [name for name in tested if name not in of_log]
    require_sides([header.side for header in headers], absent, remembered, settings, "--{}")
    stored = {side: table.id for side, table in remembered.items()}
    ids = {header.side: header.find_id_column(roles, settings, stored.get(header.side)) for header in headers}
    uses = Counter(name for header in headers for name in header.columns if name != ids[header.side][0])
    uses.update(list(of_log))
    placed = {name for table in remembered.values() for name in table.columns}
    for name in (name for name in absent if uses[name] > 1 and name not in placed):
        options = " or ".join(f'"{qualified(side, name)}"' for side in ROLE_OF)
        raise InputError(f"The item table and the user table both have a column {name!r}. Write {options}.")

    def name_columns(header: Header) -> Naming:
        """Gives each column of one table its bare name if that is free, or else its qualified one."""
        side, (key, notes), columns = header.side, ids[header.side], dict[str, str]()
        claimed = set(tested) & set(remembered[side].columns if side in remembered else ())
        names = [name for name in header.columns if name != key]
        for name in names:
            if name in claimed and name in of_log:
                raise InputError(
                    f"The rules read {name!r} from the {ROLE_OF[side]} table, but the log has such a column "
                    f"too. Rename the log's, or leave out --{side} to read that one."
                )
            bare, long = uses[name] == 1 or name in claimed, qualified(side, name)
            if not bare and uses[long]:
                raise InputError(f"{name!r} of {header.table} and {long!r} are both taken. Rename one.")
            if bare:
                columns[name] = name
            if not bare or (long in tested and not uses[long]):
                columns[long] = name
        for name in (name for name in names if name not in columns):
            other = "the log" if name in of_log else "the other table"
            own = f"{name} is the log's, and " if name in of_log else ""
            notes.append(
                f"Both {header.table} and {other} have a column {name}. In a rule, {own}"
                f'that of {header.table} is written "{qualified(side, name)}".'
            )
        known = (given_id_column(side, settings), log_id_column(side, roles), stored.get(side))
        return Naming(key, columns, notes, id_guessed=key not in known)

    return list(map(name_columns, headers))


@dataclass(frozen=True)
class Coverage:
    """How many of a log's rows have an ID that a side table lacks. Counts for parts of a log add up."""

    rows: int = 0
    unmatched: int = 0
    example: str | None = None

    def __add__(self, later: "Coverage") -> "Coverage":
        example = self.example or later.example
        return Coverage(self.rows + later.rows, self.unmatched + later.unmatched, example)


@dataclass(frozen=True, eq=False)
class SideTable:
    """A table of items or of users, parsed and ready to be joined to a log by ID."""

    side: Side
    reading: LogFormat
    # For each row; null for one that is passed over.
    ids: pa.Array
    # All its columns, as rules write them.
    names: tuple[str, ...]
    # The columns that are wanted. Each ends in one missing value more, for the IDs that the table lacks.
    values: dict[str, Values]
    titles: Titles | None
    # What rules call the column of titles.
    title_names: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.reading.blank.name

    @property
    def dotted(self) -> list[str]:
        """The columns, as rules write them, that have a dot in their own name and are no nested fields."""
        prefix = qualified(self.side, "")
        return [name for name in self.values if name.removeprefix(prefix) in self.reading.blank.dotted]

    def _look_up(self, events: Events) -> tuple[Texts, Ints]:
        """Each event's ID, and its row in `values`: the last row, for an ID that the table lacks."""
        ids = events.items if self.side == "items" else events.users
        rows = np.append(positions(ids.labels, self.ids), -1)[ids.codes]
        return ids, np.where(rows < 0, len(self.ids), rows)

    def join_to(self, events: Events) -> Events:
        """The events with this table's columns added, as by a left join on the ID."""
        (_, rows), orders = self._look_up(events), self.reading.date_orders
        columns = {name: values.take(rows) for name, values in self.values.items()}
        origins = {name: Origin(self.side, orders, name in self.title_names) for name in columns}
        return replace(events, columns=events.columns | columns, origins={**events.origins, **origins})

    def coverage(self, events: Events, usable: Mask) -> Coverage:
        """Counts the usable events whose ID this table lacks."""
        ids, rows = self._look_up(events)
        lacking = usable & (rows == len(self.ids))
        example = ids.labels[ids.codes[lacking.argmax()]].as_py()[:40] if lacking.any() else None
        return Coverage(int(usable.sum()), int(lacking.sum()), example)

    def notes_on(self, found: Coverage, log: str, must_match: bool) -> list[str]:
        """A note on the log's rows that this table lacks. With `must_match`, an error if it lacks all."""
        role, example = ROLE_OF[self.side], private_cell(found.example or "")
        if must_match and 0 < found.rows == found.unmatched:
            raise InputError(
                f"No {role} of {log} is in {self.name}. The log has IDs such as ",
                example,
                f", and the table's {self.reading.roles.item} such as ",
                private_cell(self.ids.drop_null()[0].as_py()[:40]),
                ". IDs are text, so 7 is not 7.0 or 007. Write them alike, "
                f"or name another column with --{self.side}-id.",
            )
        lacks = f"For {found.unmatched:,} of the {found.rows:,} rows of {log}, {self.name} lacks the {role}"
        note = Message(f"{lacks}, such as ", example, ". Those rows stay, with its columns missing.")
        return [note] if found.unmatched else []

    def remembered(self) -> SideColumns:
        """What a rule file stores about this table: its ID, its columns and its formats."""
        reading = self.reading
        formats = {"date_order": reading.date_order, "decimal": reading.decimal}
        return SideColumns.model_validate({"id": reading.roles.item, "columns": [*self.values]} | formats)

    def facts(self, events: Events) -> dict[str, Any]:
        """The table's entry in the summary of a run or of `inspect`."""
        return {
            "name": self.name,
            "id": self.reading.roles.item,
            "title": next(iter(self.title_names), None),
            "columns": list(self.values),
            "unmatched_rows": self.coverage(events, np.ones(len(events), bool)).unmatched,
        }

    def digest(self) -> str:
        """A hash of the table's IDs, titles and columns."""
        titles = self.titles and self.titles.table.to_pydict()
        return digest(self.ids.to_pylist(), titles, *digest_parts(self.values))


def side_sources(items: Source, users: Source) -> dict[Side, Source]:
    """The item table and the user table by side, leaving out one that was not given."""
    given: dict[Side, Source] = {"items": items, "users": users}
    return {side: source for side, source in given.items() if source is not None}


def read_sides(
    sources: SideSources, log: LogFormat, of_log: Collection[str], settings: Settings
) -> tuple[SideTable, ...]:
    """Reads and parses a log's side tables, by the caller's settings: they need not be written as it is."""
    raws = {side: read_side(side, source) for side, source in sources.items()}
    headers = [header_of(side, raw) for side, raw in raws.items()]
    hints = log.hints.match_case(usable_names(headers, of_log))
    namings = name_sides(headers, log.roles, of_log, settings, hints.tested, hints.sides)
    for (side, raw), naming in zip(raws.items(), namings, strict=True):
        if naming.id_guessed:
            _require_unambiguous_id(raw, side, naming.id, log.first_ids[ROLE_OF[side]])
    tables = zip(raws.values(), headers, namings, strict=True)
    return tuple(parse_side_table(*table, settings, hints) for table in tables)


def read_side(side: Side, source: Source) -> RawTable:
    """Reads the raw cells of an item or user table, with each field of a struct as a column."""
    try:
        raw = unnest_structs(read_table(source))
    except InputError as error:
        raise InputError(f"In the {ROLE_OF[side]} table: ", error.message) from None
    return raw if raw.frame is None else replace(raw, name=f"the {ROLE_OF[side]} table", frame=None)


def header_of(side: Side, raw: RawTable) -> Header:
    return Header(side, raw.name, raw.column_names, raw.has_header)


def _require_unambiguous_id(raw: RawTable, side: Side, key: str, log_ids: pa.Array) -> None:
    """Refuses a guessed ID column if another matches the log's IDs too. Row numbers match by chance."""
    wanted = pc.unique(as_text(log_ids)).drop_null()
    columns = {name: as_text(raw.column(name)) for name in raw.column_names}
    matches = {name: pc.is_in(wanted, cells).true_count for name, cells in columns.items()}
    # A table may lack many of the log's IDs, so even fewer matches than a row number's are plausible.
    least = max(matches[key] / 2 if is_row_number(columns[key]) else matches[key] + 1, 1)
    for name, cells in columns.items():
        if matches[name] < least or cells.equals(columns[key]) or _MEASURE.search(normalize_name(name)):
            continue
        by_chance = is_row_number(cells) and matches[name] <= matches[key]
        if len(pc.unique(cells)) >= len(pc.unique(columns[key])) and not by_chance:
            problem = f"Both {key!r} and {name!r} of {raw.name} could be the {ROLE_OF[side]}'s ID."
            raise InputError(f"{problem} Choose with --{side}-id.")


def parse_side_table(
    raw: RawTable, header: Header, naming: Naming, settings: Settings, hints: Hints
) -> SideTable:
    """Parses a side table's IDs, titles and wanted columns. Refuses rows of one ID that disagree."""
    side, wanted = header.side, hints.columns
    columns = {name: own for name, own in naming.columns.items() if wanted is None or name in wanted}
    untested = (name for name in columns if name not in hints.tested)
    ignored = [name for name in untested if is_ignored(qualified(side, columns[name]), settings.ignore)]
    used = {own for name, own in columns.items() if name not in ignored}
    own_settings = hints.sides[side].fill_formats(settings) if side in hints.sides else settings
    own_settings = own_settings.model_copy(update={"ignore": tuple(set(header.columns) - used)})
    named = {own: hints.named[name] for name, own in columns.items() if name in hints.named}
    textual = [own for name, own in columns.items() if name in hints.textual]
    own_hints = Hints(named=named, tested=used, textual=textual)
    # Its one ID stands for both the user and the item.
    start = LogFormat(own_settings, own_hints, Roles(naming.id, naming.id, None), raw.take(np.arange(0)))
    reading = ColumnScan(start, [raw], wanted=None).conclude()
    ids = null_unless(reading.parse_ids(naming.id, raw).decode(), raw.well_formed)
    if (no_id := np.asarray(ids.is_null())).all():
        raise InputError(f"No row of {raw.name} has an ID in {naming.id!r}. Pass --{side}-id.")
    padded = raw.take(pa.array(np.arange(len(ids) + 1), mask=np.append(no_id, True)))
    values = {name: reading.parse_values(own, padded) for name, own in columns.items()}
    notes = [*reading.notes, *naming.notes]
    if no_id.any():
        row, passed = int(no_id.argmax()), f"Passed over {no_id.sum():,} row(s) of {raw.name}, the first at "
        notes.append(Message(passed, raw.location(row), f": {raw.flaws[row].as_py() or 'no ID'}."))
    first = np.append(positions(ids, ids), len(ids))
    if (repeats := ~no_id & (first[:-1] != np.arange(len(ids)))).any():
        repeated = f"{repeats.sum():,} row(s) of {raw.name} repeat an ID, "
        notes.append(Message(repeated, _describe_first_repeat(raw, ids, repeats), ". Each ID counts once."))
    for name in values if repeats.any() else ():
        if not (differs := repeats & differs_from(values[name], first)[:-1]).any():
            continue
        example = _describe_first_repeat(raw, ids, differs)
        conflict = Message(f"An ID has different values of {name} in {raw.name}, ", example, ".")
        if name not in ignored:
            remedy = "" if name in hints.tested else f", or pass --ignore {name!r}"
            raise InputError(conflict, f" Keep one row for each ID{remedy}.")
        notes.append(Message(conflict, " No rule can read that column, and a title is the first row's."))
        values[name] = values[name].take(np.full(len(ids) + 1, len(ids)))
    title = header.find_title_column(naming.id, settings) if wanted is None else None
    titles = None if title is None else Titles.from_arrays(ids, as_text(raw.column(title), ("",)))
    title_names = tuple(name for name, own in columns.items() if own == title)
    return SideTable(side, reading, ids, tuple(naming.columns), values, titles, title_names, tuple(notes))


def _describe_first_repeat(raw: RawTable, ids: pa.Array, repeats: Mask) -> str:
    """For a message: the ID of the first row within `repeats`, where it first came, and where that row is."""
    row = int(repeats.argmax())
    first = raw.location(pc.index(ids, ids[row]).as_py())
    return Message("such as ", private_cell(ids[row].as_py()), " at ", first, " and ", raw.location(row))
