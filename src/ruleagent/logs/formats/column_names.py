"""The names that logs give to users, items and times. They also tell a header from a first row."""

import re
from collections.abc import Collection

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


def normalize_name(name: str) -> str:
    """A name's letters and digits in lower case, less a type suffix such as `:token`."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r":(token|float)(_seq)?$", "", name.casefold()))


def names_a_role(name: str) -> bool:
    """Whether a column's name is one of the usual names for a user, an item or a time."""
    surest = (pattern for tiers in ROLE_PATTERNS.values() for pattern in tiers[:2])
    return any(re.fullmatch(pattern, normalize_name(name)) for pattern in surest)


def match_case(name: str, names: Collection[str]) -> str:
    """The one of `names` that equals `name` but for case. If none or several do, `name` itself."""
    if name in names:
        return name
    alike = [known for known in names if known.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def is_ignored(name: str, ignored: Collection[str]) -> bool:
    """Whether `--ignore` with these names covers a column.

    With a column go its namesakes in side tables and records, its own fields, and a record that holds it.
    """
    own, paths = f".{name.casefold()}.", (f".{column.casefold()}." for column in ignored)
    return any(path in own or path.startswith(own) for path in paths)


def is_field_of(records: Collection[str], name: str) -> bool:
    """Whether `name` is a field of one of these columns. In a record keyed by people, it is private data."""
    return name.casefold().startswith(tuple(f"{record.casefold()}." for record in records))
