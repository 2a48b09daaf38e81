"""Tables of items and of users. Each is looked up by ID, so a log can neither gain nor lose a row by one.

Their columns join the typed events, and never the cells that go back to the user.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import InputError, Message, quoted
from ruleagent.core.settings import Settings, Side, SideColumns
from ruleagent.logs.events import Events, Origin, positions
from ruleagent.logs.formats.cells import as_text, only, plain_array
from ruleagent.logs.formats.column_names import covered_by, squeeze
from ruleagent.logs.formats.nested import with_records_opened
from ruleagent.logs.formats.reading import Source, read_table
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.roles import is_row_number
from ruleagent.logs.side_columns import (
    ROLE_OF,
    Header,
    Naming,
    Titles,
    name_sides,
    names_on_offer,
    qualified,
    title_column,
)
from ruleagent.logs.survey import Hints, Reading, survey_by_id
from ruleagent.logs.values import Texts, Values, contents

# The files or frames that were passed as `items` and `users`.
SideSources = Mapping[Side, Source]
# A column of such a name is no ID, even if its numbers are the log's.
_MEASURE = re.compile(r"(rank|ranking|position|order|count|price|stock|quantity|year|age|score)$")


def side_sources(items: Source, users: Source) -> dict[Side, Source]:
    given: dict[Side, Source] = {"items": items, "users": users}
    return {side: source for side, source in given.items() if source is not None}


@dataclass(frozen=True)
class Coverage:
    """Of some rows of a log. Added up, those of its pieces give that of the whole."""

    rows: int = 0
    unmatched: int = 0
    example: str | None = None

    def __add__(self, later: "Coverage") -> "Coverage":
        return Coverage(
            self.rows + later.rows, self.unmatched + later.unmatched, self.example or later.example
        )


@dataclass(frozen=True, eq=False)
class SideTable:
    side: Side
    reading: Reading
    # For each row; null for one that is passed over.
    ids: pa.Array
    # Of all its columns, as rules write them.
    names: tuple[str, ...]
    # Of those that are wanted. Each ends in one missing value more, for the IDs that the table lacks.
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
        """As rules name them."""
        return [
            name
            for name in self.values
            if name.removeprefix(qualified(self.side, "")) in self.reading.blank.dotted
        ]

    def rows_of(self, events: Events) -> Ints:
        """The place of each event in `values`."""
        ids = self._ids_in(events)
        rows = np.append(positions(ids.labels, self.ids), -1)[ids.codes]
        return np.where(rows < 0, len(self.ids), rows)

    def added_to(self, events: Events) -> Events:
        rows, orders = self.rows_of(events), self.reading.date_orders
        columns = {name: values.take(rows) for name, values in self.values.items()}
        origins = {name: Origin(self.side, orders, name in self.title_names) for name in columns}
        return replace(events, columns=events.columns | columns, origins={**events.origins, **origins})

    def coverage(self, events: Events, usable: Mask) -> Coverage:
        ids, lacking = self._ids_in(events), usable & (self.rows_of(events) == len(self.ids))
        example = ids.labels[ids.codes[lacking.argmax()]].as_py()[:40] if lacking.any() else None
        return Coverage(int(usable.sum()), int(lacking.sum()), example)

    def notes_on(self, found: Coverage, log: str, must_match: bool) -> list[str]:
        role, key = ROLE_OF[self.side], self.reading.roles.item
        example = quoted(found.example or "")
        if must_match and 0 < found.rows == found.unmatched:
            theirs = self.ids.drop_null()[0].as_py()[:40]
            raise InputError(
                f"No {role} of {log} is in {self.name}. The log has IDs such as ",
                example,
                f", and the table's {key} such as ",
                quoted(theirs),
                ". IDs are text, so 7 is not 7.0 or 007. Write them alike, "
                f"or name another column with --{self.side}-id.",
            )
        note = Message(
            f"For {found.unmatched:,} of the {found.rows:,} rows of {log}, {self.name} lacks the {role}, "
            "such as ",
            example,
            ". Those rows stay, with its columns missing.",
        )
        return [note] if found.unmatched else []

    def remembered(self) -> SideColumns:
        habits = {"date_order": self.reading.date_order, "decimal": self.reading.decimal}
        return SideColumns.model_validate({"id": self.reading.roles.item, "columns": [*self.values]} | habits)

    def facts(self, events: Events) -> dict[str, Any]:
        found = self.coverage(events, np.ones(len(events), bool))
        return {
            "name": self.name,
            "id": self.reading.roles.item,
            "title": next(iter(self.title_names), None),
            "columns": list(self.values),
            "unmatched_rows": found.unmatched,
        }

    def digest(self) -> str:
        titles = self.titles and self.titles.table.to_pydict()
        return digest(self.ids.to_pylist(), titles, *contents(self.values))

    def _ids_in(self, events: Events) -> Texts:
        return events.items if self.side == "items" else events.users


def read_sides(
    sources: SideSources, log: Reading, of_log: Collection[str], settings: Settings
) -> tuple[SideTable, ...]:
    """`settings` are the caller's own, as a table need not be written as the log is."""
    raws = {side: read_side(side, source) for side, source in sources.items()}
    headers = [header_of(side, raw) for side, raw in raws.items()]
    hints = log.hints.spelled_as(names_on_offer(headers, of_log))
    namings = name_sides(headers, log.roles, of_log, settings, hints.tested, hints.sides)
    for header, naming in zip(headers, namings, strict=True):
        if naming.guessed:
            _require_no_rival(raws[header.side], header.side, naming.id, log.first_ids[ROLE_OF[header.side]])
    return tuple(
        side_table(raws[header.side], header, naming, settings, hints)
        for header, naming in zip(headers, namings, strict=True)
    )


