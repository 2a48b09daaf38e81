"""Which column of a side table is its ID or its title, and what rules call the others."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, suggest
from ruleagent.core.settings import NO_COLUMN, Settings, Side, SideColumns
from ruleagent.logs.formats.cells import as_text, plain_array
from ruleagent.logs.formats.column_names import ROLE_PATTERNS, TITLE_PATTERNS, match_case, normalize_name
from ruleagent.logs.roles import Roles

ROLE_OF: dict[Side, str] = {"items": "item", "users": "user"}
TITLE = "title"
# The side tables that a rule file was learnt with.
Remembered = Mapping[Side, SideColumns]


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
        tiers = self._match_names(
            (normalize_name(own), f"{stem}(id|key)?", *usual[:2], "id|oid|key", *usual[2:])
        )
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
