"""Finds which columns hold the user, the item and the time: by flags, names, values and position."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.errors import InputError, Message, no_such_column, private_cell
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.logs.formats.cells import all_match, as_text, is_text
from ruleagent.logs.formats.column_names import (
    ANONYMOUS,
    ROLE_PATTERNS,
    is_field_of,
    match_case,
    normalize_name,
)
from ruleagent.logs.formats.records import Leaf, holds_records
from ruleagent.logs.formats.table import DEFAULT_NAMES, RawTable
from ruleagent.logs.times import (
    DATE_IN_DIGITS,
    MAX_BAD_SHARE,
    MIDNIGHT,
    MONTH_NAME,
    count_ambiguous_dates,
    likely_orders,
)

# In the metadata of an Arrow or Parquet table.
ROLES_KEY = b"ruleagent.columns"
_MONTH = f"(?i:{MONTH_NAME})[a-z]*"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d )|"
    rf"([A-Z][a-z]+,? )?({_MONTH}\.? +\d\d?,? \d\d|\d\d?[-/ ]{_MONTH}[-/ ]\d\d))"
)
# These could be IDs or versions, unless the name says otherwise.
_PERHAPS_TIME = rf"^([89]|1\d)\d{{8}}(\d{{3}}){{0,3}}([.,]\d+)?$|^\d\d?[-/.]\d\d?[-/.]\d\d$|{DATE_IN_DIGITS}"
_TIME_OF_DAY = r"^\d\d?:\d\d(:[\d.]+)?( ?[AaPp][Mm])?$"
_TIME_NAME = r"(?i:time|date|stamp|epoch|when|created|(^|[\W_])(ts|dt|at|on|dat|day|ms)$)|[a-z]At$"
_DURATION_NAME = r"(watch|play|listen|view|read|dwell|run)(ing)?time"
_RATING = r"[0-5](\.\d+)?|([6-9]|10)\.\d+"
# Fewer cells than these say too little of whether a column holds IDs, or lists.
_LEAST_ROWS, _LEAST_LISTS = 50, 10
# Not quite all, as even a row's own ID comes twice where the row does.
_NEARLY_ALL = 0.98
_NEVER_REPEATS = "differs in nearly every row"


@dataclass(frozen=True)
class Roles:
    """The names of the columns that hold a log's user, item and time."""

    user: str
    item: str
    time: str | None
    # The time of day, where `time` has only the date.
    clock: str | None = None

    @property
    def names(self) -> list[str]:
        """The columns that have a role."""
        return list(filter(None, self.by_role().values()))

    def by_role(self) -> dict[str, str | None]:
        """From each role to its column. The clock is left out if there is none."""
        return {role: name for role, name in asdict(self).items() if name or role != "clock"}


class _Rank(NamedTuple):
    """The sort key of a column whose name fits a role. The least is the likeliest."""

    empty: bool
    in_a_list: bool
    weak_name: bool
    nested: bool
    tier: int