def read_side(side: Side, source: Source) -> RawTable:
    try:
        raw = with_records_opened(read_table(source))
    except InputError as error:
        raise InputError(f"In the {ROLE_OF[side]} table: ", error.message) from None
    return raw if raw.frame is None else replace(raw, name=f"the {ROLE_OF[side]} table", frame=None)


def _require_no_rival(raw: RawTable, side: Side, key: str, of_log: pa.Array) -> None:
    """Small whole numbers match by chance, so a column that only numbers the rows can pass for the ID."""
    wanted = pc.unique(as_text(of_log)).drop_null()
    columns = {name: as_text(plain_array(raw.cells[name])) for name in raw.cells.column_names}
    matches = {name: pc.is_in(wanted, cells).true_count for name, cells in columns.items()}
    # A table may lack many of the log's IDs, so even fewer matches than a row number's are plausible.
    least = max(matches[key] / 2 if is_row_number(columns[key]) else matches[key] + 1, 1)
    for name, cells in columns.items():
        if matches[name] < least or cells.equals(columns[key]) or _MEASURE.search(squeeze(name)):
            continue
        by_chance = is_row_number(cells) and matches[name] <= matches[key]
        if len(pc.unique(cells)) >= len(pc.unique(columns[key])) and not by_chance:
            raise InputError(
                f"Both {key!r} and {name!r} of {raw.name} could be the {ROLE_OF[side]}'s ID. "
                f"Choose with --{side}-id."
            )


def header_of(side: Side, raw: RawTable) -> Header:
    return Header(side, raw.name, raw.cells.column_names, raw.has_header)


