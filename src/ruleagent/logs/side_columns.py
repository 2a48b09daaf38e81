"""Which column of a side table is its ID or its title, and what rules call the others."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, suggest
from ruleagent.core.settings import NO_COLUMN, Settings, Side, SideColumns
from ruleagent.logs.formats.cells import as_text, plain_array
from ruleagent.logs.formats.column_names import ROLE_PATTERNS, TITLE_PATTERNS, as_spelled, squeeze
from ruleagent.logs.roles import Roles

ROLE_OF: dict[Side, str] = {"items": "item", "users": "user"}
Remembered = Mapping[Side, SideColumns]


@dataclass(frozen=True)
class Header:
    side: Side
    table: str
    columns: Sequence[str]
    # Whether the table names them itself.
    written: bool = True

    def require(self, name: str) -> str:
        if (name := as_spelled(name, self.columns)) not in self.columns:
            raise InputError(f"There is no column {name!r} in {self.table}. {suggest(name, self.columns)}")
        return name


@dataclass(frozen=True)
class Naming:
    id: str
    # From a name in rules to the table's own.
    columns: dict[str, str]
    notes: tuple[str, ...] = ()
    # Whether nothing but a likely name or its place speaks for the ID.
    guessed: bool = False


def qualified(side: Side, name: str) -> str:
    return f"{side}.{name}"


def names_on_offer(headers: Sequence[Header], of_log: Collection[str]) -> set[str]:
    return {
        *of_log,
        *(form for each in headers for name in each.columns for form in (name, qualified(each.side, name))),
    }


def given_id(side: Side, settings: Settings) -> str | None:
    return settings.items_id if side == "items" else settings.users_id


def own_id(side: Side, roles: Roles) -> str:
    """What the log calls the ID."""
    return roles.item if side == "items" else roles.user


def idle_note(side: Side) -> str:
    return f"The {ROLE_OF[side]} table changes nothing here, as no rule reads a column of it."


def _table_wanted(why: str, side: Side, flag: str) -> InputError:
    return InputError(f"{why} a column of the {ROLE_OF[side]} table. Pass {flag.format(side)}.")


def require_sides(
    given: Collection[Side], absent: Collection[str], remembered: Remembered, settings: Settings, flag: str
) -> None:
    """`absent` are columns that rules read and the log may lack. `flag` is a pattern, such as `--{}`."""
    for side in (side for side in ROLE_OF if side not in given):
        if lost := [name for name in absent if side in remembered and name in remembered[side].columns]:
            raise _table_wanted(f"The rules read {lost[0]!r},", side, flag)
        if given_id(side, settings) is not None:
            raise _table_wanted(f"--{side}-id names", side, flag)
        if side == "items" and settings.title_col:
            raise _table_wanted("--title-col names", side, flag)


def name_sides(
    headers: Sequence[Header],
    roles: Roles,
    of_log: Collection[str],
    settings: Settings,
    tested: Collection[str],
    remembered: Remembered,
) -> list[Naming]:
    """A name that two tables have stays the log's. In a side table it is then written `items.NAME`."""
    absent = [name for name in tested if name not in of_log]
    require_sides([each.side for each in headers], absent, remembered, settings, "--{}")
    ids = [_id_column(each, roles, settings, remembered.get(each.side)) for each in headers]
    offered = [
        [name for name in each.columns if name != key] for each, (key, _) in zip(headers, ids, strict=True)
    ]
    uses = Counter([*of_log, *(name for names in offered for name in names)])
    placed = {name for each in remembered.values() for name in each.columns}
    for name in (name for name in absent if uses[name] > 1 and name not in placed):
        options = " or ".join(f'"{qualified(side, name)}"' for side in ROLE_OF)
        raise InputError(f"The item table and the user table both have a column {name!r}. Write {options}.")

    def naming(header: Header, key: str, notes: list[str], names: list[str]) -> Naming:
        side, columns = header.side, dict[str, str]()
        claimed = set(tested) & set(remembered[side].columns if side in remembered else ())
        for name in names:
            if name in claimed and name in of_log:
                raise InputError(
                    f"The rules read {name!r} from the {ROLE_OF[side]} table, but the log has such a column "
                    f"too. Rename the log's, or leave out --{side} to read that one."
                )
            bare, long = uses[name] == 1 or name in claimed, qualified(side, name)
            if not bare and uses[long]:
                raise InputError(f"{name!r} of {header.table} and {long!r} are both taken. Rename one.")
            columns |= {name: name} if bare else {}
            columns |= {long: name} if not bare or (long in tested and not uses[long]) else {}
        known = (given_id(side, settings), own_id(side, roles), side in remembered and remembered[side].id)
        return Naming(key, columns, (*notes, *_on_clashes(header, names, columns, of_log)), key not in known)

    return [naming(each, *key, names) for each, key, names in zip(headers, ids, offered, strict=True)]