def find_roles(
    head: RawTable, leaves: Mapping[str, Leaf], settings: Settings, is_whole: bool
) -> tuple[Roles, list[str]]:
    """Finds the user, item and time in a log's first rows (all, if `is_whole`), with notes on any guess."""
    given = {"item": settings.item_col, "user": settings.user_col, "time": settings.time_col}
    if not any(given.values()):
        given |= _roles_in_metadata(head, timeless=given["time"] == NO_COLUMN, ignored=settings.ignore)
    given["clock"] = settings.clock_col or given.get("clock")
    has_header = head.has_header and head.column_names[:2] != DEFAULT_NAMES
    found, notes = {role: match_case(name, leaves) for role, name in given.items() if name}, list[str]()
    private = {name for name in leaves if is_field_of(settings.ignore, name)} - set(found.values())
    leaves = {name: leaf for name, leaf in leaves.items() if name not in private}
    if absent := [name for name in found.values() if name not in leaves]:
        raise no_such_column(absent[0], leaves)
    if len(set(found.values())) < len(found):
        raise InputError("One column was named for two roles. User, item and time need a column each.")

    def candidates(role: str) -> dict[str, Leaf]:
        """The columns still free for a role. Only the item unnests a list, and parallel ones come along."""
        item = leaves.get(found.get("item", ""))
        taken = (*found.values(), *(match_case(name, leaves) for name in settings.ignore))
        return {
            name: leaf
            for name, leaf in leaves.items()
            if name not in taken and (role == "item" or not leaf.lists or (item and leaf.aligns_with(item)))
        }

    for role in ("item", "user", *["time"] * (given["time"] is None)):
        if role not in found and (named := _choose_by_name(candidates(role), role, is_whole, notes)):
            found[role] = named
    unnamed = [role for role in ("user", "item") if role not in found]
    if "time" not in found and given["time"] is None and len(candidates("item")) > len(unnamed):
        ids = [leaves[name].values for name in found.values()]
        if time := _guess_time_column(candidates("time"), has_header, ids, notes):
            found["time"] = time
    if "time" in found and "clock" not in found:
        pair = _find_date_and_clock(found["time"], leaves[found["time"]], candidates("time"))
        if pair and pair[0] != given["time"]:
            notes[:] = [note for note in notes if not note.endswith("--time-col.")]
            notes.append(f"Took the date from {pair[0]!r}, and the time of day from {pair[1]!r}.")
            found["time"], found["clock"] = pair
    # A record that holds a role is split into its fields, so it cannot have one itself.
    opened = {record for name in found.values() for record in leaves[name].path}
    free = {name: leaf for name, leaf in candidates("item").items() if name not in opened}
    options = {name: leaf.values for name, leaf in free.items() if leaf.path in ((), (name,))}
    likely = [name for name, values in options.items() if unnamed and not _is_unlikely_id(values, is_whole)]
    # Position says little in a wide table.
    if unnamed and (len(likely) < len(unnamed) or (has_header and head.cells.num_columns > 4)):
        flags = " and ".join(f"--{role}-col" for role in unnamed)
        raise InputError(
            f"Cannot tell which column of {head.name} is the {' and which the '.join(unnamed)}. "
            f"Pass {flags}; the columns are {', '.join(leaves)}."
        )
    for role, name in zip(unnamed, likely, strict=False):
        found[role], values = name, as_text(options[name]).drop_null()
        example = Message(" (such as ", private_cell(values[0].as_py(), name), ")") if len(values) else ""
        guessed = f"Guessed from its position that {name!r} is the {role}"
        notes.append(Message(guessed, example, f". If not, pass --{role}-col."))
    if cell := _find_list_in_text(leaves[found["item"]].values):
        remedy = ". Write them as JSON lists or with one item a row, or name another column with --item-col."
        raise InputError(
            f"{found['item']} holds lists packed into text, such as ", private_cell(cell), remedy
        )
    for role, name in found.items():
        if role != "clock" and (empty := 1 - _filled_share(leaves[name].values)) > 0.5:
            remedy = f"Another can be named with --{role}-col."
            notes.append(f"The {role} column {name!r} is {empty:.0%} empty. {remedy}")
    clock = found.get("clock") if "time" in found else None
    return Roles(found["user"], found["item"], found.get("time"), clock), notes


def _roles_in_metadata(table: RawTable, timeless: bool, ignored: tuple[str, ...]) -> dict[str, str]:
    """The roles that `apply` noted in a table that it wrote, if they still fit."""
    try:
        noted = json.loads((table.cells.schema.metadata or {})[ROLES_KEY])
        roles = {role: noted[role] or NO_COLUMN for role in ("user", "item", *["time"] * (not timeless))}
        roles["clock"] = noted.get("clock", NO_COLUMN)
    except (LookupError, TypeError, ValueError):
        return {}
    usable = [name for name in (*table.column_names, NO_COLUMN) if name not in ignored]
    return roles if all(name in usable for name in roles.values()) else {}


