"""Which columns hold the user, the item and the time."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.data import guesses
from ruleagent.io.cells import as_text
from ruleagent.io.column_names import ANONYMOUS, MADE_UP_NAMES, ROLE_PATTERNS, squeeze
from ruleagent.io.nested import Leaf
from ruleagent.io.table import RawTable

# In the metadata of an Arrow or Parquet table.
ROLES_KEY = b"ruleagent.columns"


@dataclass(frozen=True)
class Roles:
    user: str
    item: str
    time: str | None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.user, self.item, self.time) if name is not None]


def find_roles(head: RawTable, leaves: Mapping[str, Leaf], settings: Settings) -> tuple[Roles, list[str]]:
    """From a log's first rows: the roles, and notes on whatever was guessed."""
    given = {"item": settings.item_col, "user": settings.user_col, "time": settings.time_col}
    if not any(given.values()):
        given |= _remembered(head, timeless=given["time"] == NO_COLUMN, ignored=settings.ignore)
    has_header = head.has_header and head.cells.column_names[:2] != MADE_UP_NAMES
    found, notes = {role: name for role, name in given.items() if name}, list[str]()
    for name in found.values():
        if name not in leaves:
            raise no_such_column(name, leaves)
    if len(set(found.values())) < len(found):
        raise InputError("One column was named for two roles. User, item and time need a column each.")

    def free(role: str) -> dict[str, Leaf]:
        """Only the item opens a list unasked. Its other fields, and lists that run beside it, come along."""
        item, taken = leaves.get(found.get("item", "")), (*found.values(), *settings.ignore)
        return {
            name: leaf
            for name, leaf in leaves.items()
            if name not in taken and (role == "item" or not leaf.lists or (item and leaf.goes_with(item)))
        }

    for role in [role for role in given if role not in found and (role, given[role]) != ("time", NO_COLUMN)]:
        if named := _by_name(free(role), role, notes):
            found[role] = named
    unnamed = [role for role in ("user", "item") if role not in found]
    if "time" not in found and given["time"] is None and len(free("item")) > len(unnamed):
        ids = [leaves[name].values for name in found.values()]
        if time := _time_by_values(free("time"), has_header, ids, notes):
            found["time"] = time
    options = {name: leaf.values for name, leaf in free("item").items() if leaf.path in ((), (name,))}
    # Position says little in a wide table.
    if unnamed and (len(options) < len(unnamed) or (has_header and head.cells.num_columns > 4)):
        flags = " and ".join(f"--{role}-col" for role in unnamed)
        raise InputError(
            f"Cannot tell which column of {head.name} is the {' and which the '.join(unnamed)}. "
            f"Pass {flags}; the columns are {', '.join(leaves)}."
        )
    likely = [name for name, values in options.items() if unnamed and not guesses.is_no_id(values)]
    for role, name in zip(unnamed, likely if len(likely) >= len(unnamed) else options, strict=False):
        found[role], values = name, pc.unique(as_text(options[name])).drop_null()
        glimpse = f" (such as {values[0].as_py()[:40]!r})" if len(values) else ""
        notes.append(
            f"Guessed from its position that {name!r} is the {role}{glimpse}. If not, pass --{role}-col."
        )
    if cell := guesses.packed_list(leaves[found["item"]].values):
        raise InputError(
            f"{found['item']} holds lists packed into text, such as {cell[:60]!r}. Write them as JSON lists "
            "or with one item a row, or name another column with --item-col."
        )
    for role, name in found.items():
        if (empty := 1 - guesses.filled_share(leaves[name].values)) > 0.5:
            notes.append(
                f"The {role} column {name!r} is {empty:.0%} empty. Another can be named with --{role}-col."
            )
    return Roles(found["user"], found["item"], found.get("time")), notes


def _remembered(table: RawTable, timeless: bool, ignored: tuple[str, ...]) -> dict[str, str]:
    """The roles that `apply` noted in a table that it wrote, if they still fit."""
    try:
        noted = json.loads((table.cells.schema.metadata or {})[ROLES_KEY])
        roles = {role: noted[role] or NO_COLUMN for role in ("user", "item", *["time"] * (not timeless))}
    except (LookupError, TypeError, ValueError):
        return {}
    usable = [name for name in (*table.cells.column_names, NO_COLUMN) if name not in ignored]
    return roles if all(name in usable for name in roles.values()) else {}


def _by_name(free: dict[str, Leaf], role: str, notes: list[str]) -> str | None:
    """An empty column comes last, and a nested one after those that are not."""
    ranks: dict[str, tuple[bool, bool, bool, int]] = {}
    anonymous = any(re.fullmatch(ANONYMOUS, squeeze(each)) for each in free)
    too_empty = 0 if role != "user" else 0.5 if anonymous else 0.1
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
        if fitting and not pa.types.is_struct(leaf.values.type):
            ranks[name] = (guesses.filled_share(leaf.values) <= too_empty, bool(leaf.lists), *min(fitting))
    chosen, other, *_ = [*sorted(ranks, key=ranks.__getitem__), None, None]
    if chosen and other:
        if ranks[chosen] == ranks[other] and role != "time":
            raise InputError(f"Both {chosen!r} and {other!r} could be the {role}. Choose with --{role}-col.")
        notes.append(f"Took {chosen!r} for the {role}. To use {other!r}, pass --{role}-col.")
    return chosen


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