def side_table(raw: RawTable, header: Header, naming: Naming, settings: Settings, hints: Hints) -> SideTable:
    side, wanted = header.side, hints.columns
    columns = {name: own for name, own in naming.columns.items() if wanted is None or name in wanted}
    ignored = [name for name in columns if covered_by(settings.ignore, [qualified(side, columns[name])])]
    ignored = [name for name in ignored if name not in hints.tested]
    used = {own for name, own in columns.items() if name not in ignored}
    own_settings = hints.sides[side].with_habits(settings) if side in hints.sides else settings
    reading = survey_by_id(
        raw,
        naming.id,
        own_settings.model_copy(update={"ignore": tuple(set(header.columns) - used)}),
        Hints(
            named={own: hints.named[name] for name, own in columns.items() if name in hints.named},
            tested=used,
            textual=[own for name, own in columns.items() if name in hints.textual],
        ),
    )
    ids = only(reading.ids(naming.id, raw), np.asarray(raw.flaws.is_null()))
    if ids.null_count == len(ids):
        raise InputError(f"No row of {raw.name} has an ID in {naming.id!r}. Pass --{side}-id.")
    rows = pa.array(np.arange(len(ids) + 1), mask=np.append(~_filled(ids), True))
    with_a_gap = replace(raw, cells=raw.cells.take(rows), origins=raw.origins.take(rows))
    values = {name: reading.values(own, with_a_gap) for name, own in columns.items()}
    repeats = _Repeats.among(ids, raw)
    notes = [*reading.notes, *naming.notes, *_on_rows_without_ids(raw, ids), *repeats.notes()]
    for name, conflict in repeats.conflicts(values).items():
        if name not in ignored:
            remedy = "" if name in hints.tested else f", or pass --ignore {name!r}"
            raise InputError(conflict, f" Keep one row for each ID{remedy}.")
        notes.append(Message(conflict, " No rule can read that column, and a title is the first row's."))
        values[name] = values[name].take(np.full(len(ids) + 1, len(ids)))
    title = title_column(header, naming.id, settings) if wanted is None else None
    titles = None if title is None else Titles.from_arrays(ids, as_text(plain_array(raw.cells[title]), ("",)))
    title_names = tuple(name for name, own in columns.items() if own == title)
    return SideTable(side, reading, ids, tuple(naming.columns), values, titles, title_names, tuple(notes))


def titles_of(sides: Sequence[SideTable]) -> Titles | None:
    return next((each.titles for each in sides if each.titles is not None), None)


def _filled(ids: pa.Array) -> Mask:
    return np.asarray(ids.is_valid())


def _on_rows_without_ids(raw: RawTable, ids: pa.Array) -> Iterator[str]:
    if len(rows := np.flatnonzero(~_filled(ids))):
        cause = raw.flaws[rows[0]].as_py() or "no ID"
        yield Message(
            f"Passed over {len(rows):,} row(s) of {raw.name}, the first at ",
            raw.place(rows[0]),
            f": {cause}.",
        )


@dataclass(frozen=True, eq=False)
class _Repeats:
    raw: RawTable
    ids: pa.Array
    # The rows whose ID has come before, and where it first did.
    later: Ints
    first: Ints

    @classmethod
    def among(cls, ids: pa.Array, raw: RawTable) -> "_Repeats":
        first = positions(ids, ids)
        later = np.flatnonzero(_filled(ids) & (first != np.arange(len(ids))))
        return cls(raw, ids, later, first[later])

    def notes(self) -> Iterator[str]:
        if len(self.later):
            count = len(self.later)
            yield Message(
                f"{count:,} row(s) of {self.raw.name} repeat an ID, ",
                self._cited(0),
                ". Each ID counts once.",
            )

    def conflicts(self, columns: Mapping[str, Values]) -> dict[str, str]:
        """For each column in which the rows of one ID differ, a sentence that says where."""
        found: dict[str, str] = {}
        for name, values in columns.items():
            numbers = values.codes if isinstance(values, Texts) else values.values
            both_missing = values.missing[self.later] & values.missing[self.first]
            if (differ := (numbers[self.later] != numbers[self.first]) & ~both_missing).any():
                cited = self._cited(int(differ.argmax()))
                found[name] = Message(
                    f"An ID has different values of {name} in {self.raw.name}, ", cited, "."
                )
        return found

    def _cited(self, number: int) -> str:
        first, later = (self.raw.place(rows[number]) for rows in (self.first, self.later))
        return Message(
            "such as ", quoted(self.ids[self.later[number]].as_py()), " at ", first, " and ", later
        )
