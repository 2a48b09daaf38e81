"""What a column's values say of its role."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.data.dates import MIDNIGHT, doubtful_days, likely_orders
from ruleagent.data.times import DATE_IN_DIGITS, FEW
from ruleagent.io.cells import all_match, as_text, is_text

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
