"""Which columns hold the user, the item and the time."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import permutations
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.messages import Message, quoted
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.data import guesses
from ruleagent.io.cells import as_text
from ruleagent.io.column_names import (
    ANONYMOUS,
    MADE_UP_NAMES,
    ROLE_PATTERNS,
    as_spelled,
    is_field_of,
    squeeze,
)
from ruleagent.io.nested import Leaf, holds_records
from ruleagent.io.table import RawTable

# In the metadata of an Arrow or Parquet table.
ROLES_KEY = b"ruleagent.columns"
_DURATION = re.compile(r"(watch|play|listen|view|read|dwell|run)(ing)?time")


@dataclass(frozen=True)
class Roles:
    user: str
    item: str
    time: str | None
    # The time of day, where `time` has only the date.
    clock: str | None = None

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.by_role().values()))

    def by_role(self) -> dict[str, str | None]:
        return {role: name for role, name in asdict(self).items() if name or role != "clock"}


def find_roles(
    head: RawTable, leaves: Mapping[str, Leaf], settings: Settings, is_whole: bool
) -> tuple[Roles, list[str]]:
    """From a log's first rows, which may be the whole of it: the roles, and notes on whatever was guessed."""
    given = {"item": settings.item_col, "user": settings.user_col, "time": settings.time_col}
    if not any(given.values()):
        given |= _remembered(head, timeless=given["time"] == NO_COLUMN, ignored=settings.ignore)
    given["clock"] = settings.clock_col or given.get("clock")
    has_header = head.has_header and head.cells.column_names[:2] != MADE_UP_NAMES
    found, notes = {role: as_spelled(name, leaves) for role, name in given.items() if name}, list[str]()
    leaves = {
        name: leaf
        for name, leaf in leaves.items()
        if name in found.values() or not is_field_of(settings.ignore, name)
    }
    for name in found.values():
        if name not in leaves:
            raise no_such_column(name, leaves)
    if len(set(found.values())) < len(found):
        raise InputError("One column was named for two roles. User, item and time need a column each.")

    def free(role: str) -> dict[str, Leaf]:
        """Only the item opens a list unasked. Its other fields, and lists that run beside it, come along."""
        item = leaves.get(found.get("item", ""))
        taken = (*found.values(), *(as_spelled(name, leaves) for name in settings.ignore))
        return {
            name: leaf
            for name, leaf in leaves.items()
            if name not in taken and (role == "item" or not leaf.lists or (item and leaf.goes_with(item)))
        }

    for role in ("item", "user", *["time"] * (given["time"] is None)):
        if role not in found and (named := _by_name(free(role), role, is_whole, notes)):
            found[role] = named
    unnamed = [role for role in ("user", "item") if role not in found]
    if "time" not in found and given["time"] is None and len(free("item")) > len(unnamed):
        ids = [leaves[name].values for name in found.values()]
        if time := _time_by_values(free("time"), has_header, ids, notes):
            found["time"] = time
    if "time" in found and "clock" not in found:
        pair = _date_and_clock(found["time"], leaves[found["time"]], free("time"))
        if pair and pair[0] != given["time"]:
            notes[:] = [note for note in notes if not note.endswith("--time-col.")]
            notes.append(f"Took the date from {pair[0]!r}, and the time of day from {pair[1]!r}.")
            found["time"], found["clock"] = pair
    options = {name: leaf.values for name, leaf in free("item").items() if leaf.path in ((), (name,))}
    likely = [name for name, values in options.items() if unnamed and not guesses.is_no_id(values, is_whole)]
    # Position says little in a wide table.
    if unnamed and (len(likely) < len(unnamed) or (has_header and head.cells.num_columns > 4)):
        flags = " and ".join(f"--{role}-col" for role in unnamed)
        raise InputError(
            f"Cannot tell which column of {head.name} is the {' and which the '.join(unnamed)}. "
            f"Pass {flags}; the columns are {', '.join(leaves)}."
        )
    for role, name in zip(unnamed, likely, strict=False):
        found[role], values = name, pc.unique(as_text(options[name])).drop_null()
        glimpse = Message(" (such as ", quoted(values[0].as_py(), name), ")") if len(values) else ""
        guessed = f"Guessed from its position that {name!r} is the {role}"
        notes.append(Message(guessed, glimpse, f". If not, pass --{role}-col."))
    if cell := guesses.packed_list(leaves[found["item"]].values):
        raise InputError(
            f"{found['item']} holds lists packed into text, such as ",
            quoted(cell),
            ". Write them as JSON lists or with one item a row, or name another column with --item-col.",
        )
    for role, name in found.items():
        if role != "clock" and (empty := 1 - guesses.filled_share(leaves[name].values)) > 0.5:
            notes.append(
                f"The {role} column {name!r} is {empty:.0%} empty. Another can be named with --{role}-col."
            )
    clock = found.get("clock") if "time" in found else None
    return Roles(found["user"], found["item"], found.get("time"), clock), notes