def _choose_by_name(free: dict[str, Leaf], role: str, is_whole: bool, notes: list[str]) -> str | None:
    """The column whose name best fits a role, if any does. Refuses a tie, and notes the runner-up."""
    ranks = _rank_names(free, role)
    names = list(ranks) if role == "time" else _screen_id_columns(ranks, free, role, is_whole, notes)
    chosen, other, *_ = [*names, None, None]
    if chosen and other:
        tied = ranks[chosen] == ranks[other] and role != "time"
        if tied and not _are_one_to_one(free[chosen].values, free[other].values):
            raise InputError(f"Both {chosen!r} and {other!r} could be the {role}. Choose with --{role}-col.")
        notes.append(f"Took {chosen!r} for the {role}. To use {other!r}, pass --{role}-col.")
    return chosen


def _rank_names(free: dict[str, Leaf], role: str) -> dict[str, _Rank]:
    """The columns whose name fits a role, with their ranks, from the likeliest down."""
    ranks = {}
    anonymous = [
        leaf for name, leaf in free.items() if re.fullmatch(ANONYMOUS, normalize_name(name.split(".")[-1]))
    ]
    # A visitor's ID is the better one if it covers the rows from before they signed in.
    too_empty = max([0.1, *(0.9 * _filled_share(leaf.values) for leaf in anonymous)]) * (role == "user")
    for name, leaf in free.items():
        # MongoDB wraps a value in its type.
        whole = re.sub(r"\.\$(oid|date|number\w+)", "", name)
        *above, last = whole.replace("s.", ".").split(".")
        forms = [(False, whole), *([(True, above[-1] + last), (True, last)] if above else [])]
        fitting = [
            (nested, tier)
            for tier, pattern in enumerate(ROLE_PATTERNS[role])
            for nested, form in forms
            if re.fullmatch(pattern, normalize_name(form))
        ]
        # The date of a record beside the events, as in `item.date`, is not their time.
        if role == "time" and not leaf.lists:
            fitting = [at for at in fitting if not at[0] or (at[1] == 0 and _holds_times(leaf.values))]
        if fitting and not holds_records(leaf.values):
            (nested, tier), empty = min(fitting), _filled_share(leaf.values) <= too_empty
            ranks[name] = _Rank(empty, bool(leaf.lists), tier > 1 and role != "time", nested, tier)
    return dict(sorted(ranks.items(), key=lambda entry: entry[1]))


def _screen_id_columns(
    ranks: dict[str, _Rank], free: dict[str, Leaf], role: str, is_whole: bool, notes: list[str]
) -> list[str]:
    """Those of the ranked columns whose values could be users or items. Refuses if that is in doubt."""
    flaws = {name: _why_not_an_id(free[name].values) for name in ranks}
    if not ranks or not (flaw := flaws[first := next(iter(ranks))]):
        return [name for name in ranks if not flaws[name]]
    filled = (name for name in ranks if not flaws[name] and not ranks[name].empty)
    sound = [name for name in filled if not _is_unlikely_id(free[name].values, is_whole)]
    found = f"{first!r} is named like the {role}, but {flaw}{'' if is_whole else ' at the start of the log'}"
    # In a short log, the true IDs may hardly repeat.
    certain = flaw != _NEVER_REPEATS or (role == "item" and _is_serial_number(free[first].values))
    # The first rows of a sorted log may mislead, so a sure name is never overruled by those alone.
    if sound and (ranks[first].weak_name or (certain and is_whole and not ranks[sound[0]].weak_name)):
        notes.append(f"{found}, so {sound[0]!r} was taken. If that is wrong, pass --{role}-col.")
        return sound
    if sound or ranks[first].weak_name:
        rival = f" So {sound[0]!r} could be the {role}." if sound else ""
        raise InputError(f"{found}.{rival} Choose with --{role}-col; the columns are {', '.join(free)}.")
    notes.append(f"{found}. If it is not the {role}, pass --{role}-col.")
    return [first]


