"""Which columns hold the user, the item and the time."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, Message, no_such_column, quoted
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.logs.dates import MIDNIGHT, doubtful_days, likely_orders
from ruleagent.logs.formats.cells import all_match, as_text, is_text
from ruleagent.logs.formats.column_names import (
    ANONYMOUS,
    MADE_UP_NAMES,
    ROLE_PATTERNS,
    as_spelled,
    is_field_of,
    squeeze,
)
from ruleagent.logs.formats.nested import Leaf, holds_records
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.times import DATE_IN_DIGITS, FEW

# MERGED What a column's values say of its role.

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d )|"
    rf"([A-Z][a-z]+,? )?({_MONTH}\.? +\d\d?,? \d\d|\d\d?[-/ ]{_MONTH}[-/ ]\d\d))"
)
# These could be IDs or versions, unless the name says otherwise.
_PERHAPS_TIME = rf"^([89]|1\d)\d{{8}}(\d{{3}}){{0,3}}([.,]\d+)?$|^\d\d?[-/.]\d\d?[-/.]\d\d$|{DATE_IN_DIGITS}"
_TIME_WORD = re.compile(
    r"(?i:time|date|stamp|epoch|when|created|(^|[\W_])(ts|dt|at|on|dat|day|ms)$)|[a-z]At$"
)
_LEAST_ROWS, _LEAST_LISTS, _SAMPLE = 50, 10, 1000
# Even a row's own ID comes twice where the row does.
_NEARLY_ALL = 0.98
NEVER_REPEATS = "differs in nearly every row"
_RATING = r"[0-5](\.\d+)?|([6-9]|10)\.\d+"


def filled_share(values: pa.Array) -> float:
    cells = as_text(values) if is_text(values.type) else values
    return float(1 - cells.is_null(nan_is_null=True).true_count / len(values)) if len(values) else 1


def is_named_like_a_time(name: str) -> bool:
    return bool(_TIME_WORD.search(name))


def holds_times(values: pa.Array, leniently: bool) -> bool:
    """Whether nearly all of the cells that are filled are dates or, `leniently`, could be epoch times."""
    return _nearly_all(values, f"{_DATE}|{_PERHAPS_TIME}" if leniently else _DATE)


def can_time_events(values: pa.Array, ids: list[pa.Array]) -> bool:
    """It is filled, reads one way only, and is no fact about the user or the item, such as a release date."""
    if filled_share(values) < 1 - FEW or len(likely_orders(doubtful_days(as_text(values)))) == 2:
        return False
    tables = (
        pa.table([as_text(each), as_text(values)], ["id", "time"]) for each in ids if len(each) == len(values)
    )
    counts = (
        (len(pc.unique(each["id"])), len(each.group_by(["id", "time"]).aggregate([]))) for each in tables
    )
    return not any(pairs == distinct < len(values) / 2 for distinct, pairs in counts)


def holds_clocks(values: pa.Array) -> bool:
    return _nearly_all(values, r"^\d\d?:\d\d(:[\d.]+)?( ?[AaPp][Mm])?$")


def holds_bare_dates(values: pa.Array) -> bool:
    return holds_times(values, leniently=True) and _nearly_all(values, f"^[^:]+$|{MIDNIGHT}")


def _nearly_all(values: pa.Array, pattern: str) -> bool:
    """Of the cells that are filled."""
    texts = _some(values)
    found = pc.match_substring_regex(texts, pattern).true_count
    return bool(found >= max(len(texts) - max(FEW * len(texts), 1), len(texts) / 2 + 0.5))


def flaw_as_id(values: pa.Array) -> str | None:
    """Why a log would leave nothing to learn with this column as its user or its item, if it would."""
    if len(texts := as_text(values).drop_null()) < _LEAST_ROWS:
        return None
    if (distinct := len(pc.unique(texts))) == 1:
        return "is the same in every row"
    if distinct > _NEARLY_ALL * len(texts):
        return NEVER_REPEATS
    # As the lines of orders do: 1, 2, 3, 1, 1, 2.
    lines = np.asarray(texts.cast(pa.int64())) if all_match(texts, r"^\d{1,4}$") else np.zeros(2)
    restarts = lines[1:] == 1
    counts = restarts | (np.diff(lines) == 1)
    return "only numbers the rows" if counts.mean() > _NEARLY_ALL and restarts.mean() > FEW else None


def is_no_id(values: pa.Array, is_whole: bool) -> bool:
    """As a row number, an event type, a label or a rating. The start of a sorted log may have few IDs."""
    if len(values) < _LEAST_ROWS:
        return False
    distinct = pc.unique(as_text(values)).drop_null().to_pylist()
    if is_row_number(values) or (is_whole and flaw_as_id(values)):
        return True
    if is_whole and len(distinct) > 1 and all(re.fullmatch(_RATING, each) for each in distinct):
        return True
    return len(distinct) <= 6 and ({*distinct} <= {"-1", "0", "1"} or not re.search(r"\d", "".join(distinct)))


def is_row_number(values: pa.Array) -> bool:
    texts = as_text(values)
    return any(texts.equals(pa.array(np.arange(len(texts)) + first).cast(texts.type)) for first in (0, 1))


def only_rises(values: pa.Array) -> bool:
    """As the serial number of a table's rows does."""
    texts = as_text(values).drop_null()
    return all_match(texts, r"^\d{1,18}$") and bool((np.diff(np.asarray(texts.cast(pa.int64()))) >= 0).all())