def _remembered(table: RawTable, timeless: bool, ignored: tuple[str, ...]) -> dict[str, str]:
    """The roles that `apply` noted in a table that it wrote, if they still fit."""
    try:
        noted = json.loads((table.cells.schema.metadata or {})[ROLES_KEY])
        roles = {role: noted[role] or NO_COLUMN for role in ("user", "item", *["time"] * (not timeless))}
        roles["clock"] = noted.get("clock", NO_COLUMN)
    except (LookupError, TypeError, ValueError):
        return {}
    usable = [name for name in (*table.cells.column_names, NO_COLUMN) if name not in ignored]
    return roles if all(name in usable for name in roles.values()) else {}


class _Rank(NamedTuple):
    """Of a column whose name fits a role. The least is the likeliest."""

    empty: bool
    in_a_list: bool
    weak_name: bool
    nested: bool
    tier: int


def _by_name(free: dict[str, Leaf], role: str, is_whole: bool, notes: list[str]) -> str | None:
    ranks = _ranked(free, role)
    names = sorted(ranks, key=ranks.__getitem__)
    if role != "time":
        names = _of_the_right_shape(names, ranks, free, role, is_whole, notes)
    chosen, other, *_ = [*names, None, None]
    if chosen and other:
        tied = ranks[chosen] == ranks[other] and role != "time"
        if tied and not guesses.are_synonyms(free[chosen].values, free[other].values):
            raise InputError(f"Both {chosen!r} and {other!r} could be the {role}. Choose with --{role}-col.")
        notes.append(f"Took {chosen!r} for the {role}. To use {other!r}, pass --{role}-col.")
    return chosen


def _of_the_right_shape(
    names: list[str],
    ranks: dict[str, _Rank],
    free: dict[str, Leaf],
    role: str,
    is_whole: bool,
    notes: list[str],
) -> list[str]:
    """The first rows of a sorted log may mislead, so a sure name is never overruled by those alone."""
    flaws = {name: guesses.flaw_as_id(free[name].values) for name in names}
    if not names or not (flaw := flaws[first := names[0]]):
        return [name for name in names if not flaws[name]]
    sound = [
        name
        for name in names
        if not (flaws[name] or ranks[name].empty or guesses.is_no_id(free[name].values, is_whole))
    ]
    found = f"{first!r} is named like the {role}, but {flaw}{'' if is_whole else ' at the start of the log'}"
    # In a short log, the true IDs may hardly repeat.
    certain = flaw != guesses.NEVER_REPEATS or (role == "item" and guesses.only_rises(free[first].values))
    if sound and (ranks[first].weak_name or (certain and is_whole and not ranks[sound[0]].weak_name)):
        notes.append(f"{found}, so {sound[0]!r} was taken. If that is wrong, pass --{role}-col.")
        return sound
    if sound or ranks[first].weak_name:
        rival = f" So {sound[0]!r} could be the {role}." if sound else ""
        raise InputError(f"{found}.{rival} Choose with --{role}-col; the columns are {', '.join(free)}.")
    notes.append(f"{found}. If it is not the {role}, pass --{role}-col.")
    return [first]


