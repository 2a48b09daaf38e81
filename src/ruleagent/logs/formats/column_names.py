"""The names that logs give to users, items and times. They also tell a header from a first row."""

import re
from collections.abc import Collection, Iterable

# A file with no header gets these, and keeps them when it is written out again.
MADE_UP_NAMES = ["column1", "column2"]
_ID = "(id|ids|idx|index|key|no|num|number|code|uuid)?"
# What analytics tools call a visitor who has not signed in.
ANONYMOUS = "(userpseudo|anonymous|distinct|fullvisitor)id"
# For each role, patterns over a name's letters and digits, from the surest to the weakest.
ROLE_PATTERNS = {
    "user": (
        f"user{_ID}|uid",
        f"(customer|visitor|member|reviewer|account|client|shopper|buyer|viewer|listener|reader|player){_ID}",
        f"username|(session|profile|person|cust){_ID}|.*userid",
        ANONYMOUS,
    ),
    "item": (
        f"item{_ID}|iid",
        f"(product|movie|video|track|song|book|game|article|news|content|stock|listing){_ID}|sku|asin|isbn",
        f"(artist|album|business|venue|place|poi|anime|recipe|post|page|offer|ad|app|course){_ID}|.*itemid|aid",
        "(item|product|movie|video|track|song|book|game)(name|title)",
    ),
    "time": (
        "(event|unix)?(timestamp|datetime|time|ts)(s|ms|us|ns|utc)?",
        "(event)?date|.+timestamp|(created|occurred|clicked|viewed|played|rated|purchased)at|t",
        "(invoice|order|purchase|transaction|review|unixreview|click|view|rating|created)(date|time|datetime)",
    ),
}
TITLE_PATTERNS = (
    "(item|product|movie|video|track|song|book|game|article)?title",
    "(item|product|movie|video|track|song|book|game|article|display)?name|headline",
)


def squeeze(name: str) -> str:
    """A name's letters and digits in lower case, less a type suffix such as `:token`."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r":(token|float)(_seq)?$", "", name.casefold()))


def names_a_role(name: str) -> bool:
    return any(
        re.fullmatch(pattern, squeeze(name)) for tiers in ROLE_PATTERNS.values() for pattern in tiers[:2]
    )


def as_spelled(name: str, names: Collection[str]) -> str:
    """The one of `names` that is meant. Case counts only where it tells two of them apart."""
    if name in names:
        return name
    alike = [each for each in names if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def covered_by(ignored: Collection[str], names: Iterable[str]) -> tuple[str, ...]:
    """The `names` that `--ignore` stands for.

    With a column go its namesakes in side tables and records, its own fields, and a record that holds it.
    """
    paths = [f".{each.casefold()}." for each in ignored]

    def is_covered(own: str) -> bool:
        return any(path in own or path.startswith(own) for path in paths)

    return tuple(name for name in names if is_covered(f".{name.casefold()}."))


def is_field_of(records: Collection[str], name: str) -> bool:
    """The name of a field can be as private as a cell, where a record is keyed by people."""
    return name.casefold().startswith(tuple(f"{each.casefold()}." for each in records))