def title_column(header: Header, key: str, settings: Settings) -> str | None:
    if header.side != "items" or settings.title_col == NO_COLUMN:
        return None
    if settings.title_col is not None:
        return header.require(settings.title_col)
    return next((name for names in _matches(header, TITLE_PATTERNS) for name in names if name != key), None)


def _on_clashes(
    header: Header, names: list[str], columns: dict[str, str], of_log: Collection[str]
) -> Iterator[str]:
    for name in (name for name in names if name not in columns):
        other, own = ("the log", f"{name} is the log's, and ") if name in of_log else ("the other table", "")
        yield (
            f"Both {header.table} and {other} have a column {name}. In a rule, {own}"
            f'that of {header.table} is written "{qualified(header.side, name)}".'
        )


def _id_column(
    header: Header, roles: Roles, settings: Settings, remembered: SideColumns | None
) -> tuple[str, list[str]]:
    role, flag = ROLE_OF[header.side], f"--{header.side}-id"
    if (given := given_id(header.side, settings)) is not None:
        return header.require(given), []
    if remembered and remembered.id and remembered.id in header.columns:
        return remembered.id, []
    if not header.written:
        return header.columns[0], [
            f"Took the first column of {header.table} for the ID. If not, pass {flag}."
        ]
    if (own := own_id(header.side, roles)) in header.columns:
        return own, []
    # A bare `id` is surer than the weak names: beside it, `artist_id` is a fact about a track.
    usual, stem = ROLE_PATTERNS[role], squeeze(own).removesuffix("id")
    tiers = [
        names
        for names in _matches(
            header, (squeeze(own), f"{stem}(id|key)?", *usual[:2], "id|oid|key", *usual[2:])
        )
        if names
    ]
    if not tiers or len(tiers[0]) > 1:
        raise InputError(
            f"Cannot tell which column of {header.table} is the {role}'s ID. "
            f"Pass {flag}; the columns are {', '.join(header.columns)}."
        )
    chosen, *others = dict.fromkeys(name for names in tiers for name in names)
    rivals = [
        name for name in others if not any(re.fullmatch(each, squeeze(name)) for each in TITLE_PATTERNS)
    ]
    return chosen, [
        f"Took {chosen!r} for the ID in {header.table}. To use {each!r}, pass {flag}." for each in rivals[:1]
    ]


def _matches(header: Header, patterns: Sequence[str]) -> Iterator[list[str]]:
    for pattern in filter(None, patterns):
        yield [name for name in header.columns if re.fullmatch(pattern, squeeze(name))]


# MERGED What items are called.

TITLE = "title"


@dataclass(frozen=True, eq=False)
class Titles:
    # `item`, as text, and `title`.
    table: pa.Table

    @classmethod
    def from_arrays(cls, ids: pa.Array, titles: pa.Array) -> "Titles":
        return cls(pa.table({"item": ids, TITLE: titles}).drop_null())

    def of(self, items: pa.Array | pa.ChunkedArray) -> pa.Array:
        """A title for each ID, of any type, and null where there is none."""
        places = pc.index_in(as_text(plain_array(items), missing=()), plain_array(self.table["item"]))
        return plain_array(self.table[TITLE]).take(places).cast(pa.string())

    def only(self, items: pa.Array) -> "Titles":
        return Titles.from_arrays(items, self.of(items))