def _date_and_clock(chosen: str, leaf: Leaf, others: dict[str, Leaf]) -> tuple[str, str] | None:
    """Two columns such as `order_date` and `order_time`, of which `chosen` is one."""
    for name, other in others.items():
        for (date, dates), (clock, clocks) in permutations([(chosen, leaf.values), (name, other.values)]):
            named = "date" in squeeze(date) and squeeze(clock) in (
                squeeze(date).replace("date", "time"),
                "time",
            )
            if (
                named
                and not _DURATION.search(squeeze(clock))
                and guesses.holds_clocks(clocks)
                and guesses.holds_bare_dates(dates)
            ):
                return date, clock
    return None


def _ranked(free: dict[str, Leaf], role: str) -> dict[str, _Rank]:
    ranks = {}
    anonymous = [leaf for name, leaf in free.items() if re.fullmatch(ANONYMOUS, squeeze(name.split(".")[-1]))]
    # A visitor's ID is the better one if it covers the rows from before they signed in.
    too_empty = max([0.1, *(0.9 * guesses.filled_share(leaf.values) for leaf in anonymous)]) * (
        role == "user"
    )
    for name, leaf in free.items():
        # MongoDB wraps a value in its type.
        whole = re.sub(r"\.\$(oid|date|number\w+)", "", name)
        *above, last = whole.replace("s.", ".").split(".")
        forms = [(False, whole), *([(True, above[-1] + last), (True, last)] if above else [])]
        tiers = enumerate(ROLE_PATTERNS[role])
        fitting = [
            (nested, tier)
            for tier, each in tiers
            for nested, form in forms
            if re.fullmatch(each, squeeze(form))
        ]
        # The date of a record beside the events, as in `item.date`, is not their time.
        if role == "time" and not leaf.lists:
            fitting = [
                at for at in fitting if not at[0] or (at[1] == 0 and guesses.holds_times(leaf.values, True))
            ]
        if fitting and not holds_records(leaf.values):
            (nested, tier), empty = min(fitting), guesses.filled_share(leaf.values) <= too_empty
            ranks[name] = _Rank(empty, bool(leaf.lists), tier > 1 and role != "time", nested, tier)
    return ranks


def _time_by_values(
    free: dict[str, Leaf], has_header: bool, ids: list[pa.Array], notes: list[str]
) -> str | None:
    # A nested field would change the columns of the result, so it takes a name that says what it is.
    plain = (name for name, leaf in free.items() if not leaf.path or re.search("(?i)time|date", name))
    columns = {name: free[name].values for name in plain if not pa.types.is_nested(free[name].values.type)}
    chosen = [name for name, values in columns.items() if pa.types.is_timestamp(values.type)]
    possible = [name for name, values in columns.items() if guesses.holds_times(values, leniently=True)]
    if len(chosen) != 1 and has_header:
        dated = (
            name
            for name in possible
            if guesses.holds_times(columns[name], guesses.is_named_like_a_time(name))
        )
        chosen = [name for name in dated if guesses.can_time_events(columns[name], ids)]
    elif len(chosen) != 1:
        # From the right, as long numeric IDs can look like epoch times.
        chosen = [
            name for name in possible[::-1] if guesses.holds_times(columns[name], name != next(iter(columns)))
        ]
    if chosen:
        notes.append(
            f"Guessed from its values that {chosen[0]!r} is the time. If not, pass --ignore {chosen[0]!r}."
        )
    elif possible:
        notes.append(
            f"No column was taken for the time. If it is {' or '.join(map(repr, possible))}, pass --time-col."
        )
    return next(iter(chosen), None)