def _find_date_and_clock(chosen: str, leaf: Leaf, others: dict[str, Leaf]) -> tuple[str, str] | None:
    """A date column and its time of day, such as `order_date` and `order_time`, of which `chosen` is one."""
    for name, other in others.items():
        for (date, dates), (clock, clocks) in permutations([(chosen, leaf.values), (name, other.values)]):
            date_name, clock_name = normalize_name(date), normalize_name(clock)
            paired = "date" in date_name and clock_name in (date_name.replace("date", "time"), "time")
            if not paired or re.search(_DURATION_NAME, clock_name):
                continue
            only_days = _holds_times(dates) and _nearly_all_match(dates, f"^[^:]+$|{MIDNIGHT}")
            if only_days and _nearly_all_match(clocks, _TIME_OF_DAY):
                return date, clock
    return None


def _guess_time_column(
    free: dict[str, Leaf], has_header: bool, ids: list[pa.Array], notes: list[str]
) -> str | None:
    """The column whose values look like the events' times, if any. Notes the guess, or the candidates."""
    # A nested field would change the columns of the result, so it takes a name that says what it is.
    plain = (name for name, leaf in free.items() if not leaf.path or re.search("(?i)time|date", name))
    columns = {name: free[name].values for name in plain if not pa.types.is_nested(free[name].values.type)}
    chosen = [name for name, values in columns.items() if pa.types.is_timestamp(values.type)]
    possible = [name for name, values in columns.items() if _holds_times(values)]
    dates = [name for name in possible if _nearly_all_match(columns[name], _DATE)]
    if len(chosen) != 1 and has_header:
        likely = (name for name in possible if name in dates or re.search(_TIME_NAME, name))
        chosen = [name for name in likely if _could_be_event_time(columns[name], ids)]
    elif len(chosen) != 1:
        # From the right, as long numeric IDs can look like epoch times.
        chosen = [name for name in possible[::-1] if name in dates or name != next(iter(columns))]
    if chosen:
        remedy = f"If not, pass --ignore {chosen[0]!r}."
        notes.append(f"Guessed from its values that {chosen[0]!r} is the time. {remedy}")
    elif possible:
        options = " or ".join(map(repr, possible))
        notes.append(f"No column was taken for the time. If it is {options}, pass --time-col.")
    return next(iter(chosen), None)


def _filled_share(values: pa.Array) -> float:
    """The share of a column's cells that are not missing."""
    cells = as_text(values) if is_text(values.type) else values
    return float(1 - cells.is_null(nan_is_null=True).true_count / len(values)) if len(values) else 1


