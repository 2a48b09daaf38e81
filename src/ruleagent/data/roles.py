"""Which columns hold the user, the item and the time."""

import json
import re
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.data.times import looks_like_time
from ruleagent.io.cells import as_text, is_text, plain_array
from ruleagent.io.column_names import MADE_UP_NAMES, ROLE_PATTERNS, squeeze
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


def find_roles(table: RawTable, settings: Settings) -> tuple[Roles, list[str]]:
    """The roles, and notes on whatever was guessed."""
    given = {"user": settings.user_col, "item": settings.item_col, "time": settings.time_col}
    names = table.cells.column_names
    if not any(given.values()):
        given |= _remembered(table, timeless=given["time"] == NO_COLUMN, ignored=settings.ignore)
    table = replace(table, has_header=table.has_header and names[:2] != MADE_UP_NAMES)
    found = {role: name for role, name in given.items() if name}
    timeless = given["time"] == NO_COLUMN
    for name in found.values():
        if name not in names:
            raise no_such_column(name, names)
    if len(set(found.values())) < len(found):
        raise InputError("One column was named for two roles. User, item and time need a column each.")

    def free() -> list[str]:
        return [name for name in names if name not in found.values() and name not in settings.ignore]

    notes: list[str] = []
    for role in ROLE_PATTERNS:
        if (
            role not in found
            and not (timeless and role == "time")
            and (named := _by_name(free(), role, notes))
        ):
            found[role] = named
    if (
        "time" not in found
        and not timeless
        and (time := _time_by_content(table, free(), spare=2 - len(found)))
    ):
        found["time"] = time
        notes.append(f"Guessed from its values that {time!r} is the time. If not, pass --ignore {time!r}.")

    unnamed = [role for role in ("user", "item") if role not in found]
    # Position says little in a wide table.
    if unnamed and (len(free()) < len(unnamed) or (table.has_header and len(names) > 4)):
        flags = " and ".join(f"--{role}-col" for role in unnamed)
        raise InputError(
            f"Cannot tell which column of {table.name} is the {' and which the '.join(unnamed)}. "
            f"Pass {flags}; the columns are {', '.join(names)}."
        )
    for role in unnamed:
        found[role] = free()[0]
        notes.append(
            f"Guessed from its position that {found[role]!r} is the {role}{_glimpse(table, found[role])}. "
            f"If not, pass --{role}-col."
        )
    for role, name in found.items():
        if (empty := _empty_share(table.cells[name])) > 0.5:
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


def _empty_share(column: pa.ChunkedArray) -> float:
    array = plain_array(column)
    return float(
        (as_text(array) if is_text(array.type) else array).is_null(nan_is_null=True).true_count
        / max(len(array), 1)
    )


def _glimpse(table: RawTable, name: str) -> str:
    values = pc.unique(as_text(plain_array(table.cells[name]))).drop_null()
    return f" ({len(values):,} values, such as {values[0].as_py()[:40]!r})" if len(values) else ""


def _by_name(free: list[str], role: str, notes: list[str]) -> str | None:
    tiers = [
        [name for name in free if re.fullmatch(pattern, squeeze(name))] for pattern in ROLE_PATTERNS[role]
    ]
    candidates = list(dict.fromkeys(name for tier in tiers for name in tier))
    if not candidates:
        return None
    best = next(tier for tier in tiers if tier)
    if len(best) > 1 and role != "time":
        raise InputError(f"Both {best[0]!r} and {best[1]!r} could be the {role}. Choose with --{role}-col.")
    if len(candidates) > 1:
        chosen, other = candidates[:2]
        notes.append(f"Took {chosen!r} for the {role}. To use {other!r}, pass --{role}-col.")
    return candidates[0]


def _time_by_content(table: RawTable, free: list[str], spare: int) -> str | None:
    typed = [name for name in free if pa.types.is_timestamp(table.cells[name].type)]
    if len(typed) == 1:
        return typed[0]
    if table.has_header:
        return None
    # Searched from the right, as long numeric IDs can look like epoch times.
    likely = [
        name for name in reversed(free) if looks_like_time(plain_array(table.cells[name]), name != free[0])
    ]
    return likely[0] if likely and len(free) > spare else None