def are_synonyms(one: pa.Array, other: pa.Array) -> bool:
    """Whether they tell the same rows apart, as a product's ID and its SKU do."""
    if not _LEAST_ROWS <= len(one) == len(other):
        return False
    both = pa.table([as_text(one), as_text(other)], ["one", "other"])
    pairs = len(both.group_by(both.column_names).aggregate([]))
    return all(len(pc.unique(each)) == pairs for each in both.columns) and one.null_count == other.null_count


def packed_list(values: pa.Array) -> str | None:
    """A cell, if the column holds lists as text. The same IDs then turn up both first and last in them."""
    texts = _some(values).to_pylist() if is_text(values.type) else []
    split = (re.split(r"\s*[,;|]\s*|(?<=\d)\s+(?=\S*\d)", text.strip("[]{}()")) for text in texts)
    lists = {text: parts for text, parts in zip(texts, split, strict=True) if len(parts) > 1}
    lengths = np.array(list(map(len, lists.values())))
    if bracketed := [text for text in texts if re.match(r"\[['\"].*\]$|\{[^{}\s]+,[^{}]+\}$", text)]:
        return str(bracketed[0]) if 5 * len(bracketed) > len(texts) else None
    if (
        5 * sum(text in lists for text in texts) <= len(texts)
        or len(texts) < _LEAST_LISTS
        or lengths.max() < 3
    ):
        return None
    later = {part for parts in lists.values() for part in parts[1:]}
    shared = np.mean([parts[0] in later for parts in lists.values()])
    unlike_names = np.ptp(lengths) and all(re.fullmatch(r"'?[A-Za-z]?\d[-\d]*'?", part) for part in later)
    return next(iter(lists)) if shared > 0.5 or unlike_names else None


def _some(values: pa.Array) -> pa.Array:
    return as_text(values[:: len(values) // _SAMPLE + 1]).drop_null()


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
    likely = [name for name, values in options.items() if unnamed and not is_no_id(values, is_whole)]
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
    if cell := packed_list(leaves[found["item"]].values):
        raise InputError(
            f"{found['item']} holds lists packed into text, such as ",
            quoted(cell),
            ". Write them as JSON lists or with one item a row, or name another column with --item-col.",
        )
    for role, name in found.items():
        if role != "clock" and (empty := 1 - filled_share(leaves[name].values)) > 0.5:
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
        if tied and not are_synonyms(free[chosen].values, free[other].values):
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
    flaws = {name: flaw_as_id(free[name].values) for name in names}
    if not names or not (flaw := flaws[first := names[0]]):
        return [name for name in names if not flaws[name]]
    sound = [
        name
        for name in names
        if not (flaws[name] or ranks[name].empty or is_no_id(free[name].values, is_whole))
    ]
    found = f"{first!r} is named like the {role}, but {flaw}{'' if is_whole else ' at the start of the log'}"
    # In a short log, the true IDs may hardly repeat.
    certain = flaw != NEVER_REPEATS or (role == "item" and only_rises(free[first].values))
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
                and holds_clocks(clocks)
                and holds_bare_dates(dates)
            ):
                return date, clock
    return None


def _ranked(free: dict[str, Leaf], role: str) -> dict[str, _Rank]:
    ranks = {}
    anonymous = [leaf for name, leaf in free.items() if re.fullmatch(ANONYMOUS, squeeze(name.split(".")[-1]))]
    # A visitor's ID is the better one if it covers the rows from before they signed in.
    too_empty = max([0.1, *(0.9 * filled_share(leaf.values) for leaf in anonymous)]) * (role == "user")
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
            fitting = [at for at in fitting if not at[0] or (at[1] == 0 and holds_times(leaf.values, True))]
        if fitting and not holds_records(leaf.values):
            (nested, tier), empty = min(fitting), filled_share(leaf.values) <= too_empty
            ranks[name] = _Rank(empty, bool(leaf.lists), tier > 1 and role != "time", nested, tier)
    return ranks


def _time_by_values(
    free: dict[str, Leaf], has_header: bool, ids: list[pa.Array], notes: list[str]
) -> str | None:
    # A nested field would change the columns of the result, so it takes a name that says what it is.
    plain = (name for name, leaf in free.items() if not leaf.path or re.search("(?i)time|date", name))
    columns = {name: free[name].values for name in plain if not pa.types.is_nested(free[name].values.type)}
    chosen = [name for name, values in columns.items() if pa.types.is_timestamp(values.type)]
    possible = [name for name, values in columns.items() if holds_times(values, leniently=True)]
    if len(chosen) != 1 and has_header:
        dated = (name for name in possible if holds_times(columns[name], is_named_like_a_time(name)))
        chosen = [name for name in dated if can_time_events(columns[name], ids)]
    elif len(chosen) != 1:
        # From the right, as long numeric IDs can look like epoch times.
        chosen = [name for name in possible[::-1] if holds_times(columns[name], name != next(iter(columns)))]
    if chosen:
        notes.append(
            f"Guessed from its values that {chosen[0]!r} is the time. If not, pass --ignore {chosen[0]!r}."
        )
    elif possible:
        notes.append(
            f"No column was taken for the time. If it is {' or '.join(map(repr, possible))}, pass --time-col."
        )
    return next(iter(chosen), None)