def _sample_texts(values: pa.Array) -> pa.Array:
    """Up to 1,000 evenly spaced cells as text, less the missing ones."""
    return as_text(values[:: len(values) // 1000 + 1]).drop_null()


def _nearly_all_match(values: pa.Array, pattern: str) -> bool:
    """Whether a regular expression matches all but a few in a sample of a column's filled cells."""
    texts = _sample_texts(values)
    found = pc.match_substring_regex(texts, pattern).true_count
    return bool(found >= max(len(texts) - max(MAX_BAD_SHARE * len(texts), 1), len(texts) / 2 + 0.5))


def _holds_times(values: pa.Array) -> bool:
    """Whether nearly all of a column's filled cells are dates, or could be epoch times."""
    return _nearly_all_match(values, f"{_DATE}|{_PERHAPS_TIME}")


def _could_be_event_time(values: pa.Array, ids: list[pa.Array]) -> bool:
    """Whether times are filled, unambiguous, and not fixed for each user or item, as release dates are."""
    has_gaps = _filled_share(values) < 1 - MAX_BAD_SHARE
    if has_gaps or len(likely_orders(count_ambiguous_dates(as_text(values)))) == 2:
        return False
    repeating = (keys for keys in ids if 2 * len(pc.unique(as_text(keys))) < len(keys) == len(values))
    return not any(_determines(keys, values) for keys in repeating)


def _determines(keys: pa.Array, values: pa.Array) -> bool:
    """Whether rows with the same key always have the same value."""
    both = pa.table({"key": as_text(keys), "value": as_text(values)})
    return len(pc.unique(both["key"])) == len(both.group_by(both.column_names).aggregate([]))


def _are_one_to_one(one: pa.Array, other: pa.Array) -> bool:
    """Whether two columns tell the same rows apart, as a product's ID and its SKU do."""
    comparable = _LEAST_ROWS <= len(one) == len(other) and one.null_count == other.null_count
    return comparable and _determines(one, other) and _determines(other, one)


def _why_not_an_id(values: pa.Array) -> str | None:
    """Why a log would leave nothing to learn with this column as its user or its item, if it would."""
    if len(texts := as_text(values).drop_null()) < _LEAST_ROWS:
        return None
    if (distinct := len(pc.unique(texts))) == 1:
        return "is the same in every row"
    if distinct > _NEARLY_ALL * len(texts):
        return _NEVER_REPEATS
    # As the lines of orders do: 1, 2, 3, 1, 1, 2.
    lines = np.asarray(texts.cast(pa.int64())) if all_match(texts, r"^\d{1,4}$") else np.zeros(2)
    restarts = lines[1:] == 1
    counts = restarts | (np.diff(lines) == 1)
    is_line_number = counts.mean() > _NEARLY_ALL and restarts.mean() > MAX_BAD_SHARE
    return "only numbers the rows" if is_line_number else None


def _is_unlikely_id(values: pa.Array, is_whole: bool) -> bool:
    """Whether a column looks like a row number, an event type, a label or a rating, rather than an ID."""
    if len(values) < _LEAST_ROWS:
        return False
    distinct = pc.unique(as_text(values)).drop_null().to_pylist()
    ratings = len(distinct) > 1 and all(re.fullmatch(_RATING, text) for text in distinct)
    # The start of a sorted log may have few IDs.
    if is_row_number(values) or (is_whole and (ratings or _why_not_an_id(values))):
        return True
    return len(distinct) <= 6 and ({*distinct} <= {"-1", "0", "1"} or not re.search(r"\d", "".join(distinct)))


def is_row_number(values: pa.Array) -> bool:
    """Whether a column counts up in steps of one, from 0 or from 1."""
    texts = as_text(values)
    return any(texts.equals(pa.array(np.arange(len(texts)) + first).cast(texts.type)) for first in (0, 1))


def _is_serial_number(values: pa.Array) -> bool:
    """Whether a column holds whole numbers that never fall from one row to the next."""
    texts = as_text(values).drop_null()
    return all_match(texts, r"^\d{1,18}$") and bool((np.diff(np.asarray(texts.cast(pa.int64()))) >= 0).all())


def _find_list_in_text(values: pa.Array) -> str | None:
    """An example cell, if a column holds lists of IDs as delimited text, such as "3|7|9"."""
    texts = _sample_texts(values).to_pylist() if is_text(values.type) else []
    if bracketed := [text for text in texts if re.match(r"\[['\"].*\]$|\{[^{}\s]+,[^{}]+\}$", text)]:
        return str(bracketed[0]) if 5 * len(bracketed) > len(texts) else None
    split = (re.split(r"\s*[,;|]\s*|(?<=\d)\s+(?=\S*\d)", text.strip("[]{}()")) for text in texts)
    lists = {text: parts for text, parts in zip(texts, split, strict=True) if len(parts) > 1}
    lengths, listed = list(map(len, lists.values())), sum(text in lists for text in texts)
    if len(texts) < _LEAST_LISTS or 5 * listed <= len(texts) or max(lengths) < 3:
        return None
    # In lists, unlike in IDs that have parts, the same texts turn up both first and later.
    later = {part for parts in lists.values() for part in parts[1:]}
    shared = np.mean([parts[0] in later for parts in lists.values()])
    unlike_names = np.ptp(lengths) and all(re.fullmatch(r"'?[A-Za-z]?\d[-\d]*'?", part) for part in later)
    return next(iter(lists)) if shared > 0.5 or unlike_names else None
